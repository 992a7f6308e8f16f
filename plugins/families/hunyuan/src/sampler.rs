//! A request: a reply, an image, or reasoning and then an image.

use crate::Hunyuan;
use crate::cache::Cache;
use crate::conversation::Conversation;
use crate::image_denoiser::{ImageDenoiser, Settings};
use crate::memory::Workload;
use crate::prefill::{Counters, Prefill};
use crate::request;
use crate::sequence::Sequence;
use crate::sizes::Resolution;
use crate::text_generator::{GenerationConfig, TextGenerator};
use rillet_nn::MemoryPlan;
use rillet_nn::llm::{DenoisingGraph, Fingerprint, KvContext, TokenDecoder, text_tensor};
use rillet_sdk::{Context, Map, Object, Result, Saved, Step, Tensor, ensure, error, plain, unknown_name};
use std::any::Any;
use std::sync::Arc;

/// A margin for the tokens that a text stage adds around its reasoning, and for a choice of a larger resolution.
const SPARE_TOKENS: usize = 256;

pub struct Sampler {
    model: Arc<Hunyuan>,
    conversation: Conversation,
    generator: Option<TextGenerator>,
    image: Option<Image>,
    /// None until any text stage has ended.
    denoiser: Option<ImageDenoiser>,
    counters: Counters,
    salt: Option<Fingerprint>,
    /// These two also run the batches in which this sampler comes first.
    token_decoder: TokenDecoder,
    denoising_graph: DenoisingGraph,
    plan: MemoryPlan,
}

/// Where a stage's tokens come from.
#[derive(Clone, Copy)]
enum Start<'a> {
    /// The tokens are prefilled, but for any that this context has.
    Afresh(Option<&'a KvContext>),
    Saved(Saved<'a>),
}

struct Image {
    settings: Settings,
    /// The image's resolution, unless the model chooses another.
    resolution: Resolution,
    auto_size: bool,
    /// The option `infer_align_image_size`.
    aligns_size: bool,
    /// The given reasoning. None if the text stage generates it.
    cot_text: Option<String>,
}

impl Image {
    fn read(context: &Context, model: &Hunyuan, conversation: &Conversation, options: &Map) -> Result<Self> {
        let (resolution, auto_size) = (conversation.resolution(model, options)?, options.flag("auto_size"));
        ensure!(
            !auto_size || ["height", "width"].iter().all(|side| options.get(side).is_none()),
            InvalidArgument,
            "give either a size or `auto_size`"
        );
        let cot_text =
            options.text("cot_text").or((options.text("bot_task") == Some("image")).then_some("")).map(str::to_owned);
        let (settings, aligns_size) =
            (Settings::read(context, model, options, resolution)?, options.flag("infer_align_image_size"));
        Ok(Self { settings, resolution, auto_size, aligns_size, cot_text })
    }
}

/// The `bot_task` of a request's text stage, if it has one.
fn text_task<'a>(image: Option<&Image>, options: &'a Map) -> Option<&'a str> {
    match image {
        Some(Image { cot_text: Some(_), auto_size, .. }) => auto_size.then_some("img_ratio"),
        _ => options.text("bot_task"),
    }
}

impl Object for Sampler {
    type Model = Hunyuan;

    fn create(context: &Context, model: &Arc<Hunyuan>, task: &str, options: &Map) -> Result<Self> {
        request::check(context, task, options)?;
        let start = Start::Afresh(context.cache_option::<Cache>(options, "context")?.map(|cache| &cache.kv));
        Self::new(context, model, task, options, Conversation::read(context, model, options)?, start)
    }

    fn save(&self, _context: &Context) -> Result<Map> {
        Ok(Map::new()
            .with("conversation", self.conversation.save()?)
            .with("noise", self.image.as_ref().and_then(|image| image.settings.noise.clone()))
            .with("writer", self.generator.as_ref().map(TextGenerator::save).transpose()?)
            .with("painter", self.denoiser.as_ref().map(ImageDenoiser::save))
            .with("counters", plain(&self.counters)))
    }

    fn restore(context: &Context, model: &Arc<Hunyuan>, task: &str, options: &Map, state: Saved) -> Result<Self> {
        let conversation = Conversation::restore(context, model, options, state.part("conversation")?)?;
        let sampler =
            Self::new(context, model, task, &state.over(options, &["noise"]), conversation, Start::Saved(state))?;
        Ok(Self { counters: state.plain("counters")?, ..sampler })
    }

    fn describe(&self) -> Map {
        let description = self
            .counters
            .describe()
            .with("graphs", self.token_decoder.graphs_recorded() + self.denoising_graph.graphs_recorded())
            .with("plan", self.plan.describe())
            .with("prompt_tokens", self.generator.as_ref().map(|generator| generator.prompt_tokens + 1))
            .with("finish_reason", self.generator.as_ref().and_then(TextGenerator::finish_reason));
        let Some(image) = &self.image else { return description };
        let planned = Some(image.resolution).filter(|_| !image.auto_size);
        let resolution = self.denoiser.as_ref().map(|denoiser| denoiser.resolution).or(planned);
        let aligned =
            resolution.filter(|_| image.aligns_size).and_then(|own| self.conversation.aligned_size(&self.model, own));
        let size = resolution.map(|resolution| resolution.size);
        let description = description
            .with("decoder_options", aligned.map(|size| Map::new().with("resize", Vec::from(size))))
            .with("height", size.map(|size| size[0]))
            .with("width", size.map(|size| size[1]))
            .with("updates", image.settings.schedule.steps());
        if let Some(denoiser) = &self.denoiser { denoiser.describe(description) } else { description }
    }

    fn reset(&mut self, context: &Context) -> Result<()> {
        if let Some(generator) = &mut self.generator {
            generator.reset(&self.model);
            self.denoiser = None;
        }
        self.denoiser.iter_mut().try_for_each(|denoiser| denoiser.reset(context))
    }
}

impl Sampler {
    fn new(
        context: &Context,
        model: &Arc<Hunyuan>,
        task: &str,
        options: &Map,
        conversation: Conversation,
        start: Start,
    ) -> Result<Self> {
        let image = (task == "image").then(|| Image::read(context, model, &conversation, options)).transpose()?;
        let cot_text = image.as_ref().and_then(|image| image.cot_text.as_deref()).unwrap_or("");
        let mut sequence = Sequence::new(model, &conversation, cot_text)?;
        let active = image
            .as_ref()
            .map(|image| sequence.clone().target(image.resolution))
            .transpose()?
            .map_or(0, |tokens| tokens.len());
        let text_task = text_task(image.as_ref(), options);
        text_task.map_or(Ok(()), |task| sequence.opening(task))?;
        let room = (model.config.max_positions - sequence.token_count())
            .saturating_sub(image.as_ref().map_or(0, |_| active + SPARE_TOKENS));
        let generation_config = text_task.map(|task| GenerationConfig::read(model, task, options, room)).transpose()?;
        let (branches, reference) =
            (image.as_ref().map_or(1, |image| image.settings.branches), conversation.first_image());
        let parts = [
            ("network", true),
            ("generation", image.is_some() || reference.is_some()),
            ("vision", reference.is_some()),
            ("encoder", reference.is_some()),
        ];
        let size = image
            .as_ref()
            .map(|image| image.resolution)
            .or(reference.map(|layout| layout.resolution))
            .map(|resolution| resolution.size);
        let workload = Workload {
            cached_tokens: sequence.token_count(),
            tokens: sequence.token_count().max(branches * active),
            pixels: size.map_or(0, |size| size[0] * size[1]),
            decodes: image.is_some(),
        };
        model.load_parts(
            context,
            &parts.iter().filter(|(_, needed)| *needed).map(|(name, _)| *name).collect::<Vec<_>>(),
            workload,
        )?;

        let plan = workload.reserve(context, model)?;
        let mut counters = Counters::default();
        let salt = Fingerprint::salt(options).or(match start {
            Start::Afresh(kv) => kv.and_then(|kv| kv.salt),
            Start::Saved(_) => None,
        });
        let prefill =
            Prefill { context, model, sequence: &sequence, counters: &mut counters, salt, uses_prefix_cache: true };
        let generator = |generation_config| match start {
            Start::Afresh(kv) => TextGenerator::new(prefill, generation_config, kv),
            Start::Saved(state) => TextGenerator::restore(prefill, generation_config, state.part("writer")?),
        };
        let generator = generation_config.map(generator).transpose()?;
        let mut sampler = Self {
            model: model.clone(),
            conversation,
            generator,
            image,
            denoiser: None,
            counters,
            salt,
            token_decoder: TokenDecoder::default(),
            denoising_graph: DenoisingGraph::default(),
            plan,
        };
        match start {
            Start::Saved(state) if sampler.generator.is_some() && state.optional("painter").is_none() => Ok(sampler),
            _ => sampler.prepare_image(context, start).map(|()| sampler),
        }
    }

    fn is_generating_text(&self) -> bool {
        self.generator.as_ref().is_some_and(|generator| !generator.is_done())
    }

    fn cot_text(&self) -> &str {
        let given = self.image.as_ref().and_then(|image| image.cot_text.as_deref());
        given.or(self.generator.as_ref().map(TextGenerator::reasoning)).unwrap_or_default()
    }

    /// Makes the image denoiser once it is due. It goes on from the text stage's tokens if there are any, else from
    /// `start`.
    fn prepare_image(&mut self, context: &Context, start: Start) -> Result<()> {
        let Some(image) = self.image.as_ref().filter(|_| self.denoiser.is_none() && !self.is_generating_text()) else {
            return Ok(());
        };
        let (model, generator) = (&*self.model, self.generator.as_ref());
        let last = generator.and_then(|generator| generator.transcript.tokens.last()).filter(|_| image.auto_size);
        let chosen = last.and_then(|token| model.vocabulary().ok()?.ratio_of(*token));
        if image.auto_size && chosen.is_none() {
            context.warn("the model ended its text without choosing a size, so the image has the usual one; raise `max_new_tokens`");
        }
        let resolution = chosen
            .map_or(Ok(image.resolution), |row| model.resolutions().map(|table| table.snap(table.at(row).size)))?;
        let mut sequence = Sequence::new(model, &self.conversation, self.cot_text())?;
        let active = sequence.target(resolution)?;
        // A prefix-cache hit rounds differently, so a sampler that has started takes none. Its result then does not
        // depend on earlier requests.
        let (salt, uses_prefix_cache) = (self.salt, generator.is_none());
        let prefill =
            Prefill { context, model, sequence: &sequence, counters: &mut self.counters, salt, uses_prefix_cache };
        self.denoiser = Some(match start {
            Start::Afresh(kv) => ImageDenoiser::new(
                prefill,
                &image.settings,
                resolution,
                active,
                generator.map(|generator| &generator.kv).or(kv),
            ),
            Start::Saved(state) => {
                ImageDenoiser::restore(prefill, &image.settings, resolution, active, state.part("painter")?)
            }
        }?);
        Ok(())
    }

    fn denoiser(&mut self, context: &Context) -> Result<&mut ImageDenoiser> {
        self.prepare_image(context, Start::Afresh(None))?;
        self.denoiser.as_mut().ok_or_else(|| error!(State, "the image starts when the text stage has ended"))
    }
}

impl rillet_sdk::Sampler for Sampler {
    fn step(&mut self, context: &Context) -> Result<Step> {
        let model = self.model.clone();
        let Some(generator) = self.generator.as_mut().filter(|generator| !generator.is_done()) else {
            ensure!(self.image.is_some(), State, "the request has finished");
            self.prepare_image(context, Start::Afresh(None))?;
            let denoiser = self.denoiser.as_mut().expect("the text stage has ended");
            return denoiser.step(context, &model, &mut self.denoising_graph);
        };
        if generator.decoded.is_none() {
            TextGenerator::predict(context, &model, &mut self.token_decoder, &mut [generator])?;
        }
        let step = generator.advance(&model)?;
        if generator.is_truncated_reasoning() {
            context.warn(&format!(
                "the reasoning was cut off after {} tokens, so it is unfinished; raise `max_new_tokens`",
                generator.transcript.tokens.len()
            ));
        }
        Ok(match (step, &self.image) {
            (step, Some(image)) if step.done => {
                Step { done: false, steps_left: image.settings.schedule.steps(), ..step }
            }
            (step, _) => step,
        })
    }

    fn prepare_batch(context: &Context, samplers: &mut [&mut Self]) -> Result<()> {
        let (model, mut generators, mut denoisers, mut leader) =
            (samplers[0].model.clone(), Vec::new(), Vec::new(), None);
        for Self { generator, denoiser, token_decoder, denoising_graph, .. } in
            samplers.iter_mut().map(|sampler| &mut **sampler)
        {
            leader.get_or_insert((token_decoder, denoising_graph));
            generators.extend(generator.as_mut().filter(|generator| !generator.is_done()));
            denoisers.extend(denoiser.as_mut());
        }
        let (token_decoder, denoising_graph) = leader.expect("a batch has a sampler");
        // Decoding waits for the device, so it goes before the images' work is queued.
        if !generators.is_empty() {
            TextGenerator::predict(context, &model, token_decoder, &mut generators)?;
        }
        ImageDenoiser::predict(context, &model, denoising_graph, denoisers)
    }

    fn read(&mut self, context: &Context, name: &str) -> Result<Tensor> {
        match self.generator.as_ref().and_then(|generator| generator.read(&self.model, name)) {
            Some(text) => text,
            None if name == "cot_text" => Ok(text_tensor(self.cot_text())),
            None => self.denoiser(context)?.read(name),
        }
    }

    fn update(&mut self, context: &Context, updates: &Map) -> Result<()> {
        if updates.0.is_empty() { Ok(()) } else { self.denoiser(context)?.update(context, updates) }
    }

    fn fork_cache(&mut self, context: &Context, name: &str) -> Result<Box<dyn Any + Send>> {
        if name != "context" {
            return Err(unknown_name("cache", name, ["context"]));
        }
        let kv = self
            .denoiser
            .as_ref()
            .map(|denoiser| &denoiser.prefixes[0])
            .or(self.generator.as_ref().map(|generator| &generator.kv));
        Ok(Box::new(Cache { model: self.model.clone(), kv: kv.expect("a request has a stage").fork(context)? }))
    }
}
