//! The feed-forward sublayer of a transformer block.

use crate::{Linear, Loader, Matrices, Norm, Residual};
use rillet_sdk::{Context, Result, Tensor, share};

/// `down(GELU(up(x)))`, with GELU in its tanh form and fused into the first GEMM.
#[derive(Clone)]
pub struct Mlp {
    /// From the model's width to the hidden width.
    pub up: Linear,
    /// From the hidden width back to the model's.
    pub down: Linear,
}

impl Mlp {
    /// A longer sequence goes through in parts. The hidden activations of a video would otherwise be a block's largest by far, and
    /// a part's fit in the memory that attention has left.
    pub const MOST_TOKENS: usize = 32768;

    /// Reads the two linear modules with these names. They are quantised if the precision asks for it.
    pub fn load(loader: &Loader, [up, down]: [&str; 2], width: usize, hidden_width: usize) -> Result<Self> {
        Ok(Self {
            up: Linear::load_quantizable(&loader.at(up), &[hidden_width, width])?,
            down: Linear::load_quantizable(&loader.at(down), &[width, hidden_width])?,
        })
    }

    /// `MLP(norm(x))`, for the caller to add to `x`. In 8 bits, the norm and the GELU write quantised values directly.
    pub fn forward(&self, context: &Context, x: &mut Residual, norm: Norm) -> Result<Tensor> {
        let input = self.up.normalized_input(context, x, norm)?;
        let tokens = x.shape()[0];
        if tokens <= Self::MOST_TOKENS || x.shape().len() != 2 {
            return self.down.apply(context, self.up.apply_with_gelu_for(context, input, &self.down)?);
        }
        let (out, parts) = (context.activations(x.shape())?, tokens.div_ceil(Self::MOST_TOKENS));
        for rows in (0..parts).map(|part| share(tokens, parts, part)) {
            let hidden = self.up.apply_with_gelu_for(context, input.rows(rows.clone()), &self.down)?;
            self.down.apply_into(context, hidden, &out.slice(0, rows))?;
        }
        Ok(out)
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
