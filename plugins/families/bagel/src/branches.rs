//! A request's contexts: the main one, and the two that guidance compares it with.

use crate::Bagel;
use crate::cache::Cache;
use crate::history::History;
use crate::items::Item;
use crate::memory::Memory;
use crate::request::Request;
use rillet_nn::llm::Fingerprint;
use rillet_sdk::{Context, Map, Result, Saved, cache_option, error, unknown_name};

/// The options that give each branch its context.
const NAMES: [&str; 3] = ["context", "no_text_context", "no_image_context"];

pub struct Branches {
    pub main: Memory,
    no_text: Option<Memory>,
    /// None for as long as it equals main.
    no_image: Option<Memory>,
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
        let given = NAMES.map(|name| cache_option::<Cache>(options, name).map(|cache| &cache.memory));
        let (seed, used) = (options.need("seed", Map::int)?, image_branches.unwrap_or(1));
        let salt = Fingerprint::salt(options).or(given[0].and_then(|memory| memory.past.salt));
        let start = |index: usize| {
            let mut memory =
                given[index].map_or_else(|| Memory::new(context, &model.config), |own| own.fork(context))?;
            memory.past.salt = salt.or(memory.past.salt);
            if image_branches.is_none() {
                return Ok(memory);
            }
            History::read(context, model, &memory)?.for_image_request(request.thinking_prompt.as_deref(), seed)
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
            None => history()?.without_pictures()?,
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
        branches.main.check_room(model, system.iter().chain(items).map(|item| item.rows(model)).sum::<Result<_>>()?)?;

        system.iter().try_for_each(|system| branches.append(context, model, system))?;
        for (index, item) in items.iter().enumerate() {
            // Only the last item's claim on the no-text branch lasts.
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
            .try_for_each(|(negative, memory)| negative.append_to(context, model, memory))?;
        Ok(branches)
    }

    pub fn save(&self) -> Result<Map> {
        let memories = [Some(&self.main), self.no_text.as_ref(), self.no_image.as_ref()];
        let add = |all: Map, (name, memory): (&str, Option<&Memory>)| {
            Ok(all.with(name, memory.map(Memory::save).transpose()?))
        };
        NAMES.into_iter().zip(memories).try_fold(Map::new(), add)
    }

    pub fn restore(context: &Context, model: &Bagel, state: Saved, used: usize) -> Result<Self> {
        let memory = |state| Memory::restore(context, model, state);
        Ok(Self {
            main: memory(state.part(NAMES[0])?)?,
            no_text: (used > 1).then(|| memory(state.part(NAMES[1])?)).transpose()?,
            no_image: state.optional(NAMES[2]).filter(|_| used > 2).map(memory).transpose()?,
            used,
        })
    }

    fn append(&mut self, context: &Context, model: &Bagel, item: &Item) -> Result<()> {
        match item {
            Item::Text(_) => self.no_image.iter_mut().try_for_each(|memory| item.append_to(context, model, memory))?,
            Item::Image(_) => self.part_from_main(context)?,
        }
        item.append_to(context, model, &mut self.main)
    }

    /// To be called before main gets what the no-image branch does not.
    pub fn part_from_main(&mut self, context: &Context) -> Result<()> {
        if self.used > 2 && self.no_image.is_none() {
            self.no_image = Some(self.main.fork(context)?);
        }
        Ok(())
    }

    /// Those that a step runs, in order.
    pub fn distinct(&self, guided: bool) -> Vec<&Memory> {
        [&self.main].into_iter().chain(self.no_text.iter().chain(&self.no_image).filter(|_| guided)).collect()
    }

    pub fn named(&self, name: &str) -> Result<&Memory> {
        let index = NAMES.iter().position(|known| *known == name).ok_or_else(|| unknown_name("cache", name, NAMES))?;
        let memory = [Some(&self.main), self.no_text.as_ref(), self.no_image.as_ref().or(Some(&self.main))][index];
        memory
            .filter(|_| index < self.used)
            .ok_or_else(|| error!(State, "`{name}` was not built, since the request's guidance does not use it"))
    }

    pub fn describe(&self) -> Map {
        NAMES.iter().fold(Map::new(), |all, name| all.with(name, self.named(name).ok().map(Memory::describe)))
    }
}
