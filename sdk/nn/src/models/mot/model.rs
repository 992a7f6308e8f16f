//! What the shared code needs of a family's model.

use super::{Generation, MotConfig, Understanding, Vocabulary};
use crate::{Checkpoint, SharedPart};
use rillet_sdk::{Context, Map, Result, Tensor, ensure, unknown_name};
use std::collections::BTreeSet;
use std::sync::Arc;

/// A mixture of transformers and its tokenizer. Each expert is loaded at first use.
#[derive(Clone)]
pub struct MotTransformer {
    /// The sizes.
    pub config: MotConfig,
    /// The most tokens of a context.
    pub max_context: usize,
    /// The tokenizer, or why it is unusable.
    pub vocabulary: Result<Arc<Vocabulary>>,
    /// The weights that text needs.
    pub network: SharedPart<Understanding>,
    /// The weights that latent tokens need.
    pub generation: SharedPart<Generation>,
}

/// A model that has a [`MotTransformer`].
pub trait MotModel {
    /// The model's transformer.
    fn transformer(&self) -> &MotTransformer;
    /// Whether an expert that is loaded now gets its layers offloaded.
    fn offloads_layers(&self, context: &Context) -> Result<bool>;

    /// The transformer's sizes.
    fn llm(&self) -> &MotConfig {
        &self.transformer().config
    }

    /// The most tokens of a context.
    fn max_context(&self) -> usize {
        self.transformer().max_context
    }

    /// The tokenizer, or why it is unusable.
    fn vocabulary(&self) -> Result<&Vocabulary> {
        self.transformer().vocabulary.as_deref().map_err(Clone::clone)
    }

    /// The weights that text needs.
    fn network(&self, context: &Context) -> Result<Arc<Understanding>> {
        self.transformer().network.get_offloading(context, || self.offloads_layers(context))
    }

    /// The weights that latent tokens need.
    fn generation(&self, context: &Context) -> Result<Arc<Generation>> {
        self.transformer().generation.get_offloading(context, || self.offloads_layers(context))
    }

    /// Offloaded weights are unloaded once no sampler holds them, so work that is queued without one must finish first.
    fn wait_if_offloaded(&self, context: &Context) -> Result<()> {
        let MotTransformer { network, generation, .. } = self.transformer();
        if network.is_offloaded() || generation.is_offloaded() { context.wait() } else { Ok(()) }
    }

    /// The transformer with the LoRAs of `checkpoint`, and with `tensors` in place of those of their names.
    fn derive_transformer(
        &self,
        context: &Context,
        checkpoint: &Arc<Checkpoint>,
        tensors: &Map,
    ) -> Result<MotTransformer> {
        let (old, offloads) = (self.transformer(), || self.offloads_layers(context));
        Ok(MotTransformer {
            network: old.network.derive_replacing(context, checkpoint, tensors, offloads)?,
            generation: old.generation.derive_replacing(context, checkpoint, tensors, offloads)?,
            ..old.clone()
        })
    }

    /// Refuses to add `count` tokens to a context that has no room for them.
    fn check_capacity(&self, context_tokens: usize, count: usize) -> Result<()> {
        let limit = self.max_context();
        ensure!(
            context_tokens + count <= limit,
            InvalidArgument,
            "a context of {context_tokens} tokens has no room for {count} more; the limit is {limit} (`max_context`)"
        );
        Ok(())
    }

    /// Writes the embeddings of some tokens.
    fn embed(&self, context: &Context, ids: &[u32], out: &Tensor) -> Result<()> {
        self.network(context)?.embedding.embed(context, ids.iter().copied(), out)
    }
}

/// The option `tensors` of a derived model, each of which must have one of the `known` names.
pub fn replacements<'a>(options: &Map, known: impl Iterator<Item = &'a String>) -> Result<Map> {
    let tensors = options.map("tensors").cloned().unwrap_or_default();
    let known: BTreeSet<&str> = known.map(String::as_str).collect();
    for name in tensors.0.keys() {
        if !known.contains(name.as_str()) {
            return Err(unknown_name("tensor", name, known.iter().copied()));
        }
        ensure!(tensors.tensor(name).is_some(), InvalidArgument, "`{name}` must be a tensor");
    }
    Ok(tensors)
}
