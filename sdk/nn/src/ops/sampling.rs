//! Choosing a token from logits. A draw depends only on its seed and its number, so a batch changes nothing.

use crate::ops::gather::index_at;
use rillet_kernels::sampling::sample_tokens;
use rillet_sdk::math::split_mix;
use rillet_sdk::{Context, Dtype, Result, Tensor};
use std::cmp::Ordering;

const MOST_PARTS: usize = 64;
const THREADS: usize = 256;

/// The best score, its token and its logit; then the largest logit, and the sum of `exp(logit - that)`.
type Candidate = [f32; 5];
const NOBODY: Candidate = [f32::NEG_INFINITY, 0.0, 0.0, -1e30, 0.0];

#[derive(Clone, Copy)]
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

/// The largest of logit + this is a draw from their softmax.
fn gumbel(key: u64, token: usize) -> f32 {
    let uniform = (((split_mix(key, token as u64) >> 32) as f32 + 0.5) / 2f32.powi(32)).min(1f32.next_down());
    -(-(-uniform).ln_1p()).ln()
}

/// The likeliest tokens: at most `count`, and of those the fewest that have this `share` of their probability.
#[derive(Clone, Copy)]
pub struct TopKTopP {
    pub count: usize,
    pub share: f64,
}

fn likelier_first(a: &(u32, f32), b: &(u32, f32)) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// Up to `count` tokens with their logits, in order. Most fall below the least so far, and cost one comparison.
fn likeliest(logits: &[f32], allowed: impl Fn(u32) -> bool, count: usize) -> Vec<(u32, f32)> {
    let (mut found, mut least) = (Vec::new(), f32::NEG_INFINITY);
    for (token, logit) in (0..).zip(logits.iter().copied()) {
        if logit < least || !allowed(token) {
            continue;
        }
        found.push((token, logit));
        if found.len() == count.saturating_mul(2) {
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

    /// A row of the `draws` that [`TokenSampler::nominate`] takes.
    pub fn words(&self) -> [i32; 4] {
        [
            self.temperature.to_bits() as i32,
            self.forced.map_or(-1, |token| token as i32),
            self.key() as i32,
            (self.key() >> 32) as i32,
        ]
    }

    /// The same draw on the host, from the likeliest of the tokens that are allowed. None if there are none.
    pub fn among(
        &self,
        logits: &[f32],
        allowed: impl Fn(u32) -> bool,
        TopKTopP { count, share }: TopKTopP,
    ) -> Option<u32> {
        if self.temperature == 0.0 {
            return likeliest(logits, allowed, 1).first().map(|(token, _)| *token);
        }
        let tokens = likeliest(logits, allowed, count.max(1));
        let top = tokens.first()?.1;
        let weight = |logit: f32| f64::from((logit - top) / self.temperature).exp();
        let mut missing = share * tokens.iter().map(|(_, logit)| weight(*logit)).sum::<f64>();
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

pub struct TokenSampler(Tensor);

impl TokenSampler {
    /// Tokens are held in floats.
    pub const MOST_TOKENS: usize = 1 << 24;

    pub fn new(context: &Context, most_rows: usize, tokens: usize) -> Result<Self> {
        context.owned(Dtype::F32, &[most_rows, tokens.div_ceil(THREADS).clamp(1, MOST_PARTS), NOBODY.len()]).map(Self)
    }

    /// The device's share of the work, which a graph can hold. `logits` is f32 `[rows, tokens]`, and `draws` i32 `[rows, 4]`.
    pub fn nominate(&self, context: &Context, logits: &Tensor, draws: &Tensor) -> Result<()> {
        let ([rows, tokens], parts) = (logits.dims(), self.0.shape()[1]);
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
            let kernel = sample_tokens().define("THREADS", THREADS).shape([parts, rows, 1], [THREADS, 1, 1]);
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

                let score = match forced as i32 {
                    0.. => f32::from(token as u64 == forced),
                    _ if temperature > 0.0 => logit + gumbel(low | high << 32, token),
                    _ => logit,
                };
                [score, token as f32, logit, logit, 1.0]
            };
            for part in 0..parts {
                // SAFETY: each row belongs to one thread.
                unsafe {
                    self.0.write(&[run.start, part], &(part..tokens).step_by(parts).map(candidate).fold(NOBODY, join))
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
        Ok(candidates.as_chunks().0.chunks(self.0.shape()[1]).map(choose).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_likeliest_are_those_of_a_whole_sort() {
        // With many ties.
        let logits: Vec<f32> =
            (0..5000u32).map(|token| (token.wrapping_mul(0x9e37_79b9) >> 24) as f32 - 99.0).collect();
        let allowed = |token: u32| token % 7 != 3;
        let mut all: Vec<_> = (0..).zip(logits.iter().copied()).filter(|(token, _)| allowed(*token)).collect();
        all.sort_by(likelier_first);
        for count in [1, 2, 33, 1024, 4999, usize::MAX] {
            assert_eq!(likeliest(&logits, allowed, count), all[..count.min(all.len())], "{count}");
        }
    }

    #[test]
    fn draws_only_from_the_likeliest_in_their_proportions() {
        let logits = [0.1f32, 0.4, 0.05, 0.3, 0.15].map(|share| 2.0 * share.ln());
        let frequencies = |temperature, count, share| {
            let mut hits = [0; 5];
            for number in 0..20_000 {
                hits[Draw { temperature, forced: None, seed: 3, number }
                    .among(&logits, |_| true, TopKTopP { count, share })
                    .unwrap() as usize] += 1;
            }
            hits.map(|hits| f64::from(hits) / 20_000.0)
        };
        for (got, expected) in [
            (frequencies(2.0, 9, 1.0), [0.1, 0.4, 0.05, 0.3, 0.15]),
            (frequencies(2.0, 2, 1.0), [0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0, 0.0]),
            (frequencies(2.0, 9, 0.75), [0.0, 8.0 / 17.0, 0.0, 6.0 / 17.0, 3.0 / 17.0]),
            // The share is of what the count leaves.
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
