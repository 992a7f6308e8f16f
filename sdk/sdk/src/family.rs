//! What a model family implements. `rillet_plugin.h` documents each function.
//!
//! Tensors among the options are read-only, and borrowed for the call: copy what you keep.

use crate::{Context, Extension, Saved, Source};
use rillet_base::{Map, Result, Tensor, bail};
use std::any::Any;
use std::ffi::CStr;
use std::sync::Arc;

/// A value of the type is a loaded model.
pub trait Family: Send + Sync + Sized + 'static {
    const NAME: &'static CStr;
    const SCHEMA: &'static CStr;
    const EXTENSIONS: &'static [Extension] = &[];

    fn claim(_source: &Source, _options: &Map) -> u32 {
        0
    }

    /// Gives the model and its description.
    fn load(context: &Context, source: Source, options: &Map) -> Result<(Self, Map)>;

    /// Gives the model, and the entries in which its description differs.
    fn derive(&self, _context: &Context, _options: &Map) -> Result<(Self, Map)> {
        bail!(Unsupported, "this family derives no models")
    }

    fn run(self: &Arc<Self>, _context: &Context, task: &str, _options: &Map) -> Result<Map> {
        bail!(Unsupported, "the family cannot run `{task}`")
    }
}

/// What samplers, decoders, encoders and caches share.
pub trait Object: Send + Sized + 'static {
    type Model: Family;

    fn create(context: &Context, model: &Arc<Self::Model>, task: &str, options: &Map) -> Result<Self>;

    fn describe(&self) -> Map {
        Map::new()
    }

    fn reset(&mut self, _context: &Context) -> Result<()> {
        bail!(Unsupported, "this object cannot be reset")
    }

    /// The whole state, for saving and forking.
    fn save(&self, _context: &Context) -> Result<Map> {
        bail!(Unsupported, "this object cannot be saved or forked")
    }

    /// `options` are those that `create` had, less their tensors and caches.
    fn restore(
        _context: &Context,
        _model: &Arc<Self::Model>,
        _task: &str,
        _options: &Map,
        _state: Saved,
    ) -> Result<Self> {
        bail!(Unsupported, "this object cannot be loaded")
    }
}

/// `rillet_step`
#[derive(Default)]
pub struct Step {
    pub ready: Option<&'static CStr>,
    pub first: usize,
    pub count: usize,
    pub steps_left: usize,
    pub done: bool,
}

pub trait Sampler: Object {
    fn step(&mut self, context: &Context) -> Result<Step>;

    /// The tensor's memory must stay as it is until the next call.
    fn read(&mut self, context: &Context, name: &str) -> Result<Tensor>;

    fn update(&mut self, _context: &Context, _updates: &Map) -> Result<()> {
        bail!(Unsupported, "this sampler takes no updates")
    }

    /// Does the shared part of these samplers' next steps, on the first one's context.
    fn prepare_batch(_context: &Context, _samplers: &mut [&mut Self]) -> Result<()> {
        Ok(())
    }

    /// The result is of the type in [`Extension::cache`].
    fn fork_cache(&mut self, _context: &Context, _name: &str) -> Result<Box<dyn Any + Send>> {
        bail!(Unsupported, "this sampler has no cache")
    }
}

pub trait Decoder: Object {
    /// Whether pixels go to the nearest byte, and not down.
    const ROUNDS_PIXELS: bool = false;

    /// The frames that these latents will give, their height and their width.
    fn measure(&self, latents: &Tensor) -> Result<[usize; 3]>;
    fn decode(&mut self, context: &Context, latents: &Tensor, frames: &Tensor) -> Result<()>;
}

/// Its description must give the `width` and `height` of the frames that it takes.
///
/// Each call gives tensors under names of the task's `outputs`. The core copies them at once, so they may be scratch memory.
pub trait Encoder: Object {
    /// `frames` is f32 `[count, height, width, 3]` on the device, in [-1, 1].
    fn encode(&mut self, context: &Context, frames: &Tensor) -> Result<Map>;

    /// Ends the video, and gives what was waiting for later frames.
    fn finish(&mut self, _context: &Context) -> Result<Map> {
        Ok(Map::new())
    }
}

pub trait Cache: Object {
    fn append(&mut self, context: &Context, updates: &Map) -> Result<()>;
    fn fork(&self, context: &Context) -> Result<Self>;

    fn truncate(&mut self, _context: &Context, _length: usize) -> Result<()> {
        bail!(Unsupported, "this cache cannot be truncated")
    }

    /// The options with which `create` makes an equal cache.
    fn export(&self, _context: &Context) -> Result<Map> {
        bail!(Unsupported, "this cache cannot be exported")
    }
}
