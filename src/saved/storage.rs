//! The bytes of saved state, in a file or a buffer, with a running checksum.

use super::CHECKSUM_BYTES;
use crate::platform;
use rillet_base::{Error, ErrorKind, Result, ensure, long_path, real_path};
use std::fmt;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;
use xxhash_rust::xxh3::Xxh3;

pub enum Target<'a> {
    File(&'a Path),
    Buffer(&'a mut [u8]),
    /// Only the size is wanted.
    Nowhere,
}

#[derive(Clone, Copy)]
pub enum Origin<'a> {
    File(&'a Path),
    Buffer(&'a [u8]),
}

impl fmt::Display for Origin<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(path) => path.display().fmt(formatter),
            Self::Buffer(_) => formatter.write_str("the buffer"),
        }
    }
}

enum Sink<'a> {
    /// A temporary file, which replaces the file at that path once it is whole.
    File(BufWriter<NamedTempFile>, PathBuf),
    Buffer(&'a mut [u8]),
}

pub struct Writer<'a> {
    sink: Sink<'a>,
    hasher: Box<Xxh3>,
}

fn unwritable(path: &Path, error: &io::Error) -> Error {
    Error::new(ErrorKind::of_io(error), format!("cannot write {}: {}", path.display(), error.kind()))
}

impl<'a> Writer<'a> {
    pub fn open(target: Target<'a>, bytes: usize) -> Result<Option<Self>> {
        let sink = match target {
            Target::Nowhere => return Ok(None),
            Target::Buffer(buffer) => {
                ensure!(
                    buffer.len() >= bytes,
                    InvalidArgument,
                    "`buffer_size` is {}, and the state takes {bytes} bytes",
                    buffer.len()
                );
                Sink::Buffer(buffer)
            }
            Target::File(path) => {
                let (path, old) = (real_path(path).unwrap_or(path.into()), path.metadata().ok());
                ensure!(
                    old.as_ref().is_none_or(|old| old.is_file()),
                    InvalidArgument,
                    "{} is not a plain file",
                    path.display()
                );
                let (long, mode) = (long_path(&path), old.as_ref().map_or(0o666, platform::mode_of));
                let folder = long.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
                let file = tempfile::Builder::new()
                    .prefix("rillet-")
                    .suffix(".partial")
                    .make_in(folder, |partial| platform::create_file(partial, mode));
                let old = old.and_then(|_| platform::permissions(mode));
                // The umask narrows the mode of a new file, and the old one's is to stay.
                let file =
                    file.and_then(|file| old.map_or(Ok(()), |old| file.as_file().set_permissions(old)).map(|()| file));
                Sink::File(BufWriter::new(file.map_err(|error| unwritable(&path, &error))?), path)
            }
        };
        Ok(Some(Self { sink, hasher: Box::default() }))
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.hasher.update(bytes);
        match &mut self.sink {
            Sink::File(file, path) => file.write_all(bytes).map_err(|error| unwritable(path, &error)),
            Sink::Buffer(rest) => rest.write_all(bytes).map_err(|error| unwritable(Path::new("the buffer"), &error)),
        }
    }

    /// Writes the checksum of all the bytes so far.
    pub fn write_checksum(&mut self) -> Result<()> {
        self.write(&self.hasher.digest128().to_le_bytes())
    }

    pub fn finish(self) -> Result<()> {
        let Sink::File(file, path) = self.sink else { return Ok(()) };
        let place = || {
            let file = file.into_inner()?;
            file.as_file().sync_all()?;
            Ok(file.persist(long_path(&path)).map(drop)?)
        };
        place().map_err(|error: io::Error| unwritable(&path, &error))
    }
}

pub struct Reader<'a> {
    source: Box<dyn Read + 'a>,
    pub length: usize,
    hasher: Box<Xxh3>,
}

impl<'a> Reader<'a> {
    pub fn open(origin: Origin<'a>) -> Result<Self> {
        let (source, length): (Box<dyn Read>, _) = match origin {
            Origin::Buffer(bytes) => (Box::new(bytes), bytes.len()),
            Origin::File(path) => {
                let failed = |error| Error::io(origin, &error);
                ensure!(!path.is_dir(), BadFile, "{origin} is a folder");
                let file = File::open(path).map_err(failed)?;
                // A pipe's length shows only when it ends.
                let length = Some(file.metadata().map_err(failed)?).filter(|file| file.is_file());
                let length = length.map_or(usize::MAX, |file| file.len() as usize);
                (Box::new(BufReader::new(file)), length)
            }
        };
        Ok(Self { source, length, hasher: Box::default() })
    }

    pub fn expect_at_least(&self, bytes: usize) -> Result<()> {
        ensure!(self.length >= bytes, BadFile, "it is cut short: it has {} bytes, of at least {bytes}", self.length);
        Ok(())
    }

    pub fn read(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.source.read_exact(bytes).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => Error::new(ErrorKind::BadFile, "it is cut short"),
            _ => Error::io("it", &error),
        })?;
        self.hasher.update(bytes);
        Ok(())
    }

    pub fn check_checksum(&mut self) -> Result<()> {
        let (expected, mut stored) = (self.hasher.digest128().to_le_bytes(), [0; CHECKSUM_BYTES]);
        self.read(&mut stored)?;
        ensure!(stored == expected, BadFile, "it is damaged: its checksum does not match");
        Ok(())
    }
}
