//! A family's decoder, on the latents of its own samplers.

use super::Report;
use super::sampler::{Case, ROUNDING, distance, follow};
use crate::pipeline::latents_of;
use crate::task::Task;
use anyhow::{Context, Result, anyhow, ensure};
use rillet_rs::{Decoder, Model, Options, Tensor, abi};
use serde_json::Value as Json;

/// The blocks that the checks repeat: the first, which may be shorter, and two that follow it.
const REPEATED_BLOCKS: usize = 3;

/// The latents of one request, and what its sampler promised of their frames.
pub struct Clip {
    pub task: String,
    pub blocks: Vec<Tensor>,
    /// The sampler's description.
    description: Json,
    fewest_frames: usize,
}

/// The frames of each push, as `[count, 3, height, width]`.
type Decoded = Vec<Option<Tensor>>;

impl Clip {
    /// None for a task that gives no latents within the steps that are checked.
    pub fn of(task: Task, case: &Case) -> Result<Option<Self>> {
        if !task.has_output("latents") {
            return Ok(None);
        }
        let mut sampler = case.sampler()?;
        let trace = follow(&mut sampler)?;
        let is_done = trace.last().is_some_and(|(step, _)| step.done);
        let blocks: Vec<Tensor> = if task.is_video() {
            trace.into_iter().filter(|(step, _)| latents_of(step).is_some()).filter_map(|(_, block)| block).collect()
        } else {
            is_done.then(|| sampler.read("latents").ok()).flatten().into_iter().collect()
        };
        let description = sampler.describe()?;
        let length = description["pixel_frames"]
            .as_u64()
            .or(description["options"]["pixel_frames"].as_u64())
            .filter(|_| is_done);
        let fewest_frames = length.unwrap_or(1) as usize;
        Ok((!blocks.is_empty()).then(|| Self { task: task.name.to_owned(), blocks, description, fewest_frames }))
    }

    fn check_frames(&self, decoded: &Decoded) -> Result<()> {
        let mut count = 0;
        for frames in decoded.iter().flatten() {
            count += frames.shape()[0];
            for (side, found) in [("height", frames.shape()[2]), ("width", frames.shape()[3])] {
                let described = &self.description[side];
                ensure!(
                    described.is_null() || *described == found,
                    "their {side} is {found}, and the sampler describes {described}"
                );
            }
        }
        ensure!(
            count >= self.fewest_frames,
            "it gave {count} frames, and at least {} were asked for",
            self.fewest_frames
        );
        Ok(())
    }
}

fn decode(decoder: &mut Decoder, blocks: &[Tensor]) -> Result<Decoded> {
    let push = |block: &Tensor| {
        decoder.push(&block.view())?;
        Ok(decoder.take(abi::FORMAT_RGB32F)?.map(|frames| frames.planar()))
    };
    blocks.iter().map(push).collect()
}

fn compare(found: &[Option<Tensor>], expected: &[Option<Tensor>], limit: f64) -> Result<()> {
    for (index, pair) in found.iter().zip(expected).enumerate() {
        let error = match pair {
            (Some(found), Some(expected)) => distance(found, expected),
            (None, None) => 0.0,
            _ => f64::INFINITY,
        };
        ensure!(error <= limit, "the frames of push {index} differ by {error:.1e}");
    }
    Ok(())
}

pub fn check(
    model: &Model,
    on_cpu: Option<&Model>,
    options: &Json,
    clips: &[Clip],
    title: &str,
    report: &mut Report,
) -> Result<()> {
    let new = |model: &Model| model.decoder(&Options::new(options)?);
    let mut reference = None;
    for clip in clips {
        let decoded = new(model).map_err(Into::into).and_then(|mut decoder| decode(&mut decoder, &clip.blocks));
        let outcome = decoded.and_then(|decoded| {
            let verdict = clip.check_frames(&decoded);
            // The clip with the most blocks shows the most of the decoder's state.
            if reference.as_ref().is_none_or(|(blocks, _): &(&[Tensor], _)| blocks.len() < clip.blocks.len()) {
                reference = Some((&clip.blocks[..], decoded));
            }
            verdict
        });
        report.record(&format!("{title} gives the frames of {}", clip.task), outcome)?;
    }
    let Some((blocks, expected)) = reference else {
        return report.skip(title, "no sampler with an interface gave it latents that it could decode");
    };
    let blocks = &blocks[..blocks.len().min(REPEATED_BLOCKS)];
    let agrees = |mut decoder: Decoder, limit| compare(&decode(&mut decoder, blocks)?, &expected, limit);

    report.record(&format!("{title} repeats itself"), agrees(new(model)?, 0.0))?;
    let (own, other) = (new(model)?, new(model)?);
    let side_by_side = std::thread::scope(|scope| {
        let other = scope.spawn(|| agrees(other, 0.0));
        agrees(own, 0.0).and(other.join().map_err(|_| anyhow!("the thread stopped"))?)
    });
    report.record(&format!("{title} runs beside another on a second thread"), side_by_side)?;
    if let Some(model) = on_cpu {
        report.record(&format!("{title} agrees with the CPU"), agrees(new(model)?, ROUNDING))?;
    }

    let mut decoder = new(model)?;
    let pairs = blocks[0].values().iter().flat_map(|value| [*value; 2]).collect();
    let misshapen = Tensor::floats(&[blocks[0].shape(), &[2]].concat(), pairs);
    let is_refused = decoder.push(&misshapen.view()).is_err_and(|error| error.code == abi::ERROR_INVALID_ARGUMENT);
    let outcome =
        is_refused.then_some(()).context("RILLET_ERROR_INVALID_ARGUMENT was expected for latents with an extra axis");
    report.record(&format!("{title} refuses a wrong shape"), outcome.and_then(|()| agrees(decoder, 0.0)))?;

    let after_first_block = || -> Result<Decoder> {
        let mut decoder = new(model)?;
        decode(&mut decoder, &blocks[..1]).map(|_| decoder)
    };
    let reset = after_first_block()
        .and_then(|mut decoder| decoder.reset().map_err(Into::into).and_then(|()| agrees(decoder, 0.0)));
    report.record_optional(&format!("{title} resets"), reset)?;
    let restored = after_first_block().and_then(|mut decoder| {
        let (mut fork, mut loaded) = (decoder.fork()?, Decoder::from_bytes(model, &decoder.to_bytes()?)?);
        [&mut decoder, &mut fork, &mut loaded]
            .into_iter()
            .try_for_each(|one| compare(&decode(one, &blocks[1..])?, &expected[1..], 0.0))
    });
    report.record_optional(&format!("{title} forks, saves and loads"), restored)
}
