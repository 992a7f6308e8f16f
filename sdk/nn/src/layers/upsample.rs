//! Doubling each point and then a 3×3 convolution, as four 2×2 convolutions of the undoubled input: 4/9 of the work.
//!
//! Output row `2y` reads input rows `y − 1` and `y`, and row `2y + 1` reads `y` and `y + 1`. Each phase of the output is one convolution,
//! padded on its own side, which writes every other point and adds the shortcut as it does.

use crate::Loader;
use rillet_sdk::{Context, Convolution, Dtype, Geometry, Matmul, Result, Tensor};

pub struct Upsample {
    /// `[phases, O, 1, 2, 2, C]`
    weight: Tensor,
    bias: Tensor,
}

/// A shortcut without weights, added to the result:
/// `out[f·t + dt, 2y + dy, 2x + dx, o] += source[t, y, x, (((o·f + dt)·2 + dy)·2 + dx) / R]`, with `R = 4·f·O / C`.
/// `O` divides `C`.
pub struct Duplicate<'a> {
    pub source: &'a Tensor,
    /// `f`
    pub time_factor: usize,
    /// How many of its first frames the result lacks.
    pub dropped_frames: usize,
}

/// `[phase y, phase x, tap y, tap x]` by the nine stored taps: 1 where the stored tap falls on that folded one.
fn folding() -> Tensor {
    let lands = |phase: usize, tap: usize, stored: usize| (stored + 1 - phase) / 2 == tap;
    let entry = |index: usize| {
        let (folded, stored) = (index / 9, index % 9);
        f32::from(lands(folded >> 3, folded >> 1 & 1, stored / 3) && lands(folded >> 2 & 1, folded & 1, stored % 3))
    };
    Tensor::from_f32((0..16 * 9).map(entry).collect(), &[16, 9])
}

impl Upsample {
    pub fn load(loader: &Loader, outputs: usize, inputs: usize) -> Result<Self> {
        let stored = loader.floats("weight", &[outputs, inputs, 3, 3])?;
        let weight = loader.prepare(stored, |stored| Self::fold(loader.context, &stored))?;
        Ok(Self { weight, bias: loader.floats("bias", &[outputs])? })
    }

    /// From f32 `[O, C, 3, 3]` and `[O]` on the device.
    pub fn new(context: &Context, weight: &Tensor, bias: Tensor) -> Result<Self> {
        Ok(Self { weight: Self::fold(context, weight)?, bias })
    }

    fn fold(context: &Context, stored: &Tensor) -> Result<Tensor> {
        let [outputs, inputs, ..] = stored.dims::<4>();
        let folded = context.owned(Dtype::F32, &[outputs * inputs, 16])?;
        context.matmul(Matmul::new(
            &stored.reshape(&[outputs * inputs, 9]),
            &context.keep(&folding(), Dtype::F32)?,
            &folded,
        ))?;
        let by_phase = folded.reshape(&[outputs, inputs, 4, 4]).permute(&[2, 0, 3, 1]);
        Ok(context.keep(&by_phase, context.dtype())?.reshape(&[4, outputs, 1, 2, 2, inputs]))
    }

    pub fn apply(&self, context: &Context, x: &Tensor, shortcut: Option<Duplicate>) -> Result<Tensor> {
        let ([frames, height, width, _], channels) = (x.dims(), self.bias.elements());
        let out = context.activations(&[frames, 2 * height, 2 * width, channels])?;
        let (factor, dropped) =
            shortcut.as_ref().map_or((1, 0), |shortcut| (shortcut.time_factor, shortcut.dropped_frames));
        // Frames that are `factor` apart take the same channels of the shortcut.
        for first in 0..factor.min(frames) {
            let inputs: Vec<Tensor> =
                (first..frames).step_by(factor).map(|frame| x.slice(0, frame..frame + 1)).collect();
            let (shape, time) = ([inputs.len(), height, width, channels], first + dropped);
            for (dy, dx) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
                let [frame, row, point] = [0, 1, 2].map(|axis| out.strides()[axis]);
                let start = first * frame as usize + dy * row as usize + dx * point as usize;
                let phase = out.strided(start, &shape, &[factor as isize * frame, 2 * row, 2 * point, 1]);
                let addend = shortcut.as_ref().map(|Duplicate { source, .. }| {
                    let spread = source.shape()[3] / channels;
                    assert!(spread * channels == source.shape()[3], "{source:?} cannot be added to {out:?}");
                    let channel = (time % factor * 4 + 2 * dy + dx) * spread / (4 * factor);
                    let strides = [&source.strides()[..3], &[spread as isize]].concat();
                    source.strided(time / factor * strides[0] as usize + channel, &shape, &strides)
                });
                let geometry = Geometry { stride: [1; 3], pad_before: [0, 1 - dy, 1 - dx], pad_after: [0, dy, dx] };
                let weight = self.weight.at(0, 2 * dy + dx);
                context.convolve(Convolution {
                    bias: Some(&self.bias),
                    addend: addend.as_ref(),
                    ..Convolution::new(&inputs, &weight, geometry, &phase)
                })?;
            }
        }
        Ok(out)
    }
}
