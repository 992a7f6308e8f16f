//! Work that is recorded as a CUDA graph once it repeats.

use crate::Context;
use crate::context::{Held, host_call};
use rillet_abi as abi;
use rillet_base::{ErrorKind, Result};
use std::ffi::c_void;

const MOST_GRAPHS: usize = 32;

type Body<'a> = &'a dyn Fn(&Context) -> Result<()>;

enum Stage {
    /// It has run directly, so its kernels and plans exist.
    Warm,
    Recorded(Held<abi::Graph>),
    Unrecordable,
}

/// Graphs by a key that stands for every address and size that the work uses. The least recently used one makes room.
pub struct Graphs<Key>(Vec<(Key, Stage)>);

impl<Key> Default for Graphs<Key> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<Key: PartialEq> Graphs<Key> {
    /// Runs `body` directly the first time, and as a graph from then on, where the device has graphs. No scratch memory
    /// may be held meanwhile.
    pub fn run(&mut self, context: &Context, key: Key, body: Body) -> Result<()> {
        let stage = match self.0.iter().position(|(known, _)| *known == key).map(|index| self.0.remove(index).1) {
            None => Stage::Warm,
            Some(Stage::Warm) => record(context, body)?,
            Some(settled) => settled,
        };
        match &stage {
            // SAFETY: a graph that this context recorded; the key vouches for the memory that it names.
            Stage::Recorded(graph) => unsafe { host_call!(context.host, graph_launch(context.raw, graph.raw)) }?,
            _ => body(context)?,
        }
        if self.0.len() == MOST_GRAPHS {
            self.0.remove(0);
        }
        self.0.push((key, stage));
        Ok(())
    }

    pub fn holds(&self, key: &Key) -> bool {
        self.0.iter().any(|(known, stage)| known == key && matches!(stage, Stage::Recorded(_)))
    }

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
