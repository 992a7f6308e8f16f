//! Device memory from the GPU's stream-ordered pool, and pinned host memory. Neither waits for the whole device when
//! it is given back, as `cuMemFree` and `cuMemFreeHost` would.

use super::{Gpu, Stream, driver};
use crate::device::memory::Charge;
use crate::lock;
use cudarc::driver::sys;
use rillet_base::{Dtype, ErrorKind, HOST, Owner, Result, Tensor, error};
use std::sync::{Arc, Mutex};

struct DeviceBlock {
    address: sys::CUdeviceptr,
    stream: Arc<Stream>,
    _charge: Charge,
}

/// Memory that is ready, and is freed, in the order of `stream`.
pub fn allocate(stream: &Arc<Stream>, charge: Charge) -> Result<(*mut u8, Owner)> {
    let mut address = 0;
    // SAFETY: a place for the address, and a live pool and stream.
    let allocated =
        unsafe { driver!(cuMemAllocFromPoolAsync(&mut address, charge.bytes, stream.gpu.pool.0, stream.raw.0)) };
    allocated.map_err(|error| match error.kind {
        ErrorKind::OutOfMemory => error!(OutOfMemory, "the GPU has no room for {} more bytes", charge.bytes),
        _ => error,
    })?;
    Ok((address as *mut u8, Arc::new(DeviceBlock { address, stream: stream.clone(), _charge: charge })))
}

impl Drop for DeviceBlock {
    fn drop(&mut self) {
        let _bound = self.stream.gpu.bind();
        // SAFETY: freed once, behind the work of the stream that used it.
        unsafe { sys::cuMemFreeAsync(self.address, self.stream.raw.0) };
    }
}

/// Pinned blocks that are not in use, as `(address, bytes)`.
#[derive(Default)]
pub struct PinnedPool(Mutex<Vec<(usize, usize)>>);

struct PinnedBlock {
    gpu: Arc<Gpu>,
    block: (usize, usize),
}

impl Gpu {
    /// Host bytes that the device can reach. Drop them only when no queued work uses them.
    pub fn pinned(self: &Arc<Self>, bytes: usize) -> Result<Tensor> {
        // Sizes are rounded so that the pool has few of them.
        let size = bytes.next_power_of_two().clamp(4096, bytes.max(1).next_multiple_of(8 << 20));
        let reused = {
            let mut idle = lock(&self.pinned.0);
            idle.iter().position(|(_, held)| *held == size).map(|index| idle.swap_remove(index).0)
        };
        let mut data = reused.unwrap_or(0) as *mut std::ffi::c_void;
        if reused.is_none() {
            // SAFETY: a place for the address.
            unsafe { driver!(cuMemHostAlloc(&mut data, size, sys::CU_MEMHOSTALLOC_DEVICEMAP)) }?;
        }
        let owner = Arc::new(PinnedBlock { gpu: self.clone(), block: (data as usize, size) });
        // SAFETY: at least `bytes` of host memory, ours until the owner drops.
        Ok(unsafe { Tensor::from_raw(data.cast(), HOST, Dtype::U8, &[bytes], Some(owner)) })
    }
}

impl Drop for PinnedBlock {
    fn drop(&mut self) {
        lock(&self.gpu.pinned.0).push(self.block);
    }
}

impl PinnedPool {
    pub fn free_all(&self) {
        for (address, _) in lock(&self.0).drain(..) {
            // SAFETY: from `cuMemHostAlloc`, and in use by nothing.
            unsafe { sys::cuMemFreeHost(address as _) };
        }
    }
}
