//! The parts of a pre-norm decoder layer, other than attention.

use crate::parallel::all_reduce;
use crate::{GemmInput, Linear, Residual, RmsNorm};
use rillet_sdk::{Context, Result, Tensor};
use std::ops::Range;

/// The residual stream `[tokens, width]`, which layers update in place. Every tensor-parallel rank has all of it.
pub struct HiddenStates<'a> {
    context: &'a Context,
    values: Tensor,
}

impl<'a> HiddenStates<'a> {
    /// A view of `values`, which [`Self::add`] writes to.
    pub fn new(context: &'a Context, values: &Tensor) -> Self {
        Self { context, values: values.clone() }
    }

    /// A view of some of the tokens.
    #[must_use]
    pub fn slice(&self, tokens: &Range<usize>) -> Self {
        Self { context: self.context, values: self.values.slice(0, tokens.clone()) }
    }

    /// `norm(x)`, in scratch memory.
    pub fn normalized(&self, norm: &RmsNorm) -> Result<Tensor> {
        Residual::new(self.values.clone()).normalize(self.context, norm.norm())
    }

    /// `norm(x)` as the input of `next`. For a quantised layer, the same kernel also quantises it.
    pub fn normalized_for(&self, norm: &RmsNorm, next: &Linear) -> Result<GemmInput> {
        next.normalized_input(self.context, &mut Residual::new(self.values.clone()), norm.norm())
    }

    /// The residual connection, `x += branch`. `branch` accumulates its output into the tensor that it is given. With
    /// tensor parallelism that output is a partial sum, and is all-reduced.
    pub fn add(&self, branch: impl FnOnce(&Tensor) -> Result<()>) -> Result<()> {
        all_reduce(self.context, &self.values, branch)
    }
}

/// A SwiGLU MLP: `down(silu(gate(h)) · up(h))`.
#[derive(Clone)]
pub struct GatedMlp {
    /// The gate and up projections as one GEMM, with SwiGLU as its epilogue.
    pub gate_up_proj: Linear,
    /// The projection back to the hidden size.
    pub down_proj: Linear,
}

impl GatedMlp {
    /// `out += mlp(h)`
    pub fn add_into(&self, context: &Context, h: impl Into<GemmInput>, out: &Tensor) -> Result<()> {
        self.down_proj.add_into(context, self.gate_up_proj.apply_for(context, h, &self.down_proj)?, out)
    }

    /// The two weight matrices, for [`Matrices`](crate::Matrices).
    pub fn matrices(&mut self) -> [&mut Tensor; 2] {
        [self.gate_up_proj.matrix(), self.down_proj.matrix()]
    }
}
