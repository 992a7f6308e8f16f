//! A request: a reply, an image or a video.

use crate::Lance;
use crate::cache::Cache;
use crate::config::LATENT;
use crate::conversation::Conversation;
use crate::prefill::prefill;
use crate::sequence::{Sequence, Target, Task};
use crate::variant::{Variant, Workload};
use rillet_nn::llm::{DenoisingGraph, KvContext, Sampling, TokenDecoder, check_forced_tokens, warn_unused};
use rillet_nn::mot::{
    Branch, Denoiser, DenoiserSetup, Generation, Guidance, MotModel, Reply, TextGenerator, Understanding, read_schedule,
};
use rillet_nn::wan_vae::pixel_frames;
use rillet_nn::{MemoryPlan, given_or_normal};
use rillet_sdk::{Context, Map, Object, Result, Saved, Step, Tensor, ensure, unknown_name};
use std::any::Any;
use std::sync::Arc;

pub struct Sampler {
    model: Arc<Lance>,
    variant: Arc<Variant>,
    task: String,
    conversation: Conversation,
    /// The conditional branch's context, and with guidance the one without the prompt.
    contexts: Vec<KvContext>,
    work: Work,
    /// One for each of the model's variants, since they also run the batches in which this sampler comes first.
    passes: Vec<Passes>,
    plan: MemoryPlan,
    /// Held so that the weights stay where the sampler's graphs and queued steps read them.
    _weights: (Arc<Understanding>, Option<Arc<Generation>>),
}

/// The buffers and CUDA graphs of one variant's forward passes.
#[derive(Default)]
struct Passes {
    token_decoder: Option<TokenDecoder>,
    denoising_graph: DenoisingGraph,
}

impl Passes {
    /// Gives each reply its next token. The replies' samplers must run on `variant`.
    fn decode(&mut self, context: &Context, variant: &Variant, replies: &mut [Reply]) -> Result<()> {
        let candidates = variant.known_ids()?;
        let token_decoder = self.token_decoder.get_or_insert_with(|| TokenDecoder::among_first(candidates));
        // SAFETY: the decoder serves one variant, and each reply's sampler holds that network for as long as its context.
        unsafe { TextGenerator::predict(context, variant, token_decoder, replies) }
    }

    fn graphs_recorded(&self) -> usize {
        self.token_decoder.as_ref().map_or(0, TokenDecoder::graphs_recorded) + self.denoising_graph.graphs_recorded()
    }
}

enum Work {
    Text(Box<Writing>),
    Latents(Box<Denoiser>, Target),
}

struct Writing {
    generator: TextGenerator,
    /// The length of the context before the reply, and the position of the first token that is fed.
    prompt_tokens: usize,
    position: usize,
}

impl Writing {
    fn new(variant: &Variant, sequence: &mut Sequence, options: &Map) -> Result<Self> {
        let (candidates, [_, end]) = (variant.known_ids()?, variant.vocabulary()?.text_delimiters()?);
        let (sampling, max_tokens) = (Sampling::read(options, candidates)?, options.need("max_tokens", Map::count)?);
        let generator = TextGenerator::new(sampling, max_tokens, [sequence.pop_token(), end]);
        Ok(Self { generator, prompt_tokens: sequence.token_count(), position: sequence.position })
    }

    fn reply<'a>(&'a mut self, kv: &'a mut KvContext) -> Reply<'a> {
        let position = self.position + self.generator.transcript.tokens.len();
        Reply { generator: &mut self.generator, kv, position }
    }
}

fn branches<'a>(contexts: &'a [KvContext], target: &Target) -> Vec<Branch<'a>> {
    contexts.iter().zip(target.positions).map(|(kv, position)| Branch { kv, position }).collect()
}

/// In a video from an image, that image's latent replaces the first frame's noise and is frozen.
fn new_denoiser(
    context: &Context,
    variant: &Variant,
    sequence: &Sequence,
    target: &Target,
    options: &Map,
    saved: Option<Saved>,
) -> Result<Denoiser> {
    let (grid, mut options) = (target.grid, saved.map_or(options.clone(), |state| state.over(options, &["noise"])));
    if let Some(image) = sequence.first_frame {
        let frozen = 0..grid.tokens() / grid.0[0];
        if saved.is_none() {
            let (seed, shape) = (options.need("seed", Map::int)?, [grid.tokens(), LATENT.token_width()]);
            let noise = given_or_normal(context, options.tensor("noise"), seed, 0, &shape)?;
            context.copy(&image.encode(context, &*variant.encoder(context)?)?, &noise.slice(0, frozen.clone()))?;
            options.set("noise", noise);
        }
        options.set("frozen", frozen.collect::<Vec<_>>());
    }
    let schedule = read_schedule(&options, options.need("steps", Map::count)?)?;
    let denoiser =
        Denoiser::new(context, variant, DenoiserSetup { latent: LATENT, grid, schedule, step_cache: None }, &options)?;
    denoiser.embed_delimiters(context, variant)?;
    match saved {
        Some(state) => denoiser.restore(context, state),
        None => Ok(denoiser),
    }
}

/// Checks a new request's options against one another.
fn check(context: &Context, task: Task, sequence: &Sequence, options: &Map) -> Result<()> {
    if task == Task::Text {
        return check_forced_tokens(options, "max_tokens");
    }
    if Guidance::read(options)?.branches() == 1 {
        warn_unused(context, options, &["cfg_interval", "renorm", "renorm_min"], "while `cfg_text_scale` is 1 or less");
    }
    sequence.warn_of_sizes(context, options);
    Guidance::check_interval(options)
}

impl Sampler {
    /// Starts a request, or continues the `saved` one.
    fn start(
        context: &Context,
        model: &Arc<Lance>,
        name: &str,
        options: &Map,
        mut conversation: Conversation,
        saved: Option<Saved>,
    ) -> Result<Self> {
        let (task, seed) = (Task::named(name), options.need("seed", Map::int)?);
        if task != Task::Text && conversation.settings.get("vae_seed").is_none() {
            // A cache that is forked from the request then has the same latents.
            conversation.settings.set("vae_seed", seed);
        }
        let variant = model.variant(task.involves_video(&conversation));
        let mut sequence = Sequence::new(variant, task, &conversation)?.closed()?;
        if saved.is_none() {
            check(context, task, &sequence, options)?;
        }
        let target = (task != Task::Text).then(|| sequence.target(options)).transpose()?;
        let count = if target.is_some() { Guidance::read(options)?.branches() } else { 1 };
        let grid = target.as_ref().map(|target| target.grid);
        let plan = variant
            .reserve_memory(context, Workload { context_tokens: sequence.token_count(), grid, branches: count })?;
        let weights = (variant.network(context)?, grid.map(|_| variant.generation(context)).transpose()?);

        let progress = saved.map(|state| state.part("progress")).transpose()?;
        let work = match target {
            Some(target) => {
                Work::Latents(new_denoiser(context, variant, &sequence, &target, options, progress)?.into(), target)
            }
            None => {
                let mut writing = Writing::new(variant, &mut sequence, options)?;
                progress.map_or(Ok(()), |state| writing.generator.restore(variant.known_ids()?, state))?;
                Work::Text(writing.into())
            }
        };
        let contexts = if let Some(state) = saved {
            let restore = |part| KvContext::restore(context, variant.llm().kv_layout(), part);
            let contexts = state.parts("contexts").into_iter().map(restore).collect::<Result<Vec<_>>>()?;
            state.check("contexts", contexts.len() == count && contexts[0].token_count() >= sequence.token_count())?;
            contexts
        } else {
            let earlier = context.cache_option::<Cache>(options, "context")?.and_then(|cache| cache.kv_of(variant));
            let salt = conversation.settings.text("cache_salt");
            let main = prefill(context, variant, &sequence.blocks, earlier, salt)?;
            let no_text = (count > 1).then(|| prefill(context, variant, &sequence.without_prompt(), Some(&main), salt));
            [Ok(main)].into_iter().chain(no_text).collect::<Result<_>>()?
        };
        let passes = model.variants.iter().map(|_| Passes::default()).collect();
        let (model, variant) = (model.clone(), variant.clone());
        Ok(Self {
            model,
            variant,
            task: name.to_owned(),
            conversation,
            contexts,
            work,
            passes,
            plan,
            _weights: weights,
        })
    }

    /// Does the shared part of the next steps of those samplers that run on the model's variant of this index.
    fn predict(context: &Context, model: &Lance, index: usize, samplers: &mut [&mut Self]) -> Result<()> {
        let (variant, mut replies, mut latents, mut leader) = (&model.variants[index], Vec::new(), Vec::new(), None);
        for Self { variant: own, contexts, work, passes, .. } in samplers.iter_mut().map(|sampler| &mut **sampler) {
            leader.get_or_insert(&mut passes[index]);
            match work {
                _ if !Arc::ptr_eq(own, variant) => {}
                // One that is at its limit fails in its own step.
                Work::Text(writing) => {
                    if !writing.generator.is_done() && TextGenerator::check_capacity(&**variant, &contexts[0]).is_ok() {
                        replies.push(writing.reply(&mut contexts[0]));
                    }
                }
                Work::Latents(denoiser, target) => latents.push((&mut **denoiser, branches(contexts, target))),
            }
        }
        let passes = leader.expect("a batch has a sampler");
        // Decoding waits for the device, so it goes before the denoising is queued.
        if !replies.is_empty() {
            passes.decode(context, variant, &mut replies)?;
        }
        // SAFETY: each sampler holds its variant's weights for as long as its contexts.
        unsafe { Denoiser::predict(context, &**variant, &mut passes.denoising_graph, latents) }
    }
}

impl Object for Sampler {
    type Model = Lance;

    fn create(context: &Context, model: &Arc<Lance>, task: &str, options: &Map) -> Result<Self> {
        let earlier = context.cache_option::<Cache>(options, "context")?.map(|cache| cache.conversation.clone());
        let conversation = earlier.unwrap_or_default().with_request(context, model, options)?;
        let sampler = Self::start(context, model, task, options, conversation, None)?;
        match &sampler.work {
            Work::Text(_) => TextGenerator::check_capacity(&*sampler.variant, &sampler.contexts[0])?,
            Work::Latents(denoiser, _) if sampler.contexts.len() > 1 && !denoiser.is_ever_guided() => {
                context.warn("no step's time lies within `cfg_interval`, so the result has no guidance");
            }
            Work::Latents(..) => {}
        }
        Ok(sampler)
    }

    fn describe(&self) -> Map {
        let description = Map::new()
            .with("weights", self.variant.path())
            .with("context_tokens", self.contexts.iter().map(KvContext::token_count).collect::<Vec<_>>())
            .with("graphs", self.passes.iter().map(Passes::graphs_recorded).sum::<usize>())
            .with("plan", self.plan.describe());
        match &self.work {
            Work::Text(writing) => description
                .with("prompt_tokens", writing.prompt_tokens + 1)
                .with("finish_reason", writing.generator.finish_reason()),
            Work::Latents(denoiser, Target { grid, .. }) => denoiser
                .describe(description.with("pixel_frames", (self.task == "video").then(|| pixel_frames(grid.0[0])))),
        }
    }

    fn save(&self, _context: &Context) -> Result<Map> {
        let progress = match &self.work {
            Work::Text(writing) => writing.generator.save()?,
            Work::Latents(denoiser, _) => denoiser.save(),
        };
        let state = Map::new().with("conversation", self.conversation.save()?).with("progress", progress);
        Ok(state.with("contexts", self.contexts.iter().map(KvContext::save).collect::<Vec<_>>()))
    }

    fn restore(context: &Context, model: &Arc<Lance>, task: &str, options: &Map, state: Saved) -> Result<Self> {
        let conversation = Conversation::restore(context, model, state.part("conversation")?)?;
        Self::start(context, model, task, options, conversation, Some(state))
    }

    fn reset(&mut self, context: &Context) -> Result<()> {
        match &mut self.work {
            Work::Text(writing) => {
                self.contexts[0].rewind(writing.prompt_tokens);
                writing.generator.reset();
                Ok(())
            }
            Work::Latents(denoiser, _) => denoiser.reset(context),
        }
    }
}

impl rillet_sdk::Sampler for Sampler {
    fn step(&mut self, context: &Context) -> Result<Step> {
        let index = self.model.variants.iter().position(|variant| Arc::ptr_eq(variant, &self.variant));
        let (variant, passes) = (&*self.variant, &mut self.passes[index.expect("the variant is the model's")]);
        match &mut self.work {
            Work::Text(writing) => {
                ensure!(!writing.generator.is_done(), State, "the request has finished");
                if writing.generator.decoded.is_none() {
                    passes.decode(context, variant, &mut [writing.reply(&mut self.contexts[0])])?;
                }
                writing.generator.advance(variant, &mut self.contexts[0])
            }
            Work::Latents(denoiser, target) => {
                ensure!(denoiser.updates_left() > 0, State, "the request has finished");
                // SAFETY: this sampler holds its variant's weights for as long as its contexts.
                unsafe {
                    denoiser.step(context, variant, &mut passes.denoising_graph, &branches(&self.contexts, target))
                }
            }
        }
    }

    fn prepare_batch(context: &Context, samplers: &mut [&mut Self]) -> Result<()> {
        let model = samplers[0].model.clone();
        (0..model.variants.len()).try_for_each(|index| Self::predict(context, &model, index, samplers))
    }

    fn read(&mut self, context: &Context, name: &str) -> Result<Tensor> {
        match &self.work {
            Work::Text(writing) => writing.generator.transcript.read(name).expect("the core has checked the name"),
            Work::Latents(denoiser, _) => denoiser.read(context, name),
        }
    }

    fn fork_cache(&mut self, context: &Context, name: &str) -> Result<Box<dyn Any + Send>> {
        if name != "context" {
            return Err(unknown_name("cache", name, ["context"]));
        }
        let mut conversation = self.conversation.clone();
        // A reply becomes a whole turn, so that a conversation can go on from it.
        if let Work::Text(writing) = &self.work
            && !writing.generator.transcript.tokens.is_empty()
        {
            let (vocabulary, tokens) = (self.variant.vocabulary()?, &writing.generator.transcript.tokens);
            conversation
                .push_reply(vocabulary, tokens.strip_suffix(&vocabulary.text_delimiters()?[1..]).unwrap_or(tokens))?;
        }
        Ok(Box::new(Cache::build(context, &self.model, &self.task, conversation, |_| self.contexts.first())?))
    }
}
