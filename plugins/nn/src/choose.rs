//! Choosing a token from logits. A draw depends only on its seed and its number, so a batch changes nothing.

use crate::gather::index_at;
use crate::kernel_source;
use rillet_sdk::math::split_mix;
use rillet_sdk::{Context, Dtype, Kernel, Result, Tensor};
use std::ffi::CStr;

static SOURCE: &CStr = kernel_source!("choose.cu");

const PARTS: usize = 64;
const THREADS: usize = 256;

/// The best score, its token and its logit; then the largest logit, and the sum of `exp(logit - that)`.
type Candidate = [f32; 5];
const NOBODY: Candidate = [f32::NEG_INFINITY, 0.0, 0.0, -1e30, 0.0];

pub struct Draw {
    /// 0 takes the first largest logit.
    pub temperature: f32,
    pub forced: Option<u32>,
    pub seed: i64,
    pub number: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub token: u32,
    /// At the draw's temperature, or at 1 if that is 0. It is not finite if any logit was not.
    pub log_prob: f32,
}

fn join(a: Candidate, b: Candidate) -> Candidate {
    let ([score, token, logit, ..], top) =
        (if b[0] > a[0] || (b[0] == a[0] && b[1] < a[1]) { b } else { a }, a[3].max(b[3]));
    [score, token, logit, top, a[4] * (a[3] - top).exp() + b[4] * (b[3] - top).exp()]
}

impl Draw {
    /// A row of the `draws` that [`Chooser::nominate`] takes.
    pub fn words(&self) -> [i32; 4] {
        let key = split_mix(split_mix(self.seed as u64, 0), self.number as u64);
        [
            self.temperature.to_bits() as i32,
            self.forced.map_or(-1, |token| token as i32),
            key as i32,
            (key >> 32) as i32,
        ]
    }
}

pub struct Chooser(Tensor);

impl Chooser {
    /// Tokens are held in floats.
    pub const MOST_TOKENS: usize = 1 << 24;

    pub fn new(context: &Context, most_rows: usize) -> Result<Self> {
        context.owned(Dtype::F32, &[most_rows, PARTS, NOBODY.len()]).map(Self)
    }

    /// The device's share of the work, which a graph can hold. `logits` is f32 `[rows, tokens]`, and `draws` i32 `[rows, 4]`.
    pub fn nominate(&self, context: &Context, logits: &Tensor, draws: &Tensor) -> Result<()> {
        let [rows, tokens] = logits.dims();
        let usable = |x: &Tensor, dtype| x.dtype() == dtype && x.is_dense() && x.device() == self.0.device();
        let fits = draws.shape() == [rows, 4]
            && draws.is_aligned(8)
            && rows <= self.0.shape()[0]
            && tokens <= Self::MOST_TOKENS;
        assert!(
            fits && usable(logits, Dtype::F32) && usable(draws, Dtype::I32),
            "cannot choose from {logits:?} by {draws:?}"
        );
        if context.is_cuda() {
            let kernel =
                Kernel::new(SOURCE, c"nominate").define("THREADS", THREADS).shape([PARTS, rows, 1], [THREADS, 1, 1]);
            // SAFETY: the shapes were checked above.
            return unsafe {
                context.launch(kernel.early(true).arg(logits).arg(tokens as u32).arg(draws).arg(&self.0))
            };
        }
        context.parallel_runs(rows, 1, |run| {
            let [temperature, forced, low, high] = [0, 1, 2, 3].map(|word| index_at(draws, &[run.start, word]) as u64);
            let (temperature, logits) = (f32::from_bits(temperature as u32), logits.at(0, run.start).to_vec::<f32>());
            let candidate = |token: usize| {
                let logit = logits[token] / if temperature > 0.0 { temperature } else { 1.0 };
                let uniform = || {
                    (((split_mix(low | high << 32, token as u64) >> 32) as f32 + 0.5) / 2f32.powi(32))
                        .min(1f32.next_down())
                };
                let score = match forced as i32 {
                    0.. => f32::from(token as u64 == forced),
                    _ if temperature > 0.0 => logit - (-(-uniform()).ln_1p()).ln(),
                    _ => logit,
                };
                [score, token as f32, logit, logit, 1.0]
            };
            for part in 0..PARTS {
                // SAFETY: each row belongs to one thread.
                unsafe {
                    self.0.write(&[run.start, part], &(part..tokens).step_by(PARTS).map(candidate).fold(NOBODY, join))
                };
            }
        })
    }

    /// The outcome of the last `nominate`. It waits for the device.
    pub fn choices(&self, context: &Context, rows: usize) -> Result<Vec<Choice>> {
        let candidates = context.to_host(&self.0.slice(0, 0..rows), Dtype::F32)?.to_vec::<f32>();
        let choose = |parts: &[Candidate]| {
            let [_, token, logit, top, total] = parts.iter().copied().fold(NOBODY, join);
            Choice { token: token as u32, log_prob: logit - top - total.ln() }
        };
        Ok(candidates.as_chunks().0.chunks(PARTS).map(choose).collect())
    }
}
