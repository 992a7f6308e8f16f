//! Forks of a rolling KV cache, which copy only the tokens that are overwritten.
//!
//! Attention rounds differently when its keys lie in different extents, so an extent cannot be split into shared and private
//! blocks: a fork would then no longer give the same bits as its original. Instead, the extent stays whole and one fork at a time
//! has it *checked out*. Before that fork overwrites tokens, it saves them in the *snapshots* of the others. A fork that wants the
//! extent while another has it makes a whole copy of its own.

use crate::device::Queue;
use crate::lock;
use rillet_base::{Result, Tensor};
use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

/// How tokens map to an extent's memory: each `tokens` of them fill `length` indices of `axis`.
#[derive(Clone, Copy)]
pub struct Tiling {
    pub axis: usize,
    pub tokens: usize,
    pub length: usize,
}

/// One fork's content of an extent.
pub struct Version {
    shared: Arc<Shared>,
    /// `None` while this fork has the extent checked out. It is locked only after `Shared::forks`.
    snapshot: Mutex<Option<Arc<Snapshot>>>,
}

struct Shared {
    memory: Tensor,
    tiling: Tiling,
    forks: Mutex<Forks>,
}

struct Forks {
    is_checked_out: bool,
    snapshots: Vec<Weak<Snapshot>>,
}

/// The ranges in which a fork's content differs from the memory's, in rising order, each with that content.
#[derive(Default)]
struct Snapshot(Mutex<Vec<(Range<usize>, Tensor)>>);

impl Snapshot {
    /// The parts of `range` that have not been saved.
    fn gaps(&self, range: &Range<usize>) -> Vec<Range<usize>> {
        let saved = lock(&self.0);
        let starts = [0].into_iter().chain(saved.iter().map(|(saved, _)| saved.end));
        let ends = saved.iter().map(|(saved, _)| saved.start).chain([usize::MAX]);
        starts
            .zip(ends)
            .map(|(start, end)| start.max(range.start)..end.min(range.end))
            .filter(|gap| !gap.is_empty())
            .collect()
    }

    fn insert(&self, range: Range<usize>, content: Tensor) {
        let mut saved = lock(&self.0);
        let place = saved.partition_point(|(other, _)| other.start < range.start);
        saved.insert(place, (range, content));
    }
}

impl Shared {
    fn range_of(&self, tokens: &Range<usize>) -> Range<usize> {
        let Tiling { tokens: tile, length, .. } = self.tiling;
        tokens.start / tile * length..tokens.end.div_ceil(tile) * length
    }

    /// Saves a range in each snapshot that lacks it. Snapshots that lack the same part share one copy.
    fn save_for(&self, queue: &Queue, forks: &Forks, range: &Range<usize>) -> Result<()> {
        let mut copies = HashMap::<_, Tensor>::new();
        for snapshot in forks.snapshots.iter().filter_map(Weak::upgrade) {
            for gap in snapshot.gaps(range) {
                if !copies.contains_key(&gap) {
                    let old = self.memory.slice(self.tiling.axis, gap.clone());
                    let copy = queue.owned(old.dtype(), old.shape())?;
                    queue.copy(&old, &copy)?;
                    // Another stream will read the copy.
                    queue.wait()?;
                    copies.insert(gap.clone(), copy);
                }
                snapshot.insert(gap.clone(), copies[&gap].clone());
            }
        }
        Ok(())
    }
}

impl Version {
    /// The only version of memory that nothing else shares.
    pub fn new(memory: Tensor, tiling: Tiling) -> Self {
        let forks = Mutex::new(Forks { is_checked_out: true, snapshots: Vec::new() });
        Self { shared: Arc::new(Shared { memory, tiling, forks }), snapshot: Mutex::default() }
    }

    pub fn is_checked_out(&self) -> bool {
        lock(&self.snapshot).is_none()
    }

    /// Lets any fork take the memory. This fork's work on it must have finished.
    pub fn check_in(&self) {
        self.share();
    }

    /// This fork's snapshot, which it takes now if it has the extent checked out.
    fn share(&self) -> Arc<Snapshot> {
        let mut forks = lock(&self.shared.forks);
        let new = || {
            let snapshot = Arc::default();
            forks.snapshots.retain(|other| other.strong_count() > 0);
            forks.snapshots.push(Arc::downgrade(&snapshot));
            forks.is_checked_out = false;
            snapshot
        };
        lock(&self.snapshot).get_or_insert_with(new).clone()
    }

    /// Puts this fork's content in the memory, and takes it. If another fork has it, this gives a copy instead.
    pub fn check_out(&self, queue: &Queue) -> Result<Option<Tensor>> {
        let Some(snapshot) = lock(&self.snapshot).clone() else { return Ok(None) };
        let (Shared { memory, tiling: Tiling { axis, .. }, .. }, mut forks) = (&*self.shared, lock(&self.shared.forks));
        let (saved, copy) =
            (lock(&snapshot.0).clone(), forks.is_checked_out.then(|| queue.owned(memory.dtype(), memory.shape())));
        let copy = copy.transpose()?;
        match &copy {
            Some(copy) => {
                let unchanged = snapshot.gaps(&(0..memory.shape()[*axis]));
                unchanged
                    .into_iter()
                    .try_for_each(|gap| queue.copy(&memory.slice(*axis, gap.clone()), &copy.slice(*axis, gap)))?
            }
            None => saved.iter().try_for_each(|(range, _)| self.shared.save_for(queue, &forks, range))?,
        }
        let place = copy.as_ref().unwrap_or(memory);
        saved.iter().try_for_each(|(range, content)| queue.copy(content, &place.slice(*axis, range.clone())))?;
        // Once the lock is released, another fork may overwrite or free what these copies read.
        queue.wait()?;
        if copy.is_none() {
            forks.is_checked_out = true;
            *lock(&self.snapshot) = None;
        }
        Ok(copy)
    }

    /// Makes these tokens writable. The extent must be checked out.
    pub fn prepare_write(&self, queue: &Queue, tokens: &Range<usize>) -> Result<()> {
        self.shared.save_for(queue, &lock(&self.shared.forks), &self.shared.range_of(tokens))
    }

    /// Whether a write to these tokens would change no other fork.
    pub fn is_writable(&self, tokens: &Range<usize>) -> bool {
        let (forks, range) = (lock(&self.shared.forks), self.shared.range_of(tokens));
        self.is_checked_out()
            && forks.snapshots.iter().filter_map(Weak::upgrade).all(|other| other.gaps(&range).is_empty())
    }
}

impl Clone for Version {
    /// Forks the version. Afterwards neither has the extent checked out, so the first to go on gets it.
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), snapshot: Mutex::new(Some(self.share())) }
    }
}

impl Drop for Version {
    fn drop(&mut self) {
        if self.is_checked_out() {
            lock(&self.shared.forks).is_checked_out = false;
        }
    }
}
