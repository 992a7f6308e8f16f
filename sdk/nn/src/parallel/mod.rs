//! This rank's share of a model and of a request. On one rank, every function gives the whole.
//!
//! Tensor parallelism splits heads and channels, sequence parallelism splits tokens, and guidance parallelism gives
//! each rank some of the classifier-free guidance branches. The layout's `replicas` are the sequence and guidance ranks
//! together.

use crate::hadamard_size;
use rillet_sdk::{Context, Dtype, Heads, Result, Tensor, runs_of, share};
use std::ops::Range;

/// This tensor-parallel rank's heads, of a model with `[query heads, KV heads]`.
pub fn own_heads(context: &Context, counts: [usize; 2]) -> Heads {
    let tensor = context.layout().tensor;
    Heads::share(counts, tensor.count, tensor.index)
}

/// This tensor-parallel rank's channels, which are split in multiples of `unit`.
pub fn own_channels(context: &Context, channels: usize, unit: usize) -> Range<usize> {
    let tensor = context.layout().tensor;
    let units = share(channels.div_ceil(unit), tensor.count, tensor.index);
    channels.min(units.start * unit)..channels.min(units.end * unit)
}

/// As [`own_channels`], for the hidden channels of an MLP that may be quantised. In INT8, no rank cuts a rotated block of the down
/// projection's inputs, if there is a block for each.
pub fn own_mlp_channels(context: &Context, channels: usize, unit: usize) -> Range<usize> {
    let is_needed = |block: &usize| {
        context.linear_quantization() == Some(Dtype::I8) && channels / block >= context.layout().tensor.count
    };
    own_channels(context, channels, hadamard_size(channels).filter(is_needed).unwrap_or(unit))
}

/// A range times a factor, such as the channels of a range of heads.
pub fn scaled(run: &Range<usize>, by: usize) -> Range<usize> {
    run.start * by..run.end * by
}

/// Adds a row-parallel layer's output to `x`. `body` accumulates this rank's partial sum into the tensor that it is
/// given, and the partial sums of the tensor-parallel ranks are all-reduced. On one rank, `body` is given `x` itself.
pub fn all_reduce(context: &Context, x: &Tensor, body: impl FnOnce(&Tensor) -> Result<()>) -> Result<()> {
    let tensor = context.layout().tensor;
    if tensor.count == 1 {
        return body(x);
    }
    let part = context.scratch(x.dtype(), x.shape())?;
    context.zero(&part)?;
    body(&part).and_then(|()| context.sum_into(tensor, &part, None, x))
}

/// The guidance-parallel rank that runs a branch.
pub fn owner_of(context: &Context, branch: usize) -> usize {
    branch % context.layout().guidance.count
}

/// Whether this rank runs a guidance branch.
pub fn runs_branch(context: &Context, branch: usize) -> bool {
    owner_of(context, branch) == context.layout().guidance.index
}

/// This sequence-parallel rank's shard of a sequence of `tokens`.
pub fn own_tokens(context: &Context, tokens: usize) -> Range<usize> {
    let sequence = context.layout().sequence;
    share(tokens, sequence.count, sequence.index)
}

/// Where each of these guidance branches lies when this rank's shards of them are packed end to end. A branch has
/// `tokens` over all ranks. One that another rank runs gets an empty range.
pub fn branch_tokens(context: &Context, branches: impl Iterator<Item = usize>, tokens: usize) -> Vec<Range<usize>> {
    let own = own_tokens(context, tokens).len();
    runs_of(&branches.map(|branch| if runs_branch(context, branch) { own } else { 0 }).collect::<Vec<_>>()).collect()
}

/// How many of a branch's `tokens` each of the layout's `replicas` has, as an all-gather needs them.
pub fn tokens_per_replica(context: &Context, branch: usize, tokens: usize) -> Vec<usize> {
    let (layout, owner) = (context.layout(), owner_of(context, branch));
    let ranks = layout.sequence.count;
    (0..layout.replicas.count)
        .map(|replica| if replica / ranks == owner { share(tokens, ranks, replica % ranks).len() } else { 0 })
        .collect()
}

/// All-reduces a few host numbers over the layout's `replicas`. Every rank gets the same bits. With several ranks it
/// waits for the device.
pub fn sum_over_replicas<const COUNT: usize>(context: &Context, own: [f64; COUNT]) -> Result<[f64; COUNT]> {
    let replicas = context.layout().replicas;
    if replicas.count == 1 {
        return Ok(own);
    }
    let all = context.scratch(Dtype::F64, &[replicas.count, COUNT])?;
    context.copy(&Tensor::from_vec(own.into(), Dtype::F64, &[COUNT]), &all.at(0, replicas.index))?;
    context.gather(replicas, &all, &vec![1; replicas.count])?;
    let values = context.to_host(&all, Dtype::F64)?.to_vec::<f64>();
    Ok(std::array::from_fn(|which| values.iter().skip(which).step_by(COUNT).sum()))
}
