//! The benchmark of streaming video. `docs/performance.md` says what each stage includes.

use super::subject::Subject;
use super::{PICTURES, Stage};
use crate::pipeline::{Delivery, Event, latents_of};
use anyhow::{Context, Result};
use rillet_rs::{Options, Tensor};
use serde_json::Value as Json;

/// The first push decodes a shorter block, and the second plans the kernels of a whole one.
const DECODER_WARM_UP: usize = 2;

/// Uniform values with a standard deviation of 1. Zeros would run faster than real data.
fn varied(shape: &[usize]) -> Tensor {
    let value = |index: usize| {
        let mixed = (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((mixed ^ mixed >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40) as f32 / (1 << 23) as f32 * 3f32.sqrt()
            - 3f32.sqrt()
    };
    Tensor::floats(shape, (0..shape.iter().product()).map(value).collect())
}

/// A block in the stream's steady state.
struct Block {
    latents: Tensor,
    frames: usize,
    /// The blocks that come before the steady state.
    warm_up: usize,
}

impl Block {
    fn from_facts(subject: &Subject, report: &Json, frames_per_latent: usize) -> Result<Self> {
        let fact = |name| subject.number(report, name);
        let (block, stride) = (fact("block")?, fact("stride")?);
        Ok(Self {
            latents: varied(&[block, fact("latent_channels")?, fact("height")? / stride, fact("width")? / stride]),
            frames: frames_per_latent * block,
            // One block beyond those that fill the KV cache, so that the clean pass sees it full too.
            warm_up: fact("window")?.div_ceil(block) + 1,
        })
    }

    /// The stream's second block, since the first may be shorter.
    fn generate(subject: &Subject, request: &Options) -> Result<Self> {
        let (mut sampler, mut pipeline) =
            (subject.model.sampler("stream", request)?, subject.pipeline(Delivery::Immediate)?);
        let (mut latents, mut frames, warm_up) = (None, 0, 2);
        for _ in 0..warm_up {
            pipeline.next_block(&mut sampler, |event| {
                match event {
                    Event::Step(sampler, step) => {
                        latents = latents_of(&step).map(|name| sampler.read(name)).transpose()?
                    }
                    Event::Frames(decoded) => frames = decoded.count,
                }
                Ok(())
            })?;
        }
        Ok(Self { latents: latents.context("the stream ended before its second block")?, frames, warm_up })
    }
}

struct Bench<'a> {
    subject: &'a Subject<'a>,
    request: Options,
    block: Block,
}

pub fn measure(subject: &Subject, stages: &[Stage]) -> Result<Json> {
    let mut request = subject.request("stream", 0, None)?;
    request.add_remaining_settings(&subject.session.settings);
    let (mut report, mut request) = (subject.report(&request, Json::Null), Options::new(&request.options)?);
    for (name, tokens) in &subject.benchmark.embeds {
        let shape = [tokens.unwrap_or(subject.prompt_tokens), subject.number(&report, "text_width")?];
        request = request.with_tensor(name, varied(&shape))?;
    }
    let block = match subject.benchmark.frames_per_latent {
        Some(frames) => Block::from_facts(subject, &report, frames)?,
        None => Block::generate(subject, &request)?,
    };
    let bench = Bench { subject, request, block };
    for stage in stages {
        report["stages"][stage.name()] = match stage {
            Stage::Denoise => bench.denoise()?,
            Stage::Decode => bench.decode()?,
            _ => bench.stream()?,
        };
    }
    Ok(report)
}

impl Bench<'_> {
    fn time(&self, stage: &str, warm_up: usize, block: impl FnMut() -> Result<()>) -> Result<Json> {
        self.subject.timer.time(stage, warm_up, (self.block.frames, PICTURES), block)
    }

    fn denoise(&self) -> Result<Json> {
        let mut sampler = self.subject.model.sampler("stream", &self.request)?;
        let mut report =
            self.time("denoising", self.block.warm_up, || Ok(sampler.advance().and_then(|_| sampler.wait())?))?;
        report["attention_backends"] = sampler.describe()?["attention_backends"].take();
        Ok(report)
    }

    fn decode(&self) -> Result<Json> {
        let mut pipeline = self.subject.pipeline(Delivery::Immediate)?;
        self.time("decoding", DECODER_WARM_UP, || pipeline.decode(&self.block.latents.view()).map(drop))
    }

    fn stream(&self) -> Result<Json> {
        let mut sampler = self.subject.model.sampler("stream", &self.request)?;
        let mut pipeline = self.subject.pipeline(Delivery::OneBlockLate)?;
        // The frames lag a block behind, hence one more block to warm up.
        self.time("streaming", self.block.warm_up + 1, || pipeline.next_block(&mut sampler, |_| Ok(())).map(drop))
    }
}
