//! All-gather, broadcast, all-reduce and reduce-scatter within a group of ranks. `rillet_host` documents them.

pub mod arithmetic;

use crate::context::Context;
use crate::transport::members;
use arithmetic::add_up;
use rillet_base::{Group, Result, Tensor, ensure, runs_of, shares};

/// Up to this size a second exchange costs more than sending everything to everyone.
const SMALL_BYTES: usize = 256 << 10;
/// Runs of this many elements stay aligned.
const UNIT: usize = 8;

fn check(context: &Context, group: Group, tensor: &Tensor, runs: Option<&[usize]>) -> Result<()> {
    let all = context.layout().all();
    let last = group.count.saturating_sub(1).saturating_mul(group.stride).saturating_add(group.first);
    let within = group.index < group.count
        && group.stride > 0
        && last < all.count
        && members(group).nth(group.index) == Some(all.index);
    ensure!(within, InvalidArgument, "{group:?} is not a group of rank {} of {}", all.index, all.count);
    let total = runs.map(|runs| runs.iter().fold(0usize, |sum, run| sum.saturating_add(*run)));
    let fits = tensor.is_dense() && total.is_none_or(|total| tensor.shape().first() == Some(&total));
    ensure!(fits, InvalidArgument, "{tensor:?} must be dense, and as long as its runs {runs:?}");
    context.queue.check_resident([tensor])
}

/// Puts the context's later work behind every collective that has started.
pub fn finish(context: &Context) -> Result<()> {
    context.services.world.as_ref().map_or(Ok(()), |world| world.finish(&context.queue))
}

/// Starts an all-gather, which [`finish`] completes.
pub fn all_gather(context: &Context, group: Group, whole: &Tensor, runs: &[usize]) -> Result<()> {
    check(context, group, whole, Some(runs))?;
    if group.count == 1 {
        return Ok(());
    }
    let mut exchange = context.exchange()?;
    exchange.all_gather(group, whole, runs);
    exchange.detach()
}

pub fn broadcast(context: &Context, group: Group, tensor: &Tensor, from: usize) -> Result<()> {
    check(context, group, tensor, None)?;
    let runs: Vec<_> = (0..group.count).map(|index| if index == from { tensor.elements() } else { 0 }).collect();
    all_gather(context, group, &tensor.reshape(&[tensor.elements()]), &runs).and_then(|()| finish(context))
}

/// Adds to `out` what each member has for this one. `sent` is what this one has for each.
fn add_received(context: &Context, group: Group, sent: impl Iterator<Item = Tensor>, out: &Tensor) -> Result<()> {
    let (received, mut exchange) =
        (context.queue.scratch(out.dtype(), &[&[group.count], out.shape()].concat())?, context.exchange()?);
    for (index, (rank, part)) in members(group).zip(sent).enumerate() {
        exchange.send(rank, part);
        exchange.receive(rank, received.at(0, index));
    }
    exchange.finish().and_then(|()| add_up(&context.queue, &received, out))
}

/// An all-reduce that adds to `out`, or with `runs` a reduce-scatter.
pub fn reduce(context: &Context, group: Group, parts: &Tensor, runs: Option<&[usize]>, out: &Tensor) -> Result<()> {
    check(context, group, parts, runs).and(check(context, group, out, None))?;
    let own = runs.and_then(|runs| runs_of(runs).nth(group.index)).map_or(parts.clone(), |run| parts.slice(0, run));
    let alike = own.shape() == out.shape() && own.dtype() == out.dtype() && out.dtype().is_float();
    ensure!(alike, InvalidArgument, "{own:?} cannot be added to {out:?}");
    let [flat, flat_out] = [parts, out].map(|tensor| tensor.reshape(&[tensor.elements()]));
    match runs {
        _ if group.count == 1 => add_up(&context.queue, &flat.reshape(&[1, flat.elements()]), &flat_out),
        Some(runs) => add_received(context, group, runs_of(runs).map(|run| parts.slice(0, run)), out),
        None if group.count == 2 || parts.bytes() <= SMALL_BYTES => {
            add_received(context, group, std::iter::repeat(flat), &flat_out)
        }
        None => {
            let mut runs: Vec<_> =
                shares(flat.elements() / UNIT, group.count).iter().map(|units| units * UNIT).collect();
            runs[group.count - 1] += flat.elements() % UNIT;
            let own = runs_of(&runs).nth(group.index).expect("a run for each member");
            reduce(context, group, &flat, Some(&runs), &flat_out.slice(0, own))?;
            all_gather(context, group, &flat_out, &runs).and_then(|()| finish(context))
        }
    }
}
