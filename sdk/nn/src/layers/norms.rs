//! LayerNorm and RMSNorm with learned weights.

use crate::{Loader, Norm};
use rillet_sdk::{Result, Tensor};

/// LayerNorm over the last axis, with a learned weight and bias.
#[derive(Clone)]
pub struct LayerNorm {
    weight: Tensor,
    bias: Tensor,
    epsilon: f32,
}

impl LayerNorm {
    /// Reads `weight` and `bias`, each `[width]`.
    pub fn load(loader: &Loader, width: usize, epsilon: f32) -> Result<Self> {
        Ok(Self { weight: loader.floats("weight", &[width])?, bias: loader.floats("bias", &[width])?, epsilon })
    }

    /// The operation, to hand to a layer or to a [`Residual`](crate::Residual), which fuses it with the pending add.
    pub fn norm(&self) -> Norm<'_> {
        Norm::layer(self.epsilon, &self.weight, &self.bias)
    }
}

/// RMSNorm (arXiv:1910.07467) over the last axis, with a learned weight.
#[derive(Clone)]
pub struct RmsNorm {
    weight: Tensor,
    epsilon: f32,
}

impl RmsNorm {
    /// Reads `weight`, `[width]`.
    pub fn load(loader: &Loader, width: usize, epsilon: f32) -> Result<Self> {
        Ok(Self { weight: loader.floats("weight", &[width])?, epsilon })
    }

    /// The operation, to hand to a layer or to a [`Residual`](crate::Residual), which fuses it with the pending add.
    pub fn norm(&self) -> Norm<'_> {
        Norm::rms(self.epsilon, &self.weight)
    }
}
