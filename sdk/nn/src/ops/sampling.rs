//! Sampling a token from logits, by the Gumbel-max trick. The noise depends only on a seed, the token's index and the
//! candidate, so batching changes no result.

use super::check::Op;
use rillet_kernels::sampling::{self as kernels, Candidate, sample_tokens, top_k_top_p_cutoffs};
use rillet_sdk::math::split_mix;
use rillet_sdk::{Context, Dtype, Result, Tensor, ensure};
use std::cmp::Ordering;

const MAX_PARTS: usize = 64;
const THREADS: usize = 256;
/// The block of `top_k_top_p_cutoffs`, as `radix_select.cuh` fixes it.
const SELECT_THREADS: usize = 1024;

const NO_CANDIDATE: Candidate =
    Candidate { score: f32::NEG_INFINITY, token: 0.0, logit: 0.0, max_logit: -1e30, sum_exp: 0.0 };
const CANDIDATE_FLOATS: usize = size_of::<Candidate>() / size_of::<f32>();

/// How to sample one token.
#[derive(Clone, Copy)]
pub struct Draw {
    /// 0 is greedy decoding. Of equal logits, the first wins.
    pub temperature: f32,
    /// Only this many of the likeliest tokens can be sampled; all if it is 0.
    pub top_k: u32,
    /// Nucleus sampling: of those, only the fewest that have this share of their probability.
    pub top_p: f32,
    /// A bit for each group of tokens that cannot be sampled. [`TokenSampler::new`] takes the groups.
    pub banned_groups: u32,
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
    /// The token's log-probability among all tokens, at the draw's temperature or at 1 if that is 0. It is not finite if
    /// any logit was not.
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

/// A token and its logit.
type Logit = (usize, f32);

fn likelier_first(a: &Logit, b: &Logit) -> Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// The least likely of `tokens` that top-k and then top-p keep. None if they keep all.
fn cutoff(tokens: impl Iterator<Item = Logit>, draw: &kernels::Draw) -> Option<Logit> {
    if draw.forced >= 0 || draw.temperature == 0.0 || (draw.top_k == 0 && draw.top_p >= 1.0) {
        return None;
    }
    let (mut tokens, top_k) = (tokens.collect::<Vec<_>>(), draw.top_k as usize);
    if (1..tokens.len()).contains(&top_k) {
        tokens.select_nth_unstable_by(top_k, likelier_first);
        tokens.truncate(top_k);
    }
    tokens.sort_unstable_by(likelier_first);
    let max_logit = tokens.first()?.1;
    let weight = |(_, logit): &Logit| f64::from((logit - max_logit) / draw.temperature).exp();
    let mut missing = f64::from(draw.top_p) * tokens.iter().map(weight).sum::<f64>();
    let completes = |token: &&Logit| {
        missing -= weight(token);
        missing <= 0.0
    };
    tokens.iter().find(completes).or(tokens.last()).copied()
}

impl Default for Draw {
    /// Greedy decoding over the whole vocabulary.
    fn default() -> Self {
        Self { temperature: 0.0, top_k: 0, top_p: 1.0, banned_groups: 0, forced: None, seed: 0, number: 0 }
    }
}

impl Draw {
    /// The length of [`Self::words`].
    pub const WORDS: usize = size_of::<kernels::Draw>() / size_of::<i32>();

    /// The draw as a row of the `draws` that [`TokenSampler::sample`] takes.
    pub fn words(&self) -> [i32; Self::WORDS] {
        let &Self { temperature, top_k, top_p, banned_groups, forced, seed, number } = self;
        let (forced, key) =
            (forced.map_or(-1, |token| token as i32), split_mix(split_mix(seed as u64, 0), number as u64));
        bytemuck::cast(kernels::Draw { temperature, forced, key, top_k, top_p, banned_groups, padding: 0 })
    }
}

/// Samples a batch of tokens on the device, with temperature, top-k and top-p, so that the logits need not go to the
/// host.
pub struct TokenSampler {
    groups: Tensor,
    cutoffs: Tensor,
    candidates: Tensor,
}

impl TokenSampler {
    /// The largest vocabulary: a token's index must be exact in an f32.
    pub const MAX_VOCABULARY: usize = 1 << 24;

    /// A sampler for up to `max_rows` rows of logits, over a vocabulary of `tokens`. `groups` has each token's group
    /// for [`Draw::banned_groups`], from 0 to 31. Tokens beyond its end are in group 0.
    pub fn new(context: &Context, max_rows: usize, tokens: usize, groups: &[u8]) -> Result<Self> {
        ensure!(tokens <= Self::MAX_VOCABULARY, InvalidArgument, "a TokenSampler cannot take {tokens} tokens");
        let groups = groups.iter().copied().chain(std::iter::repeat(0)).take(tokens).collect();
        let parts = tokens.div_ceil(THREADS).clamp(1, MAX_PARTS);
        Ok(Self {
            groups: context.keep(&Tensor::from_vec(groups, Dtype::U8, &[tokens]), Dtype::U8)?,
            cutoffs: context.owned(Dtype::I64, &[max_rows])?,
            candidates: context.owned(Dtype::F32, &[max_rows, parts, CANDIDATE_FLOATS])?,
        })
    }

    /// Queues the sampling, which a graph can record. `logits` is f32 `[rows, vocabulary]`, and `draws` is i32 `[rows,
    /// Draw::WORDS]`.
    pub fn sample(&self, context: &Context, logits: &Tensor, draws: &Tensor) -> Result<()> {
        let op = Op("TokenSampler");
        let (argument, max_rows) = (op.arg("logits", logits).dtype(Dtype::F32)?.dense()?, self.cutoffs.elements());
        let ([rows, tokens], max_tokens) = (argument.dims()?, self.groups.elements());
        argument
            .must(rows <= max_rows && tokens <= max_tokens, format_args!("be within [{max_rows}, {max_tokens}]"))?;
        op.arg("draws", draws).exactly(Dtype::I32, &[rows, Draw::WORDS])?.aligned(context, 8)?;
        let run = if context.is_cuda() { Self::launch } else { Self::run_on_cpu };
        let access = context.access().reads([logits, draws, &self.groups]).writes([&self.cutoffs, &self.candidates]);
        access.run(|| run(self, context, logits, draws))
    }

    fn launch(&self, context: &Context, logits: &Tensor, draws: &Tensor) -> Result<()> {
        let ([rows, tokens], parts) = (logits.dims(), self.candidates.shape()[1]);
        let [filter, sample] = [
            top_k_top_p_cutoffs().shape([rows, 1, 1], [SELECT_THREADS, 1, 1]),
            sample_tokens().shape([parts, rows, 1], [THREADS, 1, 1]),
        ]
        .map(|kernel| {
            let kernel = kernel.define("THREADS", THREADS).early(true);
            kernel.arg(logits).arg(tokens as u32).arg(&self.groups).arg(draws).arg(&self.cutoffs)
        });
        // SAFETY: the caller has checked the shapes.
        unsafe { context.launch(filter).and_then(|()| context.launch(sample.arg(&self.candidates))) }
    }

    fn run_on_cpu(&self, context: &Context, logits: &Tensor, draws: &Tensor) -> Result<()> {
        let ([rows, tokens], parts) = (logits.dims(), self.candidates.shape()[1]);
        let (draws, groups) = (draws.to_vec::<i32>(), self.groups.to_vec::<u8>());
        context.parallel_runs(rows, 1, |run| {
            let draw: kernels::Draw = bytemuck::cast(draws.as_chunks::<{ Draw::WORDS }>().0[run.start]);
            let kernels::Draw { temperature, forced, key, banned_groups, .. } = draw;
            let logits = logits.at(0, run.start).to_vec::<f32>();
            let is_allowed = |(token, _): &Logit| banned_groups.wrapping_shr(groups[*token].into()) & 1 == 0;
            let cutoff = cutoff(logits.iter().copied().enumerate().filter(is_allowed), &draw);
            let is_kept =
                |own: Logit| is_allowed(&own) && cutoff.is_none_or(|last| likelier_first(&own, &last).is_le());
            let candidate = |token: usize| {
                let logit = logits[token] / if temperature > 0.0 { temperature } else { 1.0 };
                let score = match forced {
                    0.. => f32::from(token == forced as usize),
                    _ if !is_kept((token, logits[token])) => f32::NEG_INFINITY,
                    _ if temperature > 0.0 => logit + gumbel(key, token),
                    _ => logit,
                };
                Candidate { score, token: token as f32, logit, max_logit: logit, sum_exp: 1.0 }
            };
            for part in 0..parts {
                let best = (part..tokens).step_by(parts).map(candidate).fold(NO_CANDIDATE, combine);
                // SAFETY: the caller's access writes the candidates, and each row belongs to one thread.
                unsafe { self.candidates.write(&[run.start, part], bytemuck::cast_slice(&[best])) };
            }
        })
    }

    /// The tokens of the first `rows` rows of the last [`Self::sample`]. It waits for the device.
    pub fn choices(&self, context: &Context, rows: usize) -> Result<Vec<Choice>> {
        let [max_rows, parts, _] = self.candidates.dims();
        ensure!(rows <= max_rows, InvalidArgument, "a TokenSampler for {max_rows} rows has no {rows} tokens");
        let floats = context.to_host(&self.candidates.slice(0, 0..rows), Dtype::F32)?.to_vec::<f32>();
        let choose = |parts: &[Candidate]| {
            let best = parts.iter().copied().fold(NO_CANDIDATE, combine);
            Choice { token: best.token as u32, log_prob: best.logit - best.max_logit - best.sum_exp.ln() }
        };
        Ok(bytemuck::cast_slice(&floats).chunks(parts).map(choose).collect())
    }
}
