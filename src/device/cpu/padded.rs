//! A convolution's input, with the zeros around it.

use crate::device::Convolution;
use rillet_base::Tensor;

pub struct PaddedInput {
    frames: Vec<Tensor>,
    shape: [usize; 4],
    stride: [usize; 3],
    pad_before: [usize; 3],
}

impl PaddedInput {
    pub fn new(request: &Convolution) -> Self {
        let Convolution { stride, pad_before, .. } = *request;
        Self { frames: request.frames(), shape: request.input_shape(), stride, pad_before }
    }

    /// Reads what the tap at `offset` sees for the output at `place`, from this channel on.
    #[inline]
    pub fn read(&self, place: [usize; 3], offset: [usize; 3], channel: usize, to: &mut [f32]) {
        // A place in the leading padding wraps around, so one comparison finds both paddings.
        let [t, y, x] = [0, 1, 2].map(|i| (place[i] * self.stride[i] + offset[i]).wrapping_sub(self.pad_before[i]));
        if [t, y, x].iter().zip(&self.shape).all(|(index, side)| index < side) {
            self.frames[t].read(&[y, x, channel], to);
        } else {
            to.fill(0.0);
        }
    }
}
