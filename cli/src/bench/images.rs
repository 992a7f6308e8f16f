//! The benchmark of images and text. `docs/performance.md` says what each stage includes.

use super::benchmark::Benchmark;
use super::subject::Subject;
use super::{Arguments, PICTURES, Stage};
use crate::pipeline::{Delivery, step_until};
use crate::setup::Session;
use anyhow::Result;
use rillet_rs::{Options, Sampler};
use serde_json::{Value as Json, json};

const WARM_UP: usize = 2;
/// The tokens that each reply gains in one timed sample.
const TOKENS: usize = 16;
const BATCH: usize = 16;

pub fn measure(session: &Session, arguments: &Arguments, benchmark: &Benchmark, stages: &[Stage]) -> Result<Json> {
    let recipe = |stage: &Stage| {
        benchmark.picture_recipe.as_ref().filter(|_| *stage == Stage::Picture).unwrap_or(&benchmark.recipe)
    };
    let (mut report, mut timings) = (json!({}), json!({}));
    // One model is loaded at a time, since two may not fit the device.
    for group in stages.chunk_by(|stage, next| recipe(stage) == recipe(next)) {
        let subject = Subject::open(session, arguments, benchmark, recipe(&group[0]))?;
        let task = if benchmark.stages.contains(&Stage::Denoise) { "image" } else { "text" };
        report = subject.report(&subject.request(task, 0, None)?, Json::Null);
        for stage in group {
            timings[stage.name()] = match stage {
                Stage::Text => generate_text(&subject, 1),
                Stage::Batch => generate_text(&subject, BATCH),
                Stage::Decode => decode(&subject),
                Stage::Picture => whole_images(&subject),
                Stage::Clip => denoise(&subject, "video"),
                _ => denoise(&subject, "image"),
            }?;
        }
    }
    (report["stages"], report["batch"]) = (timings, BATCH.into());
    Ok(report)
}

/// A request for an image or a video that has a denoising step for every sample.
fn long_request(subject: &Subject, task: &str) -> Result<Sampler> {
    let steps = WARM_UP + subject.timer.samples + subject.benchmark.extra_steps;
    let mut request = subject.request(task, 0, Some(("steps", steps)))?;
    request.add_remaining_settings(&subject.session.settings);
    Ok(subject.model.sampler(task, &Options::new(&request.options)?)?)
}

fn finish(sampler: &mut Sampler) -> Result<()> {
    step_until(std::slice::from_mut(sampler), |_| false, |_, _, _| Ok(())).map(drop)
}

fn denoise(subject: &Subject, task: &str) -> Result<Json> {
    let (mut sampler, mut is_done) = (long_request(subject, task)?, false);
    subject.timer.time("denoising", WARM_UP, (1, "steps"), || {
        // Only a task with no role `steps` ends early.
        if is_done {
            sampler.reset()?;
        }
        is_done = sampler.step()?.done;
        Ok(sampler.wait()?)
    })
}

fn decode(subject: &Subject) -> Result<Json> {
    let (mut pipeline, mut sampler) = (subject.pipeline(Delivery::Immediate)?, long_request(subject, "image")?);
    // The initial noise serves, if the family lends it.
    let latents =
        sampler.read("latents").or_else(|_| finish(&mut sampler).and_then(|()| Ok(sampler.read("latents")?)))?;
    drop(sampler);
    subject.timer.time("decoding", WARM_UP, (1, PICTURES), || pipeline.decode(&latents.view()).map(drop))
}

/// Each image has a new prompt, so the prefix cache saves nothing.
fn whole_images(subject: &Subject) -> Result<Json> {
    let (mut pipeline, mut number) = (subject.pipeline(Delivery::Immediate)?, 0);
    subject.timer.time("generating images", WARM_UP, (1, PICTURES), || {
        number += 1;
        let mut sampler =
            subject.model.sampler("image", &Options::new(&subject.request("image", number, None)?.options)?)?;
        finish(&mut sampler)?;
        pipeline.decode(&sampler.view("latents")?).map(drop)
    })
}

fn generate_text(subject: &Subject, replies: usize) -> Result<Json> {
    let request = subject.request("text", 0, Some(("max_tokens", TOKENS * (WARM_UP + subject.timer.samples))))?;
    let start = |seed: usize| {
        let mut options = request.options.clone();
        if request.task.has("seed") {
            options["seed"] = seed.into();
        }
        subject.model.sampler("text", &Options::new(&options)?)
    };
    let mut samplers: Vec<Sampler> = (0..replies).map(start).collect::<Result<_, _>>()?;
    subject.timer.time("generating text", WARM_UP, (TOKENS * replies, "tokens"), || {
        for _ in 0..TOKENS {
            for (step, sampler) in Sampler::step_batch(&mut samplers)?.into_iter().zip(&mut samplers) {
                sampler.read("text")?;
                if step?.done {
                    sampler.reset()?;
                }
            }
        }
        Ok(())
    })
}
