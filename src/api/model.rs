use super::handle::{self, Model, Options, Runtime};
use super::names::short_text;
use super::options::given;
use crate::ffi::error::guard;
use crate::objects;
use rillet_abi as abi;
use std::ffi::c_char;
use std::path::Path;

/// Loads a model from a folder, or from a weight file and the folder that it lies in. Its files may be renamed, replaced
/// or deleted while it lives. If one is changed in place, a part that has yet to be read fails with `RILLET_ERROR_BAD_FILE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_model_load(
    runtime: *const Runtime,
    path: *const c_char,
    options: *const Options,
    model: *mut *mut Model,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe {
        handle::create(model, || {
            objects::Model::load(handle::object(runtime)?, Path::new(short_text(path, "the path")?), given(options)?)
        })
    }
}

/// Loads a model as `rillet_model_load` would, and writes it to a new or empty `folder`, which appears whole or not at all.
/// Quantised weights are stored quantised, and loading the folder takes these options unless it is given others.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_model_pack(
    runtime: *const Runtime,
    path: *const c_char,
    options: *const Options,
    folder: *const c_char,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    guard(|| unsafe {
        let (path, folder) = (short_text(path, "the path")?, short_text(folder, "the folder")?);
        objects::Model::pack(handle::object(runtime)?, Path::new(path), given(options)?, Path::new(folder))
    })
}

/// Makes a model that differs from this one by the schema's `derive` options, such as replaced tensors. The two share
/// the rest, but no caches.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_model_derive(
    model: *const Model,
    options: *const Options,
    derived: *mut *mut Model,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::create(derived, || handle::object(model)?.derive(given(options)?)) }
}

/// Gives `family`, `fingerprint`, `options` (those in force), `schema`, `defaults` (by task), `default_task`, `warnings`
/// (those of loading or deriving it), under the option `compare_layers` the `layer_errors` so far, and what the
/// family adds. So that this call is quick, the `fingerprint` is of a sample
/// of the weights; `rillet_model_run` gives the `identity`, which is of all of the model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_model_describe(model: *const Model, description: *mut *mut Options) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::create(description, || Ok(handle::object(model)?.describe().into())) }
}

/// Runs a stateless task, such as encoding text, and waits for it. Tensors among the outputs are on the host.
/// Every model has the task `identity`. It gives that hash, and in `parts` one for each part; the first time it may read files.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_model_run(
    model: *const Model,
    task: *const c_char,
    options: *const Options,
    outputs: *mut *mut Options,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe {
        handle::create(outputs, || {
            Ok(handle::object(model)?.run(short_text(task, "the task")?, given(options)?)?.into())
        })
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_model_release(model: *mut Model) {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::release(model) }
}
