//! Step caches, which skip a transformer's layers in some denoising steps and so trade fidelity for speed.
//!
//! | `kind` | method | a skipped step |
//! | --- | --- | --- |
//! | `taylor` | TaylorSeer | extrapolates the last layer's output from earlier steps |
//! | `blocks` | first-block caching | runs the first layers, and reuses what the middle ones added |
//! | `tea` | TeaCache | reuses what all layers added, until the input has drifted enough |
//!
//! A family implements [`StepModel`] and calls [`StepCache::run`] in place of its forward pass. One whose TeaCache
//! watches only the timestep embedding needs no state, and asks [`TeaRule::plan`] for the steps to skip.

use crate::parallel::{branch_tokens, runs_branch, sum_over_replicas};
use crate::{combine, distance};
use rillet_sdk::{Context, Dtype, Map, Result, Saved, Tensor, ensure};
use std::ops::Range;

/// The sizes of one denoising step.
#[derive(Clone, Copy)]
pub struct StepShape {
    /// The transformer's layers.
    pub layers: usize,
    /// The transformer's hidden size.
    pub width: usize,
    /// The guidance branches of this step, which are numbered from 0.
    pub branches: usize,
    /// One branch's latent tokens, over all ranks.
    pub tokens: usize,
    /// One branch's other tokens, such as delimiters. Every rank that runs the branch has all of them.
    pub extra_tokens: usize,
}

impl StepShape {
    fn all_branches(self) -> Vec<usize> {
        (0..self.branches).collect()
    }

    /// Where each branch's latent tokens lie on this rank, and how many they are together.
    fn latent_tokens(self, context: &Context) -> (Vec<Range<usize>>, usize) {
        let ranges = branch_tokens(context, 0..self.branches, self.tokens);
        let count = ranges.iter().map(Range::len).sum();
        (ranges, count)
    }
}

/// One denoising step's forward pass, in the pieces that a [`StepCache`] runs or skips.
pub trait StepModel {
    /// Whatever [`Self::run_layers`] needs of the embedded tokens.
    type Batch;

    /// The sizes of this step.
    fn shape(&self) -> StepShape;

    /// Embeds the step's input for these branches, and gives the hidden states `[tokens, width]` with their batch. The
    /// latent tokens come first, as [`branch_tokens`] lays them out, and then each branch's extra tokens.
    fn embed(&self, branches: &[usize]) -> Result<(Tensor, Self::Batch)>;

    /// Runs these layers, in place, on the hidden states that [`Self::embed`] gave with `batch`.
    fn run_layers(&self, batch: &Self::Batch, layers: Range<usize>) -> Result<()>;

    /// The norm between the last layer and the output projection, as a new tensor.
    fn final_norm(&self, hidden: &Tensor) -> Result<Tensor>;

    /// The timestep embedding, if the model's TeaCache polynomial was fitted to that and not to the embedded tokens. Every
    /// rank has the same.
    fn watched_embedding(&self) -> Option<Tensor> {
        None
    }
}

/// One request's step cache. Stored tensors are never written again, so a clone is cheap: step a clone and keep it on
/// success, and a failed or cancelled step leaves no trace.
#[derive(Clone)]
pub struct StepCache(Method);

#[derive(Clone)]
enum Method {
    Taylor(Taylor),
    Blocks(Blocks),
    Tea(Tea),
}

impl StepCache {
    /// Reads the value of a request's option `cache`: a `kind`, and that method's settings. `tea_polynomial` is as in
    /// [`TeaRule`].
    pub fn read(options: &Map, layers: usize, max_branches: usize, tea_polynomial: [f64; 5]) -> Result<Self> {
        let (kind, count) = (options.need("kind", Map::text)?, |name, default| options.count(name).unwrap_or(default));
        let threshold = |default| options.float("threshold").unwrap_or(default);
        let (method, keys): (_, &[&str]) = match kind {
            "taylor" => {
                let taylor = Taylor {
                    warmup: count("warmup", 5),
                    interval: count("interval", 3),
                    order: count("order", 6),
                    branches: vec![Series::default(); max_branches],
                };
                (Method::Taylor(taylor), &["warmup", "interval", "order"])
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
                (Method::Blocks(blocks), &["first", "last", "warmup", "threshold", "max_run"])
            }
            _ => (
                Method::Tea(Tea {
                    rule: TeaRule { polynomial: tea_polynomial, threshold: threshold(0.2) },
                    sum: 0.0,
                    last_input: None,
                    stored: Vec::new(),
                }),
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
        Ok(Self(method))
    }

    /// The most f32 copies of one branch's hidden states that it holds during a step of this many branches.
    pub fn peak_copies(&self, branches: usize) -> usize {
        match &self.0 {
            Method::Taylor(taylor) => branches * (2 * (taylor.order + 1) + 1),
            Method::Blocks(_) => branches * 5,
            Method::Tea(_) => branches * 2 + 3,
        }
    }

    /// Drops all that earlier steps left, for a request that starts again or jumps to another step.
    pub fn forget(&mut self) {
        match &mut self.0 {
            Method::Taylor(taylor) => taylor.branches.fill(Series::default()),
            Method::Blocks(blocks) => (blocks.run, blocks.stored) = (0, None),
            Method::Tea(tea) => (tea.sum, tea.last_input, tea.stored) = (0.0, None, Vec::new()),
        }
    }

    /// The state that [`Self::restore`] takes.
    pub fn save(&self) -> Map {
        match &self.0 {
            Method::Taylor(taylor) => {
                let series = |Series { passes, last_computed, derivatives }: &Series| {
                    Map::new()
                        .with("passes", *passes)
                        .with("last_computed", *last_computed)
                        .with("derivatives", derivatives.clone())
                };
                Map::new().with("branches", taylor.branches.iter().map(series).collect::<Vec<_>>())
            }
            Method::Blocks(Blocks { run, stored, .. }) => {
                let (branches, added) = stored.clone().unzip();
                Map::new().with("run", *run).with("branches", branches).with("added", added.map(Vec::from))
            }
            Method::Tea(Tea { sum, last_input, stored, .. }) => {
                Map::new().with("sum", *sum).with("last_input", last_input.clone()).with("added", stored.clone())
            }
        }
    }

    /// Takes saved state into a cache that was read from the same options.
    pub fn restore(&mut self, context: &Context, state: Saved) -> Result<()> {
        let keep = |tensor| context.keep(tensor, Dtype::F32);
        match &mut self.0 {
            Method::Taylor(taylor) => {
                for (series, saved) in taylor.branches.iter_mut().zip(state.parts("branches")) {
                    (series.passes, series.last_computed) = (saved.plain("passes")?, saved.plain("last_computed")?);
                    series.derivatives = saved.tensors("derivatives").map(keep).collect::<Result<_>>()?;
                }
            }
            Method::Blocks(blocks) => {
                let added = state.tensors("added").map(keep).collect::<Result<Vec<_>>>()?;
                blocks.run = state.plain("run")?;
                blocks.stored = state.plain::<Option<usize>>("branches")?.zip(added.try_into().ok());
            }
            Method::Tea(tea) => {
                (tea.sum, tea.last_input) = (state.plain("sum")?, state.0.tensor("last_input").map(keep).transpose()?);
                tea.stored = state.tensors("added").map(keep).collect::<Result<_>>()?;
            }
        }
        Ok(())
    }

    /// Takes denoising step number `step`. Gives every branch's latent tokens after the final norm, and whether layers
    /// were skipped.
    pub fn run(&mut self, context: &Context, model: &impl StepModel, step: usize) -> Result<(Tensor, bool)> {
        match &mut self.0 {
            Method::Taylor(taylor) => taylor.run(context, model),
            Method::Blocks(blocks) => blocks.run(context, model, step),
            Method::Tea(tea) => tea.run(context, model),
        }
    }
}

/// The sums of `|x - from|` and of `|from|` over all ranks. The tokens after the `latent` ones are extra tokens, which
/// every rank of a branch has, and which count once.
fn l1_sums(context: &Context, x: &Tensor, from: &Tensor, latent: usize) -> Result<[f64; 2]> {
    let tokens = 0..if context.layout().sequence.index == 0 { x.shape()[0] } else { latent };
    let [x, from] = [x, from].map(|all| all.slice(0, tokens.clone()));
    let means = if tokens.is_empty() { [0.0; 2] } else { distance(context, &x, &from)? };
    sum_over_replicas(context, means.map(|mean| mean * x.elements() as f64))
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
struct Taylor {
    warmup: usize,
    interval: usize,
    order: usize,
    branches: Vec<Series>,
}

#[derive(Clone, Default)]
struct Series {
    passes: usize,
    last_computed: usize,
    derivatives: Vec<Tensor>,
}

impl Taylor {
    fn run(&mut self, context: &Context, model: &impl StepModel) -> Result<(Tensor, bool)> {
        let shape = model.shape();
        let (ranges, latent) = shape.latent_tokens(context);
        let due = |series: &Series| {
            series.derivatives.is_empty()
                || series.passes < self.warmup
                || series.passes - series.last_computed == self.interval
        };
        let computed: Vec<usize> = (0..shape.branches).filter(|branch| due(&self.branches[*branch])).collect();
        let out = context.scratch(Dtype::F32, &[latent, shape.width])?;
        let mut fresh = Vec::new();
        if !computed.is_empty() {
            let (hidden, batch) = model.embed(&computed)?;
            model.run_layers(&batch, 0..shape.layers)?;
            fresh = branch_tokens(context, computed.iter().copied(), shape.tokens)
                .into_iter()
                .map(|range| context.keep(&hidden.slice(0, range), Dtype::F32))
                .collect::<Result<_>>()?;
        }
        for (branch, output) in computed.iter().zip(fresh) {
            let series = &mut self.branches[*branch];
            series.restart(context, output, if series.passes + 1 >= self.warmup { self.order } else { 0 })?;
        }
        for (series, range) in self.branches.iter_mut().zip(ranges) {
            series.predict(context, &out.slice(0, range))?;
            series.passes += 1;
        }
        Ok((model.final_norm(&out)?, computed.first() != Some(&0)))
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
struct Blocks {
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
    fn run(&mut self, context: &Context, model: &impl StepModel, step: usize) -> Result<(Tensor, bool)> {
        let shape @ StepShape { branches, .. } = model.shape();
        let ((_, latent), (hidden, batch)) = (shape.latent_tokens(context), model.embed(&shape.all_branches())?);
        let added_by = |layers| {
            let change = context.keep(&hidden, Dtype::F32)?;
            model.run_layers(&batch, layers)?;
            subtract_from(context, &hidden, &change).map(|()| change)
        };
        let first = added_by(0..self.middle.start)?;
        let stored = self
            .stored
            .as_ref()
            .filter(|(old, _)| step >= self.warmup && self.run < self.max_run && *old == branches)
            .map(|(_, added)| added);
        let change = stored.map(|[old, _]| l1_sums(context, &first, old, latent)).transpose()?;
        let fresh = match stored.filter(|_| change.is_some_and(|[change, size]| change / size < self.threshold)) {
            Some([_, middle]) => add_to(context, &hidden, middle).map(|()| None)?,
            None => Some((branches, [first, added_by(self.middle.clone())?])),
        };
        model.run_layers(&batch, self.middle.end..shape.layers)?;
        self.run = if fresh.is_none() { self.run + 1 } else { 0 };
        self.stored = fresh.or(self.stored.take());
        Ok((model.final_norm(&hidden.slice(0, 0..latent))?, self.run > 0))
    }
}

/// TeaCache's test. Each step adds a polynomial of the input's relative L1 change to a sum, and is skipped while that
/// sum is below a threshold. A step that runs puts the sum back to 0.
#[derive(Clone, Copy)]
pub struct TeaRule {
    /// Estimates the output's change from the input's, with the coefficient of x⁴ first. It is fitted for each model.
    pub polynomial: [f64; 5],
    /// A higher one skips more steps.
    pub threshold: f64,
}

/// Keeps the relative change of an input of zeros finite.
const TEA_EPSILON: f64 = 1e-8;

impl TeaRule {
    /// The polynomial's magnitude at `change / size`.
    fn rescale(&self, change: f64, size: f64) -> f64 {
        self.polynomial.iter().fold(0.0, |value, term| value * change / size + term).abs()
    }

    /// Whether to skip each step, for inputs that are known in advance, such as the timestep embeddings `[steps,
    /// width]`. It waits for the device.
    pub fn plan(&self, context: &Context, inputs: &Tensor) -> Result<Vec<bool>> {
        let values = context.to_host(inputs, Dtype::F32)?.to_vec::<f32>();
        let by_step: Vec<&[f32]> = values.chunks(inputs.shape()[1]).collect();
        let change = |pair: &[&[f32]]| {
            let mean = |each: fn(f32, f32) -> f32| {
                pair[0].iter().zip(pair[1]).map(|(old, new)| f64::from(each(*old, *new).abs())).sum::<f64>()
                    / pair[0].len() as f64
            };
            mean(|old, new| new - old) / (mean(|old, _| old) + TEA_EPSILON)
        };
        Ok(self.skips(by_step.windows(2).map(change)))
    }

    /// From the input's relative change at each step after the first.
    fn skips(&self, changes: impl Iterator<Item = f64>) -> Vec<bool> {
        let later = changes.scan(0.0, |sum, change| {
            *sum += self.rescale(change, 1.0);
            let skipped = *sum < self.threshold;
            *sum = if skipped { *sum } else { 0.0 };
            Some(skipped)
        });
        [false].into_iter().chain(later).collect()
    }
}

#[derive(Clone)]
struct Tea {
    rule: TeaRule,
    /// The rescaled changes since the layers last ran.
    sum: f64,
    /// The last step's watched embedding, or else one branch's embedded tokens.
    last_input: Option<Tensor>,
    /// For each branch, the normed output less the input.
    stored: Vec<Tensor>,
}

impl Tea {
    fn run(&mut self, context: &Context, model: &impl StepModel) -> Result<(Tensor, bool)> {
        let shape @ StepShape { branches, extra_tokens, .. } = model.shape();
        let ((ranges, end), (hidden, batch)) = (shape.latent_tokens(context), model.embed(&shape.all_branches())?);
        // The last branch's latent tokens lie just before the first one's extra tokens, so together they are one whole
        // input.
        let tokens = ranges.iter().map(Range::len).max().unwrap_or(0);
        let input =
            context.keep(&hidden.slice(0, end - tokens..hidden.shape()[0].min(end + extra_tokens)), Dtype::F32)?;
        // Every branch has the same input, so only the ranks of the first measure it.
        let own = |all: &Tensor| all.slice(0, 0..if runs_branch(context, 0) { all.shape()[0] } else { 0 });
        let embedding = model.watched_embedding().map(|embedding| context.keep(&embedding, Dtype::F32)).transpose()?;
        let means = |last: &Tensor| match &embedding {
            Some(embedding) => distance(context, embedding, last),
            None => l1_sums(context, &own(&input), &own(last), ranges[0].len())
                .map(|sums| sums.map(|sum| sum / ((shape.tokens + extra_tokens) * shape.width) as f64)),
        };
        let change = self.last_input.as_ref().map(means).transpose()?;
        let sum =
            self.sum + change.map_or(f64::INFINITY, |[change, size]| self.rule.rescale(change, size + TEA_EPSILON));
        let (reused, mut out) = (sum < self.rule.threshold && self.stored.len() >= branches, hidden.slice(0, 0..end));
        let of_branch = |all: &Tensor, branch: usize| all.slice(0, ranges[branch].clone());
        if reused {
            (0..branches).try_for_each(|branch| add_to(context, &of_branch(&out, branch), &self.stored[branch]))?;
        } else {
            model.run_layers(&batch, 0..shape.layers)?;
            out = model.final_norm(&out)?;
            let added = |branch: usize| {
                let change = context.keep(&input.slice(0, 0..ranges[branch].len()), Dtype::F32)?;
                subtract_from(context, &of_branch(&out, branch), &change).map(|()| change)
            };
            let fresh = (0..branches).map(added).collect::<Result<Vec<_>>>()?;
            self.stored.splice(..branches.min(self.stored.len()), fresh);
        }
        (self.sum, self.last_input) = (if reused { sum } else { 0.0 }, Some(embedding.unwrap_or(input)));
        Ok((out, reused))
    }
}

#[cfg(test)]
mod tests {
    use super::TeaRule;

    #[test]
    fn a_step_is_skipped_until_the_changes_add_up() {
        // The polynomial is 0.088 at 0.1, 0.019 at 0.2 and 0.678 at 0.
        let rule =
            TeaRule { polynomial: [104.117826, -126.848482, 56.8168652, -10.418257, 0.678098549], threshold: 0.2 };
        assert_eq!(
            rule.skips([0.1, 0.1, 0.1, 0.2, 0.0, 0.1].into_iter()),
            [false, true, true, false, true, false, true]
        );
    }
}
