//! `rillet_storage`, for each kind of object that can be saved.

use super::names::short_text;
use crate::objects::{Model, Savable};
use crate::saved::{Origin, Target};
use rillet_abi as abi;
use rillet_base::{Result, ensure, ffi};
use std::path::Path;
use std::sync::Arc;

/// # Safety
/// The caller keeps to the header.
unsafe fn read<'a>(storage: *const abi::Storage) -> Result<(abi::Storage, Option<&'a Path>)> {
    // SAFETY: the caller's promise.
    let raw = unsafe { ffi::sized(storage, "rillet_storage") }?;
    ensure!(raw.path.is_null() || raw.buffer.is_null(), InvalidArgument, "give a `path` or a `buffer`, not both");
    // SAFETY: the caller's promise.
    let path = (!raw.path.is_null()).then(|| unsafe { short_text(raw.path, "the path") }).transpose()?;
    Ok((raw, path.map(Path::new)))
}

/// # Safety
/// The caller keeps to the header.
pub unsafe fn save(object: &impl Savable, storage: *mut abi::Storage) -> Result<()> {
    // SAFETY: the caller's promise; `read` has accepted the struct, and every release's has `used`.
    unsafe {
        let target = match read(storage)? {
            (_, Some(path)) => Target::File(path),
            (raw, None) if raw.buffer.is_null() => Target::Nowhere,
            (raw, None) => Target::Buffer(std::slice::from_raw_parts_mut(raw.buffer.cast(), raw.buffer_size)),
        };
        object.save(target).map(|used| (*storage).used = used)
    }
}

/// # Safety
/// The caller keeps to the header.
pub unsafe fn load<T: Savable>(model: &Arc<Model>, storage: *const abi::Storage) -> Result<T> {
    // SAFETY: the caller's promise.
    let origin = unsafe {
        match read(storage)? {
            (_, Some(path)) => Origin::File(path),
            (raw, None) => {
                ensure!(!raw.buffer.is_null(), InvalidArgument, "give a `path` or a `buffer` to load from");
                Origin::Buffer(ffi::slice(raw.buffer.cast(), raw.buffer_size, "the buffer")?)
            }
        }
    };
    T::load(model, origin)
}
