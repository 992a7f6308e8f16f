//! A request: a reply, an image, or a thought and then an image.

use crate::Bagel;
use crate::branches::Branches;
use crate::cache::Cache;
use crate::items::Intake;
use crate::model::Work;
use crate::painter::Painter;
use crate::prefill::{Rows, append_ids};
use crate::request::Request;
use crate::writer::Writer;
use rillet_nn::MemoryPlan;
use rillet_nn::llm::{ControlTokens, TokenFeed};
use rillet_sdk::{Context, Map, Object, Result, Saved, Step, Tensor, ensure};
use std::any::Any;
use std::sync::Arc;

pub struct Sampler {
    model: Arc<Bagel>,
    intake: Intake,
    branches: Branches,
    /// Main's rows before any reply.
    prompt_rows: usize,
    writer: Option<Writer>,
    /// Whether a thought is to be appended as a text, in place of the rows that wrote it.
    reencode: bool,
    /// Whether main has the whole thought.
    settled: bool,
    painter: Option<Painter>,
    /// The defaults that it took in place of the schema's.
    editing_defaults: Map,
    /// It also serves the batches that this sampler leads.
    feed: TokenFeed,
    plan: MemoryPlan,
}

fn adopt_plan(context: &Context, model: &Bagel, rows: usize, painter: Option<&Painter>) -> Result<MemoryPlan> {
    let (tokens, branches) = painter.map_or((0, 1), |painter| (painter.grid.tokens(), painter.guidance.branches()));
    model.adopt_plan(context, Work { rows, tokens, branches })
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
        let (intake, paints) = (Intake::read(model, options)?, task == "image");
        let request = Request::read(context, model, intake, paints, options)?;
        let in_force = overlaid(options, &request.editing_defaults);
        let painter = paints.then(|| Painter::new(context, model, &in_force, request.picture_size)).transpose()?;
        painter.iter().for_each(|painter| request.warn_unused(context, options, painter));
        let writer = Writer::of(model, paints, options)?;
        let rows = request.items.iter().map(|item| item.rows(model)).sum::<Result<_>>()?;
        let plan = adopt_plan(context, model, rows, painter.as_ref())?;
        let image_branches = painter.as_ref().map(|painter| painter.guidance.branches());
        let mut branches = Branches::build(context, model, options, &request, image_branches)?;
        model.network(context)?;
        painter.iter().try_for_each(|painter| painter.prepare(context, model))?;

        writer.iter().try_for_each(|writer| writer.check_room(model, &branches.main))?;
        // A thought goes to main alone, and a step cache treats each branch apart.
        if writer.is_some() || options.get("cache").is_some() {
            branches.part_from_main(context)?;
        }
        Ok(Self {
            model: model.clone(),
            intake,
            prompt_rows: branches.main.rows(),
            branches,
            writer,
            reencode: reencodes(options),
            settled: false,
            editing_defaults: request.editing_defaults,
            painter,
            feed: TokenFeed::default(),
            plan,
        })
    }

    fn describe(&self) -> Map {
        let description = Map::new()
            .with("contexts", self.branches.describe())
            .with("finish_reason", self.writer.as_ref().and_then(Writer::finish_reason))
            .with("options", self.editing_defaults.clone())
            .with("graphs", self.feed.graphs_recorded())
            .with("plan", self.plan.describe());
        if let Some(painter) = &self.painter { painter.describe(description) } else { description }
    }

    fn save(&self, _context: &Context) -> Result<Map> {
        Ok(Map::new()
            .with("branches", self.branches.save()?)
            .with("prompt_rows", self.prompt_rows)
            .with("transcript", self.writer.as_ref().map(Writer::save).transpose()?)
            .with("reencoded", self.settled)
            .with("editing_defaults", self.editing_defaults.clone())
            .with("painter", self.painter.as_ref().map(Painter::save)))
    }

    fn restore(context: &Context, model: &Arc<Bagel>, task: &str, options: &Map, state: Saved) -> Result<Self> {
        let paints = task == "image";
        let editing_defaults = state.0.map("editing_defaults").cloned().unwrap_or_default();
        let in_force = overlaid(options, &editing_defaults);
        let painter =
            paints.then(|| Painter::restore(context, model, &in_force, state.part("painter")?)).transpose()?;
        let used = painter.as_ref().map_or(1, |painter| painter.guidance.branches());
        let (branches, prompt_rows) =
            (Branches::restore(context, model, state.part("branches")?, used)?, state.plain("prompt_rows")?);
        state.check("prompt_rows", prompt_rows <= branches.main.rows())?;
        let plan = adopt_plan(context, model, branches.main.rows(), painter.as_ref())?;
        let mut writer = Writer::of(model, paints, options)?;
        writer.iter_mut().try_for_each(|writer| writer.restore(model, state.part("transcript")?))?;
        model.network(context)?;
        painter.iter().try_for_each(|painter| painter.prepare(context, model))?;
        Ok(Self {
            model: model.clone(),
            intake: Intake::read(model, options)?,
            branches,
            prompt_rows,
            writer,
            reencode: reencodes(options),
            settled: state.plain("reencoded")?,
            editing_defaults,
            painter,
            feed: TokenFeed::default(),
            plan,
        })
    }

    fn reset(&mut self, context: &Context) -> Result<()> {
        self.branches.main.rewind(self.prompt_rows);
        self.writer.iter_mut().for_each(Writer::reset);
        self.settled = false;
        self.painter.iter_mut().try_for_each(|painter| painter.reset(context))
    }
}

impl Sampler {
    fn is_writing(&self) -> bool {
        self.writer.as_ref().is_some_and(|writer| !writer.is_done())
    }

    /// Whether a finished thought is yet to be appended as a text, or lacks the row of its last token.
    fn has_unsettled_thought(&self) -> bool {
        let lacks_rows = |writer: &Writer| writer.is_done() && (self.reencode || writer.cut);
        self.painter.is_some() && !self.settled && self.writer.as_ref().is_some_and(lacks_rows)
    }

    fn settle_thought(&mut self, context: &Context) -> Result<()> {
        if let Some(writer) = self.writer.as_ref().filter(|_| self.has_unsettled_thought()) {
            let mut main = self.branches.main.fork(context)?;
            let ids = if self.reencode {
                main.rewind(self.prompt_rows);
                self.model.vocabulary()?.block(&writer.transcript.reply, ControlTokens::Allowed)?
            } else {
                vec![writer.next()]
            };
            append_ids(context, &self.model, &mut main, &ids, Rows::Computed)?;
            (self.branches.main, self.settled) = (main, true);
        }
        Ok(())
    }
}

impl rillet_sdk::Sampler for Sampler {
    fn step(&mut self, context: &Context) -> Result<Step> {
        let updates = self.painter.as_ref().map_or(0, Painter::updates_left);
        if let Some(writer) = self.writer.as_mut().filter(|writer| !writer.is_done()) {
            if writer.chosen.is_none() {
                Writer::predict(context, &self.model, &mut self.feed, &mut [(writer, &mut self.branches.main)])?;
            }
            let step = writer.advance(&self.model, &mut self.branches.main)?;
            if writer.cut && self.painter.is_some() {
                context.warn(&format!(
                    "the thought was cut off after {} tokens, so the picture follows an unfinished plan; raise `max_tokens` in `think`",
                    writer.transcript.tokens.len()
                ));
            }
            return Ok(if step.done && updates > 0 { Step { done: false, steps_left: updates, ..step } } else { step });
        }
        ensure!(updates > 0, State, "the request has finished");
        self.settle_thought(context)?;
        self.painter.as_mut().expect("it has updates left").step(context, &self.model, &self.branches)
    }

    fn prepare_batch(context: &Context, samplers: &mut [&mut Self]) -> Result<()> {
        let (model, mut replies, mut images, mut leader) = (samplers[0].model.clone(), Vec::new(), Vec::new(), None);
        for sampler in samplers {
            let (writing, unsettled) = (sampler.is_writing(), sampler.has_unsettled_thought());
            let Self { branches, writer, painter, feed, .. } = &mut **sampler;
            leader.get_or_insert(feed);
            match (writer, painter) {
                // One that is at its limit fails in its own step.
                (Some(writer), _) if writing && writer.check_room(&model, &branches.main).is_ok() => {
                    replies.push((writer, &mut branches.main))
                }
                (_, Some(painter)) if !writing && !unsettled && painter.can_share_a_pass() => {
                    images.push((painter, &*branches))
                }
                _ => {}
            }
        }
        // Text waits for its pass, so it goes first.
        leader
            .filter(|_| !replies.is_empty())
            .map_or(Ok(()), |feed| Writer::predict(context, &model, feed, &mut replies))?;
        if images.is_empty() { Ok(()) } else { Painter::predict(context, &model, &mut images) }
    }

    fn read(&mut self, context: &Context, name: &str) -> Result<Tensor> {
        let text = self.writer.as_ref().and_then(|writer| writer.transcript.read(name));
        text.unwrap_or_else(|| self.painter.as_ref().expect("the core has checked the name").read(context, name))
    }

    fn update(&mut self, context: &Context, updates: &Map) -> Result<()> {
        self.painter.as_mut().map_or(Ok(()), |painter| painter.update(context, updates))
    }

    fn fork_cache(&mut self, context: &Context, name: &str) -> Result<Box<dyn Any + Send>> {
        self.settle_thought(context)?;
        let mut memory = self.branches.named(name)?.fork(context)?;
        // A reply is given back as a whole text, so that a conversation can go on from it.
        let closing = self.writer.as_ref().filter(|_| self.painter.is_none()).map_or(Vec::new(), Writer::closing);
        if !closing.is_empty() {
            append_ids(context, &self.model, &mut memory, &closing, Rows::Computed)?;
        }
        Ok(Box::new(Cache { model: self.model.clone(), memory, intake: self.intake }))
    }
}
