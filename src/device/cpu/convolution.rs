//! Convolution as a matrix product whose left operand, the windows of the input, is gathered a panel at a time.

use super::Threads;
use super::matmul::{Panel, multiply, sized};
use crate::device::Convolution;
use std::ops::Range;

pub fn convolve(threads: &Threads, request: &Convolution) {
    let Convolution { input, weight, out, stride, pad_before, .. } = request;
    let [outputs, _, kernel_height, kernel_width, channels] = weight.dims();
    let [_, height, width, _] = out.dims();
    let windows = |points: Range<usize>, depth: Range<usize>, buffer: &mut Vec<f32>| {
        let values = sized(buffer, points.len() * depth.len());
        for tap in depth.start / channels..depth.end.div_ceil(channels) {
            let offset = [tap / (kernel_height * kernel_width), tap / kernel_width % kernel_height, tap % kernel_width];
            let part = depth.start.max(tap * channels)..depth.end.min((tap + 1) * channels);
            for (point, window) in points.clone().zip(values.chunks_exact_mut(depth.len())) {
                let place = [point / (height * width), point / width % height, point % width];
                // A place in the leading padding wraps around, so one comparison finds both paddings.
                let [t, y, x] = [0, 1, 2].map(|i| (place[i] * stride[i] + offset[i]).wrapping_sub(pad_before[i]));
                let to = &mut window[part.start - depth.start..part.end - depth.start];
                if [t, y, x].iter().zip(input.shape()).all(|(index, side)| index < side) {
                    input.read(&[t, y, x, part.start - tap * channels], to);
                } else {
                    to.fill(0.0);
                }
            }
        }
        Panel::dense(values, depth.len())
    };
    let (rows, matrix) = (out.as_rows(), weight.reshape(&[outputs, weight.elements() / outputs]));
    // SAFETY: each piece of the output is finished once, by one thread.
    let finish = |point: usize, channel: usize, values: &mut [f32]| unsafe { rows.write(&[point, channel], values) };
    multiply(threads, rows.shape()[0], &matrix, windows, finish);
}
