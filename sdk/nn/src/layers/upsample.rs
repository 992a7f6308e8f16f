//! Nearest-neighbour 2× upsampling and then a 3×3 convolution, as four 2×2 convolutions of the original input: 4/9 of the work.
//!
//! Output row `2y` reads input rows `y − 1` and `y`, and row `2y + 1` reads `y` and `y + 1`. Each phase of the output is one convolution,
//! padded on its own side, which writes every other pixel and adds the shortcut as it does.

use crate::Loader;
use rillet_sdk::{Context, Convolution, Dtype, Geometry, Matmul, Result, Tensor};

/// Doubles the height and the width by repeating pixels, and then applies a 3×3 convolution.
pub struct Upsample {
    /// `[phases, O, 1, 2, 2, C]`
    weight: Tensor,
    bias: Option<Tensor>,
}

/// Wan 2.2's weightless shortcut around an upsampling (`DupUp3D`), which is added to the result:
/// `out[f·t + dt, 2y + dy, 2x + dx, o] += source[t, y, x, (((o·f + dt)·2 + dy)·2 + dx) / R]`,
/// with `R = 4·f·O / C`. The result's channels `O` divide the source's `C`.
pub struct Duplicate<'a> {
    /// The shortcut's input, `[T, H, W, C]`.
    pub source: &'a Tensor,
    /// The upsampling in time, `f`.
    pub time_factor: usize,
    /// How many of the upsampled shortcut's first frames the result lacks.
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
    /// Reads the convolution's `weight`, `[outputs, inputs, 3, 3]`, and `bias`.
    pub fn load(loader: &Loader, outputs: usize, inputs: usize) -> Result<Self> {
        let weight = Self::load_unbiased(loader, outputs, inputs)?.weight;
        Ok(Self { weight, bias: Some(loader.floats("bias", &[outputs])?) })
    }

    /// As [`Self::load`], for a convolution with no bias.
    pub fn load_unbiased(loader: &Loader, outputs: usize, inputs: usize) -> Result<Self> {
        let stored = loader.floats("weight", &[outputs, inputs, 3, 3])?;
        let weight = loader.prepare(stored, |stored| Self::fold(loader.context, &stored))?;
        Ok(Self { weight, bias: None })
    }

    /// Takes the weight, f32 `[O, C, 3, 3]`, and the bias, `[O]`, both on the device.
    pub fn new(context: &Context, weight: &Tensor, bias: Tensor) -> Result<Self> {
        Ok(Self { weight: Self::fold(context, weight)?, bias: Some(bias) })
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

    /// Upsamples `x`, `[T, H, W, C]`, to `[T, 2H, 2W, O]` in scratch memory, and adds any shortcut.
    pub fn apply(&self, context: &Context, x: &Tensor, shortcut: Option<Duplicate>) -> Result<Tensor> {
        let ([frames, height, width, _], channels) = (x.dims(), self.weight.shape()[1]);
        let out = context.activations(&[frames, 2 * height, 2 * width, channels])?;
        let (factor, dropped) =
            shortcut.as_ref().map_or((1, 0), |shortcut| (shortcut.time_factor, shortcut.dropped_frames));
        // Frames that are `factor` apart take the same channels of the shortcut.
        for first in 0..factor.min(frames) {
            let inputs: Vec<Tensor> =
                (first..frames).step_by(factor).map(|frame| x.slice(0, frame..frame + 1)).collect();
            let (shape, time) = ([inputs.len(), height, width, channels], first + dropped);
            for (dy, dx) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
                let [frame, row, pixel] = [0, 1, 2].map(|axis| out.strides()[axis]);
                let start = first * frame as usize + dy * row as usize + dx * pixel as usize;
                let phase = out.strided(start, &shape, &[factor as isize * frame, 2 * row, 2 * pixel, 1]);
                let addend = shortcut.as_ref().map(|Duplicate { source, .. }| {
                    let channel_step = source.shape()[3] / channels;
                    assert!(channel_step * channels == source.shape()[3], "{source:?} cannot be added to {out:?}");
                    let channel = (time % factor * 4 + 2 * dy + dx) * channel_step / (4 * factor);
                    let strides = [&source.strides()[..3], &[channel_step as isize]].concat();
                    source.strided(time / factor * strides[0] as usize + channel, &shape, &strides)
                });
                let geometry = Geometry { stride: [1; 3], pad_before: [0, 1 - dy, 1 - dx], pad_after: [0, dy, dx] };
                let weight = self.weight.at(0, 2 * dy + dx);
                context.convolve(Convolution {
                    bias: self.bias.as_ref(),
                    addend: addend.as_ref(),
                    ..Convolution::new(&inputs, &weight, geometry, &phase)
                })?;
            }
        }
        Ok(out)
    }
}
