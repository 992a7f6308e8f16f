//! Rotary position embedding (RoPE, arXiv 2104.09864) over pairs of neighbouring channels.

use rillet_sdk::Tensor;

/// The RoPE of a video's tokens, which a [`Norm`](crate::Norm) applies to every head. Token `t` is in frame `t / n`, at
/// position `t % n`, where `n` is the rows of `places`. For one axis of positions, give one place and a frame for each token.
#[derive(Clone)]
pub struct Rotation {
    /// An [`angle_table`] on the device, with a row for each frame. It rotates a head's first `frame_channels`.
    pub frames: Tensor,
    /// An [`angle_table`] with a row for each position in a frame. It rotates the other channels.
    pub places: Tensor,
    /// Even, and at most the head size.
    pub frame_channels: usize,
    /// A head's channels from this one on become 0. The head size keeps them all.
    pub kept_channels: usize,
}

/// A RoPE table on the host, f32 `[rows, head size]`: the cosine and then the sine of `angle(row, pair)`, for each pair of
/// channels. Angles are f64 because a stream's positions grow without bound.
pub fn angle_table(rows: usize, head_size: usize, angle: impl Fn(usize, usize) -> f64) -> Tensor {
    let pairs = head_size / 2;
    let values = (0..rows * pairs).map(|index| angle(index / pairs, index % pairs).sin_cos());
    Tensor::from_f32(values.flat_map(|(sine, cosine)| [cosine as f32, sine as f32]).collect(), &[rows, head_size])
}
