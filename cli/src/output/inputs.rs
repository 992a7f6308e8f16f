//! The files that a command reads, which its output must not replace.

use crate::console::{items, members};
use anyhow::{Result, ensure};
use serde_json::Value as Json;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

/// Canonical paths, so that a link or another spelling makes no difference.
#[derive(Default)]
pub struct Inputs(BTreeSet<PathBuf>);

/// The shards that a safetensors index lists.
fn shards(index: &Path) -> Vec<PathBuf> {
    let text = index.to_string_lossy().ends_with(".index.json").then(|| std::fs::read(index).ok()).flatten();
    let listing: Json = text.and_then(|text| serde_json::from_slice(&text).ok()).unwrap_or_default();
    let names: BTreeSet<&str> = members(&listing["weight_map"]).filter_map(|(_, shard)| shard.as_str()).collect();
    names.into_iter().map(|name| index.with_file_name(name)).collect()
}

impl Inputs {
    /// The files of the model that was loaded from `path`, by its description.
    pub fn of_model(path: &Path, description: &Json) -> Self {
        let folder = if path.is_dir() { path } else { path.parent().unwrap_or(path) };
        let options = &description["options"];
        let parts = members(&description["parts"]).map(|(_, part)| &part["file"]);
        let loras = items(&options["lora"]).chain([&options["lora"]]).map(|lora| &lora["file"]);
        let named = members(options).filter(|(name, _)| crate::setup::names_a_file(name)).map(|(_, file)| file);
        let files: Vec<_> =
            parts.chain(loras).chain(named).filter_map(Json::as_str).map(|file| folder.join(file)).collect();
        Self::default().with([path]).with(files.iter().flat_map(|file| shards(file))).with(files)
    }

    pub fn with(mut self, paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Self {
        self.0.extend(paths.into_iter().filter_map(|path| path.as_ref().canonicalize().ok()));
        self
    }

    pub fn refuse(&self, output: &Path) -> Result<()> {
        let is_input = output.canonicalize().is_ok_and(|output| self.0.contains(&output));
        ensure!(!is_input, "the output {} is also an input, which would be lost; choose another", output.display());
        Ok(())
    }
}
