//! Owners of streams and events.

use super::{Gpu, Shared, check, driver};
use cudarc::driver::sys::{self, CUresult};
use rillet_base::{Result, Tensor};
use std::ptr::null_mut;
use std::sync::Arc;

fn finished(result: CUresult) -> Result<bool> {
    if result == CUresult::CUDA_ERROR_NOT_READY { Ok(false) } else { check(result, "a query").map(|()| true) }
}

pub struct Stream {
    pub gpu: Arc<Gpu>,
    pub raw: Shared<sys::CUstream>,
}

impl Stream {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        let (mut raw, flags) = (null_mut(), sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32);
        // SAFETY: a place for the stream; the driver clamps the priority.
        unsafe { driver!(cuStreamCreateWithPriority(&mut raw, flags, gpu.priority)) }?;
        Ok(Self { gpu: gpu.clone(), raw: Shared(raw) })
    }

    pub fn wait(&self) -> Result<()> {
        let _bound = self.gpu.bind()?;
        // SAFETY: a live stream.
        unsafe { driver!(cuStreamSynchronize(self.raw.0)) }
    }

    /// Queues a write to the first four bytes of pinned memory.
    pub fn write_word(&self, pinned: &Tensor, value: u32) -> Result<()> {
        // SAFETY: a live stream, and the driver refuses an address that it has not mapped.
        unsafe { driver!(cuStreamWriteValue32_v2(self.raw.0, pinned.data() as u64, value, 0)) }
    }

    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: a live stream.
        finished(unsafe { sys::cuStreamQuery(self.raw.0) })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // Waiting lets the pool give back what was freed on this stream.
        let (_bound, _) = (self.gpu.bind(), self.wait());
        // SAFETY: destroyed once.
        unsafe { sys::cuStreamDestroy_v2(self.raw.0) };
    }
}

/// A point in a stream. One that was never recorded counts as passed.
pub struct Event {
    gpu: Arc<Gpu>,
    raw: Shared<sys::CUevent>,
}

impl Event {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        use sys::CUevent_flags::{CU_EVENT_BLOCKING_SYNC, CU_EVENT_DISABLE_TIMING};
        let mut raw = null_mut();
        // SAFETY: a place for the event.
        unsafe { driver!(cuEventCreate(&mut raw, CU_EVENT_DISABLE_TIMING as u32 | CU_EVENT_BLOCKING_SYNC as u32)) }?;
        Ok(Self { gpu: gpu.clone(), raw: Shared(raw) })
    }

    pub fn record(&self, stream: Shared<sys::CUstream>) -> Result<()> {
        // SAFETY: a live event, and a stream of ours or the one that the caller keeps alive.
        unsafe { driver!(cuEventRecord(self.raw.0, stream.0)) }
    }

    /// Marks the end of what the caller's stream holds now.
    pub fn record_after_caller(&self) -> Result<()> {
        self.record(self.gpu.caller_stream)
    }

    /// Makes the stream's later work wait for this point.
    pub fn hold(&self, stream: Shared<sys::CUstream>) -> Result<()> {
        // SAFETY: as in `record`.
        unsafe { driver!(cuStreamWaitEvent(stream.0, self.raw.0, 0)) }
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: a live event.
        unsafe { driver!(cuEventSynchronize(self.raw.0)) }
    }

    pub fn has_passed(&self) -> Result<bool> {
        // SAFETY: a live event.
        finished(unsafe { sys::cuEventQuery(self.raw.0) })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let _bound = self.gpu.bind();
        // SAFETY: destroyed once; the driver defers that while it is pending.
        unsafe { sys::cuEventDestroy_v2(self.raw.0) };
    }
}
