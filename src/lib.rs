//! The core of rillet. `docs/architecture.md` is the map.

mod api;
mod cache;
mod comm;
mod context;
mod device;
mod host;
mod objects;
mod platform;
mod profile;
mod registry;
mod saved;
mod schema;
mod weights;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks shared state that stays consistent through a panic: tables and free lists.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
