//! Rotary positions over pairs of neighbouring channels.

use rillet_sdk::Tensor;

/// How to turn every head of each row. Row `r` lies in frame `r / places`, at place `r % places`.
#[derive(Clone)]
pub struct Rotation {
    /// An [`angle_table`] with a row for each frame. It turns a head's first `frame_channels`.
    pub frames: Tensor,
    /// One with a row for each place, for the other channels.
    pub places: Tensor,
    pub frame_channels: usize,
    /// A head's channels from this one on become 0.
    pub kept_channels: usize,
}

/// Host f32 `[rows, head size]`: the cosine and the sine of `angle(row, pair)` side by side. Angles stay in f64 until
/// here, since positions have no bound.
pub fn angle_table(rows: usize, head_size: usize, angle: impl Fn(usize, usize) -> f64) -> Tensor {
    let pairs = head_size / 2;
    let values = (0..rows * pairs).map(|index| angle(index / pairs, index % pairs).sin_cos());
    Tensor::from_f32(values.flat_map(|(sine, cosine)| [cosine as f32, sine as f32]).collect(), &[rows, head_size])
}
