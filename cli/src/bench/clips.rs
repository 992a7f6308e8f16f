//! The benchmark of whole clips from an image. `docs/performance.md` says what each stage includes.

use super::subject::Subject;
use super::{PICTURES, Stage};
use crate::pipeline::{Delivery, Event};
use anyhow::Result;
use rillet_rs::{Data, Options, Sampler, Tensor};
use serde_json::Value as Json;

const TASK: &str = "generate";

pub fn measure(subject: &Subject, stages: &[Stage]) -> Result<Json> {
    let mut report = subject.report(&subject.request(TASK, 0, None)?, Json::Null);
    let [height, width, frames] = ["height", "width", "frames"].map(|name| subject.number(&report, name));
    let (shape, frames) = ([height?, width?, 3], frames?);
    let pixels = (0..shape.iter().product()).map(|index: usize| (index.wrapping_mul(0x9e37_79b9) >> 16) as u8);
    let image = Tensor::new(&shape, Data::U8(pixels.collect()));
    let start = |prompt_number: usize| -> Result<Sampler> {
        let mut request = subject.request(TASK, prompt_number, None)?;
        request.add_remaining_settings(&subject.session.settings);
        Ok(subject.model.sampler(TASK, &Options::new(&request.options)?.with_tensor("image", image.clone())?)?)
    };
    for stage in stages {
        report["stages"][stage.name()] = match stage {
            Stage::Clip => steps(subject, start(0)?)?,
            _ => whole_clips(subject, frames, start)?,
        };
    }
    Ok(report)
}

fn steps(subject: &Subject, mut sampler: Sampler) -> Result<Json> {
    let mut is_done = false;
    subject.timer.time("denoising", 1, (1, "steps"), || {
        if is_done {
            sampler.reset()?;
        }
        is_done = sampler.step()?.done;
        Ok(sampler.wait()?)
    })
}

/// Each clip has a new prompt, and encodes it and the image.
fn whole_clips(subject: &Subject, frames: usize, start: impl Fn(usize) -> Result<Sampler>) -> Result<Json> {
    // The latest clip's objects last until the next begins, so that their memory is measured.
    let (mut number, mut latest) = (0, None);
    subject.timer.time("generating clips", 1, (frames, PICTURES), || {
        (number, latest) = (number + 1, None);
        let (pipeline, sampler) = latest.insert((subject.pipeline(Delivery::Immediate)?, start(number)?));
        pipeline.next_block(sampler, |_: Event| Ok(())).map(drop)
    })
}
