//! Doubling each point and then a 3×3 convolution, as four 2×2 convolutions of the undoubled input: 4/9 of the work.
//!
//! Output row `2y` reads input rows `y − 1` and `y`, and row `2y + 1` reads `y` and `y + 1`. So one 2×2 convolution with
//! a border gives all four phases, the odd ones a place further on.

use crate::{Loader, TASK_ELEMENTS, kernel_source};
use rillet_sdk::{Context, Convolution, Dtype, Kernel, Matmul, Result, Tensor};
use std::ffi::CStr;

static SOURCE: &CStr = kernel_source!("upsample.cu");

pub struct Upsample {
    /// `[phases × O, 1, 2, 2, C]`
    weight: Tensor,
    bias: Tensor,
}

/// A shortcut without weights, added to the result:
/// `out[f·t + dt, 2y + dy, 2x + dx, o] += source[t, y, x, (((o·f + dt)·2 + dy)·2 + dx) / R]`, with `R = 4·f·O / C`.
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
        Ok(context.keep(&by_phase, context.dtype())?.reshape(&[4 * outputs, 1, 2, 2, inputs]))
    }

    pub fn apply(&self, context: &Context, x: &Tensor, shortcut: Option<Duplicate>) -> Result<Tensor> {
        let ([frames, height, width, _], channels) = (x.dims(), self.bias.elements());
        let geometry = Convolution { stride: [1; 3], pad_before: [0, 1, 1], pad_after: [0, 1, 1] };
        let phases = context.activations(&geometry.output_shape(x, &self.weight))?;
        context.convolve(x, &self.weight, &geometry, &phases)?;
        let out = context.activations(&[frames, 2 * height, 2 * width, channels])?;
        if let Some(Duplicate { source, time_factor, dropped_frames }) = shortcut {
            let [count, rows, columns, inputs] = source.dims();
            let fits = [count * time_factor, rows, columns] == [frames + dropped_frames, height, width];
            let usable = source.is_dense() && source.dtype() == out.dtype() && source.device() == out.device();
            assert!(
                fits && usable && (4 * time_factor * channels).is_multiple_of(inputs),
                "{source:?} cannot be added to {out:?}"
            );
        }
        let join = if context.is_cuda() { Self::join_on_cuda } else { Self::join_on_cpu };
        join(self, context, &phases, shortcut.as_ref(), &out).map(|()| out)
    }

    fn join_on_cuda(
        &self,
        context: &Context,
        phases: &Tensor,
        shortcut: Option<&Duplicate>,
        out: &Tensor,
    ) -> Result<()> {
        const BLOCK: usize = 256;
        let [frames, height, width, channels] = out.dims();
        let vector = if channels.is_multiple_of(8) { 8 } else { 1 };
        let kernel = Kernel::new(SOURCE, c"join_phases")
            .define("T", out.dtype())
            .define("VECTOR", vector)
            .define("CHANNELS", channels)
            .define("SOURCE_CHANNELS", shortcut.map_or(0, |shortcut| shortcut.source.shape()[3]))
            .define("TIME_FACTOR", shortcut.map_or(1, |shortcut| shortcut.time_factor))
            .shape([(width * channels / vector).div_ceil(BLOCK), height, frames], [BLOCK, 1, 1]);
        let kernel = kernel.arg(phases).arg(&self.bias).arg(shortcut.map(|shortcut| shortcut.source)).arg(out);
        let dropped = shortcut.map_or(0, |shortcut| shortcut.dropped_frames) as u32;
        // SAFETY: `apply` made or checked every shape, and fresh memory is aligned for any vector.
        unsafe { context.launch(kernel.arg(height as u32 / 2).arg(width as u32 / 2).arg(dropped)) }
    }

    fn join_on_cpu(
        &self,
        context: &Context,
        phases: &Tensor,
        shortcut: Option<&Duplicate>,
        out: &Tensor,
    ) -> Result<()> {
        let ([frames, height, width, channels], bias) = (out.dims(), self.bias.to_vec::<f32>());
        let (factor, inputs) = shortcut.map_or((1, 0), |shortcut| (shortcut.time_factor, shortcut.source.shape()[3]));
        // The source channel of each `((o·f + dt)·2 + dy)·2 + dx`.
        let picks: Vec<usize> =
            (0..4 * factor * channels).map(|index| index * inputs / (4 * factor * channels)).collect();
        context.parallel_runs(frames * height, TASK_ELEMENTS / (width * channels), |rows| {
            let (mut point, mut source) = (vec![0.0; channels], vec![0.0; inputs]);
            for (t, y, x) in rows.flat_map(|row| (0..width).map(move |x| (row / height, row % height, x))) {
                let phase = y % 2 * 2 + x % 2;
                phases.read(&[t, y.div_ceil(2), x.div_ceil(2), phase * channels], &mut point);
                point.iter_mut().zip(&bias).for_each(|(value, bias)| *value += bias);
                if let Some(shortcut) = shortcut {
                    let time = t + shortcut.dropped_frames;
                    shortcut.source.read(&[time / factor, y / 2, x / 2], &mut source);
                    let picks = picks[time % factor * 4 + phase..].iter().step_by(4 * factor);
                    point.iter_mut().zip(picks).for_each(|(value, pick)| *value += source[*pick]);
                }
                // SAFETY: each row belongs to one thread.
                unsafe { out.write(&[t, y, x], &point) };
            }
        })
    }
}
