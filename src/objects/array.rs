//! A copy of a tensor that the caller keeps, where a sampler or a decoder only lends its memory.

use super::Runtime;
use crate::device::Queue;
use crate::device::cuda::Event;
use crate::lock;
use rillet_abi as abi;
use rillet_base::{Result, Tensor};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub struct Array {
    tensor: Tensor,
    /// On a GPU, the end of the copy.
    copied: Option<Event>,
    has_other_readers: AtomicBool,
    runtime: Arc<Runtime>,
}

/// All of a runtime's arrays share one stream, since destroying a stream waits for it.
fn with_queue<T>(runtime: &Runtime, body: impl FnOnce(&Queue) -> Result<T>) -> Result<T> {
    let (_bound, mut queue) = (runtime.device.bind()?, lock(&runtime.array_queue));
    match &mut *queue {
        Some(queue) => body(queue),
        empty => body(empty.insert(Queue::new(&runtime.device)?)),
    }
}

impl Array {
    pub fn copy_of(runtime: &Arc<Runtime>, from: &Tensor) -> Result<Self> {
        let (tensor, copied) = with_queue(runtime, |queue| {
            let Some(cuda) = queue.cuda.as_ref().filter(|_| !from.on_host()) else {
                return Ok((queue.to_host(from)?, None));
            };
            let (tensor, copied) = (queue.owned(from.dtype(), from.shape())?, Event::new(cuda.gpu())?);
            queue.follow_caller()?;
            queue.copy(from, &tensor)?;
            copied.record(cuda.stream.raw)?;
            // The lender overwrites `from` in the order of the caller's stream.
            queue.lead_caller()?;
            Ok((tensor, Some(copied)))
        })?;
        Ok(Self { tensor, copied, has_other_readers: false.into(), runtime: runtime.clone() })
    }

    /// Makes the later work of a `CUstream` wait for the copy.
    pub fn read(&self, stream: usize) -> Result<abi::Tensor> {
        if let (Some(copied), Some(gpu)) = (&self.copied, &self.runtime.device.gpu)
            && let Some(stream) = gpu.other_stream(stream)
        {
            let _bound = gpu.bind()?;
            copied.hold(stream)?;
            self.has_other_readers.store(true, Relaxed);
        }
        Ok(self.tensor.to_abi())
    }
}

impl Drop for Array {
    /// Device memory is freed behind the work that may still read it.
    fn drop(&mut self) {
        let Some(gpu) = self.runtime.device.gpu.as_ref().filter(|_| self.copied.is_some()) else { return };
        // Another stream may have been destroyed by now, so no event can be recorded on it.
        let _ = match self.has_other_readers.load(Relaxed) {
            true => gpu.wait_for_all(),
            false => with_queue(&self.runtime, Queue::follow_caller),
        };
    }
}
