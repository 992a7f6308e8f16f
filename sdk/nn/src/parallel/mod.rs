//! What this rank has of a model and of a request. On one rank, that is everything.

use rillet_sdk::{Context, Dtype, Heads, Result, Tensor, share};
use std::ops::Range;

/// A tensor rank's heads, of these query heads and key heads.
pub fn own_heads(context: &Context, counts: [usize; 2]) -> Heads {
    let tensor = context.layout().tensor;
    Heads::share(counts, tensor.count, tensor.index)
}

/// A tensor rank's channels, in whole units.
pub fn own_channels(context: &Context, channels: usize, unit: usize) -> Range<usize> {
    let tensor = context.layout().tensor;
    let units = share(channels.div_ceil(unit), tensor.count, tensor.index);
    channels.min(units.start * unit)..channels.min(units.end * unit)
}

pub fn scaled(run: &Range<usize>, by: usize) -> Range<usize> {
    run.start * by..run.end * by
}

/// Lets `body` add this rank's part of a layer to a tensor, and adds the parts of all the tensor ranks to `x`.
pub fn all_reduce(context: &Context, x: &Tensor, body: impl FnOnce(&Tensor) -> Result<()>) -> Result<()> {
    let tensor = context.layout().tensor;
    if tensor.count == 1 {
        return body(x);
    }
    let part = context.scratch(x.dtype(), x.shape())?;
    context.zero(&part)?;
    body(&part).and_then(|()| context.sum_into(tensor, &part, None, x))
}

/// The guidance rank that runs a branch.
pub fn owner_of(context: &Context, branch: usize) -> usize {
    branch % context.layout().guidance.count
}

pub fn runs_branch(context: &Context, branch: usize) -> bool {
    owner_of(context, branch) == context.layout().guidance.index
}

/// This rank's run of a branch's tokens, if it runs that branch.
pub fn own_tokens(context: &Context, tokens: usize) -> Range<usize> {
    let sequence = context.layout().sequence;
    share(tokens, sequence.count, sequence.index)
}

/// How many of a branch's tokens each of the layout's `replicas` has.
pub fn holdings(context: &Context, branch: usize, tokens: usize) -> Vec<usize> {
    let (layout, owner) = (context.layout(), owner_of(context, branch));
    let ranks = layout.sequence.count;
    (0..layout.replicas.count)
        .map(|replica| if replica / ranks == owner { share(tokens, ranks, replica % ranks).len() } else { 0 })
        .collect()
}

/// The sum of what each of the layout's `replicas` gives. Every rank gets the same bits. With several, it waits.
pub fn total<const COUNT: usize>(context: &Context, own: [f64; COUNT]) -> Result<[f64; COUNT]> {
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
