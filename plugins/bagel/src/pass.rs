//! One pass of the trunk over packed blocks: where each row lies, and what it attends to.
//!
//! Attention has its rows block by block. Everything else has the generation expert's first, so that each expert's
//! products are one call.

use crate::config::Config;
use crate::memory::Memory;
use crate::rope::Position;
use crate::trunk::{self, Expert};
use rillet_nn::indices;
use rillet_sdk::{Context, Dtype, Extent, KvAttention, KvSequence, Queries, Result, Span, Tensor, abi};
use std::ops::Range;

pub struct Block<'a> {
    pub memory: &'a Memory,
    /// One for each row.
    pub positions: Vec<Position>,
}

/// What becomes of the blocks' keys and values.
#[derive(Clone, Copy, PartialEq)]
pub enum Keys {
    /// There is one block, and it goes into its memory's room. Nothing else is wanted of it.
    Stored,
    /// They are seen and forgotten.
    Passing,
    /// Each block is one row. Where in its memory's room that goes is on the device, so that a graph can hold the pass.
    Tokens,
}

pub struct Pass<'a> {
    /// Runs of rows, each with its expert.
    pub shares: Vec<(&'a Expert, Range<usize>)>,
    /// As [`rillet_nn::SplitHeads`] takes them.
    pub places: Tensor,
    pub angles: Tensor,
    pub ranges: Option<Tensor>,
    pub keys: Keys,
    /// Each block's memory and its number of rows.
    pub blocks: Vec<(&'a Memory, usize)>,
}

/// Host i32 on the device, for this call.
pub fn staged(context: &Context, values: impl IntoIterator<Item = usize>, width: Option<usize>) -> Result<Tensor> {
    let values: Vec<i32> = values.into_iter().map(|value| value as i32).collect();
    let shape = width.map_or(vec![values.len()], |width| vec![values.len() / width, width]);
    context.stage(&indices(values, &shape), Dtype::I32)
}

impl<'a> Pass<'a> {
    /// With `generation`, that expert has all but the first and last row of each block.
    pub fn new(
        context: &Context,
        config: &Config,
        understanding: &'a Expert,
        generation: Option<&'a Expert>,
        blocks: &[Block<'a>],
        keys: Keys,
    ) -> Result<Self> {
        let (mut distinct, mut generated, mut understood) = (Vec::new(), Vec::new(), Vec::new());
        for Block { positions, .. } in blocks {
            for (index, position) in positions.iter().enumerate() {
                distinct.extend(Some(*position).filter(|position| distinct.last() != Some(position)));
                let (row, inner) = (generated.len() + understood.len(), index > 0 && index + 1 < positions.len());
                if generation.is_some() && inner { &mut generated } else { &mut understood }.push([
                    row,
                    0,
                    row,
                    distinct.len() - 1,
                ]);
            }
        }
        let (split, rows) = (generated.len(), generated.len() + understood.len());
        let run = if keys == Keys::Stored { rows } else { trunk::most_shared_rows(context) };
        let runs = (split..rows).step_by(run).map(|first| (understanding, first..rows.min(first + run)));
        Ok(Self {
            shares: generation.map(|expert| (expert, 0..split)).into_iter().chain(runs).collect(),
            places: staged(context, generated.into_iter().chain(understood).flatten(), Some(4))?,
            angles: context.stage(&config.rope.table(&distinct), Dtype::F32)?,
            ranges: None,
            keys,
            blocks: blocks.iter().map(|block| (block.memory, block.positions.len())).collect(),
        })
    }

    pub fn only_stores(&self) -> bool {
        self.keys == Keys::Stored
    }

    /// Where a layer's keys and values are made.
    pub fn targets(&self, context: &Context, config: &Config, layer: usize) -> Result<Vec<Extent>> {
        if self.keys != Keys::Passing {
            return self.blocks.iter().map(|(memory, _)| memory.kv.target(context, layer, &[memory.room])).collect();
        }
        let shape = [self.places.shape()[0], config.key_heads, config.head_size()];
        Ok(vec![Extent::new(context.activations(&shape)?, context.activations(&shape)?)])
    }

    /// `heads` is the queries and the place for their results.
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
        let end = |memory: &Memory| {
            if self.keys == Keys::Passing { memory.rows() } else { memory.room.start + memory.room.count }
        };
        let reads: Vec<_> = self.blocks.iter().map(|(memory, _)| [Span { start: 0, count: end(memory) }]).collect();
        let sequences = self.blocks.iter().zip(&reads).map(|((memory, rows), reads)| KvSequence {
            kv: &memory.kv,
            tokens: if self.keys == Keys::Tokens { 0 } else { *rows },
            queries: heads.map_or(0, |_| *rows),
            writes: if self.keys == Keys::Stored { std::slice::from_ref(&memory.room) } else { &[] },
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
        })
    }
}
