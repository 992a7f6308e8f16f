//! A request's guidance branches: the main context, the one without the last text, and the one without images.

use crate::Bagel;
use crate::cache::Cache;
use crate::cached_context::CachedContext;
use crate::history::History;
use crate::items::Item;
use crate::request::Request;
use rillet_nn::llm::Fingerprint;
use rillet_nn::mot::Branch;
use rillet_sdk::{Context, Map, Result, Saved, error, unknown_name};

/// The options that give each branch its context.
const NAMES: [&str; 3] = ["context", "no_text_context", "no_image_context"];

pub struct Branches {
    pub main: CachedContext,
    no_text: Option<CachedContext>,
    /// None for as long as it would equal `main`.
    no_image: Option<CachedContext>,
    /// How many branches guidance uses.
    used: usize,
}

impl Branches {
    /// The branches before any of the request's own items. `image_branches` is none for a text request.
    fn from_contexts(
        context: &Context,
        model: &Bagel,
        options: &Map,
        request: &Request,
        image_branches: Option<usize>,
    ) -> Result<Self> {
        let [main, no_text, no_image] = NAMES.map(|name| context.cache_option::<Cache>(options, name));
        let given = [main?, no_text?, no_image?].map(|cache| cache.map(|cache| &cache.cached));
        let (seed, used) = (options.need("seed", Map::int)?, image_branches.unwrap_or(1));
        let salt = Fingerprint::salt(options).or(given[0].and_then(|cached| cached.kv.salt));
        let start = |index: usize| {
            let mut cached =
                given[index].map_or_else(|| CachedContext::new(context, &model.config), |own| own.fork(context))?;
            cached.kv.salt = salt.or(cached.kv.salt);
            if image_branches.is_none() {
                return Ok(cached);
            }
            History::read(context, model, &cached)?.for_image_request(request.thinking_prompt.as_deref(), seed)
        };
        let main = start(0)?;
        let history = || History::read(context, model, &main);
        let no_text = match given[1] {
            // The last item makes this branch afresh.
            _ if used < 2 || !request.items.is_empty() => None,
            Some(_) => Some(start(1)?),
            None => Some(history()?.without_last_text()?),
        };
        let no_image = match given[2] {
            _ if used < 3 => None,
            Some(_) => Some(start(2)?),
            None => history()?.without_images()?,
        };
        Ok(Self { main, no_text, no_image, used })
    }

    pub fn build(
        context: &Context,
        model: &Bagel,
        options: &Map,
        request: &Request,
        image_branches: Option<usize>,
    ) -> Result<Self> {
        let mut branches = Self::from_contexts(context, model, options, request, image_branches)?;
        let (Request { system, items, negative, .. }, used) = (request, branches.used);
        branches.main.check_capacity(
            model,
            system.iter().chain(items).map(|item| item.token_count(model)).sum::<Result<_>>()?,
        )?;

        system.iter().try_for_each(|system| branches.append(context, model, system))?;
        for (index, item) in items.iter().enumerate() {
            // The no-text branch is the context before the last item if that is a text, and after it if it is an image.
            let (is_text, claims) = (matches!(item, Item::Text(_)), used > 1 && index + 1 == items.len());
            if claims && is_text {
                branches.no_text = Some(branches.main.fork(context)?);
            }
            branches.append(context, model, item)?;
            if claims && !is_text {
                branches.no_text = Some(branches.main.fork(context)?);
            }
        }
        negative
            .iter()
            .zip(&mut branches.no_text)
            .try_for_each(|(negative, cached)| negative.append_to(context, model, cached))?;
        Ok(branches)
    }

    pub fn save(&self) -> Result<Map> {
        let contexts = [Some(&self.main), self.no_text.as_ref(), self.no_image.as_ref()];
        let add = |all: Map, (name, cached): (&str, Option<&CachedContext>)| {
            Ok(all.with(name, cached.map(CachedContext::save).transpose()?))
        };
        NAMES.into_iter().zip(contexts).try_fold(Map::new(), add)
    }

    pub fn restore(context: &Context, model: &Bagel, state: Saved, used: usize) -> Result<Self> {
        let cached = |state| CachedContext::restore(context, model, state);
        Ok(Self {
            main: cached(state.part(NAMES[0])?)?,
            no_text: (used > 1).then(|| cached(state.part(NAMES[1])?)).transpose()?,
            no_image: state.optional(NAMES[2]).filter(|_| used > 2).map(cached).transpose()?,
            used,
        })
    }

    fn append(&mut self, context: &Context, model: &Bagel, item: &Item) -> Result<()> {
        match item {
            Item::Text(_) => self.no_image.iter_mut().try_for_each(|cached| item.append_to(context, model, cached))?,
            Item::Image(_) => self.fork_no_image(context)?,
        }
        item.append_to(context, model, &mut self.main)
    }

    /// Gives the no-image branch a context of its own. Call it before `main` gets anything that this branch must not.
    pub fn fork_no_image(&mut self, context: &Context) -> Result<()> {
        if self.used > 2 && self.no_image.is_none() {
            self.no_image = Some(self.main.fork(context)?);
        }
        Ok(())
    }

    /// The contexts that a guided step runs, in order.
    pub fn distinct(&self) -> Vec<Branch<'_>> {
        let all = [&self.main].into_iter().chain(&self.no_text).chain(&self.no_image);
        all.map(|cached| Branch { kv: &cached.kv, position: cached.position() }).collect()
    }

    pub fn named(&self, name: &str) -> Result<&CachedContext> {
        let index = NAMES.iter().position(|known| *known == name).ok_or_else(|| unknown_name("cache", name, NAMES))?;
        let cached = [Some(&self.main), self.no_text.as_ref(), self.no_image.as_ref().or(Some(&self.main))][index];
        cached
            .filter(|_| index < self.used)
            .ok_or_else(|| error!(State, "`{name}` was not built, since the request's guidance does not use it"))
    }

    pub fn describe(&self) -> Map {
        NAMES.iter().fold(Map::new(), |all, name| all.with(name, self.named(name).ok().map(CachedContext::describe)))
    }
}
