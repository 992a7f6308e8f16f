//! A packed model: its weights as a family has quantised them. `docs/packing.md` gives the format.

use super::{Data, Entry, Weights};
use rillet_base::{Dtype, Result, ensure, error};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;
use std::collections::BTreeMap;
use std::path::Path;

pub const MANIFEST: &str = "packed.json";
pub const FORMAT: u64 = 1;

#[derive(Default, Deserialize, Serialize)]
pub struct Manifest {
    pub format: u64,
    /// Those of loading that it was packed with.
    pub options: serde_json::Map<String, Json>,
    /// By the path under which the family opened each.
    pub weights: BTreeMap<String, PackedFile>,
    /// Settings files from outside the model's folder.
    pub texts: BTreeMap<String, String>,
}

#[derive(Default, Deserialize, Serialize)]
pub struct PackedFile {
    pub shards: Vec<String>,
    /// The shapes of the tensors that are there only in other forms.
    pub replaced: BTreeMap<String, Vec<usize>>,
}

impl Manifest {
    pub fn parse(text: &str) -> Result<Self> {
        let json: Json = serde_json::from_str(text).map_err(|error| error!(BadFile, "{error}"))?;
        ensure!(
            json["format"] == FORMAT,
            Unsupported,
            "its format is {}, and this version reads {FORMAT}",
            json["format"]
        );
        serde_json::from_value(json).map_err(|error| error!(BadFile, "{error}"))
    }

    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.weights.keys().chain(self.texts.keys()).map(String::as_str)
    }
}

impl PackedFile {
    pub fn open(&self, folder: &Path, path: &str) -> Result<Weights> {
        let absent = |shape: &Vec<usize>| Entry { shape: shape.clone(), dtype: Ok(Dtype::Bf16), data: Data::Replaced };
        let mut entries: BTreeMap<_, _> =
            self.replaced.iter().map(|(name, shape)| (name.clone(), absent(shape))).collect();
        for shard in &self.shards {
            entries.append(&mut Weights::open(&folder.join(shard))?.entries);
        }
        Ok(Weights { path: format!("the packed {path}"), entries })
    }
}
