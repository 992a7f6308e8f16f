//! A packed model: its weights as a family has quantised them. `docs/packing.md` gives the format.

use super::folder::{is_named_as_weights, read_small_file};
use super::source::leads_to;
use super::{Data, Entry, Weights};
use crate::device::cpu::Threads;
use crate::platform::entries_of;
use rillet_base::{Dtype, Error, Result, decode_text, ensure, error};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

pub const MANIFEST: &str = "packed.json";
pub const FORMAT: u64 = 1;
/// `weights_metadata` documents these two keys.
pub const PACKED: &str = "rillet_packed";
pub const PACKED_AS: &str = "rillet_packed_as";

#[derive(Default, Deserialize, Serialize)]
pub struct Manifest {
    pub format: u64,
    /// The load options that the model was packed with.
    pub options: serde_json::Map<String, Json>,
    /// The weight files, by the path under which the family opened each.
    pub weights: BTreeMap<String, PackedFile>,
    /// Settings files from outside the model's folder.
    pub texts: BTreeMap<String, String>,
    /// The files that are not text, and the names of their copies.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub binaries: BTreeMap<String, String>,
}

#[derive(Default, Deserialize, Serialize)]
pub struct PackedFile {
    pub shards: Vec<String>,
    /// The shapes of the tensors that are there only in other forms.
    pub replaced: BTreeMap<String, Vec<usize>>,
    /// A hash of all the original's tensors. A pack of release 0.1.0 has neither this field nor the next.
    pub hash: Option<String>,
    /// The original's, from its header.
    pub metadata: Option<BTreeMap<String, String>>,
}

pub struct Packed {
    folder: PathBuf,
    pub manifest: Manifest,
}

/// `NAME`, for a tensor that is stored as `packed/FORM/NAME`.
pub fn original_name(stored: &str) -> Option<&str> {
    Some(stored.strip_prefix("packed/")?.split_once('/')?.1)
}

pub fn hash_of(threads: &Threads, weights: &Weights) -> Result<String> {
    weights.hash_all(threads, &|_, _| Ok(())).map(|hash| format!("{hash:032x}"))
}

fn differs(path: &str) -> Error {
    error!(
        InvalidArgument,
        "{path} is not the file that this model was packed with; pack the original model again, or leave the option out to use the packed copy"
    )
}

impl Packed {
    pub fn parse(folder: &Path, text: &str) -> Result<Self> {
        let json: Json = serde_json::from_str(text).map_err(|error| error!(BadFile, "{error}"))?;
        ensure!(
            json["format"] == FORMAT,
            Unsupported,
            "its format is {}, and this version reads {FORMAT}",
            json["format"]
        );
        let manifest = serde_json::from_value(json).map_err(|error| error!(BadFile, "{error}"))?;
        Ok(Self { folder: folder.to_owned(), manifest })
    }

    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.manifest.weights.keys().map(String::as_str).chain(self.outside_paths())
    }

    fn outside_paths(&self) -> impl Iterator<Item = &str> {
        self.manifest.texts.keys().chain(self.manifest.binaries.keys()).map(String::as_str)
    }

    /// The copy of a small file from outside the model's folder.
    pub fn outside_file(&self, path: &str) -> Option<Result<Vec<u8>>> {
        let binary = || Some(read_small_file(&self.folder.join(self.manifest.binaries.get(path)?), false));
        self.manifest.texts.get(path).map(|text| Ok(text.clone().into())).or_else(binary)
    }

    pub fn open(&self, path: &str) -> Option<Result<Weights>> {
        self.manifest.weights.get(path).map(|file| file.open(&self.folder, path))
    }

    /// Whether the copy at `path` was made from these tensors.
    fn is_copy_of(&self, threads: &Threads, path: &str, other: &Weights) -> Result<bool> {
        let file = &self.manifest.weights[path];
        let copy = file.open(&self.folder, path)?;
        if other.entries.iter().any(|(name, entry)| entry.dtype.is_ok() && !copy.entries.contains_key(name)) {
            return Ok(false);
        }
        Ok(file.hash.clone().map_or_else(|| hash_of(threads, &copy), Ok)? == hash_of(threads, other)?)
    }

    /// Refuses small files that the `given` paths lead to, if the pack has other content for them.
    fn compare_small_files(&self, given: &[&str]) -> Result<()> {
        let listed = |path: &&str| Path::new(path).is_relative() && self.folder.join("files").join(path).is_file();
        let beside = self.outside_paths().filter(|path| {
            given.contains(path) || Path::new(path).is_file() && given.iter().any(|named| leads_to(named, path))
        });
        for path in beside.chain(given.iter().copied().filter(listed)) {
            let copy = self
                .outside_file(path)
                .unwrap_or_else(|| read_small_file(&self.folder.join("files").join(path), false))?;
            let bytes = read_small_file(Path::new(path), true)?;
            let same_text = || decode_text(&bytes).is_ok_and(|text| decode_text(&copy).is_ok_and(|copy| copy == text));
            if bytes != copy && !same_text() {
                return Err(differs(path));
            }
        }
        Ok(())
    }

    /// Compares the files at the `given` paths with the pack's copies, and refuses one that has changed. It gives the weight
    /// files that the pack has an unquantised copy of, each with the path of that copy.
    pub fn compare(
        &self,
        threads: &Threads,
        given: &[String],
        open: &dyn Fn(&str) -> Result<Weights>,
    ) -> Result<Vec<(String, String)>> {
        let given: Vec<&str> = given.iter().map(String::as_str).filter(|path| Path::new(path).exists()).collect();
        self.compare_small_files(&given)?;
        // A settings file may name weights in its turn.
        let gives_settings = self.outside_paths().any(|path| given.contains(&path));
        let packed_paths = self
            .manifest
            .weights
            .keys()
            .filter(|path| {
                given.iter().any(|named| Path::new(path).starts_with(named))
                    || gives_settings && Path::new(path).has_root()
            })
            .cloned();
        let within = given.iter().flat_map(|path| entries_of(Path::new(path)));
        let others =
            within.map(|path| path.to_string_lossy().into_owned()).chain(given.iter().map(|path| (*path).into()));
        let paths: BTreeSet<String> = others.filter(|path| is_named_as_weights(path)).chain(packed_paths).collect();
        let mut originals = Vec::new();
        for path in paths.into_iter().filter(|path| Path::new(path).is_file()) {
            let was_packed = self.manifest.weights.contains_key(&path);
            let weights = match open(&path) {
                // The family may never open this one, and reports the fault if it does.
                Err(_) if !was_packed => continue,
                weights => weights?,
            };
            let mut copy = None;
            for candidate in self.manifest.weights.keys().filter(|candidate| !was_packed || **candidate == path) {
                if copy.is_none() && self.is_copy_of(threads, candidate, &weights)? {
                    copy = Some(candidate.clone());
                }
            }
            if was_packed && copy.is_none() {
                return Err(differs(&path));
            }
            originals
                .extend(copy.filter(|copy| self.manifest.weights[copy].replaced.is_empty()).map(|copy| (path, copy)));
        }
        Ok(originals)
    }
}

impl PackedFile {
    fn open(&self, folder: &Path, path: &str) -> Result<Weights> {
        let absent = |shape: &Vec<usize>| Entry { shape: shape.clone(), dtype: Ok(Dtype::Bf16), data: Data::Replaced };
        let mut entries: BTreeMap<_, _> =
            self.replaced.iter().map(|(name, shape)| (name.clone(), absent(shape))).collect();
        for shard in &self.shards {
            entries.append(&mut Weights::open(&folder.join(shard))?.entries);
        }
        let mut metadata = self.metadata.clone().unwrap_or_default();
        metadata.insert(PACKED.into(), if self.metadata.is_some() { "with header" } else { "without header" }.into());
        Ok(Weights { path: format!("the packed {path}"), entries, metadata })
    }
}
