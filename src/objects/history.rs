//! The hashes that go into an object's [`History`].

use crate::context::{Context, History};
use crate::saved::add_value;
use rillet_base::{Map, Result};
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

/// The hash of a call with these options, among which are the caches with these histories.
pub fn of_call<'a>(context: &Context, options: &Map, caches: impl Iterator<Item = &'a History>) -> Result<[u8; 16]> {
    let mut hasher = Xxh3::new();
    if context.services.world.is_some() {
        add_value(&context.queue, &mut hasher, &options.clone().into(), &mut |_, _| Ok(false))?;
    }
    // The caches come in another order on each rank.
    Ok(caches.fold(hasher.digest128(), |sum, cache| sum.wrapping_add(cache.0.get())).to_le_bytes())
}

/// The history of saved state. Format 1 has none, so the options that the object was made with stand in.
pub fn of_state(saved: Option<u128>, state: &Map) -> u128 {
    saved.unwrap_or_else(|| xxh3_128(state.map("options").map(Map::to_json).unwrap_or_default().to_string().as_bytes()))
}
