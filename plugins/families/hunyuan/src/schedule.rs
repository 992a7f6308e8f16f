//! The noise levels of an image's steps, and which steps TeaCache skips.

use crate::latent::TimestepEmbedder;
use rillet_nn::diffusion::{Schedule, Solver, shift_sigma};
use rillet_nn::step_cache::TeaRule;
use rillet_sdk::{Context, Map, Result, Value, ensure};

/// TeaCache's rescaling of the timestep embedding's relative change, as fitted for this model, from x⁴ down.
const TEA_POLYNOMIAL: [f64; 5] = [104.117826, -126.848482, 56.8168652, -10.418257, 0.678098549];

/// From the option `sigmas`, or else from `steps`, `flow_shift` and `schedule`.
pub fn read(options: &Map) -> Result<Schedule> {
    if let Some(given) = options.list("sigmas") {
        let sigmas: Vec<f64> = given.iter().filter_map(Value::as_float).collect();
        ensure!(
            (2..=10_001).contains(&sigmas.len()),
            InvalidArgument,
            "`sigmas` has {} levels; it takes one more than the steps, from 2 to 10001",
            sigmas.len()
        );
        return Ok(Schedule::new(Solver::Euler, sigmas));
    }
    let (steps, shift) = (options.need("steps", Map::count)?, options.need("flow_shift", Map::float)?);
    let gap = match options.need("schedule", Map::text)? {
        "omni" => (1.0 - shift_sigma(shift, 0.001)) / (steps - 1).max(1) as f64,
        _ => 1.0 / steps as f64,
    };
    Ok(Schedule::shifted(Solver::Euler, (0..steps).map(|step| 1.0 - step as f64 * gap), shift).rounded_to_f32())
}

/// For each step, whether TeaCache reuses the velocity of the one before. It waits for the device.
pub fn tea_skips(
    context: &Context,
    schedule: &Schedule,
    embedder: &TimestepEmbedder,
    threshold: f64,
) -> Result<Vec<bool>> {
    TeaRule { polynomial: TEA_POLYNOMIAL, threshold }.plan(context, &embedder.apply(context, &schedule.timesteps())?)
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
            let schedule =
                read(&Map::new().with("schedule", name).with("steps", steps).with("flow_shift", 3.0)).unwrap();
            assert_eq!(schedule.sigmas().iter().map(|sigma| (sigma * 1e4).round() / 1e4).collect::<Vec<_>>(), expected);
        }
    }
}
