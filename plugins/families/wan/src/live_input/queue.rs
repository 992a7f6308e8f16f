//! A queue of equal tensors on the device.

use rillet_sdk::{Context, Dtype, Result, Saved, Tensor, Value};
use std::collections::VecDeque;

/// The memory of a long video that was given at once is freed as the video is used.
const MOST_SPARES: usize = 64;

/// It uses the memory of popped frames again, so that a steady stream allocates nothing.
pub struct FrameQueue {
    shape: Vec<usize>,
    frames: VecDeque<Tensor>,
    spares: Vec<Tensor>,
}

impl FrameQueue {
    /// A queue of dense f32 tensors of this shape.
    pub fn new(shape: &[usize]) -> Self {
        Self { shape: shape.to_vec(), frames: VecDeque::new(), spares: Vec::new() }
    }

    pub fn len(&self) -> usize {
        self.frames.len()
    }

    /// The length of each frame's first axis.
    pub fn channels(&self) -> usize {
        self.shape[0]
    }

    /// Appends a copy of `frame`, which has as many elements as the queue's shape.
    pub fn push(&mut self, context: &Context, frame: &Tensor) -> Result<()> {
        let place = self.spares.pop().map_or_else(|| context.owned(Dtype::F32, &self.shape), Ok)?;
        context.copy(frame, &place.reshape(frame.shape()))?;
        self.frames.push_back(place);
        Ok(())
    }

    /// Appends a frame whose every element is `value`.
    pub fn push_constant(&mut self, context: &Context, value: f32) -> Result<()> {
        let element = context.stage(&Tensor::from_f32(vec![value], &[1]), Dtype::F32)?;
        self.push(context, &element.strided(0, &self.shape, &vec![0; self.shape.len()]))
    }

    /// Copies the oldest frames to the rows of `to`, and leaves them in the queue.
    pub fn copy_front(&self, context: &Context, to: &Tensor) -> Result<()> {
        (0..to.shape()[0]).try_for_each(|index| context.copy(&self.frames[index], &to.at(0, index)))
    }

    pub fn pop(&mut self, count: usize) {
        self.spares.extend(self.frames.drain(..count));
        self.spares.truncate(MOST_SPARES);
    }

    pub fn save(&self) -> Value {
        Vec::from(self.frames.clone()).into()
    }

    /// Appends the list `name` of saved state.
    pub fn restore(&mut self, context: &Context, state: Saved, name: &str) -> Result<()> {
        state
            .tensors(name)
            .try_for_each(|frame| frame.check_floats(name, &self.shape).and_then(|()| self.push(context, frame)))
    }
}
