//! The keys, values and position of one context, as the caller holds them.

use super::stateful::Stateful;
use super::{Model, Savable};
use crate::context::Context;
use crate::loader::entry;
use rillet_abi as abi;
use rillet_base::{Map, Result};
use std::ffi::c_void;
use std::sync::{Arc, Mutex};

const KIND: &str = "cache";

pub struct Cache {
    pub object: Stateful<()>,
    /// Held by a call that has this among its options, so that such calls take turns and none is refused.
    pub(super) lending: Mutex<()>,
    table: abi::CacheTable,
}

// SAFETY: the table's one pointer leads to a constant of a library that is never unloaded.
unsafe impl Send for Cache {}
// SAFETY: as above.
unsafe impl Sync for Cache {}

fn table_of(model: &Model) -> Result<abi::CacheTable> {
    // SAFETY: the ABI defines this table for this name.
    unsafe { model.family.extension(c"rillet.cache/1") }
}

impl Savable for Cache {
    const KIND: &str = KIND;
    type Own = ();

    fn object(&self) -> &Stateful<()> {
        &self.object
    }

    fn assemble(model: &Model, make: impl FnOnce(*const abi::Lifecycle) -> Result<Stateful<()>>) -> Result<Self> {
        let table = table_of(model)?;
        Ok(Self { object: make(table.lifecycle)?, lending: Mutex::default(), table })
    }
}

impl Cache {
    pub fn create(model: &Arc<Model>, options: &Map) -> Result<Self> {
        // SAFETY: the lifecycle of this family's caches.
        Self::assemble(model, |lifecycle| unsafe { Stateful::create(model, lifecycle, KIND, KIND, options) })
    }

    /// Runs `fork` on the parent's context, and gives the result a context of its own.
    ///
    /// # Safety
    /// On success `fork` has written a new cache of this model.
    pub(super) unsafe fn forked(
        model: &Arc<Model>,
        parent: &Context,
        fork: impl FnOnce(*mut abi::Context, *mut *mut c_void) -> *mut abi::Error,
    ) -> Result<Self> {
        let cache = Self::assemble(model, |lifecycle| {
            let (context, mut raw) = (model.context(true)?, std::ptr::null_mut());
            parent.call(|parent| fork(parent, &mut raw))?;
            context.history.0.set(parent.history.0.get());
            // SAFETY: the caller's promise.
            unsafe { Stateful::adopt(model, lifecycle, KIND, Map::new(), context, raw) }
        })?;
        parent.queue.wait().map(|()| cache)
    }

    pub fn append(&self, given: &Map) -> Result<()> {
        let append = entry(self.table.append, "append")?;
        let _turn = self.object.model.runtime.together("appending to a cache", given)?;
        self.object.enter(|state| {
            let outcome = self.object.update(state, KIND, given, append);
            state.context.release_scratch();
            outcome
        })
    }

    pub fn truncate(&self, length: usize) -> Result<()> {
        let truncate = entry(self.table.truncate, "truncate")?;
        let _turn = self.object.model.runtime.together("truncating a cache", &Map::new().with("length", length))?;
        self.object.enter(|state| {
            // SAFETY: a plugin's entry, given its own object.
            state.context.call(|context| unsafe { truncate(context, self.object.raw(), length) })?;
            state.context.history.add(&length.to_le_bytes());
            Ok(())
        })
    }

    pub fn export(&self) -> Result<Map> {
        let contents = entry(self.table.export_contents, "export_contents")?;
        let _turn = self.object.model.runtime.together("exporting a cache", &Map::new())?;
        // SAFETY: a plugin's entry, given its own object.
        self.object.enter(|state| state.context.call(|context| unsafe { contents(context, self.object.raw()) }))
    }

    pub fn fork(&self) -> Result<Self> {
        let fork = entry(self.table.fork, "fork")?;
        let mut child = self.object.enter(|state| {
            // SAFETY: a plugin's entry, given its own object.
            unsafe {
                Self::forked(&self.object.model, &state.context, |context, cache| {
                    fork(context, self.object.raw(), cache)
                })
            }
        })?;
        child.object.options = self.object.options.clone();
        Ok(child)
    }
}
