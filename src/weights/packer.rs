//! Writing a packed model. The family loads as usual and hands over what it quantises; all else that it read is then copied.

use super::entry::Selection;
use super::folder::read_small_file;
use super::packed::{FORMAT, MANIFEST, Manifest, PACKED, hash_of};
use super::source::{Opened, Reads};
use super::{Source, safetensors};
use crate::device::Queue;
use crate::platform::{self, entries_of};
use rillet_base::ffi::c_string;
use rillet_base::{Error, Map, Result, Tensor, decode_text, ensure, error, long_path, packed_name, real_path};
use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use tempfile::TempDir;

/// The bytes that are held in host memory before they are written.
const SHARD_BYTES: usize = 1 << 30;
const LICENCE_NAMES: [&str; 4] = ["LICENSE", "LICENCE", "NOTICE", "COPYING"];

pub struct Packer {
    destination: PathBuf,
    /// Whether the destination is there already. It may then be a mount point, which can be filled and not replaced.
    fills_folder: bool,
    /// Where the files are until they are all there. Only the user can enter it.
    partial: TempDir,
    manifest: Manifest,
    /// The tensors still to write, by the path of their file.
    unwritten: BTreeMap<String, BTreeMap<String, Tensor>>,
}

fn unwritable(folder: &Path, cause: impl std::fmt::Display) -> Error {
    error!(Io, "cannot write {}: {cause}", folder.display())
}

/// Such as `License.txt`, `LICENSE-APACHE` and `MODEL_LICENSE`, but not `license_keys.txt`.
fn is_licence(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path);
    let stem = name.split('.').next().unwrap_or(name);
    LICENCE_NAMES.iter().any(|word| stem.eq_ignore_ascii_case(word) || stem.split(['-', '_']).any(|part| part == *word))
}

fn mode_of(path: &Path) -> u32 {
    path.metadata().map_or(0o777, |metadata| platform::mode_of(&metadata))
}

/// The permissions of a copy: who may read the original, through the folders that lead to it from the model's.
fn mode_for(source: &Source, path: &str) -> u32 {
    let file = source.resolve(path);
    let folders =
        file.ancestors().skip(1).take_while(|folder| folder.starts_with(&source.root) && *folder != source.root);
    folders.fold(mode_of(&file) & 0o066 | 0o600, |mode, folder| {
        let shut_out = [0o070, 0o007].into_iter().filter(|class| mode_of(folder) & class & 0o111 == 0);
        mode & !shut_out.sum::<u32>()
    })
}

/// The user's umask narrows `mode`.
fn write_file(path: &Path, mode: u32, bytes: &[u8]) -> io::Result<Permissions> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let mut file = platform::create_file(path, mode)?;
    file.write_all(bytes).and_then(|()| file.sync_all())?;
    Ok(file.metadata()?.permissions())
}

impl Packer {
    pub fn new(source: &Source, destination: &Path) -> Result<Self> {
        let io = |error| unwritable(destination, error);
        let destination = real_path(destination).or_else(|_| std::path::absolute(destination)).map_err(io)?;
        // A new file system has `lost+found`.
        let is_empty = || entries_of(&destination).iter().all(|entry| entry.ends_with("lost+found"));
        let fills_folder = destination.exists();
        ensure!(
            !fills_folder || destination.is_dir() && is_empty(),
            InvalidArgument,
            "{} exists; name a new or empty folder",
            destination.display()
        );
        let place = destination.parent().filter(|_| !fills_folder).unwrap_or(&destination);
        let mut builder = tempfile::Builder::new();
        platform::permissions(0o700).map(|private| builder.permissions(private));
        let partial = builder.prefix("rillet-").suffix(".partial").tempdir_in(long_path(place)).map_err(io)?;
        let packer =
            Self { destination, fills_folder, partial, manifest: Manifest::default(), unwritten: BTreeMap::new() };
        platform::create_folder(&packer.folder(), mode_of(&source.root) & 0o077 | 0o700).map_err(io)?;
        Ok(packer)
    }

    fn folder(&self) -> PathBuf {
        self.partial.path().join("model")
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
        safetensors::write(&self.folder().join(&shard), &tensors, (PACKED, &FORMAT.to_string()))
            .map_err(|error| unwritable(&self.destination, error))?;
        self.manifest.weights.entry(path.to_owned()).or_default().shards.push(shard);
        Ok(())
    }

    fn copy_weights(
        &mut self,
        queue: &Queue,
        Opened { weights, path, .. }: &Opened,
        progress: impl Fn(usize, usize) -> Result<()>,
    ) -> Result<()> {
        self.manifest.weights.entry(path.clone()).or_default().metadata = Some(weights.metadata.clone());
        for (index, (name, entry)) in weights.entries.iter().enumerate() {
            progress(index, weights.entries.len())?;
            // No family can read a type that the core does not know.
            if entry.dtype.is_ok() && !self.manifest.weights[path].replaced.contains_key(name) {
                self.add(
                    path,
                    name.clone(),
                    queue.to_host(&weights.stored(queue, name, &entry.shape, Selection::All)?)?,
                )?;
            }
        }
        self.manifest.weights.entry(path.clone()).or_default().hash = Some(hash_of(&queue.device.threads, weights)?);
        self.write_shard(path)
    }

    /// Syncs the shards of a file. Their writer makes them private, whatever `mode` and the user's umask allow.
    fn settle_shards(&self, path: &str, mode: u32) -> io::Result<()> {
        let probe = self.partial.path().join("umask");
        let permissions = write_file(&probe, mode, &[])?;
        fs::remove_file(probe)?;
        self.manifest.weights[path].shards.iter().try_for_each(|shard| {
            let file = File::options().write(true).open(self.folder().join(shard))?;
            file.set_permissions(permissions.clone()).and_then(|()| file.sync_all())
        })
    }

    /// Gives the mode that suits the manifest, which holds the texts from outside the folder.
    fn copy_small_files(&mut self, source: &Source, reads: &Reads) -> io::Result<u32> {
        let (folder, mut manifest_mode) = (self.folder(), 0o666);
        for (path, bytes) in &reads.small_files {
            let mode = mode_for(source, path);
            if source.files.contains(&c_string(path)) {
                write_file(&folder.join("files").join(path), mode, bytes)?;
            } else if let Ok(text) = decode_text(bytes) {
                self.manifest.texts.insert(path.clone(), text);
                manifest_mode &= mode;
            } else {
                let copy = format!("outside-{:05}", self.manifest.binaries.len() + 1);
                write_file(&folder.join(&copy), mode, bytes)?;
                self.manifest.binaries.insert(path.clone(), copy);
            }
        }
        Ok(manifest_mode)
    }

    fn copy_licences(&self, source: &Source, reads: &Reads) -> Result<()> {
        for path in source.files.iter().filter_map(|path| path.to_str().ok()) {
            let from = source.resolve(path);
            if is_licence(path) && from.is_file() && !reads.small_files.contains_key(path) {
                let (to, bytes) = (self.folder().join("files").join(path), read_small_file(&from, false)?);
                write_file(&to, mode_for(source, path), &bytes)
                    .map_err(|error| unwritable(&self.destination, error))?;
            }
        }
        Ok(())
    }

    /// The manifest goes last, since it makes the folder a model.
    fn place(&self) -> io::Result<()> {
        if !self.fills_folder {
            return fs::rename(self.folder(), &self.destination);
        }
        let mut entries = entries_of(&self.folder());
        entries.sort_by_key(|entry| entry.ends_with(MANIFEST));
        let placed = |entry: &PathBuf| self.destination.join(entry.file_name().unwrap_or_default());
        for (index, entry) in entries.iter().enumerate() {
            if let Err(error) = fs::rename(entry, placed(entry)) {
                entries[..index].iter().for_each(|entry| _ = fs::rename(placed(entry), entry));
                return Err(error);
            }
        }
        Ok(())
    }

    /// `reads` are the files that the model is made of.
    pub fn finish(
        mut self,
        queue: &Queue,
        (source, reads): (&Source, &Reads),
        options: &Map,
        progress: impl Fn(usize, usize) -> Result<()>,
    ) -> Result<()> {
        let destination = self.destination.clone();
        let io = |error| unwritable(&destination, error);
        let by_path: BTreeMap<_, _> = reads.weights.iter().map(|opened| (opened.path.as_str(), opened)).collect();
        for (path, opened) in by_path {
            self.copy_weights(queue, opened, &progress)?;
            self.settle_shards(path, mode_for(source, path) & (opened.weights.mode() | 0o600)).map_err(io)?;
        }
        let manifest_mode = self.copy_small_files(source, reads).map_err(io)?;
        self.copy_licences(source, reads)?;
        self.manifest.format = FORMAT;
        self.manifest.options = options.0.iter().map(|(name, value)| (name.clone(), value.to_json())).collect();
        let manifest = format!("{:#}\n", serde_json::json!(self.manifest));
        write_file(&self.folder().join(MANIFEST), manifest_mode, manifest.as_bytes())
            .and_then(|_| self.place())
            .map_err(io)
    }
}
