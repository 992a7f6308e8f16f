//! Opening librillet, and calling it.

use crate::platform::{BUILT_LIBRARY, INSTALLED_LIBRARY};
use crate::{Error, Result};
use rillet_abi as abi;
use std::ffi::{CStr, CString, c_char, c_void};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

/// Any of the header's opaque handles.
pub type Raw = *mut c_void;
type Text = *const c_char;
type Status = *mut abi::Error;

macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        /// # Safety
        /// `library` is librillet.
        unsafe fn resolve(library: &'static libloading::Library) -> std::result::Result<Api, libloading::Error> {
            // SAFETY: the declarations are those of the header, and the library is never closed.
            unsafe { Ok(Api { $($name: *library.get(concat!("rillet_", stringify!($name)))?,)* }) }
        }
    };
}

functions! {
    fn probe(Raw, *mut Raw) -> Status;
    fn ranks_id(*mut c_char) -> Status;
    fn error_code(Status) -> i32;
    fn error_message(Status) -> Text;
    fn error_release(Status);
    fn options_create(*mut Raw) -> Status;
    fn options_release(Raw);
    fn options_set_json(Raw, Text, Text) -> Status;
    fn options_set_tensor(Raw, Text, *const abi::Tensor) -> Status;
    fn options_set_cache(Raw, Text, Raw) -> Status;
    fn options_set_map(Raw, Text, Raw) -> Status;
    fn options_append_map(Raw, Text, Raw) -> Status;
    fn options_get_json(Raw, Text, *mut Text) -> Status;
    fn options_get_tensor(Raw, Text, *mut abi::Tensor) -> Status;
    fn runtime_create(Raw, *const abi::Callbacks, *mut Raw) -> Status;
    fn runtime_describe(Raw, *mut Raw) -> Status;
    fn runtime_release(Raw);
    fn model_load(Raw, Text, Raw, *mut Raw) -> Status;
    fn model_pack(Raw, Text, Raw, Text) -> Status;
    fn model_describe(Raw, *mut Raw) -> Status;
    fn model_run(Raw, Text, Raw, *mut Raw) -> Status;
    fn model_derive(Raw, Raw, *mut Raw) -> Status;
    fn model_release(Raw);
    fn cache_create(Raw, Raw, *mut Raw) -> Status;
    fn cache_append(Raw, Raw) -> Status;
    fn cache_fork(Raw, *mut Raw) -> Status;
    fn cache_describe(Raw, *mut Raw) -> Status;
    fn cache_truncate(Raw, usize) -> Status;
    fn cache_export(Raw, *mut Raw) -> Status;
    fn cache_save(Raw, *mut abi::Storage) -> Status;
    fn cache_load(Raw, *const abi::Storage, *mut Raw) -> Status;
    fn cache_release(Raw);
    fn sampler_create(Raw, Text, Raw, *mut Raw) -> Status;
    fn sampler_step(Raw, *mut abi::Step) -> Status;
    fn sampler_step_batch(*const Raw, usize, *mut abi::Step, *mut Status) -> Status;
    fn sampler_update(Raw, Raw) -> Status;
    fn sampler_read(Raw, Text, i32, *mut abi::Tensor) -> Status;
    fn sampler_wait(Raw) -> Status;
    fn sampler_cancel(Raw);
    fn sampler_reset(Raw) -> Status;
    fn sampler_fork_cache(Raw, Text, *mut Raw) -> Status;
    fn sampler_describe(Raw, *mut Raw) -> Status;
    fn sampler_fork(Raw, *mut Raw) -> Status;
    fn sampler_save(Raw, *mut abi::Storage) -> Status;
    fn sampler_load(Raw, *const abi::Storage, *mut Raw) -> Status;
    fn sampler_release(Raw);
    fn decoder_create(Raw, Raw, *mut Raw) -> Status;
    fn decoder_push(Raw, *const abi::Tensor) -> Status;
    fn decoder_poll(Raw, *mut i64) -> Status;
    fn decoder_take(Raw, *mut abi::Frames) -> Status;
    fn decoder_cancel(Raw);
    fn decoder_reset(Raw) -> Status;
    fn decoder_describe(Raw, *mut Raw) -> Status;
    fn decoder_fork(Raw, *mut Raw) -> Status;
    fn decoder_save(Raw, *mut abi::Storage) -> Status;
    fn decoder_load(Raw, *const abi::Storage, *mut Raw) -> Status;
    fn decoder_release(Raw);
    fn encoder_create(Raw, Raw, *mut Raw) -> Status;
    fn encoder_push(Raw, *const abi::Pixels) -> Status;
    fn encoder_finish(Raw) -> Status;
    fn encoder_take(Raw, i32, *mut Raw) -> Status;
    fn encoder_reset(Raw) -> Status;
    fn encoder_describe(Raw, *mut Raw) -> Status;
    fn encoder_fork(Raw, *mut Raw) -> Status;
    fn encoder_save(Raw, *mut abi::Storage) -> Status;
    fn encoder_load(Raw, *const abi::Storage, *mut Raw) -> Status;
    fn encoder_release(Raw);
    fn player_create(Raw, Raw, Raw, *mut Raw) -> Status;
    fn player_take(Raw, *mut abi::PlayerFrame) -> Status;
    fn player_wait(Raw, f64) -> Status;
    fn player_steer(Raw, Raw, *mut i64) -> Status;
    fn player_input(Raw, *const abi::Pixels) -> Status;
    fn player_snapshot(Raw, i64, *mut Raw) -> Status;
    fn player_describe(Raw, *mut Raw) -> Status;
    fn player_release(Raw);
}

static API: OnceLock<Result<Api>> = OnceLock::new();

fn open(path: &Path) -> Result<Api> {
    // SAFETY: the file is librillet, which does no work as it loads.
    let opened = unsafe { libloading::Library::new(path).and_then(|library| resolve(Box::leak(Box::new(library)))) };
    opened.map_err(|error| {
        let cause = std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
        Error { code: abi::ERROR_NOT_FOUND, message: format!("cannot open {}: {cause}", path.display()) }
    })
}

/// Chooses the library's file. It has no effect once any other call has been made.
pub fn open_library(path: &Path) -> Result<()> {
    API.get_or_init(|| open(path)).as_ref().map(drop).map_err(Clone::clone)
}

/// The library's path: beside the program, as in a build; in `../lib`, as installed; else on the loader's path.
fn usual_path() -> PathBuf {
    let folder = std::env::current_exe().ok().and_then(|program| Some(program.parent()?.to_owned()));
    let near = folder
        .into_iter()
        .flat_map(|folder| [folder.join(BUILT_LIBRARY), folder.join("../lib").join(INSTALLED_LIBRARY)]);
    near.into_iter().find(|path| path.exists()).unwrap_or(INSTALLED_LIBRARY.into())
}

pub fn api() -> Result<&'static Api> {
    API.get_or_init(|| open(&usual_path())).as_ref().map_err(Clone::clone)
}

/// # Safety
/// `status` is null or an error of the library's, and is not used again.
pub unsafe fn check(status: Status) -> Result<()> {
    if status.is_null() {
        return Ok(());
    }
    let api = api()?;
    // SAFETY: the caller's promise; the message is copied before the release.
    unsafe {
        let message = CStr::from_ptr((api.error_message)(status)).to_string_lossy().into_owned();
        let code = (api.error_code)(status);
        (api.error_release)(status);
        Err(Error { code, message })
    }
}

/// Calls a function of the header and checks its error. It goes in an `unsafe` block.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        $crate::library::check(($crate::library::api()?.$function)($($argument),*))
    };
}
pub(crate) use call;

/// Calls a function whose last argument receives a handle. It goes in an `unsafe` block.
macro_rules! create {
    ($function:ident($($argument:expr),*), $release:ident) => {{
        let (mut raw, release) = (std::ptr::null_mut(), $crate::library::api()?.$release);
        $crate::library::call!($function($($argument,)* &mut raw)).map(|()| $crate::library::Handle { raw, release })
    }};
}
pub(crate) use create;

pub struct Handle {
    pub raw: Raw,
    pub release: unsafe extern "C" fn(Raw),
}

// SAFETY: handles are tied to no thread. The library refuses a second thread on an object that takes one at a time, and
// options are changed only through `&mut`.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: its own release, called once.
        unsafe { (self.release)(self.raw) }
    }
}

pub fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::invalid(format!("{text:?} holds a NUL")))
}
