use crate::library::{Handle, Raw, c_string, call, create};
use crate::{Cache, Error, Result, Tensor, View};
use serde_json::Value as Json;
use std::collections::HashMap;
use std::ffi::CStr;
use std::ptr::null;

/// Named values: the options of a call, or its results.
pub struct Options {
    handle: Handle,
    /// The library borrows these tensors' elements.
    tensors: HashMap<String, Tensor>,
    /// The nested maps, which are kept because the library borrows their tensors.
    maps: Vec<Self>,
}

impl Options {
    /// From the members of a JSON object.
    pub fn new(members: &Json) -> Result<Self> {
        // SAFETY: a place for the handle, then that handle and a string.
        unsafe {
            let options = Self::from(create!(options_create(), options_release)?);
            call!(options_set_json(options.raw(), null(), c_string(&members.to_string())?.as_ptr())).map(|()| options)
        }
    }

    pub(crate) fn from(handle: Handle) -> Self {
        Self { handle, tensors: HashMap::new(), maps: Vec::new() }
    }

    pub(crate) fn raw(&self) -> Raw {
        self.handle.raw
    }

    pub fn with_tensor(self, name: &str, tensor: Tensor) -> Result<Self> {
        // SAFETY: the elements are on the heap, and stay in `tensors` for as long as the options name them.
        let mut options = unsafe { self.with_view(name, &tensor.view()) }?;
        options.tensors.insert(name.to_owned(), tensor);
        Ok(options)
    }

    /// For memory with strides, or on the device.
    ///
    /// # Safety
    /// The view's memory is valid during each call that receives these options.
    pub unsafe fn with_view(self, name: &str, view: &View) -> Result<Self> {
        let key = c_string(name)?;
        // SAFETY: the caller's promise.
        view.with_abi(|raw| unsafe { call!(options_set_tensor(self.raw(), key.as_ptr(), raw)) }).map(|()| self)
    }

    pub fn with_map(mut self, name: &str, map: Self) -> Result<Self> {
        // SAFETY: two live handles and a string.
        unsafe { call!(options_set_map(self.raw(), c_string(name)?.as_ptr(), map.raw())) }?;
        self.maps.push(map);
        Ok(self)
    }

    /// Adds a map to the list of this name.
    pub fn with_item(mut self, name: &str, map: Self) -> Result<Self> {
        // SAFETY: two live handles and a string.
        unsafe { call!(options_append_map(self.raw(), c_string(name)?.as_ptr(), map.raw())) }?;
        self.maps.push(map);
        Ok(self)
    }

    pub fn with_cache(self, name: &str, cache: &Cache) -> Result<Self> {
        // SAFETY: two live handles and a string.
        unsafe { call!(options_set_cache(self.raw(), c_string(name)?.as_ptr(), cache.raw())) }.map(|()| self)
    }

    pub fn json(&self) -> Result<Json> {
        let mut text = null();
        // SAFETY: a place for the string, which lasts as long as the options.
        unsafe {
            call!(options_get_json(self.raw(), null(), &mut text))?;
            serde_json::from_slice(CStr::from_ptr(text).to_bytes()).map_err(Error::invalid)
        }
    }

    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let mut raw = Default::default();
        // SAFETY: a place for the tensor, which lasts as long as the options.
        unsafe {
            call!(options_get_tensor(self.raw(), c_string(name)?.as_ptr(), &mut raw))?;
            View::from_abi(&raw).to_tensor()
        }
    }
}
