//! Scratch memory for one stream.
//!
//! Taking the first place that fits makes a repeated sequence of requests land on the same addresses, so a step that
//! has run once needs no new chunk. Chunks stay until they are released, since graphs refer to them.

use super::memory::ALIGNMENT;
use crate::lock;
use rillet_base::{Owner, Result, ensure};
use std::ops::Range;
use std::sync::{Arc, Mutex};

const SMALLEST_CHUNK: usize = 1 << 20;

struct Chunk {
    /// The addresses in use, in rising order.
    taken: Vec<Range<usize>>,
    whole: Range<usize>,
    _memory: Owner,
}

#[derive(Default, Clone)]
pub struct Arena(Arc<Mutex<Vec<Chunk>>>);

impl PartialEq for Arena {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

struct Loan {
    arena: Arena,
    chunk: usize,
    start: usize,
}

impl Chunk {
    fn take(&mut self, bytes: usize) -> Option<usize> {
        let starts = [self.whole.start].into_iter().chain(self.taken.iter().map(|taken| taken.end));
        let ends = self.taken.iter().map(|taken| taken.start).chain([self.whole.end]);
        let (index, (start, _)) = starts.zip(ends).enumerate().find(|(_, (start, end))| end - start >= bytes)?;
        self.taken.insert(index, start..start + bytes);
        Some(start)
    }
}

impl Arena {
    pub fn take(&self, bytes: usize, grow: impl FnOnce(usize) -> Result<(*mut u8, Owner)>) -> Result<(*mut u8, Owner)> {
        ensure!(bytes < 1 << 56, OutOfMemory, "{bytes} bytes cannot be allocated");
        let bytes = bytes.max(1).next_multiple_of(ALIGNMENT);
        let mut chunks = lock(&self.0);
        let found = chunks.iter_mut().enumerate().find_map(|(index, chunk)| Some((index, chunk.take(bytes)?)));
        let (chunk, start) = match found {
            Some(place) => place,
            None => {
                let size = bytes.max(SMALLEST_CHUNK);
                let (data, memory) = grow(size)?;
                let start = data as usize;
                let first = start..start + bytes;
                chunks.push(Chunk { taken: vec![first], whole: start..start + size, _memory: memory });
                (chunks.len() - 1, start)
            }
        };
        Ok((start as *mut u8, Arc::new(Loan { arena: self.clone(), chunk, start })))
    }

    /// Frees the chunks, unless any of their memory is in use.
    pub fn release(&self) {
        if !self.in_use() {
            lock(&self.0).clear();
        }
    }

    pub fn in_use(&self) -> bool {
        lock(&self.0).iter().any(|chunk| !chunk.taken.is_empty())
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        lock(&self.arena.0)[self.chunk].taken.retain(|taken| taken.start != self.start);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::cell::Cell;

    #[test]
    fn loans_never_overlap_and_a_repeat_needs_no_new_chunk() {
        let (arena, next, grown) = (Arena::default(), Cell::new(ALIGNMENT), Cell::new(0));
        let run = || {
            let (mut live, mut addresses, mut state) = (Vec::<(Range<usize>, Owner)>::new(), Vec::new(), 1u64);
            for _ in 0..2000 {
                state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
                let bytes = (state >> 40) as usize % 3_000_000 + 1;
                if live.len() > 12 {
                    live.swap_remove(bytes % live.len());
                }
                let grow = |size| {
                    grown.set(grown.get() + 1);
                    Ok((next.replace(next.get() + size) as *mut u8, Arc::new(()) as Owner))
                };
                let (data, owner) = arena.take(bytes, grow).unwrap();
                let range = data as usize..data as usize + bytes;
                assert!(live.iter().all(|(other, _)| other.end <= range.start || range.end <= other.start));
                addresses.push(range.start);
                live.push((range, owner));
            }
            (addresses, grown.get())
        };
        assert_eq!(run(), run());
        assert!(!arena.in_use());
    }
}
