//! Work that is recorded as a CUDA graph once it repeats.

use crate::Context;
use crate::context::{Held, host_call};
use rillet_abi as abi;
use rillet_base::{ErrorKind, Lru, Result};
use std::ffi::c_void;
use std::hash::Hash;

const MOST_GRAPHS: usize = 32;

type Body<'a> = &'a dyn Fn(&Context) -> Result<()>;

enum Stage {
    /// It has run directly, so its kernels and plans exist.
    Warm,
    Recorded(Held<abi::Graph>),
    Unrecordable,
}

/// Graphs by a key that stands for every address and size that the work uses. The least recently used one makes room.
pub struct Graphs<Key>(Lru<Key, Stage>);

impl<Key: Hash + Eq> Default for Graphs<Key> {
    fn default() -> Self {
        Self(Lru::new(MOST_GRAPHS))
    }
}

impl<Key: Hash + Eq> Graphs<Key> {
    /// Runs `body` directly the first time, and as a graph from then on, where the device has graphs. No scratch memory
    /// may be held meanwhile.
    ///
    /// ```compile_fail,E0133
    /// fn replay(graphs: &mut rillet_sdk::Graphs<()>, context: &rillet_sdk::Context) -> rillet_sdk::Result<()> {
    ///     graphs.run(context, (), &|_| Ok(()))
    /// }
    /// ```
    ///
    /// # Safety
    /// A graph replays the addresses that it recorded, and does not run `body`. So for an equal key, `body` would use the same
    /// memory with the same sizes, and all of that memory but its scratch is still alive. Every call is for the same object.
    pub unsafe fn run(&mut self, context: &Context, key: Key, body: Body) -> Result<()> {
        let stage = match self.0.remove(&key) {
            None => Stage::Warm,
            Some(Stage::Warm) => record(context, body)?,
            Some(settled) => settled,
        };
        match &stage {
            // SAFETY: a graph that this context recorded; the caller vouches for the memory that it names.
            Stage::Recorded(graph) => unsafe { host_call!(context.host, graph_launch(context.raw, graph.raw)) }?,
            _ => body(context)?,
        }
        self.0.insert(key, stage);
        Ok(())
    }

    /// Whether the work of this key has been recorded.
    pub fn holds(&self, key: &Key) -> bool {
        matches!(self.0.peek(key), Some(Stage::Recorded(_)))
    }

    /// The number of graphs.
    pub fn recorded(&self) -> usize {
        self.0.iter().filter(|(_, stage)| matches!(stage, Stage::Recorded(_))).count()
    }
}

fn record(context: &Context, mut body: Body) -> Result<Stage> {
    unsafe extern "C" fn call(user: *mut c_void, context: *mut abi::Context) -> *mut abi::Error {
        // SAFETY: `user` is `body`, which outlives `graph_record`.
        unsafe { Context::guard(context, *user.cast::<Body>()) }
    }
    let mut raw = std::ptr::null_mut();
    // SAFETY: a callback with its own data, and a place for the graph.
    match unsafe { host_call!(context.host, graph_record(context.raw, call, (&raw mut body).cast(), &mut raw)) } {
        Ok(()) => Ok(Stage::Recorded(Held { raw, release: context.host.0.graph_release })),
        Err(error) if error.kind == ErrorKind::Unsupported => Ok(Stage::Unrecordable),

        Err(error) => Err(error),
    }
}
