//! The decoded frames, between the player's thread and the reader.

use super::input::Arrival;
use crate::device::Queue;
use crate::device::cuda::Event;
use rillet_base::{Dtype, Result, Tensor};
use std::collections::VecDeque;

/// Memory for one frame.
pub struct Buffer {
    pub memory: Tensor,
    /// For device memory, the end of the caller's work that may read it.
    released: Option<Event>,
}

pub struct Frame {
    pub buffer: Buffer,
    /// The height and the width.
    pub size: [usize; 2],
    pub index: i64,
    pub due: f64,
    pub ready: f64,
    pub change: i64,
    pub input: Option<Arrival>,
}

#[derive(Default)]
pub struct OutputQueue {
    pub waiting: VecDeque<Frame>,
    /// The frame that the caller was given last.
    pub lent: Option<Frame>,
    /// Oldest first, so that the caller's stream has most likely finished with the one that is reused.
    pub free: VecDeque<Buffer>,
    pub taken: i64,
    pub dropped: i64,
}

impl Buffer {
    /// Memory that any stream may write now: `spare` if it has this size, or else a new block.
    pub fn reuse(spare: Option<Self>, queue: &Queue, bytes: usize, on_device: bool) -> Result<Self> {
        spare.iter().flat_map(|spare| &spare.released).try_for_each(Event::wait)?;
        if let Some(spare) = spare.filter(|spare| spare.memory.bytes() == bytes) {
            return Ok(spare);
        }
        Ok(match &queue.device.gpu {
            Some(gpu) if on_device => {
                let memory = queue.owned(Dtype::U8, &[bytes])?;
                queue.wait()?;
                Self { memory, released: Some(Event::new(gpu)?) }
            }
            Some(gpu) => Self { memory: gpu.transfer_buffer(bytes)?, released: None },
            None => Self { memory: queue.owned(Dtype::U8, &[bytes])?, released: None },
        })
    }
}

impl OutputQueue {
    /// Lends the last of the first `count` frames. The others are dropped.
    pub fn lend(&mut self, count: usize) -> Result<()> {
        self.lent.iter().flat_map(|frame| &frame.buffer.released).try_for_each(Event::record_after_caller)?;
        for frame in self.waiting.drain(..count) {
            self.free.extend(self.lent.replace(frame).map(|frame| frame.buffer));
        }
        (self.taken, self.dropped) = (self.taken + 1, self.dropped + count as i64 - 1);
        Ok(())
    }
}
