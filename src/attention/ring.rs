//! Ring attention (arXiv:2310.01889). The queries stay, and each block's keys and values pass round the ring, the next
//! travelling while one is attended to. The partial results are merged by their log-sum-exp.

use super::{Keys, Router};
use crate::collectives::arithmetic::{Partial, merge, renumber};
use crate::context::Context;
use crate::device::Queue;
use crate::transport::members;
use rillet_base::{Attention, Dtype, Extent, Result, Split, Tensor, ensure, runs_of};
use std::ops::Range;

/// Concatenates ranges of an axis. A broadcast axis stays broadcast, so a key mask stays small.
fn concatenate(queue: &Queue, x: &Tensor, axis: usize, runs: &[Range<usize>]) -> Result<Tensor> {
    let (runs, mut shape): (Vec<_>, _) = (runs.iter().filter(|run| !run.is_empty()).collect(), x.shape().to_vec());
    ensure!(
        runs.iter().all(|run| run.end <= shape[axis]),
        InvalidArgument,
        "the mask {x:?} does not cover all the keys"
    );
    let lengths: Vec<usize> = runs.iter().map(|run| run.len()).collect();
    shape[axis] = lengths.iter().sum();
    if runs.len() < 2 || x.strides()[axis] == 0 {
        let start = runs.first().map_or(0, |run| run.start);
        return Ok(x.slice(axis, start..start + shape[axis]));
    }
    let repeated = (0..x.rank()).filter(|axis| x.strides()[*axis] == 0 && x.shape()[*axis] > 1);
    let once = repeated.fold(x.clone(), |x, axis| x.slice(axis, 0..1));
    let picked =
        queue.scratch(x.dtype(), &[&once.shape()[..axis], &[shape[axis]], &once.shape()[axis + 1..]].concat())?;
    for (from, to) in runs.into_iter().zip(runs_of(&lengths)) {
        queue.copy(&once.slice(axis, from.clone()), &picked.slice(axis, to))?;
    }
    Ok(picked.broadcast(&shape))
}

/// One sequence, as it goes through the rounds.
struct RingSequence<'a> {
    /// The request, with this sequence's queries and their rows of the masks.
    request: Attention,
    split: &'a Split,
    keys: &'a Keys,
    /// The block in hand, without the replicated tokens; none if all its keys are held.
    block: Option<Extent>,
    merged: Option<Partial>,
}

impl RingSequence<'_> {
    /// `place` is the ring position that the block in hand came from. Replicated keys count in the first round alone.
    fn attend(&mut self, context: &Context, place: usize, first: bool) -> Result<()> {
        let (queue, Keys { held, block: own }, cut) = (&context.queue, self.keys, &self.split.keys);
        let Some((own, block)) = own.as_ref().zip(self.block.as_ref()) else {
            let all = Attention::new(self.request.queries.clone(), held.clone(), self.request.out.clone());
            let keys = [0..held.iter().map(Extent::rows).sum(), 0..0, 0..0];
            return if first { Router::of(context).attend(context, &self.masked(queue, all, &keys)?) } else { Ok(()) };
        };
        let before: usize = held.iter().map(Extent::rows).sum();
        let [front, run, rear] =
            cut.parts(context.layout().block(place)).map(|part| before + part.start..before + part.end);
        let (extents, keys) = match first {
            true => (held.iter().chain([own]).cloned().collect(), [0..front.end, run, rear]),
            false if run.is_empty() => return Ok(()),
            false => (vec![block.clone()], [run, 0..0, 0..0]),
        };
        let shape = self.request.queries.shape();
        let part = Partial { out: queue.scratch(Dtype::F32, shape)?, levels: queue.scratch(Dtype::F32, &shape[..2])? };
        let plain = Attention::new(self.request.queries.clone(), extents, part.out.clone());
        Router::of(context).attend(
            context,
            &self.masked(queue, Attention { log_sum_exp: Some(part.levels.clone()), ..plain }, &keys)?,
        )?;
        match &self.merged {
            Some(merged) => merge(queue, &part, merged)?,
            None => self.merged = Some(part),
        }
        Ok(())
    }

    /// A request over only these of the keys, with the sequence's settings.
    fn masked(&self, queue: &Queue, plain: Attention, keys: &[Range<usize>; 3]) -> Result<Attention> {
        let Attention { ranges, bias, scale, approximate, .. } = &self.request;
        Ok(Attention {
            ranges: ranges.as_ref().map(|ranges| renumber(queue, ranges, keys)).transpose()?,
            bias: bias.as_ref().map(|bias| concatenate(queue, bias, 2, keys)).transpose()?,
            scale: *scale,
            approximate: *approximate,
            ..plain
        })
    }
}

/// `request` has this block's queries, and the masks of all.
pub fn attend(context: &Context, request: &Attention, splits: &[Split], keys: &[Keys]) -> Result<()> {
    let (queue, layout, ring) = (&context.queue, context.layout(), context.layout().ring());
    let (mut sequences, [mut own_rows, mut all_rows]) = (Vec::new(), [0..0, 0..0]);
    for (split, keys) in splits.iter().zip(keys) {
        let parts = split.queries.parts(layout.block(ring.index));
        own_rows = own_rows.end..own_rows.end + parts.iter().map(Range::len).sum::<usize>();
        all_rows = all_rows.end..all_rows.end + split.queries.total();
        let rows_of = |mask: &Option<Tensor>| {
            mask.as_ref().map(|mask| concatenate(queue, &mask.slice(0, all_rows.clone()), 0, &parts)).transpose()
        };
        let [queries, out] = [&request.queries, &request.out].map(|all| all.slice(0, own_rows.clone()));
        let run = |x: &Tensor| x.slice(0, split.keys.front..x.shape()[0] - split.keys.rear);
        sequences.push(RingSequence {
            request: Attention {
                queries,
                out,
                ranges: rows_of(&request.ranges)?,
                bias: rows_of(&request.bias)?,
                ..request.clone()
            },
            block: keys.block.as_ref().map(|block| Extent::new(run(&block.keys), run(&block.values))),
            merged: None,
            split,
            keys,
        });
    }
    let place = |steps_back: usize| (ring.index + ring.count - steps_back) % ring.count;
    let [next, previous] =
        [ring.count - 1, 1].map(|steps_back| members(ring).nth(place(steps_back)).expect("a member"));
    for round in 0..ring.count {
        let (mut exchange, mut arriving) = (context.exchange()?, Vec::new());
        for RingSequence { block, split, .. } in sequences.iter().filter(|_| round + 1 < ring.count) {
            let rows = split.keys.runs_at(layout.block(place(round + 1))).len();
            let mut pass_on = |x: &Tensor| {
                let arrival = queue.scratch(x.dtype(), &[rows, x.shape()[1], x.shape()[2]])?;
                exchange.send(next, x.clone());
                exchange.receive(previous, arrival.clone());
                Result::Ok(arrival)
            };
            arriving.push(
                block
                    .as_ref()
                    .map(|block| Result::Ok(Extent::new(pass_on(&block.keys)?, pass_on(&block.values)?)))
                    .transpose()?,
            );
        }
        exchange.start()?;
        let mut asking = sequences.iter_mut().filter(|sequence| sequence.request.queries.elements() > 0);
        asking.try_for_each(|sequence| sequence.attend(context, place(round), round == 0))?;
        exchange.finish()?;
        sequences.iter_mut().zip(arriving).for_each(|(sequence, block)| sequence.block = block);
    }
    sequences.iter().try_for_each(|sequence| {
        sequence.merged.iter().try_for_each(|merged| queue.copy(&merged.out, &sequence.request.out))
    })
}
