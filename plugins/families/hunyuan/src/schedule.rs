//! The levels of noise of an image's steps, and which steps TeaCache skips.

use crate::latent::TimestepEmbedder;
use rillet_nn::step_cache::TeaRule;
use rillet_nn::warp;
use rillet_sdk::{Context, Map, Result, Value, ensure};

/// From δ⁴ down.
const TEA_POLYNOMIAL: [f64; 5] = [104.117826, -126.848482, 56.8168652, -10.418257, 0.678098549];

#[derive(Clone)]
pub struct Schedule {
    /// One more than the steps.
    pub sigmas: Vec<f64>,
}

impl Schedule {
    pub fn read(options: &Map) -> Result<Self> {
        if let Some(given) = options.list("sigmas") {
            ensure!(
                (2..=10_001).contains(&given.len()),
                InvalidArgument,
                "`sigmas` has {} levels; it takes one more than the steps, from 2 to 10001",
                given.len()
            );
            return Ok(Self { sigmas: given.iter().filter_map(Value::as_float).collect() });
        }
        let (steps, shift) = (options.need("steps", Map::count)?, options.need("flow_shift", Map::float)?);
        let gap = match options.need("schedule", Map::text)? {
            "omni" => (1.0 - warp(shift, 0.001)) / (steps - 1).max(1) as f64,
            _ => 1.0 / steps as f64,
        };
        Ok(Self {
            sigmas: (0..steps)
                .map(|step| f64::from(warp(shift, 1.0 - step as f64 * gap) as f32))
                .chain([0.0])
                .collect(),
        })
    }

    pub fn steps(&self) -> usize {
        self.sigmas.len() - 1
    }

    /// What the model is told.
    pub fn time(&self, step: usize) -> f64 {
        1000.0 * self.sigmas[step]
    }

    /// For each step, whether it takes the velocity of the one before. It waits for the device.
    pub fn skips(&self, context: &Context, embedder: &TimestepEmbedder, threshold: f64) -> Result<Vec<bool>> {
        let embedded = embedder.apply(context, &(0..self.steps()).map(|step| self.time(step)).collect::<Vec<_>>())?;
        TeaRule { polynomial: TEA_POLYNOMIAL, threshold }.plan(context, &embedded)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_schedules_match_their_publishers() {
        for (name, steps, expected) in [
            ("omni", 4usize, &[1.0, 0.8577, 0.6022, 0.0089, 0.0][..]),
            ("omni", 1, &[1.0, 0.0]),
            ("publisher", 4, &[1.0, 0.9, 0.75, 0.5, 0.0]),
        ] {
            let sigmas =
                Schedule::read(&Map::new().with("schedule", name).with("steps", steps).with("flow_shift", 3.0))
                    .unwrap()
                    .sigmas;
            assert_eq!(sigmas.iter().map(|sigma| (sigma * 1e4).round() / 1e4).collect::<Vec<_>>(), expected);
        }
    }
}
