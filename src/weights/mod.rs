//! Weight files: a reader for each container, and the path from a stored tensor to the device.

mod codecs;
mod comfy;
mod entry;
mod file;
mod folder;
mod gguf;
mod hash;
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

pub use file::CHUNK_BYTES;
pub use folder::folder_of;
pub use hash::add_field;
pub use packer::Packer;
pub use read::{Lora, ReadRequest};
pub use source::{Opened, Reads, Source};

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
/// The most that parsing JSON or a pickle takes for each of its bytes. The parsers cannot report a lack of memory.
pub const PARSED_BYTES: usize = 64;

/// The tensors of one file, or of a set of shards.
pub struct Weights {
    pub path: String,
    pub entries: BTreeMap<String, Entry>,
    /// The `__metadata__` of a safetensors header.
    pub metadata: BTreeMap<String, String>,
}

/// `end` is where the header says that the data ends.
fn check_whole(end: usize, file: &OpenFile) -> Result<()> {
    let missing = end.saturating_sub(file.length);
    ensure!(missing == 0, BadFile, "the file is cut short: {missing} bytes are missing; download it again");
    Ok(())
}

impl Weights {
    fn new(path: String, entries: BTreeMap<String, Entry>) -> Self {
        Self { path, entries, metadata: BTreeMap::new() }
    }

    /// Tells the container from the content, since names mislead.
    fn open(path: &Path) -> Result<Self> {
        let (shown, file) = (path.display().to_string(), Arc::new(OpenFile::open(path)?));
        let mut metadata = BTreeMap::new();
        let mut read = || {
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
                _ => safetensors::entries(&file, &mut metadata),
            }?;
            let count = entries.len();
            ensure!(count <= MOST_TENSORS, BadFile, "it has {count} tensors; the most is {MOST_TENSORS}");
            Ok(entries)
        };
        Ok(Self { entries: read().map_err(|error| error.within(&shown))?, path: shown, metadata })
    }

    /// A hash of every name and shape, and of a sample of every tensor. Saved state of format 1 holds it, so it must
    /// never change. A GGUF's tokenizer is no part of it.
    fn sampled_digest(&self) -> Result<u64> {
        let mut hasher = Xxh3::new();
        for (name, entry) in self.entries.iter().filter(|(name, _)| !name.starts_with("gguf/tokenizer.")) {
            hasher.update(name.as_bytes());
            hasher.update(bytemuck::cast_slice(&entry.shape));
            entry.sample(&mut hasher).map_err(|error| error.within(&self.path))?;
        }
        Ok(hasher.digest())
    }

    fn is_made_up(&self) -> bool {
        self.entries.values().any(|entry| matches!(entry.data, Data::Recipe(_)))
    }

    /// The permissions that all of its files have.
    fn mode(&self) -> u32 {
        self.entries.values().flat_map(Entry::places).fold(0o777, |mode, place| mode & place.file.mode)
    }

    pub fn entry(&self, name: &str) -> Result<&Entry> {
        self.entries.get(name).ok_or_else(|| error!(BadFile, "{} has no tensor `{name}`", self.path))
    }
}
