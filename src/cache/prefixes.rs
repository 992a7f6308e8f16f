//! Keys and values that requests share, by the labels of their rows. Labels are compared whole, so nothing collides.

use super::Kv;
use crate::device::{Account, Reclaimable};
use crate::lock;
use rillet_base::{Map, Result, whole_rows};
use std::collections::HashMap;
use std::sync::{Arc, Mutex};

/// A shorter part of a prefix saves less than its extent then costs.
const FEWEST_ROWS: usize = 8;
/// Bounds the search.
const MOST_ENTRIES: usize = 1024;

pub struct Prefixes {
    most_bytes: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The least recently used first.
    entries: Vec<Entry>,
    hits: usize,
    misses: usize,
    reused_rows: usize,
    evictions: usize,
}

struct Entry {
    model: u64,
    account: Arc<Account>,
    labels: Vec<u64>,
    kv: Kv,
}

impl Entry {
    fn common_rows(&self, model: u64, labels: &[u64]) -> usize {
        let same =
            self.labels.iter().zip(labels).take_while(|(own, other)| self.model == model && own == other).count();
        whole_rows(&labels[..same])
    }
}

impl State {
    /// An extent that entries share counts once.
    fn bytes(&self, account: Option<&Arc<Account>>) -> usize {
        self.entries
            .iter()
            .filter(|entry| entry.account.matches(account))
            .flat_map(|entry| entry.kv.allocations())
            .collect::<HashMap<_, _>>()
            .values()
            .sum()
    }
}

impl Prefixes {
    pub fn new(most_bytes: usize) -> Self {
        Self { most_bytes, state: Mutex::default() }
    }

    /// The longest prefix that is kept and how many rows it has, if that is more than the `held` ones.
    pub fn find(&self, model: u64, labels: &[u64], held: usize) -> Result<Option<(Kv, usize)>> {
        let mut state = lock(&self.state);
        let best = state.entries.iter().map(|entry| entry.common_rows(model, labels)).zip(0..).max();
        let Some((rows, index)) =
            best.filter(|(rows, _)| *rows > held && *rows >= labels.len().min(held + FEWEST_ROWS))
        else {
            state.misses += 1;
            return Ok(None);
        };
        let mut kv = state.entries[index].kv.fork()?;
        kv.truncate(rows)?;
        state.entries[index..].rotate_left(1);
        (state.hits, state.reused_rows) = (state.hits + 1, state.reused_rows + rows - held);
        Ok(Some((kv, rows)))
    }

    pub fn is_off(&self) -> bool {
        self.most_bytes == 0
    }

    /// `kv` has a row for each label.
    pub fn store(&self, model: u64, account: &Arc<Account>, labels: &[u64], kv: Kv) {
        let mut state = lock(&self.state);
        let covers = |entry: &Entry| entry.model == model && entry.labels.starts_with(labels);
        if kv.allocations().map(|(_, bytes)| bytes).sum::<usize>() > self.most_bytes || state.entries.iter().any(covers)
        {
            return;
        }
        state.entries.retain(|entry| entry.model != model || !labels.starts_with(&entry.labels));
        state.entries.push(Entry { model, account: account.clone(), labels: labels.to_vec(), kv });
        while state.entries.len() > MOST_ENTRIES || state.bytes(None) > self.most_bytes {
            state.entries.remove(0);
            state.evictions += 1;
        }
    }

    pub fn forget(&self, model: u64) {
        lock(&self.state).entries.retain(|entry| entry.model != model);
    }

    pub fn describe(&self) -> Map {
        let state = lock(&self.state);
        Map::new()
            .with("entries", state.entries.len())
            .with("bytes", state.bytes(None))
            .with("hits", state.hits)
            .with("misses", state.misses)
            .with("reused_rows", state.reused_rows)
            .with("evictions", state.evictions)
    }
}

impl Reclaimable for Prefixes {
    fn reclaimable_bytes(&self, account: Option<&Arc<Account>>) -> usize {
        lock(&self.state).bytes(account)
    }

    fn reclaim(&self) -> bool {
        let mut state = lock(&self.state);
        state.evictions += state.entries.len();
        state.entries.drain(..).count() > 0
    }
}
