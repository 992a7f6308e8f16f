//! Ulysses attention (DeepSpeed-Ulysses, arXiv:2309.14509) around any backend. Each rank holds a shard of the tokens with all
//! the heads. An all-to-all within the Ulysses group trades that for the whole group's tokens, called a *block*, with a share
//! of the heads.
//! With ring ranks too, `ring` then passes the blocks' keys round. A second all-to-all returns the results.

use super::router::quantize_output;
use super::{Router, ring};
use crate::context::Context;
use crate::transport::{Exchange, Layout, members};
use rillet_base::{Attention, Cut, Dtype, Extent, Heads, Result, Sequence, Span, Split, Tensor, ensure, runs_of};
use std::ops::Range;

/// `rillet_splitting`
pub struct Splitting<'a> {
    pub splits: Vec<Split>,
    pub channels: Option<usize>,
    pub make_queries: &'a dyn Fn() -> Result<()>,
}

/// One sequence's keys, with this rank's heads.
pub struct Keys {
    /// Keys that this rank has already, such as cached ones.
    pub held: Vec<Extent>,
    /// The new keys, which follow `held`: the replicated front tokens, this block's tokens and the replicated rear ones.
    pub block: Option<Extent>,
}

pub struct Ulysses<'a> {
    context: &'a Context,
    layout: Layout,
    splitting: &'a Splitting<'a>,
    /// The heads of each member of the Ulysses group.
    heads: Vec<Heads>,
    exchange: Exchange<'a>,
    /// Tensors that arrive with only their first channels, each with the place that it is copied to.
    narrowed: Vec<[Tensor; 2]>,
}

fn are_equal_parts(heads: &[Range<usize>]) -> bool {
    heads
        .iter()
        .enumerate()
        .all(|(index, part)| !part.is_empty() && *part == (index * heads[0].len()..(index + 1) * heads[0].len()))
}

/// `[rows, heads, channels]` as `[parts, rows, heads of a part, channels]`.
fn by_part(x: &Tensor, parts: usize) -> Tensor {
    x.split(1, x.shape()[1] / parts).permute(&[1, 0, 2, 3])
}

impl<'a> Ulysses<'a> {
    /// `counts` is the query heads and the key heads.
    pub fn new(
        context: &'a Context,
        splitting: &'a Splitting<'a>,
        counts @ [heads, key_heads]: [usize; 2],
    ) -> Result<Self> {
        let layout = context.layout();
        ensure!(
            heads > 0 && heads.is_multiple_of(key_heads),
            InvalidArgument,
            "{heads} heads cannot share {key_heads} key heads"
        );
        let heads =
            (0..layout.ulysses().count).map(|index| Heads::share(counts, layout.ulysses().count, index)).collect();
        Ok(Self { context, layout, splitting, heads, exchange: context.exchange()?, narrowed: Vec::new() })
    }

    fn own(&self) -> &Heads {
        &self.heads[self.layout.ulysses().index]
    }

    /// This rank's heads of keys that are replicated on every rank.
    pub fn own_heads(&self, extent: &Extent) -> Extent {
        Extent::new(extent.keys.slice(1, self.own().keys.clone()), extent.values.slice(1, self.own().keys.clone()))
    }

    fn scratch(&self, like: &Tensor, rows: usize, heads: usize) -> Result<Tensor> {
        self.context.queue.scratch(like.dtype(), &[rows, heads, like.shape()[2]])
    }

    /// A dense tensor for each part of the heads, with no set content, and the copies that join them as `whole`.
    fn parts_of(&self, whole: &Tensor, heads: &[Range<usize>]) -> Result<(Vec<Tensor>, Vec<[Tensor; 2]>)> {
        if are_equal_parts(heads) {
            let view = by_part(whole, heads.len());
            let all = self.context.queue.scratch(view.dtype(), view.shape())?;
            return Ok(((0..heads.len()).map(|index| all.at(0, index)).collect(), vec![[all, view]]));
        }
        let parts: Vec<_> =
            heads.iter().map(|heads| self.scratch(whole, whole.shape()[0], heads.len())).collect::<Result<_>>()?;
        Ok((
            parts.clone(),
            parts.into_iter().zip(heads).map(|(part, heads)| [part, whole.slice(1, heads.clone())]).collect(),
        ))
    }

    /// Brings to `to` this rank's heads of the replicated tokens, and of the runs of these members of the sequence group.
    fn collect(
        &mut self,
        x: &Tensor,
        cut: &Cut,
        from: Range<usize>,
        heads: &[Range<usize>],
        channels: Option<usize>,
        to: &Tensor,
    ) -> Result<()> {
        let (queue, sequence, [rows, _, size]) = (&self.context.queue, self.layout.sequence(), x.dims());
        ensure!(
            rows == cut.held_by(sequence.index),
            InvalidArgument,
            "{x:?} is not the share of member {} in {cut:?}",
            sequence.index
        );
        let (own, end) = (x.slice(1, heads[self.layout.ulysses().index].clone()), to.shape()[0]);
        queue.copy(&own.slice(0, 0..cut.front), &to.slice(0, 0..cut.front))?;
        queue.copy(&own.slice(0, rows - cut.rear..rows), &to.slice(0, end - cut.rear..end))?;

        let (channels, mut middle) =
            (channels.map_or(size, |channels| channels.min(size)), to.slice(0, cut.front..end - cut.rear));
        let (parts, copies) = self.parts_of(&x.slice(0, cut.front..rows - cut.rear).slice(2, 0..channels), heads)?;
        copies.iter().try_for_each(|[part, view]| queue.copy(view, part))?;
        if channels < size {
            let place = middle.slice(2, 0..channels);
            queue.zero(&middle)?;
            middle = queue.scratch(place.dtype(), place.shape())?;
            self.narrowed.push([middle.clone(), place]);
        }
        for ((member, rank), run) in members(sequence).enumerate().skip(from.start).zip(runs_of(&cut.runs[from])) {
            self.exchange.send(rank, parts[member % parts.len()].clone());
            self.exchange.receive(rank, middle.slice(0, run));
        }
        Ok(())
    }

    /// Asks for this rank's heads of a sequence's new keys and values: of all of them, or else of this block. They arrive in
    /// `place` if there is one.
    pub fn request_keys(&mut self, new: &Extent, cut: &Cut, all: bool, place: Option<Extent>) -> Result<Extent> {
        let from = if all { 0..cut.runs.len() } else { self.layout.block(self.layout.ring().index) };
        let (rows, heads) = (
            cut.front + cut.runs_at(from.clone()).len() + cut.rear,
            self.heads.iter().map(|heads| heads.keys.clone()).collect::<Vec<_>>(),
        );
        let scratch = |like| self.scratch(like, rows, self.own().keys.len());
        let to = match place.filter(|place| place.rows() == rows && place.keys.dtype() == new.keys.dtype()) {
            Some(place) => place,
            None => Extent::new(scratch(&new.keys)?, scratch(&new.values)?),
        };
        self.collect(&new.keys, cut, from.clone(), &heads, self.splitting.channels, &to.keys)?;
        self.collect(&new.values, cut, from, &heads, None, &to.values).map(|()| to)
    }

    fn query_heads(&self) -> Vec<Range<usize>> {
        self.heads.iter().map(|heads| heads.queries.clone()).collect()
    }

    /// The rows of each sequence's queries: those that this rank has, and those of its block.
    fn query_rows(&self) -> [Vec<usize>; 2] {
        let (cuts, block) =
            (self.splitting.splits.iter().map(|split| &split.queries), self.layout.block(self.layout.ring().index));
        [
            cuts.clone().map(|cut| cut.held_by(self.layout.sequence().index)).collect(),
            cuts.map(|cut| cut.parts(block.clone()).iter().map(Range::len).sum()).collect(),
        ]
    }

    /// Starts the all-to-all of the keys, has the queries computed meanwhile, and gives this block's queries once all has
    /// arrived.
    pub fn all_to_all(&mut self, queries: Option<&Tensor>) -> Result<Option<Tensor>> {
        self.exchange.start()?;
        (self.splitting.make_queries)()?;
        let ([held, rows], heads, splitting) = (self.query_rows(), self.query_heads(), self.splitting);
        let block =
            queries.map(|queries| self.scratch(queries, rows.iter().sum(), self.own().queries.len())).transpose()?;
        if let Some((queries, block)) = queries.zip(block.as_ref()) {
            ensure!(
                queries.shape()[0] == held.iter().sum::<usize>(),
                InvalidArgument,
                "the splits give this rank {held:?} queries, not {queries:?}"
            );
            for ((split, from), to) in splitting.splits.iter().zip(runs_of(&held)).zip(runs_of(&rows)) {
                let members = self.layout.block(self.layout.ring().index);
                self.collect(
                    &queries.slice(0, from),
                    &split.queries,
                    members,
                    &heads,
                    splitting.channels,
                    &block.slice(0, to),
                )?;
            }
        }
        self.exchange.finish()?;
        self.narrowed.drain(..).try_for_each(|[from, to]| self.context.queue.copy(&from, &to))?;
        Ok(block)
    }

    fn check(&self, request: &Attention) -> Result<()> {
        let Attention { queries, ranges, bias, .. } = request;
        let count: usize = self.splitting.splits.iter().map(|split| split.queries.total()).sum();
        request.validate_output()?;
        ensure!(
            request.log_sum_exp.is_none() && queries.dtype().is_float(),
            Unsupported,
            "split attention has no log-sum-exp and no FP8 input"
        );
        let whole = ranges
            .as_ref()
            .is_none_or(|ranges| ranges.shape() == [count, 2] && ranges.dtype() == Dtype::I32 && ranges.is_dense())
            && bias.as_ref().is_none_or(|bias| bias.rank() == 3 && bias.shape()[..2] == [count, queries.shape()[1]]);
        ensure!(
            whole,
            InvalidArgument,
            "the ranges {ranges:?} and the bias {bias:?} must be those of all {count} queries"
        );
        self.context.queue.check_resident(request.tensors().flatten())
    }

    /// `queries` is what `all_to_all` gave. Only the outputs, the masks and the settings of `request` count.
    pub fn attend(mut self, request: &Attention, queries: Tensor, keys: Vec<Keys>) -> Result<()> {
        self.check(request)?;
        let (queue, [_, rows]) = (&self.context.queue, self.query_rows());
        let wide = if request.out_scales.is_some() {
            queue.scratch(queries.dtype(), request.out.shape())?
        } else {
            request.out.clone()
        };
        let mut block = Attention {
            queries: queries.clone(),
            out: queue.scratch(wide.dtype(), queries.shape())?,
            out_scales: None,
            bias: request.bias.as_ref().map(|bias| bias.slice(1, self.own().queries.clone())),
            sequences: Vec::new(),
            extents: Vec::new(),
            ..request.clone()
        };
        if self.layout.ring().count > 1 {
            ring::attend(self.context, &block, &self.splitting.splits, &keys)?;
        } else if queries.elements() > 0 {
            for (Keys { held, block: new }, run) in keys.into_iter().zip(runs_of(&rows)) {
                let start = block.extents.len();
                block.extents.extend(held.into_iter().chain(new));
                let extents = Span { start, count: block.extents.len() - start };
                block.sequences.push(Sequence { queries: Span { start: run.start, count: run.len() }, extents });
            }
            Router::of(self.context).attend(self.context, &block)?;
        }
        self.all_to_all_back(&block.out, &wide)?;
        quantize_output(self.context, &wide, request)
    }

    /// The reverse all-to-all: each member of the Ulysses group gets the results of its own shard and of the replicated
    /// tokens.
    fn all_to_all_back(&mut self, results: &Tensor, out: &Tensor) -> Result<()> {
        let ([held, rows], ulysses, (parts, copies)) =
            (self.query_rows(), self.layout.ulysses(), self.parts_of(out, &self.query_heads())?);
        for ((split, held), rows) in self.splitting.splits.iter().zip(runs_of(&held)).zip(runs_of(&rows)) {
            let cut =
                Cut { runs: split.queries.runs[self.layout.block(self.layout.ring().index)].to_vec(), ..split.queries };
            let lengths = [cut.front, cut.runs[ulysses.index], cut.rear];
            for (member, rank) in members(ulysses).enumerate() {
                for (sent, received) in cut.parts(member..member + 1).into_iter().zip(runs_of(&lengths)) {
                    self.exchange.send(rank, results.slice(0, rows.clone()).slice(0, sent));
                    self.exchange.receive(rank, parts[member].slice(0, held.clone()).slice(0, received));
                }
            }
        }
        self.exchange.finish()?;
        copies.iter().try_for_each(|[part, view]| self.context.queue.copy(part, view))
    }
}

/// `attend_split` of the host table.
pub fn attend_split(context: &Context, request: &Attention, splitting: &Splitting) -> Result<()> {
    if context.layout().sequence().count == 1 {
        return (splitting.make_queries)().and_then(|()| Router::of(context).attend(context, request));
    }
    // The masks are for more queries and keys than these.
    Attention { ranges: None, bias: None, ..request.clone() }.validate()?;
    let plain = !request.is_packed()
        && request.key_dtype().is_float()
        && request.sequences.iter().all(|sequence| sequence.extents.count > 0);
    ensure!(plain, InvalidArgument, "each sequence of a split attention needs an extent, and none may be in 8 bits");
    let heads = request.queries.shape()[1];
    let (mut ulysses, mut keys) = (Ulysses::new(context, splitting, [heads, heads / request.group()])?, Vec::new());
    for (sequence, split) in request.sequences.iter().zip(&splitting.splits) {
        let (new, joint) = request.extents_of(sequence).split_last().expect("it has one");
        let held = joint.iter().map(|extent| ulysses.own_heads(extent)).collect();
        keys.push(Keys { held, block: Some(ulysses.request_keys(new, &split.keys, false, None)?) });
    }
    let queries = ulysses.all_to_all(Some(&request.queries))?.expect("there are queries");
    ulysses.attend(request, queries, keys)
}
