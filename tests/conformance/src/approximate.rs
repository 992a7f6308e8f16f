//! Attention that may be rounded to 8 bits, and KV stores that may be.

use crate::trial::{Operand, Trial, indices};
use rillet_sdk::{Context, Dtype, Extent, Kv, KvRows, Map, Queries, Result, Span, Tensor};

/// The relative error that 8-bit attention may have on normal data.
pub const LIMIT: f64 = 0.05;
const HEAD_SIZE: usize = 128;
/// The tokens that LongLive 2.0 appends to its KV cache at a time.
const BLOCK_TOKENS: usize = 7040;

/// Of `[rows, heads, HEAD_SIZE]` values.
fn attend(queries: &[f64], keys: &[f64], values: &[f64], heads: usize) -> Vec<f64> {
    fn of_head(all: &[f64], head: usize, heads: usize) -> impl Iterator<Item = &[f64]> {
        all.chunks(HEAD_SIZE).skip(head).step_by(heads)
    }
    let row = |(index, query): (usize, &[f64])| {
        let (mut total, mut sum) = (0.0, [0.0; HEAD_SIZE]);
        for (key, value) in of_head(keys, index % heads, heads).zip(of_head(values, index % heads, heads)) {
            let weight = (query.iter().zip(key).map(|(a, b)| a * b).sum::<f64>() / (HEAD_SIZE as f64).sqrt()).exp();
            total += weight;
            sum.iter_mut().zip(value).for_each(|(sum, value)| *sum += weight * value);
        }
        sum.map(|sum| sum / total)
    };
    queries.chunks(HEAD_SIZE).enumerate().flat_map(row).collect()
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Data {
    Normal,
    /// One value in a thousand is ten times larger.
    Outliers,
    /// Values far from 0, whose long sums show any bits that are dropped.
    Offset,
    /// Keys that share a mean of thirty times their spread.
    KeyMean,
    /// Values that do, under attention so sharp that their rounding errors do not average out.
    ValueMean,
}

/// Attends through a store that may be in 8 bits, to which the keys and values are appended `run` rows at a time.
fn attend_in_runs(context: &Context, [q, k, v]: [&Tensor; 3], run: usize, out: &Tensor) -> Result<()> {
    let [rows, heads, head_size] = k.dims();
    let (mut kv, all) = (Kv::new(context, 1, heads, head_size, true)?, [Span { start: 0, count: rows }]);
    kv.reserve(context, all[0])?;
    (0..rows).step_by(run).try_for_each(|start| {
        let end = rows.min(start + run);
        let (new, writes) =
            (Extent::new(k.slice(0, start..end), v.slice(0, start..end)), [Span { start, count: end - start }]);
        let queries = (end == rows).then_some(Queries { heads: q, out, out_scales: None, approximate: true });
        kv.attend(
            context,
            0,
            &new,
            KvRows { writes: &writes, reads: if end == rows { &all } else { &[] } },
            queries,
            None,
        )
    })
}

/// Attention over a caller's `[rows, heads, head size]` tensors.
pub fn attention(context: &Context, options: &Map) -> Result<Map> {
    let operand = |name| context.stage(options.need(name, Map::tensor)?, context.dtype());
    let (q, k, v) = (operand("q")?, operand("k")?, operand("v")?);
    let out = context.activations(q.shape())?;
    attend_in_runs(context, [&q, &k, &v], BLOCK_TOKENS, &out)?;
    Ok(Map::new().with("out", context.to_host(&out, Dtype::F32)?))
}

/// Through a store, at the length of Wan's window.
pub fn check_accuracy(trial: &mut Trial) -> Result<()> {
    let (context, dtype) = (trial.context, trial.context.dtype());
    for case @ (data, rows, run) in [
        (Data::Normal, 28160, 28160),
        (Data::Outliers, 4096, 4096),
        (Data::Offset, 28160, 28160),
        (Data::KeyMean, 4096, 1024),
        (Data::ValueMean, 4096, 1024),
    ] {
        let mut operand = |rows: usize, spread: f32, means: &[f32]| {
            let (normal, chance) = (trial.normal(rows * HEAD_SIZE, spread), trial.normal(rows * HEAD_SIZE, 1.0));
            let value = |((value, chance), mean): ((f32, f32), &f32)| {
                value * if data == Data::Outliers && chance > 3.09 { 10.0 } else { 1.0 } + mean
            };
            let values = normal.into_iter().zip(chance).zip(means.iter().cycle()).map(value);
            trial.upload(dtype, &[rows, 1, HEAD_SIZE], 0, values.collect())
        };
        let large: Vec<f32> = (0..HEAD_SIZE).map(|channel| 42.0 * (channel as f32).sin()).collect();
        let (sharpness, key_means, value_means): (f32, &[f32], &[f32]) = match data {
            Data::Normal | Data::Outliers => (1.0, &[0.0], &[0.0]),
            Data::Offset => (1.0, &[0.0], &[5.0]),
            Data::KeyMean => (1.0, &large, &[0.0]),
            Data::ValueMean => (4.0, &[0.0], &large),
        };
        let (q, k, v) =
            (operand(64, sharpness, &[0.0])?, operand(rows, 1.0, key_means)?, operand(rows, 1.0, value_means)?);
        let out = trial.output(dtype, q.tensor.shape(), 0)?;
        attend_in_runs(context, [&q.tensor, &k.tensor, &v.tensor], run, &out.tensor)?;

        let expected = attend(&q.values, &k.values, &v.values, 1);
        let limit = match data {
            Data::Normal | Data::KeyMean => LIMIT,
            Data::Offset | Data::ValueMean => 4e-3,
            // FP8 with one scale for each tensor loses 0.108 on this data, and a backend must do better.
            Data::Outliers => 0.1,
        };
        trial.compare_within(case, &out, &expected, limit)?;
    }
    Ok(())
}

/// First rows and counts.
type Runs = &'static [[usize; 2]];

/// The rows that each call writes and those that it reads. They start and end within tiles, and cross extents.
const CALLS: [(Runs, Runs); 5] = [
    (&[[0, 70]], &[[0, 70]]),
    (&[[70, 1]], &[[0, 71]]),
    (&[[71, 400]], &[[0, 471]]),
    (&[[3, 130], [471, 29]], &[[0, 200], [250, 250]]),
    (&[[129, 126]], &[[130, 100], [300, 200], [0, 1]]),
];

pub fn check_store(trial: &mut Trial) -> Result<()> {
    const HEADS: usize = 2;
    const ROW: usize = HEADS * HEAD_SIZE;
    let (context, dtype) = (trial.context, trial.context.dtype());
    let spans = |pairs: &[[usize; 2]]| {
        pairs.iter().map(|[start, count]| Span { start: *start, count: *count }).collect::<Vec<_>>()
    };
    for (approximate, with_means) in [(false, false), (true, false), (true, true)] {
        let (mut kv, mut stored) =
            (Kv::new(context, 2, HEADS, HEAD_SIZE, approximate)?, [vec![0.0; 500 * ROW], vec![0.0; 500 * ROW]]);
        kv.reserve(context, Span { start: 0, count: 300 })?;
        for (call, (writes, reads)) in CALLS.into_iter().enumerate() {
            let (writes, reads, _parent) = (spans(writes), spans(reads), kv.fork(context)?);
            writes.iter().try_for_each(|span| kv.reserve(context, *span).map(drop))?;
            let rows =
                |spans: &[Span]| spans.iter().flat_map(|span| span.start..span.start + span.count).collect::<Vec<_>>();
            let shape = [rows(&writes).len(), HEADS, HEAD_SIZE];
            // Each call's values are of another size, so that the rows already there must change their scale.
            let values = trial.normal(shape.iter().product(), [1.0, 5.0, 0.3, 2.0, 1.0][call]);
            let mut new: [Operand; 2] = [trial.operand(dtype, &shape, 0)?, trial.upload(dtype, &shape, 0, values)?];
            // Each call's keys and values then have means of their own, which attention must tell apart.
            for operand in new.iter_mut().filter(|_| with_means) {
                let means = trial.normal(ROW, 2.0);
                let shifted = operand.values.iter().zip(means.iter().cycle()).map(|(x, mean)| *x as f32 + mean);
                *operand = trial.upload(dtype, &shape, 0, shifted.collect())?;
            }
            for ([which, index], row) in indices([2, shape[0]]).zip(rows(&writes).into_iter().cycle()) {
                stored[which][row * ROW..][..ROW].copy_from_slice(&new[which].values[index * ROW..][..ROW]);
            }
            let q = trial.operand(dtype, &[37, HEADS, HEAD_SIZE], 0)?;
            let (out, new) =
                (trial.output(dtype, q.tensor.shape(), 0)?, &Extent::new(new[0].tensor.clone(), new[1].tensor.clone()));
            let queries = Some(Queries { heads: &q.tensor, out: &out.tensor, out_scales: None, approximate });
            kv.attend(context, 1, new, KvRows { writes: &writes, reads: &reads }, queries, None)?;
            let [keys, values] = stored
                .each_ref()
                .map(|all| rows(&reads).iter().flat_map(|row| &all[row * ROW..][..ROW]).copied().collect::<Vec<_>>());
            let limit = if approximate {
                LIMIT
            } else if dtype == Dtype::F32 {
                5e-6
            } else {
                3.5e-3
            };
            let case = if with_means { format!("{call}, with means") } else { format!("{call}, {approximate}") };
            trial.compare_within(case, &out, &attend(&q.values, &keys, &values, HEADS), limit)?;
        }
    }

    Ok(())
}
