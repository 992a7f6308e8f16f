//! An image as it is denoised.

use crate::Bagel;
use crate::branches::Branches;
use crate::guidance::Guidance;
use crate::latent::{Grid, LatentLayout};
use crate::prefill::embed;
use crate::schedule::{self, Schedule, Update};
use crate::velocity::{CachedStep, DenoiseInput, VelocityModel};
use rillet_nn::parallel::{own_tokens, tokens_per_replica};
use rillet_nn::step_cache::StepCache;
use rillet_nn::{combine, gather, indices, normal_frames};
use rillet_sdk::{Context, Dtype, Map, Result, Saved, Step, Tensor, Value, bail, ensure, error, numbers, plain};
use std::ops::Range;

pub const DEFAULT_SIDE: usize = 1024;

/// The main context, the one without the last text, and the one without images.
const MAX_BRANCHES: usize = 3;
/// TeaCache's rescaling of the input's relative change, as fitted for BAGEL, from x⁴ down.
const TEA_POLYNOMIAL: [f64; 5] = [1.33313129e6, -1.68644226e5, 7.95050740e3, -163.747873, 1.26352397];

pub struct ImageDenoiser {
    latent_layout: LatentLayout,
    pub grid: Grid,
    schedule: Schedule,
    pub guidance: Guidance,
    step_cache: Option<StepCache>,
    seed: i64,
    /// On the host.
    step_noise: Option<Tensor>,
    /// One for each token, or none.
    frozen: Vec<bool>,
    /// Kept, so that no step reads the table of tokens, which may be offloaded.
    delimiters: Tensor,
    /// Each f32 `[tokens, token width]`: the first latent, the present one, the one before it, and the velocity between.
    first: Tensor,
    latent: Tensor,
    previous: Tensor,
    velocity: Tensor,
    /// Those of each branch, and how many of them a pass has filled for the next step.
    velocities: Tensor,
    predicted: Option<usize>,
    /// The next update, and whether the one before it led here.
    step: usize,
    stepped: bool,
    trajectory: Option<Tensor>,
    log_probs: Vec<f32>,
    reused: Vec<i64>,
}

impl ImageDenoiser {
    /// `size` is that of the last given image.
    pub fn new(context: &Context, model: &Bagel, options: &Map, size: Option<[usize; 2]>) -> Result<Self> {
        let (latent_layout, schedule, guidance) =
            (model.latent_layout()?, Schedule::read(options)?, Guidance::read(options)?);
        let [height, width] = size.unwrap_or([DEFAULT_SIDE.min(latent_layout.largest_side()); 2]);
        let size = [options.count("height").unwrap_or(height), options.count("width").unwrap_or(width)];
        let (grid, seed, updates) = (
            latent_layout.grid(options.need("frames", Map::count)?, size)?,
            options.need("seed", Map::int)?,
            schedule.updates(),
        );
        let shape @ [tokens, token_width] = [grid.tokens(), latent_layout.config.token_width()];
        let given = |name, shape: &[usize]| {
            options.tensor(name).map(|tensor| tensor.check_floats(name, shape).map(|()| tensor)).transpose()
        };
        let (noise, step_noise) = (given("noise", &shape)?, given("step_noise", &[updates, tokens, token_width])?);
        ensure!(step_noise.is_none() || schedule.is_stochastic(), InvalidArgument, "`step_noise` needs `sde`");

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
        let first = noise.cloned().map_or_else(|| normal_frames(context, seed, 0, 0, &shape), Ok)?;
        let mut denoiser = Self {
            step_cache: options
                .map("cache")
                .map(|cache| StepCache::read(cache, model.config.llm.layers, MAX_BRANCHES, TEA_POLYNOMIAL))
                .transpose()?,
            step_noise: step_noise.map(|noise| context.to_host(noise, Dtype::F32)).transpose()?,
            first: context.keep(&first, Dtype::F32)?,
            delimiters: context.owned(context.dtype(), &[2, model.config.llm.width])?,
            latent: floats(1)?.at(0, 0),
            previous: floats(1)?.at(0, 0),
            velocity: floats(1)?.at(0, 0),
            velocities: floats(guidance.branches())?,
            trajectory: options.flag("trajectory").then(|| floats(updates + 1)).transpose()?,
            log_probs: vec![0.0; updates],
            reused: vec![0; updates],
            predicted: None,
            step: 0,
            stepped: false,
            latent_layout,
            grid,
            schedule,
            guidance,
            seed,
            frozen,
        };
        denoiser.reset(context).map(|()| denoiser)
    }

    pub fn embed_delimiters(&self, context: &Context, model: &Bagel) -> Result<()> {
        embed(context, model, &model.vocabulary()?.image_delimiters()?, &self.delimiters)
    }

    /// `height`, `width`, `noise` and `step_noise` are as the options of those names.
    pub fn save(&self) -> Map {
        let ([_, rows, columns], stride) = (self.grid.0, self.latent_layout.config.stride());
        Map::new()
            .with("height", rows * stride)
            .with("width", columns * stride)
            .with("noise", self.first.clone())
            .with("step_noise", self.step_noise.clone())
            .with("latent", self.latent.clone())
            .with("previous", self.previous.clone())
            .with("velocity", self.velocity.clone())
            .with("trajectory", self.trajectory.clone())
            .with("step", self.step)
            .with("stepped", self.stepped)
            .with("log_probs", numbers(&self.log_probs, Dtype::F32))
            .with("reused", plain(&self.reused))
            .with("step_cache", self.step_cache.as_ref().map(StepCache::save))
    }

    pub fn restore(context: &Context, model: &Bagel, options: &Map, state: Saved) -> Result<Self> {
        let mut own =
            Self::new(context, model, &state.over(options, &["height", "width", "noise", "step_noise"]), None)?;
        let tensors = [("latent", &own.latent), ("previous", &own.previous), ("velocity", &own.velocity)];
        tensors.into_iter().try_for_each(|(name, tensor)| state.fill(context, name, tensor))?;
        own.trajectory.iter().try_for_each(|all| state.fill(context, "trajectory", all))?;
        own.step_cache.iter_mut().try_for_each(|cache| cache.restore(context, state.part("step_cache")?))?;
        (own.step, own.stepped) = (state.plain("step")?, state.plain("stepped")?);
        (own.log_probs, own.reused) = (state.numbers("log_probs", Dtype::F32)?, state.plain("reused")?);
        let updates = own.schedule.updates();
        state.check("step", (usize::from(own.stepped)..=updates).contains(&own.step))?;
        state.check("log_probs", [own.log_probs.len(), own.reused.len()] == [updates; 2]).map(|()| own)
    }

    pub fn reset(&mut self, context: &Context) -> Result<()> {
        self.trajectory.iter().try_for_each(|trajectory| context.zero(trajectory))?;
        self.log_probs.fill(0.0);
        self.jump_to(0);
        self.set_latent(context, &self.first)
    }

    fn jump_to(&mut self, step: usize) {
        self.step_cache.iter_mut().for_each(StepCache::forget);
        (self.step, self.stepped, self.predicted) = (step, false, None);
    }

    /// Puts back the tokens that never change.
    fn hold_frozen(&self, context: &Context, latent: &Tensor) -> Result<()> {
        if self.frozen.is_empty() {
            return Ok(());
        }
        let which = (0..).zip(&self.frozen).map(|(token, frozen)| if *frozen { token } else { -1 });
        gather(context, &self.first, &context.stage(&indices(which, &[self.frozen.len()]), Dtype::I32)?, latent)
    }

    /// It takes no memory, so it cannot fail halfway for lack of any.
    fn set_latent(&self, context: &Context, latent: &Tensor) -> Result<()> {
        context.copy(latent, &self.latent)?;
        self.trajectory.as_ref().map_or(Ok(()), |trajectory| context.copy(&self.latent, &trajectory.at(0, self.step)))
    }

    pub fn updates_left(&self) -> usize {
        self.schedule.updates() - self.step
    }

    pub fn is_ever_guided(&self) -> bool {
        self.schedule.times[..self.schedule.updates()].iter().any(|time| self.guidance.guides(*time))
    }

    /// A step cache skips layers that the others need.
    pub fn can_join_batch(&self) -> bool {
        self.step_cache.is_none() && self.predicted.is_none() && self.updates_left() > 0
    }

    fn input<'a>(&'a self, branches: &'a Branches) -> DenoiseInput<'a> {
        let time = self.schedule.times[self.step];
        DenoiseInput {
            grid: self.grid,
            latent: &self.latent,
            time,
            frozen: &self.frozen,
            delimiters: &self.delimiters,
            branches: (0..).zip(branches.distinct(self.guidance.guides(time))).collect(),
        }
    }

    /// `rows` is where each branch is in `normed`.
    fn project_velocities(
        &mut self,
        velocity_model: &VelocityModel,
        normed: &Tensor,
        ranges: &[Range<usize>],
    ) -> Result<()> {
        let (context, tokens) = (velocity_model.context, self.grid.tokens());
        for (branch, range) in ranges.iter().enumerate() {
            let (velocity, first) = (self.velocities.at(0, branch), own_tokens(context, tokens).start);
            velocity_model.generation.velocity_into(
                context,
                &normed.slice(0, range.clone()),
                &velocity.slice(0, first..first + range.len()),
            )?;
            context.gather(context.layout().replicas, &velocity, &tokens_per_replica(context, branch, tokens))?;
        }
        self.predicted = Some(ranges.len());
        Ok(())
    }

    /// One pass for the next step of each.
    pub fn predict(context: &Context, model: &Bagel, requests: &mut [(&mut Self, &Branches)]) -> Result<()> {
        let (_range, velocity_model) = (context.trace(c"denoising pass"), VelocityModel::new(context, model)?);
        let inputs: Vec<DenoiseInput> = requests.iter().map(|(denoiser, branches)| denoiser.input(branches)).collect();
        let (tokens, ranges): (_, Vec<_>) =
            (velocity_model.embed(&inputs)?, inputs.iter().map(|input| input.branch_tokens(context)).collect());
        velocity_model.run_layers(&tokens, 0..model.config.llm.layers)?;
        let mut normed = velocity_model.final_norm(&tokens.latent())?;
        for ((denoiser, _), ranges) in requests.iter_mut().zip(ranges) {
            denoiser.project_velocities(&velocity_model, &normed, &ranges)?;
            normed = normed.slice(0, ranges.last().map_or(0, |last| last.end)..normed.shape()[0]);
        }
        Ok(())
    }

    fn predict_alone(&mut self, context: &Context, model: &Bagel, branches: &Branches) -> Result<()> {
        // A step that fails must leave the cache as it was.
        let Some(mut cache) = self.step_cache.clone() else {
            return Self::predict(context, model, &mut [(self, branches)]);
        };
        let (velocity_model, input) = (VelocityModel::new(context, model)?, self.input(branches));
        let ranges = input.branch_tokens(context);
        let (normed, reused) = cache.run(context, &CachedStep { model: &velocity_model, input }, self.step)?;
        self.project_velocities(&velocity_model, &normed, &ranges)?;
        (self.step_cache, self.reused[self.step]) = (Some(cache), reused.into());
        Ok(())
    }

    /// On the host.
    fn noise_of(&self, context: &Context, step: usize) -> Result<Tensor> {
        let seeded = || normal_frames(context, self.seed, step + 1, 0, self.latent.shape());
        self.step_noise.as_ref().map_or_else(seeded, |all| Ok(all.at(0, step)))
    }

    pub fn step(&mut self, context: &Context, model: &Bagel, branches: &Branches) -> Result<Step> {
        if self.predicted.is_none() {
            self.predict_alone(context, model, branches)?;
        }
        self.guidance.apply(context, &self.velocities.slice(0, 0..self.predicted.unwrap_or(0)), &self.velocity)?;
        let (Update { of_x, of_velocity, spread }, next) =
            (self.schedule.update(self.step), context.scratch(Dtype::F32, self.latent.shape())?);
        self.log_probs[self.step] = 0.0;
        if let Some(spread) = spread {
            let noise = self.noise_of(context, self.step)?;
            context.copy(&noise, &next)?;
            self.log_probs[self.step] = schedule::log_prob(noise.to_vec::<f32>().into_iter().map(f64::from), spread);
        }
        combine(
            context,
            &[(of_x, &self.latent), (of_velocity, &self.velocity), (spread.unwrap_or(0.0), &next)],
            &next,
        )?;
        self.hold_frozen(context, &next)?;
        context.copy(&self.latent, &self.previous)?;
        (self.step, self.stepped, self.predicted) = (self.step + 1, true, None);
        self.set_latent(context, &next)?;
        context.check_finite(&self.latent, c"the latent")?;
        let done = self.updates_left() == 0;
        Ok(Step {
            ready: done.then_some(c"latents"),
            first: 0,
            count: if done { self.grid.0[0] } else { 0 },
            steps_left: self.updates_left(),
            done,
        })
    }

    /// That the latest step led to `given`. A frozen token shows no noise, so it counts with the step's own.
    fn log_prob_of(&self, context: &Context, given: &Tensor) -> Result<f32> {
        let Update { of_x, of_velocity, spread: Some(spread) } = self.schedule.update(self.step - 1) else {
            return Ok(0.0);
        };
        let [given, x, v] = [given, &self.previous, &self.velocity]
            .map(|tensor| context.to_host(tensor, Dtype::F32).map(|host| host.to_vec::<f32>()));
        let (given, x, v, width) = (given?, x?, v?, self.latent.shape()[1]);
        let drawn = |(i, own): (usize, f32)| match self.frozen.get(i / width) {
            Some(true) => own.into(),
            _ => (f64::from(given[i]) - of_x * f64::from(x[i]) - of_velocity * f64::from(v[i])) / spread,
        };
        Ok(schedule::log_prob(
            self.noise_of(context, self.step - 1)?.to_vec().into_iter().enumerate().map(drawn),
            spread,
        ))
    }

    pub fn update(&mut self, context: &Context, updates: &Map) -> Result<()> {
        let (latent, step, log_prob) = (updates.tensor("latent"), updates.count("step"), updates.float("log_prob"));
        latent.map_or(Ok(()), |latent| latent.check_floats("latent", self.latent.shape()))?;
        ensure!(
            step < Some(self.schedule.updates()),
            InvalidArgument,
            "`step` must be below {}",
            self.schedule.updates()
        );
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
            (Some(given), _) => self.log_probs[self.step - 1] = given as f32,
            (None, Some(latent)) if revises => self.log_probs[self.step - 1] = self.log_prob_of(context, latent)?,
            _ => {}
        }
        step.inspect(|step| self.jump_to(*step));
        self.predicted = None;
        latent.map_or(Ok(()), |latent| self.set_latent(context, &latent))
    }

    /// Whole grids of tokens, as the decoder takes them.
    fn as_latents(&self, context: &Context, tokens: &Tensor) -> Result<Tensor> {
        let mut shape = self.latent_layout.latent_shape(self.grid);
        shape[0] *= tokens.elements() / self.latent.elements();
        let latents = context.owned(Dtype::F32, &shape)?;
        let by_token = self.latent_layout.by_token(&latents);
        context.copy(&tokens.reshape(by_token.shape()), &by_token).map(|()| latents)
    }

    pub fn read(&self, context: &Context, name: &str) -> Result<Tensor> {
        let trajectory = || {
            self.trajectory
                .as_ref()
                .map(|all| all.slice(0, 0..self.step + 1))
                .ok_or_else(|| error!(State, "`{name}` needs the option `trajectory`"))
        };
        match name {
            "latents" => self.as_latents(context, &self.latent),
            "latent" => Ok(self.latent.clone()),
            "velocity" if self.stepped => Ok(self.velocity.clone()),
            "velocity" => bail!(State, "there is no `velocity` until a step has been taken"),
            "timesteps" => Ok(Tensor::from_f32(
                self.schedule.times[..self.schedule.updates()].to_vec(),
                &[self.schedule.updates()],
            )),
            "trajectory" => trajectory(),
            "trajectory_latents" => self.as_latents(context, &trajectory()?),
            "log_probs" => Ok(Tensor::from_f32(self.log_probs[..self.step].to_vec(), &[self.step])),
            "reused" => Ok(Tensor::from_vec(self.reused[..self.step].to_vec(), Dtype::I64, &[self.step])),
            _ => bail!(State, "`{name}` needs the option `think`"),
        }
    }

    pub fn describe(&self, description: Map) -> Map {
        let ([frames, rows, columns], stride) = (self.grid.0, self.latent_layout.config.stride());
        let sides = description.with("frames", frames).with("height", rows * stride).with("width", columns * stride);
        sides.with("updates", self.schedule.updates()).with("step", self.step)
    }
}
