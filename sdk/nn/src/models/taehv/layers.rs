//! The layers that the encoder and the decoder share.

use super::BLOCKS;
use crate::{Activation, Loader, combine};
use rillet_sdk::{Context, Convolution, Dtype, Geometry, Result, Tensor};

/// A convolution whose kernel is laid out anew as it is loaded. Its bias and any residual are added in its epilogue.
pub struct Conv {
    /// `[O, KT, KH, KW, C]`
    pub weight: Tensor,
    pub bias: Option<Tensor>,
}

impl Conv {
    /// Reads `weight`, which is `stored` as `[O, C, KH, KW]`. `place` gets `scale` times that as `[O, KH, KW, C]`, and copies it into
    /// a kernel of zeros that has this `shape`.
    pub fn load_placing(
        loader: &Loader,
        (stored, scale): ([usize; 4], f64),
        shape: [usize; 5],
        place: impl FnOnce(&Tensor, &Tensor) -> Result<()>,
    ) -> Result<Self> {
        let context = loader.context;
        let weight = loader.prepare(loader.floats("weight", &stored)?, |stored| {
            let (scaled, kernel) =
                (context.owned(Dtype::F32, stored.shape())?, context.zeros(context.dtype(), &shape)?);
            combine(context, &[(scale, &stored)], &scaled)?;
            place(&scaled.permute(&[0, 2, 3, 1]), &kernel).map(|()| kernel)
        })?;
        Ok(Self { weight, bias: None })
    }

    /// Reads a 2D convolution of the joined channels of several frames, as one with a tap in time for each. `taps` gives the tap of
    /// each run of channels.
    pub fn load_over_frames(
        loader: &Loader,
        [inputs, outputs]: [usize; 2],
        side: usize,
        taps: &[usize],
    ) -> Result<Self> {
        let (stored, shape) = ([outputs, taps.len() * inputs, side, side], [outputs, taps.len(), side, side, inputs]);
        Self::load_placing(loader, (stored, 1.0), shape, |stored, kernel| {
            let mut runs = taps.iter().enumerate();
            runs.try_for_each(|(run, tap)| {
                loader.context.copy(&stored.split(3, inputs).at(3, run), &kernel.at(1, *tap))
            })
        })
    }

    /// Reads a 3×3 convolution with a bias.
    pub fn load(loader: &Loader, widths @ [_, outputs]: [usize; 2]) -> Result<Self> {
        Self::load_over_frames(loader, widths, 3, &[0])?.with_bias(loader, outputs)
    }

    pub fn with_bias(self, loader: &Loader, outputs: usize) -> Result<Self> {
        Ok(Self { bias: Some(loader.floats("bias", &[outputs])?), ..self })
    }

    /// Convolves consecutive runs of frames into `out`, which has their height and width, and adds any `addend`.
    pub fn apply_into(
        &self,
        context: &Context,
        inputs: &[Tensor],
        addend: Option<&Tensor>,
        out: &Tensor,
    ) -> Result<()> {
        let side = self.weight.shape()[2];
        let [pad_before, pad_after] = [side / 2, (side - 1) / 2].map(|padding| [0, padding, padding]);
        let plain = Convolution::new(inputs, &self.weight, Geometry { stride: [1; 3], pad_before, pad_after }, out);
        context.convolve(Convolution { bias: self.bias.as_ref(), addend, ..plain })
    }

    /// As [`Self::apply_into`], into scratch memory.
    pub fn apply(&self, context: &Context, inputs: &[Tensor], addend: Option<&Tensor>) -> Result<Tensor> {
        let ([outputs, taps, ..], [_, height, width, _]) = (self.weight.dims::<5>(), inputs[0].dims());
        let frames = inputs.iter().map(|run| run.shape()[0]).sum::<usize>() + 1 - taps;
        let out = context.activations(&[frames, height, width, outputs])?;
        self.apply_into(context, inputs, addend, &out).map(|()| out)
    }
}

pub fn relu(context: &Context, x: Tensor) -> Result<Tensor> {
    Activation::Relu.apply(context, &x).map(|()| x)
}

/// The publisher's `MemBlock`: `relu(x + conv(relu(conv(relu(conv([x, previous x]))))))`.
pub struct MemBlock([Conv; 3]);

impl MemBlock {
    /// Reads the blocks of a stage, which are the layers from `first` on.
    pub fn load_stage(loader: &Loader, first: usize, width: usize) -> Result<Vec<Self>> {
        let block = |layer: usize| {
            let conv = |index: usize| loader.at(layer).at("conv").at(index);
            // The present frame's channels come first, and its tap comes last.
            let joined = Conv::load_over_frames(&conv(0), [width; 2], 3, &[1, 0])?.with_bias(&conv(0), width)?;
            Ok(Self([joined, Conv::load(&conv(2), [width; 2])?, Conv::load(&conv(4), [width; 2])?]))
        };
        (first..first + BLOCKS).map(block).collect()
    }

    /// Runs blocks in turn. `past` has each one's last input frame, which this replaces.
    pub fn all(blocks: &[Self], context: &Context, past: &[Tensor], x: Tensor) -> Result<Tensor> {
        blocks.iter().zip(past).try_fold(x, |x, (Self([first, second, third]), past)| {
            let h = relu(context, first.apply(context, &[past.clone(), x.clone()], None)?)?;
            context.copy(&x.slice(0, x.shape()[0] - 1..x.shape()[0]), past)?;
            let h = relu(context, second.apply(context, &[h], None)?)?;
            relu(context, third.apply(context, &[h], Some(&x))?)
        })
    }
}
