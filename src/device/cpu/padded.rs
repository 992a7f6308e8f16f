//! A convolution's input, with the zeros around it.

use crate::device::Convolution;
use rillet_base::Tensor;

/// Under `winograd`, how often each output frame sums the product of each input frame.
const WINOGRAD_FACTORS: [[f32; 4]; 2] = [[2.0, 1.0, 1.0, 0.0], [2.0, -1.0, 0.0, 1.0]];

pub struct PaddedInput {
    /// Each is `[height, width · channels]`.
    frames: Vec<Tensor>,
    shape: [usize; 4],
    stride: [usize; 3],
    pad_before: [usize; 3],
    winograd: bool,
}

impl PaddedInput {
    pub fn new(request: &Convolution) -> Self {
        let Convolution { stride, pad_before, winograd, .. } = *request;
        let shape @ [_, height, width, channels] = request.input_shape();
        let frames = request.frames().iter().map(|frame| frame.reshape(&[height, width * channels])).collect();
        Self { frames, shape, stride, pad_before, winograd }
    }

    /// Reads part of one row of the window of the output at `place`. `offset` is that row's place in the kernel, along time
    /// and height. A row is its taps' channels one after another, and the part starts at `first`.
    #[inline]
    pub fn read(&self, place: [usize; 3], offset: [usize; 2], first: usize, to: &mut [f32]) {
        let [count, height, width, channels] = self.shape;
        // A place in the leading padding wraps around, so one comparison finds both paddings.
        let [t, y] = [0, 1].map(|i| (place[i] * self.stride[i] + offset[i]).wrapping_sub(self.pad_before[i]));
        let (t, factor) = if self.winograd { (offset[0], WINOGRAD_FACTORS[place[0]][offset[0]]) } else { (t, 1.0) };
        if factor == 0.0 || t >= count || y >= height {
            return to.fill(0.0);
        }
        let (start, padding) = (place[2] * self.stride[2] * channels + first, self.pad_before[2] * channels);
        let [begin, end] = [padding, padding + width * channels].map(|edge| edge.saturating_sub(start).min(to.len()));
        if end - begin < to.len() {
            to.fill(0.0);
        }
        if begin < end {
            self.frames[t].read(&[y, start + begin - padding], &mut to[begin..end]);
        }
        if factor != 1.0 {
            to[begin..end].iter_mut().for_each(|value| *value *= factor);
        }
    }
}
