//! An image as it is denoised.

use crate::prefill::Prefill;
use crate::schedule::Schedule;
use crate::sizes::Resolution;
use crate::{Hunyuan, trunk};
use rillet_nn::language::{Keys, Pass, Past};
use rillet_nn::{combine, given_or_normal, staged};
use rillet_sdk::{Context, Dtype, Map, Result, Step, Tensor, bail, ensure};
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
    noise: Option<Tensor>,
    tea_threshold: Option<f64>,
    separate_advance: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Fresh,
    /// A pass has filled each branch's velocity.
    Predicted,
    /// The velocity is ready, and the latent has not moved.
    Denoised,
    /// The caller has given the step's result.
    Replaced,
}

pub struct Painter {
    settings: Settings,
    pub resolution: Resolution,
    /// Each branch's keys and values, the conditional first.
    pub prefixes: Vec<Past>,
    /// For each row of a step.
    angles: Tensor,
    horizons: Vec<usize>,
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

/// How many rows of the sequence a request with these options has.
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

impl Painter {
    /// `active` is what the sequence's `target` gave.
    pub fn new(
        mut prefill: Prefill,
        settings: &Settings,
        resolution: Resolution,
        active: Range<usize>,
        start: Option<&Past>,
    ) -> Result<Self> {
        let Prefill { context, model, sequence, .. } = prefill;
        let mut prefixes = vec![prefill.run(&sequence.labels[..active.start], start)?];
        if settings.branches > 1 {
            prefixes.push(prefill.run(&sequence.unconditional()[..active.start], prefixes.first())?);
        }
        let (shape, steps, generation) =
            (latent_shape(model, resolution), settings.schedule.steps(), model.generation.get(context)?);
        let skips =
            settings.tea_threshold.map(|threshold| settings.schedule.skips(context, &generation.time_in, threshold));
        let mut painter = Self {
            settings: settings.clone(),
            resolution,
            prefixes,
            angles: context.keep(&trunk::angles(&model.config, &sequence.positions[active.clone()]), Dtype::F32)?,
            horizons: active.map(|row| sequence.horizon(row)).collect(),
            skips: skips.unwrap_or(Ok(vec![false; steps]))?,
            latent: context.owned(Dtype::F32, &shape)?,
            velocity: context.owned(Dtype::F32, &shape)?,
            velocities: context.owned(Dtype::F32, &[&[settings.branches], &shape[..]].concat())?,
            step: 0,
            phase: Phase::Fresh,
            has_velocity: false,
            reused: vec![0; steps],
        };
        painter.reset(context).map(|()| painter)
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

    pub fn needs_a_pass(&self) -> bool {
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

    /// One pass for the next step of each.
    pub fn predict(context: &Context, model: &Hunyuan, painters: &mut [&mut Self]) -> Result<()> {
        let (network, generation, _range) =
            (model.network.get(context)?, model.generation.get(context)?, context.trace(c"denoising pass"));
        let blocks: Vec<_> = painters
            .iter()
            .flat_map(|painter| painter.prefixes.iter().map(|past| (past, painter.horizons.len())))
            .collect();
        let count = blocks.iter().map(|(_, rows)| rows).sum();
        let (x, angles) = (
            context.activations(&[count, model.config.width])?,
            context.scratch(Dtype::F32, &[count, model.config.head_size])?,
        );
        let (mut horizons, mut shares) = (Vec::new(), Vec::new());
        for painter in &*painters {
            let own = horizons.len()..horizons.len() + painter.prefixes.len() * painter.horizons.len();
            let [rows, angles] = [&x, &angles].map(|all| all.slice(0, own.clone()).split(0, painter.horizons.len()));
            generation.embed(context, &painter.scalars(model), &painter.latent, &rows.at(0, 0))?;
            (1..painter.prefixes.len()).try_for_each(|branch| context.copy(&rows.at(0, 0), &rows.at(0, branch)))?;
            context.copy(&painter.angles.split(0, painter.horizons.len()).broadcast(angles.shape()), &angles)?;
            horizons.extend(painter.horizons.repeat(painter.prefixes.len()));
            shares.push(rows);
        }
        let places = staged(context, (0..count).flat_map(|row| [row, 0, row, row]), Some(4))?;
        let ranges = Some(staged(context, horizons.into_iter().flat_map(|horizon| [0, horizon]), Some(2))?);
        network.run(context, &Pass { places, angles, ranges, keys: Keys::Passing, blocks }, &x, true)?;
        for (painter, rows) in painters.iter_mut().zip(shares) {
            let (points, time) = (
                rows.slice(1, model.vocabulary()?.scalars.len()..rows.shape()[1]),
                painter.settings.schedule.time(painter.step),
            );
            (0..painter.prefixes.len()).try_for_each(|branch| {
                generation.velocity_into(context, &points.at(0, branch), time, &painter.velocities.at(0, branch))
            })?;
            painter.phase = Phase::Predicted;
        }
        Ok(())
    }

    fn denoise(&mut self, context: &Context, model: &Hunyuan) -> Result<()> {
        if self.needs_a_pass() {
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
