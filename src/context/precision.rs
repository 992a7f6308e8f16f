//! What a model's load options ask of its precision.

use crate::lock;
use rillet_abi as abi;
use rillet_base::{Dtype, Map};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

#[derive(Clone)]
pub struct Precision {
    /// The type of activations.
    pub dtype: Dtype,
    /// `abi::FP8_*` bits.
    pub fp8_parts: u32,
    /// `abi::INT8_*` bits.
    pub int8_parts: u32,
    /// The patterns of `bf16_layers`, and whether each has matched a module.
    kept_layers: Arc<[(String, AtomicBool)]>,
    layer_errors: Option<Arc<Mutex<LayerErrors>>>,
}

/// Under `compare_layers`, each module's sums of squares: of its error, and of its output.
type LayerErrors = BTreeMap<String, [f64; 2]>;

/// A pattern names a module and all within it. `*` stands for any one component, as in `blocks.*.ffn`.
fn matches(pattern: &str, module: &str) -> bool {
    let mut components = module.split('.');
    pattern.split('.').all(|wanted| components.next().is_some_and(|component| wanted == "*" || wanted == component))
}

impl Precision {
    pub fn of(options: &Map) -> Self {
        let name = options.text("precision").unwrap_or_default();
        let (list, mut fp8_parts, mut int8_parts) = (format!("{name}_parts"), 0, 0);
        for part in options.texts(&list) {
            match (name, part) {
                ("int8", "linears") => int8_parts |= abi::INT8_LINEARS,
                ("int8", "text_encoder") => int8_parts |= abi::INT8_TEXT_ENCODER,
                ("int8", "convolutions") => int8_parts |= abi::INT8_CONVOLUTIONS,
                ("int8", "attention") => {
                    int8_parts |= abi::INT8_ATTENTION;
                    fp8_parts |= abi::FP8_ATTENTION;
                }
                (_, "linears") => fp8_parts |= abi::FP8_LINEARS,
                (_, "attention") => fp8_parts |= abi::FP8_ATTENTION,
                _ => fp8_parts |= abi::FP8_CONVOLUTIONS,
            }
        }
        Self {
            dtype: if name == "f32" { Dtype::F32 } else { Dtype::Bf16 },
            fp8_parts,
            int8_parts,
            kept_layers: options.texts("bf16_layers").map(|pattern| (pattern.into(), false.into())).collect(),
            layer_errors: options.flag("compare_layers").then(Arc::default),
        }
    }

    pub fn keeps_layer(&self, module: &str) -> bool {
        let matching = self.kept_layers.iter().filter(|(pattern, _)| matches(pattern, module));
        matching.map(|(_, has_matched)| has_matched.store(true, Relaxed)).count() > 0
    }

    pub fn unmatched_patterns(&self) -> impl Iterator<Item = &str> {
        self.kept_layers
            .iter()
            .filter(|(_, has_matched)| !has_matched.load(Relaxed))
            .map(|(pattern, _)| pattern.as_str())
    }

    /// What a GPU with these `abi::CAPABILITY_*` bits does with the parts that it cannot speed up.
    pub fn shortfalls(&self, capabilities: u64) -> impl Iterator<Item = &'static str> {
        const SHORTFALLS: [(u32, u64, &str); 2] = [
            (
                abi::FP8_LINEARS,
                abi::CAPABILITY_FP8_TENSOR_CORES,
                "this GPU has no FP8 tensor cores, so fp8 saves memory here and is slower than bf16; int8 is faster and more accurate",
            ),
            (
                abi::FP8_CONVOLUTIONS,
                abi::CAPABILITY_FP8_CONVOLUTION,
                "on this GPU, fp8 leaves any decoder's convolutions in bf16; int8 runs them in 8 bits",
            ),
        ];
        let parts = if capabilities & abi::CAPABILITY_HOST_MEMORY == 0 { self.fp8_parts } else { 0 };
        SHORTFALLS
            .into_iter()
            .filter(move |(part, needs, _)| parts & part != 0 && capabilities & needs == 0)
            .map(|(.., note)| note)
    }

    pub fn compares_layers(&self) -> bool {
        self.layer_errors.is_some()
    }

    pub fn add_layer_error(&self, module: &str, [error, output]: [f64; 2]) {
        if let Some(mut all) = self.layer_errors.as_deref().map(lock) {
            let sums = all.entry(module.to_owned()).or_default();
            *sums = [sums[0] + error, sums[1] + output];
        }
    }

    /// The relative L2 error of each module that has run.
    pub fn layer_errors(&self) -> Option<Map> {
        let relative = |[error, output]: [f64; 2]| (error / output.max(f64::MIN_POSITIVE)).sqrt();
        Some(
            lock(self.layer_errors.as_ref()?)
                .iter()
                .fold(Map::new(), |all, (module, sums)| all.with(module, relative(*sums))),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_gpu_that_cannot_speed_up_a_part_says_so() {
        let count = |name: &str, capabilities: u64| {
            let parts = vec!["linears", "attention", "convolutions"];
            Precision::of(&Map::new().with("precision", name).with(&format!("{name}_parts"), parts))
                .shortfalls(capabilities)
                .count()
        };
        let (ada, convolutions) = (abi::CAPABILITY_FP8_TENSOR_CORES, abi::CAPABILITY_FP8_CONVOLUTION);
        assert_eq!(
            [0, ada, ada | convolutions, abi::CAPABILITY_HOST_MEMORY].map(|card| count("fp8", card)),
            [2, 1, 0, 0]
        );
        assert_eq!(count("int8", 0), 0);
    }

    #[test]
    fn a_pattern_matches_whole_components_from_the_start() {
        let found =
            ["blocks.1", "blocks.*.ffn", "blocks.1.ffn.2", "*", "blocks.10", "ffn", "blocks.1.ffn.2.x", "block", ""]
                .map(|pattern| matches(pattern, "blocks.1.ffn.2"));
        assert_eq!(found, [true, true, true, true, false, false, false, false, false]);
        assert!(!matches("blocks.1", "blocks.10.ffn.2"));
    }
}
