//! The operations that the core provides. `rillet_plugin.h` documents their fields.

use crate::Context;
use crate::context::host_call;
use rillet_abi as abi;
use rillet_base::{Attention, Result, Tensor};

/// `out = a · bᵀ`, with what the fields add.
pub struct Matmul<'a> {
    pub a: &'a Tensor,
    pub b: &'a Tensor,
    pub out: &'a Tensor,
    pub bias: Option<&'a Tensor>,
    pub gelu: bool,
    pub accumulate: bool,
}

impl<'a> Matmul<'a> {
    pub fn new(a: &'a Tensor, b: &'a Tensor, out: &'a Tensor) -> Self {
        Self { a, b, out, bias: None, gelu: false, accumulate: false }
    }
}

/// The geometry of a convolution, over time, rows and columns.
#[derive(Clone, Copy, Debug)]
pub struct Convolution {
    pub stride: [usize; 3],
    pub pad_before: [usize; 3],
    pub pad_after: [usize; 3],
}

impl Convolution {
    /// For `[T, H, W, C]` and `[O, KT, KH, KW, C]`.
    pub fn output_shape(&self, input: &Tensor, weight: &Tensor) -> [usize; 4] {
        let padded = |axis: usize| input.shape()[axis] + self.pad_before[axis] + self.pad_after[axis];
        let side = |axis: usize| {
            padded(axis).checked_sub(weight.shape()[axis + 1]).map_or(0, |room| room / self.stride[axis] + 1)
        };
        [side(0), side(1), side(2), weight.shape()[0]]
    }
}

impl Context {
    pub fn matmul(&self, request: Matmul) -> Result<()> {
        let raw = abi::Matmul {
            size: size_of::<abi::Matmul>(),
            a: request.a.to_abi(),
            b: request.b.to_abi(),
            bias: Tensor::optional_to_abi(request.bias),
            out: request.out.to_abi(),
            activation: if request.gelu { abi::ACTIVATION_GELU_TANH } else { abi::ACTIVATION_NONE },
            accumulate: request.accumulate.into(),
        };
        // SAFETY: live tensors, whose shapes the core checks.
        unsafe { host_call!(self.host, matmul(self.raw, &raw)) }
    }

    pub fn convolve(&self, input: &Tensor, weight: &Tensor, geometry: &Convolution, out: &Tensor) -> Result<()> {
        let narrow = |values: [usize; 3]| values.map(|value| value as u32);
        let raw = abi::Convolution {
            size: size_of::<abi::Convolution>(),
            input: input.to_abi(),
            weight: weight.to_abi(),
            out: out.to_abi(),
            stride: narrow(geometry.stride),
            pad_before: narrow(geometry.pad_before),
            pad_after: narrow(geometry.pad_after),
        };
        // SAFETY: live tensors, whose shapes the core checks.
        unsafe { host_call!(self.host, convolve(self.raw, &raw)) }
    }

    pub fn attend(&self, request: &Attention) -> Result<()> {
        // SAFETY: live tensors, whose shapes the core checks.
        request.with_abi(|raw| unsafe { host_call!(self.host, attend(self.raw, raw)) })
    }
}
