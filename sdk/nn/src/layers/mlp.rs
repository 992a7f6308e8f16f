//! The feed-forward sublayer of a transformer block.

use crate::{Linear, Loader, Matrices, Norm, Residual};
use rillet_sdk::{Context, Result, Tensor};

/// `down(GELU(up(x)))`, with GELU in its tanh form and fused into the first GEMM.
#[derive(Clone)]
pub struct Mlp {
    /// From the model's width to the hidden width.
    pub up: Linear,
    /// From the hidden width back to the model's.
    pub down: Linear,
}

impl Mlp {
    /// Reads the two linear modules with these names. They are quantised if the precision asks for it.
    pub fn load(loader: &Loader, [up, down]: [&str; 2], width: usize, hidden_width: usize) -> Result<Self> {
        Ok(Self {
            up: Linear::load_quantizable(&loader.at(up), &[hidden_width, width])?,
            down: Linear::load_quantizable(&loader.at(down), &[width, hidden_width])?,
        })
    }

    /// `MLP(norm(x))`, for the caller to add to `x`. In FP8, the norm and the GELU write quantised values directly.
    pub fn forward(&self, context: &Context, x: &mut Residual, norm: Norm) -> Result<Tensor> {
        let input = self.up.normalized_input(context, x, norm)?;
        let hidden = self.up.apply_with_gelu_for(context, input, &self.down)?;
        self.down.apply(context, hidden)
    }

    /// `out = MLP(input)`, for a caller that manages its own buffers. `hidden` is `[tokens, hidden width]`.
    pub fn forward_into(&self, context: &Context, input: &Tensor, hidden: &Tensor, out: &Tensor) -> Result<()> {
        self.up.apply_with_gelu_into(context, input, hidden)?;
        self.down.apply_into(context, hidden, out)
    }
}

impl Matrices for Mlp {
    fn matrices(&mut self) -> Vec<&mut Tensor> {
        vec![self.up.matrix(), self.down.matrix()]
    }
}
