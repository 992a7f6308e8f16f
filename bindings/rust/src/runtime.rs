use crate::library::{Handle, c_string, call, create};
use crate::{Error, Model, Options, Result};
use rillet_abi as abi;
use serde_json::Value as Json;
use std::ffi::{CStr, CString, c_char, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::Arc;

/// Hears of what a runtime and its objects do, on whichever thread is in a call.
pub trait Observer: Sync {
    /// `level` is an `abi::LOG_*` value.
    fn log(&self, level: i32, message: &str);

    /// False cancels the call.
    fn progress(&self, _stage: &str, _done: u64, _total: u64) -> bool {
        true
    }
}

#[derive(Clone)]
pub struct Runtime(Arc<Handle>);

/// This machine's devices, libraries and plugins.
pub fn probe() -> Result<Json> {
    probe_with(&serde_json::json!({}))
}

/// As [`probe`], without starting CUDA.
pub fn probe_plugins() -> Result<Json> {
    probe_with(&serde_json::json!({"cuda": false}))
}

/// As [`probe`], with options.
pub fn probe_with(options: &Json) -> Result<Json> {
    let options = Options::new(options)?;
    // SAFETY: a live handle, and a place for the report.
    Options::from(unsafe { create!(probe(options.raw()), options_release) }?).json()
}

/// A new NCCL unique id, for the option `ranks_id`.
pub fn ranks_id() -> Result<String> {
    let mut id = [0; abi::RANKS_ID_BYTES];
    // SAFETY: that much room, in which the call leaves a string.
    unsafe { call!(ranks_id(id.as_mut_ptr())).map(|()| CStr::from_ptr(id.as_ptr()).to_string_lossy().into_owned()) }
}

impl Runtime {
    pub fn new(options: &Json) -> Result<Self> {
        Self::create(options, std::ptr::null())
    }

    /// The observer is static because the runtime's objects may outlive it.
    pub fn observed<O: Observer>(options: &Json, observer: &'static O) -> Result<Self> {
        unsafe extern "C" fn log<O: Observer>(user: *mut c_void, level: i32, message: *const c_char) {
            // SAFETY: `user` is the observer, and the library passes a string.
            let _ = catch_unwind(AssertUnwindSafe(|| unsafe {
                (*user.cast::<O>()).log(level, &CStr::from_ptr(message).to_string_lossy())
            }));
        }
        unsafe extern "C" fn progress<O: Observer>(
            user: *mut c_void,
            stage: *const c_char,
            done: u64,
            total: u64,
        ) -> i32 {
            // SAFETY: as in `log`.
            let report =
                || unsafe { (*user.cast::<O>()).progress(&CStr::from_ptr(stage).to_string_lossy(), done, total) };
            i32::from(!catch_unwind(AssertUnwindSafe(report)).unwrap_or(false))
        }
        let user = std::ptr::from_ref(observer).cast_mut().cast();
        Self::create(
            options,
            &abi::Callbacks {
                size: size_of::<abi::Callbacks>(),
                user,
                log: Some(log::<O>),
                progress: Some(progress::<O>),
            },
        )
    }

    fn create(options: &Json, callbacks: *const abi::Callbacks) -> Result<Self> {
        let options = Options::new(options)?;
        // SAFETY: live options, and callbacks that are null or work for ever.
        unsafe { create!(runtime_create(options.raw(), callbacks), runtime_release) }.map(Arc::new).map(Self)
    }

    pub fn describe(&self) -> Result<Json> {
        // SAFETY: a live handle.
        Options::from(unsafe { create!(runtime_describe(self.0.raw), options_release) }?).json()
    }

    pub fn load(&self, path: &Path, options: &Json) -> Result<Model> {
        let (path, options) = (c_path(path)?, Options::new(options)?);
        // SAFETY: live handles and a string.
        unsafe { create!(model_load(self.0.raw, path.as_ptr(), options.raw()), model_release) }.map(Arc::new).map(Model)
    }

    /// Writes the model, as `load` would have it, to a new or empty folder.
    pub fn pack(&self, path: &Path, options: &Json, folder: &Path) -> Result<()> {
        let (path, options, folder) = (c_path(path)?, Options::new(options)?, c_path(folder)?);
        // SAFETY: live handles and two strings.
        unsafe { call!(model_pack(self.0.raw, path.as_ptr(), options.raw(), folder.as_ptr())) }
    }
}

fn c_path(path: &Path) -> Result<CString> {
    c_string(path.to_str().ok_or_else(|| Error::invalid(format!("the path {} is not UTF-8", path.display())))?)
}
