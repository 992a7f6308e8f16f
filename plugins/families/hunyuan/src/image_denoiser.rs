//! An image as it is denoised.

use crate::prefill::Prefill;
use crate::schedule::Schedule;
use crate::sizes::Resolution;
use crate::{Hunyuan, transformer};
use rillet_nn::llm::{ForwardBatch, ForwardMode, KvContext, TokenSharding};
use rillet_nn::parallel::{own_tokens, owner_of, runs_branch};
use rillet_nn::{combine, given_or_normal, staged};
use rillet_sdk::{Context, Dtype, Map, Result, Saved, Step, Tensor, bail, ensure, plain, runs_of, shares};
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// The options that do not depend on what the text stage writes.
#[derive(Clone)]
pub struct Settings {
    pub schedule: Schedule,
    guidance: f64,
    /// 2 with classifier-free guidance.
    pub branches: usize,
    seed: i64,
    /// On the host.
    pub noise: Option<Tensor>,
    tea_threshold: Option<f64>,
    separate_advance: bool,
}

/// Saved state holds it, by these names.
#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
enum Phase {
    Fresh,
    /// A pass has filled each branch's velocity.
    Predicted,
    /// The velocity is ready, and the latent has not moved.
    Denoised,
    /// The caller has given the step's result.
    Replaced,
}

pub struct ImageDenoiser {
    settings: Settings,
    pub resolution: Resolution,
    /// Each branch's keys and values, the conditional first.
    pub prefixes: Vec<KvContext>,
    /// For each token of a step.
    rope: Tensor,
    visible_keys: Vec<usize>,
    skips: Vec<bool>,
    /// f32 `[Z, H, W]`; `velocities` has an axis of branches in front.
    latent: Tensor,
    velocity: Tensor,
    velocities: Tensor,
    step: usize,
    phase: Phase,
    has_velocity: bool,
    reused: Vec<i64>,
}

/// How many guidance branches a request with these options has.
pub fn branches(model: &Hunyuan, options: &Map) -> Result<usize> {
    Ok(1 + usize::from(options.need("guidance_scale", Map::float)? > 1.0 && !model.config.distilled))
}

fn latent_shape(model: &Hunyuan, resolution: Resolution) -> [usize; 3] {
    let [height, width] = resolution.grid(model.config.vae.space.downsample);
    [model.config.vae.space.channels, height, width]
}

impl Settings {
    pub fn read(context: &Context, model: &Hunyuan, options: &Map, resolution: Resolution) -> Result<Self> {
        let (seed, noise) = (options.need("seed", Map::int)?, options.tensor("noise"));
        ensure!(
            noise.is_none() || !options.flag("auto_size"),
            InvalidArgument,
            "`noise` has a size, so it cannot go with `auto_size`"
        );
        Ok(Self {
            schedule: Schedule::read(options)?,
            guidance: options.need("guidance_scale", Map::float)?,
            branches: branches(model, options)?,
            noise: noise
                .map(|_| given_or_normal(context, noise, seed, 0, &latent_shape(model, resolution)))
                .transpose()?,
            seed,
            tea_threshold: options.map("cache").and_then(|cache| cache.float("threshold")),
            separate_advance: options.flag("separate_advance"),
        })
    }
}

impl ImageDenoiser {
    /// `active` is what the sequence's `target` gave.
    pub fn new(
        mut prefill: Prefill,
        settings: &Settings,
        resolution: Resolution,
        active: Range<usize>,
        start: Option<&KvContext>,
    ) -> Result<Self> {
        let sequence = prefill.sequence;
        let mut prefixes = vec![prefill.run(&sequence.labels[..active.start], start)?];
        if settings.branches > 1 {
            prefixes.push(prefill.run(&sequence.unconditional()[..active.start], prefixes.first())?);
        }
        Self::with_prefixes(prefill, settings, resolution, active, prefixes)
    }

    pub fn save(&self) -> Map {
        Map::new()
            .with("prefixes", self.prefixes.iter().map(KvContext::save).collect::<Vec<_>>())
            .with("latent", self.latent.clone())
            .with("velocity", self.velocity.clone())
            .with("velocities", self.velocities.clone())
            .with("step", self.step)
            .with("phase", plain(&self.phase))
            .with("has_velocity", self.has_velocity)
            .with("reused", plain(&self.reused))
    }

    pub fn restore(
        prefill: Prefill,
        settings: &Settings,
        resolution: Resolution,
        active: Range<usize>,
        state: Saved,
    ) -> Result<Self> {
        let (context, layout, steps) = (prefill.context, prefill.model.config.layout(), settings.schedule.steps());
        let prefixes = state.parts("prefixes").into_iter().map(|kv| KvContext::restore(context, layout, kv));
        let prefixes = prefixes.collect::<Result<Vec<_>>>()?;
        state.check(
            "prefixes",
            prefixes.len() == settings.branches && prefixes.iter().all(|kv| kv.token_count() == active.start),
        )?;
        let mut own = Self::with_prefixes(prefill, settings, resolution, active, prefixes)?;
        for (name, tensor) in [("latent", &own.latent), ("velocity", &own.velocity), ("velocities", &own.velocities)] {
            state.fill(context, name, tensor)?;
        }
        (own.step, own.phase) = (state.plain("step")?, state.plain("phase")?);
        (own.has_velocity, own.reused) = (state.plain("has_velocity")?, state.plain("reused")?);
        state.check("step", own.step <= steps && own.reused.len() == steps).map(|()| own)
    }

    fn with_prefixes(
        Prefill { context, model, sequence, .. }: Prefill,
        settings: &Settings,
        resolution: Resolution,
        active: Range<usize>,
        prefixes: Vec<KvContext>,
    ) -> Result<Self> {
        let (shape, steps, generation) =
            (latent_shape(model, resolution), settings.schedule.steps(), model.generation.get(context)?);
        let skips =
            settings.tea_threshold.map(|threshold| settings.schedule.skips(context, &generation.time_in, threshold));
        let mut denoiser = Self {
            settings: settings.clone(),
            resolution,
            prefixes,
            rope: context
                .keep(&transformer::rope_table(&model.config, &sequence.positions[active.clone()]), Dtype::F32)?,
            visible_keys: active.map(|index| sequence.visible_keys(index)).collect(),
            skips: skips.unwrap_or(Ok(vec![false; steps]))?,
            latent: context.owned(Dtype::F32, &shape)?,
            velocity: context.zeros(Dtype::F32, &shape)?,
            velocities: context.zeros(Dtype::F32, &[&[settings.branches], &shape[..]].concat())?,
            step: 0,
            phase: Phase::Fresh,
            has_velocity: false,
            reused: vec![0; steps],
        };
        denoiser.reset(context).map(|()| denoiser)
    }

    pub fn reset(&mut self, context: &Context) -> Result<()> {
        self.jump_to(0);
        context.copy(
            &given_or_normal(context, self.settings.noise.as_ref(), self.settings.seed, 0, self.latent.shape())?,
            &self.latent,
        )
    }

    fn jump_to(&mut self, step: usize) {
        (self.step, self.phase, self.has_velocity) = (step, Phase::Fresh, false);
    }

    pub fn steps_left(&self) -> usize {
        self.settings.schedule.steps() - self.step
    }

    pub fn needs_forward(&self) -> bool {
        self.steps_left() > 0 && self.phase == Phase::Fresh && !(self.has_velocity && self.skips[self.step])
    }

    /// The values of this step's scalar tokens.
    fn scalars(&self, model: &Hunyuan) -> Vec<f64> {
        // The model was trained on the guidance in bf16, whatever it now runs in.
        let guidance = half::bf16::from_f32((1000.0 * self.settings.guidance) as f32).into();
        let [now, next] = [self.step, self.step + 1].map(|step| self.settings.schedule.time(step));
        [Some(now), model.config.distilled.then_some(guidance), model.config.mean_flow.then_some(next)]
            .into_iter()
            .flatten()
            .collect()
    }

    /// The branches that this rank runs.
    fn own_branches(&self, context: &Context) -> Vec<usize> {
        (0..self.prefixes.len()).filter(|branch| runs_branch(context, *branch)).collect()
    }

    /// Writes this rank's run of the step's tokens and their angles, once for each of its branches. Down needs the whole image.
    fn embed(&self, context: &Context, model: &Hunyuan, x: &Tensor, rope: &Tensor) -> Result<()> {
        let (whole, own) = (
            context.activations(&[self.visible_keys.len(), model.config.width])?,
            own_tokens(context, self.visible_keys.len()),
        );
        if x.elements() > 0 {
            model.generation.get(context)?.embed(context, &self.scalars(model), &self.latent, &whole)?;
            for (from, to) in
                [(&whole, x), (&self.rope, rope)].map(|(from, to)| (from.slice(0, own.clone()), to.split(0, own.len())))
            {
                context.copy(&from.split(0, own.len()).broadcast(to.shape()), &to)?;
            }
        }
        Ok(())
    }

    /// From this rank's tokens after the transformer, every branch's velocity.
    fn project_velocities(&mut self, context: &Context, model: &Hunyuan, x: &Tensor) -> Result<()> {
        let (layout, tokens, time) =
            (context.layout(), self.visible_keys.len(), self.settings.schedule.time(self.step));
        let (generation, own) = (model.generation.get(context)?, own_tokens(context, tokens));
        for (index, branch) in self.own_branches(context).into_iter().enumerate() {
            let whole = context.activations(&[tokens, model.config.width])?;
            context.copy(&x.slice(0, index * own.len()..(index + 1) * own.len()), &whole.slice(0, own.clone()))?;
            context.gather(layout.sequence, &whole, &shares(tokens, layout.sequence.count))?;
            let points = whole.slice(0, model.vocabulary()?.scalars.len()..tokens);
            generation.velocity_into(context, &points, time, &self.velocities.at(0, branch))?;
        }
        for branch in 0..self.prefixes.len() {
            context.broadcast(layout.guidance, &self.velocities.at(0, branch), owner_of(context, branch))?;
        }
        self.phase = Phase::Predicted;
        Ok(())
    }

    /// One pass for the next step of each.
    pub fn predict(context: &Context, model: &Hunyuan, denoisers: &mut [&mut Self]) -> Result<()> {
        let (network, _range) = (model.network.get(context)?, context.trace(c"denoising pass"));
        let (mut sequences, mut on_all_ranks, mut visible_keys, mut counts) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for denoiser in &*denoisers {
            let (branches, shard) =
                (denoiser.own_branches(context), own_tokens(context, denoiser.visible_keys.len()).len());
            sequences.extend(branches.iter().map(|branch| (&denoiser.prefixes[*branch], shard)));
            on_all_ranks.extend((0..denoiser.prefixes.len()).map(|branch| (branch, denoiser.visible_keys.len())));
            visible_keys.extend(denoiser.visible_keys.repeat(branches.len()));
            counts.push(branches.len() * shard);
        }
        let count = counts.iter().sum();
        let (x, rope) = (
            context.activations(&[count, model.config.width])?,
            context.scratch(Dtype::F32, &[count, model.config.head_size])?,
        );
        for (denoiser, shard) in denoisers.iter().zip(runs_of(&counts)) {
            denoiser.embed(context, model, &x.slice(0, shard.clone()), &rope.slice(0, shard))?;
        }
        let slots = staged(context, (0..count).flat_map(|index| [index, 0, index, index]), Some(4))?;
        let key_ranges =
            Some(staged(context, visible_keys.into_iter().flat_map(|visible_keys| [0, visible_keys]), Some(2))?);
        let sharding = Some(TokenSharding::new(context, &on_all_ranks, 0));
        network.forward(
            context,
            &ForwardBatch { slots, rope, key_ranges, mode: ForwardMode::Denoise, sequences, sharding },
            &x,
            true,
        )?;
        denoisers
            .iter_mut()
            .zip(runs_of(&counts))
            .try_for_each(|(denoiser, shard)| denoiser.project_velocities(context, model, &x.slice(0, shard)))
    }

    fn denoise(&mut self, context: &Context, model: &Hunyuan) -> Result<()> {
        if self.needs_forward() {
            Self::predict(context, model, &mut [self])?;
        }
        if self.phase == Phase::Predicted {
            let (last, guidance) =
                (self.prefixes.len() - 1, if self.prefixes.len() > 1 { self.settings.guidance } else { 1.0 });
            combine(
                context,
                &[(guidance, &self.velocities.at(0, 0)), (1.0 - guidance, &self.velocities.at(0, last))],
                &self.velocity,
            )?;
        }
        self.reused[self.step] = (self.phase == Phase::Fresh).into();
        (self.phase, self.has_velocity) = (Phase::Denoised, true);
        Ok(())
    }

    pub fn step(&mut self, context: &Context, model: &Hunyuan) -> Result<Step> {
        ensure!(self.steps_left() > 0, State, "the request has finished");
        if matches!(self.phase, Phase::Fresh | Phase::Predicted) {
            self.denoise(context, model)?;
            if self.settings.separate_advance {
                return Ok(Step {
                    ready: Some(c"velocity"),
                    first: self.step,
                    count: 1,
                    steps_left: self.steps_left(),
                    done: false,
                });
            }
        }
        if self.phase == Phase::Denoised {
            let sigmas = &self.settings.schedule.sigmas[self.step..];
            combine(context, &[(1.0, &self.latent), (sigmas[1] - sigmas[0], &self.velocity)], &self.latent)?;
        }
        (self.step, self.phase) = (self.step + 1, Phase::Fresh);
        context.check_finite(&self.latent, c"the latent")?;
        let done = self.steps_left() == 0;
        Ok(Step {
            ready: done.then_some(c"latents"),
            first: 0,
            count: done.into(),
            steps_left: self.steps_left(),
            done,
        })
    }

    pub fn update(&mut self, context: &Context, updates: &Map) -> Result<()> {
        let given = |name| {
            updates
                .tensor(name)
                .map(|tensor| {
                    tensor.check_floats(name, self.latent.shape()).and_then(|()| context.stage(tensor, Dtype::F32))
                })
                .transpose()
        };
        let (latent, velocity, step, steps) =
            (given("latent")?, given("velocity")?, updates.count("step"), self.settings.schedule.steps());
        ensure!(step < Some(steps), InvalidArgument, "`step` must be below {steps}");
        let midway = matches!(self.phase, Phase::Denoised | Phase::Replaced) && step.is_none();
        ensure!(
            velocity.is_none() || midway,
            State,
            "`velocity` replaces one that a step has just given, which needs `separate_advance`"
        );
        step.inspect(|step| self.jump_to(*step));
        velocity.map_or(Ok(()), |velocity| context.copy(&velocity, &self.velocity))?;
        if let Some(latent) = latent {
            context.copy(&latent, &self.latent)?;
            self.phase = if midway { Phase::Replaced } else { Phase::Fresh };
        }
        Ok(())
    }

    pub fn read(&self, name: &str) -> Result<Tensor> {
        let sigmas = &self.settings.schedule.sigmas;
        Ok(match name {
            "latents" => self.latent.split(0, self.latent.shape()[0]),
            "latent" => self.latent.clone(),
            "velocity" | "velocities" if !self.has_velocity => {
                bail!(State, "there is no `{name}` until a step has been taken")
            }
            "velocity" => self.velocity.clone(),
            "velocities" => self.velocities.clone(),
            "sigmas" => Tensor::from_f32(sigmas.iter().map(|sigma| *sigma as f32).collect(), &[sigmas.len()]),
            "reused" => Tensor::from_vec(self.reused[..self.step].to_vec(), Dtype::I64, &[self.step]),
            _ => bail!(State, "`{name}` needs a text stage; see the option `bot_task`"),
        })
    }

    pub fn describe(&self, description: Map) -> Map {
        description.with("step", self.step).with("branches", self.prefixes.len())
    }
}
