//! Sequence parallelism: which of a forward pass's tokens this rank computes.

use crate::Residual;
use rillet_sdk::{Context, Cut, Result, Split, Splitting, Tensor, runs_of};
use std::ops::Range;

/// This rank's contiguous share of a sequence's tokens. On one rank it is all of them.
pub struct TokenShard {
    tokens: Range<usize>,
    /// This rank's share of the tokens that give keys and values, numbered among those.
    kv_tokens: Range<usize>,
    split: [Split; 1],
}

impl TokenShard {
    /// Shares `tokens` evenly among the ranks of the sequence group.
    pub fn new(context: &Context, tokens: usize) -> Self {
        Self::with_kv_tokens(context, tokens, tokens)
    }

    /// As [`Self::new`], where only the last `kv_tokens` give keys and values, since a KV cache has the others' already.
    pub fn with_kv_tokens(context: &Context, tokens: usize, kv_tokens: usize) -> Self {
        let sequence = context.layout().sequence;
        let (queries, own) = (Cut::even(tokens, sequence.count), sequence.index..sequence.index + 1);
        let runs = runs_of(&queries.runs).map(|run| run.len().min(run.end.saturating_sub(tokens - kv_tokens)));
        let keys = Cut { runs: runs.collect(), ..queries };
        Self { tokens: queries.runs_at(own.clone()), kv_tokens: keys.runs_at(own), split: [Split { queries, keys }] }
    }

    /// The indices of this rank's tokens in the whole sequence.
    pub fn tokens(&self) -> Range<usize> {
        self.tokens.clone()
    }

    /// The residual stream that starts as `x`, this rank's `[tokens, width]`. Modulation and RoPE then use global indices.
    pub fn residual(&self, x: Tensor) -> Residual {
        Residual::new(x).within(self.tokens.start, self.split[0].queries.total())
    }

    /// Fills the other ranks' tokens of `whole`, `[all tokens, ..]`, in which this rank has written its own.
    pub fn all_gather(&self, context: &Context, whole: &Tensor) -> Result<()> {
        context.gather(context.layout().sequence, whole, &self.split[0].queries.runs)
    }

    /// Where the tokens that give keys and values lie among this rank's own: at the end.
    pub(super) fn local_kv_tokens(&self) -> Range<usize> {
        self.tokens.len() - self.kv_tokens.len()..self.tokens.len()
    }

    /// As [`Self::residual`], for this rank's keys.
    pub(super) fn keys(&self, keys: Tensor) -> Residual {
        Residual::new(keys).within(self.kv_tokens.start, self.split[0].keys.total())
    }

    pub(super) fn splitting(&self) -> Splitting<'_> {
        Splitting::new(&self.split)
    }
}
