//! A request: a reply, an image, or a thought and then an image.

use crate::Bagel;
use crate::branches::Branches;
use crate::cache::Cache;
use crate::items::{Intake, Item};
use crate::model::Work;
use crate::painter::Painter;
use crate::prefill::append_ids;
use crate::writer::Writer;
use rillet_nn::Plan;
use rillet_nn::language::TokenFeed;
use rillet_sdk::{Context, Map, Object, Result, Saved, Step, Tensor, cache_option, ensure};
use std::any::Any;
use std::sync::Arc;

pub struct Sampler {
    model: Arc<Bagel>,
    intake: Intake,
    branches: Branches,
    /// Main's rows before any reply.
    prompt_rows: usize,
    writer: Option<Writer>,
    /// Whether a thought is to be appended as a text, and whether that has been done.
    reencode: bool,
    reencoded: bool,
    painter: Option<Painter>,
    /// It also serves the batches that this sampler leads.
    feed: TokenFeed,
    plan: Plan,
}

fn adopt_plan(context: &Context, model: &Bagel, rows: usize, painter: Option<&Painter>) -> Result<Plan> {
    let (tokens, branches) = painter.map_or((0, 1), |painter| (painter.grid.tokens(), painter.guidance.branches()));
    model.adopt_plan(context, Work { rows, tokens, branches })
}

fn reencodes(options: &Map) -> bool {
    options.map("think").is_some_and(|think| think.text("context") == Some("reencode"))
}

impl Object for Sampler {
    type Model = Bagel;

    fn create(context: &Context, model: &Arc<Bagel>, task: &str, options: &Map) -> Result<Self> {
        let (intake, paints) = (Intake::read(model, options)?, task == "image");
        let items = intake.items(context, model, options, paints)?;
        let given = items
            .iter()
            .rev()
            .find_map(|item| if let Item::Image(image) = item { Some(image.sizes.base) } else { None });
        let size = given.or(cache_option::<Cache>(options, "context").and_then(|cache| cache.memory.picture_size()));
        let painter = paints.then(|| Painter::new(context, model, options, size)).transpose()?;
        let writer = Writer::of(model, paints, options)?;
        let rows = items.iter().map(|item| item.rows(model)).sum::<Result<_>>()?;
        let plan = adopt_plan(context, model, rows, painter.as_ref())?;
        let mut branches = Branches::build(
            context,
            model,
            options,
            &items,
            painter.as_ref().map_or(1, |painter| painter.guidance.branches()),
        )?;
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
            reencoded: false,
            painter,
            feed: TokenFeed::default(),
            plan,
        })
    }

    fn describe(&self) -> Map {
        let description = Map::new()
            .with("contexts", self.branches.describe())
            .with("graphs", self.feed.graphs_recorded())
            .with("plan", self.plan.describe());
        if let Some(painter) = &self.painter { painter.describe(description) } else { description }
    }

    fn save(&self, _context: &Context) -> Result<Map> {
        Ok(Map::new()
            .with("branches", self.branches.save())
            .with("prompt_rows", self.prompt_rows)
            .with("transcript", self.writer.as_ref().map(|writer| writer.transcript.save()))
            .with("reencoded", self.reencoded)
            .with("painter", self.painter.as_ref().map(Painter::save)))
    }

    fn restore(context: &Context, model: &Arc<Bagel>, task: &str, options: &Map, state: Saved) -> Result<Self> {
        let paints = task == "image";
        let painter = paints.then(|| Painter::restore(context, model, options, state.part("painter")?)).transpose()?;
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
            reencoded: state.plain("reencoded")?,
            painter,
            feed: TokenFeed::default(),
            plan,
        })
    }

    fn reset(&mut self, context: &Context) -> Result<()> {
        self.branches.main.rewind(self.prompt_rows);
        self.writer.iter_mut().for_each(Writer::reset);
        self.reencoded = false;
        self.painter.iter_mut().try_for_each(|painter| painter.reset(context))
    }
}

impl Sampler {
    fn is_writing(&self) -> bool {
        self.writer.as_ref().is_some_and(|writer| !writer.is_done())
    }

    fn awaits_reencoding(&self) -> bool {
        self.reencode && !self.reencoded && !self.is_writing()
    }

    fn settle_thought(&mut self, context: &Context) -> Result<()> {
        if let Some(writer) = self.writer.as_ref().filter(|_| self.awaits_reencoding()) {
            let mut main = self.branches.main.fork(context)?;
            main.rewind(self.prompt_rows);
            Item::text(&self.model, &writer.transcript.reply)?.append_to(context, &self.model, &mut main)?;
            (self.branches.main, self.reencoded) = (main, true);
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
            return Ok(if step.done && updates > 0 { Step { done: false, steps_left: updates, ..step } } else { step });
        }
        ensure!(updates > 0, State, "the request has finished");
        self.settle_thought(context)?;
        self.painter.as_mut().expect("it has updates left").step(context, &self.model, &self.branches)
    }

    fn prepare_batch(context: &Context, samplers: &mut [&mut Self]) -> Result<()> {
        let (model, mut replies, mut images, mut leader) = (samplers[0].model.clone(), Vec::new(), Vec::new(), None);
        for sampler in samplers {
            let (writing, unsettled) = (sampler.is_writing(), sampler.awaits_reencoding());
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
            append_ids(context, &self.model, &mut memory, &closing)?;
        }
        Ok(Box::new(Cache { model: self.model.clone(), memory, intake: self.intake }))
    }
}
