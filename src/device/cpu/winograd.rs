//! Convolutions that are three taps wide, by Winograd's F(2, 3) along each row: four multiplications for two pixels
//! instead of six.

use super::matmul::{PANELS, Panel, Tiles, add_product, sized};
use super::padded::PaddedInput;
use super::panels::{PANEL_WIDTH, pack};
use super::{Threads, epilogue};
use crate::device::Convolution;

/// Below this size, transforming the operands costs more than it saves.
const FEWEST_CHANNELS: usize = 32;
const FEWEST_PAIRS: usize = 24;
const TILE_PAIRS: usize = 258;
const DEPTH_SLICE: usize = 96;

pub fn suits(Convolution { weight, out, stride, .. }: &Convolution) -> bool {
    let ([outputs, _, _, taps, channels], [count, height, width, _]) = (weight.dims(), out.dims());
    (taps, stride[2]) == (3, 1)
        && outputs.min(channels) >= FEWEST_CHANNELS
        && count * height * (width / 2) >= FEWEST_PAIRS
}

fn quarters(values: &mut [f32]) -> [&mut [f32]; 4] {
    let mut parts = values.chunks_exact_mut(values.len() / 4);
    std::array::from_fn(|_| parts.next().unwrap_or_default())
}

fn transform(parts: [&mut [f32]; 4], map: impl Fn([f32; 4]) -> [f32; 4]) {
    let [a, b, c, d] = parts;
    for (((a, b), c), d) in a.iter_mut().zip(b).zip(c).zip(d) {
        [*a, *b, *c, *d] = map([*a, *b, *c, *d]);
    }
}

pub fn convolve(threads: &Threads, request: &Convolution) {
    let Convolution { weight, out, epilogue, .. } = request;
    let input = PaddedInput::new(request);
    let ([outputs, taps_t, taps_y, _, channels], [count, height, width, _]) = (weight.dims(), out.dims());
    let (matrix, across) = (weight.reshape(&[outputs, weight.elements() / outputs]), width.div_ceil(2));
    let place_of = |pair: usize| [pair / (height * across), pair / across % height, pair % across * 2];
    let slice = channels.div_ceil(channels.div_ceil(DEPTH_SLICE)).next_multiple_of(16);
    let tiles = Tiles::new(count * height * across, TILE_PAIRS, outputs);
    tiles.for_each(threads, matrix.shape()[1], |pairs, columns| {
        PANELS.with_borrow_mut(|[inputs, weights, sums]| {
            let mut sums = quarters(sized(sums, 4 * pairs.len() * columns.len()));
            for (line, start) in
                (0..taps_t * taps_y).flat_map(|line| (0..channels).step_by(slice).map(move |start| (line, start)))
            {
                let depth = slice.min(channels - start);
                let mut inputs = quarters(sized(inputs, 4 * pairs.len() * depth));
                for (row, place) in pairs.clone().map(place_of).enumerate() {
                    let mut points = inputs.each_mut().map(|part| &mut part[row * depth..][..depth]);
                    for (tap, to) in points.iter_mut().enumerate() {
                        input.read(place, [line / taps_y, line % taps_y], tap * channels + start, to);
                    }
                    transform(points, |[a, b, c, d]| [a - c, b + c, c - b, b - d]);
                }
                for first in columns.clone().step_by(PANEL_WIDTH) {
                    let part = first..columns.end.min(first + PANEL_WIDTH);
                    let mut weights = quarters(sized(weights, 4 * PANEL_WIDTH * depth));
                    for (tap, panel) in weights[..3].iter_mut().enumerate() {
                        let from = (3 * line + tap) * channels + start;
                        pack(&matrix, part.clone(), from..from + depth, panel);
                    }
                    transform(weights.each_mut().map(|panel| &mut **panel), |[a, b, c, _]| {
                        [a, (a + c + b) / 2.0, (a + c - b) / 2.0, c]
                    });
                    for ((a, b), sums) in inputs.iter().zip(&weights).zip(&mut sums) {
                        let (operands, out) =
                            ([Panel::dense(a, depth), Panel::packed(b)], &mut sums[first - columns.start..]);
                        // SAFETY: both panels were just filled, for these rows and this depth.
                        unsafe {
                            add_product(
                                operands,
                                [pairs.len(), part.len(), depth],
                                out,
                                columns.len(),
                                line + start > 0,
                            )
                        };
                    }
                }
            }
            transform(sums.each_mut().map(|part| &mut **part), |[a, b, c, d]| [a + b + c, b - c - d, c, d]);
            for (side, sums) in sums[..2].iter_mut().enumerate() {
                for ([t, y, x], values) in pairs.clone().map(place_of).zip(sums.chunks_exact_mut(columns.len())) {
                    if x + side < width {
                        // SAFETY: each piece of the output is finished once, by one thread.
                        unsafe { epilogue::finish(epilogue, values, out, [t, y, x + side, columns.start]) };
                    }
                }
            }
        });
    });
}
