//! Device memory from the GPU's stream-ordered pools, and pinned host memory. Neither waits for the whole device when
//! it is given back, as `cuMemFree` and `cuMemFreeHost` would. A GPU without pools, such as a virtual one, has to use `cuMemFree`, which waits.

use super::{Gpu, Shared, Stream, driver};
use crate::device::memory::Charge;
use crate::lock;
use cudarc::driver::sys;
use rillet_base::{Dtype, ErrorKind, HOST, Owner, Result, Tensor, check_host_memory, error};
use std::sync::{Arc, Mutex};

/// A pool gives memory back only in large pieces. So small blocks have their own, or each bias that is loaded between two
/// passing matrices would hold one such piece.
pub struct DevicePools(Option<[Shared<sys::CUmemoryPool>; 2]>);

const LARGEST_SMALL_BLOCK: usize = 2 << 20;

impl DevicePools {
    pub(super) const NONE: Self = Self(None);

    pub(super) fn new(device: i32) -> Result<Self> {
        let create = || {
            let (mut pool, mut properties) =
                (std::ptr::null_mut(), std::mem::MaybeUninit::<sys::CUmemPoolProps>::zeroed());
            let location =
                sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: device };
            // SAFETY: zero is the default of every other property.
            unsafe {
                (&raw mut (*properties.as_mut_ptr()).allocType)
                    .write(sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED);
                (&raw mut (*properties.as_mut_ptr()).location).write(location);
                driver!(cuMemPoolCreate(&mut pool, properties.as_ptr())).map(|()| Shared(pool))
            }
        };
        Ok(Self(Some([create()?, create()?])))
    }

    fn for_block_of(&self, bytes: usize) -> Option<sys::CUmemoryPool> {
        self.0.map(|pools| pools[usize::from(bytes > LARGEST_SMALL_BLOCK)].0)
    }

    pub fn trim(&self) -> Result<()> {
        // SAFETY: a live pool, which gives up only what nothing uses.
        self.0.iter().flatten().try_for_each(|pool| unsafe { driver!(cuMemPoolTrimTo(pool.0, 0)) })
    }

    /// The blocks, and the gaps between them.
    pub fn bytes(&self) -> Result<usize> {
        self.sum_of(sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)
    }

    /// No less than the most that [`Self::bytes`] has been: the pools may have had their peaks at different times.
    pub fn peak_bytes(&self) -> Result<usize> {
        self.sum_of(sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)
    }

    fn sum_of(&self, attribute: sys::CUmemPool_attribute) -> Result<usize> {
        let reserved = |pool: &Shared<sys::CUmemoryPool>| {
            let mut bytes = 0u64;
            // SAFETY: a live pool, and no attribute is wider than the place.
            unsafe { driver!(cuMemPoolGetAttribute(pool.0, attribute, (&raw mut bytes).cast())) }
                .map(|()| bytes as usize)
        };
        self.0.iter().flatten().map(reserved).sum()
    }

    /// # Safety
    /// Every block has been freed or is queued to be, and nothing uses the pools again.
    pub(super) unsafe fn destroy(&self) {
        // SAFETY: the caller's promise.
        self.0.iter().flatten().for_each(|pool| _ = unsafe { sys::cuMemPoolDestroy(pool.0) });
    }
}

struct DeviceBlock {
    address: sys::CUdeviceptr,
    stream: Arc<Stream>,
    _charge: Charge,
}

/// Memory that is ready, and is freed, in the order of `stream`.
pub fn allocate(stream: &Arc<Stream>, charge: Charge) -> Result<(*mut u8, Owner)> {
    if let Some(dry_run) = &stream.gpu.dry_run {
        return Ok(dry_run.allocate(charge));
    }
    let mut address = 0;
    // SAFETY: a place for the address, and a live pool and stream.
    let allocated = unsafe {
        match stream.gpu.pools.for_block_of(charge.bytes) {
            Some(pool) => driver!(cuMemAllocFromPoolAsync(&mut address, charge.bytes, pool, stream.raw.0)),
            None => driver!(cuMemAlloc_v2(&mut address, charge.bytes)),
        }
    };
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
        unsafe {
            if self.stream.gpu.pools.0.is_some() {
                sys::cuMemFreeAsync(self.address, self.stream.raw.0);
            } else {
                sys::cuStreamSynchronize(self.stream.raw.0);
                sys::cuMemFree_v2(self.address);
            }
        }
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
    /// Host bytes for copies to and from the device. They are pinned if the system allows that much, which WSL 2 often does not.
    /// If not, the copies still work, but take longer and hold up the host.
    pub fn transfer_buffer(self: &Arc<Self>, bytes: usize) -> Result<Tensor> {
        self.pinned(bytes).or_else(|_| Tensor::host_zeros(Dtype::U8, &[bytes]))
    }

    /// Host bytes that the device can reach. Drop them only when no queued work uses them.
    pub fn pinned(self: &Arc<Self>, bytes: usize) -> Result<Tensor> {
        if let Some(dry_run) = &self.dry_run {
            return dry_run.real.pinned(bytes);
        }
        // Sizes are rounded so that the pool has few of them.
        let size = bytes.next_power_of_two().clamp(4096, bytes.max(1).next_multiple_of(8 << 20));
        let reused = {
            let mut idle = lock(&self.pinned.0);
            idle.iter().position(|(_, held)| *held == size).map(|index| idle.swap_remove(index).0)
        };
        let mut data = reused.unwrap_or(0) as *mut std::ffi::c_void;
        if reused.is_none() {
            check_host_memory(size)?;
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
