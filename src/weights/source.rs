//! A model's folder, real, packed, or made by a recipe.

use super::packed::{MANIFEST, Manifest};
use super::recipe::RecipeBook;
use super::{Packer, Weights, scales, shards};
use crate::lock;
use crate::platform::entries_of;
use rillet_base::ffi::c_string;
use rillet_base::{Error, Map, Result, decode_text, ensure};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::CString;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use xxhash_rust::xxh3::xxh3_64;

const DEEPEST: usize = 4;
const MOST_ENTRIES: usize = 20_000;
const LARGEST_SMALL_FILE: u64 = 256 << 20;

pub struct Source {
    root: PathBuf,
    recipe: Option<RecipeBook>,
    /// With the folder of its shards.
    packed: Option<(Manifest, PathBuf)>,
    /// There while the model is being packed.
    pub packer: Option<Arc<Mutex<Packer>>>,
    pub files: Vec<CString>,
    /// Whether an option has named a file of the working directory, beside which others may then be sought.
    names_working_directory: AtomicBool,
    /// Small files whose bytes have been lent to a plugin.
    lent: Mutex<HashMap<String, Arc<[u8]>>>,
    /// Of the weight files that have been opened.
    sampled: Mutex<BTreeMap<String, u64>>,
}

pub fn read_small_file(path: &Path) -> Result<Vec<u8>> {
    let io = |error| Error::io(path.display(), &error);
    let metadata = path.metadata().map_err(io)?;
    ensure!(metadata.is_file(), BadFile, "{} is not a file", path.display());
    ensure!(metadata.len() <= LARGEST_SMALL_FILE, BadFile, "{} is too large for a settings file", path.display());
    std::fs::read(path).map_err(io)
}

fn parse_if_there<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
    let read = || {
        decode_text(&read_small_file(path)?).and_then(|text| parse(&text)).map_err(|error| error.within(path.display()))
    };
    path.exists().then(read).transpose()
}

/// Shallow entries first, so that a huge subfolder cannot hide them.
fn list(root: &Path) -> Vec<String> {
    let (mut files, mut level, mut seen) = (Vec::new(), vec![root.to_owned()], 0);
    for _ in 0..DEEPEST {
        let visible = |path: &PathBuf| path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b"."));
        let entries: Vec<_> =
            level.iter().flat_map(|folder| entries_of(folder)).filter(visible).take(MOST_ENTRIES - seen).collect();
        seen += entries.len();
        let (folders, others): (Vec<_>, Vec<_>) = entries.into_iter().partition(|path| path.is_dir());
        files.extend(others.iter().filter_map(|path| Some(path.strip_prefix(root).ok()?.to_str()?.to_owned())));
        level = folders;
    }
    files
}

impl Source {
    pub fn open(folder: &Path) -> Result<Self> {
        let mut root =
            folder.canonicalize().map_err(|error| Error::io(format!("the model {}", folder.display()), &error))?;
        let recipe = parse_if_there(&root.join("recipe.json"), RecipeBook::parse)?;
        let packed = parse_if_there(&root.join(MANIFEST), Manifest::parse)?.map(|manifest| (manifest, root.clone()));
        if recipe.is_some() || packed.is_some() {
            root.push("files");
        }
        let made =
            recipe.iter().flat_map(RecipeBook::paths).chain(packed.iter().flat_map(|(manifest, _)| manifest.paths()));
        let files: BTreeSet<String> = list(&root).into_iter().chain(made.map(str::to_owned)).collect();
        Ok(Self {
            root,
            recipe,
            packed,
            packer: None,
            files: files.iter().map(|file| c_string(file)).collect(),
            names_working_directory: AtomicBool::new(false),
            lent: Mutex::default(),
            sampled: Mutex::default(),
        })
    }

    pub fn packed_options(&self) -> Option<&serde_json::Map<String, serde_json::Value>> {
        self.packed.as_ref().map(|(manifest, _)| &manifest.options)
    }

    /// The files that a plugin has read and that the folder does not list.
    pub(super) fn texts_from_outside(&self) -> Result<BTreeMap<String, String>> {
        let lent = lock(&self.lent);
        let outside = lent.iter().filter(|(path, _)| !self.files.contains(&c_string(path)));
        outside.map(|(path, bytes)| Ok((path.clone(), decode_text(bytes)?))).collect()
    }

    fn is_only_outside(&self, path: &str) -> bool {
        self.root.join(path).symlink_metadata().is_err() && Path::new(path).exists()
    }

    pub fn note_options(&self, options: &Map) -> Result<()> {
        options.clone().visit_leaves(&mut |value| {
            let named = value
                .as_str()
                .is_some_and(|name| !name.contains('/') && self.is_only_outside(name) && Path::new(name).is_file());
            self.names_working_directory.fetch_or(named, Relaxed);
            Ok(())
        })
    }

    /// The file in the folder if there is one, else the path as it stands. A family's own `config.json` is not to be
    /// whichever lies where the program runs.
    pub(super) fn resolve(&self, path: &str) -> PathBuf {
        let may_be_outside = path.contains('/') || self.names_working_directory.load(Relaxed);
        if may_be_outside && self.is_only_outside(path) { path.into() } else { self.root.join(path) }
    }

    pub fn read(&self, path: &str) -> Result<Vec<u8>> {
        let text = self.packed.as_ref().and_then(|(manifest, _)| manifest.texts.get(path));
        text.map_or_else(|| read_small_file(&self.resolve(path)), |text| Ok(text.clone().into()))
    }

    /// As `read`, and the source keeps the bytes.
    pub fn lend(&self, path: &str) -> Result<Arc<[u8]>> {
        let mut lent = lock(&self.lent);
        if !lent.contains_key(path) {
            lent.insert(path.to_owned(), self.read(path)?.into());
        }
        Ok(lent[path].clone())
    }

    /// Of each file that has been read, or for weights, sampled.
    pub fn digests(&self) -> BTreeMap<String, u64> {
        lock(&self.lent)
            .iter()
            .map(|(path, bytes)| (path.clone(), xxh3_64(bytes)))
            .chain(lock(&self.sampled).clone())
            .collect()
    }

    /// Sorted, so that they do not depend on paths.
    pub fn weight_digests(&self) -> BTreeSet<u64> {
        lock(&self.sampled).values().copied().collect()
    }

    /// With their digest.
    pub fn weights(&self, path: &str) -> Result<(Weights, u64)> {
        let weights = self.open_weights(path)?;
        let digest = weights.digest()?;
        lock(&self.sampled).insert(path.to_owned(), digest);
        Ok((weights, digest))
    }

    fn open_weights(&self, path: &str) -> Result<Weights> {
        if let Some((manifest, folder)) = &self.packed
            && let Some(file) = manifest.weights.get(path)
        {
            return file.open(folder, path);
        }
        let (shown, open) = (self.resolve(path).display().to_string(), |path: &str| self.one_file(path));
        let Weights { path, entries } = match shards::siblings(path) {
            Some(paths) => Weights { entries: shards::by_names(&paths, &open)?, path: shown },
            None if path.ends_with(".index.json") => Weights {
                entries: shards::by_index(path, &shown, &decode_text(&self.read(path)?)?, &open)?,
                path: shown,
            },
            None => open(path)?,
        };
        Ok(Weights { entries: scales::fold(entries).map_err(|error| error.within(&path))?, path })
    }

    fn one_file(&self, path: &str) -> Result<Weights> {
        self.recipe.as_ref().and_then(|book| book.open(path)).map_or_else(|| Weights::open(&self.resolve(path)), Ok)
    }
}
