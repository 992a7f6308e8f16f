//! The benchmark of motion. `docs/performance.md` says what each stage includes.

use super::subject::Subject;
use super::{Stage, summary};
use crate::console::{CONSOLE, members};
use crate::task::Request;
use anyhow::Result;
use rillet_rs::{Cache, Options, Sampler, Tensor};
use serde_json::{Value as Json, json};
use std::time::Instant;

/// A sample is this many seconds of one stream, or one second of a crowd.
const SECONDS_ALONE: usize = 10;
const CROWD_PROMPTS: usize = 16;
const LARGEST_CROWD: usize = 2048;

struct Bench<'a> {
    subject: &'a Subject<'a>,
    request: Request<'a>,
    /// The steps in a second of motion, which is how long a prompt lasts.
    fps: usize,
    /// The width of text embeddings, if they are given in place of prompts.
    text_width: Option<usize>,
}

fn percentile(seconds: &[f64], share: f64) -> f64 {
    let mut sorted = seconds.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(share * sorted.len() as f64).ceil() as usize - 1]
}

/// Made-up text embeddings, which differ for each number.
fn embeds(tokens: usize, width: usize, number: usize) -> Tensor {
    let values = (0..tokens * width).map(|index| 0.1 * ((index + 7919 * number) as f32).sin());
    Tensor::floats(&[tokens, width], values.collect())
}

impl Bench<'_> {
    /// A walk that curves, perhaps with a new prompt.
    fn steering(&self, step: usize, prompt: Option<usize>) -> Result<Options> {
        let mut options = match (prompt, self.text_width) {
            (Some(number), None) => Options::new(&json!({"prompt": self.subject.prompt(number)}))?,
            (Some(number), Some(width)) => Options::new(&json!({}))?
                .with_tensor("prompt_embeds", embeds(self.subject.prompt_tokens, width, number))?,
            (None, _) => Options::new(&json!({}))?,
        };
        if self.request.task.has_update("roots") {
            options = options
                .with_tensor("roots", Tensor::floats(&[3], vec![0.01 * (step as f32 / 40.0).sin(), 0.0, 0.04]))?;
        }
        Ok(options)
    }

    fn stream(&self, snapshot: Option<&Cache>, is_first: bool) -> Result<Sampler> {
        let (benchmark, mut request) = (self.subject.benchmark, self.request.options.clone());
        members(&benchmark.crowd_options).filter(|_| !is_first).for_each(|(name, value)| request[name] = value.clone());
        let mut options = Options::new(&request)?;
        for (name, tokens) in &benchmark.embeds {
            let (tokens, width) = (tokens.unwrap_or(self.subject.prompt_tokens), self.text_width.unwrap_or_default());
            options = options.with_tensor(name, embeds(tokens, width, 0))?;
        }
        if let Some(snapshot) = snapshot {
            options = options.with_cache("snapshot", snapshot)?;
        }
        Ok(self.subject.model.sampler("motion", &options)?)
    }

    fn report(&self, seconds: &[f64], count: usize) -> Result<Json> {
        let mut report = summary(seconds);
        (report["count"], report["unit"], report["p99_seconds"]) =
            (count.into(), "frames".into(), percentile(seconds, 0.99).into());
        report["peak_bytes"] = self.subject.timer.taken_bytes()?.into();
        Ok(report)
    }

    /// When `steered`, each second has a prompt that the model has never seen.
    fn time_one(&self, stream: &mut Sampler, steered: bool) -> Result<Json> {
        let (mut seconds, steps) = (Vec::new(), self.subject.timer.samples * SECONDS_ALONE * self.fps);
        for step in 0..steps {
            CONSOLE.show("stepping", step as u64, Some(steps as u64));
            let updates = self.steering(step, (steered && step % self.fps == 0).then_some(CROWD_PROMPTS + step))?;
            let start = Instant::now();
            if steered || self.request.task.has_update("roots") {
                stream.update(&updates)?;
            }
            stream.step()?;
            stream.view("frame")?;
            seconds.push(start.elapsed().as_secs_f64());
        }
        self.report(&seconds, 1)
    }

    /// Each stream has its own root motion at every step, and another of a few prompts every second.
    fn time_crowd(&self, streams: &mut [Sampler]) -> Result<Json> {
        let (mut seconds, steps) = (Vec::new(), (1 + self.subject.timer.samples) * self.fps);
        for step in 0..steps {
            CONSOLE.show(&format!("{} streams", streams.len()), step as u64, Some(steps as u64));
            let own = |phase: usize| {
                self.steering(phase, phase.is_multiple_of(self.fps).then_some(phase / self.fps % CROWD_PROMPTS))
            };
            let updates: Vec<_> = (step..step + streams.len()).map(own).collect::<Result<_>>()?;
            let start = Instant::now();
            streams.iter_mut().zip(&updates).try_for_each(|(stream, updates)| stream.update(updates))?;
            Sampler::step_batch(&mut *streams)?.into_iter().try_for_each(|outcome| outcome.map(drop))?;
            streams.iter_mut().try_for_each(|stream| stream.view("frame").map(drop))?;
            seconds.push(start.elapsed().as_secs_f64());
        }
        self.report(&seconds[self.fps..], streams.len())
    }

    /// The largest crowd, to within 2%, that has 99% of its steps done in time; else one stream that has not.
    fn largest_crowd(&self, snapshot: &Cache) -> Result<Json> {
        let (mut streams, mut held, mut missed, mut count, mut best) =
            (Vec::new(), 0, LARGEST_CROWD + 1, 1, Json::Null);
        while missed - held > (held / 50).max(1) {
            while streams.len() < count {
                streams.push(self.stream(Some(snapshot), streams.is_empty())?);
            }
            let mut report = self.time_crowd(&mut streams[..count])?;
            let load = report["p99_seconds"].as_f64().unwrap_or(f64::INFINITY) * self.fps as f64;
            (held, missed) = if load <= 1.0 { (count, missed) } else { (held, count) };
            report["streams_held"] = held.into();
            if load <= 1.0 || held == 0 {
                best = report;
            }
            count = ((count as f64 / load) as usize).max(held + (held / 50).max(1)).min(missed - 1);
        }
        Ok(best)
    }
}

pub fn measure(subject: &Subject, stages: &[Stage]) -> Result<Json> {
    let mut request = subject.request("motion", 0, None)?;
    request.add_remaining_settings(&subject.session.settings);
    let (facts, has_embeds) = (subject.report(&request, Json::Null), !subject.benchmark.embeds.is_empty());
    let text_width = has_embeds.then(|| subject.number(&facts, "text_width")).transpose()?;
    let bench = Bench { subject, request, fps: subject.number(&subject.description, "motion_fps")?, text_width };

    // The steady state begins once the window is full, or else with the first frame.
    let (mut stream, mut timings) = (bench.stream(None, true)?, json!({}));
    match subject.report(&bench.request, stream.describe()?)["window"].as_u64() {
        Some(window) => (0..window).try_for_each(|_| stream.step().map(drop))?,
        None => drop(stream.advance()?),
    }
    for stage in stages {
        timings[stage.name()] = match stage {
            Stage::Crowd => bench.largest_crowd(&stream.fork_cache("snapshot")?),
            _ => bench.time_one(&mut stream, *stage == Stage::Steered),
        }?;
    }
    let status = stream.describe()?;
    let mut report = subject.report(&bench.request, status.clone());
    (report["stages"], report["attention_backends"]) = (timings, status["attention_backends"].clone());
    Ok(report)
}
