//! What the shared code needs of a family's model.

use super::{Generation, MotConfig, Understanding, Vocabulary};
use rillet_sdk::{Context, Map, Result, Tensor, ensure, unknown_name};
use std::collections::BTreeSet;
use std::sync::Arc;

/// A mixture of transformers, whose experts may be loaded at first use.
pub trait MotModel {
    /// The transformer's sizes.
    fn llm(&self) -> &MotConfig;
    /// The most tokens of a context.
    fn max_context(&self) -> usize;
    /// The tokenizer, or why it is unusable.
    fn vocabulary(&self) -> Result<&Vocabulary>;
    /// The weights that text needs.
    fn network(&self, context: &Context) -> Result<Arc<Understanding>>;
    /// The weights that latent tokens need.
    fn generation(&self, context: &Context) -> Result<Arc<Generation>>;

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
