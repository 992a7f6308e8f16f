//! Rules of the plugin ABI that both of its sides apply.

use crate::{MAX_RANK, Result, Tensor, error};
use rillet_abi::WeightPart;

/// The most pixels of an image that a caller gives.
pub const MOST_PIXELS: usize = 1 << 28;

/// How many of these rows are left when those that saw a later one are taken off the end.
pub fn whole_rows(labels: &[u64]) -> usize {
    labels.iter().rposition(|label| label & rillet_abi::LABEL_TIED == 0).map_or(0, |last| last + 1)
}

/// The name under which a packed file lists a form of a tensor.
pub fn packed_name(name: &str, form: &str) -> String {
    format!("packed/{form}/{name}")
}

/// Whether a stored tensor serves for one of another shape. GGUF's tools drop sides of 1 from the front.
pub fn same_shape(stored: &[usize], wanted: &[usize]) -> bool {
    wanted.strip_suffix(stored).is_some_and(|dropped| dropped.iter().all(|side| *side == 1))
}

/// The view of a stored tensor that `part` names, with its axis cut into the blocks and the run of each.
pub fn part_of(whole: &Tensor, WeightPart { axis, blocks, run }: WeightPart) -> Result<Tensor> {
    let block =
        whole.shape().get(axis).filter(|side| **side > 0 && side.is_multiple_of(blocks)).map(|side| side / blocks);
    let block = block.filter(|block| run.start.saturating_add(run.count) <= *block && whole.rank() < MAX_RANK);
    let block =
        block.ok_or_else(|| error!(InvalidArgument, "{whole:?} has no {run:?} in {blocks} blocks of axis {axis}"))?;
    Ok(whole.split(axis, block).slice(axis + 1, run.start..run.start + run.count))
}

/// The shape of that part once it is read.
pub fn part_shape(whole: &[usize], part: WeightPart) -> Vec<usize> {
    let side = |(axis, side): (usize, &usize)| {
        if axis == part.axis && part.blocks > 0 { part.blocks * part.run.count } else { *side }
    };
    whole.iter().enumerate().map(side).collect()
}
