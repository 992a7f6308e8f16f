//! The times of an image's updates, and the rule of each.

use rillet_sdk::{Map, Result, ensure};
use std::f64::consts::TAU;

pub struct Schedule {
    /// From 1 down to 0, and one more than the updates.
    pub times: Vec<f32>,
    /// With it, the updates are Flow-GRPO's stochastic ones.
    noise_level: Option<f64>,
}

/// `x ← of_x · x + of_velocity · v + spread · noise`
pub struct Update {
    pub of_x: f64,
    pub of_velocity: f64,
    pub spread: Option<f64>,
}

impl Schedule {
    pub fn read(options: &Map) -> Result<Self> {
        let (steps, shift) = (options.need("steps", Map::count)?, options.need("shift", Map::float)? as f32);
        let updates = steps - usize::from(options.text("schedule") != Some("lance"));
        ensure!(updates > 0, InvalidArgument, "option `steps` counts time points, so the least is 2");
        let levels = (0..=updates).map(|index| (1.0 - index as f64 / updates as f64) as f32);
        Ok(Self {
            times: levels.map(|u| (shift * u / (1.0 + (shift - 1.0) * u)).min(1.0)).collect(),
            noise_level: options.map("sde").and_then(|sde| sde.float("noise_level")),
        })
    }

    pub fn updates(&self) -> usize {
        self.times.len() - 1
    }

    pub fn is_stochastic(&self) -> bool {
        self.noise_level.is_some()
    }

    pub fn update(&self, step: usize) -> Update {
        let (t, delta) = (f64::from(self.times[step]), f64::from(self.times[step] - self.times[step + 1]));
        let Some(level) = self.noise_level else { return Update { of_x: 1.0, of_velocity: -delta, spread: None } };
        let sigma = level * (t / (1.0 - if step == 0 { self.times[1].into() } else { t })).sqrt();
        let pull = sigma * sigma / (2.0 * t);
        Update {
            of_x: 1.0 - delta * pull,
            of_velocity: -delta * (1.0 + pull * (1.0 - t)),
            spread: Some(sigma * delta.sqrt()),
        }
    }
}

/// For each element, on average, of a step that added `spread` times this noise.
pub fn log_prob(noise: impl Iterator<Item = f64>, spread: f64) -> f32 {
    let (count, squares) = noise.fold((0usize, 0.0), |(count, squares), value| (count + 1, squares + value * value));
    (-squares / count.max(1) as f64 / 2.0 - spread.ln() - TAU.ln() / 2.0) as f32
}
