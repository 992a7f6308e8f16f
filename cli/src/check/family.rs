//! A family against the promises of `rillet.h`. Whether its maths is right is for its author's own tests.

use super::Report;
use crate::console::{CONSOLE, members, plain};
use crate::hub;
use crate::setup::locate_files;
use anyhow::{Context, Result, anyhow, ensure};
use rillet_rs::{Data, Model, Options, Runtime, Sampler, Settings, Step, Tensor, abi};
use serde_json::{Value as Json, json};
use std::path::Path;
use std::time::Duration;

/// A request may be endless.
const MOST_STEPS: usize = 64;
/// The relative L2 error between two f32 runs that round differently.
const ROUNDING: f64 = 1e-3;

/// Each step of a sampler, with the output that it made ready.
type Trace = Vec<(Step, Option<Tensor>)>;

struct Task<'a> {
    model: &'a Model,
    name: &'a str,
    options: Json,
}

pub fn check(
    file: &str,
    device: &str,
    folder: &Path,
    families: &[&Json],
    settings: &Settings,
    report: &mut Report,
) -> Result<()> {
    // A hit in the prefix cache rounds differently, and its entries stay allocated.
    let start = |device: &str| {
        Runtime::observed(&json!({"device": device, "plugins": [file], "prefix_cache_bytes": 0}), &*CONSOLE)
    };
    let (runtime, mut load) = (start(device)?, json!({"precision": "f32"}));
    let probe = rillet_rs::probe_with(&json!({"cuda": false, "plugins": [file]}))?;
    families.iter().for_each(|family| settings.apply(&probe["families"][plain(family)]["load"], &mut load));
    locate_files(&mut load)?;
    let plan = hub::Plan::new(folder, &load)?;
    plan.fetch()?;
    let (folder, load) = (&plan.path, plan.load);
    let model = runtime.load(folder, &load)?;
    let description = model.describe()?;
    let family = plain(&description["family"]);
    ensure!(
        families.contains(&&description["family"]),
        "{} is a model of the family {family}, which is not this plugin's",
        folder.display()
    );
    let on_cpu = (device != "cpu").then(|| start("cpu")?.load(folder, &load));
    for (name, schema) in members(&description["schema"]["tasks"]) {
        let (mut task, title) = (Task { model: &model, name, options: json!({}) }, format!("{family}: {name}"));
        settings.apply(&schema["options"], &mut task.options);
        let started = match schema["kind"].as_str() {
            Some("sampler") => task.sampler().map(drop),
            Some("run") => task.outputs().map(drop),
            _ => {
                report.skip(&title, "only samplers and stateless tasks are checked")?;
                continue;
            }
        };
        match started {
            Err(error) if error.code == abi::ERROR_INVALID_ARGUMENT => {
                report.skip(&title, &format!("{error}; give options with --set"))?
            }
            Err(error) => report.record(&format!("{title} starts"), Err(error.into()))?,
            Ok(()) if schema["kind"] == "run" => {
                report.record(&format!("{title} repeats itself"), task.runs_alike())?
            }
            Ok(()) => check_sampler(&task, on_cpu.as_ref(), &title, report)?,
        }
    }
    drop(model);
    let held = runtime.describe()?["memory"]["used_bytes"].take();
    // Unless a task has run, that no memory is held shows too little to pass a plugin on.
    if report.passed + report.failed > 0 {
        report.record(
            &format!("{family}: frees its memory"),
            (held == 0).then_some(()).with_context(|| format!("{held} bytes are still allocated")),
        )?;
    }
    Ok(())
}

fn check_sampler(
    task: &Task,
    on_cpu: Option<&rillet_rs::Result<Model>>,
    title: &str,
    report: &mut Report,
) -> Result<()> {
    let expected = match task.trace() {
        Ok(trace) => trace,
        Err(fault) => return report.record(&format!("{title} steps, and lends its outputs"), Err(fault)),
    };
    let mut record = |check: &str, trace: Result<Trace>, limit: f64| {
        report.record(&format!("{title} {check}"), trace.and_then(|trace| compare(&trace, &expected, limit)))
    };
    record("repeats itself", task.trace(), 0.0)?;
    record("goes on after a cancel", task.trace_with_cancels(), 0.0)?;
    record("runs beside another on a second thread", task.trace_beside_another(), 0.0)?;
    record("runs in a batch", task.trace_in_batch(), ROUNDING)?;
    if let Some(Ok(model)) = on_cpu {
        record(
            "agrees with the CPU",
            Task { model, name: task.name, options: task.options.clone() }.trace(),
            ROUNDING,
        )?;
    }
    let mut sampler = task.sampler()?;
    follow(&mut sampler)?;
    if expected.last().is_some_and(|(step, _)| step.done) {
        let refused = sampler.step().is_err_and(|error| error.code == abi::ERROR_STATE);
        report.record(
            &format!("{title} refuses a step past its end"),
            refused.then_some(()).context("RILLET_ERROR_STATE was expected"),
        )?;
    }
    match sampler.reset() {
        Err(error) if error.code == abi::ERROR_UNSUPPORTED => report.skip(&format!("{title} resets"), &error.message),
        reset => {
            let again = reset.map_err(Into::into).and_then(|()| follow(&mut sampler));
            report.record(&format!("{title} resets"), again.and_then(|trace| compare(&trace, &expected, 0.0)))
        }
    }
}

impl Task<'_> {
    fn sampler(&self) -> rillet_rs::Result<Sampler> {
        self.model.sampler(self.name, &Options::new(&self.options)?)
    }

    fn outputs(&self) -> rillet_rs::Result<(Json, Vec<Tensor>)> {
        let outputs = self.model.run(self.name, &Options::new(&self.options)?)?;
        let listed = outputs.json()?;
        let tensors = members(&listed).filter_map(|(name, _)| outputs.tensor(name).ok()).collect();
        Ok((listed, tensors))
    }

    fn runs_alike(&self) -> Result<()> {
        ensure!(self.outputs()? == self.outputs()?, "two runs differ");
        Ok(())
    }

    fn trace(&self) -> Result<Trace> {
        follow(&mut self.sampler()?)
    }

    /// Each cancel comes later in its step than the one before, so as to meet the family's own checks.
    fn trace_with_cancels(&self) -> Result<Trace> {
        let mut delays = (0..8).map(|power| Duration::from_micros(50 << power)).cycle();
        trace_with(&mut self.sampler()?, |sampler| {
            let (canceller, delay) = (sampler.canceller(), delays.next().unwrap_or_default());
            std::thread::scope(|scope| {
                scope.spawn(move || {
                    std::thread::sleep(delay);
                    canceller.cancel();
                });
                // The last step's cancel may have come too late for it.
                let mut attempts = std::iter::repeat_with(|| sampler.step()).take(3);
                let finished =
                    attempts.find(|step| !step.as_ref().is_err_and(|error| error.code == abi::ERROR_CANCELLED));
                Ok(finished.context("it stays cancelled")??)
            })
        })
    }

    fn trace_beside_another(&self) -> Result<Trace> {
        let (mut own, mut other) = (self.sampler()?, self.sampler()?);
        std::thread::scope(|scope| {
            let other = scope.spawn(|| follow(&mut other));
            let own = follow(&mut own)?;
            compare(&other.join().map_err(|_| anyhow!("the thread stopped"))??, &own, 0.0).map(|()| own)
        })
    }

    fn trace_in_batch(&self) -> Result<Trace> {
        let mut other = self.sampler()?;
        trace_with(&mut self.sampler()?, |own| Ok(Sampler::step_batch([&mut other, own])?.swap_remove(1)?))
    }
}

fn follow(sampler: &mut Sampler) -> Result<Trace> {
    trace_with(sampler, |sampler| Ok(sampler.step()?))
}

fn trace_with(sampler: &mut Sampler, mut step: impl FnMut(&mut Sampler) -> Result<Step>) -> Result<Trace> {
    let mut trace = Trace::new();
    while trace.len() < MOST_STEPS && !trace.last().is_some_and(|(step, _)| step.done) {
        let step = step(sampler)?;
        trace.push((step, step.ready.map(|name| sampler.read(name)).transpose()?));
    }
    sampler.wait()?;
    ensure!(
        trace.iter().any(|(_, output)| output.is_some()),
        "no output was ready in {} steps; ask for fewer with --set",
        trace.len()
    );
    Ok(trace)
}

fn distance(found: &Tensor, expected: &Tensor) -> f64 {
    match (found.data(), expected.data()) {
        _ if found == expected => 0.0,
        (Data::F32(values), Data::F32(right)) if found.shape() == expected.shape() => {
            let error: f64 = values.iter().zip(right).map(|(a, b)| f64::from(a - b).powi(2)).sum();
            (error / right.iter().map(|value| f64::from(*value).powi(2)).sum::<f64>()).sqrt()
        }
        _ => f64::INFINITY,
    }
}

fn compare(found: &Trace, expected: &Trace, limit: f64) -> Result<()> {
    for (index, ((step, output), (right_step, right_output))) in found.iter().zip(expected).enumerate() {
        ensure!(step == right_step, "step {index} reports {step:?}, and did report {right_step:?}");
        let error = output.iter().zip(right_output).map(|(output, right)| distance(output, right)).sum::<f64>();
        ensure!(error <= limit, "the output of step {index} differs by {error:.1e}");
    }
    Ok(())
}
