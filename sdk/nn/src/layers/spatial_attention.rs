//! The attention in the middle of a VAE: one head, as wide as the level, over the pixels of each frame.

use crate::Linear;
use rillet_sdk::{Attention, Context, Extent, Result, Sequence, Span, Tensor};

/// Single-head self-attention among the pixels of each frame.
pub struct SpatialAttention {
    /// The fused query, key and value projection.
    pub qkv: Linear,
    /// The output projection.
    pub out: Linear,
}

impl SpatialAttention {
    /// `x += attention(h)`, where `h` is the norm of `x`, and is overwritten. Both are `[frames, H, W, C]`.
    pub fn add_into(&self, context: &Context, h: &Tensor, x: &Tensor) -> Result<()> {
        let [frames, rows, columns, width] = h.dims();
        let pixels = rows * columns;
        let qkv = self.qkv.apply(context, h)?.reshape(&[frames * pixels, 3, width]);
        let [q, k, v] = [0, 1, 2].map(|third| qkv.slice(1, third..third + 1));
        let of_frame = |all: &Tensor, frame: usize| all.slice(0, frame * pixels..(frame + 1) * pixels);
        let extents = (0..frames).map(|frame| Extent::new(of_frame(&k, frame), of_frame(&v, frame))).collect();
        let sequence = |frame| Sequence {
            queries: Span { start: frame * pixels, count: pixels },
            extents: Span { start: frame, count: 1 },
        };
        let request = Attention::new(q, extents, h.reshape(&[frames * pixels, 1, width]));
        context.attend(&Attention { sequences: (0..frames).map(sequence).collect(), ..request })?;
        self.out.add_into(context, h, x)
    }
}
