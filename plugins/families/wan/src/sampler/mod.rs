//! The tasks `stream` and `generate`: the loop over blocks of frames. A whole clip is one block with no KV cache.
//!
//! After a block is denoised, a clean pass over its result stores its keys and values. That pass is put off until the
//! next block's first step, so that the block's frames are out sooner and the last block needs none. With
//! `skip_clean_pass`, the cache keeps the keys and values of the block's last step instead.

mod blocks;
mod description;
mod saving;
mod updates;

use crate::Wan;
use crate::cache::Cache;
use crate::kv_cache::RollingKvCache;
use crate::live_input::{Feed, Input};
use crate::network::Network;
use crate::prompts::{Blend, Prompt, PromptChange, Steering};
use crate::request::{BlockSteps, Controls, Request};
use crate::runner::Runner;
use crate::text::{Embeddings, TextConditioning};
use rillet_nn::MemoryPlan;
use rillet_nn::diffusion::DenoisingLoop;
use rillet_nn::parallel::runs_branch;
use rillet_nn::step_cache::StepCache;
use rillet_sdk::{Context, Dtype, Map, Object, Result, Saved, Step, Tensor, bail, ensure, error, unknown_name};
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

/// What a block hands on to the next. A restart goes back to what it was before the block.
#[derive(Clone)]
struct Course {
    steering: Steering,
    /// The latest block's prompt.
    blend: Option<Blend>,
    /// The noise level that the latest block started from, if it had a `video`.
    strength: Option<f64>,
}

/// Controls, with the network that has their `lora_strengths`.
#[derive(Clone)]
struct Setting {
    controls: Controls,
    network: Arc<Network>,
}

pub struct Sampler {
    model: Arc<Wan>,
    request: Request,
    runner: Runner,
    denoising: DenoisingLoop,
    /// The positive branch, and then the negative one if there is guidance. A branch that guidance no longer needs stays until the block
    /// is finished, since a restart may want it back.
    branches: Vec<Branch>,
    /// The memory of a negative branch that an update has asked for.
    guidance_plan: Option<MemoryPlan>,
    /// The controls of the latest block, and those of the next.
    controls: Controls,
    next: Setting,
    /// The low-noise expert, if `next` has the high-noise one.
    low_noise: Option<Arc<Network>>,
    /// A whole clip's step cache, and whether each step so far has skipped layers.
    step_cache: Option<StepCache>,
    reused: Vec<i64>,
    /// The latest block's steps.
    steps: BlockSteps,
    course: Course,
    /// From the start of a block to its finish: the course that a restart of it takes, with every update since.
    before_block: Option<Course>,
    /// The inputs that are on, in the order of `Input::ALL`.
    feeds: [Option<Feed>; 2],
    /// The latents of the latest finished block, and their frame numbers.
    result: Tensor,
    finished: Range<usize>,
    /// The latest step's estimate of the block under way.
    preview: Option<Tensor>,
    /// The latents of the latest block's `video`.
    source: Option<Tensor>,
    /// The first frame that is generated, and how many blocks have been begun from there.
    first_generated: usize,
    blocks_begun: usize,
    /// Whether `denoising` holds a block that has been begun and not finished.
    mid_block: bool,
    /// An output that was made for one read, until the next step.
    lent: Option<Tensor>,
}

impl Object for Sampler {
    type Model = Wan;

    fn create(context: &Context, model: &Arc<Wan>, task: &str, options: &Map) -> Result<Self> {
        let [positive, negative] = CACHE_NAMES.map(|name| context.cache_option::<Cache>(options, name));
        let caches = [positive?, negative?];
        let start = caches[0].map_or(0, |cache| cache.kv_cache.window.frames);
        let given_prompts = PromptChange::read(context, options, model.network_config()?)?;
        let steering = Steering::new(&given_prompts, options.text("scene_cut_prefix").unwrap_or_default(), start > 0)?;
        let request = Request::read(context, model, task == "stream", options, start)?;
        if request.layout.is_none() && steering.needs_encoder()? {
            model.offload_text_encoder(context)?;
        }
        // The first prompts are encoded while the network loads.
        let mut embeddings = vec![Embeddings::default()];
        embeddings[0].prepare(context, model, steering.prompts_for(0))?;
        if request.controls.guidance().branches() > 1 {
            embeddings.push(Embeddings::default());
            embeddings[1].prepare(context, model, std::slice::from_ref(&request.negative))?;
        }
        let controls = request.controls.clone();
        let mut sampler = Self::new(context, model, request, steering, controls, start)?;

        let last_prompt = caches[0].and_then(|cache| cache.kv_cache.prompt.clone());
        for (index, embeddings) in embeddings.into_iter().enumerate() {
            let (name, config) = (CACHE_NAMES[index], &sampler.runner.network.config);
            let mut kv_cache = match (&sampler.request.layout, caches[index]) {
                (Some(layout), Some(cache)) => Some(
                    cache.continued_by(context, layout, index).map_err(|error| error.within(format!("`{name}`")))?,
                ),
                (Some(layout), None) => {
                    Some(RollingKvCache::new(context, config, layout.clone(), runs_branch(context, index))?)
                }
                (None, _) => None,
            };
            let seen = kv_cache.as_ref().map_or(0, |kv_cache| kv_cache.window.frames);
            ensure!(
                seen == start,
                InvalidArgument,
                "with guidance, `cache` and `negative_cache` must hold the same frames"
            );
            kv_cache.iter_mut().for_each(|kv_cache| kv_cache.prompt = last_prompt.clone());
            sampler
                .branches
                .push(Branch { text: TextConditioning::new(context, &sampler.runner, embeddings)?, kv_cache });
        }
        sampler.check_prompts(&sampler.course.steering)?;
        sampler.check_negative_prompt(&sampler.controls)?;
        if sampler.request.layout.is_none() {
            return Ok(sampler);
        }
        let inputs = sampler.read_inputs(context, options)?;
        sampler.take_inputs(context, inputs).map(|()| sampler)
    }

    fn describe(&self) -> Map {
        description::describe(self)
    }

    fn save(&self, _context: &Context) -> Result<Map> {
        saving::save(self)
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
        self.course.steering.reset();
        self.reused.clear();
        (self.course.blend, self.course.strength, self.before_block) = (None, None, None);
        (self.finished, self.blocks_begun, self.mid_block) = (0..0, 0, false);
        for input in Input::ALL {
            self.feeds[input as usize] = self.feed(input).map(|_| self.new_feed(input)).transpose()?;
        }
        // A new store may have the address and the generation of the old one.
        self.runner.forget_graphs();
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
        self.lent = None;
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
        self.finish_block(context, frames.clone())?;
        let steps_left = if self.is_done() {
            0
        } else if frames.end < self.first_generated {
            1
        } else {
            let strength = self.feed(Input::Video).map(|_| self.next.controls.strength);
            self.request.step_rules.of_block(&self.next.controls, self.blocks_begun == 0, strength).schedule.steps()
        };
        let count = frames.len() - self.request.clip.references;
        Ok(Step { ready: Some(c"latents"), first: frames.start, count, steps_left, done: self.is_done() })
    }

    fn read(&mut self, context: &Context, name: &str) -> Result<Tensor> {
        let references = self.request.clip.references;
        let frames = 0..if self.mid_block { self.next_block().len() } else { self.finished.len() };
        let lacks = |what: &str| error!(State, "the latest block has no {what}");
        match name {
            "cached_latents" => {
                let unstepped =
                    self.start() > 0 && self.finished.is_empty() && self.before_block.is_none() && !self.mid_block;
                let Some(kv_cache) = self.branches[0].kv_cache.as_ref().filter(|_| unstepped) else {
                    bail!(
                        State,
                        "only a stream that goes on from a `cache` has `cached_latents`, until its first step"
                    );
                };
                Ok(self.lent.insert(kv_cache.latest_latents(context)?).clone())
            }
            "preview" if self.mid_block => {
                let preview = self.preview.as_ref().filter(|_| self.denoising.step_index() > 0);
                Ok(preview.ok_or_else(|| lacks("preview until its next step"))?.slice(0, references..frames.end))
            }
            "reused" => {
                ensure!(self.step_cache.is_some(), State, "`reused` needs the option `cache`");
                Ok(self.lent.insert(Tensor::from_vec(self.reused.clone(), Dtype::I64, &[self.reused.len()])).clone())
            }
            "video_latents" => {
                let source = self.source.as_ref().filter(|_| self.course.strength.is_some());
                Ok(source.ok_or_else(|| lacks("`video`"))?.slice(0, frames))
            }
            "control" => Ok(self.runner.control().ok_or_else(|| lacks("`control_video`"))?.slice(0, frames)),
            "prompt_embeds" => {
                let (_, embeddings) = self.branches[0].text.prompt().ok_or_else(|| lacks("prompt yet"))?;
                Ok(self.lent.insert(context.to_host(embeddings, Dtype::F32)?).clone())
            }
            _ => {
                ensure!(!self.finished.is_empty(), State, "no latents are ready yet; step until `ready` is set");
                Ok(self.result.slice(0, references..self.finished.len()))
            }
        }
    }

    fn update(&mut self, context: &Context, updates: &Map) -> Result<()> {
        self.apply_updates(context, updates)
    }

    fn fork_cache(&mut self, context: &Context, name: &str) -> Result<Box<dyn Any + Send>> {
        let names = &CACHE_NAMES[..self.branches.iter().filter(|branch| branch.kv_cache.is_some()).count()];
        let index = names
            .iter()
            .position(|known| *known == name)
            .ok_or_else(|| unknown_name("cache", name, names.iter().copied()))?;
        // A restarted block has overwritten the frames that it evicts.
        if self.mid_block || self.before_block.is_some() {
            bail!(State, "a cache can be forked only between blocks");
        }
        self.close_block(context)?;
        let mut kv_cache =
            self.branches[index].kv_cache.as_ref().expect("counted above").fork_for_all(context, index)?;
        // In a sampler the negative branch records the positive prompt, to know when to recache. An append needs the negative one.
        if index > 0 && kv_cache.prompt.is_some() {
            kv_cache.prompt = Some(self.request.negative.clone());
        }
        Ok(Box::new(Cache::holding(&self.model, kv_cache)))
    }
}

impl Sampler {
    /// A sampler with no branches yet. `start` is how many frames the KV caches have already seen.
    fn new(
        context: &Context,
        model: &Arc<Wan>,
        request: Request,
        steering: Steering,
        controls: Controls,
        start: usize,
    ) -> Result<Self> {
        let network = model.network_with_strengths(context, &controls.lora_strengths)?;
        let shape = request.grid.shape(request.block, network.config.out_channels);
        let (longest, slots) =
            request.layout.as_ref().map_or((request.block, 0), |layout| (layout.longest_pass(), layout.rules.capacity));
        let mut runner = Runner::new(context, network.clone(), request.grid, longest, slots, request.kept_channels)?;
        runner.image_tokens = request.clip.image_tokens.clone();
        if let Some(vace) = model.vace(context)? {
            runner.add_vace(context, vace, request.block)?;
        }
        let steps = request.step_rules.of_block(&controls, true, None);
        Ok(Self {
            model: model.clone(),
            runner,
            denoising: DenoisingLoop::new(context, steps.schedule.clone(), controls.guidance(), &shape, controls.seed)?,
            branches: Vec::new(),
            guidance_plan: None,
            low_noise: model.low_noise_network(context)?,
            step_cache: request.step_cache.clone(),
            reused: Vec::new(),
            next: Setting { controls: controls.clone(), network },
            controls,
            steps,
            course: Course { steering, blend: None, strength: None },
            before_block: None,
            feeds: [None, None],
            result: context.zeros(Dtype::F32, &shape)?,
            finished: start..start,
            preview: None,
            source: None,
            first_generated: start + request.given_frames(),
            blocks_begun: 0,
            mid_block: false,
            lent: None,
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

    /// The size of the next block to begin, and the latent frames from there to the end, if there is one.
    fn blocks_to_come(&self) -> (usize, Option<usize>) {
        let first = if self.mid_block { self.next_block().end } else { self.finished.end };
        let left = self.request.length.map(|length| length.saturating_sub(first));
        (self.request.block_at(first).min(left.unwrap_or(usize::MAX)), left)
    }

    fn is_done(&self) -> bool {
        self.request.length.is_some_and(|length| self.finished.end >= length)
    }

    fn feed(&self, input: Input) -> Option<&Feed> {
        self.feeds[input as usize].as_ref()
    }

    fn new_feed(&self, input: Input) -> Result<Feed> {
        ensure!(
            !self.request.starts_from_frames(),
            InvalidArgument,
            "a stream that starts from `image` or `initial_latents` takes no `{}`",
            input.frames_name()
        );
        Feed::new(&self.model, input, self.request.work, self.blocks_to_come().0.max(1))
    }

    /// Refuses prompts now that would fail in a later step.
    fn check_prompts(&self, steering: &Steering) -> Result<()> {
        if steering.needs_encoder()? {
            self.model.text_encoder.part.file()?;
        }
        let Some((layout, block)) = self.request.layout.as_ref().zip(steering.script.first_cut()) else {
            return Ok(());
        };
        let before = block
            .checked_sub(1)
            .map_or(0, |later| self.request.block_at(self.first_generated) + later * self.request.block);
        layout.rules.check_cut(self.first_generated + before)
    }

    fn check_negative_prompt(&self, controls: &Controls) -> Result<()> {
        if let (Prompt::Text(text), true) = (&self.request.negative, controls.guidance().branches() > 1) {
            rillet_nn::umt5::Umt5::check_length(text)?;
            self.model.text_encoder.part.file()?;
        }
        Ok(())
    }
}
