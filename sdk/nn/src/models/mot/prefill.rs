//! Prefill: computing the keys and values of a text or an image that is appended to a context.

use super::{MotModel, MotSequence, forward, route_tokens};
use crate::llm::{Fingerprint, ForwardMode, KvContext, Position};
use crate::stage_indices;
use rillet_sdk::{Context, Result, Tensor};

/// What a block of tokens holds, which decides its mask and its expert.
#[derive(Clone, Copy, PartialEq)]
pub enum BlockKind {
    /// Text, whose attention is causal.
    Text,
    /// A vision encoder's output between two delimiters. Every token sees the whole block.
    Patches,
    /// As `Patches`, for latent tokens, which the generation expert takes.
    Latent,
}

/// The labels of an image's tokens and its two delimiters.
pub fn block_labels(fingerprint: &Fingerprint, tokens: usize) -> Vec<u64> {
    (0..tokens + 2).map(|index| fingerprint.label(index, 0, index <= tokens)).collect()
}

/// A block of tokens to append.
pub struct Prefill<'a> {
    /// What the block holds.
    pub kind: BlockKind,
    /// Each token's label.
    pub labels: &'a [u64],
    /// Each token's RoPE position.
    pub positions: &'a [Position],
}

impl Prefill<'_> {
    /// Computes and commits the tokens, if there are any. `fill` writes their embeddings; those of a latent block's
    /// delimiters go last.
    pub fn run(
        &self,
        context: &Context,
        model: &dyn MotModel,
        kv: &mut KvContext,
        fill: impl FnOnce(&Tensor) -> Result<()>,
    ) -> Result<()> {
        let (config, count, earlier) = (model.llm(), self.labels.len(), kv.token_count());
        if count == 0 {
            return Ok(());
        }
        let network = model.network(context)?;
        let generation = (self.kind == BlockKind::Latent).then(|| model.generation(context)).transpose()?;
        let x = context.activations(&[count, config.width])?;
        fill(&x)?;
        kv.reserve(context, count)?;
        let (mut batch, routes) = route_tokens(
            context,
            config,
            &network.expert,
            generation.as_ref().map(|part| &part.expert),
            &[MotSequence { kv, positions: self.positions.to_vec() }],
            ForwardMode::Prefill,
        )?;
        batch.key_ranges = (self.kind == BlockKind::Text)
            .then(|| stage_indices(context, (0..count).flat_map(|index| [0, earlier + index + 1]), Some(2)))
            .transpose()?;
        forward(context, config, &batch, &routes, &x, 0..config.layers)?;
        context.check_finite(&x, c"the context")?;
        kv.commit(self.labels.iter().copied());
        Ok(())
    }
}
