//! Noise that depends only on the seed and the position. It is made on the host, so every device gets the same bits.

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::SeedableRng;
use rand_distr::{Distribution, StandardNormal};
use rillet_sdk::{Context, Dtype, Result, Tensor};

/// The `count` values of one frame of [`normal_frames`].
pub fn normal_values(seed: i64, draw: usize, frame: usize, count: usize) -> Vec<f32> {
    let mut key = [0; 32];
    key.as_chunks_mut().0.copy_from_slice(&[seed as u64, draw as u64, frame as u64, 0].map(u64::to_le_bytes));
    StandardNormal.sample_iter(ChaCha8Rng::from_seed(key)).take(count).collect()
}

/// Standard normal f32 noise of this shape, on the host. The first axis is frames, numbered from `first_frame`, and a
/// frame's values depend only on `seed`, `draw` and its number. `draw` tells apart the several noises that one frame
/// needs: 0 is the initial noise, and `step + 1` that of a stochastic step.
pub fn normal_frames(context: &Context, seed: i64, draw: usize, first_frame: usize, shape: &[usize]) -> Result<Tensor> {
    let count = shape[1..].iter().product();
    let noise = Tensor::host_zeros(Dtype::F32, &[shape[0], count])?;
    context.parallel_runs(shape[0], crate::TASK_ELEMENTS / count, |frames| {
        // SAFETY: each frame belongs to one thread.
        frames
            .for_each(|frame| unsafe { noise.write(&[frame], &normal_values(seed, draw, first_frame + frame, count)) });
    })?;
    Ok(noise.reshape(shape))
}

/// The caller's option `noise` if it is `given`, checked against `shape`; or else the seed's noise. Either is f32 on
/// the host.
pub fn given_or_normal(
    context: &Context,
    given: Option<&Tensor>,
    seed: i64,
    draw: usize,
    shape: &[usize],
) -> Result<Tensor> {
    let checked = |noise: &Tensor| noise.check_floats("noise", shape).and_then(|()| context.to_host(noise, Dtype::F32));
    given.map_or_else(|| normal_frames(context, seed, draw, 0, shape), checked)
}

#[cfg(test)]
mod tests {
    use super::normal_values;

    #[test]
    fn is_standard_normal_and_independent() {
        let (a, b) = (normal_values(1, 0, 0, 100_000), normal_values(1, 0, 1, 100_000));
        let mean = |each: &dyn Fn(usize) -> f32| (0..a.len()).map(|i| f64::from(each(i))).sum::<f64>() / a.len() as f64;
        assert!(mean(&|i| a[i]).abs() < 0.01 && (mean(&|i| a[i] * a[i]) - 1.0).abs() < 0.02);
        assert!(mean(&|i| a[i] * b[i]).abs() < 0.01);
    }

    /// A new version of a dependency must not change what a user's seed gives.
    #[test]
    fn a_seed_keeps_its_values() {
        assert_eq!(normal_values(7, 1, 2, 3), [1.5764059, -0.40760094, 1.2479851]);
    }
}
