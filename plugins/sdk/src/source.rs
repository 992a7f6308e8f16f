//! A model's folder.

use crate::context::{Held, Host, host_call};
use crate::{Context, Tokenizer, WeightFile};
use rillet_abi as abi;
use rillet_base::ffi::{self, c_string};
use rillet_base::{Dtype, ErrorKind, Result, decode_text, error};
use std::collections::BTreeMap;
use std::path::Path;
use std::ptr::{null, null_mut};

/// A model's folder. The core keeps it until the model is released, so only the model may hold one.
#[derive(Clone)]
pub struct Source {
    raw: *const abi::Source,
    host: Host,
    /// Every file, by its path from the folder, sorted.
    pub files: Vec<String>,
}

// SAFETY: the header lets any thread use a source.
unsafe impl Send for Source {}
// SAFETY: as above.
unsafe impl Sync for Source {}

impl Source {
    /// # Safety
    /// `raw` is from the core, and outlives the result.
    pub(crate) unsafe fn new(context: &Context, raw: *const abi::Source) -> Self {
        // SAFETY: the caller's promise; each path is a string until the first null.
        let path =
            |index| unsafe { ffi::text((context.host.0.source_file)(raw, index), "a path") }.ok().map(str::to_owned);
        Self { raw, host: context.host, files: (0..).map_while(path).collect() }
    }

    pub fn has(&self, path: &str) -> bool {
        self.files.iter().any(|file| file == path)
    }

    /// The shallowest file whose path ends in these whole components.
    pub fn find(&self, ending: &str) -> Option<&str> {
        let matching = self.files.iter().filter(|file| Path::new(file).ends_with(ending));
        matching.min_by_key(|file| file.matches('/').count()).map(String::as_str)
    }

    /// The path of a text file that lies beside another file, in the folder or outside it, if there is one.
    pub fn settings_beside(&self, path: &str, name: &str) -> Option<String> {
        self.beside(path, name, |path| self.text(path).map(drop))
    }

    /// The same, for weights.
    pub fn weights_beside(&self, path: &str, name: &str) -> Option<String> {
        self.beside(path, name, |path| self.weights(path).map(drop))
    }

    fn beside(&self, path: &str, name: &str, open: impl FnOnce(&str) -> Result<()>) -> Option<String> {
        let sibling = Path::new(path).with_file_name(name).to_string_lossy().into_owned();
        // Only the core knows what a packed model took from outside its folder.
        let opens = || !open(&sibling).is_err_and(|error| error.kind == ErrorKind::NotFound);
        (self.has(&sibling) || !self.has(path) && opens()).then_some(sibling)
    }

    /// A text file, in whatever encoding and line ends it was saved with.
    pub fn text(&self, path: &str) -> Result<String> {
        let (mut bytes, mut count) = (null(), 0);
        // SAFETY: places for the results, which are then bytes that the source keeps.
        let bytes = unsafe {
            host_call!(self.host, source_read(self.raw, c_string(path).as_ptr(), &mut bytes, &mut count))?;
            ffi::slice(bytes, count, "a file")?
        };
        decode_text(bytes).map_err(|error| error.within(path))
    }

    pub fn json(&self, path: &str) -> Result<serde_json::Value> {
        serde_json::from_str(&self.text(path)?).map_err(|error| error!(BadFile, "{path} is not valid JSON: {error}"))
    }

    pub fn weights(&self, path: &str) -> Result<WeightFile> {
        let (mut raw, mut shapes) = (null_mut(), BTreeMap::new());
        // SAFETY: a place for the file; its listing is valid until it is released.
        unsafe {
            host_call!(self.host, weights_open(self.raw, c_string(path).as_ptr(), &mut raw))?;
            let file = Held { raw, release: self.host.0.weights_release };
            for info in (0..).map_while(|index| (self.host.0.weights_info)(raw, index).as_ref()) {
                let shape = ffi::slice(info.shape.cast::<usize>(), info.ndim as usize, "a shape")?.to_vec();
                shapes.insert(ffi::text(info.name, "a name")?.to_owned(), (shape, Dtype::from_abi(info.dtype).ok()));
            }
            Ok(WeightFile { file, path: path.to_owned(), tensors: shapes, digest: (self.host.0.weights_digest)(raw) })
        }
    }

    pub fn tokenizer(&self, path: &str) -> Result<Tokenizer> {
        self.tokenizer_from(&self.text(path)?).map_err(|error| error.within(path))
    }

    /// From the text of a `tokenizer.json`.
    pub fn tokenizer_from(&self, json: &str) -> Result<Tokenizer> {
        let mut raw = null_mut();
        // SAFETY: the text's bytes, and a place for the tokenizer.
        unsafe { host_call!(self.host, tokenizer_create(json.as_ptr(), json.len(), &mut raw)) }?;
        Ok(Tokenizer { tokenizer: Held { raw, release: self.host.0.tokenizer_release }, host: self.host })
    }
}
