//! The prompts' keys and values that one stream uses, and how long it keeps them alive.

use crate::model::Flood;
use crate::network::Network;
use crate::text::{Prompt, TILE, TextEmbeddings, TextKv, TextProjector};
use crate::window::Window;
use rillet_sdk::{Context, Dtype, Map, Result, Tensor, lock};
use std::sync::Arc;

/// A stream that is never read waits for the device after this many new texts, and lets go of the old ones.
const MAX_NEW_TEXTS: usize = 16;

pub struct StreamTexts {
    null_features: Option<TextEmbeddings<'static>>,
    /// Kept by a stream with graphs, so that its graph is reused.
    projector: Option<TextProjector>,
    empty: Option<Arc<TextKv>>,
    /// The texts that queued steps may read. Their memory is freed in another CUDA stream's order, so they must outlive
    /// those steps.
    held: Vec<Arc<TextKv>>,
    added: usize,
    /// How often keys and values were computed.
    pub refreshes: usize,
}

impl StreamTexts {
    pub fn new(null_features: Option<TextEmbeddings<'static>>) -> Self {
        Self { null_features, projector: None, empty: None, held: Vec::new(), added: 0, refreshes: 0 }
    }

    /// Compiles and records what a new prompt will need.
    pub fn prepare(&mut self, context: &Context, network: &Network) -> Result<()> {
        let (projector, zeros) = (
            self.projector.insert(TextProjector::new(context, network)?),
            Tensor::host_zeros(Dtype::F32, &[1, network.config.text_width])?,
        );
        let features = TextEmbeddings::new(context, "zeros", &zeros, &network.config)?;
        (0..2).try_for_each(|_| projector.make(context, network, &features, true).map(drop))
    }

    pub fn of(&mut self, context: &Context, network: &Network, features: &TextEmbeddings) -> Result<Arc<TextKv>> {
        let held = self.held.iter().find(|text| text.features.digest == features.digest).cloned();
        if let Some(text) = held.or_else(|| lock(&network.texts).get(&features.digest).cloned()) {
            return Ok(text);
        }
        let text = Arc::new(match &mut self.projector {
            Some(projector) => projector.make(context, network, features, true),
            None => TextProjector::new(context, network)?.make(context, network, features, false),
        }?);
        lock(&network.texts).insert_weighted(features.digest, text.clone(), TILE * text.tiles.shape()[0]);
        self.refreshes += 1;
        Ok(text)
    }

    /// The keys and values of the empty prompt.
    pub fn empty(&mut self, context: &Context, model: &Flood, network: &Network) -> Result<Arc<TextKv>> {
        if let Some(text) = &self.empty {
            return Ok(text.clone());
        }
        let features = self.null_features.clone().map_or_else(|| model.encode(context, ""), Ok)?;
        self.of(context, network, &features).map(|text| self.empty.insert(text).clone())
    }

    /// The embeddings of the empty prompt, if they are known.
    pub fn null_values(&self) -> Option<Tensor> {
        let features = self.null_features.as_ref().or(self.empty.as_ref().map(|text| &text.features));
        features.map(|features| features.values.clone())
    }

    /// The prompt that the options give, else the `current` one.
    pub fn prompt(
        &mut self,
        context: &Context,
        model: &Flood,
        network: &Network,
        options: &Map,
        current: Option<Prompt>,
    ) -> Result<Option<Prompt>> {
        let (string, kept) = (options.text("prompt"), current.as_ref().and_then(|prompt| prompt.string.as_deref()));
        let text = match (options.tensor("prompt_embeds"), string) {
            (Some(tensor), _) => {
                self.of(context, network, &TextEmbeddings::new(context, "prompt_embeds", tensor, &model.config)?)?
            }
            (None, Some("")) => self.empty(context, model, network)?,
            (None, Some(new)) if kept != Some(new) => self.of(context, network, &model.encode(context, new)?)?,
            (None, _) => return Ok(current),
        };
        Ok(Some(Prompt { string: string.map(Into::into), text }))
    }

    pub fn hold(&mut self, text: &Arc<TextKv>) {
        if !self.held.iter().any(|held| Arc::ptr_eq(held, text)) {
            self.held.push(text.clone());
            self.added += 1;
        }
    }

    /// Lets go of the texts that the window no longer has. Every queued step must be done.
    pub fn keep_only(&mut self, window: &Window<Prompt>) {
        self.held.retain(|held| window.frames.iter().any(|frame| Arc::ptr_eq(held, &frame.prompt.text)));
        self.added = 0;
    }

    pub fn limit(&mut self, context: &Context, window: &Window<Prompt>) -> Result<()> {
        if self.added >= MAX_NEW_TEXTS {
            context.wait()?;
            self.keep_only(window);
        }
        Ok(())
    }
}
