//! A request: a reply, an image, or reasoning and then an image.

use crate::Hunyuan;
use crate::cache::Cache;
use crate::conversation::Conversation;
use crate::fit::Work;
use crate::painter::{Painter, Settings};
use crate::prefill::{Counters, Prefill};
use crate::request;
use crate::sequence::Sequence;
use crate::sizes::Resolution;
use crate::writer::{Manner, Writer};
use rillet_nn::llm::{Fingerprint, KvContext, TokenFeed, text_tensor};
use rillet_sdk::{Context, Map, Object, Result, Saved, Step, Tensor, cache_option, ensure, error, plain, unknown_name};
use std::any::Any;
use std::sync::Arc;

/// More than a text stage writes around its reasoning, and than the sizes of the table differ by, in rows.
const SPARE_ROWS: usize = 256;

pub struct Sampler {
    model: Arc<Hunyuan>,
    conversation: Conversation,
    writer: Option<Writer>,
    image: Option<Image>,
    /// There once any text stage has ended.
    painter: Option<Painter>,
    counters: Counters,
    salt: Option<Fingerprint>,
    /// It also serves the batches that this sampler leads.
    feed: TokenFeed,
}

/// Where a stage's rows come from.
#[derive(Clone, Copy)]
enum Start<'a> {
    /// They are computed, but for any that this cache has.
    Afresh(Option<&'a KvContext>),
    Saved(Saved<'a>),
}

struct Image {
    settings: Settings,
    /// Unless the model chooses another.
    resolution: Resolution,
    auto_size: bool,
    /// None if the text stage writes it.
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
        Ok(Self { settings: Settings::read(context, model, options, resolution)?, resolution, auto_size, cot_text })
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
        let start = Start::Afresh(cache_option::<Cache>(options, "context").map(|cache| &cache.past));
        Self::new(context, model, task, options, Conversation::read(context, model, options)?, start)
    }

    fn save(&self, _context: &Context) -> Result<Map> {
        Ok(Map::new()
            .with("conversation", self.conversation.save()?)
            .with("noise", self.image.as_ref().and_then(|image| image.settings.noise.clone()))
            .with("writer", self.writer.as_ref().map(Writer::save).transpose()?)
            .with("painter", self.painter.as_ref().map(Painter::save))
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
            .with("graphs", self.feed.graphs_recorded())
            .with("finish_reason", self.writer.as_ref().and_then(Writer::finish_reason));
        let Some(image) = &self.image else { return description };
        let planned = Some(image.resolution).filter(|_| !image.auto_size);
        let size =
            self.painter.as_ref().map(|painter| painter.resolution).or(planned).map(|resolution| resolution.size);
        let description = description
            .with("height", size.map(|size| size[0]))
            .with("width", size.map(|size| size[1]))
            .with("updates", image.settings.schedule.steps());
        if let Some(painter) = &self.painter { painter.describe(description) } else { description }
    }

    fn reset(&mut self, context: &Context) -> Result<()> {
        if let Some(writer) = &mut self.writer {
            writer.reset(&self.model);
            self.painter = None;
        }
        self.painter.iter_mut().try_for_each(|painter| painter.reset(context))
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
            .map_or(0, |rows| rows.len());
        let text_task = text_task(image.as_ref(), options);
        text_task.map_or(Ok(()), |task| sequence.opening(task))?;
        let room = (model.config.max_positions - sequence.rows())
            .saturating_sub(image.as_ref().map_or(0, |_| active + SPARE_ROWS));
        let manner = text_task.map(|task| Manner::read(model, task, options, room)).transpose()?;
        let (branches, reference) =
            (image.as_ref().map_or(1, |image| image.settings.branches), conversation.first_picture());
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
        let work = Work {
            cached_rows: sequence.rows(),
            rows: sequence.rows().max(branches * active),
            pixels: size.map_or(0, |size| size[0] * size[1]),
            decodes: image.is_some(),
        };
        model.load_parts(
            context,
            &parts.iter().filter(|(_, needed)| *needed).map(|(name, _)| *name).collect::<Vec<_>>(),
            work,
        )?;

        let mut counters = Counters::default();
        let salt = Fingerprint::salt(options).or(match start {
            Start::Afresh(past) => past.and_then(|past| past.salt),
            Start::Saved(_) => None,
        });
        let prefill = Prefill { context, model, sequence: &sequence, counters: &mut counters, salt, recalls: true };
        let writer = |manner| match start {
            Start::Afresh(past) => Writer::new(prefill, manner, past),
            Start::Saved(state) => Writer::restore(prefill, manner, state.part("writer")?),
        };
        let writer = manner.map(writer).transpose()?;
        let mut sampler = Self {
            model: model.clone(),
            conversation,
            writer,
            image,
            painter: None,
            counters,
            salt,
            feed: TokenFeed::default(),
        };
        match start {
            Start::Saved(state) if sampler.writer.is_some() && state.optional("painter").is_none() => Ok(sampler),
            _ => sampler.prepare_image(context, start).map(|()| sampler),
        }
    }

    fn is_writing(&self) -> bool {
        self.writer.as_ref().is_some_and(|writer| !writer.is_done())
    }

    fn cot_text(&self) -> &str {
        let given = self.image.as_ref().and_then(|image| image.cot_text.as_deref());
        given.or(self.writer.as_ref().map(Writer::reasoning)).unwrap_or_default()
    }

    /// Makes the painter once it is due. It goes on from the text stage's rows if there are any, else from `start`.
    fn prepare_image(&mut self, context: &Context, start: Start) -> Result<()> {
        let Some(image) = self.image.as_ref().filter(|_| self.painter.is_none() && !self.is_writing()) else {
            return Ok(());
        };
        let (model, writer) = (&*self.model, self.writer.as_ref());
        let last = writer.and_then(|writer| writer.transcript.tokens.last()).filter(|_| image.auto_size);
        let chosen = last.and_then(|token| model.vocabulary().ok()?.ratio_of(*token));
        if image.auto_size && chosen.is_none() {
            context.warn("the model ended its text without choosing a size, so the picture has the usual one; raise `max_new_tokens`");
        }
        let resolution = chosen
            .map_or(Ok(image.resolution), |row| model.resolutions().map(|table| table.snap(table.at(row).size)))?;
        let mut sequence = Sequence::new(model, &self.conversation, self.cot_text())?;
        let active = sequence.target(resolution)?;
        // A hit rounds differently, so a sampler that has started takes none: it then goes on alike in every runtime.
        let (salt, recalls) = (self.salt, writer.is_none());
        let prefill = Prefill { context, model, sequence: &sequence, counters: &mut self.counters, salt, recalls };
        self.painter = Some(match start {
            Start::Afresh(past) => {
                Painter::new(prefill, &image.settings, resolution, active, writer.map(|writer| &writer.past).or(past))
            }
            Start::Saved(state) => {
                Painter::restore(prefill, &image.settings, resolution, active, state.part("painter")?)
            }
        }?);
        Ok(())
    }

    fn painter(&mut self, context: &Context) -> Result<&mut Painter> {
        self.prepare_image(context, Start::Afresh(None))?;
        self.painter.as_mut().ok_or_else(|| error!(State, "the picture starts when the text stage has ended"))
    }
}

impl rillet_sdk::Sampler for Sampler {
    fn step(&mut self, context: &Context) -> Result<Step> {
        let model = self.model.clone();
        let Some(writer) = self.writer.as_mut().filter(|writer| !writer.is_done()) else {
            ensure!(self.image.is_some(), State, "the request has finished");
            return self.painter(context)?.step(context, &model);
        };
        if writer.chosen.is_none() {
            Writer::predict(context, &model, &mut self.feed, &mut [writer])?;
        }
        let step = writer.advance(&model)?;
        if writer.is_cut_thought() {
            context.warn(&format!(
                "the reasoning was cut off after {} tokens, so it is unfinished; raise `max_new_tokens`",
                writer.transcript.tokens.len()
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
        let (model, mut writers, mut painters, mut leader) = (samplers[0].model.clone(), Vec::new(), Vec::new(), None);
        for Self { writer, painter, feed, .. } in samplers.iter_mut().map(|sampler| &mut **sampler) {
            leader.get_or_insert(feed);
            writers.extend(writer.as_mut().filter(|writer| !writer.is_done()));
            painters.extend(painter.as_mut().filter(|painter| painter.needs_a_pass()));
        }
        // Text waits for its pass, so it goes first.
        leader
            .filter(|_| !writers.is_empty())
            .map_or(Ok(()), |feed| Writer::predict(context, &model, feed, &mut writers))?;
        if painters.is_empty() { Ok(()) } else { Painter::predict(context, &model, &mut painters) }
    }

    fn read(&mut self, context: &Context, name: &str) -> Result<Tensor> {
        match self.writer.as_ref().and_then(|writer| writer.read(&self.model, name)) {
            Some(text) => text,
            None if name == "cot_text" => Ok(text_tensor(self.cot_text())),
            None => self.painter(context)?.read(name),
        }
    }

    fn update(&mut self, context: &Context, updates: &Map) -> Result<()> {
        if updates.0.is_empty() { Ok(()) } else { self.painter(context)?.update(context, updates) }
    }

    fn fork_cache(&mut self, context: &Context, name: &str) -> Result<Box<dyn Any + Send>> {
        if name != "context" {
            return Err(unknown_name("cache", name, ["context"]));
        }
        let past = self
            .painter
            .as_ref()
            .map(|painter| &painter.prefixes[0])
            .or(self.writer.as_ref().map(|writer| &writer.past));
        Ok(Box::new(Cache { model: self.model.clone(), past: past.expect("a request has a stage").fork(context)? }))
    }
}
