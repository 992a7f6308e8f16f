use super::handle::{self, Options, Runtime};
use super::options::given;
use crate::ffi::error::guard;
use crate::{objects, transport};
use rillet_abi as abi;
use rillet_base::ffi;
use std::ffi::c_char;

/// The library's version, such as `0.1.0`.
#[unsafe(no_mangle)]
pub extern "C" fn rillet_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Reports this machine's GPUs, CUDA libraries and plugins, with the reason why any cannot be used, and the schemas of
/// the runtime and of each family. The options are `plugins`, as a runtime's, and `cuda`: false leaves CUDA untouched.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_probe(options: *const Options, report: *mut *mut Options) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::create(report, || Ok(objects::probe(given(options)?)?.into())) }
}

/// Writes a new NCCL unique id in hexadecimal, with a NUL, to `RILLET_RANKS_ID_BYTES` bytes. One rank asks for it, and gives it
/// to all as the option `ranks_id`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_ranks_id(id: *mut c_char) -> *mut abi::Error {
    guard(|| {
        // SAFETY: the caller keeps to the header.
        let place = unsafe { ffi::output(id.cast::<[u8; abi::RANKS_ID_BYTES]>(), "id") }?;
        let text = transport::unique_id()?;
        place.write(std::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0)));
        Ok(())
    })
}

/// Loads the plugins and opens a device. `callbacks` may be NULL; else they must work until the runtime and all its
/// objects are released.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_runtime_create(
    options: *const Options,
    callbacks: *const abi::Callbacks,
    runtime: *mut *mut Runtime,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe {
        handle::create(runtime, || {
            let callbacks =
                if callbacks.is_null() { Default::default() } else { ffi::sized(callbacks, "rillet_callbacks")? };
            objects::Runtime::new(given(options)?, callbacks)
        })
    }
}

/// Gives `options` (those in force), `families`, `attention_backends`, `plugins`, `memory`, `gpu`, `prefix_cache` (its
/// size and counters), `sent_bytes` (to other ranks), `warnings` (its own and those of all its objects) and, with that
/// option, `profile` (each stage's `count`, `seconds` and `peak_bytes`).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_runtime_describe(
    runtime: *const Runtime,
    description: *mut *mut Options,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::create(description, || Ok(handle::object(runtime)?.describe()?.into())) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_runtime_release(runtime: *mut Runtime) {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::release(runtime) }
}
