//! Sharing tokens and heads among ranks, whether or not they divide.

use crate::{Result, ffi};
use rillet_abi as abi;
use std::ops::Range;

/// One of `parts` runs that differ by at most one, the longer first.
pub fn share(total: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| total / parts * index + index.min(total % parts);
    start(index)..start(index + 1)
}

/// The lengths of them all.
pub fn shares(total: usize, parts: usize) -> Vec<usize> {
    (0..parts).map(|index| share(total, parts, index).len()).collect()
}

/// Runs of these lengths, one after another.
pub fn runs_of(lengths: &[usize]) -> impl Iterator<Item = Range<usize>> {
    lengths.iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length)..*end))
}

/// A rank's query heads, and the key heads that they read.
#[derive(Clone, Debug, PartialEq)]
pub struct Heads {
    pub queries: Range<usize>,
    pub keys: Range<usize>,
}

impl Heads {
    /// Ranks take whole key heads with their queries. When there are too few, several take one, and share its queries. A
    /// rank with fewer heads than another idles where it would compute heads of padding.
    pub fn share([heads, key_heads]: [usize; 2], parts: usize, index: usize) -> Self {
        let readers = heads / key_heads;
        if parts <= key_heads {
            let keys = share(key_heads, parts, index);
            return Self { queries: keys.start * readers..keys.end * readers, keys };
        }
        let key = (0..key_heads).filter(|key| share(parts, key_heads, *key).end <= index).count();
        let ranks = share(parts, key_heads, key);
        let own = share(readers, ranks.len(), index - ranks.start);
        Self { queries: key * readers + own.start..key * readers + own.end, keys: key..key + 1 }
    }

    pub fn counts(&self) -> [usize; 2] {
        [self.queries.len(), self.keys.len()]
    }
}

/// `rillet_cut`
#[derive(Clone, Debug, PartialEq)]
pub struct Cut {
    pub front: usize,
    pub rear: usize,
    pub runs: Vec<usize>,
}

/// `rillet_split`
#[derive(Clone, Debug)]
pub struct Split {
    pub queries: Cut,
    pub keys: Cut,
}

impl Cut {
    /// Even runs of `tokens`, with none joint.
    pub fn even(tokens: usize, ranks: usize) -> Self {
        Self { front: 0, rear: 0, runs: shares(tokens, ranks) }
    }

    /// With the joint ones.
    pub fn total(&self) -> usize {
        self.front + self.runs.iter().sum::<usize>() + self.rear
    }

    /// The tokens that a rank has.
    pub fn held_by(&self, rank: usize) -> usize {
        self.front + self.runs[rank] + self.rear
    }

    /// Where the runs of some ranks lie among all the tokens.
    pub fn runs_at(&self, ranks: Range<usize>) -> Range<usize> {
        let before = |rank: usize| self.front + self.runs[..rank].iter().sum::<usize>();
        before(ranks.start)..before(ranks.end)
    }

    /// Where the front tokens, those runs and the rear tokens lie.
    pub fn parts(&self, ranks: Range<usize>) -> [Range<usize>; 3] {
        [0..self.front, self.runs_at(ranks), self.total() - self.rear..self.total()]
    }

    /// The C form, which points into `self`.
    fn to_abi(&self) -> abi::Cut {
        abi::Cut { front: self.front, rear: self.rear, runs: self.runs.as_ptr() }
    }
}

impl Split {
    /// The C form, which points into `self`.
    pub fn to_abi(&self) -> abi::Split {
        abi::Split { queries: self.queries.to_abi(), keys: self.keys.to_abi() }
    }

    /// # Safety
    /// Each cut has a run for each of `ranks`.
    pub unsafe fn from_abi(raw: &abi::Split, ranks: usize) -> Result<Self> {
        let cut = |abi::Cut { front, rear, runs }| {
            // SAFETY: the caller's promise.
            unsafe { ffi::slice(runs, ranks, "a cut's runs") }.map(|runs| Cut { front, rear, runs: runs.to_vec() })
        };
        Ok(Self { queries: cut(raw.queries)?, keys: cut(raw.keys)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_query_head_is_on_one_rank_with_its_key_head() {
        for (key_heads, readers, parts) in
            (1..7).flat_map(|k| (1..8).flat_map(move |r| (1..10).map(move |p| (k, r, p))))
        {
            let all: Vec<_> =
                (0..parts).map(|index| Heads::share([key_heads * readers, key_heads], parts, index)).collect();
            assert!(all.iter().flat_map(|heads| heads.queries.clone()).eq(0..key_heads * readers));
            for Heads { queries, keys } in &all {
                let read =
                    |(local, head): (usize, usize)| keys.start + local * keys.len() / queries.len() == head / readers;
                assert!(!keys.is_empty() && queries.clone().enumerate().all(read), "{all:?}");
            }
        }
        assert_eq!(Heads::share([28, 4], 8, 3), Heads { queries: 11..14, keys: 1..2 });
        assert_eq!(runs_of(&shares(7, 3)).collect::<Vec<_>>(), [0..3, 3..5, 5..7]);
    }
}
