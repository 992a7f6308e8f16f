//! A context as an object of its own, which callers fill, fork, and start samplers from.

use crate::Bagel;
use crate::items::{Intake, Item};
use crate::memory::Memory;
use crate::sizes::check_order;
use rillet_nn::llm::ControlTokens;
use rillet_sdk::{Context, Map, Object, Result, Saved, ensure};
use std::sync::Arc;

pub struct Cache {
    pub model: Arc<Bagel>,
    pub memory: Memory,
    pub intake: Intake,
}

impl Object for Cache {
    type Model = Bagel;

    fn create(context: &Context, model: &Arc<Bagel>, _task: &str, options: &Map) -> Result<Self> {
        check_order(options)?;
        Ok(Self {
            model: model.clone(),
            intake: Intake::read(model, options)?,
            memory: Memory::import(context, model, options)?,
        })
    }

    fn describe(&self) -> Map {
        self.memory.describe()
    }

    fn save(&self, _context: &Context) -> Result<Map> {
        Ok(self.intake.add_to(self.memory.save()?))
    }

    fn restore(context: &Context, model: &Arc<Bagel>, _task: &str, _options: &Map, state: Saved) -> Result<Self> {
        Ok(Self {
            model: model.clone(),
            intake: Intake::read(model, state.0)?,
            memory: Memory::restore(context, model, state)?,
        })
    }
}

impl rillet_sdk::Cache for Cache {
    fn append(&mut self, context: &Context, updates: &Map) -> Result<()> {
        let Self { model, memory, intake } = self;
        let image = updates
            .tensor("image")
            .map(|image| intake.image(context, model, image, updates.flag("for_editing"), updates.tensor("noise")));
        ensure!(image.is_some() || updates.get("noise").is_none(), InvalidArgument, "`noise` needs an `image`");
        let text = updates.text("text").map(|text| Item::text(model, text, ControlTokens::read(updates)));
        let items: Vec<Item> = image.into_iter().chain(text).collect::<Result<_>>()?;
        ensure!(!items.is_empty(), InvalidArgument, "give a `text` or an `image` to append");
        memory.check_room(model, items.iter().map(|item| item.rows(model)).sum::<Result<_>>()?)?;
        let before = memory.rows();
        items.iter().try_for_each(|item| item.append_to(context, model, memory)).inspect_err(|_| memory.rewind(before))
    }

    fn fork(&self, context: &Context) -> Result<Self> {
        Ok(Self { model: self.model.clone(), memory: self.memory.fork(context)?, intake: self.intake })
    }

    fn truncate(&mut self, context: &Context, length: usize) -> Result<()> {
        self.memory.truncate(context, length)
    }

    fn export(&self, context: &Context) -> Result<Map> {
        Ok(self.intake.add_to(self.memory.export(context)?))
    }
}
