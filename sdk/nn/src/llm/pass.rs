//! One pass over packed blocks, each of which follows a context: where each row lies, and what it attends to.

use super::KvContext;
use crate::parallel::{owner_of, runs_branch};
use rillet_sdk::{Context, Cut, Extent, KvAttention, KvSequence, Queries, Result, Span, Split, Splitting, Tensor, abi};

/// What becomes of the blocks' keys and values.
#[derive(Clone, Copy, PartialEq)]
pub enum Keys {
    /// There is one block, and it goes into its context's room.
    Stored,
    /// They are seen and forgotten.
    Passing,
    /// Each block is one row. Where in its context's room that goes is on the device, so that a graph can hold the pass.
    Tokens,
}

pub struct Pass<'a> {
    /// As [`QkNormRope`](crate::SplitHeads) takes them.
    pub places: Tensor,
    pub angles: Tensor,
    pub ranges: Option<Tensor>,
    pub keys: Keys,
    /// Each block's context and its number of rows.
    pub blocks: Vec<(&'a KvContext, usize)>,
    /// None when every replica has the same rows.
    pub dealt: Option<TokenSharding>,
}

/// How the rows of a pass are shared among the ranks.
pub struct TokenSharding {
    /// One for each of this rank's blocks.
    splits: Vec<Split>,
    /// The rows of each of the layout's `replicas`.
    pub holdings: Vec<usize>,
}

impl TokenSharding {
    /// `blocks` has the branch and the tokens of each block on any rank. Each also has `marks` joint rows at either end.
    pub fn new(context: &Context, blocks: &[(usize, usize)], marks: usize) -> Self {
        let (layout, mut splits) = (context.layout(), Vec::new());
        let (ranks, mut holdings) = (layout.sequence.count, vec![0; layout.replicas.count]);
        for (branch, tokens) in blocks {
            let cut = Cut { front: marks, rear: marks, ..Cut::even(*tokens, ranks) };
            (0..ranks).for_each(|rank| holdings[owner_of(context, *branch) * ranks + rank] += cut.held_by(rank));
            splits.extend(runs_branch(context, *branch).then(|| Split { queries: cut.clone(), keys: cut }));
        }
        Self { splits, holdings }
    }
}

impl Pass<'_> {
    /// Where a layer's keys and values are made.
    pub fn targets(&self, context: &Context, layer: usize) -> Result<Vec<Extent>> {
        if self.keys == Keys::Passing {
            return Ok(vec![self.blocks[0].0.passing(context, self.places.shape()[0])?]);
        }
        self.blocks.iter().map(|(past, _)| past.kv.target(context, layer, &[past.room])).collect()
    }

    /// `heads` is the queries and the place for their results. With none, the keys and values are only stored.
    pub fn attend(
        &self,
        context: &Context,
        layer: usize,
        targets: &[Extent],
        heads: Option<[&Tensor; 2]>,
    ) -> Result<()> {
        let Extent { keys, values, .. } = &targets[0];
        let new = &if self.keys == Keys::Tokens {
            Extent::new(keys.slice(0, 0..0), values.slice(0, 0..0))
        } else {
            targets[0].clone()
        };
        let end =
            |past: &KvContext| if self.keys == Keys::Passing { past.rows() } else { past.room.start + past.room.count };
        let reads: Vec<_> = self.blocks.iter().map(|(past, _)| [Span { start: 0, count: end(past) }]).collect();
        let sequences = self.blocks.iter().zip(&reads).map(|((past, rows), reads)| KvSequence {
            kv: &past.kv,
            tokens: if self.keys == Keys::Tokens { 0 } else { *rows },
            queries: heads.map_or(0, |_| *rows),
            writes: if self.keys == Keys::Stored { std::slice::from_ref(&past.room) } else { &[] },
            reads,
        });
        let approximate = self.keys == Keys::Passing && context.wants_fp8(abi::FP8_ATTENTION);
        let queries = heads.map(|[heads, out]| Queries { heads, out, out_scales: None, approximate });
        let sequences = &sequences.collect::<Vec<_>>();
        context.attend_stored(KvAttention {
            layer,
            new,
            sequences,
            queries,
            ranges: self.ranges.as_ref(),
            transform_keys: None,
            splitting: self.dealt.as_ref().map(|dealt| Splitting::new(&dealt.splits)),
        })
    }
}
