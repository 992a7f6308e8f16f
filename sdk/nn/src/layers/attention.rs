//! What self-attention and cross-attention share: their sizes, their names in a checkpoint, and QK norm with RoPE.

use crate::{Linear, Loader, Norm, Residual, RmsNorm, Rope};
use rillet_sdk::{Context, Result, Tensor, ensure};

/// The sizes of a multi-head attention layer, and the names of its modules.
#[derive(Clone, Copy)]
pub struct AttentionConfig {
    /// The model's width, which is also that of all the heads together.
    pub width: usize,
    /// The number of heads, which divides `width`.
    pub heads: usize,
    /// The epsilon of QK norm, if the layer has it: an RMSNorm of the queries and of the keys, across all heads.
    pub qk_norm: Option<f32>,
    /// The modules of the query, key, value and output projections, each with a `weight` and a `bias`.
    pub projection_names: [&'static str; 4],
    /// The modules of the query norm and of the key norm.
    pub norm_names: [&'static str; 2],
}

impl AttentionConfig {
    /// No QK norm, and the names `q`, `k`, `v`, `o`, `norm_q` and `norm_k`.
    pub fn new(width: usize, heads: usize) -> Self {
        Self { width, heads, qk_norm: None, projection_names: ["q", "k", "v", "o"], norm_names: ["norm_q", "norm_k"] }
    }

    pub(super) fn head_size(&self) -> Result<usize> {
        let Self { width, heads, .. } = *self;
        ensure!(heads > 0 && width.is_multiple_of(heads), BadFile, "a width of {width} does not make {heads} heads");
        Ok(width / heads)
    }

    pub(super) fn load_projection(&self, loader: &Loader, module: &str) -> Result<Linear> {
        Linear::load_quantizable(&loader.at(module), &[self.width; 2])
    }

    pub(super) fn load_norm(&self, loader: &Loader, module: &str) -> Result<Option<RmsNorm>> {
        self.qk_norm.map(|epsilon| RmsNorm::load(&loader.at(module), self.width, epsilon)).transpose()
    }
}

/// Applies QK norm and then RoPE to queries or keys `x`, in place and in one kernel. `placed` gives `x` its position in
/// the sequence.
pub(super) fn norm_and_rope(
    context: &Context,
    x: &Tensor,
    placed: impl Fn(Tensor) -> Residual,
    norm: Option<&RmsNorm>,
    rope: Option<&Rope>,
) -> Result<()> {
    if norm.is_none() && rope.is_none() {
        return Ok(());
    }
    placed(x.clone()).finish_into(context, Norm { rope, ..norm.map(RmsNorm::norm).unwrap_or_default() }, x)
}
