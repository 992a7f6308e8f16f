//! A model's folder.

use crate::context::{Held, Host, host_call};
use crate::{Context, WeightFile};
use jiter::JsonValue;
use rillet_abi as abi;
use rillet_base::ffi::{self, c_string};
use rillet_base::{Dtype, ErrorKind, Result, bail, check_host_memory, decode_text, error, try_to_vec, with_slashes};
use serde_json::Value as Json;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::{Arc, Mutex};

/// The most that parsed JSON takes for each of its bytes. The parser cannot report a lack of memory.
const PARSED_BYTES: usize = 64;

/// A model's folder. Each clone keeps the core's source alive.
#[derive(Clone)]
pub struct Source {
    held: Arc<Held<abi::Source>>,
    pub(crate) host: Host,
    files_extension: &'static abi::FilesExtension,
    /// Every file, by its path from the folder, sorted.
    pub files: Vec<String>,
    /// A hash of each tokenizer that has been made.
    pub(crate) tokenizers: Arc<Mutex<BTreeSet<u128>>>,
}

/// The parser has bounded its depth.
fn to_json(value: &JsonValue) -> Json {
    match value {
        JsonValue::Null => Json::Null,
        JsonValue::Bool(flag) => Json::from(*flag),
        JsonValue::Int(number) => Json::from(*number),
        // Such as a tokenizer's `model_max_length`, which becomes a float.
        JsonValue::BigInt(number) => {
            serde_json::from_str(&number.to_string()).unwrap_or_else(|_| number.to_string().into())
        }
        JsonValue::Float(number) if number.is_finite() => Json::from(*number),
        JsonValue::Float(number) => number.to_string().replace("inf", "Infinity").into(),
        JsonValue::Str(text) => Json::from(text.as_ref()),
        JsonValue::Array(items) => items.iter().map(to_json).collect(),
        JsonValue::Object(entries) => entries.iter().map(|(key, value)| (key.as_ref(), to_json(value))).collect(),
    }
}

impl Source {
    /// # Safety
    /// `raw` is the source that the core gave to the current call.
    pub(crate) unsafe fn new(context: &Context, raw: *const abi::Source) -> Result<Self> {
        let (host, files_extension) = (context.host, context.host.extension::<abi::FilesExtension>()?);
        // SAFETY: the caller's promise; `held` makes the matching release.
        unsafe { (files_extension.source_retain)(raw) };
        let held = Arc::new(Held { raw: raw.cast_mut(), release: files_extension.source_release });
        // SAFETY: a live source; each path is a string until the first null.
        let path = |index| unsafe { ffi::text((host.0.source_file)(raw, index), "a path") }.ok().map(str::to_owned);
        Ok(Self { held, host, files_extension, files: (0..).map_while(path).collect(), tokenizers: Arc::default() })
    }

    pub fn has(&self, path: &str) -> bool {
        self.files.iter().any(|file| file == path)
    }

    pub fn is_packed(&self) -> bool {
        // SAFETY: our source.
        unsafe { (self.files_extension.source_is_packed)(self.held.raw) != 0 }
    }

    /// Where a path leads on this machine. A link to a file is not followed.
    pub fn full_path(&self, path: &str) -> String {
        // SAFETY: our source and a string; the result is a string that the source keeps.
        unsafe { ffi::text((self.files_extension.source_full_path)(self.held.raw, c_string(path).as_ptr()), "a path") }
            .unwrap_or(path)
            .to_owned()
    }

    /// For a request's files, such as prompts. The model's own are read through the source.
    pub fn folder(&self) -> PathBuf {
        self.full_path("").into()
    }

    /// The file whose path ends in the whole components of the first of `endings` that any has. Matches in different folders
    /// are different models, so they are an error.
    pub fn find_one(&self, endings: &[&str]) -> Result<Option<&str>> {
        let mut matches = endings.iter().flat_map(|ending| {
            let matching = self.files.iter().filter(move |file| Path::new(file).ends_with(ending));
            matching.map(move |file| (file.strip_suffix(ending), file.as_str()))
        });
        let Some((folder, first)) = matches.next() else { return Ok(None) };
        if let Some((_, other)) = matches.find(|(other, _)| *other != folder) {
            bail!(
                InvalidArgument,
                "the model's folder has both {first} and {other}; give the folder or the file of one model"
            );
        }
        Ok(Some(first))
    }

    /// The shallowest file whose path ends in these whole components. To choose a file, use [`Self::find_one`].
    pub fn find(&self, ending: &str) -> Option<&str> {
        let matching = self.files.iter().filter(|file| Path::new(file).ends_with(ending));
        matching.min_by_key(|file| file.matches('/').count()).map(String::as_str)
    }

    /// The path of a text file that lies beside another file, in the folder or outside it, if there is one.
    pub fn settings_beside(&self, path: &str, name: &str) -> Option<String> {
        self.beside(path, name, |path| self.text(path).map(drop))
    }

    /// The same, for weights.
    pub fn weights_beside(&self, path: &str, name: &str) -> Option<String> {
        self.beside(path, name, |path| self.weights(path).map(drop))
    }

    fn beside(&self, path: &str, name: &str, open: impl FnOnce(&str) -> Result<()>) -> Option<String> {
        let sibling = with_slashes(Path::new(path).with_file_name(name));
        // Only the core knows what a packed model took from outside its folder.
        let opens = || !open(&sibling).is_err_and(|error| error.kind == ErrorKind::NotFound);
        (self.has(&sibling) || !self.has(path) && opens()).then_some(sibling)
    }

    fn lent(&self, path: &str) -> Result<&[u8]> {
        let (mut bytes, mut count) = (null(), 0);
        // SAFETY: places for the results, which are then bytes that the source keeps.
        unsafe {
            host_call!(self.host, source_read(self.held.raw, c_string(path).as_ptr(), &mut bytes, &mut count))?;
            ffi::slice(bytes, count, "a file")
        }
    }

    /// A small file that is not text.
    pub fn bytes(&self, path: &str) -> Result<Vec<u8>> {
        try_to_vec(self.lent(path)?)
    }

    /// A text file, in whatever encoding and line ends it was saved with.
    pub fn text(&self, path: &str) -> Result<String> {
        decode_text(self.lent(path)?).map_err(|error| error.within(path))
    }

    /// JSON as Python writes it: `NaN`, `Infinity` and `-Infinity` come as those strings.
    pub fn json(&self, path: &str) -> Result<Json> {
        let text = self.text(path)?;
        check_host_memory(text.len() * PARSED_BYTES).map_err(|error| error.within(path))?;
        let json = JsonValue::parse(text.as_bytes(), true).map(|json| to_json(&json));
        json.map_err(|error| error!(BadFile, "{path} is not valid JSON: {}", error.description(text.as_bytes())))
    }

    pub fn weights(&self, path: &str) -> Result<WeightFile> {
        let (mut raw, mut shapes) = (null_mut(), BTreeMap::new());
        // SAFETY: a place for the file; its listing is valid until it is released.
        unsafe {
            host_call!(self.host, weights_open(self.held.raw, c_string(path).as_ptr(), &mut raw))?;
            let file = Held { raw, release: self.host.0.weights_release };
            for info in (0..).map_while(|index| (self.host.0.weights_info)(raw, index).as_ref()) {
                let shape = ffi::slice(info.shape.cast::<usize>(), info.ndim as usize, "a shape")?.to_vec();
                shapes.insert(ffi::text(info.name, "a name")?.to_owned(), (shape, Dtype::from_abi(info.dtype).ok()));
            }
            let digest = (self.host.0.weights_digest)(raw);
            Ok(WeightFile { file, host: self.host, path: path.to_owned(), tensors: shapes, digest })
        }
    }
}
