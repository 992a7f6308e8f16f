//! The loop over blocks and steps. A whole clip is one block with no cache.
//!
//! A block's clean pass waits for the next block's first step: its frames are out sooner, and the last needs none.

mod saving;

use crate::Wan;
use crate::cache::Cache;
use crate::inputs::{self, POSITIVE};
use crate::memory::Memory;
use crate::request::{self, Request};
use crate::runner::{Keys, Runner};
use crate::script::Script;
use crate::text::Conditioner;
use rillet_nn::diffusion::{DenoisingLoop, Guidance, Prediction, Schedule, normal_frames};
use rillet_nn::parallel::runs_branch;
use rillet_sdk::{Context, Dtype, Map, Object, Result, Saved, Step, Tensor, bail, cache_option, ensure, unknown_name};
use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

/// The options that give each guidance branch its cache.
const CACHE_NAMES: [&str; 2] = ["cache", "negative_cache"];

struct Branch {
    text: Conditioner,
    memory: Option<Memory>,
}

pub struct Sampler {
    model: Arc<Wan>,
    request: Request,
    runner: Runner,
    denoising: DenoisingLoop,
    /// The positive one, then the negative one if there is guidance.
    branches: Vec<Branch>,
    /// The latest finished block, and which frames those are.
    result: Tensor,
    finished: Range<usize>,
    /// The first frame that is generated, and how many blocks have been begun from there.
    first_generated: usize,
    blocks_begun: usize,
    /// Whether `denoising` holds a block that has been begun and not finished.
    mid_block: bool,
    /// The script that a reset returns to, once an update has changed the request's.
    script_after_reset: Option<Script>,
    /// The output `cached_latents`, from when it is read until the next step.
    cached_latents: Option<Tensor>,
}

impl Object for Sampler {
    type Model = Wan;

    fn create(context: &Context, model: &Arc<Wan>, task: &str, options: &Map) -> Result<Self> {
        let caches = CACHE_NAMES.map(|name| cache_option::<Cache>(options, name));
        let start = caches[0].map_or(0, |cache| cache.memory.window.frames);
        let schedule = request::schedule(options)?;
        let request = Request::read(context, model, task == "stream", options, &schedule, start)?;
        // The first prompts are encoded while the network loads.
        let mut texts = Vec::new();
        for prompt in
            [&request.script.cue(0).prompt].into_iter().chain(request.guidance.as_ref().map(|(_, negative)| negative))
        {
            let mut text = Conditioner::new(context, model.network_config()?)?;
            text.prepare(context, model, prompt)?;
            texts.push(text);
        }
        let network = model.network(context)?;

        let branch = |(index, text): (usize, Conditioner)| {
            let (name, cache) = (CACHE_NAMES[index], caches[index]);
            let memory = match (&request.layout, cache) {
                (Some(layout), Some(cache)) => Some(
                    cache.continued_by(context, layout, index).map_err(|error| error.within(format!("`{name}`")))?,
                ),
                (Some(layout), None) => {
                    Some(Memory::new(context, &network.config, layout.clone(), runs_branch(context, index))?)
                }
                (None, _) => None,
            };
            let seen = memory.as_ref().map_or(0, |memory| memory.window.frames);
            ensure!(
                seen == start,
                InvalidArgument,
                "with guidance, `cache` and `negative_cache` must hold the same frames"
            );
            Ok((text, memory))
        };
        let mut branches: Vec<_> = texts.into_iter().enumerate().map(branch).collect::<Result<_>>()?;
        let last_prompt = caches[0].and_then(|cache| cache.memory.prompt.clone());
        branches.iter_mut().flat_map(|(_, memory)| memory).for_each(|memory| memory.prompt = last_prompt.clone());
        let sampler = Self::new(context, model, request, schedule, branches, start)?;
        sampler.check_script(&sampler.request.script)?;
        if let Some((_, negative)) = &sampler.request.guidance {
            sampler.check_script(&Script::holding(negative.clone()))?;
        }
        Ok(sampler)
    }

    fn describe(&self) -> Map {
        let [height, width] = self.request.grid.0.map(|side| side * self.model.stride);
        let memory = self.branches[0].memory.as_ref().map(Memory::describe).unwrap_or_default();
        memory
            .with("width", width)
            .with("height", height)
            .with("latent_frames", self.finished.end)
            .with("first_pixel_frame", inputs::pixel_frames(self.start()))
            .with("total_latent_frames", self.request.length)
            .with("timesteps", self.denoising.schedule().timesteps())
            .with("prompt", self.request.script.cue(self.blocks_begun.saturating_sub(1)).prompt.text())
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
        if let Some(script) = self.script_after_reset.take() {
            self.request.script = script;
        }
        (self.finished, self.blocks_begun, self.mid_block) = (0..0, 0, false);
        for branch in &mut self.branches {
            branch.text.forget();
            branch.memory.iter_mut().try_for_each(|memory| memory.clear(context, &self.runner.network.config))?;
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
            let Some(memory) = self.branches[0].memory.as_ref().filter(|_| unstepped) else {
                bail!(State, "only a stream that goes on from a `cache` has `cached_latents`, until its first step");
            };
            return Ok(self.cached_latents.insert(memory.latest_latents(context)?).clone());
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
        let (Request { script, cut_prefix, .. }, block) = (&self.request, self.blocks_begun);
        let cut = updates.flag("cut") || (self.script_after_reset.is_some() && script.opens_with_cut(block));
        let has_prompt = prompt.is_some();
        let script = match (prompt, self.first_generated + block) {
            (Some(prompt), 0) => Script::holding(Script::steered(0, prompt, false, cut_prefix).last_prompt().clone()),
            (Some(prompt), _) => Script::steered(block, prompt, cut, cut_prefix),
            (None, 0) => return Ok(()),
            (None, _) => script.cut_at(block, cut_prefix),
        };
        self.check_script(&script)?;
        self.branches[0].text.prepare(context, &self.model, &script.cue(self.blocks_begun).prompt)?;
        let replaced = std::mem::replace(&mut self.request.script, script);
        if has_prompt {
            self.script_after_reset = Some(Script::holding(self.request.script.last_prompt().clone()));
        } else {
            self.script_after_reset.get_or_insert(replaced);
        }
        Ok(())
    }

    fn fork_cache(&mut self, context: &Context, name: &str) -> Result<Box<dyn Any + Send>> {
        let names = &CACHE_NAMES[..self.branches.iter().filter(|branch| branch.memory.is_some()).count()];
        let index = names
            .iter()
            .position(|known| *known == name)
            .ok_or_else(|| unknown_name("cache", name, names.iter().copied()))?;
        if self.mid_block {
            bail!(State, "a cache can be forked only between blocks");
        }
        self.close_block(context)?;
        let mut memory = self.branches[index].memory.as_ref().expect("counted above").fork_for_all(context, index)?;
        // Here the negative branch follows the positive prompt, but an append goes on under the cache's own.
        if let Some((_, negative)) = self.request.guidance.as_ref().filter(|_| index > 0 && memory.prompt.is_some()) {
            memory.prompt = Some(negative.clone());
        }
        Ok(Box::new(Cache::holding(&self.model, memory)))
    }
}

impl Sampler {
    /// `start` is how many frames the memories have seen.
    fn new(
        context: &Context,
        model: &Arc<Wan>,
        request: Request,
        schedule: Schedule,
        branches: Vec<(Conditioner, Option<Memory>)>,
        start: usize,
    ) -> Result<Self> {
        let network = model.network(context)?;
        let shape = request.grid.shape(request.block, network.config.out_channels);
        let guidance = request.guidance.as_ref().map_or(Guidance::None, |(scale, _)| Guidance::ClassifierFree(*scale));
        let (longest, slots) =
            request.layout.as_ref().map_or((request.block, 0), |layout| (layout.longest_pass(), layout.rules.capacity));
        Ok(Self {
            model: model.clone(),
            branches: branches.into_iter().map(|(text, memory)| Branch { text, memory }).collect(),
            runner: Runner::new(context, network, request.grid, longest, slots, request.kept_channels)?,
            denoising: DenoisingLoop::new(context, schedule, guidance, &shape, request.seed)?,
            result: context.zeros(Dtype::F32, &shape)?,
            finished: start..start,
            first_generated: start + request.given_frames(),
            blocks_begun: 0,
            mid_block: false,
            script_after_reset: None,
            cached_latents: None,
            request,
        })
    }

    /// The latent frames of the cache that it goes on from.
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

    /// Refuses now what would fail in a later step.
    fn check_script(&self, script: &Script) -> Result<()> {
        if script.needs_encoder()? {
            self.model.text_encoder.part.file()?;
        }
        let Some((layout, block)) = self.request.layout.as_ref().zip(script.first_cut()) else { return Ok(()) };
        let before = block
            .checked_sub(1)
            .map_or(0, |later| self.request.block_at(self.first_generated) + later * self.request.block);
        layout.rules.check_cut(self.first_generated + before)
    }

    fn set_input(&self, context: &Context, latents: &Tensor, frames: Range<usize>) -> Result<()> {
        let conditioning = self.request.conditioning.as_ref().map(|all| all.slice(0, frames.clone()));
        self.runner.set_input(context, &latents.slice(0, 0..frames.len()), conditioning.as_ref())
    }

    /// Gives the latest finished block its clean pass, under its own prompt, if it has had none.
    fn close_block(&mut self, context: &Context) -> Result<()> {
        if self.branches.iter().any(|branch| branch.memory.as_ref().is_some_and(|memory| memory.open)) {
            self.set_input(context, &self.result, self.finished.clone())?;
        }
        for Branch { text, memory, .. } in &mut self.branches {
            if let Some(memory) = memory.as_mut().filter(|memory| memory.open) {
                memory.close_block(context, &mut self.runner, &text.text)?;
            }
        }
        Ok(())
    }

    fn begin_block(&mut self, context: &Context, frames: Range<usize>) -> Result<()> {
        self.close_block(context)?;
        let generated = frames.start >= self.first_generated;
        let cue = self.request.script.cue(self.blocks_begun).clone();
        let negative = self.request.guidance.as_ref().map(|(_, negative)| negative);
        for (branch, prompt) in self.branches.iter_mut().zip([&cue.prompt].into_iter().chain(negative)) {
            branch.text.set(context, &self.model, &self.runner.network, prompt)?;
            if let Some(memory) = &mut branch.memory {
                // The negative branch is rebuilt whenever the positive one is, so it follows the positive prompt.
                memory.follow_prompt(context, &mut self.runner, &cue.prompt, &branch.text.text)?;
            }
        }
        self.denoising.use_frames(frames.len());
        let start = match self.request.given.as_ref().filter(|_| !generated) {
            Some(given) => given.slice(0, frames.clone()),
            None => self.noise(context, self.request.noise.clone(), 0, frames.clone())?,
        };
        self.denoising.start(context, Some(&start))?;
        if self.request.length.is_none_or(|length| frames.end < length) {
            let next = self.request.script.cue(self.blocks_begun + usize::from(generated));
            self.branches[0].text.prepare(context, &self.model, &next.prompt)?;
        }
        self.branches
            .iter_mut()
            .flat_map(|branch| &mut branch.memory)
            .for_each(|memory| memory.open_block(frames.len(), cue.cut && generated));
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
            let Branch { text, memory } = &mut self.branches[branch];
            match memory {
                Some(memory) => memory.predict(context, &mut self.runner, &timesteps, &text.text, &velocity),
                None => {
                    let keys = Keys::Own { positions: &positions, ranges: None };
                    self.runner.run(context, &timesteps, &text.text, keys, Some(&velocity))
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
