use super::handle::{self, Cache, Model, Options};
use super::options::given;
use super::storage;
use crate::ffi::error::guard;
use crate::objects;
use rillet_abi as abi;
use std::sync::Arc;

/// Makes an empty cache. Its options are those of the schema's task `cache`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_cache_create(
    model: *const Model,
    options: *const Options,
    cache: *mut *mut Cache,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::create(cache, || objects::Cache::create(handle::object(model)?, given(options)?).map(Arc::new)) }
}

/// Runs the model over more context, which that task's `updates` describe.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_cache_append(cache: *mut Cache, context: *const Options) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    guard(|| unsafe { handle::object(cache)?.append(given(context)?) })
}

/// Makes a cache that shares this one's memory until either is written.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_cache_fork(cache: *mut Cache, fork: *mut *mut Cache) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::create(fork, || handle::object(cache)?.fork().map(Arc::new)) }
}

/// Keeps the first items, as the description's `length` counts them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_cache_truncate(cache: *mut Cache, length: usize) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    guard(|| unsafe { handle::object(cache) }?.truncate(length))
}

/// Copies the cache to the host, as the options with which `rillet_cache_create` makes an equal one, on any runtime that
/// has the same weights.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_cache_export(cache: *mut Cache, contents: *mut *mut Options) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::create(contents, || Ok(handle::object(cache)?.export()?.into())) }
}

/// Writes the whole cache.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_cache_save(cache: *mut Cache, storage: *mut abi::Storage) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    guard(|| unsafe { storage::save(&**handle::object(cache)?, storage) })
}

/// Makes a cache from one that was saved with this model.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_cache_load(
    model: *const Model,
    storage: *const abi::Storage,
    cache: *mut *mut Cache,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::create(cache, || storage::load(handle::object(model)?, storage).map(Arc::new)) }
}

/// Gives what the cache holds, as its family tells it, and its `warnings`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_cache_describe(cache: *mut Cache, description: *mut *mut Options) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::create(description, || Ok(handle::object(cache)?.object.describe()?.into())) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_cache_release(cache: *mut Cache) {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::release(cache) }
}
