//! umT5 as a part of a model.

use super::{Layers, Umt5};
use crate::{Part, Surveyed};
use rillet_sdk::{Context, Map, Result, Tensor};
use std::sync::Arc;

pub struct TextEncoder {
    pub part: Part<Umt5, Layers>,
    /// Whether each prompt reads the layers in turn, and keeps none.
    streamed: bool,
}

impl TextEncoder {
    /// It reads the option `stream_text_encoder`.
    pub fn new(context: &Context, surveyed: Result<Surveyed<Umt5>>, options: &Map) -> Self {
        let streamed =
            options.get("stream_text_encoder").map_or(!context.is_cuda(), |_| options.flag("stream_text_encoder"));
        Self { part: Part::new(surveyed), streamed }
    }

    /// Loads the layers, unless they are streamed.
    pub fn layers(&self, context: &Context) -> Result<Option<Arc<Layers>>> {
        (!self.streamed).then(|| self.part.weights(context, |encoder| encoder.load(context))).transpose()
    }

    /// The ids, and their embeddings as scratch.
    pub fn encode(&self, context: &Context, text: &str) -> Result<(Vec<usize>, Tensor)> {
        let encoder = self.part.file()?;
        let ids = encoder.tokenize(context, text)?;
        encoder.encode(context, self.layers(context)?.as_deref(), &ids).map(|embeddings| (ids, embeddings))
    }
}
