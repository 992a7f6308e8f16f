//! Convolutions over `[T, H, W, C]`, and the past frames that a causal one keeps between chunks.

use crate::{Loader, Sum};
use rillet_sdk::{Context, Convolution, Result, Tensor, WeightRequest};

pub struct Conv {
    /// `[O, KT, KH, KW, C]`
    weight: Tensor,
    bias: Tensor,
    pub geometry: Convolution,
}

impl Conv {
    /// `shape` is the stored `[O, C, (KT,) KH, KW]`. Rows and columns are padded to keep their size, and time is not.
    pub fn load(loader: &Loader, shape: &[usize]) -> Result<Self> {
        let axes: Vec<usize> = [0].into_iter().chain(2..shape.len()).chain([1]).collect();
        let weight = loader.read(WeightRequest { name: "weight", shape, axes: Some(&axes), ..Default::default() })?;
        let with_time = |weight: Tensor| Ok(if weight.rank() == 4 { weight.split(0, 1) } else { weight });
        let padding = [0, shape[shape.len() - 2] / 2, shape[shape.len() - 1] / 2];
        Ok(Self {
            weight: loader.prepare(weight, with_time)?,
            bias: loader.floats("bias", &shape[..1])?,
            geometry: Convolution { stride: [1; 3], pad_before: padding, pad_after: padding },
        })
    }

    /// The bias is left to whatever reads the result.
    pub fn apply(&self, context: &Context, x: &Tensor) -> Result<Sum> {
        let out = context.activations(&self.geometry.output_shape(x, &self.weight))?;
        context.convolve(x, &self.weight, &self.geometry, &out)?;
        Ok(Sum::with_bias(out, &self.bias))
    }
}

/// The frames that each causal convolution of a network saw last. A pass takes them in the order of its layers.
#[derive(Default)]
pub struct History {
    frames: Vec<Tensor>,
    next: usize,
}

impl History {
    /// Starts the next chunk.
    pub fn rewind(&mut self) {
        self.next = 0;
    }

    /// Gives the `past` frames before this chunk, zeros at first, followed by those of `shape` that `fill` writes.
    pub fn extend(
        &mut self,
        context: &Context,
        past: usize,
        shape: &[usize],
        fill: impl FnOnce(&Tensor) -> Result<()>,
    ) -> Result<Tensor> {
        let (count, frame) = (shape[0], &shape[1..]);
        if self.next == self.frames.len() {
            let zeros = context.owned(context.dtype(), &[&[past], frame].concat())?;
            context.zero(&zeros)?;
            self.frames.push(zeros);
        }
        let (kept, joined) = (&self.frames[self.next], context.activations(&[&[past + count], frame].concat())?);
        self.next += 1;
        context.copy(kept, &joined.slice(0, 0..past))?;
        fill(&joined.slice(0, past..past + count))?;
        context.copy(&joined.slice(0, count..past + count), kept)?;
        Ok(joined)
    }
}
