//! `recipe.json`: weight files that exist only as a rule. `tests/golden/README.md` defines the format.

use super::{Data, Entry, Weights};
use crate::device::Recipe;
use rillet_base::{Dtype, MAX_RANK, Result, ensure, error};
use serde::Deserialize;

#[derive(Deserialize)]
pub struct RecipeBook {
    salt: String,
    weights: Vec<RecipeFile>,
}

#[derive(Deserialize)]
struct RecipeFile {
    path: String,
    #[serde(default)]
    nest: Vec<String>,
    /// Name, type, shape, centre, and the spread's power of two.
    tensors: Vec<(String, String, Vec<usize>, f32, i32)>,
}

fn fnv1a(text: &str) -> u64 {
    text.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

impl RecipeBook {
    pub fn parse(text: &str) -> Result<Self> {
        let book: Self = serde_json::from_str(text).map_err(|error| error!(BadFile, "{error}"))?;
        for (name, _, shape, ..) in book.weights.iter().flat_map(|file| &file.tensors) {
            let sane = shape.len() <= MAX_RANK && rillet_base::Tensor::bytes_for(Dtype::F32, shape).is_ok();
            ensure!(sane, BadFile, "`{name}` has the impossible shape {shape:?}");
        }
        Ok(book)
    }

    /// A real file wins over the rule for it.
    pub fn without(mut self, real: &[String]) -> Self {
        self.weights.retain(|file| !real.contains(&file.path));
        self
    }

    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.weights.iter().map(|file| file.path.as_str())
    }

    pub fn open(&self, path: &str) -> Option<Weights> {
        let file = self.weights.iter().find(|file| file.path == path)?;
        let prefix: String = file.nest.iter().map(|key| format!("{key}/")).collect();
        let entries = file.tensors.iter().map(|(name, dtype, shape, center, log2_spread)| {
            let dtype = match dtype.as_str() {
                "F32" => Ok(Dtype::F32),
                "BF16" => Ok(Dtype::Bf16),
                "F16" => Ok(Dtype::F16),
                other => Err(other.to_owned()),
            };
            let seed = fnv1a(&format!("{}/{name}", self.salt));
            let recipe = Recipe { seed, center: *center, spread: 2f32.powi(*log2_spread) };
            (format!("{prefix}{name}"), Entry { shape: shape.clone(), dtype, data: Data::Recipe(recipe) })
        });
        Some(Weights::new(path.to_owned(), entries.collect()))
    }
}
