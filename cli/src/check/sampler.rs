//! A family's samplers and stateless tasks against the promises of `rillet.h`.

use super::Report;
use crate::console::members;
use anyhow::{Context, Result, anyhow, ensure};
use rillet_rs::{Data, Model, Options, Sampler, Step, Tensor, abi};
use serde_json::Value as Json;
use std::time::Duration;

/// A request may be endless.
const MOST_STEPS: usize = 64;
/// The relative L2 error between two f32 runs that round differently.
pub const ROUNDING: f64 = 1e-3;

/// Each step of a sampler, with the output that it made ready.
pub type Trace = Vec<(Step, Option<Tensor>)>;

/// A task, and the options that it is checked with.
pub struct Case<'a> {
    pub model: &'a Model,
    pub name: &'a str,
    pub options: Json,
}

/// `expected` is the trace of a first run.
pub fn check(case: &Case, expected: &Trace, on_cpu: Option<&Model>, title: &str, report: &mut Report) -> Result<()> {
    let mut record = |check: &str, trace: Result<Trace>, limit: f64| {
        report.record(&format!("{title} {check}"), trace.and_then(|trace| compare(&trace, expected, limit)))
    };
    record("repeats itself", case.trace(), 0.0)?;
    record("goes on after a cancel", case.trace_with_cancels(), 0.0)?;
    record("runs beside another on a second thread", case.trace_beside_another(), 0.0)?;
    record("runs in a batch", case.trace_in_batch(), ROUNDING)?;
    if let Some(model) = on_cpu {
        record(
            "agrees with the CPU",
            Case { model, name: case.name, options: case.options.clone() }.trace(),
            ROUNDING,
        )?;
    }
    let mut sampler = case.sampler()?;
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
            report.record(&format!("{title} resets"), again.and_then(|trace| compare(&trace, expected, 0.0)))
        }
    }
}

impl Case<'_> {
    pub fn sampler(&self) -> rillet_rs::Result<Sampler> {
        self.model.sampler(self.name, &Options::new(&self.options)?)
    }

    pub fn outputs(&self) -> rillet_rs::Result<(Json, Vec<Tensor>)> {
        let outputs = self.model.run(self.name, &Options::new(&self.options)?)?;
        let listed = outputs.json()?;
        let tensors = members(&listed).filter_map(|(name, _)| outputs.tensor(name).ok()).collect();
        Ok((listed, tensors))
    }

    pub fn runs_alike(&self) -> Result<()> {
        ensure!(self.outputs()? == self.outputs()?, "two runs differ");
        Ok(())
    }

    pub fn trace(&self) -> Result<Trace> {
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

pub fn follow(sampler: &mut Sampler) -> Result<Trace> {
    trace_with(sampler, |sampler| Ok(sampler.step()?))
}

pub fn trace_with(sampler: &mut Sampler, mut step: impl FnMut(&mut Sampler) -> Result<Step>) -> Result<Trace> {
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

pub fn distance(found: &Tensor, expected: &Tensor) -> f64 {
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
