//! A hash of the calls that have made an object what it is. Each rank saves its share with no word to the others, so this is how
//! they find out, when they load, that their shares are of one save.

use super::identity::add_value;
use crate::context::Context;
use rillet_base::{Map, Result};
use std::cell::Cell;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

#[derive(Default)]
pub struct History(pub Cell<u128>);

impl History {
    /// What stands for a call with these options, among which are the caches with these histories.
    pub fn call<'a>(context: &Context, options: &Map, caches: impl Iterator<Item = &'a Self>) -> Result<[u8; 16]> {
        let mut hasher = Xxh3::new();
        if context.runtime.world.is_some() {
            add_value(&context.queue, &mut hasher, &options.clone().into(), &mut |_, _| Ok(false))?;
        }
        // The caches come in another order on each rank.
        Ok(caches.fold(hasher.digest128(), |sum, cache| sum.wrapping_add(cache.0.get())).to_le_bytes())
    }

    pub fn add(&self, call: &[u8]) {
        let mut hasher = Xxh3::new();
        hasher.update(&self.0.get().to_le_bytes());
        hasher.update(call);
        self.0.set(hasher.digest128());
    }

    /// State of format 1 has no history, so the options that it was made with stand in.
    pub fn of_state(saved: Option<u128>, state: &Map) -> u128 {
        saved.unwrap_or_else(|| {
            xxh3_128(state.map("options").map(Map::to_json).unwrap_or_default().to_string().as_bytes())
        })
    }
}
