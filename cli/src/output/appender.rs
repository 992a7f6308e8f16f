//! A video file that grows by whole frames.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

pub struct Appender {
    file: File,
    /// Whether the program made the file. Only then may bytes that are written be changed.
    is_own: bool,
    length: u64,
    frames: Arc<AtomicU64>,
}

impl Appender {
    /// `frames` counts the frames that have reached the file.
    pub fn new(file: File, is_own: bool, frames: Arc<AtomicU64>) -> Self {
        Self { file, is_own, length: 0, frames }
    }

    pub fn length(&self) -> u64 {
        self.length
    }

    /// If the disk fills, the part that was written is taken back, so that the file still plays to its end.
    pub fn append(&mut self, parts: &[&[u8]]) -> io::Result<()> {
        let written = parts.iter().try_for_each(|part| self.file.write_all(part));
        match written {
            Ok(()) => self.length += parts.iter().map(|part| part.len() as u64).sum::<u64>(),
            Err(_) if self.is_own => _ = self.file.set_len(self.length),
            Err(_) => {}
        }
        written
    }

    pub fn add_frame(&mut self, parts: &[&[u8]]) -> io::Result<()> {
        self.append(parts)?;
        self.frames.fetch_add(1, Ordering::SeqCst);
        Ok(())
    }

    /// A pipe keeps the header that it was given.
    pub fn replace_header(&self, header: &[u8]) -> io::Result<()> {
        if !self.is_own {
            return Ok(());
        }
        let mut file = &self.file;
        let written = file.rewind().and_then(|()| file.write_all(header));
        file.seek(SeekFrom::End(0)).and(written)
    }
}
