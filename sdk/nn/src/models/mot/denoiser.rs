//! Generating an image or a video by flow matching, with the trajectory and log-probabilities that reinforcement learning needs.

use super::velocity::{CachedStep, DenoiseInput, VelocityModel};
use super::{Branch, Grid, Guidance, LatentConfig, MotModel, schedule};
use crate::diffusion::{self, DenoisingLoop, EulerWeights, Schedule, StateKeys};
use crate::llm::DenoisingGraph;
use crate::parallel::{own_tokens, tokens_per_replica};
use crate::step_cache::StepCache;
use crate::{gather, indices, normal_frames};
use rillet_sdk::{Context, Dtype, Map, Result, Saved, Step, Tensor, Value, bail, ensure, error, numbers, plain};
use std::ops::Range;

/// A velocity that a batch has predicted is not saved, so a restored sampler computes it again.
const STATE_KEYS: StateKeys = StateKeys { mid_step: false, ..StateKeys::DEFAULT };

/// What a family decides of a request's denoising.
pub struct DenoiserSetup {
    /// How the latents are cut into tokens.
    pub latent: LatentConfig,
    /// The tokens to denoise.
    pub grid: Grid,
    /// The noise level of each step.
    pub schedule: Schedule,
    /// The step cache, if the request has one.
    pub step_cache: Option<StepCache>,
}

/// One request's latent tokens, on their way from noise.
pub struct Denoiser {
    latent: LatentConfig,
    /// The tokens that it denoises.
    pub grid: Grid,
    /// The latent is f32 `[tokens, token width]`.
    denoising: DenoisingLoop,
    /// The request's guidance.
    pub guidance: Guidance,
    step_cache: Option<StepCache>,
    seed: i64,
    /// The caller's noise for each stochastic step, on the host.
    step_noise: Option<Tensor>,
    /// Whether each token keeps its initial value. Empty if none does.
    frozen: Vec<bool>,
    /// The embeddings of the image delimiters, kept so that no step reads the embedding table, which may be offloaded.
    delimiters: Tensor,
    /// The latent before the first step, and before the latest one.
    initial: Tensor,
    previous: Tensor,
    /// Whether a step led to the current latent, and not a reset or a jump.
    stepped: bool,
    trajectory: Option<Tensor>,
    log_probs: Vec<f32>,
    reused: Vec<i64>,
}

impl Denoiser {
    /// Reads the options of [`Guidance::read`] and `seed`, and any `noise`, `frozen`, `step_noise` and `trajectory`. Call
    /// [`Self::embed_delimiters`] before the first step.
    pub fn new(context: &Context, model: &dyn MotModel, setup: DenoiserSetup, options: &Map) -> Result<Self> {
        let DenoiserSetup { latent, grid, schedule, step_cache } = setup;
        let (guidance, seed, updates) = (Guidance::read(options)?, options.need("seed", Map::int)?, schedule.steps());
        let shape @ [tokens, token_width] = [grid.tokens(), latent.token_width()];
        let given = |name, shape: &[usize]| {
            options.tensor(name).map(|tensor| tensor.check_floats(name, shape).map(|()| tensor)).transpose()
        };
        let (noise, step_noise) = (given("noise", &shape)?, given("step_noise", &[updates, tokens, token_width])?);
        ensure!(step_noise.is_none() || schedule.adds_noise(0), InvalidArgument, "`step_noise` needs `sde`");

        let listed = options.list("frozen").unwrap_or_default();
        ensure!(
            listed.is_empty() || noise.is_some(),
            InvalidArgument,
            "`frozen` needs `noise`, which holds the clean latents"
        );
        let mut frozen = vec![false; if listed.is_empty() { 0 } else { tokens }];
        for token in listed.iter().filter_map(Value::as_float) {
            *frozen
                .get_mut(token as usize)
                .ok_or_else(|| error!(InvalidArgument, "`frozen` has {token}, and there are {tokens} tokens"))? = true;
        }
        let floats = |count: usize| context.zeros(Dtype::F32, &[count, tokens, token_width]);
        let branches = diffusion::Guidance::Custom(guidance.branches());
        let initial = noise.cloned().map_or_else(|| normal_frames(context, seed, 0, 0, &shape), Ok)?;
        let mut denoiser = Self {
            step_cache,
            step_noise: step_noise.map(|noise| context.to_host(noise, Dtype::F32)).transpose()?,
            initial: context.keep(&initial, Dtype::F32)?,
            delimiters: context.owned(context.dtype(), &[2, model.llm().width])?,
            denoising: DenoisingLoop::new(context, schedule, branches, &shape, seed)?
                .keeping_branch_velocities(context)?,
            previous: floats(1)?.at(0, 0),
            trajectory: options.flag("trajectory").then(|| floats(updates + 1)).transpose()?,
            log_probs: vec![0.0; updates],
            reused: vec![0; updates],
            stepped: false,
            latent,
            grid,
            guidance,
            seed,
            frozen,
        };
        denoiser.reset(context).map(|()| denoiser)
    }

    /// Reads the embedding table, so call it once the request has its memory plan.
    pub fn embed_delimiters(&self, context: &Context, model: &dyn MotModel) -> Result<()> {
        model.embed(context, &model.vocabulary()?.image_delimiters()?, &self.delimiters)
    }

    /// The saved `height`, `width`, `noise` and `step_noise` have the form of the options of those names.
    pub fn save(&self) -> Map {
        let ([_, rows, columns], stride) = (self.grid.0, self.latent.stride());
        self.denoising
            .save_as(STATE_KEYS)
            .with("height", rows * stride)
            .with("width", columns * stride)
            .with("noise", self.initial.clone())
            .with("step_noise", self.step_noise.clone())
            .with("previous", self.previous.clone())
            .with("trajectory", self.trajectory.clone())
            .with("stepped", self.stepped)
            .with("log_probs", numbers(&self.log_probs, Dtype::F32))
            .with("reused", plain(&self.reused))
            .with("step_cache", self.step_cache.as_ref().map(StepCache::save))
    }

    /// Continues from what [`Self::save`] gave. The denoiser must have been made with the saved options.
    pub fn restore(mut self, context: &Context, state: Saved) -> Result<Self> {
        self.denoising.restore_as(context, state, STATE_KEYS)?;
        state.fill(context, "previous", &self.previous)?;
        self.trajectory.iter().try_for_each(|all| state.fill(context, "trajectory", all))?;
        self.step_cache.iter_mut().try_for_each(|cache| cache.restore(context, state.part("step_cache")?))?;
        self.stepped = state.plain("stepped")?;
        (self.log_probs, self.reused) = (state.numbers("log_probs", Dtype::F32)?, state.plain("reused")?);
        let updates = self.denoising.schedule().steps();
        state.check("step", !self.stepped || self.denoising.step_index() > 0)?;
        state.check("log_probs", [self.log_probs.len(), self.reused.len()] == [updates; 2]).map(|()| self)
    }

    /// Goes back to the first step.
    pub fn reset(&mut self, context: &Context) -> Result<()> {
        self.trajectory.iter().try_for_each(|trajectory| context.zero(trajectory))?;
        self.log_probs.fill(0.0);
        self.jump_to(0);
        self.denoising.set_latent(context, &self.initial)?;
        self.record_latent(context)
    }

    fn jump_to(&mut self, step: usize) {
        self.step_cache.iter_mut().for_each(StepCache::forget);
        self.denoising.jump_to(step);
        self.stepped = false;
    }

    /// Puts the frozen tokens' initial values back into `latent`.
    fn hold_frozen(&self, context: &Context, latent: &Tensor) -> Result<()> {
        if self.frozen.is_empty() {
            return Ok(());
        }
        let which = (0..).zip(&self.frozen).map(|(token, frozen)| if *frozen { token } else { -1 });
        gather(context, &self.initial, &context.stage(&indices(which, &[self.frozen.len()]), Dtype::I32)?, latent)
    }

    /// Adds the current latent to the trajectory, if that is kept. It allocates nothing, so it cannot run out of
    /// memory.
    fn record_latent(&self, context: &Context) -> Result<()> {
        let record = |all: &Tensor| context.copy(&self.denoising.latent(), &all.at(0, self.denoising.step_index()));
        self.trajectory.as_ref().map_or(Ok(()), record)
    }

    /// The steps not yet taken.
    pub fn updates_left(&self) -> usize {
        self.denoising.steps_left()
    }

    /// The flow-matching time of each step, from 1 down.
    fn times(&self) -> impl Iterator<Item = f32> {
        let schedule = self.denoising.schedule();
        schedule.sigmas()[..schedule.steps()].iter().map(|sigma| *sigma as f32)
    }

    fn time(&self) -> f32 {
        self.denoising.schedule().sigmas()[self.denoising.step_index()] as f32
    }

    /// Whether any step's time lies within the guidance interval.
    pub fn is_ever_guided(&self) -> bool {
        self.times().any(|time| self.guidance.guides(time))
    }

    /// A request with a step cache runs alone, since it skips layers that the others need.
    pub fn can_join_batch(&self) -> bool {
        self.step_cache.is_none()
    }

    /// The branches that the current step runs.
    fn running<'a, 'b>(&self, branches: &'a [Branch<'b>]) -> &'a [Branch<'b>] {
        if self.guidance.guides(self.time()) { branches } else { &branches[..1] }
    }

    fn input<'a>(&'a self, branches: &[Branch<'a>]) -> DenoiseInput<'a> {
        DenoiseInput {
            grid: self.grid,
            latent: self.denoising.latent(),
            time: self.time(),
            frozen: &self.frozen,
            delimiters: &self.delimiters,
            branches: (0..).zip(self.running(branches).iter().copied()).collect(),
        }
    }

    /// Projects this rank's tokens to velocities, and all-gathers them. `ranges` is where each branch lies in `normed`.
    fn project_velocities(
        &self,
        velocity_model: &VelocityModel,
        normed: &Tensor,
        ranges: &[Range<usize>],
    ) -> Result<()> {
        let (context, tokens) = (velocity_model.context, self.grid.tokens());
        for (branch, range) in ranges.iter().enumerate() {
            let (velocity, first) = (self.denoising.branch_velocity(branch), own_tokens(context, tokens).start);
            velocity_model.generation.velocity_into(
                context,
                &normed.slice(0, range.clone()),
                &velocity.slice(0, first..first + range.len()),
            )?;
            context.gather(context.layout().replicas, &velocity, &tokens_per_replica(context, branch, tokens))?;
        }
        Ok(())
    }

    /// Predicts the next step's velocities of every request that lacks them, in one forward pass.
    ///
    /// # Safety
    /// The model's weights stay in place for as long as the branches' KV contexts live.
    pub unsafe fn predict(
        context: &Context,
        model: &dyn MotModel,
        graph: &mut DenoisingGraph,
        requests: Vec<(&mut Self, Vec<Branch>)>,
    ) -> Result<()> {
        let forward = |batch: &mut [(&mut Self, Vec<Branch>)]| match batch {
            [(alone, branches)] if !alone.can_join_batch() => alone.forward_with_step_cache(context, model, branches),
            // SAFETY: the caller makes the same promise.
            batch => unsafe { Self::forward(context, model, graph, batch) },
        };
        DenoisingLoop::predict_batch(requests, |(denoiser, _)| &mut denoiser.denoising, forward)
    }

    /// # Safety
    /// As for [`Self::predict`].
    unsafe fn forward(
        context: &Context,
        model: &dyn MotModel,
        graph: &mut DenoisingGraph,
        requests: &[(&mut Self, Vec<Branch>)],
    ) -> Result<()> {
        let (_range, velocity_model) = (context.trace(c"denoising pass"), VelocityModel::new(context, model)?);
        let inputs: Vec<DenoiseInput> = requests.iter().map(|(denoiser, branches)| denoiser.input(branches)).collect();
        let ranges = inputs.iter().map(|input| input.branch_tokens(context));
        // SAFETY: the caller makes the same promise.
        let mut normed = unsafe { velocity_model.forward(graph, &inputs) }?;
        for ((denoiser, _), ranges) in requests.iter().zip(ranges) {
            denoiser.project_velocities(&velocity_model, &normed, &ranges)?;
            normed = normed.slice(0, ranges.last().map_or(0, |last| last.end)..normed.shape()[0]);
        }
        Ok(())
    }

    fn forward_with_step_cache(&mut self, context: &Context, model: &dyn MotModel, branches: &[Branch]) -> Result<()> {
        // A clone is stepped, so that a step that fails leaves the cache as it was.
        let (mut cache, step) =
            (self.step_cache.clone().expect("the request has a step cache"), self.denoising.step_index());
        let (velocity_model, input) = (VelocityModel::new(context, model)?, self.input(branches));
        let ranges = input.branch_tokens(context);
        let (normed, reused) = cache.run(context, &CachedStep { model: &velocity_model, input }, step)?;
        self.project_velocities(&velocity_model, &normed, &ranges)?;
        (self.step_cache, self.reused[step]) = (Some(cache), reused.into());
        Ok(())
    }

    /// The noise that a stochastic step adds, on the host.
    fn noise_of(&self, context: &Context, step: usize) -> Result<Tensor> {
        let seeded = || normal_frames(context, self.seed, step + 1, 0, self.initial.shape());
        self.step_noise.as_ref().map_or_else(seeded, |all| Ok(all.at(0, step)))
    }

    /// Takes one step. `branches` are those that a guided step runs, the conditional one first.
    ///
    /// # Safety
    /// As for [`Self::predict`].
    pub unsafe fn step(
        &mut self,
        context: &Context,
        model: &dyn MotModel,
        graph: &mut DenoisingGraph,
        branches: &[Branch],
    ) -> Result<Step> {
        // SAFETY: the caller makes the same promise.
        unsafe { Self::predict(context, model, graph, vec![(self, branches.to_vec())]) }?;
        let (step, count) = (self.denoising.step_index(), self.running(branches).len());
        self.denoising.guide_with(|all, out| self.guidance.apply(context, &all.slice(0, 0..count), out))?;

        // Holds the step's noise, if it has any, and then its result.
        let next = context.scratch(Dtype::F32, self.initial.shape())?;
        self.log_probs[step] = 0.0;
        if let Some(std) = self.denoising.schedule().euler_weights(step).noise_std {
            let noise = self.noise_of(context, step)?;
            context.copy(&noise, &next)?;
            self.log_probs[step] = schedule::log_prob(noise.to_vec::<f32>().into_iter().map(f64::from), std);
        }
        self.denoising.solve_into(context, Some(&next), &next)?;
        self.hold_frozen(context, &next)?;
        context.copy(&self.denoising.latent(), &self.previous)?;
        self.denoising.set_step_result(context, &next)?;
        self.denoising.advance(context, None)?;
        self.stepped = true;
        self.record_latent(context)?;
        let step = self.denoising.report(context)?;
        if step.done {
            graph.release();
        }
        Ok(Step { count: if step.done { self.grid.0[0] } else { 0 }, ..step })
    }

    /// The log-probability that the latest step led to `given`. A frozen token shows no noise, so it counts with the
    /// step's own.
    fn log_prob_of(&self, context: &Context, given: &Tensor) -> Result<f32> {
        let step = self.denoising.step_index() - 1;
        let weights @ EulerWeights { noise_std: Some(std), .. } = self.denoising.schedule().euler_weights(step) else {
            return Ok(0.0);
        };
        let [given, x, v] = [given, &self.previous, &self.denoising.velocity()]
            .map(|tensor| context.to_host(tensor, Dtype::F32).map(|host| host.to_vec::<f32>()));
        let (given, x, v, width) = (given?, x?, v?, self.initial.shape()[1]);
        let drawn = |(i, own): (usize, f32)| match self.frozen.get(i / width) {
            Some(true) => own.into(),
            _ => (f64::from(given[i]) - weights.latent * f64::from(x[i]) - weights.velocity * f64::from(v[i])) / std,
        };
        Ok(schedule::log_prob(self.noise_of(context, step)?.to_vec().into_iter().enumerate().map(drawn), std))
    }

    /// Applies the updates `latent`, `step` and `log_prob`.
    pub fn update(&mut self, context: &Context, updates: &Map) -> Result<()> {
        let (latent, step, log_prob) = (updates.tensor("latent"), updates.count("step"), updates.float("log_prob"));
        latent.map_or(Ok(()), |latent| latent.check_floats("latent", self.initial.shape()))?;
        let (steps, taken) = (self.denoising.schedule().steps(), self.denoising.step_index());
        ensure!(step < Some(steps), InvalidArgument, "`step` must be below {steps}");
        let revises = self.stepped && step.is_none();
        ensure!(
            revises || log_prob.is_none(),
            InvalidArgument,
            "`log_prob` is that of a step that has just been taken"
        );
        let held = |given: &Tensor| {
            let own = context.scratch(Dtype::F32, given.shape())?;
            context.copy(given, &own).and_then(|()| self.hold_frozen(context, &own)).map(|()| own)
        };
        let latent = latent.map(held).transpose()?;
        match (log_prob, &latent) {
            (Some(given), _) => self.log_probs[taken - 1] = given as f32,
            (None, Some(latent)) if revises => self.log_probs[taken - 1] = self.log_prob_of(context, latent)?,
            _ => {}
        }
        step.inspect(|step| self.jump_to(*step));
        self.denoising.discard_prediction();
        let Some(latent) = latent else { return Ok(()) };
        self.denoising.set_latent(context, &latent)?;
        self.record_latent(context)
    }

    /// Unpatchifies whole grids of tokens, for the decoder.
    fn as_latents(&self, context: &Context, tokens: &Tensor) -> Result<Tensor> {
        let mut shape = self.latent.latent_shape(self.grid);
        shape[0] *= tokens.elements() / self.initial.elements();
        let latents = context.owned(Dtype::F32, &shape)?;
        let by_token = self.latent.by_token(&latents);
        context.copy(&tokens.reshape(by_token.shape()), &by_token).map(|()| latents)
    }

    /// A sampler's output of this name.
    pub fn read(&self, context: &Context, name: &str) -> Result<Tensor> {
        let taken = self.denoising.step_index();
        let trajectory = || {
            self.trajectory
                .as_ref()
                .map(|all| all.slice(0, 0..taken + 1))
                .ok_or_else(|| error!(State, "`{name}` needs the option `trajectory`"))
        };
        match name {
            "latents" => self.as_latents(context, &self.denoising.latent()),
            "latent" => Ok(self.denoising.latent()),
            "velocity" if self.stepped => Ok(self.denoising.velocity()),
            "velocities" if self.stepped => {
                let was_guided = self.guidance.guides(self.denoising.schedule().sigmas()[taken - 1] as f32);
                Ok(self.denoising.velocities().slice(0, 0..if was_guided { self.guidance.branches() } else { 1 }))
            }
            "velocity" | "velocities" => bail!(State, "there is no `{name}` until a step has been taken"),
            "timesteps" => Ok(Tensor::from_f32(self.times().collect(), &[self.denoising.schedule().steps()])),
            "trajectory" => trajectory(),
            "trajectory_latents" => self.as_latents(context, &trajectory()?),
            "log_probs" => Ok(Tensor::from_f32(self.log_probs[..taken].to_vec(), &[taken])),
            "reused" => Ok(Tensor::from_vec(self.reused[..taken].to_vec(), Dtype::I64, &[taken])),
            _ => bail!(State, "`{name}` needs the option `think`"),
        }
    }

    /// Adds the size and the progress to a sampler's description.
    pub fn describe(&self, description: Map) -> Map {
        let ([frames, rows, columns], stride) = (self.grid.0, self.latent.stride());
        let sides = description.with("frames", frames).with("height", rows * stride).with("width", columns * stride);
        sides.with("updates", self.denoising.schedule().steps()).with("step", self.denoising.step_index())
    }
}
