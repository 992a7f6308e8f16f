//! Attention on the CPU, for every legal request: tiles of queries against tiles of keys, with an online softmax.

use rillet_sdk::math::exp;
use rillet_sdk::{Attention, AttentionBackend, Context, Plan, Result, Sequence, Tensor, export_plugin};
use std::ffi::CStr;
use std::ops::Range;

const QUERY_TILE: usize = 192;
const KEY_TILE: usize = 512;
/// Multiply-adds that are worth waking a thread for.
const TASK_WORK: usize = 1 << 20;
/// Independent running values, so that a reduction can use vectors.
const LANES: usize = 16;

struct Cpu;

export_plugin!(families: [], attention_backends: [Cpu]);

impl AttentionBackend for Cpu {
    const NAME: &'static CStr = c"cpu";

    fn score(context: &Context, _request: &Attention) -> u32 {
        if context.is_cuda() { 0 } else { 10 }
    }

    fn plan(_context: &Context, _request: &Attention) -> Result<Plan<Self>> {
        Ok(Plan { state: Self, workspace_bytes: 0 })
    }

    fn run(&mut self, context: &Context, request: &Attention, _workspace: &Tensor) -> Result<()> {
        let [_, heads, head_size] = request.queries.dims();
        let mut tiles = Vec::new();
        for sequence in request.sequences.iter().filter(|sequence| sequence.queries.count > 0) {
            let (start, count) = (sequence.queries.start, sequence.queries.count);
            let rows = count.div_ceil(count.div_ceil(QUERY_TILE));
            tiles.extend((0..count).step_by(rows).map(|top| (sequence, start + top..start + count.min(top + rows))));
        }
        let work = tiles[0].1.len() * request.keys_of(tiles[0].0).max(1) * head_size;
        let ranges: Option<Vec<i32>> = request.ranges.as_ref().map(Tensor::to_vec);
        context.parallel_runs(tiles.len() * heads, TASK_WORK / work, |tasks| {
            for task in tasks {
                let (sequence, queries) = &tiles[task % tiles.len()];
                attend_tile(request, ranges.as_deref(), sequence, queries.clone(), task / tiles.len());
            }
        })
    }
}

fn element(tensor: &Tensor, index: &[usize]) -> f32 {
    let mut value = [0.0];
    tensor.read(index, &mut value);
    value[0]
}

/// One head of some rows, as dense f32.
fn gather(tensor: &Tensor, scales: Option<&Tensor>, rows: Range<usize>, head: usize, into: &mut Vec<f32>) {
    let head_size = tensor.shape()[2];
    into.resize(rows.len() * head_size, 0.0);
    for (row, values) in rows.zip(into.chunks_exact_mut(head_size)) {
        tensor.read(&[row, head], values);
        if let Some(scale) = scales.map(|scales| element(scales, &[row, head])) {
            values.iter_mut().for_each(|value| *value *= scale);
        }
    }
}

/// `out = keep * out + factor * a · b`, for dense `a` and `out`. Row `k` of `b` starts at `k * b_strides[0]`.
fn multiply(out: &mut [f32], keep: bool, factor: f32, a: &[f32], b: &[f32], b_strides: [usize; 2], depth: usize) {
    let (rows, columns) = (a.len() / depth, b.len() / depth);
    assert!(out.len() == rows * columns && (depth - 1) * b_strides[0] + (columns - 1) * b_strides[1] < b.len());
    let ([down, across], width) = (b_strides.map(|stride| stride as isize), columns as isize);
    // SAFETY: the three matrices lie within their slices, as just checked.
    unsafe {
        let (out, a, b, alone) = (out.as_mut_ptr(), a.as_ptr(), b.as_ptr(), gemm::Parallelism::None);
        gemm::gemm(
            rows,
            columns,
            depth,
            out,
            1,
            width,
            keep,
            a,
            1,
            depth as isize,
            b,
            across,
            down,
            1.0,
            factor,
            false,
            false,
            false,
            alone,
        );
    }
}

#[inline(always)]
fn reduce(values: &[f32], start: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let (chunks, rest) = values.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for chunk in chunks {
        lanes.iter_mut().zip(chunk).for_each(|(lane, value)| *lane = combine(*lane, *value));
    }
    lanes.iter().chain(rest).fold(start, |all, value| combine(all, *value))
}

/// A query's softmax so far: its weights are `exp(score - max)`, and they add up to `sum`.
#[derive(Clone, Copy)]
struct Running {
    max: f32,
    sum: f32,
}

impl Running {
    /// Turns scores into weights, and rescales `out` to the new maximum.
    #[inline(always)]
    fn absorb(&mut self, scores: &mut [f32], out: &mut [f32]) {
        let max = reduce(scores, self.max, |a, b| if b > a { b } else { a });
        let shift = if max == f32::NEG_INFINITY { 0.0 } else { max };
        scores.iter_mut().for_each(|score| *score = exp(*score - shift));
        let fade = exp(self.max - shift);
        out.iter_mut().for_each(|value| *value *= fade);
        *self = Self { max, sum: self.sum * fade + reduce(scores, 0.0, |a, b| a + b) };
    }
}

fn attend_tile(request: &Attention, ranges: Option<&[i32]>, sequence: &Sequence, queries: Range<usize>, head: usize) {
    let (head_size, key_head) = (request.queries.shape()[2], head / request.group());
    let visible = |query: usize| {
        ranges.map_or(0..usize::MAX, |ranges| ranges[2 * query].max(0) as usize..ranges[2 * query + 1].max(0) as usize)
    };
    let lowest = queries.clone().map(|query| visible(query).start).min().unwrap_or(0);
    let highest = queries.clone().map(|query| visible(query).end).max().unwrap_or(0);

    let [mut q, mut k, mut v, mut scores] = [const { Vec::new() }; 4];
    gather(&request.queries, request.query_scales.as_ref(), queries.clone(), head, &mut q);
    let mut out = vec![0.0; q.len()];
    let mut running = vec![Running { max: f32::NEG_INFINITY, sum: 0.0 }; queries.len()];
    let mut base = 0;
    for extent in request.extents_of(sequence) {
        let end = highest.saturating_sub(base).min(extent.rows());
        for start in (lowest.saturating_sub(base)..end).step_by(KEY_TILE) {
            let rows = start..end.min(start + KEY_TILE);
            gather(&extent.keys, extent.key_scales.as_ref(), rows.clone(), key_head, &mut k);
            gather(&extent.values, extent.value_scales.as_ref(), rows.clone(), key_head, &mut v);
            scores.resize(queries.len() * rows.len(), 0.0);
            multiply(&mut scores, false, request.scale, &q, &k, [1, head_size], head_size);
            for (query, scores) in queries.clone().zip(scores.chunks_exact_mut(rows.len())) {
                let first = base + start;
                if let Some(bias) = &request.bias {
                    scores
                        .iter_mut()
                        .zip(first..)
                        .for_each(|(score, key)| *score += element(bias, &[query, head, key]));
                }
                let [from, to] =
                    [visible(query).start, visible(query).end].map(|key| key.saturating_sub(first).min(rows.len()));
                scores[..from].fill(f32::NEG_INFINITY);
                scores[to..].fill(f32::NEG_INFINITY);
            }
            pulp::Arch::new().dispatch(
                #[inline(always)]
                || {
                    for ((running, scores), out) in
                        running.iter_mut().zip(scores.chunks_exact_mut(rows.len())).zip(out.chunks_exact_mut(head_size))
                    {
                        running.absorb(scores, out);
                    }
                },
            );
            multiply(&mut out, true, 1.0, &scores, &v, [head_size, 1], rows.len());
        }
        base += extent.rows();
    }
    for ((query, Running { max, sum }), out) in queries.zip(running).zip(out.chunks_exact_mut(head_size)) {
        let factor = if sum == 0.0 { 0.0 } else { sum.recip() };
        out.iter_mut().for_each(|value| *value *= factor);
        // SAFETY: each query and head belongs to one task.
        unsafe {
            request.out.write(&[query, head], out);
            request.log_sum_exp.iter().for_each(|all| all.write(&[query, head], &[max + sum.ln()]));
        }
    }
}
