//! BAGEL's noise levels, and the log-probability of a stochastic step.

use crate::diffusion::{Schedule, Solver};
use rillet_sdk::{Map, Result};
use std::f64::consts::TAU;

/// A schedule of this many updates, from the options `shift` and `sde`. The publishers apply the shift in f32.
pub fn read_schedule(options: &Map, updates: usize) -> Result<Schedule> {
    let shift = options.need("shift", Map::float)? as f32;
    let levels = (0..=updates).map(|index| (1.0 - index as f64 / updates as f64) as f32);
    let sigmas = levels.map(|u| f64::from((shift * u / (1.0 + (shift - 1.0) * u)).min(1.0)));
    let noise_level = options.map("sde").and_then(|sde| sde.float("noise_level"));
    Ok(Schedule::new(
        noise_level.map_or(Solver::Euler, |noise_level| Solver::StochasticEuler { noise_level }),
        sigmas.collect(),
    ))
}

/// The mean log-probability of the elements of a step that added `std` times this standard normal noise.
pub fn log_prob(noise: impl Iterator<Item = f64>, std: f64) -> f32 {
    let (count, squares) = noise.fold((0usize, 0.0), |(count, squares), value| (count + 1, squares + value * value));
    (-squares / count.max(1) as f64 / 2.0 - std.ln() - TAU.ln() / 2.0) as f32
}
