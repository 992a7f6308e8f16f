//! A request: a reply, an image, or a thought and then an image.

use crate::Bagel;
use crate::branches::Branches;
use crate::cache::Cache;
use crate::cached_context::CachedContext;
use crate::denoising;
use crate::items::Preprocessor;
use crate::model::Workload;
use crate::prefill::{PrefixCache, append_ids};
use crate::request::Request;
use rillet_nn::MemoryPlan;
use rillet_nn::llm::{ControlTokens, DenoisingGraph, Sampling, TokenDecoder};
use rillet_nn::mot::{Denoiser, Generation, MotModel, Reply, TextGenerator, Understanding};
use rillet_sdk::{Context, Map, Object, Result, Saved, Step, Tensor, ensure};
use std::any::Any;
use std::sync::Arc;

pub struct Sampler {
    model: Arc<Bagel>,
    preprocessor: Preprocessor,
    branches: Branches,
    /// The length of the main context before any reply.
    prompt_tokens: usize,
    generator: Option<TextGenerator>,
    /// Whether a thought is prefilled again as a text, in place of the keys and values from its decoding.
    reencode: bool,
    /// Whether the main context has the whole thought.
    thought_appended: bool,
    denoiser: Option<Denoiser>,
    /// The defaults for editing that this request took in place of the schema's.
    editing_defaults: Map,
    /// These two also run the batches in which this sampler comes first.
    token_decoder: TokenDecoder,
    denoising_graph: DenoisingGraph,
    plan: MemoryPlan,
    /// Held so that the weights stay where the sampler's graphs and queued steps read them.
    _weights: Weights,
}

type Weights = (Arc<Understanding>, Option<Arc<Generation>>);

/// Reads the weights that the request's steps need. Call it once the request has its memory plan.
fn load_weights(context: &Context, model: &Bagel, denoiser: Option<&Denoiser>) -> Result<Weights> {
    let network = model.network(context)?;
    denoiser.map_or(Ok(()), |denoiser| denoiser.embed_delimiters(context, model))?;
    Ok((network, denoiser.map(|_| model.generation(context)).transpose()?))
}

fn reserve_memory(
    context: &Context,
    model: &Bagel,
    context_tokens: usize,
    denoiser: Option<&Denoiser>,
) -> Result<MemoryPlan> {
    let (image_tokens, branches) =
        denoiser.map_or((0, 1), |denoiser| (denoiser.grid.tokens(), denoiser.guidance.branches()));
    model.reserve_memory(context, Workload { context_tokens, image_tokens, branches })
}

/// None for an image request without `think`.
fn generator_of(model: &Bagel, generates_image: bool, options: &Map) -> Result<Option<TextGenerator>> {
    let Some(writing) = (if generates_image { options.map("think") } else { Some(options) }) else {
        return Ok(None);
    };
    let (sampling, max_tokens) =
        (Sampling::read(options, model.config.llm.vocabulary)?, writing.need("max_tokens", Map::count)?);
    Ok(Some(TextGenerator::new(sampling, max_tokens, model.vocabulary()?.text_delimiters()?)))
}

fn reply<'a>(generator: &'a mut TextGenerator, cached: &'a mut CachedContext) -> Reply<'a> {
    Reply { generator, position: cached.position(), kv: &mut cached.kv }
}

fn overlaid(options: &Map, changes: &Map) -> Map {
    changes.0.iter().fold(options.clone(), |all, (name, value)| all.with(name, value.clone()))
}

fn reencodes(options: &Map) -> bool {
    options.map("think").is_some_and(|think| think.text("context") == Some("reencode"))
}

impl Object for Sampler {
    type Model = Bagel;

    fn create(context: &Context, model: &Arc<Bagel>, task: &str, options: &Map) -> Result<Self> {
        let (preprocessor, generates_image) = (Preprocessor::read(model, options)?, task == "image");
        let request = Request::read(context, model, preprocessor, generates_image, options)?;
        let in_force = overlaid(options, &request.editing_defaults);
        let denoiser =
            generates_image.then(|| denoising::start(context, model, &in_force, request.image_size)).transpose()?;
        denoiser.iter().for_each(|denoiser| request.warn_unused(context, options, denoiser));
        let generator = generator_of(model, generates_image, options)?;
        let context_tokens = request.items.iter().map(|item| item.token_count(model)).sum::<Result<_>>()?;
        let plan = reserve_memory(context, model, context_tokens, denoiser.as_ref())?;
        let image_branches = denoiser.as_ref().map(|denoiser| denoiser.guidance.branches());
        let mut branches = Branches::build(context, model, options, &request, image_branches)?;
        let weights = load_weights(context, model, denoiser.as_ref())?;

        generator.iter().try_for_each(|_| TextGenerator::check_capacity(&**model, &branches.main.kv))?;
        // A thought goes to the main context alone, and a step cache keeps state for each branch.
        if generator.is_some() || options.get("cache").is_some() {
            branches.fork_no_image(context)?;
        }
        Ok(Self {
            model: model.clone(),
            preprocessor,
            prompt_tokens: branches.main.token_count(),
            branches,
            generator,
            reencode: reencodes(options),
            thought_appended: false,
            editing_defaults: request.editing_defaults,
            denoiser,
            token_decoder: TokenDecoder::default(),
            denoising_graph: DenoisingGraph::default(),
            plan,
            _weights: weights,
        })
    }

    fn describe(&self) -> Map {
        let description = Map::new()
            .with("prompt_tokens", self.prompt_tokens)
            .with("contexts", self.branches.describe())
            .with("finish_reason", self.generator.as_ref().and_then(TextGenerator::finish_reason))
            .with("options", self.editing_defaults.clone())
            .with("graphs", self.token_decoder.graphs_recorded() + self.denoising_graph.graphs_recorded())
            .with("plan", self.plan.describe());
        if let Some(denoiser) = &self.denoiser { denoiser.describe(description) } else { description }
    }

    fn save(&self, _context: &Context) -> Result<Map> {
        Ok(Map::new()
            .with("branches", self.branches.save()?)
            .with("prompt_rows", self.prompt_tokens)
            .with("transcript", self.generator.as_ref().map(TextGenerator::save).transpose()?)
            .with("reencoded", self.thought_appended)
            .with("editing_defaults", self.editing_defaults.clone())
            .with("painter", self.denoiser.as_ref().map(Denoiser::save)))
    }

    fn restore(context: &Context, model: &Arc<Bagel>, task: &str, options: &Map, state: Saved) -> Result<Self> {
        let generates_image = task == "image";
        let editing_defaults = state.0.map("editing_defaults").cloned().unwrap_or_default();
        let in_force = overlaid(options, &editing_defaults);
        let denoiser = generates_image
            .then(|| denoising::restore(context, model, &in_force, state.part("painter")?))
            .transpose()?;
        let used = denoiser.as_ref().map_or(1, |denoiser| denoiser.guidance.branches());
        let (branches, prompt_tokens) =
            (Branches::restore(context, model, state.part("branches")?, used)?, state.plain("prompt_rows")?);
        state.check("prompt_rows", prompt_tokens <= branches.main.token_count())?;
        let plan = reserve_memory(context, model, branches.main.token_count(), denoiser.as_ref())?;
        let mut generator = generator_of(model, generates_image, options)?;
        generator
            .iter_mut()
            .try_for_each(|generator| generator.restore(model.config.llm.vocabulary, state.part("transcript")?))?;
        let weights = load_weights(context, model, denoiser.as_ref())?;
        Ok(Self {
            model: model.clone(),
            preprocessor: Preprocessor::read(model, options)?,
            branches,
            prompt_tokens,
            generator,
            reencode: reencodes(options),
            thought_appended: state.plain("reencoded")?,
            editing_defaults,
            denoiser,
            token_decoder: TokenDecoder::default(),
            denoising_graph: DenoisingGraph::default(),
            plan,
            _weights: weights,
        })
    }

    fn reset(&mut self, context: &Context) -> Result<()> {
        self.branches.main.rewind(self.prompt_tokens);
        self.generator.iter_mut().for_each(TextGenerator::reset);
        self.thought_appended = false;
        self.denoiser.iter_mut().try_for_each(|denoiser| denoiser.reset(context))
    }
}

impl Sampler {
    fn is_generating_text(&self) -> bool {
        self.generator.as_ref().is_some_and(|generator| !generator.is_done())
    }

    /// Whether a finished thought is yet to be prefilled as a text, or lacks the keys and values of its last token.
    fn has_thought_to_append(&self) -> bool {
        let lacks_tokens = |generator: &TextGenerator| generator.is_done() && (self.reencode || generator.truncated);
        self.denoiser.is_some() && !self.thought_appended && self.generator.as_ref().is_some_and(lacks_tokens)
    }

    fn append_thought(&mut self, context: &Context) -> Result<()> {
        if let Some(generator) = self.generator.as_ref().filter(|_| self.has_thought_to_append()) {
            let mut main = self.branches.main.fork(context)?;
            let ids = if self.reencode {
                main.rewind(self.prompt_tokens);
                self.model.vocabulary()?.block(&generator.transcript.reply, ControlTokens::Allowed)?
            } else {
                vec![generator.next()]
            };
            append_ids(context, &self.model, &mut main, &ids, PrefixCache::Bypass)?;
            (self.branches.main, self.thought_appended) = (main, true);
        }
        Ok(())
    }
}

impl rillet_sdk::Sampler for Sampler {
    fn step(&mut self, context: &Context) -> Result<Step> {
        let updates = self.denoiser.as_ref().map_or(0, Denoiser::updates_left);
        if let Some(generator) = self.generator.as_mut().filter(|generator| !generator.is_done()) {
            let (model, main) = (&*self.model, &mut self.branches.main);
            if generator.decoded.is_none() {
                // SAFETY: the decoder is this sampler's, which holds its model's network for as long as it lives.
                unsafe {
                    TextGenerator::predict(context, model, &mut self.token_decoder, &mut [reply(generator, main)])
                }?;
            }
            let step = generator.advance(model, &mut main.kv)?;
            main.positions.push(main.position());
            if generator.truncated && self.denoiser.is_some() {
                context.warn(&format!(
                    "the thought was cut off after {} tokens, so the image follows an unfinished plan; raise `max_tokens` in `think`",
                    generator.transcript.tokens.len()
                ));
            }
            return Ok(if step.done && updates > 0 { Step { done: false, steps_left: updates, ..step } } else { step });
        }
        ensure!(updates > 0, State, "the request has finished");
        self.append_thought(context)?;
        let denoiser = self.denoiser.as_mut().expect("it has updates left");
        // SAFETY: this sampler holds the weights for as long as its contexts.
        unsafe { denoiser.step(context, &*self.model, &mut self.denoising_graph, &self.branches.distinct()) }
    }

    fn prepare_batch(context: &Context, samplers: &mut [&mut Self]) -> Result<()> {
        let (model, mut replies, mut images, mut leader) = (samplers[0].model.clone(), Vec::new(), Vec::new(), None);
        for sampler in samplers {
            let (generating, has_thought) = (sampler.is_generating_text(), sampler.has_thought_to_append());
            let Self { branches, generator, denoiser, token_decoder, denoising_graph, .. } = &mut **sampler;
            leader.get_or_insert((token_decoder, denoising_graph));
            match (generator, denoiser) {
                // One that is at its limit fails in its own step.
                (Some(generator), _)
                    if generating && TextGenerator::check_capacity(&*model, &branches.main.kv).is_ok() =>
                {
                    replies.push(reply(generator, &mut branches.main))
                }
                (_, Some(denoiser)) if !generating && !has_thought && denoiser.can_join_batch() => {
                    images.push((denoiser, branches.distinct()))
                }
                _ => {}
            }
        }
        let (token_decoder, denoising_graph) = leader.expect("a batch has a sampler");
        // Decoding waits for the device, so it goes before the images' work is queued.
        if !replies.is_empty() {
            // SAFETY: every sampler is of this model, and holds the network for as long as it lives.
            unsafe { TextGenerator::predict(context, &*model, token_decoder, &mut replies) }?;
        }
        // SAFETY: each sampler holds the weights for as long as its contexts.
        unsafe { Denoiser::predict(context, &*model, denoising_graph, images) }
    }

    fn read(&mut self, context: &Context, name: &str) -> Result<Tensor> {
        let text = self.generator.as_ref().and_then(|generator| generator.transcript.read(name));
        text.unwrap_or_else(|| self.denoiser.as_ref().expect("the core has checked the name").read(context, name))
    }

    fn update(&mut self, context: &Context, updates: &Map) -> Result<()> {
        self.denoiser.as_mut().map_or(Ok(()), |denoiser| denoiser.update(context, updates))
    }

    fn fork_cache(&mut self, context: &Context, name: &str) -> Result<Box<dyn Any + Send>> {
        self.append_thought(context)?;
        let mut cached = self.branches.named(name)?.fork(context)?;
        // A reply is given back as a whole text, so that a conversation can go on from it.
        let closing =
            self.generator.as_ref().filter(|_| self.denoiser.is_none()).map_or(Vec::new(), TextGenerator::closing);
        if !closing.is_empty() {
            append_ids(context, &self.model, &mut cached, &closing, PrefixCache::Bypass)?;
        }
        Ok(Box::new(Cache { model: self.model.clone(), cached, preprocessor: self.preprocessor }))
    }
}
