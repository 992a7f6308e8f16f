//! Convolution as an implicit GEMM: its A operand, the im2col windows of the input, is gathered a panel at a time.

use super::matmul::{Panel, multiply, sized};
use super::padded::PaddedInput;
use super::{Threads, epilogue, winograd};
use crate::device::Convolution;
use std::ops::Range;

pub fn convolve(threads: &Threads, request: &Convolution) {
    if winograd::suits(request) {
        return winograd::convolve(threads, request);
    }
    let Convolution { weight, out, epilogue, .. } = request;
    let input = PaddedInput::new(request);
    let [outputs, _, kernel_height, kernel_width, channels] = weight.dims();
    let ([count, height, width, _], row_length) = (out.dims(), kernel_width * channels);
    let place_of = |point: usize| [point / (height * width), point / width % height, point % width];
    let windows = |points: Range<usize>, depth: Range<usize>, buffer: &mut Vec<f32>| {
        let values = sized(buffer, points.len() * depth.len());
        let places: Vec<_> = points.map(place_of).collect();
        for row in depth.start / row_length..depth.end.div_ceil(row_length) {
            let offset = [row / kernel_height, row % kernel_height];
            let part = depth.start.max(row * row_length)..depth.end.min((row + 1) * row_length);
            for (place, window) in places.iter().zip(values.chunks_exact_mut(depth.len())) {
                let to = &mut window[part.start - depth.start..part.end - depth.start];
                input.read(*place, offset, part.start - row * row_length, to);
            }
        }
        Panel::dense(values, depth.len())
    };
    let finish = |point: usize, channel: usize, values: &mut [f32]| {
        let [t, y, x] = place_of(point);
        // SAFETY: each piece of the output is finished once, by one thread.
        unsafe { epilogue::finish(epilogue, values, out, [t, y, x, channel]) }
    };
    multiply(
        threads,
        count * height * width,
        &weight.reshape(&[outputs, weight.elements() / outputs]),
        windows,
        finish,
    );
}
