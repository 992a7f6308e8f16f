//! A context as an object of its own, which callers fill, fork, and start samplers from.

use crate::Bagel;
use crate::cached_context::CachedContext;
use crate::items::{Item, Preprocessor};
use crate::sizes::check_order;
use rillet_nn::llm::ControlTokens;
use rillet_nn::mot::MotModel;
use rillet_sdk::{Context, Map, Object, Result, Saved, ensure};
use std::sync::Arc;

pub struct Cache {
    pub model: Arc<Bagel>,
    pub cached: CachedContext,
    pub preprocessor: Preprocessor,
}

impl Object for Cache {
    type Model = Bagel;

    fn create(context: &Context, model: &Arc<Bagel>, _task: &str, options: &Map) -> Result<Self> {
        check_order(options)?;
        Ok(Self {
            model: model.clone(),
            preprocessor: Preprocessor::read(model, options)?,
            cached: CachedContext::import(context, model, options)?,
        })
    }

    fn describe(&self) -> Map {
        self.cached.describe()
    }

    fn save(&self, _context: &Context) -> Result<Map> {
        Ok(self.preprocessor.add_to(self.cached.save()?))
    }

    fn restore(context: &Context, model: &Arc<Bagel>, _task: &str, _options: &Map, state: Saved) -> Result<Self> {
        Ok(Self {
            model: model.clone(),
            preprocessor: Preprocessor::read(model, state.0)?,
            cached: CachedContext::restore(context, model, state)?,
        })
    }
}

impl rillet_sdk::Cache for Cache {
    fn append(&mut self, context: &Context, updates: &Map) -> Result<()> {
        let Self { model, cached, preprocessor } = self;
        let image = updates.tensor("image").map(|image| {
            preprocessor.image(context, model, image, updates.flag("for_editing"), updates.tensor("noise"))
        });
        ensure!(image.is_some() || updates.get("noise").is_none(), InvalidArgument, "`noise` needs an `image`");
        let text = updates.text("text").map(|text| Item::text(model, text, ControlTokens::read(updates)));
        let items: Vec<Item> = image.into_iter().chain(text).collect::<Result<_>>()?;
        ensure!(!items.is_empty(), InvalidArgument, "give a `text` or an `image` to append");
        cached.check_capacity(model, items.iter().map(|item| item.token_count(model)).sum::<Result<_>>()?)?;
        let before = cached.token_count();
        let _network = model.network(context)?;
        let appended = items.iter().try_for_each(|item| item.append_to(context, model, cached));
        appended.and_then(|()| model.wait_if_offloaded(context)).inspect_err(|_| cached.rewind(before))
    }

    fn fork(&self, context: &Context) -> Result<Self> {
        Ok(Self { model: self.model.clone(), cached: self.cached.fork(context)?, preprocessor: self.preprocessor })
    }

    fn truncate(&mut self, context: &Context, length: usize) -> Result<()> {
        self.cached.truncate(context, length)
    }

    fn export(&self, context: &Context) -> Result<Map> {
        Ok(self.preprocessor.add_to(self.cached.export(context)?))
    }
}
