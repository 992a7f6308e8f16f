//! How long attention takes, for `rillet bench attention`.

use crate::trial::Trial;
use rillet_sdk::{Context, Extent, Kv, KvRows, Map, Queries, Result, Span, Tensor, abi};
use std::time::Instant;

const HEAD_SIZE: usize = 128;
/// Longer tensors repeat these, to spare the host.
const DISTINCT_ROWS: usize = 1021;
/// Long enough for the GPU to settle at the speed that its power allows.
const SAMPLE_SECONDS: f64 = 0.1;

/// Normal values, since zeros would run faster than real data.
fn heads(trial: &mut Trial, rows: usize, count: usize) -> Result<Tensor> {
    let (context, distinct) = (trial.context, rows.min(DISTINCT_ROWS));
    let part = Tensor::from_f32(trial.normal(distinct * count * HEAD_SIZE, 1.0), &[distinct, count, HEAD_SIZE]);
    let (part, whole) =
        (context.keep(&part, context.dtype())?, context.owned(context.dtype(), &[rows, count, HEAD_SIZE])?);
    for first in (0..rows).step_by(distinct) {
        let length = distinct.min(rows - first);
        context.copy(&part.slice(0, 0..length), &whole.slice(0, first..first + length))?;
    }
    Ok(whole)
}

/// Over a store that is already full. With the precision fp8, the store and the attention may be in 8 bits.
pub fn time_attention(context: &Context, options: &Map) -> Result<Map> {
    let [queries, keys, count, samples] =
        ["queries", "keys", "heads", "samples"].map(|name| options.need(name, Map::count));
    let (queries, keys, count, approximate) = (queries?, keys?, count?, context.wants_fp8(abi::FP8_ATTENTION));
    let (trial, all) = (&mut Trial::new(context, false), [Span { start: 0, count: keys }]);
    let mut kv = Kv::new(context, 1, count, HEAD_SIZE, approximate)?;
    kv.reserve(context, all[0])?;
    let new = Extent::new(heads(trial, keys, count)?, heads(trial, keys, count)?);
    kv.write(context, 0, all[0], &new)?;

    let (q, out) = (heads(trial, queries, count)?, context.owned(context.dtype(), &[queries, count, HEAD_SIZE])?);
    let (new, queries) = (
        &Extent::new(q.slice(0, 0..0), q.slice(0, 0..0)),
        Some(Queries { heads: &q, out: &out, out_scales: None, approximate }),
    );
    let time = |runs: usize| {
        let start = Instant::now();
        for _ in 0..runs {
            kv.attend(context, 0, new, KvRows { writes: &[], reads: &all }, queries, None)?;
        }
        context.wait().map(|()| start.elapsed().as_secs_f64() / runs as f64)
    };
    time(1)?;
    let runs = (SAMPLE_SECONDS / time(2)?).ceil() as usize;
    time(2 * runs)?;
    Ok(Map::new().with("seconds", (0..samples?).map(|_| time(runs)).collect::<Result<Vec<_>>>()?))
}
