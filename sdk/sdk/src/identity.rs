//! What a model consists of, for the `contents` of its description, and the identity that the core makes of that.

use crate::context::host_call;
use crate::{Context, Source, WeightFile};
use rillet_base::ffi::c_string;
use rillet_base::{Map, Result, lock};
use std::ptr::null;

impl Source {
    /// The start of a description's `contents`: the tokenizers that have been made from this source.
    pub fn contents(&self) -> Map {
        let hashes: Vec<String> = lock(&self.tokenizers).iter().map(|hash| format!("{hash:032x}")).collect();
        Map::new().with("tokenizer", Some(hashes).filter(|hashes| !hashes.is_empty()))
    }
}

impl WeightFile {
    /// Stands for every byte of these tensors in a description's `contents`. Nothing is read until the identity is needed.
    pub fn contents<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Map {
        // SAFETY: our file.
        let number = |table: &rillet_abi::IdentityExtension| unsafe { (table.weights_number)(self.file.raw) };
        let number = self.host.extension().map_or(0, number);
        Map::new().with("rillet_weights", number as i64).with("tensors", names.into_iter().collect::<Vec<_>>())
    }

    /// Of a tensor's type, shape and every byte; or with no name, of all the tensors and their names.
    pub fn hash(&self, context: &Context, name: Option<&str>) -> Result<u128> {
        let (name, mut hash) = (name.map(c_string), [0; 16]);
        let name = name.as_ref().map_or(null(), |name| name.as_ptr());
        // SAFETY: our file, a string or null, and room for the hash.
        unsafe {
            host_call!(self.host, IdentityExtension::weights_hash(context.raw, self.file.raw, name, hash.as_mut_ptr()))
        }?;
        Ok(u128::from_be_bytes(hash))
    }

    /// A file that has been written to since it was opened is like no other.
    pub fn same_content(&self, context: &Context, other: &Self) -> bool {
        let hash = |file: &Self| file.hash(context, None).ok();
        self.digest == other.digest && hash(self).is_some_and(|own| Some(own) == hash(other))
    }
}

impl Context {
    /// Tells the model that this call works for from any other. The first call may read weight files.
    pub fn model_identity(&self) -> Result<String> {
        let mut hash = [0; 16];
        // SAFETY: room for the hash.
        unsafe { host_call!(self.host, IdentityExtension::model_identity(self.raw, hash.as_mut_ptr())) }?;
        Ok(format!("{:032x}", u128::from_be_bytes(hash)))
    }
}
