//! The sinusoidal timestep embedding.

use rillet_sdk::Tensor;

/// The sinusoidal embedding of each timestep `t`, as host f32 `[timesteps, width]`: the cosines and then the sines of
/// `t · 10000^(−k / half)`, where `half` is `width / 2`. A model's timestep MLP takes it.
pub fn timestep_features(timesteps: &[f64], width: usize) -> Tensor {
    let half = width / 2;
    let feature = |t: f64, k: usize| {
        let angle = t * 10000f64.powf(-((k % half) as f64) / half as f64);
        (if k < half { angle.cos() } else { angle.sin() }) as f32
    };
    Tensor::from_f32(
        timesteps.iter().flat_map(|t| (0..width).map(|k| feature(*t, k))).collect(),
        &[timesteps.len(), width],
    )
}
