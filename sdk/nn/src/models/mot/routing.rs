//! Assigning a batch's tokens to the two experts.
//!
//! Attention orders tokens by sequence. The hidden states have all the generation expert's tokens first, so that each
//! of an expert's projections is one GEMM.

use super::{Expert, MotConfig};
use crate::llm::{ForwardBatch, ForwardMode, KvContext, Position, max_batched_tokens};
use crate::stage_indices;
use rillet_sdk::{Context, Result};
use std::ops::Range;

/// One sequence's new tokens.
pub struct MotSequence<'a> {
    /// The context that they follow.
    pub kv: &'a KvContext,
    /// Each new token's RoPE position.
    pub positions: Vec<Position>,
}

/// An expert, and a range of the hidden states that it computes.
pub type Route<'a> = (&'a Expert, Range<usize>);

/// Packs the sequences, without a mask. With `generation`, that expert takes all but the first and last token of each,
/// which are an image's delimiters, and its route comes first.
pub fn route_tokens<'a>(
    context: &Context,
    config: &MotConfig,
    understanding: &'a Expert,
    generation: Option<&'a Expert>,
    sequences: &[MotSequence<'a>],
    mode: ForwardMode,
) -> Result<(ForwardBatch<'a>, Vec<Route<'a>>)> {
    let (mut distinct, mut generated, mut understood) = (Vec::new(), Vec::new(), Vec::new());
    for MotSequence { positions, .. } in sequences {
        for (index, position) in positions.iter().enumerate() {
            distinct.extend(Some(*position).filter(|position| distinct.last() != Some(position)));
            let (token, inner) = (generated.len() + understood.len(), index > 0 && index + 1 < positions.len());
            let slots = if generation.is_some() && inner { &mut generated } else { &mut understood };
            slots.push([token, 0, token, distinct.len() - 1]);
        }
    }
    let (split, tokens) = (generated.len(), generated.len() + understood.len());
    let chunk = if mode == ForwardMode::Prefill { tokens } else { max_batched_tokens(context) };
    let routes = (split..tokens).step_by(chunk).map(|first| (understanding, first..tokens.min(first + chunk)));
    let batch = ForwardBatch {
        slots: stage_indices(context, generated.into_iter().chain(understood).flatten(), Some(4))?,
        rope: config.rope.stage(context, &distinct)?,
        key_ranges: None,
        mode,
        sequences: sequences.iter().map(|sequence| (sequence.kv, sequence.positions.len())).collect(),
        sharding: None,
    };
    Ok((batch, generation.map(|expert| (expert, 0..split)).into_iter().chain(routes).collect()))
}
