//! Weight files: a reader for each container, and the path from a stored tensor to the device.

mod codecs;
mod entry;
mod file;
mod gguf;
mod packed;
mod packer;
mod pickle;
mod read;
mod recipe;
mod safetensors;
mod scales;
mod shards;
mod source;
mod torch;

pub use packer::Packer;
pub use read::{Adapter, ReadRequest};
pub use source::Source;

use entry::{Data, Entry};
use file::OpenFile;
use rillet_base::{Result, bail, ensure, error};
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use xxhash_rust::xxh3::Xxh3;

/// `docs/limits.md` states these.
const LARGEST_HEADER: usize = 100_000_000;
const MOST_TENSORS: usize = 500_000;
const LONGEST_NAME: usize = 1024;

/// The tensors of one file, or of a set of shards.
pub struct Weights {
    pub path: String,
    pub entries: BTreeMap<String, Entry>,
}

/// `end` is where the header says that the data ends.
fn check_whole(end: usize, file: &OpenFile) -> Result<()> {
    let missing = end.saturating_sub(file.length);
    ensure!(missing == 0, BadFile, "the file is cut short: {missing} bytes are missing; download it again");
    Ok(())
}

impl Weights {
    /// Tells the container from the content, since names mislead.
    fn open(path: &Path) -> Result<Self> {
        let (shown, file) = (path.display().to_string(), Arc::new(OpenFile::open(path)?));
        let read = || {
            let entries = match &file.bytes(0, 64)?[..] {
                [] => bail!(BadFile, "the file is empty"),
                bytes if bytes.starts_with(b"version https://git-lfs") => {
                    bail!(BadFile, "this is a Git LFS pointer and not the weights; run `git lfs pull`")
                }
                bytes if bytes.trim_ascii_start().to_ascii_lowercase().starts_with(b"<!doctype html") => {
                    bail!(BadFile, "this is a web page and not the weights; download the file itself")
                }
                [b'G', b'G', b'U', b'F', ..] => gguf::entries(&file),
                [b'P', b'K', 3, 4, ..] => torch::entries(&file),
                [0x80, 2, 0x8a, 0x0a, ..] => {
                    bail!(Unsupported, "this is the format of PyTorch before 1.6; save it again with a later version")
                }
                _ => safetensors::entries(&file),
            }?;
            let count = entries.len();
            ensure!(count <= MOST_TENSORS, BadFile, "it has {count} tensors; the most is {MOST_TENSORS}");
            Ok(entries)
        };
        Ok(Self { entries: read().map_err(|error| error.within(&shown))?, path: shown })
    }

    /// Of every name and shape, and of a sample of every tensor. Saved state holds it, so it must never change.
    pub fn digest(&self) -> Result<u64> {
        let mut hasher = Xxh3::new();
        for (name, entry) in &self.entries {
            hasher.update(name.as_bytes());
            hasher.update(bytemuck::cast_slice(&entry.shape));
            entry.sample(&mut hasher).map_err(|error| error.within(&self.path))?;
        }
        Ok(hasher.digest())
    }

    pub fn entry(&self, name: &str) -> Result<&Entry> {
        self.entries.get(name).ok_or_else(|| error!(BadFile, "{} has no tensor `{name}`", self.path))
    }
}
