//! A hash of the calls that have made an object what it is. Each rank saves its shard without telling the others, so this is how
//! they find out, when they load, whether their shards come from one save.

use std::cell::Cell;
use xxhash_rust::xxh3::Xxh3;

#[derive(Default)]
pub struct History(pub Cell<u128>);

impl History {
    pub fn add(&self, call: &[u8]) {
        let mut hasher = Xxh3::new();
        hasher.update(&self.0.get().to_le_bytes());
        hasher.update(call);
        self.0.set(hasher.digest128());
    }
}
