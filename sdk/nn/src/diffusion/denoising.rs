//! The denoising loop.

use super::solver::{HISTORY_SLOTS, StepTensors};
use super::{Schedule, normal_frames};
use crate::combine;
use crate::parallel::{owner_of, runs_branch};
use rillet_sdk::{Context, Dtype, Map, Result, Saved, Step, Tensor, ensure, error, plain};
use serde::{Deserialize, Serialize};

/// How many velocities a step predicts, and how they become one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Guidance {
    /// One branch, whose velocity is used as it is.
    None,
    /// Classifier-free guidance (arXiv:2207.12598) with this scale `s`. Branch 0 is the conditional one and branch 1 the
    /// unconditional one, and the velocity is `s · v₀ + (1 − s) · v₁`.
    ClassifierFree(f64),
    /// This many branches, which the family combines by its own rule in [`DenoisingLoop::guide_with`].
    Custom(usize),
}

impl Guidance {
    /// The number of velocities that a step predicts.
    pub fn branches(self) -> usize {
        match self {
            Self::None => 1,
            Self::ClassifierFree(_) => 2,
            Self::Custom(branches) => branches,
        }
    }
}

/// How far the current step has come. Saved state holds the variants' names.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
pub enum Phase {
    /// The model has not run for this step.
    Fresh,
    /// Each guidance branch has its velocity.
    Predicted,
    /// The guided velocity is ready, and the latent has not moved.
    #[serde(rename = "Denoised")]
    Guided,
    /// The latent already is the step's result, from [`DenoisingLoop::set_step_result`].
    Replaced,
}

/// One run of the model: what it is given, and where its answer goes.
pub struct Prediction {
    /// The guidance branch; 0 is the conditional one.
    pub branch: usize,
    /// The noisy latent, f32.
    pub latent: Tensor,
    /// The step's [`Schedule::timestep`], from 1000 down.
    pub timestep: f64,
    /// The model writes its velocity here: f32, of the latent's shape.
    pub velocity: Tensor,
}

/// The names of a loop's entries in saved state, for a family whose files already have other names than the default.
/// An entry with no name is not saved. The step's number is always `step`, and the solver's history `solver`.
#[derive(Clone, Copy)]
pub struct StateKeys {
    /// The current latent.
    pub latent: &'static str,
    /// The latest guided velocity.
    pub velocity: Option<&'static str>,
    /// Whether to save how far the current step has come, as `phase`, `velocities` and `has_velocity`. This needs
    /// `velocity`. Without it, a restored loop runs the model for its current step again.
    pub mid_step: bool,
}

impl StateKeys {
    /// The names that [`DenoisingLoop::save`] uses.
    pub const DEFAULT: Self = Self { latent: "latent", velocity: Some("velocity"), mid_step: true };
}

/// A latent on its way from noise to a sample, one step at a time.
///
/// A step has three stages: the model predicts a velocity for each guidance branch, guidance combines those, and the
/// solver advances the latent. [`Self::step`] does all three, and is all that most families need:
///
/// ```
/// # use rillet_nn::diffusion::{DenoisingLoop, Guidance, Schedule, Solver};
/// # use rillet_sdk::{Context, Result, Tensor};
/// # fn sample(context: &Context, model: impl Fn(&Tensor, f64, &Tensor) -> Result<()>) -> Result<Tensor> {
/// let schedule = Schedule::linear(Solver::Euler, 20, 3.0);
/// let mut denoising = DenoisingLoop::new(context, schedule, Guidance::None, &[1, 16, 64, 64], 42)?;
/// denoising.start(context, None)?;
/// while !denoising.step(context, |run| model(&run.latent, run.timestep, &run.velocity))?.done {}
/// # Ok(denoising.latent())
/// # }
/// ```
///
/// A family that acts between the stages calls them itself: [`Self::predict`] or [`Self::predict_batch`], then
/// [`Self::guide`], then [`Self::advance`].
pub struct DenoisingLoop {
    schedule: Schedule,
    guidance: Guidance,
    seed: i64,
    latent: Tensor,
    /// How much of the first axis of each buffer is in use.
    frames: usize,
    /// `[branches, ..latent]`
    velocities: Tensor,
    /// The guided velocity, if it has a buffer of its own. Otherwise it overwrites that of branch 0.
    guided: Option<Tensor>,
    history: Option<Tensor>,
    step: usize,
    phase: Phase,
    has_velocity: bool,
}

impl DenoisingLoop {
    /// Allocates the buffers for f32 latents of this shape. Call [`Self::start`] or [`Self::restore`] before a step.
    pub fn new(context: &Context, schedule: Schedule, guidance: Guidance, shape: &[usize], seed: i64) -> Result<Self> {
        let usable = !shape.is_empty() && !shape.contains(&0) && guidance.branches() > 0;
        ensure!(usable, InvalidArgument, "cannot denoise {} branches of the shape {shape:?}", guidance.branches());
        let latent = context.zeros(Dtype::F32, shape)?;
        let history = || context.zeros(Dtype::F32, &[HISTORY_SLOTS, latent.elements()]);
        Ok(Self {
            velocities: context.zeros(Dtype::F32, &[&[guidance.branches()], shape].concat())?,
            history: schedule.solver.has_history().then(history).transpose()?,
            guided: None,
            frames: shape[0],
            step: 0,
            phase: Phase::Fresh,
            has_velocity: false,
            schedule,
            guidance,
            seed,
            latent,
        })
    }

    /// Gives the guided velocity a buffer of its own, so that every branch's velocity can still be read after guidance.
    pub fn keeping_branch_velocities(self, context: &Context) -> Result<Self> {
        Ok(Self { guided: Some(context.zeros(Dtype::F32, self.latent.shape())?), ..self })
    }

    /// Goes to step 0, with `noise` as the latent, or else the seed's noise.
    pub fn start(&mut self, context: &Context, noise: Option<&Tensor>) -> Result<()> {
        let noise =
            noise.cloned().map_or_else(|| normal_frames(context, self.seed, 0, 0, self.latent().shape()), Ok)?;
        self.jump_to(0);
        context.copy(&noise, &self.latent())
    }

    /// Uses only the first `frames` of the latent's first axis from now on, as for a short block of a video.
    ///
    /// # Panics
    /// If the shape given to [`Self::new`] has fewer.
    pub fn use_frames(&mut self, frames: usize) {
        assert!(frames <= self.latent.shape()[0], "{:?} has no room for {frames} frames", self.latent);
        self.frames = frames;
    }

    /// Goes to step 0 of another schedule, with another guidance scale, and leaves the latent as it is.
    ///
    /// # Panics
    /// If the solver or the number of branches differs, since the buffers depend on those.
    pub fn reschedule(&mut self, schedule: Schedule, guidance: Guidance) {
        assert!(schedule.solver == self.schedule.solver && guidance.branches() == self.guidance.branches());
        (self.schedule, self.guidance) = (schedule, guidance);
        self.jump_to(0);
    }

    /// The schedule that the loop follows.
    pub fn schedule(&self) -> &Schedule {
        &self.schedule
    }

    /// The index of the step that is next or under way, which is also the number of steps finished.
    pub fn step_index(&self) -> usize {
        self.step
    }

    /// The steps not yet finished.
    pub fn steps_left(&self) -> usize {
        self.schedule.steps() - self.step
    }

    /// The timestep of the current step.
    pub fn timestep(&self) -> f64 {
        self.schedule.timestep(self.step)
    }

    /// How far the current step has come.
    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// A view of the current latent. After the last step it is the sample.
    pub fn latent(&self) -> Tensor {
        self.latent.slice(0, 0..self.frames)
    }

    /// A view of every branch's velocity, `[branches, ..latent]`.
    pub fn velocities(&self) -> Tensor {
        self.velocities.slice(1, 0..self.frames)
    }

    /// A view of one branch's velocity.
    pub fn branch_velocity(&self, branch: usize) -> Tensor {
        self.velocities.at(0, branch).slice(0, 0..self.frames)
    }

    /// A view of the latest guided velocity.
    pub fn velocity(&self) -> Tensor {
        self.guided.as_ref().map_or_else(|| self.branch_velocity(0), |guided| guided.slice(0, 0..self.frames))
    }

    /// Whether [`Self::velocity`] has been computed since the last start or jump.
    pub fn has_velocity(&self) -> bool {
        self.has_velocity
    }

    /// Whether the model has yet to run for the current step.
    pub fn needs_prediction(&self) -> bool {
        self.steps_left() > 0 && self.phase == Phase::Fresh
    }

    /// Takes one whole step, and returns what a sampler's `step` reports. `model` is called for each guidance branch,
    /// unless a batch has already predicted this step.
    pub fn step(&mut self, context: &Context, model: impl FnMut(Prediction) -> Result<()>) -> Result<Step> {
        if self.needs_prediction() {
            self.predict(context, model)?;
        }
        self.guide(context)?;
        let stage = |noise: Tensor| context.stage(&noise, Dtype::F32);
        self.advance(context, self.step_noise(context)?.map(stage).transpose()?.as_ref())?;
        self.report(context)
    }

    /// Stage 1: calls `model` for each guidance branch. With CFG parallelism a rank runs only its own branches, and
    /// receives the others' velocities.
    pub fn predict(&mut self, context: &Context, mut model: impl FnMut(Prediction) -> Result<()>) -> Result<()> {
        self.check_unfinished()?;
        self.phase = Phase::Fresh;
        for branch in (0..self.guidance.branches()).filter(|branch| runs_branch(context, *branch)) {
            let (latent, velocity) = (self.latent(), self.branch_velocity(branch));
            model(Prediction { branch, latent, timestep: self.timestep(), velocity })?;
        }
        self.broadcast_velocities(context)?;
        self.phase = Phase::Predicted;
        Ok(())
    }

    /// Stage 1 for several requests in one forward pass, as a sampler's `prepare_batch` wants it.
    ///
    /// `loop_of` finds a request's loop. `model` gets the requests that need a prediction, if there are any, and must
    /// write each one's [`Self::velocities`]. Their next steps then skip the model.
    pub fn predict_batch<Request>(
        requests: impl IntoIterator<Item = Request>,
        loop_of: impl Fn(&mut Request) -> &mut Self,
        model: impl FnOnce(&mut [Request]) -> Result<()>,
    ) -> Result<()> {
        let mut batch: Vec<Request> = requests.into_iter().collect();
        batch.retain_mut(|request| loop_of(request).needs_prediction());
        if !batch.is_empty() {
            model(&mut batch)?;
        }
        batch.iter_mut().for_each(|request| loop_of(request).phase = Phase::Predicted);
        Ok(())
    }

    /// Sends each branch's velocity from the rank that computed it to the others. [`Self::predict`] does this itself.
    pub fn broadcast_velocities(&self, context: &Context) -> Result<()> {
        (0..self.guidance.branches()).try_for_each(|branch| {
            context.broadcast(context.layout().guidance, &self.branch_velocity(branch), owner_of(context, branch))
        })
    }

    /// Stage 2: combines the branches' velocities into [`Self::velocity`]. Does nothing if this step has done so.
    pub fn guide(&mut self, context: &Context) -> Result<()> {
        let (guidance, in_place) = (self.guidance, self.guided.is_none());
        self.guide_with(|velocities, out| match guidance {
            Guidance::ClassifierFree(scale) => {
                combine(context, &[(scale, &velocities.at(0, 0)), (1.0 - scale, &velocities.at(0, 1))], out)
            }
            Guidance::None if in_place => Ok(()),
            Guidance::None => combine(context, &[(1.0, &velocities.at(0, 0))], out),
            Guidance::Custom(_) => Err(error!(State, "custom guidance needs `guide_with`")),
        })
    }

    /// Stage 2 by the family's own rule, which is given [`Self::velocities`] and writes [`Self::velocity`].
    pub fn guide_with(&mut self, rule: impl FnOnce(&Tensor, &Tensor) -> Result<()>) -> Result<()> {
        self.check_unfinished()?;
        ensure!(self.phase != Phase::Fresh, State, "guidance needs the model's prediction for this step");
        if self.phase == Phase::Predicted {
            rule(&self.velocities(), &self.velocity())?;
            (self.phase, self.has_velocity) = (Phase::Guided, true);
        }
        Ok(())
    }

    /// In place of stages 1 and 2: this step uses the previous step's velocity, as a step cache decides.
    pub fn reuse_velocity(&mut self) -> Result<()> {
        ensure!(self.has_velocity, State, "there is no velocity to reuse");
        self.phase = Phase::Guided;
        Ok(())
    }

    /// The seed's noise for the current step, on the host, if the solver adds any.
    pub fn step_noise(&self, context: &Context) -> Result<Option<Tensor>> {
        let draw = || normal_frames(context, self.seed, self.step + 1, 0, self.latent().shape());
        self.schedule.adds_noise(self.step).then(draw).transpose()
    }

    /// Stage 3: the solver moves the latent, and the step is finished. Where [`Schedule::adds_noise`], `noise` must be
    /// standard normal f32 on the device.
    pub fn advance(&mut self, context: &Context, noise: Option<&Tensor>) -> Result<()> {
        if self.phase != Phase::Replaced {
            self.solve_into(context, noise, &self.latent())?;
        }
        (self.step, self.phase) = (self.step + 1, Phase::Fresh);
        Ok(())
    }

    /// Writes the solver's next latent to `out`, which may be `noise`, and does not finish the step. A family that edits
    /// the result, as inpainting does, then passes it to [`Self::set_step_result`] and calls [`Self::advance`].
    pub fn solve_into(&self, context: &Context, noise: Option<&Tensor>, out: &Tensor) -> Result<()> {
        self.check_unfinished()?;
        ensure!(self.phase == Phase::Guided, State, "the solver needs this step's guided velocity");
        let (latent, velocity) = (&self.latent(), &self.velocity());
        self.schedule.solve(
            context,
            self.step,
            StepTensors { latent, velocity, noise, history: self.history.as_ref(), out },
        )
    }

    /// Makes `latent` the result of the current step, so that [`Self::advance`] skips the solver.
    pub fn set_step_result(&mut self, context: &Context, latent: &Tensor) -> Result<()> {
        self.check_unfinished()?;
        context.copy(latent, &self.latent()).map(|()| self.phase = Phase::Replaced)
    }

    /// Makes `latent` what the current step starts from, and drops any prediction made for the old one.
    pub fn set_latent(&mut self, context: &Context, latent: &Tensor) -> Result<()> {
        context.copy(latent, &self.latent()).map(|()| self.discard_prediction())
    }

    /// Has the model run again for the current step, as is needed when its conditioning has changed.
    pub fn discard_prediction(&mut self) {
        self.phase = Phase::Fresh;
    }

    /// Makes `step` the next step, and leaves the latent as it is. UniPC and DPM-Solver++ read what earlier steps
    /// predicted, so with them only step 0 is meaningful.
    ///
    /// # Panics
    /// If `step` is past the end of the schedule.
    pub fn jump_to(&mut self, step: usize) {
        assert!(step <= self.schedule.steps(), "the schedule has no step {step}");
        (self.step, self.phase, self.has_velocity) = (step, Phase::Fresh, false);
    }

    /// Checks that the latent is finite, and returns what a sampler's `step` reports. After the last step the output
    /// `latents` is ready, and its `count` is the length of the latent's first axis.
    pub fn report(&self, context: &Context) -> Result<Step> {
        context.check_finite(&self.latent(), c"the latent")?;
        let (steps_left, done) = (self.steps_left(), self.steps_left() == 0);
        Ok(Step {
            ready: done.then_some(c"latents"),
            first: 0,
            count: if done { self.frames } else { 0 },
            steps_left,
            done,
        })
    }

    fn check_unfinished(&self) -> Result<()> {
        ensure!(self.steps_left() > 0, State, "the request has finished");
        Ok(())
    }

    /// The loop's state, for a sampler's `save`, which may add entries of its own.
    pub fn save(&self) -> Map {
        self.save_as(StateKeys::DEFAULT)
    }

    /// Continues from what [`Self::save`] gave. The loop must have been made with the same arguments.
    pub fn restore(&mut self, context: &Context, state: Saved) -> Result<()> {
        self.restore_as(context, state, StateKeys::DEFAULT)
    }

    /// The tensors of saved state, each with its name.
    fn saved_tensors(&self, keys: StateKeys) -> impl Iterator<Item = (&'static str, Tensor)> {
        let guided = self.guided.clone().unwrap_or_else(|| self.velocities.at(0, 0));
        let tensors = [
            Some((keys.latent, self.latent.clone())),
            keys.velocity.map(|name| (name, guided)),
            keys.mid_step.then(|| ("velocities", self.velocities.clone())),
            self.history.clone().map(|history| ("solver", history)),
        ];
        tensors.into_iter().flatten()
    }

    /// As [`Self::save`], with other names.
    pub fn save_as(&self, keys: StateKeys) -> Map {
        let state = self.saved_tensors(keys).fold(Map::new(), |state, (name, tensor)| state.with(name, tensor));
        let state = state.with("step", self.step);
        if keys.mid_step {
            state.with("phase", plain(&self.phase)).with("has_velocity", self.has_velocity)
        } else {
            state
        }
    }

    /// As [`Self::restore`], for what [`Self::save_as`] gave.
    pub fn restore_as(&mut self, context: &Context, state: Saved, keys: StateKeys) -> Result<()> {
        let step: usize = state.plain("step")?;
        state.check("step", step <= self.schedule.steps())?;
        self.saved_tensors(keys).try_for_each(|(name, tensor)| state.fill(context, name, &tensor))?;
        self.jump_to(step);
        if keys.mid_step {
            (self.phase, self.has_velocity) = (state.plain("phase")?, state.plain("has_velocity")?);
            state.check("phase", self.phase == Phase::Fresh || self.steps_left() > 0)?;
        }
        Ok(())
    }
}
