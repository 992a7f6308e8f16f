//! Generating an image by flow matching. Each step runs the image's tokens after a prefix whose keys and values are
//! cached.

use crate::prefill::Prefill;
use crate::sizes::Resolution;
use crate::{Hunyuan, schedule, transformer};
use rillet_nn::diffusion::{DenoisingLoop, Guidance, Phase, Schedule};
use rillet_nn::llm::{DenoisingGraph, ForwardBatch, ForwardMode, KvContext, TokenSharding};
use rillet_nn::parallel::{own_tokens, runs_branch};
use rillet_nn::{given_or_normal, stage_indices};
use rillet_sdk::{Context, Dtype, Map, Result, Saved, Step, Tensor, bail, ensure, plain, runs_of, shares};
use std::ops::Range;

/// The image's options that do not depend on what the text stage generates.
#[derive(Clone)]
pub struct Settings {
    pub schedule: Schedule,
    guidance: f64,
    /// 2 with classifier-free guidance.
    pub branches: usize,
    seed: i64,
    /// The caller's initial noise, on the host.
    pub noise: Option<Tensor>,
    tea_threshold: Option<f64>,
    separate_advance: bool,
}

pub struct ImageDenoiser {
    settings: Settings,
    pub resolution: Resolution,
    /// Each branch's keys and values, the conditional first.
    pub prefixes: Vec<KvContext>,
    /// The RoPE table of a step's tokens, and how many keys each attends to.
    rope: Tensor,
    visible_keys: Vec<usize>,
    /// For each step, whether TeaCache reuses the last velocity.
    skips: Vec<bool>,
    /// The latent is f32 `[channels, height, width]`.
    denoising: DenoisingLoop,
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
            schedule: schedule::read(options)?,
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
    /// Prefills each guidance branch. `active` is the tokens of a step, as the sequence's `target` gave them.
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
        self.denoising
            .save()
            .with("prefixes", self.prefixes.iter().map(KvContext::save).collect::<Vec<_>>())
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
        own.denoising.restore(context, state)?;
        own.reused = state.plain("reused")?;
        state.check("step", own.reused.len() == steps).map(|()| own)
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
        let skips = settings
            .tea_threshold
            .map(|threshold| schedule::tea_skips(context, &settings.schedule, &generation.time_in, threshold));
        let guidance = if settings.branches > 1 { Guidance::ClassifierFree(settings.guidance) } else { Guidance::None };
        let mut denoiser = Self {
            settings: settings.clone(),
            resolution,
            prefixes,
            rope: context
                .keep(&transformer::rope_table(&model.config, &sequence.positions[active.clone()]), Dtype::F32)?,
            visible_keys: active.map(|index| sequence.visible_keys(index)).collect(),
            skips: skips.unwrap_or(Ok(vec![false; steps]))?,
            denoising: DenoisingLoop::new(context, settings.schedule.clone(), guidance, &shape, settings.seed)?
                .keeping_branch_velocities(context)?,
            reused: vec![0; steps],
        };
        denoiser.reset(context).map(|()| denoiser)
    }

    pub fn reset(&mut self, context: &Context) -> Result<()> {
        self.denoising.start(context, self.settings.noise.as_ref())
    }

    fn needs_forward(&self) -> bool {
        self.denoising.needs_prediction() && !(self.denoising.has_velocity() && self.skips[self.denoising.step_index()])
    }

    /// The values of this step's scalar tokens.
    fn scalars(&self, model: &Hunyuan) -> Vec<f64> {
        // The model was trained on the guidance in bf16, whatever it now runs in.
        let guidance = half::bf16::from_f32((1000.0 * self.settings.guidance) as f32).into();
        let [now, next] = [0, 1].map(|ahead| self.settings.schedule.timestep(self.denoising.step_index() + ahead));
        [Some(now), model.config.distilled.then_some(guidance), model.config.mean_flow.then_some(next)]
            .into_iter()
            .flatten()
            .collect()
    }

    /// The branches that this rank runs.
    fn own_branches(&self, context: &Context) -> Vec<usize> {
        (0..self.prefixes.len()).filter(|branch| runs_branch(context, *branch)).collect()
    }

    /// Writes this rank's shard of `whole`, which has a row for each of the step's tokens, once for each of its branches.
    fn copy_shard(&self, context: &Context, whole: &Tensor, to: &Tensor) -> Result<()> {
        let own = own_tokens(context, self.visible_keys.len());
        if to.elements() == 0 {
            return Ok(());
        }
        let to = to.split(0, own.len());
        context.copy(&whole.slice(0, own.clone()).split(0, own.len()).broadcast(to.shape()), &to)
    }

    /// `UNetDown` is convolutional, so every rank embeds the whole image.
    fn embed(&self, context: &Context, model: &Hunyuan, x: &Tensor) -> Result<()> {
        let whole = context.activations(&[self.visible_keys.len(), model.config.width])?;
        if x.elements() > 0 {
            model.generation.get(context)?.embed(context, &self.scalars(model), &self.denoising.latent(), &whole)?;
        }
        self.copy_shard(context, &whole, x)
    }

    /// All-gathers each branch's hidden states, and runs `UNetUp` on them.
    fn project_velocities(&self, context: &Context, model: &Hunyuan, x: &Tensor) -> Result<()> {
        let (layout, tokens, time) = (context.layout(), self.visible_keys.len(), self.denoising.timestep());
        let (generation, own) = (model.generation.get(context)?, own_tokens(context, tokens));
        for (index, branch) in self.own_branches(context).into_iter().enumerate() {
            let whole = context.activations(&[tokens, model.config.width])?;
            context.copy(&x.slice(0, index * own.len()..(index + 1) * own.len()), &whole.slice(0, own.clone()))?;
            context.gather(layout.sequence, &whole, &shares(tokens, layout.sequence.count))?;
            let points = whole.slice(0, model.vocabulary()?.scalars.len()..tokens);
            generation.velocity_into(context, &points, time, &self.denoising.branch_velocity(branch))?;
        }
        self.denoising.broadcast_velocities(context)
    }

    /// Predicts the next step's velocities of every request that needs them, in one forward pass.
    pub fn predict(
        context: &Context,
        model: &Hunyuan,
        graph: &mut DenoisingGraph,
        denoisers: Vec<&mut Self>,
    ) -> Result<()> {
        let due = denoisers.into_iter().filter(|denoiser| denoiser.needs_forward());
        DenoisingLoop::predict_batch(
            due,
            |denoiser| &mut denoiser.denoising,
            |batch| Self::forward(context, model, graph, batch),
        )
    }

    fn forward(context: &Context, model: &Hunyuan, graph: &mut DenoisingGraph, denoisers: &[&mut Self]) -> Result<()> {
        let (network, _range) = (model.network.get(context)?, context.trace(c"denoising pass"));
        let (mut sequences, mut on_all_ranks, mut visible_keys, mut counts) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for denoiser in denoisers {
            let (branches, shard) =
                (denoiser.own_branches(context), own_tokens(context, denoiser.visible_keys.len()).len());
            sequences.extend(branches.iter().map(|branch| (&denoiser.prefixes[*branch], shard)));
            on_all_ranks.extend((0..denoiser.prefixes.len()).map(|branch| (branch, denoiser.visible_keys.len())));
            visible_keys.extend(denoiser.visible_keys.repeat(branches.len()));
            counts.push(branches.len() * shard);
        }
        let count = counts.iter().sum();
        let shards = || denoisers.iter().zip(runs_of(&counts));
        let rope = context.scratch(Dtype::F32, &[count, model.config.head_size])?;
        shards()
            .try_for_each(|(denoiser, shard)| denoiser.copy_shard(context, &denoiser.rope, &rope.slice(0, shard)))?;
        let slots = stage_indices(context, (0..count).flat_map(|index| [index, 0, index, index]), Some(4))?;
        let key_ranges = Some(stage_indices(context, visible_keys.into_iter().flat_map(|end| [0, end]), Some(2))?);
        let sharding = Some(TokenSharding::new(context, &on_all_ranks, 0));
        let batch = ForwardBatch { slots, rope, key_ranges, mode: ForwardMode::Denoise, sequences, sharding };
        let embed =
            |x: &Tensor| shards().try_for_each(|(denoiser, shard)| denoiser.embed(context, model, &x.slice(0, shard)));
        let layers = |context: &Context, batch: &ForwardBatch, x: &Tensor| network.forward(context, batch, x, true);
        // SAFETY: every sampler holds the model, which never unloads its network.
        let x = unsafe { graph.run(context, batch, model.config.width, embed, layers) }?;
        shards().try_for_each(|(denoiser, shard)| denoiser.project_velocities(context, model, &x.slice(0, shard)))
    }

    /// Computes this step's guided velocity, or reuses the last one.
    fn guided_velocity(&mut self, context: &Context, model: &Hunyuan, graph: &mut DenoisingGraph) -> Result<()> {
        Self::predict(context, model, graph, vec![self])?;
        let skipped = self.denoising.needs_prediction();
        if skipped { self.denoising.reuse_velocity() } else { self.denoising.guide(context) }?;
        self.reused[self.denoising.step_index()] = skipped.into();
        Ok(())
    }

    pub fn step(&mut self, context: &Context, model: &Hunyuan, graph: &mut DenoisingGraph) -> Result<Step> {
        let (first, steps_left) = (self.denoising.step_index(), self.denoising.steps_left());
        ensure!(steps_left > 0, State, "the request has finished");
        if matches!(self.denoising.phase(), Phase::Fresh | Phase::Predicted) {
            self.guided_velocity(context, model, graph)?;
            if self.settings.separate_advance {
                return Ok(Step { ready: Some(c"velocity"), first, count: 1, steps_left, done: false });
            }
        }
        self.denoising.advance(context, None)?;
        if self.denoising.steps_left() == 0 {
            graph.release();
        }
        self.denoising.report(context).map(|step| Step { count: step.done.into(), ..step })
    }

    pub fn update(&mut self, context: &Context, updates: &Map) -> Result<()> {
        let given = |name| {
            updates
                .tensor(name)
                .map(|tensor| {
                    tensor
                        .check_floats(name, self.denoising.latent().shape())
                        .and_then(|()| context.stage(tensor, Dtype::F32))
                })
                .transpose()
        };
        let (latent, velocity, step, steps) =
            (given("latent")?, given("velocity")?, updates.count("step"), self.settings.schedule.steps());
        ensure!(step < Some(steps), InvalidArgument, "`step` must be below {steps}");
        let midway = matches!(self.denoising.phase(), Phase::Guided | Phase::Replaced) && step.is_none();
        ensure!(
            velocity.is_none() || midway,
            State,
            "`velocity` replaces one that a step has just given, which needs `separate_advance`"
        );
        step.inspect(|step| self.denoising.jump_to(*step));
        velocity.map_or(Ok(()), |velocity| context.copy(&velocity, &self.denoising.velocity()))?;
        match latent {
            Some(latent) if midway => self.denoising.set_step_result(context, &latent),
            Some(latent) => self.denoising.set_latent(context, &latent),
            None => Ok(()),
        }
    }

    pub fn read(&self, name: &str) -> Result<Tensor> {
        let (sigmas, latent, taken) =
            (self.settings.schedule.sigmas(), self.denoising.latent(), self.denoising.step_index());
        Ok(match name {
            "latents" => latent.split(0, latent.shape()[0]),
            "latent" => latent,
            "velocity" | "velocities" if !self.denoising.has_velocity() => {
                bail!(State, "there is no `{name}` until a step has been taken")
            }
            "velocity" => self.denoising.velocity(),
            "velocities" => self.denoising.velocities(),
            "sigmas" => Tensor::from_f32(sigmas.iter().map(|sigma| *sigma as f32).collect(), &[sigmas.len()]),
            "reused" => Tensor::from_vec(self.reused[..taken].to_vec(), Dtype::I64, &[taken]),
            _ => bail!(State, "`{name}` needs a text stage; see the option `bot_task`"),
        })
    }

    pub fn describe(&self, description: Map) -> Map {
        description.with("step", self.denoising.step_index()).with("branches", self.prefixes.len())
    }
}
