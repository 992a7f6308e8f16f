//! A model's folder, real, packed, or made by a recipe.

use super::folder::{is_named_as_weights, list, read_small_file};
use super::packed::{MANIFEST, PACKED_AS, Packed};
use super::recipe::RecipeBook;
use super::{PARSED_BYTES, Packer, Weights, comfy, scales, shards};
use crate::device::cpu::Threads;
use crate::lock;
use rillet_base::ffi::c_string;
use rillet_base::{Error, Map, Result, check_host_memory, decode_text, error, real_path};
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::{CString, c_char};
use std::path::{Path, PathBuf, is_separator};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

/// A weight file as a plugin has opened it.
pub struct Opened {
    pub weights: Weights,
    /// The path as the plugin gave it.
    pub path: String,
    /// No other open file has this number. A description's `contents` name the file by it.
    pub number: u64,
    pub sampled_digest: u64,
    pub was_read: AtomicBool,
}

/// The files that a plugin has asked for during one call.
#[derive(Default)]
pub struct Reads {
    pub small_files: BTreeMap<String, Arc<Vec<u8>>>,
    pub weights: Vec<Arc<Opened>>,
}

impl Reads {
    /// A family may open files only to see what they are. Those have not been read, and nothing else holds them.
    pub fn forget_unused_weights(&mut self) {
        self.weights.retain(|opened| opened.was_read.load(Relaxed) || Arc::strong_count(opened) > 1);
    }
}

/// The bytes and paths that plugins have been given, which must last as long as the source.
#[derive(Default)]
struct Lent {
    /// The content of each path when it was last read.
    latest: HashMap<String, Arc<Vec<u8>>>,
    all: BTreeSet<Arc<Vec<u8>>>,
    paths: BTreeSet<CString>,
}

pub struct Source {
    pub(super) root: PathBuf,
    recipe: Option<RecipeBook>,
    pub packed: Option<Packed>,
    /// Present only while the model is being packed.
    pub packer: Option<Arc<Mutex<Packer>>>,
    pub files: Vec<CString>,
    /// The strings among the options that are paths of files or pipes.
    named: Mutex<BTreeSet<String>>,
    /// The weight files that the caller has given to a packed model, and the paths of its copies of them.
    originals: Mutex<HashMap<String, String>>,
    lent: Mutex<Lent>,
    opened: Mutex<HashMap<u64, Weak<Opened>>>,
    /// The sampled digest of every weight file that has been opened.
    sampled: Mutex<BTreeMap<String, u64>>,
    /// The record of reads for each plugin call in progress.
    watchers: Mutex<Vec<Weak<Mutex<Reads>>>>,
}

fn parse_if_there<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
    let read = || {
        let bytes = read_small_file(path, false)?;
        check_host_memory(bytes.len() * PARSED_BYTES)?;
        decode_text(&bytes).and_then(|text| parse(&text)).map_err(|error| error.within(path.display()))
    };
    path.exists().then(read).transpose()
}

/// Every string among the options, since any may be a path.
fn strings_among(options: &Map) -> Result<Vec<String>> {
    let mut strings = Vec::new();
    options.clone().visit_leaves(&mut |value| {
        strings.extend(value.as_str().filter(|text| !text.is_empty()).map(str::to_owned));
        Ok(())
    })?;
    Ok(strings)
}

/// Whether a family that is given the path `named` may go on to read `path`: it lies within it, or beside it.
pub(super) fn leads_to(named: &str, path: &str) -> bool {
    Path::new(path).starts_with(named) || Path::new(path).parent() == Path::new(named).parent()
}

impl Source {
    pub fn open(folder: &Path) -> Result<Self> {
        let mut root =
            real_path(folder).map_err(|error| Error::io(format!("the model {}", folder.display()), &error))?;
        let mut listed = list(&root);
        let packed = parse_if_there(&root.join(MANIFEST), |text| Packed::parse(&root, text))?;
        // A recipe keeps all else in `files`, so weights elsewhere make this the folder of a real model.
        let is_real = listed.iter().any(|path| is_named_as_weights(path) && !path.starts_with("files/"));
        let recipe = if is_real { None } else { parse_if_there(&root.join("recipe.json"), RecipeBook::parse)? };
        if recipe.is_some() || packed.is_some() {
            root.push("files");
            listed = list(&root);
        }
        let recipe = recipe.map(|book| book.without(&listed));
        let made = recipe.iter().flat_map(RecipeBook::paths).chain(packed.iter().flat_map(Packed::paths));
        let files: BTreeSet<String> = listed.into_iter().chain(made.map(str::to_owned)).collect();
        let (named, originals, lent, opened, sampled, watchers) = Default::default();
        let files = files.iter().map(|file| c_string(file)).collect();
        Ok(Self { root, recipe, packed, packer: None, files, named, originals, lent, opened, sampled, watchers })
    }

    /// Whether some of these weights come from a recipe.
    pub fn has_made_up(&self, reads: &Reads) -> bool {
        self.recipe.is_some() && reads.weights.iter().any(|opened| opened.weights.is_made_up())
    }

    fn is_only_outside(&self, path: &str) -> bool {
        self.root.join(path).symlink_metadata().is_err() && Path::new(path).exists()
    }

    /// Comes before each call that takes these options. The files that they lead to are then read as they are, and not as
    /// they were.
    pub fn note_options(&self, options: &Map) -> Result<()> {
        let strings = strings_among(options)?;
        lock(&self.lent).latest.retain(|path, _| !strings.iter().any(|named| leads_to(named, path)));
        let is_file = |path: &Path| path.exists() && !path.is_dir();
        let files = strings.into_iter().filter(|name| is_file(Path::new(name)) || is_file(&self.root.join(name)));
        lock(&self.named).extend(files);
        Ok(())
    }

    /// Whether one of these options names a pipe, which can be read only once.
    pub fn has_pipe_among(&self, options: &Map) -> bool {
        let is_pipe = |path: &Path| path.exists() && !path.is_dir() && !path.is_file();
        strings_among(options)
            .is_ok_and(|all| all.iter().any(|name| is_pipe(Path::new(name)) || is_pipe(&self.root.join(name))))
    }

    /// Refuses the caller's own options if a packed model holds other content for a path among them.
    pub fn check_against_pack(&self, threads: &Threads, given: &Map) -> Result<()> {
        let Some(packed) = &self.packed else { return Ok(()) };
        let (given, open) = (strings_among(given)?, |path: &str| self.open_outside_pack(path, |path| path.into()));
        let found = packed.compare(threads, &given, &open)?;
        let mut originals = lock(&self.originals);
        originals.retain(|path, _| !given.iter().any(|named| Path::new(path).starts_with(named)));
        originals.extend(found);
        Ok(())
    }

    /// Runs a call into a plugin, and gives what it read.
    pub fn watch<T>(&self, call: impl FnOnce() -> T) -> (T, Reads) {
        let reads = Arc::new(Mutex::default());
        lock(&self.watchers).push(Arc::downgrade(&reads));
        let outcome = call();
        (outcome, std::mem::take(&mut lock(&reads)))
    }

    fn tell_watchers(&self, note: impl Fn(&mut Reads)) {
        lock(&self.watchers).retain(|watcher| watcher.upgrade().map(|reads| note(&mut lock(&reads))).is_some());
    }

    /// The file in the folder if there is one, else the path as it stands. A family's own `config.json` is not to be
    /// whichever lies where the program runs.
    pub(super) fn resolve(&self, path: &str) -> PathBuf {
        let names_working_directory =
            || lock(&self.named).iter().any(|name| !name.contains(is_separator) && self.is_only_outside(name));
        let outside = self.is_only_outside(path) && (path.contains(is_separator) || names_working_directory());
        if outside { path.into() } else { self.root.join(path) }
    }

    /// The absolute path of a file, which the source keeps.
    pub fn lend_full_path(&self, path: &str) -> *const c_char {
        let resolved = self.resolve(path);
        let full = c_string(&std::path::absolute(&resolved).unwrap_or(resolved).to_string_lossy());
        let paths = &mut lock(&self.lent).paths;
        paths.insert(full.clone());
        paths.get(&full).expect("it was just put there").as_ptr()
    }

    pub fn read(&self, path: &str) -> Result<Vec<u8>> {
        let copy = self.packed.as_ref().and_then(|packed| packed.outside_file(path));
        copy.unwrap_or_else(|| {
            let may_be_pipe = lock(&self.named).contains(path);
            read_small_file(&self.resolve(path), may_be_pipe)
        })
    }

    /// As `read`, and the source keeps the bytes. A pipe can be read only once, and many families may look at it.
    pub fn lend(&self, path: &str) -> Result<Arc<Vec<u8>>> {
        let mut lent = lock(&self.lent);
        if !lent.latest.contains_key(path) {
            let bytes = Arc::new(self.read(path)?);
            let bytes = lent.all.get(&bytes).cloned().unwrap_or(bytes);
            lent.all.insert(bytes.clone());
            lent.latest.insert(path.to_owned(), bytes);
        }
        let bytes = lent.latest[path].clone();
        self.tell_watchers(|reads| _ = reads.small_files.insert(path.to_owned(), bytes.clone()));
        Ok(bytes)
    }

    /// The files' sampled digests, sorted so that they do not depend on paths.
    pub fn sampled_digests(&self) -> BTreeSet<u64> {
        lock(&self.sampled).values().copied().collect()
    }

    pub fn weights(&self, path: &str) -> Result<Arc<Opened>> {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let weights = self.open_weights(path)?;
        let (sampled_digest, number) = (weights.sampled_digest()?, NEXT.fetch_add(1, Relaxed));
        let opened = Arc::new(Opened { weights, path: path.into(), number, sampled_digest, was_read: false.into() });
        lock(&self.sampled).insert(path.to_owned(), sampled_digest);
        self.tell_watchers(|reads| reads.weights.push(opened.clone()));
        let mut all = lock(&self.opened);
        all.retain(|_, other| other.strong_count() > 0);
        all.insert(number, Arc::downgrade(&opened));
        Ok(opened)
    }

    pub fn weights_numbered(&self, number: u64) -> Result<Arc<Opened>> {
        let opened = lock(&self.opened).get(&number).and_then(Weak::upgrade);
        opened.ok_or_else(|| error!(Internal, "no open weight file has the number {number}"))
    }

    fn open_weights(&self, path: &str) -> Result<Weights> {
        let copy = lock(&self.originals).get(path).cloned();
        match (copy, self.packed.as_ref().and_then(|packed| packed.open(path))) {
            // The caller's file has the same tensors, but its header and the files beside it may say more.
            (Some(copy), _) => {
                let mut weights = self.open_outside_pack(path, |path| path.into())?;
                weights.metadata.insert(PACKED_AS.into(), copy);
                Ok(weights)
            }
            (None, Some(packed)) => packed,
            (None, None) => self.open_outside_pack(path, |path| self.resolve(path)),
        }
    }

    fn open_outside_pack(&self, path: &str, resolve: impl Fn(&str) -> PathBuf) -> Result<Weights> {
        let made_up = |path: &str| self.recipe.as_ref().and_then(|book| book.open(path));
        let comfy_headers = RefCell::new(BTreeSet::new());
        let open = |path: &str| {
            let weights = made_up(path).map_or_else(|| Weights::open(&resolve(path)), Ok)?;
            comfy_headers.borrow_mut().extend(weights.metadata.get(comfy::HEADER_KEY).cloned());
            Ok(weights)
        };
        let shown = resolve(path).display().to_string();
        let weights = match shards::siblings(path) {
            Some(paths) => Weights::new(shown, shards::by_names(&paths, &open)?),
            None if path.ends_with(".index.json") => {
                let index = decode_text(&read_small_file(&resolve(path), false)?)?;
                Weights::new(shown.clone(), shards::by_index(path, &shown, &index, &open)?)
            }
            None => open(path)?,
        };
        let entries = scales::fold(weights.entries, &comfy_headers.borrow());
        Ok(Weights { entries: entries.map_err(|error| error.within(&weights.path))?, ..weights })
    }
}
