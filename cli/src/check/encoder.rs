//! A family's encoder, on made-up frames, and the stream that takes its tensors.

use super::Report;
use super::sampler::{Case, ROUNDING, distance};
use crate::console::{items, members, plain};
use crate::task::Task;
use anyhow::{Context, Result, ensure};
use rillet_rs::{Encoder, Model, Options, Pixels, Tensor, abi};
use serde_json::{Value as Json, json};
use std::collections::BTreeMap;
use std::ops::Range;

/// Not a multiple of any usual stride, so that some frames are left for the end.
const FRAMES: usize = 14;
const SPLIT: usize = 6;
const SIZE: [usize; 2] = [48, 40];
/// No stream's first block should need more.
const MOST_FRAMES: usize = 1024;

/// Each output, joined over all the takes.
type Encoded = BTreeMap<String, Tensor>;

/// Stripes that move.
fn push(encoder: &mut Encoder, frames: Range<usize>) -> Result<()> {
    let [width, height] = SIZE;
    let frame =
        |index: usize| (0..3 * width * height).map(move |at| (at % 131 + at / (3 * width) * 5 + 9 * index) as u8);
    let bytes: Vec<u8> = frames.flat_map(frame).collect();
    Ok(encoder.push(&Pixels { bytes: &bytes, format: abi::FORMAT_RGB8, width, height })?)
}

/// Pushes the frames in chunks, and ends the video if they are its last.
fn encode(encoder: &mut Encoder, frames: Range<usize>, chunk: usize) -> Result<Encoded> {
    let mut parts = BTreeMap::<String, Vec<Tensor>>::new();
    for first in frames.clone().step_by(chunk) {
        let end = frames.end.min(first + chunk);
        push(encoder, first..end)?;
        if end == FRAMES {
            encoder.finish()?;
        }
        let Some(updates) = encoder.take()? else { continue };
        for (name, _) in members(&updates.json()?) {
            parts.entry(name.clone()).or_default().push(updates.tensor(name)?);
        }
    }
    parts.into_iter().map(|(name, parts)| Ok((name, Tensor::try_join(&parts)?))).collect()
}

fn compare(found: &Encoded, expected: &Encoded, limit: f64) -> Result<()> {
    ensure!(found.keys().eq(expected.keys()), "it gave {:?}, and did give {:?}", found.keys(), expected.keys());
    for (name, tensor) in found {
        let error = distance(tensor, &expected[name]);
        ensure!(error <= limit, "`{name}` differs by {error:.1e}");
    }
    Ok(())
}

fn gives_updates(task: Task, encoded: &Encoded) -> Result<()> {
    ensure!(!encoded.is_empty(), "{FRAMES} frames gave no tensor");
    let stream = Task::need(task.model, "stream")?;
    let stray = members(&task.schema["outputs"]).find(|(name, _)| stream.schema["updates"][*name]["type"] != "tensor");
    stray.map_or(Ok(()), |(name, _)| Err(anyhow::anyhow!("the stream has no tensor update `{name}`")))
}

/// Does what the player does, up to the end of the first block.
fn feeds_stream(stream: &Case, options: &Json, input: &Json) -> Result<()> {
    let (mut request, mut options) = (stream.options.clone(), options.clone());
    (request["inputs"], options["inputs"]) = (json!([input]), json!([input]));
    let mut sampler = stream.model.sampler("stream", &Options::new(&request)?)?;
    let description = sampler.describe()?;
    ensure!(description["frames_needed"].as_u64() > Some(0), "the stream describes no `frames_needed`");
    let is_refused = sampler.step().is_err_and(|error| error.code == abi::ERROR_STATE);
    ensure!(is_refused, "RILLET_ERROR_STATE was expected of a step without its frames");
    for side in ["width", "height"].into_iter().filter(|side| !description[side].is_null()) {
        options[side] = description[side].clone();
    }
    let mut encoder = stream.model.encoder(&Options::new(&options)?)?;
    for frame in 0..MOST_FRAMES {
        push(&mut encoder, frame..frame + 1)?;
        if encoder.feed(&mut sampler)? && sampler.describe()?["frames_needed"] == 0 {
            return Ok(sampler.advance().and_then(|_| sampler.wait())?);
        }
    }
    None.with_context(|| format!("the stream still needs frames after {MOST_FRAMES}"))
}

pub fn check(
    (model, on_cpu): (&Model, Option<&Model>),
    task: Task,
    options: &Json,
    stream: Option<&Case>,
    title: &str,
    report: &mut Report,
) -> Result<()> {
    let inputs: Vec<&Json> = items(&task.model["inputs"]).collect();
    if inputs.is_empty() {
        return report.skip(title, "this model describes no `inputs`");
    }
    let new = |model: &Model| Ok::<_, anyhow::Error>(model.encoder(&Options::new(options)?)?);
    let whole = |model: &Model, chunk| encode(&mut new(model)?, 0..FRAMES, chunk);
    let expected = match whole(model, FRAMES) {
        Ok(expected) => expected,
        Err(fault) => return report.record(&format!("{title} encodes frames"), Err(fault)),
    };
    report.record(&format!("{title} gives updates of the stream"), gives_updates(task, &expected))?;
    let agrees = |found: Result<Encoded>, limit| compare(&found?, &expected, limit);
    report.record(&format!("{title} repeats itself"), agrees(whole(model, FRAMES), 0.0))?;
    let chunked = [1, 3].into_iter().try_for_each(|chunk| agrees(whole(model, chunk), ROUNDING));
    report.record(&format!("{title} gives the same for any chunks"), chunked)?;
    if let Some(model) = on_cpu {
        report.record(&format!("{title} agrees with the CPU"), agrees(whole(model, FRAMES), ROUNDING))?;
    }
    let halfway = || new(model).and_then(|mut encoder| encode(&mut encoder, 0..SPLIT, SPLIT).map(|_| encoder));
    let reset = halfway().and_then(|mut encoder| {
        encoder.reset()?;
        agrees(encode(&mut encoder, 0..FRAMES, FRAMES), 0.0)
    });
    report.record_optional(&format!("{title} resets"), reset)?;
    let restored = halfway().and_then(|mut encoder| {
        let copies = [encoder.fork()?, Encoder::from_bytes(model, &encoder.to_bytes()?)?];
        let rest = encode(&mut encoder, SPLIT..FRAMES, FRAMES)?;
        copies.into_iter().try_for_each(|mut copy| compare(&encode(&mut copy, SPLIT..FRAMES, FRAMES)?, &rest, 0.0))
    });
    report.record_optional(&format!("{title} forks, saves and loads"), restored)?;
    for (stream, input) in stream.into_iter().flat_map(|stream| inputs.iter().map(move |input| (stream, input))) {
        report.record(
            &format!("{title} feeds the stream's input {}", plain(input)),
            feeds_stream(stream, options, input),
        )?;
    }
    Ok(())
}
