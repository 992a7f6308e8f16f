//! The causal convolution by Winograd's transform, against the plain one, over several chunks of a video.

use crate::trial::{Trial, indices, roundings};
use rillet_nn::{ConvCache, Norm, Residual, RowFormat, WinogradConv};
use rillet_sdk::{Dtype, Result};

/// The height, the width, the channels and the outputs. They reach each tile shape, both sizes of rotation, and bands of rows.
const SHAPES: [[usize; 4]; 6] =
    [[1, 1, 128, 16], [257, 2, 128, 16], [3, 19, 128, 128], [9, 5, 192, 192], [10, 17, 128, 256], [2, 3, 384, 400]];
/// The frames of each chunk, and whether its result is added to the output.
const CHUNKS: [(usize, bool); 3] = [(1, false), (2, true), (3, false)];
/// The least is twice the error of bf16, which shows that the layer rounded to 8 bits.
const INT8_ERRORS: [f64; 2] = [0.0045, 0.018];

pub fn check(trial: &mut Trial) -> Result<()> {
    let (context, dtype) = (trial.context, trial.context.dtype());
    for shape @ [height, width, channels, outputs] in SHAPES {
        let taps = trial.normal(27 * outputs * channels, (27.0 * channels as f32).sqrt().recip());
        let (taps, bias) = (
            trial.upload(Dtype::F32, &[3, outputs, 3, 3, channels], 0, taps)?,
            trial.operand(Dtype::F32, &[outputs], 0)?,
        );
        let frames = CHUNKS.iter().map(|(count, _)| count).sum();
        // One channel is far larger than the rest, as in trained networks.
        let mut values = trial.normal(frames * height * width * channels, 0.6);
        values.iter_mut().skip(7).step_by(channels).for_each(|value| *value = *value * 2.0 + 8.0);
        let video = trial.upload(dtype, &[frames, height, width, channels], 0, values)?;
        let element = |[t, y, x, o]: [usize; 4]| {
            let tap = |[dt, dy, dx]: [usize; 3]| {
                let [t, y, x] = [(t + dt).wrapping_sub(2), (y + dy).wrapping_sub(1), (x + dx).wrapping_sub(1)];
                if t >= frames || y >= height || x >= width {
                    return 0.0;
                }
                let pixel = &video.values[((t * height + y) * width + x) * channels..][..channels];
                pixel
                    .iter()
                    .zip(&taps.values[(((dt * outputs + o) * 3 + dy) * 3 + dx) * channels..])
                    .map(|(a, b)| a * b)
                    .sum()
            };
            indices([3; 3]).map(tap).sum::<f64>() + bias.values[o]
        };
        let expected: Vec<f64> = indices([frames, height, width, outputs]).map(element).collect();

        for format in [RowFormat::Floats, RowFormat::Int8] {
            let conv = WinogradConv::new(context, &taps.tensor, bias.tensor.clone(), format)?;
            let (mut history, mut first) = (ConvCache::default(), 0);
            let (out, mut expected) = (trial.output(dtype, &[frames, height, width, outputs], 8)?, expected.clone());
            for (count, accumulate) in CHUNKS {
                let part = out.tensor.slice(0, first..first + count);
                if accumulate {
                    let before = trial.operand(dtype, part.shape(), 0)?;
                    context.copy(&before.tensor, &part)?;
                    expected[first * height * width * outputs..]
                        .iter_mut()
                        .zip(before.values)
                        .for_each(|(sum, term)| *sum += term);
                }
                history.rewind(false);
                let x = &mut Residual::new(video.tensor.slice(0, first..first + count));
                conv.apply_into(context, &mut history, x, Norm::default(), &part, accumulate)?;
                first += count;
            }
            match format {
                RowFormat::Int8 => trial.compare_between((shape, format), &out, &expected, INT8_ERRORS)?,
                // The transformed frames and taps, the partial sum, the result, and its sum with the output.
                _ => trial.compare((shape, format), &out, &expected, 5 * roundings(dtype))?,
            }
        }
    }
    Ok(())
}
