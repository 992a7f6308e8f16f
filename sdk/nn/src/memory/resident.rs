//! The place of a part's loaded weights, from which the runtime may unload them while nothing uses them.

use rillet_sdk::{Context, Reclaimable, Registration, Result, lock};
use std::sync::{Arc, Mutex, OnceLock};

/// Weights that are loaded on first use. They are in use for as long as anything holds the `Arc` that [`Self::get_or_load`] gives.
pub struct Resident<Weights> {
    slot: Arc<Slot<Weights>>,
    registration: OnceLock<Registration>,
}

struct Slot<Weights>(Mutex<Option<Loaded<Weights>>>);

struct Loaded<Weights> {
    weights: Arc<Weights>,
    unloading: Option<Unloading<Weights>>,
}

/// The terms on which the runtime may unload weights.
pub struct Unloading<Weights> {
    /// The memory that it gets back.
    pub bytes: usize,
    /// Whether something uses the weights without holding their `Arc`, such as through an inner one.
    pub is_borrowed: fn(&Weights) -> bool,
}

impl<Weights> Loaded<Weights> {
    fn idle_bytes(&self) -> usize {
        let is_idle =
            |terms: &&Unloading<Weights>| Arc::strong_count(&self.weights) == 1 && !(terms.is_borrowed)(&self.weights);
        self.unloading.as_ref().filter(is_idle).map_or(0, |terms| terms.bytes)
    }
}

/// The slot is locked while its weights load, and that loading may be the very allocation that needs room. So these never wait.
impl<Weights: Send + Sync + 'static> Reclaimable for Slot<Weights> {
    fn idle_bytes(&self) -> usize {
        self.0.try_lock().map_or(0, |slot| slot.as_ref().map_or(0, Loaded::idle_bytes))
    }

    fn detach(&self) -> Option<Box<dyn Send>> {
        Some(Box::new(self.0.try_lock().ok()?.take_if(|loaded| loaded.idle_bytes() > 0)?))
    }
}

impl<Weights> Default for Resident<Weights> {
    fn default() -> Self {
        Self { slot: Arc::new(Slot(Mutex::default())), registration: OnceLock::new() }
    }
}

impl<Weights> Resident<Weights> {
    /// The weights, if they are loaded.
    pub fn get(&self) -> Option<Arc<Weights>> {
        lock(&self.slot.0).as_ref().map(|loaded| loaded.weights.clone())
    }

    /// The weights, which stay loaded from now on.
    pub fn get_or_load(&self, load: impl FnOnce() -> Result<Weights>) -> Result<Arc<Weights>> {
        self.fill(None, load)
    }

    fn fill(
        &self,
        unloading: Option<Unloading<Weights>>,
        load: impl FnOnce() -> Result<Weights>,
    ) -> Result<Arc<Weights>> {
        match &mut *lock(&self.slot.0) {
            Some(loaded) => Ok(loaded.weights.clone()),
            empty => Ok(empty.insert(Loaded { weights: Arc::new(load()?), unloading }).weights.clone()),
        }
    }

    /// Unloads the weights if nothing holds them and `is_outdated` says so, so that the next use loads them anew.
    pub fn unload_if(&self, is_outdated: impl FnOnce(&Weights) -> bool) {
        lock(&self.slot.0).take_if(|Loaded { weights, .. }| Arc::strong_count(weights) == 1 && is_outdated(weights));
    }
}

impl<Weights: Send + Sync + 'static> Resident<Weights> {
    /// As [`Self::get_or_load`], but the runtime may unload the weights when it is short of memory and nothing holds
    /// them. So whatever keeps a CUDA graph that reads them must also keep the `Arc`.
    pub fn get_or_load_reclaimable(
        &self,
        context: &Context,
        unloading: Unloading<Weights>,
        load: impl FnOnce() -> Result<Weights>,
    ) -> Result<Arc<Weights>> {
        if self.registration.get().is_none() {
            // A thread that loses the race drops its own registration.
            let _ = self.registration.set(context.register_reclaimable(self.slot.clone())?);
        }
        self.fill(Some(unloading), load)
    }
}
