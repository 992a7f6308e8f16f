//! One pass of the trunk over packed blocks, with its rows shared out between the experts.
//!
//! Attention has its rows block by block. Everything else has the generation expert's first, so that each expert's
//! products are one call.

use crate::config::Config;
use crate::memory::Memory;
use crate::rope::Position;
use crate::trunk::Expert;
use rillet_nn::llm::{Keys, Pass, most_shared_rows};
use rillet_nn::staged;
use rillet_sdk::{Context, Dtype, Result};
use std::ops::Range;

pub struct Block<'a> {
    pub memory: &'a Memory,
    /// One for each row.
    pub positions: Vec<Position>,
}

/// A run of rows, and its expert.
pub type Run<'a> = (&'a Expert, Range<usize>);

/// With `generation`, that expert has all but the first and last row of each block.
pub fn arrange<'a>(
    context: &Context,
    config: &Config,
    understanding: &'a Expert,
    generation: Option<&'a Expert>,
    blocks: &[Block<'a>],
    keys: Keys,
) -> Result<(Pass<'a>, Vec<Run<'a>>)> {
    let (mut distinct, mut generated, mut understood) = (Vec::new(), Vec::new(), Vec::new());
    for Block { positions, .. } in blocks {
        for (index, position) in positions.iter().enumerate() {
            distinct.extend(Some(*position).filter(|position| distinct.last() != Some(position)));
            let (row, inner) = (generated.len() + understood.len(), index > 0 && index + 1 < positions.len());
            let rows = if generation.is_some() && inner { &mut generated } else { &mut understood };
            rows.push([row, 0, row, distinct.len() - 1]);
        }
    }
    let (split, rows) = (generated.len(), generated.len() + understood.len());
    let run = if keys == Keys::Stored { rows } else { most_shared_rows(context) };
    let runs = (split..rows).step_by(run).map(|first| (understanding, first..rows.min(first + run)));
    let pass = Pass {
        places: staged(context, generated.into_iter().chain(understood).flatten(), Some(4))?,
        angles: context.stage(&config.rope.table(&distinct), Dtype::F32)?,
        ranges: None,
        keys,
        dealt: None,
        blocks: blocks.iter().map(|block| (&block.memory.past, block.positions.len())).collect(),
    };
    Ok((pass, generation.map(|expert| (expert, 0..split)).into_iter().chain(runs).collect()))
}
