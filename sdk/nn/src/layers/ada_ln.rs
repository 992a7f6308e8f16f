//! Adaptive LayerNorm: the timestep shifts and scales each norm, and gates each sublayer's output.
//!
//! This is the "adaLN-single" of PixArt-α (arXiv:2310.00426): the network projects the timestep once, and each block adds
//! a learned table of its own.

use crate::{Loader, Norm, combine};
use rillet_sdk::{Context, Dtype, Result, Tensor};

/// The AdaLN of a transformer block, which modulates its self-attention and its MLP.
#[derive(Clone)]
pub struct AdaLn {
    /// `[6, width]`
    table: Tensor,
    epsilon: f32,
}

/// The AdaLN before a network's output projection, which has a shift and a scale but no gate.
#[derive(Clone)]
pub struct FinalAdaLn {
    /// `[2, width]`
    table: Tensor,
    epsilon: f32,
}

/// What AdaLN gives one sublayer `f`, for `x ← x + gate · f(LayerNorm(x) · (1 + scale) + shift)`.
///
/// Each tensor is f32 `[groups, width]`. The tokens are split into that many equal runs, such as one for each frame.
pub struct Modulation {
    /// Added after the norm.
    pub shift: Tensor,
    /// `1 + scale`, which multiplies the norm.
    pub scale: Tensor,
    /// Multiplies the sublayer's output. Hand it to [`Residual::add`](crate::Residual::add).
    pub gate: Option<Tensor>,
    /// The LayerNorm's epsilon.
    pub epsilon: f32,
}

impl Modulation {
    /// The modulated norm, `LayerNorm(x) · (1 + scale) + shift`.
    pub fn norm(&self) -> Norm<'_> {
        Norm::layer(self.epsilon, &self.scale, &self.shift)
    }
}

/// Reads `[1, rows, width]`, whose rows are shift, scale and gate in turn. 1 is added to each scale once, here.
fn load_table(loader: &Loader, name: &str, rows: usize, width: usize) -> Result<Tensor> {
    loader.prepare(loader.floats(name, &[1, rows, width])?, |stored| {
        let ones = (0..rows * width).map(|index| f32::from(index / width % 3 == 1)).collect();
        let table = loader.context.keep(&Tensor::from_f32(ones, &[rows, width]), Dtype::F32)?;
        combine(loader.context, &[(1.0, &table), (1.0, &stored)], &table).map(|()| table)
    })
}

impl AdaLn {
    /// Reads the table `name`, `[1, 6, width]`: the shift, scale and gate of self-attention, and then those of the MLP.
    pub fn load(loader: &Loader, name: &str, width: usize, epsilon: f32) -> Result<Self> {
        Ok(Self { table: load_table(loader, name, 6, width)?, epsilon })
    }

    /// The modulations of self-attention and of the MLP, from the projected timestep: f32 `[groups, 6 · width]`.
    pub fn forward(&self, context: &Context, time: &Tensor) -> Result<[Modulation; 2]> {
        let all = context.scratch(Dtype::F32, &[time.shape()[0], 6, self.table.shape()[1]])?;
        combine(context, &[(1.0, time), (1.0, &self.table)], &all)?;
        Ok([0, 3].map(|first| Modulation {
            shift: all.at(1, first),
            scale: all.at(1, first + 1),
            gate: Some(all.at(1, first + 2)),
            epsilon: self.epsilon,
        }))
    }
}

impl FinalAdaLn {
    /// Reads the table `name`, `[1, 2, width]`: the shift, and then the scale.
    pub fn load(loader: &Loader, name: &str, width: usize, epsilon: f32) -> Result<Self> {
        Ok(Self { table: load_table(loader, name, 2, width)?, epsilon })
    }

    /// The modulation from the timestep's embedding, f32 `[groups, width]`, which is added to both shift and scale.
    pub fn forward(&self, context: &Context, time: &Tensor) -> Result<Modulation> {
        let row = |index: usize| {
            let sum = context.scratch(Dtype::F32, time.shape())?;
            combine(context, &[(1.0, time), (1.0, &self.table.at(0, index))], &sum).map(|()| sum)
        };
        Ok(Modulation { shift: row(0)?, scale: row(1)?, gate: None, epsilon: self.epsilon })
    }
}
