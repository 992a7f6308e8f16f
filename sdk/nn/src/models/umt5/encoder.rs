//! umT5 as a part of a model: loaded at first use, or streamed when memory is short.

use super::{Layers, Umt5};
use crate::{CheckedFile, LazyPart, Resident};
use rillet_sdk::{Context, Map, Result, Tensor, available_host_memory};
use std::sync::Arc;

/// A model's umT5 text encoder.
pub struct TextEncoder {
    /// The checked file, and the layers once they are loaded.
    pub part: LazyPart<Umt5, Layers>,
    /// Whether each prompt reads the layers one at a time and keeps none, if the user or the device has decided that.
    streamed: Option<bool>,
    /// The layers in host memory, from [`Self::offload`] on.
    offloaded: Resident<Layers>,
}

impl TextEncoder {
    /// An encoder that is not loaded yet. Of a model's load `options` it reads `stream_text_encoder`, which is true by
    /// default where device memory is host memory.
    pub fn new(context: &Context, checked: Result<CheckedFile<Umt5>>, options: &Map) -> Self {
        let streamed = options.choice("stream_text_encoder").or(context.capabilities().host_memory.then_some(true));
        Self { part: LazyPart::new(checked), streamed, offloaded: Resident::default() }
    }

    /// The bytes that the encoder takes if it stays loaded, and if it is streamed:
    /// [`MemoryEstimate::encoders`](crate::MemoryEstimate::encoders).
    pub fn needs(&self) -> [usize; 2] {
        // Streaming holds one layer, and the buffer for reading that layer's largest tensor.
        let (whole, passing) =
            (self.part.bytes(), self.part.file().map_or(0, |file| 3 * self.part.bytes() / (2 * file.layers)));
        match self.streamed {
            Some(true) => [passing; 2],
            None => [whole, passing.min(whole)],
            Some(false) => [whole; 2],
        }
    }

    /// Loads the layers, unless each prompt is to stream them. `keep` is whether the memory plan has room for them; the
    /// option `stream_text_encoder` overrides it. The runtime unloads idle layers when it needs their memory.
    pub fn load(&self, context: &Context, keep: bool) -> Result<Option<Arc<Layers>>> {
        if self.streamed.unwrap_or(!keep) {
            return Ok(self.part.loaded().or_else(|| self.offloaded.get()));
        }
        self.part.weights_if_kept(context, true, |encoder| encoder.load(context)).map(Some)
    }

    /// For an encoder that has no room on the device: keeps its layers in host memory, if that has plenty of room, so that prompts need
    /// not read the file. It does nothing if the user has chosen with `stream_text_encoder`.
    pub fn offload(&self, context: &Context) -> Result<()> {
        if self.streamed.is_none() && self.part.loaded().is_none() && 2 * self.part.bytes() < available_host_memory() {
            // Other streams will read the layers.
            self.offloaded.get_or_load(|| {
                let layers = self.part.file()?.load_offloaded(context)?;
                context.wait().map(|()| layers)
            })?;
        }
        Ok(())
    }

    /// Returns the token ids of `text`, and their embeddings `[ids, width]` in scratch memory. `keep` is as for [`Self::load`].
    pub fn embed(&self, context: &Context, text: &str, keep: bool) -> Result<(Vec<usize>, Tensor)> {
        let encoder = self.part.file()?;
        Umt5::check_length(text)?;
        // The tokenizer may still be building, so the weights are read first.
        let layers = self.load(context, keep)?;
        let ids = encoder.tokenize(context, text)?;
        encoder.encode(context, layers.as_deref(), &ids).map(|embeddings| (ids, embeddings))
    }
}
