//! Rules that skip work in some steps. Each gives the normed latent rows of every branch, and whether work was skipped.
//! None changes until its layers have run, so a step that is cancelled can be taken again.

use crate::denoise::{Denoiser, Job};
use rillet_nn::combine;
use rillet_nn::parallel::runs_branch;
use rillet_sdk::{Context, Dtype, Map, Result, Saved, Tensor, ensure};
use std::ops::Range;

/// From x⁴ down.
const TEA_POLYNOMIAL: [f64; 5] = [1.33313129e6, -1.68644226e5, 7.95050740e3, -163.747873, 1.26352397];

/// Its tensors are never written once they are stored, so a clone can be stepped and then dropped.
#[derive(Clone)]
pub enum StepCache {
    Taylor(Taylor),
    Blocks(Blocks),
    Tea(Tea),
}

impl StepCache {
    pub fn read(options: &Map, layers: usize) -> Result<Self> {
        let (kind, count) = (options.need("kind", Map::text)?, |name, usual| options.count(name).unwrap_or(usual));
        let threshold = |usual| options.float("threshold").unwrap_or(usual);
        let (cache, keys): (_, &[&str]) = match kind {
            "taylor" => {
                let taylor = Taylor {
                    warmup: count("warmup", 5),
                    interval: count("interval", 3),
                    order: count("order", 6),
                    branches: Default::default(),
                };
                (Self::Taylor(taylor), &["warmup", "interval", "order"])
            }
            "blocks" => {
                let (first, last) = (count("first", 1), count("last", 0));
                ensure!(
                    first.saturating_add(last) <= layers,
                    InvalidArgument,
                    "option `cache`: `first` and `last` are more than the {layers} layers"
                );
                let blocks = Blocks {
                    middle: first..layers - last,
                    warmup: count("warmup", 4),
                    threshold: threshold(0.24),
                    max_run: count("max_run", 3),
                    run: 0,
                    stored: None,
                };
                (Self::Blocks(blocks), &["first", "last", "warmup", "threshold", "max_run"])
            }
            _ => (
                Self::Tea(Tea { threshold: threshold(0.2), sum: 0.0, last_input: None, stored: Vec::new() }),
                &["threshold"],
            ),
        };
        let stray = options.0.keys().find(|key| *key != "kind" && !keys.contains(&key.as_str()));
        ensure!(
            stray.is_none(),
            InvalidArgument,
            "option `cache`: `{kind}` takes {}, not {}",
            keys.join(", "),
            stray.map_or("", String::as_str)
        );
        Ok(cache)
    }

    pub fn forget(&mut self) {
        match self {
            Self::Taylor(taylor) => taylor.branches = Default::default(),
            Self::Blocks(blocks) => (blocks.run, blocks.stored) = (0, None),
            Self::Tea(tea) => (tea.sum, tea.last_input, tea.stored) = (0.0, None, Vec::new()),
        }
    }

    pub fn save(&self) -> Map {
        match self {
            Self::Taylor(taylor) => {
                let series = |Series { passes, last_computed, derivatives }: &Series| {
                    Map::new()
                        .with("passes", *passes)
                        .with("last_computed", *last_computed)
                        .with("derivatives", derivatives.clone())
                };
                Map::new().with("branches", taylor.branches.iter().map(series).collect::<Vec<_>>())
            }
            Self::Blocks(Blocks { run, stored, .. }) => {
                let (branches, added) = stored.clone().unzip();
                Map::new().with("run", *run).with("branches", branches).with("added", added.map(Vec::from))
            }
            Self::Tea(Tea { sum, last_input, stored, .. }) => {
                Map::new().with("sum", *sum).with("last_input", last_input.clone()).with("added", stored.clone())
            }
        }
    }

    pub fn restore(&mut self, context: &Context, state: Saved) -> Result<()> {
        let keep = |tensor| context.keep(tensor, Dtype::F32);
        match self {
            Self::Taylor(taylor) => {
                for (series, saved) in taylor.branches.iter_mut().zip(state.parts("branches")) {
                    (series.passes, series.last_computed) = (saved.plain("passes")?, saved.plain("last_computed")?);
                    series.derivatives = saved.tensors("derivatives").map(keep).collect::<Result<_>>()?;
                }
            }
            Self::Blocks(blocks) => {
                let added = state.tensors("added").map(keep).collect::<Result<Vec<_>>>()?;
                blocks.run = state.plain("run")?;
                blocks.stored = state.plain::<Option<usize>>("branches")?.zip(added.try_into().ok());
            }
            Self::Tea(tea) => {
                (tea.sum, tea.last_input) = (state.plain("sum")?, state.0.tensor("last_input").map(keep).transpose()?);
                tea.stored = state.tensors("added").map(keep).collect::<Result<_>>()?;
            }
        }
        Ok(())
    }

    pub fn run(&mut self, denoiser: &Denoiser, job: Job, step: usize) -> Result<(Tensor, bool)> {
        match self {
            Self::Taylor(taylor) => taylor.run(denoiser, job),
            Self::Blocks(blocks) => blocks.run(denoiser, job, step),
            Self::Tea(tea) => tea.run(denoiser, job),
        }
    }
}

/// Turns f32 `before` into `after - before`.
fn subtract_from(context: &Context, after: &Tensor, before: &Tensor) -> Result<()> {
    combine(context, &[(1.0, &context.stage(after, Dtype::F32)?), (-1.0, before)], before)
}

/// Adds f32 `term` to `x`.
fn add_to(context: &Context, x: &Tensor, term: &Tensor) -> Result<()> {
    combine(context, &[(1.0, &context.stage(x, Dtype::F32)?), (1.0, term)], x)
}

#[derive(Clone)]
pub struct Taylor {
    warmup: usize,
    interval: usize,
    order: usize,
    branches: [Series; 3],
}

#[derive(Clone, Default)]
struct Series {
    passes: usize,
    last_computed: usize,
    derivatives: Vec<Tensor>,
}

impl Taylor {
    fn run(&mut self, denoiser: &Denoiser, job: Job) -> Result<(Tensor, bool)> {
        let (context, places) = (denoiser.context, job.rows(denoiser.context));
        let due = |series: &Series| {
            series.derivatives.is_empty()
                || series.passes < self.warmup
                || series.passes - series.last_computed == self.interval
        };
        let computed: Vec<usize> = (0..job.branches.len()).filter(|branch| due(&self.branches[*branch])).collect();
        let out = context.scratch(Dtype::F32, &[places.iter().map(Range::len).sum(), denoiser.model.config.width])?;
        let mut fresh = Vec::new();
        if !computed.is_empty() {
            let job = Job { branches: computed.iter().map(|branch| job.branches[*branch]).collect(), ..job.clone() };
            let (places, rows) = (job.rows(context), denoiser.embed(&[job])?);
            denoiser.run_all(&rows)?;
            fresh = places
                .into_iter()
                .map(|place| context.keep(&rows.all.slice(0, place), Dtype::F32))
                .collect::<Result<_>>()?;
        }
        for (branch, output) in computed.iter().zip(fresh) {
            let series = &mut self.branches[*branch];
            series.restart(context, output, if series.passes + 1 >= self.warmup { self.order } else { 0 })?;
        }
        for (series, place) in self.branches.iter_mut().zip(places) {
            series.predict(context, &out.slice(0, place))?;
            series.passes += 1;
        }
        Ok((denoiser.norm(&out)?, computed.first() != Some(&0)))
    }
}

impl Series {
    fn restart(&mut self, context: &Context, output: Tensor, order: usize) -> Result<()> {
        let gap = (self.passes - self.last_computed) as f64;
        for (k, old) in std::mem::replace(&mut self.derivatives, vec![output]).into_iter().take(order).enumerate() {
            let next = context.owned(Dtype::F32, old.shape())?;
            combine(context, &[(gap.recip(), &self.derivatives[k]), (-gap.recip(), &old)], &next)?;
            self.derivatives.push(next);
        }
        self.last_computed = self.passes;
        Ok(())
    }

    fn predict(&self, context: &Context, out: &Tensor) -> Result<()> {
        let (gap, mut weight) = ((self.passes - self.last_computed) as f64, 1.0);
        context.copy(&self.derivatives[0], out)?;
        for (k, derivative) in self.derivatives.iter().enumerate().skip(1).filter(|_| gap > 0.0) {
            weight *= gap / k as f64;
            combine(context, &[(1.0, out), (weight, derivative)], out)?;
        }
        Ok(())
    }
}

#[derive(Clone)]
pub struct Blocks {
    middle: Range<usize>,
    warmup: usize,
    threshold: f64,
    max_run: usize,
    /// The latest steps that were reused.
    run: usize,
    /// The number of branches, what the first layers added, and what the middle ones did.
    stored: Option<(usize, [Tensor; 2])>,
}

impl Blocks {
    fn run(&mut self, denoiser: &Denoiser, job: Job, step: usize) -> Result<(Tensor, bool)> {
        let (context, branches, rows) = (denoiser.context, job.branches.len(), denoiser.embed(&[job])?);
        let added_by = |layers| {
            let change = context.keep(&rows.all, Dtype::F32)?;
            denoiser.run(&rows, layers).and_then(|()| subtract_from(context, &rows.all, &change)).map(|()| change)
        };
        let first = added_by(0..self.middle.start)?;
        let stored = self
            .stored
            .as_ref()
            .filter(|(old, _)| step >= self.warmup && self.run < self.max_run && *old == branches)
            .map(|(_, added)| added);
        let change = stored.map(|[old, _]| denoiser.distance(&first, old, rows.latent().shape()[0])).transpose()?;
        let fresh = match stored.filter(|_| change.is_some_and(|[change, size]| change / size < self.threshold)) {
            Some([_, middle]) => add_to(context, &rows.all, middle).map(|()| None)?,
            None => Some((branches, [first, added_by(self.middle.clone())?])),
        };
        denoiser.run(&rows, self.middle.end..denoiser.model.config.layers)?;
        self.run = if fresh.is_none() { self.run + 1 } else { 0 };
        self.stored = fresh.or(self.stored.take());
        Ok((denoiser.norm(&rows.latent())?, self.run > 0))
    }
}

#[derive(Clone)]
pub struct Tea {
    threshold: f64,
    sum: f64,
    /// One block's rows.
    last_input: Option<Tensor>,
    /// For each branch, the normed output less the input.
    stored: Vec<Tensor>,
}

impl Tea {
    fn run(&mut self, denoiser: &Denoiser, job: Job) -> Result<(Tensor, bool)> {
        let (context, places, width) = (denoiser.context, job.rows(denoiser.context), denoiser.model.config.width);
        let (branches, count, rows) = (places.len(), ((job.grid.tokens() + 2) * width) as f64, denoiser.embed(&[job])?);
        // The last block's tokens lie just before the first one's OPEN and CLOSE.
        let (tokens, end) = (places.iter().map(Range::len).max().unwrap_or(0), rows.latent().shape()[0]);
        let input = context.keep(&rows.all.slice(0, end - tokens..rows.all.shape()[0].min(end + 2)), Dtype::F32)?;
        // Every branch has the same input, so the first one's ranks speak for all.
        let own = |all: &Tensor| all.slice(0, 0..if runs_branch(context, 0) { all.shape()[0] } else { 0 });
        let change = self
            .last_input
            .as_ref()
            .map(|last| denoiser.distance(&own(&input), &own(last), places[0].len()))
            .transpose()?;
        let rescaled = |sums: [f64; 2]| {
            let [change, size] = sums.map(|sum| sum / count);
            TEA_POLYNOMIAL.iter().fold(0.0, |sum, term| sum * change / (size + 1e-8) + term).abs()
        };
        let sum = self.sum + change.map_or(f64::INFINITY, rescaled);
        let (reused, mut out) = (sum < self.threshold && self.stored.len() >= branches, rows.latent());
        let of_branch = |all: &Tensor, branch: usize| all.slice(0, places[branch].clone());
        if reused {
            (0..branches).try_for_each(|branch| add_to(context, &of_branch(&out, branch), &self.stored[branch]))?;
        } else {
            denoiser.run_all(&rows)?;
            out = denoiser.norm(&out)?;
            let added = |branch: usize| {
                let change = context.keep(&input.slice(0, 0..places[branch].len()), Dtype::F32)?;
                subtract_from(context, &of_branch(&out, branch), &change).map(|()| change)
            };
            let fresh = (0..branches).map(added).collect::<Result<Vec<_>>>()?;
            self.stored.splice(..branches.min(self.stored.len()), fresh);
        }
        (self.sum, self.last_input) = (if reused { sum } else { 0.0 }, Some(input));
        Ok((out, reused))
    }
}
