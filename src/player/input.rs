//! The camera's frames, between the caller's thread and the encoder.

use crate::device::cuda::Event;
use crate::device::{Pixels, Queue};
use rillet_base::{Dtype, Result, Tensor};
use std::collections::VecDeque;

/// The queue holds a block's input, which may all come while the last block is made, and this many more for jitter.
const SPARE_FRAMES: usize = 4;
/// Besides the queue's buffers, the encoder reads one and the caller fills one.
const BUFFERS_IN_USE: usize = 2;

/// Memory for one frame.
pub struct Buffer {
    memory: Tensor,
    /// For device memory, the end of the copy into it.
    pub copied: Option<Event>,
}

/// Where a frame stands among the caller's, and when it was given.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub index: i64,
    pub time: f64,
}

pub struct InputFrame {
    /// A view of `buffer`.
    pub pixels: Pixels,
    pub buffer: Buffer,
    pub arrival: Arrival,
}

#[derive(Default)]
pub struct InputQueue {
    pub waiting: VecDeque<InputFrame>,
    free: Vec<Buffer>,
    /// The largest frame that has come from the host.
    largest_bytes: usize,
    pub capacity: usize,
    pub given: i64,
    pub dropped: i64,
}

impl Buffer {
    pub fn on_host(bytes: usize) -> Result<Self> {
        Ok(Self { memory: Tensor::host_zeros(Dtype::U8, &[bytes])?, copied: None })
    }

    /// Copies one frame, into `spare` if that suits it. A frame on the device needs `queue`, which has the caller's order.
    pub fn fill(spare: Option<Self>, frame: &Pixels, queue: Option<&Queue>) -> Result<(Self, Pixels)> {
        let (bytes, [height, row_bytes]) = (frame.rows.elements(), frame.rows.dims());
        let spare = spare.filter(|spare| spare.memory.on_host() == queue.is_none() && spare.memory.bytes() >= bytes);
        let buffer = match (spare, queue) {
            (Some(spare), _) => spare,
            (None, None) => Self::on_host(bytes)?,
            (None, Some(queue)) => Self {
                memory: queue.owned(Dtype::U8, &[bytes])?,
                copied: queue.device.gpu.as_ref().map(Event::new).transpose()?,
            },
        };
        let rows = buffer.memory.slice(0, 0..bytes).reshape(&[height, row_bytes]);
        match queue {
            Some(queue) => {
                queue.follow_caller()?;
                queue.copy(&frame.rows, &rows)?;
                buffer.copied.iter().zip(&queue.cuda).try_for_each(|(copied, cuda)| copied.record(cuda.stream.raw))?;
                queue.lead_caller()?;
            }
            // SAFETY: two dense host tensors of one size, and no other thread has the buffer.
            None if frame.rows.is_dense() => unsafe { rows.data().copy_from_nonoverlapping(frame.rows.data(), bytes) },
            None => (0..height).for_each(|row| {
                // SAFETY: a row of each, and no other thread has the buffer.
                unsafe { rows.address(&[row]).copy_from_nonoverlapping(frame.row(row).as_ptr(), row_bytes) }
            }),
        }
        Ok((buffer, Pixels { rows, ..*frame }))
    }
}

impl InputQueue {
    /// Its buffers are allocated now, so that giving a frame of up to `frame_bytes` is only a copy.
    pub fn new(capacity: Option<usize>, block_frames: usize, frame_bytes: usize) -> Result<Self> {
        let capacity = capacity.unwrap_or(block_frames.max(SPARE_FRAMES) + SPARE_FRAMES);
        let free = (0..capacity + BUFFERS_IN_USE).map(|_| Buffer::on_host(frame_bytes)).collect::<Result<_>>()?;
        Ok(Self { free, capacity, ..Self::default() })
    }

    /// The buffer that was used last, which the processor's cache may still hold.
    pub fn spare_for(&mut self, frame: &Pixels) -> Option<Buffer> {
        if frame.rows.on_host() {
            self.largest_bytes = self.largest_bytes.max(frame.rows.elements());
        }
        self.free.pop()
    }

    /// A free buffer that is too small for the camera, and the bytes that it should have. The player's thread replaces it,
    /// so that the caller's need not.
    pub fn take_undersized(&mut self) -> Option<(Buffer, usize)> {
        let is_small = |buffer: &Buffer| buffer.memory.on_host() && buffer.memory.bytes() < self.largest_bytes;
        let place = self.free.iter().position(is_small)?;
        Some((self.free.remove(place), self.largest_bytes))
    }

    pub fn recycle(&mut self, buffer: Buffer) {
        if self.free.len() + self.waiting.len() < self.capacity + BUFFERS_IN_USE {
            self.free.push(buffer);
        }
    }

    pub fn drop_oldest(&mut self) {
        while self.waiting.len() > self.capacity {
            self.free.extend(self.waiting.pop_front().map(|frame| frame.buffer));
            self.dropped += 1;
        }
    }
}
