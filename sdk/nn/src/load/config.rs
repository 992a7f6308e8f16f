//! Checked values from a JSON config.

use rillet_sdk::{Result, Source, error};
use serde_json::Value as Json;

/// Beyond any network, and small enough that products of sizes cannot overflow.
const LARGEST_SIZE: usize = 1 << 20;

/// One config, and its name for errors.
pub struct ConfigSection<'a>(pub &'a str, pub &'a Json);

impl ConfigSection<'_> {
    pub fn number(&self, key: &str, usual: Option<f64>) -> Result<f64> {
        let (Self(file, json), positive) = (self, |value: &f64| *value > 0.0);
        let value = if json[key].is_null() { usual } else { json[key].as_f64().filter(positive) };
        value.ok_or_else(|| error!(BadFile, "{file}: `{key}` is {}; it must be a number above 0", json[key]))
    }

    pub fn size_or(&self, key: &str, usual: Option<usize>) -> Result<usize> {
        self.size_up_to(key, usual, LARGEST_SIZE)
    }

    /// For a size that decides how much memory is taken before any tensor's shape can contradict it.
    pub fn size_up_to(&self, key: &str, usual: Option<usize>, most: usize) -> Result<usize> {
        let (Self(file, json), sane) = (self, |size: &u64| (1..=most as u64).contains(size));
        let size = if json[key].is_null() { usual } else { json[key].as_u64().filter(sane).map(|size| size as usize) };
        size.ok_or_else(|| {
            error!(BadFile, "{file}: `{key}` is {}; it must be a whole number from 1 to {most}", json[key])
        })
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        self.size_or(key, None)
    }

    pub fn choice<'a>(&self, key: &str, choices: &[&'a str]) -> Result<&'a str> {
        let Self(file, json) = self;
        let found = choices.iter().find(|choice| json[key].is_null() || json[key] == **choice);
        found
            .copied()
            .ok_or_else(|| error!(Unsupported, "{file}: `{key}` is {}; it must be {}", json[key], choices.join(" or ")))
    }
}

/// Null when the folder has no such file.
pub fn read_config(source: &Source, file: &str) -> Result<Json> {
    if source.has(file) { source.json(file) } else { Ok(Json::Null) }
}
