//! The prefix cache: keys and values that requests share, found by the labels of their tokens. Labels are compared whole, so
//! nothing collides.

use super::Kv;
use crate::context::Context;
use crate::device::{Account, Reclaimable};
use crate::lock;
use rillet_base::{Lru, Map, Result, whole_rows};
use std::collections::HashMap;
use std::sync::{Arc, Mutex};

/// A shorter part of a prefix saves less than its extent then costs.
const FEWEST_TOKENS: usize = 8;
/// Bounds the search.
const MOST_ENTRIES: usize = 1024;

pub struct PrefixCache {
    most_bytes: usize,
    state: Mutex<State>,
}

struct State {
    entries: Lru<Prefix, Entry>,
    hits: usize,
    misses: usize,
    reused_tokens: usize,
    evictions: usize,
}

#[derive(Clone, Hash, PartialEq, Eq)]
struct Prefix {
    model: u64,
    labels: Arc<[u64]>,
}

struct Entry {
    account: Arc<Account>,
    kv: Kv,
}

impl Prefix {
    fn common_tokens(&self, model: u64, labels: &[u64]) -> usize {
        let same =
            self.labels.iter().zip(labels).take_while(|(own, other)| self.model == model && own == other).count();
        whole_rows(&labels[..same])
    }
}

impl State {
    /// An extent that entries share counts once.
    fn bytes(&self, account: Option<&Arc<Account>>) -> usize {
        let entries = self.entries.iter().filter(|(_, entry)| entry.account.matches(account));
        entries.flat_map(|(_, entry)| entry.kv.allocations()).collect::<HashMap<_, _>>().values().sum()
    }
}

impl PrefixCache {
    pub fn new(most_bytes: usize) -> Self {
        let state = State { entries: Lru::new(MOST_ENTRIES), hits: 0, misses: 0, reused_tokens: 0, evictions: 0 };
        Self { most_bytes, state: state.into() }
    }

    /// The prefix cache of a context's runtime.
    pub fn of(context: &Context) -> &Self {
        context.services.get()
    }

    /// The longest cached prefix and its length, if that is longer than the `held` tokens that the caller has already.
    pub fn find(&self, model: u64, labels: &[u64], held: usize) -> Result<Option<(Kv, usize)>> {
        let mut state = lock(&self.state);
        let matches = state.entries.iter().map(|(prefix, _)| (prefix.common_tokens(model, labels), prefix));
        let best = matches.max_by_key(|(tokens, _)| *tokens).map(|(tokens, prefix)| (tokens, prefix.clone()));
        let Some((tokens, prefix)) =
            best.filter(|(tokens, _)| *tokens > held && *tokens >= labels.len().min(held + FEWEST_TOKENS))
        else {
            state.misses += 1;
            return Ok(None);
        };
        let mut kv = state.entries.get(&prefix).expect("it was just found").kv.fork()?;
        kv.truncate(tokens)?;
        (state.hits, state.reused_tokens) = (state.hits + 1, state.reused_tokens + tokens - held);
        Ok(Some((kv, tokens)))
    }

    pub fn is_off(&self) -> bool {
        self.most_bytes == 0
    }

    /// `kv` has a token for each label.
    pub fn store(&self, model: u64, account: &Arc<Account>, labels: &[u64], kv: Kv) {
        let mut state = lock(&self.state);
        let is_covered =
            state.entries.iter().any(|(other, _)| other.model == model && other.labels.starts_with(labels));
        if is_covered || kv.allocations().map(|(_, bytes)| bytes).sum::<usize>() > self.most_bytes {
            return;
        }
        state.entries.retain(|other, _| other.model != model || !labels.starts_with(&other.labels));
        state.evictions +=
            state.entries.insert(Prefix { model, labels: labels.into() }, Entry { account: account.clone(), kv });
        while state.bytes(None) > self.most_bytes {
            state.entries.pop_oldest();
            state.evictions += 1;
        }
    }

    pub fn forget(&self, model: u64) {
        lock(&self.state).entries.retain(|prefix, _| prefix.model != model);
    }

    pub fn describe(&self) -> Map {
        let state = lock(&self.state);
        Map::new()
            .with("entries", state.entries.len())
            .with("bytes", state.bytes(None))
            .with("hits", state.hits)
            .with("misses", state.misses)
            .with("reused_rows", state.reused_tokens)
            .with("evictions", state.evictions)
    }
}

impl Reclaimable for PrefixCache {
    fn reclaimable_bytes(&self, account: Option<&Arc<Account>>) -> usize {
        lock(&self.state).bytes(account)
    }

    fn reclaim(&self) -> bool {
        let mut state = lock(&self.state);
        let count = state.entries.len();
        state.evictions += count;
        state.entries.clear();
        count > 0
    }
}
