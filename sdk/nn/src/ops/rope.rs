//! Rotary position embedding (RoPE, arXiv 2104.09864) over pairs of neighbouring channels.

use rillet_sdk::Tensor;

/// The RoPE of a video's tokens, which a [`Norm`](crate::Norm) applies to every head. Token `t` is in frame `t / n`, at
/// position `t % n`, where `n` is the rows of `spatial_angles`. For one axis of positions, give one position and a frame for each token.
#[derive(Clone)]
pub struct Rope {
    /// An [`rope_table`] on the device, with a row for each frame. It rotates a head's first `frame_channels`.
    pub frame_angles: Tensor,
    /// An [`rope_table`] with a row for each position in a frame. It rotates the other channels.
    pub spatial_angles: Tensor,
    /// Even, and at most the head size.
    pub frame_channels: usize,
    /// A head's channels from this one on become 0. The head size keeps them all.
    pub kept_channels: usize,
}

/// A RoPE table on the host, f32 `[rows, head size]`: the cosine and then the sine of `angle(row, pair)`, for each pair of
/// channels. Angles are f64 because a stream's positions grow without bound.
pub fn rope_table(rows: usize, head_size: usize, angle: impl Fn(usize, usize) -> f64) -> Tensor {
    let pairs = head_size / 2;
    let values = (0..rows * pairs).map(|index| angle(index / pairs, index % pairs).sin_cos());
    Tensor::from_f32(values.flat_map(|(sine, cosine)| [cosine as f32, sine as f32]).collect(), &[rows, head_size])
}
