//! umT5 as a part of a model.

use super::{Layers, Umt5};
use crate::{CheckedFile, LazyPart};
use rillet_sdk::{Context, Map, Result, Tensor};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

pub struct TextEncoder {
    pub part: LazyPart<Umt5, Layers>,
    /// Whether each prompt reads the layers in turn, and keeps none, if the user or the device has settled that.
    streamed: Option<bool>,
    released: AtomicBool,
}

impl TextEncoder {
    /// It reads the option `stream_text_encoder`.
    pub fn new(context: &Context, surveyed: Result<CheckedFile<Umt5>>, options: &Map) -> Self {
        let streamed = options.choice("stream_text_encoder").or((!context.is_cuda()).then_some(true));
        Self { part: LazyPart::new(surveyed), streamed, released: false.into() }
    }

    /// What it takes if it may stay, and if it is released.
    pub fn needs(&self) -> [usize; 2] {
        // A layer, and what reading its largest tensor takes.
        let (whole, passing) =
            (self.part.bytes(), self.part.file().map_or(0, |file| 3 * self.part.bytes() / (2 * file.layers)));
        match self.streamed {
            Some(true) => [passing; 2],
            None if self.part.loaded().is_none() => [whole, passing.min(whole)],
            _ => [whole; 2],
        }
    }

    /// From now on its layers are not loaded, unless the user wants them.
    pub fn release(&self) {
        self.released.store(true, Ordering::Relaxed);
    }

    /// Loads the layers, unless they are streamed.
    pub fn layers(&self, context: &Context) -> Result<Option<Arc<Layers>>> {
        if self.streamed.unwrap_or(self.released.load(Ordering::Relaxed)) {
            return Ok(self.part.loaded());
        }
        self.part.weights(context, |encoder| encoder.load(context)).map(Some)
    }

    /// The ids, and their embeddings as scratch.
    pub fn encode(&self, context: &Context, text: &str) -> Result<(Vec<usize>, Tensor)> {
        let encoder = self.part.file()?;
        let ids = encoder.tokenize(context, text)?;
        encoder.encode(context, self.layers(context)?.as_deref(), &ids).map(|embeddings| (ids, embeddings))
    }
}
