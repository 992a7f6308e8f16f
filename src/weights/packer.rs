//! Writing a packed model. The family loads as usual and hands over what it quantises; all else is then copied.

use super::entry::Selection;
use super::packed::{FORMAT, MANIFEST, Manifest};
use super::{Source, safetensors};
use crate::device::Queue;
use crate::platform::entries_of;
use rillet_base::{Error, Map, Result, Tensor, ensure, error, packed_name};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use tempfile::TempDir;

/// What is held in host memory before it is written.
const SHARD_BYTES: usize = 1 << 30;
const WEIGHT_ENDINGS: [&str; 7] = [".safetensors", ".index.json", ".pt", ".pth", ".bin", ".ckpt", ".gguf"];
/// Beyond any tokenizer. A larger file is no part of the model.
const LARGEST_COPIED_FILE: u64 = 64 << 20;

pub struct Packer {
    destination: PathBuf,
    /// Where the folder is until it is whole.
    partial: TempDir,
    manifest: Manifest,
    /// By the path of their file.
    unwritten: BTreeMap<String, BTreeMap<String, Tensor>>,
}

fn unwritable(folder: &Path, cause: impl std::fmt::Display) -> Error {
    error!(Io, "cannot write {}: {cause}", folder.display())
}

impl Packer {
    pub fn new(destination: &Path) -> Result<Self> {
        let io = |error| unwritable(destination, error);
        let destination = destination.canonicalize().or_else(|_| std::path::absolute(destination)).map_err(io)?;
        let free = !destination.exists() || (destination.is_dir() && entries_of(&destination).is_empty());
        ensure!(free, InvalidArgument, "{} exists; name a new or empty folder", destination.display());
        let parent = destination.parent().unwrap_or(&destination);
        let partial = tempfile::Builder::new().prefix("rillet-").suffix(".partial").tempdir_in(parent).map_err(io)?;
        Ok(Self { destination, partial, manifest: Manifest::default(), unwritten: BTreeMap::new() })
    }

    pub fn note_opened(&mut self, path: &str) {
        self.manifest.weights.entry(path.to_owned()).or_default();
    }

    /// `tensor` is dense host memory, and stands for the file's `name`, which has this `shape`.
    pub fn keep(&mut self, path: &str, (name, shape): (&str, &[usize]), form: &str, tensor: Tensor) -> Result<()> {
        self.manifest.weights.entry(path.to_owned()).or_default().replaced.insert(name.to_owned(), shape.to_vec());
        self.add(path, packed_name(name, form), tensor)
    }

    fn add(&mut self, path: &str, name: String, tensor: Tensor) -> Result<()> {
        let tensors = self.unwritten.entry(path.to_owned()).or_default();
        tensors.insert(name, tensor);
        if tensors.values().map(Tensor::bytes).sum::<usize>() >= SHARD_BYTES { self.write_shard(path) } else { Ok(()) }
    }

    fn write_shard(&mut self, path: &str) -> Result<()> {
        let Some(tensors) = self.unwritten.remove(path) else { return Ok(()) };
        let number: usize = self.manifest.weights.values().map(|file| file.shards.len()).sum();
        let shard = format!("weights-{:05}.safetensors", number + 1);
        let (file, io) = (self.partial.path().join(&shard), |error| unwritable(&self.destination, error));
        // The writer makes its file private, whatever the user's own files are.
        let usual = std::fs::File::create(&file).and_then(|empty| empty.metadata()).map_err(io)?.permissions();
        safetensors::write(&file, &tensors, ("rillet_packed", &FORMAT.to_string()))
            .map_err(|error| unwritable(&self.destination, error))?;
        std::fs::set_permissions(&file, usual).map_err(io)?;
        self.manifest.weights.entry(path.to_owned()).or_default().shards.push(shard);
        Ok(())
    }

    fn copy_weights(
        &mut self,
        queue: &Queue,
        source: &Source,
        progress: impl Fn(usize, usize) -> Result<()>,
    ) -> Result<()> {
        for path in self.manifest.weights.keys().cloned().collect::<Vec<_>>() {
            let (weights, _) = source.weights(&path)?;
            for (index, (name, entry)) in weights.entries.iter().enumerate() {
                progress(index, weights.entries.len())?;
                // No family can read a type that the core does not know.
                if entry.dtype.is_ok() && !self.manifest.weights[&path].replaced.contains_key(name) {
                    self.add(
                        &path,
                        name.clone(),
                        queue.to_host(&weights.stored(queue, name, &entry.shape, Selection::All)?)?,
                    )?;
                }
            }
            self.write_shard(&path)?;
        }
        Ok(())
    }

    fn copy_files(&mut self, source: &Source) -> Result<()> {
        for path in source.files.iter().filter_map(|path| path.to_str().ok()) {
            let (from, to) = (source.resolve(path), self.partial.path().join("files").join(path));
            let small = from.metadata().is_ok_and(|file| file.is_file() && file.len() <= LARGEST_COPIED_FILE);
            if small
                && !self.manifest.weights.contains_key(path)
                && !WEIGHT_ENDINGS.iter().any(|ending| path.ends_with(ending))
            {
                let bytes = source.read(path)?;
                let written =
                    to.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| std::fs::write(&to, bytes));
                written.map_err(|error| unwritable(&self.destination, error))?;
            }
        }
        source.texts_from_outside().map(|texts| self.manifest.texts = texts)
    }

    pub fn finish(
        mut self,
        queue: &Queue,
        source: &Source,
        options: &Map,
        progress: impl Fn(usize, usize) -> Result<()>,
    ) -> Result<()> {
        self.copy_weights(queue, source, progress)?;
        self.copy_files(source)?;
        self.manifest.format = FORMAT;
        self.manifest.options = options.0.iter().map(|(name, value)| (name.clone(), value.to_json())).collect();
        let placed =
            std::fs::write(self.partial.path().join(MANIFEST), format!("{:#}\n", serde_json::json!(self.manifest)))
                .and_then(|()| std::fs::rename(self.partial.path(), &self.destination));
        placed.map_err(|error| unwritable(&self.destination, error))
    }
}
