//! Sampling a token from logits, by the Gumbel-max trick. The noise depends only on a seed, the token's index and the
//! candidate, so batching changes no result.

use super::check::Op;
use rillet_kernels::sampling::{self as kernels, Candidate, sample_tokens};
use rillet_sdk::math::split_mix;
use rillet_sdk::{Context, Dtype, Result, Tensor, ensure};
use std::cmp::Ordering;

const MAX_PARTS: usize = 64;
const THREADS: usize = 256;

const NO_CANDIDATE: Candidate =
    Candidate { score: f32::NEG_INFINITY, token: 0.0, logit: 0.0, max_logit: -1e30, sum_exp: 0.0 };
const CANDIDATE_FLOATS: usize = size_of::<Candidate>() / size_of::<f32>();

/// How to sample one token.
#[derive(Clone, Copy)]
pub struct Draw {
    /// 0 is greedy decoding. Of equal logits, the first wins.
    pub temperature: f32,
    /// A token to return whatever the logits are, as when scoring a given text.
    pub forced: Option<u32>,
    pub seed: i64,
    /// The token's index in its sequence.
    pub number: usize,
}

/// A sampled token.
#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub token: u32,
    /// The token's log-probability at the draw's temperature, or at 1 if that is 0. It is not finite if any logit was
    /// not.
    pub log_prob: f32,
}

fn combine(a: Candidate, b: Candidate) -> Candidate {
    let best = if b.score > a.score || (b.score == a.score && b.token < a.token) { b } else { a };
    let max_logit = a.max_logit.max(b.max_logit);
    let sum_exp = a.sum_exp * (a.max_logit - max_logit).exp() + b.sum_exp * (b.max_logit - max_logit).exp();
    Candidate { max_logit, sum_exp, ..best }
}

/// Gumbel noise: the argmax of logit + noise is a sample from the softmax of the logits.
fn gumbel(key: u64, token: usize) -> f32 {
    let uniform = (((split_mix(key, token as u64) >> 32) as f32 + 0.5) / 2f32.powi(32)).min(1f32.next_down());
    -(-(-uniform).ln_1p()).ln()
}

/// Top-k and then top-p (nucleus) filtering: the `top_k` likeliest tokens, and of those the fewest that have
/// `top_p` of their probability.
#[derive(Clone, Copy)]
pub struct TopKTopP {
    pub top_k: usize,
    pub top_p: f64,
}

#[inline]
fn likelier_first(a: &(u32, f32), b: &(u32, f32)) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// The `count` largest allowed logits with their tokens, in order. Most logits fall below the least so far, and are passed over a
/// vector at a time.
fn largest_logits(logits: &[f32], allowed: impl Fn(u32) -> bool, count: usize) -> Vec<(u32, f32)> {
    const RUN: usize = 32;
    let (mut found, mut least) = (Vec::new(), f32::NEG_INFINITY);
    for (first, run) in (0..).step_by(RUN).zip(logits.chunks(RUN)) {
        // A bit for each logit that falls below, which the compiler finds with vector comparisons.
        let below = run.iter().enumerate().fold(0u32, |bits, (index, logit)| bits | u32::from(*logit < least) << index);
        let mut others = !below & u32::MAX >> (RUN - run.len());
        while others != 0 {
            let index = others.trailing_zeros();
            others &= others - 1;
            if allowed(first + index) {
                found.push((first + index, run[index as usize]));
            }
        }
        if found.len() >= count.saturating_mul(2) {
            least = found.select_nth_unstable_by(count - 1, likelier_first).1.1;
            found.truncate(count);
        }
    }
    found.sort_unstable_by(likelier_first);
    found.truncate(count);
    found
}

impl Draw {
    fn key(&self) -> u64 {
        split_mix(split_mix(self.seed as u64, 0), self.number as u64)
    }

    /// The draw as a row of the `draws` that [`TokenSampler::nominate`] takes.
    pub fn words(&self) -> [i32; 4] {
        let forced = self.forced.map_or(-1, |token| token as i32);
        bytemuck::cast(kernels::Draw { temperature: self.temperature, forced, key: self.key() })
    }

    /// Samples on the host, with the same noise, from the allowed tokens after top-k and top-p. None if no token is
    /// allowed.
    pub fn among(
        &self,
        logits: &[f32],
        allowed: impl Fn(u32) -> bool,
        TopKTopP { top_k, top_p }: TopKTopP,
    ) -> Option<u32> {
        if self.temperature == 0.0 {
            return largest_logits(logits, allowed, 1).first().map(|(token, _)| *token);
        }
        let tokens = largest_logits(logits, allowed, top_k.max(1));
        let max_logit = tokens.first()?.1;
        let weight = |logit: f32| f64::from((logit - max_logit) / self.temperature).exp();
        let mut missing = top_p * tokens.iter().map(|(_, logit)| weight(*logit)).sum::<f64>();
        let kept = tokens.iter().position(|(_, logit)| {
            missing -= weight(*logit);
            missing <= 0.0
        });
        let scored = tokens.iter().take(kept.map_or(tokens.len(), |last| last + 1));
        scored
            .map(|(token, logit)| (*token, logit / self.temperature + gumbel(self.key(), *token as usize)))
            .min_by(likelier_first)
            .map(|(token, _)| token)
    }
}

/// Samples a batch of tokens on the device, over the whole vocabulary, so that the logits need not go to the host.
pub struct TokenSampler(Tensor);

impl TokenSampler {
    /// The largest vocabulary: a token's index must be exact in an f32.
    pub const MAX_VOCABULARY: usize = 1 << 24;

    /// A sampler for up to `max_rows` rows of logits, over a vocabulary of `tokens`.
    pub fn new(context: &Context, max_rows: usize, tokens: usize) -> Result<Self> {
        context.owned(Dtype::F32, &[max_rows, tokens.div_ceil(THREADS).clamp(1, MAX_PARTS), CANDIDATE_FLOATS]).map(Self)
    }

    /// Queues the sampling, which a graph can record. `logits` is f32 `[rows, vocabulary]`, and `draws` is i32 `[rows,
    /// 4]`.
    pub fn sample(&self, context: &Context, logits: &Tensor, draws: &Tensor) -> Result<()> {
        let op = Op("TokenSampler");
        let (argument, [max_rows, ..]) = (op.arg("logits", logits).dtype(Dtype::F32)?.dense()?, self.0.dims::<3>());
        let ([rows, tokens], max_tokens) = (argument.dims()?, Self::MAX_VOCABULARY);
        argument
            .must(rows <= max_rows && tokens <= max_tokens, format_args!("be within [{max_rows}, {max_tokens}]"))?;
        op.arg("draws", draws).exactly(Dtype::I32, &[rows, 4])?.aligned(context, 8)?;
        let run = if context.is_cuda() { Self::launch } else { Self::run_on_cpu };
        context.access().reads([logits, draws]).writes([&self.0]).run(|| run(self, context, logits, draws))
    }

    fn launch(&self, context: &Context, logits: &Tensor, draws: &Tensor) -> Result<()> {
        let ([rows, tokens], parts) = (logits.dims(), self.0.shape()[1]);
        let kernel = sample_tokens().define("THREADS", THREADS).shape([parts, rows, 1], [THREADS, 1, 1]).early(true);
        // SAFETY: the caller has checked the shapes.
        unsafe { context.launch(kernel.arg(logits).arg(tokens as u32).arg(draws).arg(&self.0)) }
    }

    fn run_on_cpu(&self, context: &Context, logits: &Tensor, draws: &Tensor) -> Result<()> {
        let ([rows, tokens], parts, draws) = (logits.dims(), self.0.shape()[1], draws.to_vec::<i32>());
        context.parallel_runs(rows, 1, |run| {
            let kernels::Draw { temperature, forced, key } = bytemuck::cast(draws.as_chunks::<4>().0[run.start]);
            let logits = logits.at(0, run.start).to_vec::<f32>();
            let candidate = |token: usize| {
                let logit = logits[token] / if temperature > 0.0 { temperature } else { 1.0 };
                let score = match forced {
                    0.. => f32::from(token == forced as usize),
                    _ if temperature > 0.0 => logit + gumbel(key, token),
                    _ => logit,
                };
                Candidate { score, token: token as f32, logit, max_logit: logit, sum_exp: 1.0 }
            };
            for part in 0..parts {
                let best = (part..tokens).step_by(parts).map(candidate).fold(NO_CANDIDATE, combine);
                // SAFETY: the caller's access writes the candidates, and each row belongs to one thread.
                unsafe { self.0.write(&[run.start, part], bytemuck::cast_slice(&[best])) };
            }
        })
    }

    /// The tokens of the first `rows` rows of the last [`Self::nominate`]. It waits for the device.
    pub fn choices(&self, context: &Context, rows: usize) -> Result<Vec<Choice>> {
        let [max_rows, parts, _] = self.0.dims();
        ensure!(rows <= max_rows, InvalidArgument, "a TokenSampler for {max_rows} rows has no {rows} tokens");
        let floats = context.to_host(&self.0.slice(0, 0..rows), Dtype::F32)?.to_vec::<f32>();
        let choose = |parts: &[Candidate]| {
            let best = parts.iter().copied().fold(NO_CANDIDATE, combine);
            Choice { token: best.token as u32, log_prob: best.logit - best.max_logit - best.sum_exp.ln() }
        };
        Ok(bytemuck::cast_slice(&floats).chunks(parts).map(choose).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn top_k_agrees_with_a_full_sort() {
        // With many ties.
        let logits: Vec<f32> =
            (0..5000u32).map(|token| (token.wrapping_mul(0x9e37_79b9) >> 24) as f32 - 99.0).collect();
        let allowed = |token: u32| token % 7 != 3;
        let mut all: Vec<_> = (0..).zip(logits.iter().copied()).filter(|(token, _)| allowed(*token)).collect();
        all.sort_by(likelier_first);
        for count in [1, 2, 33, 1024, 4999, usize::MAX] {
            assert_eq!(largest_logits(&logits, allowed, count), all[..count.min(all.len())], "{count}");
        }
    }

    #[test]
    fn top_k_and_top_p_sample_in_the_right_proportions() {
        let logits = [0.1f32, 0.4, 0.05, 0.3, 0.15].map(|share| 2.0 * share.ln());
        let frequencies = |temperature, top_k, top_p| {
            let mut hits = [0; 5];
            for number in 0..20_000 {
                hits[Draw { temperature, forced: None, seed: 3, number }
                    .among(&logits, |_| true, TopKTopP { top_k, top_p })
                    .unwrap() as usize] += 1;
            }
            hits.map(|hits| f64::from(hits) / 20_000.0)
        };
        for (got, expected) in [
            (frequencies(2.0, 9, 1.0), [0.1, 0.4, 0.05, 0.3, 0.15]),
            (frequencies(2.0, 2, 1.0), [0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0, 0.0]),
            (frequencies(2.0, 9, 0.75), [0.0, 8.0 / 17.0, 0.0, 6.0 / 17.0, 3.0 / 17.0]),
            // Top-p applies to what top-k leaves.
            (frequencies(2.0, 2, 0.5), [0.0, 1.0, 0.0, 0.0, 0.0]),
            (frequencies(0.0, 9, 1.0), [0.0, 1.0, 0.0, 0.0, 0.0]),
        ] {
            assert!(
                got.iter().zip(expected).all(|(got, expected)| (got - expected).abs() <= 0.05 * expected),
                "{got:?}"
            );
        }
    }
}
