//! Checked values from a JSON config.

use rillet_sdk::{Result, Source, error};
use serde_json::Value as Json;

/// Beyond any network, and small enough that products of sizes cannot overflow.
const MAX_SIZE: usize = 1 << 20;

/// A JSON object of a config, after the name that errors call it by.
pub struct ConfigSection<'a>(pub &'a str, pub &'a Json);

impl ConfigSection<'_> {
    /// A number above 0, or `default` if the key is absent. With neither, an error.
    pub fn number(&self, key: &str, default: Option<f64>) -> Result<f64> {
        let (Self(file, json), positive) = (self, |value: &f64| *value > 0.0);
        let value = if json[key].is_null() { default } else { json[key].as_f64().filter(positive) };
        value.ok_or_else(|| error!(BadFile, "{file}: `{key}` is {}; it must be a number above 0", json[key]))
    }

    /// A whole number from 1 to 2²⁰, or `default` if the key is absent. With neither, an error.
    pub fn size_or(&self, key: &str, default: Option<usize>) -> Result<usize> {
        self.size_up_to(key, default, MAX_SIZE)
    }

    /// As [`Self::size_or`] with the limit `max`, for a size that decides how much memory is taken before any tensor's
    /// shape can contradict it.
    pub fn size_up_to(&self, key: &str, default: Option<usize>, max: usize) -> Result<usize> {
        let (Self(file, json), sane) = (self, |size: &u64| (1..=max as u64).contains(size));
        let size =
            if json[key].is_null() { default } else { json[key].as_u64().filter(sane).map(|size| size as usize) };
        size.ok_or_else(|| {
            error!(BadFile, "{file}: `{key}` is {}; it must be a whole number from 1 to {max}", json[key])
        })
    }

    /// A whole number from 1 to 2²⁰, which must be there.
    pub fn size(&self, key: &str) -> Result<usize> {
        self.size_or(key, None)
    }

    /// A string that must be one of `choices`. An absent key gives the first.
    pub fn choice<'a>(&self, key: &str, choices: &[&'a str]) -> Result<&'a str> {
        let Self(file, json) = self;
        let found = choices.iter().find(|choice| json[key].is_null() || json[key] == **choice);
        found
            .copied()
            .ok_or_else(|| error!(Unsupported, "{file}: `{key}` is {}; it must be {}", json[key], choices.join(" or ")))
    }
}

/// Parses a JSON file of the model's folder. A missing file gives null.
pub fn read_config(source: &Source, file: &str) -> Result<Json> {
    if source.has(file) { source.json(file) } else { Ok(Json::Null) }
}
