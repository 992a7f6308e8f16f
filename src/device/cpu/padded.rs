//! A convolution's input, with the zeros around it.

use crate::device::Convolution;
use rillet_base::Tensor;

/// Under `winograd`, how often each output frame sums the product of each input frame.
const WINOGRAD_FACTORS: [[f32; 4]; 2] = [[2.0, 1.0, 1.0, 0.0], [2.0, -1.0, 0.0, 1.0]];

pub struct PaddedInput {
    frames: Vec<Tensor>,
    shape: [usize; 4],
    stride: [usize; 3],
    pad_before: [usize; 3],
    winograd: bool,
}

impl PaddedInput {
    pub fn new(request: &Convolution) -> Self {
        let Convolution { stride, pad_before, winograd, .. } = *request;
        Self { frames: request.frames(), shape: request.input_shape(), stride, pad_before, winograd }
    }

    /// Reads what the tap at `offset` sees for the output at `place`, from this channel on.
    #[inline]
    pub fn read(&self, place: [usize; 3], offset: [usize; 3], channel: usize, to: &mut [f32]) {
        // A place in the leading padding wraps around, so one comparison finds both paddings.
        let [t, y, x] = [0, 1, 2].map(|i| (place[i] * self.stride[i] + offset[i]).wrapping_sub(self.pad_before[i]));
        let (t, factor) = if self.winograd { (offset[0], WINOGRAD_FACTORS[place[0]][offset[0]]) } else { (t, 1.0) };
        if factor != 0.0 && [t, y, x].iter().zip(&self.shape).all(|(index, side)| index < side) {
            self.frames[t].read(&[y, x, channel], to);
            if factor != 1.0 {
                to.iter_mut().for_each(|value| *value *= factor);
            }
        } else {
            to.fill(0.0);
        }
    }
}
