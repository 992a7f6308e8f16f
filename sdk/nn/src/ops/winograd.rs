//! Winograd's F(2, 3) along time (arXiv:1509.09308): two frames of a convolution with three taps in time take four 2D
//! convolutions, not six. For frames `d0..d3` and taps `g0..g2`:
//!
//! | product | frame | tap |
//! | --- | --- | --- |
//! | `p0` | `(d1 + d2) / 2` | `(g0 + g1 + g2) / 2` |
//! | `p1` | `d2 − d1` | `(g0 − g1 + g2) / 2` |
//! | `p2` | `d0 − d2` | `g0` |
//! | `p3` | `d3 − d1` | `g2` |
//!
//! The outputs are `2 p0 + p1 + p2` and `2 p0 − p1 + p3`, which the core's convolution sums. The first needs no `d3`, so a single
//! frame takes three products, as it would without the transform.
//!
//! A convolution sums over pixels, so in INT8 all the transformed frames share one scale. It covers the largest value of any frame,
//! and [`DEVIATIONS`] times the RMS of any pixel. A difference beyond that saturates.

use super::check::Op;
use crate::{GemmInput, TASK_ELEMENTS, combine};
use rillet_kernels::gemm::{Frames, RANGE_BLOCKS, winograd_input, winograd_range};
use rillet_sdk::{Context, Dtype, INT8_MAX, Result, Tensor, ensure};

/// A rotated pixel's values are about normal, and so this is 3.2 standard deviations of its difference from an unrelated pixel.
const DEVIATIONS: f32 = 4.5;
const TAPS: [[f64; 3]; 4] = [[0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [1.0, 0.0, 0.0], [0.0, 0.0, 1.0]];

/// Transforms dense f32 `taps`, `[3, O, ..]`, into `out`, `[O, 4, ..]`.
pub fn transform_taps(context: &Context, taps: &Tensor, out: &Tensor) -> Result<()> {
    let (taps, sum) = ([0, 1, 2].map(|tap| taps.at(0, tap)), context.owned(Dtype::F32, &taps.shape()[1..])?);
    TAPS.iter().enumerate().try_for_each(|(product, factors)| {
        combine(context, &[0, 1, 2].map(|tap| (factors[tap], &taps[tap])), &sum)?;
        context.copy(&sum, &out.at(1, product))
    })
}

/// Transforms three or four `frames`, each `[1, H, W, C]`, into scratch memory.
///
/// INT8 frames have a scale and an L2 norm for each pixel, and come with the weight's scales. The second result is then the scales of
/// the convolution's sums.
pub fn transform_frames(
    context: &Context,
    frames: &[GemmInput],
    weight_scales: Option<&Tensor>,
) -> Result<(Tensor, Option<Tensor>)> {
    let op = Op("Winograd's transform");
    ensure!(matches!(frames.len(), 3 | 4), InvalidArgument, "{} frames cannot be transformed", frames.len());
    let [_, height, width, channels] = op.arg("frames", &frames[0].values).dims()?;
    let dtype = if weight_scales.is_some() { Dtype::I8 } else { context.dtype() };
    let is_supported = channels.is_multiple_of(16) && (1..1 << 34).contains(&(height * width * channels));
    for GemmInput { values, scales, l2_norms, .. } in frames {
        let frame = op.arg("frames", values).exactly(dtype, &[1, height, width, channels])?.aligned(context, 16)?;
        frame.must(is_supported, format_args!("have a multiple of 16 channels"))?;
        frame.must(dtype != Dtype::F32 || !context.is_cuda(), format_args!("not be f32 on a GPU"))?;
        for vector in [scales, l2_norms] {
            frame.must(vector.is_some() == weight_scales.is_some(), format_args!("have scales exactly in INT8"))?;
            vector
                .iter()
                .try_for_each(|vector| op.arg("scales", vector).exactly(Dtype::F32, &[height * width]).map(drop))?;
        }
    }
    let scales = weight_scales.map(|weight_scales| {
        op.arg("weight_scales", weight_scales).exactly(Dtype::F32, &[weight_scales.elements()])?;
        Result::Ok([weight_scales.clone(), context.scratch(Dtype::F32, weight_scales.shape())?])
    });
    // Three frames take the room of four, so that the arena's chunks serve both.
    let out = context.scratch(dtype, &[4, height, width, channels])?.slice(0, 0..frames.len());
    let scales = scales.transpose()?;
    let sum_scales = scales.as_ref().map(|[_, sum_scales]| sum_scales);
    let read = frames.iter().flat_map(|frame| [Some(&frame.values), frame.scales.as_ref(), frame.l2_norms.as_ref()]);
    let access =
        context.access().reads(read.chain([weight_scales]).flatten()).writes(sum_scales.into_iter().chain([&out]));
    let (run, scale_per_norm) =
        (if context.is_cuda() { cuda } else { cpu }, DEVIATIONS / INT8_MAX / (channels as f32).sqrt());
    access.run(|| run(context, frames, scale_per_norm, scales.as_ref(), &out))?;
    Ok((out, sum_scales.cloned()))
}

/// `scales` are the weight's, and the sums'.
fn cuda(
    context: &Context,
    frames: &[GemmInput],
    scale_per_norm: f32,
    scales: Option<&[Tensor; 2]>,
    out: &Tensor,
) -> Result<()> {
    let [count, height, width, channels] = out.dims();
    let mut argument =
        Frames { pixels: height * width, count: count as u32, channels: channels as u32, ..Frames::default() };
    for (t, frame) in frames.iter().enumerate() {
        argument.values[t] = (&frame.values).into();
        (argument.scales[t], argument.l2_norms[t]) = ((&frame.scales).into(), (&frame.l2_norms).into());
    }
    let partials = context.scratch(Dtype::F32, &[RANGE_BLOCKS])?;
    let [range, transform] =
        [winograd_range(), winograd_input()].map(|kernel| kernel.define("T", out.dtype()).arg(argument));
    let [weight_scales, sum_scales] = [0, 1].map(|which| scales.map(|both| &both[which]));
    let transform =
        transform.threads(out.bytes() / count / 16).arg(out).arg(&partials).arg(weight_scales).arg(sum_scales);
    // SAFETY: `transform_frames` has checked the frames, and made the outputs to fit them.
    unsafe {
        if scales.is_some() {
            context.launch(range.shape([RANGE_BLOCKS, 1, 1], [1024, 1, 1]).arg(scale_per_norm).arg(&partials))?;
        }
        context.launch(transform.arg(sum_scales.map_or(0, Tensor::elements) as u32))
    }
}

fn cpu(
    context: &Context,
    frames: &[GemmInput],
    scale_per_norm: f32,
    scales: Option<&[Tensor; 2]>,
    out: &Tensor,
) -> Result<()> {
    let [count, height, width, channels] = out.dims();
    let floats = |vector: &Option<Tensor>| vector.as_ref().map_or(Vec::new(), Tensor::to_vec::<f32>);
    let mut factors: Vec<Vec<f32>> = frames.iter().map(|frame| floats(&frame.scales)).collect();
    if let Some([weight_scales, sum_scales]) = scales {
        let by_norms = frames.iter().flat_map(|frame| floats(&frame.l2_norms)).map(|norm| norm * scale_per_norm);
        // Scales are compared as integers, so that a NaN wins.
        let scale =
            f32::from_bits(factors.iter().flatten().copied().chain(by_norms).map(f32::to_bits).max().unwrap_or(0));
        factors.iter_mut().flatten().for_each(|factor| *factor *= scale.recip());
        let products: Vec<f32> = weight_scales.to_vec::<f32>().iter().map(|weight| weight * scale).collect();
        // SAFETY: the caller's access writes the sums' scales.
        unsafe { sum_scales.write(&[0], &products) };
    }
    let limit = if scales.is_some() { INT8_MAX } else { f32::INFINITY };
    context.parallel_runs(height * width, TASK_ELEMENTS / channels, |pixels| {
        let mut d = [(); 4].map(|()| vec![0.0; channels]);
        for pixel in pixels {
            let (y, x) = (pixel / width, pixel % width);
            for ((frame, factors), values) in frames.iter().zip(&factors).zip(&mut d) {
                frame.values.read(&[0, y, x], values);
                factors.get(pixel).iter().for_each(|factor| values.iter_mut().for_each(|value| *value *= *factor));
            }
            let [d0, d1, d2, d3] = &mut d;
            for (((d0, d1), d2), d3) in d0.iter_mut().zip(d1).zip(d2).zip(d3) {
                [*d0, *d1, *d2, *d3] =
                    [0.5 * (*d1 + *d2), *d2 - *d1, *d0 - *d2, *d3 - *d1].map(|x| x.clamp(-limit, limit));
            }
            for (t, values) in d[..count].iter().enumerate() {
                // SAFETY: the caller's access writes `out`, and each pixel belongs to one thread.
                unsafe { out.write(&[t, y, x], values) };
            }
        }
    })
}
