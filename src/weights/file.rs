//! An open weight file. It is read and never mapped, so one that is cut short or overwritten gives an error, and neither a
//! signal nor mixed weights.

use crate::device::cpu::Threads;
use rillet_base::{Error, Result, ensure, error};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::SystemTime;

/// What one thread reads at a time.
const TASK_BYTES: usize = 1 << 19;

pub struct OpenFile {
    pub file: File,
    pub length: usize,
    modified: Option<SystemTime>,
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
        Ok(Self { file, length: metadata.len() as usize, modified: metadata.modified().ok() })
    }

    /// The open file stays what it was when another is moved into its place, but not when it is written to.
    fn checked(&self, read: std::io::Result<()>) -> Result<()> {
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
        let mut bytes = vec![0; count.min(self.length.saturating_sub(start))];
        self.checked(self.file.read_exact_at(&mut bytes, start as u64)).map(|()| bytes)
    }

    /// Fills `to` from the runs laid end to end, less their first `skipped` bytes.
    pub fn read(&self, threads: &Threads, runs: Runs, skipped: usize, to: &mut [u8]) -> Result<()> {
        let read = threads.try_for_each_chunk(to, TASK_BYTES, |first, mut chunk| {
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
}
