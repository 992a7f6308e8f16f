//! A YAML config as the publishers read it, with a record of the keys that were used.

use rillet_sdk::{Result, bail, error};
use serde_json::Value as Json;
use std::cell::RefCell;
use std::collections::BTreeSet;

/// Where a key may stand, with the place that wins first; "" is the top level. LongLive 2.0 copies its sections to the top
/// level, so it takes any key in any of them.
const ANYWHERE: [&str; 9] =
    ["inference", "checkpoints", "logging", "data", "algorithm", "training", "infra", "", "model_kwargs"];
const ADAPTER: &str = "adapter";

/// Keys that choose how the publishers' program does its work, and not what it makes.
const WITHOUT_EFFECT: [&str; 16] = [
    "model_name",
    "model_num_heads",
    "streaming_vae",
    "async_vae",
    "vae_device",
    "merge_lora",
    "sp_size",
    "dp_size",
    "auto_sp_remainder",
    "output_folder",
    "save_latents_only",
    "save_with_index",
    "inference_iter",
    "profile",
    "torch_compile",
    "distributed",
];
const PREFIXES_WITHOUT_EFFECT: [&str; 3] = ["torch_compile_", "model_quant_", "kv_quant_"];
/// The LoRA's file has its rank, and the rest is for training.
const ADAPTER_KEYS_WITHOUT_EFFECT: [&str; 4] = ["rank", "dropout", "dtype", "verbose"];

pub struct Document {
    root: Json,
    /// The keys that were read, each with its section.
    used: RefCell<BTreeSet<(&'static str, &'static str)>>,
}

pub fn positive(key: &str, value: &Json) -> Result<usize> {
    let count = value.as_u64().filter(|count| (1..1 << 32).contains(count));
    count
        .map(|count| count as usize)
        .ok_or_else(|| error!(BadFile, "`{key}` has {value}, which is not a whole number above 0"))
}

impl Document {
    pub fn parse(text: &str) -> Result<Self> {
        let invalid = |error: serde_yaml_ng::Error| error!(BadFile, "it is not valid YAML: {error}");
        let mut yaml: serde_yaml_ng::Value = serde_yaml_ng::from_str(text).map_err(invalid)?;
        yaml.apply_merge().map_err(invalid)?;
        let root = serde_json::to_value(yaml).ok().filter(Json::is_object);
        let root = root.ok_or_else(|| error!(BadFile, "it is not a YAML map of settings"))?;
        Ok(Self { root, used: RefCell::default() })
    }

    fn section(&self, name: &str) -> &Json {
        if name.is_empty() { &self.root } else { &self.root[name] }
    }

    /// Looks a key up without recording it as used.
    pub fn has(&self, key: &str) -> bool {
        ANYWHERE.iter().any(|section| self.section(section).get(key).is_some())
    }

    /// The value in the first of these sections that has the key. Another that repeats the value counts as used too.
    pub fn get_in(&self, sections: &[&'static str], key: &'static str) -> Option<&Json> {
        let value = sections.iter().map(|section| &self.section(section)[key]).find(|value| !value.is_null())?;
        let agreeing = ANYWHERE.iter().chain(sections).filter(|section| self.section(section)[key] == *value);
        self.used.borrow_mut().extend(agreeing.map(|section| (*section, key)));
        Some(value)
    }

    pub fn get(&self, key: &'static str) -> Option<&Json> {
        self.get_in(&ANYWHERE, key)
    }

    pub fn of_adapter(&self, key: &'static str) -> Option<&Json> {
        self.get_in(&[ADAPTER], key)
    }

    pub fn has_adapter(&self) -> bool {
        !self.root[ADAPTER].is_null()
    }

    pub fn flag(&self, key: &'static str) -> Result<Option<bool>> {
        // The publishers' reader follows YAML 1.1, in which these words are booleans.
        let read = |value: &Json| match value.as_str().map_or(value.to_string(), str::to_lowercase).as_str() {
            "true" | "yes" | "on" | "1" => Ok(true),
            "false" | "no" | "off" | "0" => Ok(false),
            _ => bail!(BadFile, "`{key}` is {value}; it must be true or false"),
        };
        self.get(key).map(read).transpose()
    }

    pub fn count(&self, key: &'static str) -> Result<Option<usize>> {
        self.get(key).map(|value| positive(key, value)).transpose()
    }

    pub fn path(&self, key: &'static str) -> Result<Option<&str>> {
        let value = self.get(key).filter(|value| **value != "");
        value
            .map(|value| value.as_str().ok_or_else(|| error!(BadFile, "`{key}` is {value}; it must be a path")))
            .transpose()
    }

    /// The keys that were never read, each as `section.key`, or at the top level as `key`.
    pub fn unused_keys(&self) -> Vec<String> {
        let (sections, used) = ([&ANYWHERE[..], &[ADAPTER]].concat(), self.used.borrow());
        let mut unused = Vec::new();
        for section in &sections {
            for (key, value) in self.section(section).as_object().into_iter().flatten() {
                let is_section = section.is_empty() && sections.contains(&key.as_str()) && value.is_object();
                let is_harmless = match *section {
                    ADAPTER => ADAPTER_KEYS_WITHOUT_EFFECT.contains(&key.as_str()),
                    _ => {
                        WITHOUT_EFFECT.contains(&key.as_str())
                            || PREFIXES_WITHOUT_EFFECT.iter().any(|start| key.starts_with(start))
                    }
                };
                if !(is_section || is_harmless || value.is_null() || used.contains(&(*section, key.as_str()))) {
                    unused.push(if section.is_empty() { key.clone() } else { format!("{section}.{key}") });
                }
            }
        }
        unused
    }
}
