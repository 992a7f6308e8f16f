//! A request's contexts: the main one, and the two that guidance compares it with.

use crate::Bagel;
use crate::cache::Cache;
use crate::items::Item;
use crate::memory::Memory;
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
    pub fn build(context: &Context, model: &Bagel, options: &Map, items: &[Item], used: usize) -> Result<Self> {
        let given = |index: usize| {
            cache_option::<Cache>(options, NAMES[index]).map(|cache| cache.memory.fork(context)).transpose()
        };
        let or_empty = |index| given(index)?.map_or_else(|| Memory::new(context, &model.config), Ok);
        let mut branches = Self {
            main: or_empty(0)?,
            no_text: (used > 1).then(|| or_empty(1)).transpose()?,
            no_image: if used > 2 { given(2)? } else { None },
            used,
        };
        let text_of =
            |name| options.text(name).filter(|text| !text.is_empty()).map(|text| Item::text(model, text)).transpose();
        let (system, negative) = (text_of("system")?, text_of("negative")?);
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

    pub fn save(&self) -> Map {
        let memories = [Some(&self.main), self.no_text.as_ref(), self.no_image.as_ref()];
        NAMES.iter().zip(memories).fold(Map::new(), |all, (name, memory)| all.with(name, memory.map(Memory::save)))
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
