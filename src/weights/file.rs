//! An open weight file. It is read and never mapped, so one that is cut short or overwritten gives an error, and neither a
//! signal nor mixed weights.

use crate::device::cpu::Threads;
use crate::lock;
use crate::platform::{self, FileExt};
use rillet_base::{Error, Result, ensure, error, try_filled};
use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Mutex;
use std::time::SystemTime;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

/// The bytes that one thread reads at a time, and that are hashed as one. Saved state depends on this number.
pub const CHUNK_BYTES: usize = 1 << 19;

pub struct OpenFile {
    pub file: File,
    pub length: usize,
    pub mode: u32,
    /// No other file has these numbers.
    pub stamp: [i64; 6],
    modified: Option<SystemTime>,
    /// The hashes of the chunks that have been read.
    hashes: Mutex<HashMap<Range<usize>, u128>>,
}

/// Runs of `length` bytes, `stride` apart.
#[derive(Clone, Copy)]
pub struct Runs {
    pub start: usize,
    pub length: usize,
    pub stride: usize,
}

impl Runs {
    pub fn one(start: usize, length: usize) -> Self {
        Self { start, length, stride: length }
    }
}

impl OpenFile {
    pub fn open(path: &Path) -> Result<Self> {
        let shown = path.display();
        let io = |error| match path.is_symlink() && !path.exists() {
            true => error!(NotFound, "{shown} is a link to a file that does not exist; download it again"),
            false => Error::io(&shown, &error),
        };
        ensure!(!path.exists() || path.is_file(), BadFile, "{shown} is not a file");
        let file = File::open(path).map_err(io)?;
        let metadata = file.metadata().map_err(io)?;
        let (length, modified, mode) =
            (metadata.len() as usize, metadata.modified().ok(), platform::mode_of(&metadata));
        let stamp = platform::stamp_of(&file).map_err(io)?;
        Ok(Self { file, length, mode, stamp, modified, hashes: Mutex::default() })
    }

    /// The open file stays what it was when another is moved into its place, but not when it is written to.
    pub fn checked(&self, read: std::io::Result<()>) -> Result<()> {
        let now = self.file.metadata().map(|now| (now.len() as usize, now.modified().ok()));
        ensure!(
            now.is_ok_and(|now| now == (self.length, self.modified)),
            BadFile,
            "the file has changed since it was opened; load the model again"
        );
        read.map_err(|error| Error::io("it", &error))
    }

    /// Up to `count` bytes: fewer at the file's end.
    pub fn bytes(&self, start: usize, count: usize) -> Result<Vec<u8>> {
        let mut bytes = try_filled(0, count.min(self.length.saturating_sub(start)))?;
        self.checked(self.file.read_exact_at(&mut bytes, start as u64)).map(|()| bytes)
    }

    /// Fills `to` from the runs laid end to end, less their first `skipped` bytes.
    pub fn read(&self, threads: &Threads, runs: Runs, skipped: usize, to: &mut [u8]) -> Result<()> {
        let read = threads.try_for_each_chunk(to, CHUNK_BYTES, |first, mut chunk| {
            let mut place = skipped + first;
            while !chunk.is_empty() {
                let (run, within) = (place / runs.length, place % runs.length);
                let (piece, rest) = chunk.split_at_mut(chunk.len().min(runs.length - within));
                self.file.read_exact_at(piece, (runs.start + run * runs.stride + within) as u64)?;
                (place, chunk) = (place + piece.len(), rest);
            }
            Ok(())
        });
        self.checked(read)
    }

    /// Fills `to` from a tensor's `bytes`, less the first `skipped`, and hashes each chunk while it is in the processor's
    /// cache. The tensor is read from its start, and `unfinished` carries a chunk from one call to the next.
    pub fn read_and_hash(
        &self,
        threads: &Threads,
        (bytes, skipped): (&Range<usize>, usize),
        to: &mut [u8],
        unfinished: &mut Xxh3,
    ) -> Result<()> {
        let (head, rest) = to.split_at_mut(to.len().min(CHUNK_BYTES - skipped % CHUNK_BYTES));
        let mut pieces: Vec<_> =
            [head].into_iter().chain(rest.chunks_mut(CHUNK_BYTES)).map(|piece| (piece, Xxh3::new())).collect();
        std::mem::swap(&mut pieces[0].1, unfinished);
        let chunk_start = |index: usize| bytes.start + (skipped / CHUNK_BYTES + index) * CHUNK_BYTES;
        let start = |index: usize| chunk_start(index).max(bytes.start + skipped);
        self.checked(threads.try_for_each_chunk(&mut pieces, 1, |first, pieces| {
            (first..).zip(pieces).try_for_each(|(index, (piece, hasher))| {
                self.file.read_exact_at(piece, start(index) as u64).map(|()| hasher.update(piece))
            })
        }))?;
        let mut hashes = lock(&self.hashes);
        for (index, (piece, hasher)) in pieces.into_iter().enumerate() {
            let chunk = chunk_start(index)..bytes.end.min(chunk_start(index + 1));
            if start(index) + piece.len() == chunk.end {
                hashes.insert(chunk, hasher.digest128());
            } else {
                *unfinished = hasher;
            }
        }
        Ok(())
    }

    /// Reads a chunk into `buffer`, which has its length, for its hash alone.
    pub fn hash_chunk(&self, start: usize, buffer: &mut [u8]) -> Result<()> {
        self.checked(self.file.read_exact_at(buffer, start as u64))?;
        let hash = xxh3_128(buffer);
        lock(&self.hashes).insert(start..start + buffer.len(), hash);
        Ok(())
    }

    pub fn known_hash(&self, chunk: &Range<usize>) -> Option<u128> {
        lock(&self.hashes).get(chunk).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An upload reads a tensor in pieces that end anywhere.
    #[test]
    fn chunks_hash_alike_however_a_tensor_is_read() {
        let content: Vec<u8> = (0..3 * CHUNK_BYTES).map(|index| (index * index % 251) as u8).collect();
        let (temporary, threads) = (tempfile::NamedTempFile::new().unwrap(), Threads::new(Some(2)).unwrap());
        std::fs::write(&temporary, &content).unwrap();
        let bytes = 100..content.len() - 7;
        for piece_bytes in [bytes.len(), CHUNK_BYTES, 70_000, CHUNK_BYTES + 256] {
            let (file, mut read, mut unfinished) =
                (OpenFile::open(temporary.path()).unwrap(), vec![0; bytes.len()], Xxh3::new());
            for (index, piece) in read.chunks_mut(piece_bytes).enumerate() {
                file.read_and_hash(&threads, (&bytes, index * piece_bytes), piece, &mut unfinished).unwrap();
            }
            assert!(read == content[bytes.clone()]);
            for start in bytes.clone().step_by(CHUNK_BYTES) {
                let chunk = start..bytes.end.min(start + CHUNK_BYTES);
                assert_eq!(file.known_hash(&chunk), Some(xxh3_128(&content[chunk.clone()])));
            }
        }
    }
}
