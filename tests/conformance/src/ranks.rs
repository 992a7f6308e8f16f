//! Collectives, and attention over shared tokens against what one rank gives. Every rank draws the same inputs.

use crate::int8_groups::{self, Groups};
use crate::trial::{Trial, limit, roundings};
use rillet_sdk::{
    Attention, Context, Cut, Dtype, Extent, Kv, KvAttention, KvRows, KvSequence, Queries, Result, Sequence, Span,
    Split, Splitting, Tensor, ensure, function_table, runs_of, shares,
};
use std::ffi::c_void;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Extra {
    Nothing,
    /// The first queries see nothing of any later block.
    Causal,
    /// Some are empty, and some beyond the keys.
    Ranges,
    /// It hides the first half of the keys from every third query.
    Bias,
    KeyBias,
    FewChannels,
    Fp8Output,
    Int8Output,
}

/// The joint tokens in front, the split ones and those at the rear: of the queries, and of the keys. Then the keys of an
/// earlier extent.
type Tokens = ([usize; 3], [usize; 3], usize);

const SEQUENCES: [&[Tokens]; 6] = [
    &[([0, 24, 0], [0, 24, 0], 0), ([0, 24, 0], [0, 24, 0], 0)],
    &[([0, 7, 0], [0, 7, 0], 0), ([0, 1, 0], [0, 2, 0], 0)],
    &[([2, 13, 0], [9, 13, 0], 0)],
    &[([0, 13, 0], [0, 13, 5], 0), ([0, 10, 3], [0, 10, 4], 6)],
    &[([1, 201, 1], [1, 201, 1], 37)],
    &[([3, 0, 0], [4, 0, 0], 0)],
];
/// Query heads, key heads and the head size.
const HEADS: [[usize; 3]; 4] = [[4, 4, 128], [6, 2, 64], [5, 5, 32], [3, 1, 128]];
const KEPT_CHANNELS: usize = 24;

fn cut(context: &Context, [front, tokens, rear]: [usize; 3]) -> Cut {
    Cut { front, rear, ..Cut::even(tokens, context.layout().sequence.count) }
}

/// The rows that this rank has of sequences that are cut so.
fn own_rows(context: &Context, whole: &Tensor, cuts: &[&Cut]) -> Result<Tensor> {
    let (rank, totals): (_, Vec<_>) = (context.layout().sequence.index, cuts.iter().map(|cut| cut.total()).collect());
    let parts = cuts
        .iter()
        .zip(runs_of(&totals))
        .flat_map(|(cut, rows)| cut.parts(rank..rank + 1).map(|part| whole.slice(0, rows.clone()).slice(0, part)));
    let parts: Vec<_> = parts.collect();
    let lengths: Vec<_> = parts.iter().map(|part| part.shape()[0]).collect();
    let own = context.owned(whole.dtype(), &[&[lengths.iter().sum()], &whole.shape()[1..]].concat())?;
    parts
        .iter()
        .zip(runs_of(&lengths))
        .try_for_each(|(part, rows)| context.copy(part, &own.slice(0, rows)))
        .map(|()| own)
}

fn heads(trial: &mut Trial, shape: [usize; 3], channels: usize) -> Result<Tensor> {
    let values = trial.normal(shape.iter().product(), 1.0).into_iter().enumerate();
    let values = values.map(|(index, value)| if index % shape[2] < channels { value } else { 0.0 }).collect();
    Ok(trial.upload(trial.context.dtype(), &shape, 0, values)?.tensor)
}

fn masked(trial: &mut Trial, request: Attention, extra: Extra) -> Result<Attention> {
    let (context, [count, heads, _]) = (trial.context, request.queries.dims());
    let longest = request.sequences.iter().map(|sequence| request.keys_of(sequence)).max().unwrap_or(0);
    let within = request.sequences.iter().flat_map(|sequence| 0..sequence.queries.count as i32);
    let range = |query: i32| {
        if extra == Extra::Causal { [0, query + 1] } else { [query * 7 % 23 - 1, query * 13 % (longest as i32 + 3)] }
    };
    let ranges =
        context.keep(&Tensor::from_vec(within.flat_map(range).collect(), Dtype::I32, &[count, 2]), Dtype::I32)?;
    let shape = if extra == Extra::Bias { [count, heads, longest] } else { [1, 1, longest] };
    let hidden = |index: usize| {
        extra == Extra::Bias && (index / (heads * longest)).is_multiple_of(3) && index % longest < longest / 2
    };
    let bias = trial.normal(shape.iter().product(), 1.0).into_iter().enumerate();
    let bias = trial.upload(
        Dtype::F32,
        &shape,
        0,
        bias.map(|(index, bias)| if hidden(index) { f32::NEG_INFINITY } else { bias }).collect(),
    )?;
    Ok(Attention {
        ranges: matches!(extra, Extra::Causal | Extra::Ranges).then_some(ranges),
        bias: matches!(extra, Extra::Bias | Extra::KeyBias).then(|| bias.tensor.broadcast(&[count, heads, longest])),
        ..request
    })
}

fn check_attention(
    trial: &mut Trial,
    tokens: &[Tokens],
    shape @ [query_heads, key_heads, size]: [usize; 3],
    extra: Extra,
) -> Result<()> {
    let (context, channels) = (trial.context, if extra == Extra::FewChannels { KEPT_CHANNELS } else { size });
    let splits: Vec<_> = tokens
        .iter()
        .map(|(queries, keys, _)| Split { queries: cut(context, *queries), keys: cut(context, *keys) })
        .collect();
    let (cuts, rank): (Vec<_>, _) =
        (splits.iter().map(|split| &split.queries).collect(), context.layout().sequence.index);
    let (mut extents, mut own_extents) = (Vec::new(), Vec::new());
    for (Split { keys, .. }, (.., earlier)) in splits.iter().zip(tokens) {
        let mut extent = |rows| {
            Result::Ok(Extent::new(
                heads(trial, [rows, key_heads, size], channels)?,
                heads(trial, [rows, key_heads, size], size)?,
            ))
        };
        let (joint, new) = (extent(*earlier)?, extent(keys.total())?);
        own_extents.extend([
            joint.clone(),
            Extent::new(own_rows(context, &new.keys, &[keys])?, own_rows(context, &new.values, &[keys])?),
        ]);
        extents.extend([joint, new]);
    }
    let sequences = |rows: Vec<usize>| {
        let sequence = |(number, rows): (usize, std::ops::Range<usize>)| Sequence {
            queries: Span { start: rows.start, count: rows.len() },
            extents: Span { start: 2 * number, count: 2 },
        };
        runs_of(&rows).enumerate().map(sequence).collect()
    };
    let queries = heads(trial, [cuts.iter().map(|cut| cut.total()).sum(), query_heads, size], channels)?;
    let plain = Attention::new(queries.clone(), extents, context.owned(Dtype::F32, queries.shape())?);
    let whole = masked(
        trial,
        Attention { sequences: sequences(cuts.iter().map(|cut| cut.total()).collect()), ..plain },
        extra,
    )?;
    context.attend(&whole)?;

    let (queries, narrow) = (own_rows(context, &queries, &cuts)?, extra == Extra::Fp8Output);
    let out = trial.output(if narrow { Dtype::Fp8 } else { context.dtype() }, queries.shape(), 0)?;
    let has_groups = extra == Extra::Int8Output && (query_heads * size).is_multiple_of(int8_groups::BLOCK);
    let groups = has_groups.then(|| Groups::new(trial, queries.shape(), int8_groups::BLOCK, 0)).transpose()?;
    let mut request = Attention {
        out: out.tensor.clone(),
        out_scales: narrow.then(|| context.owned(Dtype::F32, &queries.shape()[..1])).transpose()?,
        sequences: sequences(cuts.iter().map(|cut| cut.held_by(rank)).collect()),
        extents: own_extents,
        queries,
        ..whole.clone()
    };
    if let Some(Groups { codes, scales }) = &groups {
        (request.out, request.out_scales) = (codes.clone(), Some(scales.tensor.clone()));
    }
    context.attend_split(&request, Splitting { channels: Some(channels), ..Splitting::new(&splits) })?;
    let mut expected = trial.download(&own_rows(context, &whole.out, &cuts)?)?;
    // The weights are rounded in each of the two attentions.
    let (case, error) = ((tokens, shape, extra), limit(&out, 3 * roundings(context.dtype())));
    if let Some(groups) = groups {
        return groups.compare(trial, case, &expected, error);
    }
    if let Some(scales) = request.out_scales.map(|scales| trial.download(&scales)).transpose()? {
        expected.iter_mut().enumerate().for_each(|(index, value)| *value /= scales[index / (query_heads * size)]);
    }
    trial.compare_within(case, &out, &expected, error)
}

/// Blocks take the rows of those that they evict, in a store that is split by head.
fn check_store(trial: &mut Trial, shape @ [query_heads, key_heads, size]: [usize; 3]) -> Result<()> {
    const BLOCK: usize = 11;
    let (context, span) = (trial.context, |start, count| Span { start, count });
    let (mut whole, mut split) =
        (Kv::new(context, 1, key_heads, size, false)?, Kv::split_by_head(context, 1, key_heads, size, false)?);
    let cut = cut(context, [0, BLOCK, 0]);
    [&mut whole, &mut split].into_iter().try_for_each(|kv| kv.reserve(context, span(0, 30)).map(drop))?;
    let splits = [Split { queries: cut.clone(), keys: cut.clone() }];
    for (writes, seen) in [
        (vec![span(0, BLOCK)], 11),
        (vec![span(11, BLOCK)], 22),
        (vec![span(22, 8), span(4, 3)], 30),
        (vec![span(7, BLOCK)], 30),
    ] {
        let [queries, keys, values] =
            [query_heads, key_heads, key_heads].map(|count| heads(trial, [BLOCK, count, size], size));
        let (queries, new, reads) = (queries?, Extent::new(keys?, values?), &[span(0, seen)]);
        let (expected, asking) = (context.owned(Dtype::F32, queries.shape())?, |heads, out| {
            Some(Queries { heads, out, out_scales: None, approximate: false })
        });
        whole.attend(context, 0, &new, KvRows { writes: &writes, reads }, asking(&queries, &expected), None)?;

        let own = |all: &Tensor| own_rows(context, all, &[&cut]);
        let (own_queries, new) = (own(&queries)?, &Extent::new(own(&new.keys)?, own(&new.values)?));
        let (out, tokens) = (trial.output(context.dtype(), own_queries.shape(), 0)?, new.rows());
        context.attend_stored(KvAttention {
            layer: 0,
            new,
            sequences: &[KvSequence { kv: &split, tokens, queries: tokens, writes: &writes, reads }],
            queries: asking(&own_queries, &out.tensor),
            ranges: None,
            transform_keys: None,
            splitting: Some(Splitting::new(&splits)),
        })?;
        trial.compare((shape, &writes), &out, &trial.download(&own(&expected)?)?, 3 * roundings(context.dtype()))?;
    }
    Ok(())
}

pub fn check_split_attention(trial: &mut Trial) -> Result<()> {
    use Extra::*;
    let extras = [Nothing, Causal, Ranges, Bias, KeyBias, FewChannels, Fp8Output, Int8Output];
    for (row, tokens) in SEQUENCES.into_iter().enumerate() {
        for (column, extra) in extras.into_iter().enumerate() {
            check_attention(trial, tokens, HEADS[(row + column) % HEADS.len()], extra)?;
        }
    }
    HEADS.into_iter().try_for_each(|shape| check_store(trial, shape))
}

pub fn check_collectives(trial: &mut Trial) -> Result<()> {
    let (context, layout) = (trial.context, trial.context.layout());
    for (group, shape @ [rows, width]) in [layout.all, layout.sequence]
        .into_iter()
        .flat_map(|group| [[1, 1], [2, 8], [37, 5], [301, 499]].map(|shape| (group, shape)))
    {
        let (parts, before) = (
            trial.operand(context.dtype(), &[group.count, rows, width], 0)?,
            trial.operand(context.dtype(), &shape, 0)?,
        );
        let sums: Vec<f64> = (0..rows * width)
            .map(|at| before.values[at] + parts.values[at..].iter().step_by(rows * width).sum::<f64>())
            .collect();
        let (runs, own_part) = (shares(rows, group.count), parts.tensor.at(0, group.index));
        let own = runs_of(&runs).nth(group.index).expect("a run for each member");

        let out = trial.output(context.dtype(), &shape, 0)?;
        context.copy(&before.tensor.slice(0, own.clone()), &out.tensor.slice(0, own.clone()))?;
        context.gather(group, &out.tensor, &runs)?;
        trial.compare_within(("gather", group, shape), &out, &before.values, 0.0)?;
        context.sum_into(group, &own_part, None, &out.tensor)?;
        trial.compare(("sum", group, shape), &out, &sums, roundings(context.dtype()))?;

        let out = trial.output(context.dtype(), &[own.len(), width], 0)?;
        context.copy(&before.tensor.slice(0, own.clone()), &out.tensor)?;
        context.sum_into(group, &own_part, Some(&runs), &out.tensor)?;
        trial.compare_within(
            ("sum of a run", group, shape),
            &out,
            &sums[own.start * width..own.end * width],
            limit(&out, roundings(context.dtype())),
        )?;
    }
    Ok(())
}

function_table! {
    struct Nccl {
        fn ncclAllReduce(*const u8, *mut u8, usize, i32, i32, *mut c_void, *mut c_void) -> i32;
    }
}

/// Calls NCCL itself, on the core's communicator and stream.
pub fn check_communicator(trial: &mut Trial) -> Result<()> {
    const COUNT: usize = 1000;
    let [f32_type, maximum, in_progress] = [7, 2, 7];
    let (context, all) = (trial.context, trial.context.layout().all);
    let (parts, out) = (trial.operand(Dtype::F32, &[all.count, COUNT], 0)?, trial.output(Dtype::F32, &[COUNT], 0)?);
    // SAFETY: the host gives NCCL's own symbol.
    let nccl = unsafe { Nccl::resolve(|name| context.library_symbol(c"nccl", name)) }?;
    context.with_communicator(|communicator, stream| {
        // SAFETY: both tensors have that many floats.
        let status = unsafe {
            (nccl.ncclAllReduce)(
                parts.tensor.at(0, all.index).data(),
                out.tensor.data(),
                COUNT,
                f32_type,
                maximum,
                communicator,
                stream,
            )
        };
        ensure!(status == 0 || status == in_progress, Device, "ncclAllReduce gave {status}");
        Ok(())
    })?;
    let largest: Vec<_> =
        (0..COUNT).map(|at| parts.values[at..].iter().step_by(COUNT).copied().fold(f64::MIN, f64::max)).collect();
    trial.compare_within("ncclAllReduce", &out, &largest, 0.0)
}
