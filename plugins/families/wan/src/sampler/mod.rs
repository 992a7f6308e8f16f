//! The tasks `stream` and `generate`: the loop over blocks of frames. A whole clip is one block with no KV cache.
//!
//! After a block is denoised, a clean pass over its result stores its keys and values. That pass is put off until the
//! next block's first step, so that the block's frames are out sooner and the last block needs none. With
//! `skip_clean_pass`, the cache keeps the keys and values of the block's last step instead.

mod saving;

use crate::Wan;
use crate::cache::Cache;
use crate::inputs::{self, POSITIVE};
use crate::kv_cache::{BlockKv, RollingKvCache};
use crate::prompt_schedule::PromptSchedule;
use crate::request::{self, Request};
use crate::runner::{Keys, Runner};
use crate::text::TextConditioning;
use rillet_nn::diffusion::{DenoisingLoop, Guidance, Prediction, Schedule, normal_frames};
use rillet_nn::parallel::runs_branch;
use rillet_nn::wan_vae::pixel_frames;
use rillet_sdk::{Context, Dtype, Map, Object, Result, Saved, Step, Tensor, bail, ensure, unknown_name};
use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

/// The options that give each guidance branch its cache.
const CACHE_NAMES: [&str; 2] = ["cache", "negative_cache"];

/// What differs between the positive and the negative branch of classifier-free guidance.
struct Branch {
    text: TextConditioning,
    kv_cache: Option<RollingKvCache>,
}

pub struct Sampler {
    model: Arc<Wan>,
    request: Request,
    runner: Runner,
    denoising: DenoisingLoop,
    /// The positive branch, and then the negative one if there is guidance.
    branches: Vec<Branch>,
    /// The latents of the latest finished block, and their frame numbers.
    result: Tensor,
    finished: Range<usize>,
    /// The first frame that is generated, and how many blocks have been begun from there.
    first_generated: usize,
    blocks_begun: usize,
    /// Whether `denoising` holds a block that has been begun and not finished.
    mid_block: bool,
    /// The prompts that a reset starts with, once an update has changed the request's.
    prompts_after_reset: Option<PromptSchedule>,
    /// The output `cached_latents`, from when it is read until the next step.
    cached_latents: Option<Tensor>,
}

impl Object for Sampler {
    type Model = Wan;

    fn create(context: &Context, model: &Arc<Wan>, task: &str, options: &Map) -> Result<Self> {
        let [positive, negative] = CACHE_NAMES.map(|name| context.cache_option::<Cache>(options, name));
        let caches = [positive?, negative?];
        let start = caches[0].map_or(0, |cache| cache.kv_cache.window.frames);
        let schedule = request::schedule(options)?;
        let request = Request::read(context, model, task == "stream", options, &schedule, start)?;
        // The first prompts are encoded while the network loads.
        let mut texts = Vec::new();
        for prompt in [&request.prompt_schedule.at_block(0).prompt]
            .into_iter()
            .chain(request.guidance.as_ref().map(|(_, negative)| negative))
        {
            let mut text = TextConditioning::new(context, model.network_config()?)?;
            text.prepare(context, model, prompt)?;
            texts.push(text);
        }
        let network = model.network(context)?;

        let branch = |(index, text): (usize, TextConditioning)| {
            let (name, cache) = (CACHE_NAMES[index], caches[index]);
            let kv_cache = match (&request.layout, cache) {
                (Some(layout), Some(cache)) => Some(
                    cache.continued_by(context, layout, index).map_err(|error| error.within(format!("`{name}`")))?,
                ),
                (Some(layout), None) => {
                    Some(RollingKvCache::new(context, &network.config, layout.clone(), runs_branch(context, index))?)
                }
                (None, _) => None,
            };
            let seen = kv_cache.as_ref().map_or(0, |kv_cache| kv_cache.window.frames);
            ensure!(
                seen == start,
                InvalidArgument,
                "with guidance, `cache` and `negative_cache` must hold the same frames"
            );
            Ok((text, kv_cache))
        };
        let mut branches: Vec<_> = texts.into_iter().enumerate().map(branch).collect::<Result<_>>()?;
        let last_prompt = caches[0].and_then(|cache| cache.kv_cache.prompt.clone());
        branches.iter_mut().flat_map(|(_, cache)| cache).for_each(|cache| cache.prompt = last_prompt.clone());
        let sampler = Self::new(context, model, request, schedule, branches, start)?;
        sampler.check_prompts(&sampler.request.prompt_schedule)?;
        if let Some((_, negative)) = &sampler.request.guidance {
            sampler.check_prompts(&PromptSchedule::constant(negative.clone()))?;
        }
        Ok(sampler)
    }

    fn describe(&self) -> Map {
        let [height, width] = self.request.grid.0.map(|side| side * self.model.stride);
        let kv_cache = self.branches[0].kv_cache.as_ref().map(RollingKvCache::describe).unwrap_or_default();
        kv_cache
            .with("width", width)
            .with("height", height)
            .with("latent_frames", self.finished.end)
            .with("first_pixel_frame", pixel_frames(self.start()))
            .with("total_latent_frames", self.request.length)
            .with("timesteps", self.denoising.schedule().timesteps())
            .with("prompt", self.request.prompt_schedule.at_block(self.blocks_begun.saturating_sub(1)).prompt.text())
            .with("plan", self.request.plan.describe())
            .with("graphs", self.runner.graphs_recorded())
    }

    fn save(&self, _context: &Context) -> Result<Map> {
        Ok(saving::save(self))
    }

    fn restore(context: &Context, model: &Arc<Wan>, task: &str, options: &Map, state: Saved) -> Result<Self> {
        saving::restore(context, model, task == "stream", options, state)
    }

    fn reset(&mut self, context: &Context) -> Result<()> {
        ensure!(
            self.start() == 0,
            Unsupported,
            "a sampler that continues a cache cannot be reset; make another from that cache"
        );
        if let Some(prompt_schedule) = self.prompts_after_reset.take() {
            self.request.prompt_schedule = prompt_schedule;
        }
        (self.finished, self.blocks_begun, self.mid_block) = (0..0, 0, false);
        for branch in &mut self.branches {
            branch.text.forget();
            branch.kv_cache.iter_mut().try_for_each(|kv_cache| kv_cache.clear(context, &self.runner.network.config))?;
        }
        Ok(())
    }
}

impl rillet_sdk::Sampler for Sampler {
    fn step(&mut self, context: &Context) -> Result<Step> {
        ensure!(!self.is_done(), State, "the request has finished");
        self.cached_latents = None;
        let frames = self.next_block();
        if !self.mid_block {
            self.begin_block(context, frames.clone())?;
        }
        if frames.start >= self.first_generated && self.denoising.steps_left() > 0 {
            self.denoise(context, frames.clone())?;
            if self.denoising.steps_left() > 0 {
                return Ok(Step { steps_left: self.denoising.steps_left(), ..Step::default() });
            }
        }
        let result = self.result.slice(0, 0..frames.len());
        context.copy(&self.denoising.latent(), &result)?;
        (self.finished, self.mid_block) = (frames.clone(), false);
        context.check_finite(&result, c"the latents")?;
        let steps_left = if self.is_done() {
            0
        } else if frames.end < self.first_generated {
            1
        } else {
            self.denoising.schedule().steps()
        };
        Ok(Step { ready: Some(c"latents"), first: frames.start, count: frames.len(), steps_left, done: self.is_done() })
    }

    fn read(&mut self, context: &Context, name: &str) -> Result<Tensor> {
        if name == "cached_latents" {
            let unstepped = self.start() > 0 && self.finished.is_empty() && !self.mid_block;
            let Some(kv_cache) = self.branches[0].kv_cache.as_ref().filter(|_| unstepped) else {
                bail!(State, "only a stream that goes on from a `cache` has `cached_latents`, until its first step");
            };
            return Ok(self.cached_latents.insert(kv_cache.latest_latents(context)?).clone());
        }
        ensure!(!self.finished.is_empty(), State, "no latents are ready yet; step until `ready` is set");
        Ok(self.result.slice(0, 0..self.finished.len()))
    }

    fn update(&mut self, context: &Context, updates: &Map) -> Result<()> {
        let prompt = inputs::prompt(context, updates, &self.runner.network.config, POSITIVE)?;
        if prompt.is_none() && !updates.flag("cut") {
            return Ok(());
        }
        // A cut that an earlier update asked for still stands.
        let (Request { prompt_schedule, cut_prefix, .. }, block) = (&self.request, self.blocks_begun);
        let cut = updates.flag("cut") || (self.prompts_after_reset.is_some() && prompt_schedule.opens_with_cut(block));
        let has_prompt = prompt.is_some();
        let prompt_schedule = match (prompt, self.first_generated + block) {
            (Some(prompt), 0) => {
                PromptSchedule::constant(PromptSchedule::steered(0, prompt, false, cut_prefix).last_prompt().clone())
            }
            (Some(prompt), _) => PromptSchedule::steered(block, prompt, cut, cut_prefix),
            (None, 0) => return Ok(()),
            (None, _) => prompt_schedule.cut_at(block, cut_prefix),
        };
        self.check_prompts(&prompt_schedule)?;
        self.branches[0].text.prepare(context, &self.model, &prompt_schedule.at_block(self.blocks_begun).prompt)?;
        let replaced = std::mem::replace(&mut self.request.prompt_schedule, prompt_schedule);
        if has_prompt {
            self.prompts_after_reset =
                Some(PromptSchedule::constant(self.request.prompt_schedule.last_prompt().clone()));
        } else {
            self.prompts_after_reset.get_or_insert(replaced);
        }
        Ok(())
    }

    fn fork_cache(&mut self, context: &Context, name: &str) -> Result<Box<dyn Any + Send>> {
        let names = &CACHE_NAMES[..self.branches.iter().filter(|branch| branch.kv_cache.is_some()).count()];
        let index = names
            .iter()
            .position(|known| *known == name)
            .ok_or_else(|| unknown_name("cache", name, names.iter().copied()))?;
        if self.mid_block {
            bail!(State, "a cache can be forked only between blocks");
        }
        self.close_block(context)?;
        let mut kv_cache =
            self.branches[index].kv_cache.as_ref().expect("counted above").fork_for_all(context, index)?;
        // In a sampler the negative branch records the positive prompt, to know when to recache. An append needs the negative one.
        if let Some((_, negative)) = self.request.guidance.as_ref().filter(|_| index > 0 && kv_cache.prompt.is_some()) {
            kv_cache.prompt = Some(negative.clone());
        }
        Ok(Box::new(Cache::holding(&self.model, kv_cache)))
    }
}

impl Sampler {
    /// `start` is how many frames the KV caches have already seen.
    fn new(
        context: &Context,
        model: &Arc<Wan>,
        request: Request,
        schedule: Schedule,
        branches: Vec<(TextConditioning, Option<RollingKvCache>)>,
        start: usize,
    ) -> Result<Self> {
        let network = model.network(context)?;
        let shape = request.grid.shape(request.block, network.config.out_channels);
        let guidance = request.guidance.as_ref().map_or(Guidance::None, |(scale, _)| Guidance::ClassifierFree(*scale));
        let (longest, slots) =
            request.layout.as_ref().map_or((request.block, 0), |layout| (layout.longest_pass(), layout.rules.capacity));
        Ok(Self {
            model: model.clone(),
            branches: branches.into_iter().map(|(text, kv_cache)| Branch { text, kv_cache }).collect(),
            runner: Runner::new(context, network, request.grid, longest, slots, request.kept_channels)?,
            denoising: DenoisingLoop::new(context, schedule, guidance, &shape, request.seed)?,
            result: context.zeros(Dtype::F32, &shape)?,
            finished: start..start,
            first_generated: start + request.given_frames(),
            blocks_begun: 0,
            mid_block: false,
            prompts_after_reset: None,
            cached_latents: None,
            request,
        })
    }

    /// The latent frames of the cache that this sampler continues; 0 if it continues none.
    fn start(&self) -> usize {
        self.first_generated - self.request.given_frames()
    }

    /// The latent frames of the block that is under way, or else of the next one.
    fn next_block(&self) -> Range<usize> {
        self.finished.end..self.finished.end + self.request.block_at(self.finished.end)
    }

    fn is_done(&self) -> bool {
        self.request.length.is_some_and(|length| self.finished.end >= length)
    }

    /// Refuses prompts now that would fail in a later step.
    fn check_prompts(&self, prompt_schedule: &PromptSchedule) -> Result<()> {
        if prompt_schedule.needs_encoder()? {
            self.model.text_encoder.part.file()?;
        }
        let Some((layout, block)) = self.request.layout.as_ref().zip(prompt_schedule.first_cut()) else {
            return Ok(());
        };
        let before = block
            .checked_sub(1)
            .map_or(0, |later| self.request.block_at(self.first_generated) + later * self.request.block);
        layout.rules.check_cut(self.first_generated + before)
    }

    fn set_input(&self, context: &Context, latents: &Tensor, frames: Range<usize>) -> Result<()> {
        let conditioning = self.request.conditioning.as_ref().map(|all| all.slice(0, frames.clone()));
        self.runner.set_input(context, &latents.slice(0, 0..frames.len()), conditioning.as_ref())
    }

    /// Closes the latest finished block in the KV caches, under its own prompt, if it is still open.
    fn close_block(&mut self, context: &Context) -> Result<()> {
        let was_denoised = self.finished.start >= self.first_generated;
        let keep = if self.request.skip_clean_pass && was_denoised { BlockKv::LastStep } else { BlockKv::CleanPass };
        if self.branches.iter().any(|branch| branch.kv_cache.as_ref().is_some_and(|kv_cache| kv_cache.open)) {
            self.set_input(context, &self.result, self.finished.clone())?;
        }
        for Branch { text, kv_cache, .. } in &mut self.branches {
            if let Some(kv_cache) = kv_cache.as_mut().filter(|kv_cache| kv_cache.open) {
                kv_cache.close_block(context, &mut self.runner, &text.kv, keep)?;
            }
        }
        Ok(())
    }

    /// Sets the block's prompt, recaches if that is new, and starts the denoising loop from the block's noise or given
    /// latents.
    fn begin_block(&mut self, context: &Context, frames: Range<usize>) -> Result<()> {
        self.close_block(context)?;
        let generated = frames.start >= self.first_generated;
        let entry = self.request.prompt_schedule.at_block(self.blocks_begun).clone();
        let negative = self.request.guidance.as_ref().map(|(_, negative)| negative);
        for (branch, prompt) in self.branches.iter_mut().zip([&entry.prompt].into_iter().chain(negative)) {
            branch.text.set(context, &self.model, &self.runner.network, prompt)?;
            if let Some(kv_cache) = &mut branch.kv_cache {
                // The negative branch recaches whenever the positive one does, so it records the positive prompt.
                kv_cache.recache_on_new_prompt(context, &mut self.runner, &entry.prompt, &branch.text.kv)?;
            }
        }
        self.denoising.use_frames(frames.len());
        let start = match self.request.given.as_ref().filter(|_| !generated) {
            Some(given) => given.slice(0, frames.clone()),
            None => self.noise(context, self.request.noise.clone(), 0, frames.clone())?,
        };
        self.denoising.start(context, Some(&start))?;
        if self.request.length.is_none_or(|length| frames.end < length) {
            let next = self.request.prompt_schedule.at_block(self.blocks_begun + usize::from(generated));
            self.branches[0].text.prepare(context, &self.model, &next.prompt)?;
        }
        self.branches
            .iter_mut()
            .flat_map(|branch| &mut branch.kv_cache)
            .for_each(|kv_cache| kv_cache.open_block(frames.len(), entry.cut && generated));
        (self.mid_block, self.blocks_begun) = (true, self.blocks_begun + usize::from(generated));
        Ok(())
    }

    /// The caller's noise for these frames, or else the seed's.
    fn noise(&self, context: &Context, given: Option<Tensor>, draw: usize, frames: Range<usize>) -> Result<Tensor> {
        match given {
            Some(noise) => Ok(noise.slice(0, frames.start - self.first_generated..frames.end - self.first_generated)),
            None => normal_frames(context, self.request.seed, draw, frames.start, self.denoising.latent().shape()),
        }
    }

    /// Takes one denoising step of the block with these frames.
    fn denoise(&mut self, context: &Context, frames: Range<usize>) -> Result<()> {
        let _range = context.trace(c"denoising step");
        let (x, step) = (self.denoising.latent(), self.denoising.step_index());
        // In image-to-video, frame 0 is the image's clean latent at timestep 0 throughout.
        let first_latent = self.request.first_latent.clone().filter(|_| frames.start == 0);
        let hold_first_frame =
            || first_latent.as_ref().map_or(Ok(()), |latent| context.copy(latent, &x.slice(0, 0..1)));
        let mut timesteps = vec![self.denoising.timestep(); frames.len()];
        if first_latent.is_some() {
            timesteps[0] = 0.0;
        }
        hold_first_frame()?;
        self.set_input(context, &x, frames.clone())?;

        let (offset, scale) = self.request.offset_and_scale;
        let positions: Vec<f64> = frames.clone().map(|frame| (frame as f64 + offset) * scale).collect();
        self.denoising.predict(context, |Prediction { branch, velocity, .. }| {
            let Branch { text, kv_cache } = &mut self.branches[branch];
            match kv_cache {
                Some(kv_cache) => kv_cache.predict(context, &mut self.runner, &timesteps, &text.kv, &velocity),
                None => {
                    let keys = Keys::Own { positions: &positions, ranges: None };
                    self.runner.run(context, &timesteps, &text.kv, keys, Some(&velocity))
                }
            }
        })?;
        self.denoising.guide(context)?;
        let fresh_noise = || {
            let given = self.request.renoise.as_ref().map(|all| all.at(0, step));
            context.stage(&self.noise(context, given, step + 1, frames.clone())?, Dtype::F32)
        };
        let noise = self.denoising.schedule().adds_noise(step).then(fresh_noise).transpose()?;
        self.denoising.advance(context, noise.as_ref())?;
        hold_first_frame()
    }
}
