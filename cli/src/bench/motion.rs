//! The benchmark of FloodDiffusion. `docs/performance.md` says what each stage includes.

use super::subject::{Subject, recipe};
use super::{Arguments, Stage, summary};
use crate::console::{CONSOLE, plain};
use crate::setup::Session;
use anyhow::{Context, Result};
use rillet_rs::{Cache, Options, Sampler, Tensor};
use serde_json::{Value as Json, json};
use std::time::Instant;

const RELEASE: &[(&str, &str)] = recipe!("flood/checkpoints/full-flood2-seed-path": "recipe.json", "files/checkpoints/seed_path_fk_300k/config.yaml");
/// A sentence.
const USUAL_TOKENS: usize = 24;
/// A prompt lasts this many steps, which is a second.
const SECOND: usize = 30;
/// A sample is this many seconds of one stream, or one of a crowd.
const SECONDS_ALONE: usize = 10;
const CROWD_PROMPTS: usize = 16;
const LARGEST_CROWD: usize = 2048;

struct Bench<'a> {
    subject: Subject<'a>,
    request: Json,
    tokens: usize,
}

fn percentile(seconds: &[f64], share: f64) -> f64 {
    let mut sorted = seconds.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(share * sorted.len() as f64).ceil() as usize - 1]
}

impl Bench<'_> {
    /// Those of different numbers differ.
    fn features(&self, tokens: usize, number: usize) -> Result<Tensor> {
        let width = self.subject.description["network"]["text_width"]
            .as_u64()
            .context("the model does not make motion")? as usize;
        Ok(Tensor::floats(
            &[tokens, width],
            (0..tokens * width).map(|index| 0.1 * ((index + 7919 * number) as f32).sin()).collect(),
        ))
    }

    /// A walk that curves, perhaps with a new prompt.
    fn steering(&self, step: usize, prompt: Option<usize>) -> Result<Options> {
        let options = Options::new(&json!({}))?
            .with_tensor("roots", Tensor::floats(&[3], vec![0.01 * (step as f32 / 40.0).sin(), 0.0, 0.04]))?;
        prompt.into_iter().try_fold(options, |options, number| {
            Ok(options.with_tensor("prompt_embeds", self.features(self.tokens, number)?)?)
        })
    }

    fn stream(&self, snapshot: Option<&Cache>, use_graph: bool) -> Result<Sampler> {
        let mut request = self.request.clone();
        request["use_graph"] = (use_graph && request["use_graph"] != false).into();
        let options = Options::new(&request)?
            .with_tensor("null_embeds", self.features(1, 0)?)?
            .with_tensor("prompt_embeds", self.features(self.tokens, 0)?)?;
        Ok(self.subject.model.sampler(
            "motion",
            &snapshot.into_iter().try_fold(options, |options, snapshot| options.with_cache("snapshot", snapshot))?,
        )?)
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
        let (mut seconds, steps) = (Vec::new(), self.subject.timer.samples * SECONDS_ALONE * SECOND);
        for step in 0..steps {
            CONSOLE.show("stepping", step as u64, Some(steps as u64));
            let updates = self.steering(step, (steered && step % SECOND == 0).then_some(CROWD_PROMPTS + step))?;
            let start = Instant::now();
            stream.update(&updates)?;
            stream.step()?;
            stream.view("frame")?;
            seconds.push(start.elapsed().as_secs_f64());
        }
        self.report(&seconds, 1)
    }

    /// Each stream has its own root row at every step, and another of a few prompts every second.
    fn time_crowd(&self, streams: &mut [Sampler]) -> Result<Json> {
        let (mut seconds, steps) = (Vec::new(), (1 + self.subject.timer.samples) * SECOND);
        for step in 0..steps {
            CONSOLE.show(&format!("{} streams", streams.len()), step as u64, Some(steps as u64));
            let own = |phase: usize| {
                self.steering(phase, phase.is_multiple_of(SECOND).then_some(phase / SECOND % CROWD_PROMPTS))
            };
            let updates: Vec<_> = (step..step + streams.len()).map(own).collect::<Result<_>>()?;
            let start = Instant::now();
            streams.iter_mut().zip(&updates).try_for_each(|(stream, updates)| stream.update(updates))?;
            Sampler::step_batch(&mut *streams)?.into_iter().try_for_each(|outcome| outcome.map(drop))?;
            streams.iter_mut().try_for_each(|stream| stream.view("frame").map(drop))?;
            seconds.push(start.elapsed().as_secs_f64());
        }
        self.report(&seconds[SECOND..], streams.len())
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
            let load = report["p99_seconds"].as_f64().unwrap_or(f64::INFINITY) * SECOND as f64;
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

pub fn measure(session: &Session, arguments: &Arguments) -> Result<Json> {
    let (wanted, subject) = (
        arguments.stages(&[Stage::Step, Stage::Steered, Stage::Crowd])?,
        Subject::open(session, arguments, RELEASE, json!({}))?,
    );
    let mut request = json!({"window": 150, "cfg_scale": 4});
    session.settings.apply(&subject.description["schema"]["tasks"]["motion"]["options"], &mut request);
    session.settings.apply_rest(&mut request);
    let bench = Bench { subject, request, tokens: arguments.prompt_tokens.map_or(USUAL_TOKENS, usize::from) };

    let (mut stream, mut stages) = (bench.stream(None, true)?, json!({}));
    for _ in 0..stream.describe()?["window"].as_u64().unwrap_or(0) {
        stream.step()?;
    }
    for stage in wanted {
        stages[stage.name()] = match stage {
            Stage::Crowd => bench.largest_crowd(&stream.fork_cache("snapshot")?),
            _ => bench.time_one(&mut stream, stage == Stage::Steered),
        }?;
    }
    let status = stream.describe()?;
    Ok(json!({
        "work": format!("a window of {} with guidance {}, {}", status["window"], status["cfg_scale"], plain(&status["precision"])),
        "precision": status["precision"], "prompt_tokens": bench.tokens, "graphs": status["graphs"],
        "attention_backends": status["attention_backends"], "stages": stages,
    }))
}
