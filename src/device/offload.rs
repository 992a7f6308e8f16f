//! Offloaded weights, whose home is off the device: in host memory, pinned if possible. If the host is short of memory or the device
//! has none of its own, their plugin reads them again from the model's files, or else they are spilled to a file. The device keeps
//! copies of as many as there is room for, and those give way to any other allocation. So no estimate decides how many layers are
//! streamed.

use super::cuda::{self, Event, Stream};
use super::{Account, Device, Queue, Reclaimable};
use crate::lock;
use crate::platform::{self, FileExt};
use rillet_base::{Dtype, ErrorKind, Owner, Result, Tensor, available_host_memory, ensure, error};
use std::collections::VecDeque;
use std::fs::File;
use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

/// `2³² / φ`. Its multiples put any number of the highest priorities evenly among the layers, so that copies hide behind computing.
const GOLDEN_RATIO: u32 = 0x9e37_79b9;
/// The host memory that offloaded layers leave free: for reading weights, for frames, and for the system.
const HOST_RESERVE: usize = 3 << 30;
/// The uploads from files that may be under way. One layer is read while the one before it is uploaded.
const STAGING_BUFFERS: usize = 2;
const READ_CHUNK: usize = 8 << 20;

#[derive(Default)]
pub struct OffloadPool {
    all: Mutex<Vec<Weak<Offloaded>>>,
    made: AtomicUsize,
    fetches: AtomicUsize,
    /// The bytes that have been copied to the device.
    pub fetched_bytes: AtomicUsize,
    /// The pinned buffers of the latest uploads from files, each with the end of its upload.
    staging: Mutex<VecDeque<(Tensor, Arc<Event>)>>,
}

enum Home {
    Host(Tensor),
    File(File),
    /// The plugin reads the weights again whenever the device has no copy.
    ModelFiles,
}

pub struct Offloaded {
    home: Home,
    account: Arc<Account>,
    bytes: usize,
    /// Among the layers in use, those of the highest priority stay on the device.
    priority: u32,
    /// The number of its latest fetch, or 0 while it is idle.
    last_fetch: AtomicUsize,
    kept: Mutex<Option<Arc<DeviceCopy>>>,
}

struct DeviceCopy {
    memory: Tensor,
    arrived: Option<Arc<Event>>,
    /// The stream that allocated it, and then the others that may have queued work on it.
    users: Mutex<Vec<Arc<Stream>>>,
}

/// A layer's copy on the device, which may still be arriving. The copy stays until this drops.
pub struct Prefetch {
    copy: Arc<DeviceCopy>,
    stream: Option<Arc<Stream>>,
}

fn no_room_on_disk(error: std::io::Error) -> rillet_base::Error {
    error!(OutOfMemory, "streamed layers cannot be kept in the cache folder: {error}; set RILLET_CACHE_DIR")
}

/// An unnamed file of these host bytes.
fn spill(bytes: &Tensor) -> Result<Home> {
    let folder = platform::cache_folder().filter(|folder| std::fs::create_dir_all(folder).is_ok());
    let file = folder.and_then(|folder| tempfile::tempfile_in(folder).ok());
    let mut file = file.map_or_else(tempfile::tempfile, Ok).map_err(no_room_on_disk)?;
    file.write_all(bytes.as_slice()).map(|()| Home::File(file)).map_err(no_room_on_disk)
}

/// # Safety
/// `to` is dense host memory that nothing else is using.
unsafe fn read_back(queue: &Queue, file: &File, to: &Tensor) -> Result<()> {
    // SAFETY: the caller's promise.
    let place = unsafe { std::slice::from_raw_parts_mut(to.data(), to.bytes()) };
    let read = |start: usize, chunk: &mut [u8]| file.read_exact_at(chunk, start as u64);
    queue.device.threads.try_for_each_chunk(place, READ_CHUNK, read).map_err(no_room_on_disk)
}

impl Offloaded {
    /// `is_reloadable` is whether the plugin can read the weights again.
    pub fn new(queue: &Queue, tensor: &Tensor, is_reloadable: bool) -> Result<Arc<Self>> {
        ensure!(tensor.is_dense(), InvalidArgument, "{tensor:?} is not dense");
        let (bytes, offload) = (tensor.reinterpret(Dtype::U8, &[tensor.bytes()]), &queue.device.offload);
        let has_own_memory = queue.device.gpu.as_ref().is_some_and(|gpu| !gpu.is_integrated);
        let fits_on_host = || has_own_memory && available_host_memory() >= HOST_RESERVE + bytes.bytes();
        let home = match &queue.device.gpu {
            Some(gpu) if gpu.is_dry_run() => Home::Host(Tensor::host_zeros(Dtype::U8, &[0])?),
            _ if is_reloadable && !fits_on_host() => Home::ModelFiles,
            Some(gpu) if has_own_memory => {
                let buffer = gpu
                    .transfer_buffer(bytes.bytes())
                    .map_err(|error| error.within("host memory for streamed layers"))?;
                queue.copy(&bytes, &buffer)?;
                // A buffer that is dropped goes back to the pinned pool, so all spilled layers of a size pass through one.
                let is_short = !is_reloadable && available_host_memory() < HOST_RESERVE;
                let spilled = is_short.then(|| queue.wait().and_then(|()| spill(&buffer)));
                spilled.and_then(Result::ok).unwrap_or(Home::Host(buffer))
            }
            _ if bytes.on_host() => spill(&bytes)?,
            _ => spill(&queue.to_host(&bytes)?)?,
        };
        let priority = (offload.made.fetch_add(1, Relaxed) as u32 + 1).wrapping_mul(GOLDEN_RATIO);
        let layer = Arc::new(Self {
            home,
            account: queue.account.clone(),
            bytes: bytes.bytes(),
            priority,
            last_fetch: 0.into(),
            kept: Mutex::default(),
        });
        let mut all = lock(&offload.all);
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&layer));
        Ok(layer)
    }

    fn is_spare(&self) -> bool {
        lock(&self.kept).as_ref().is_some_and(|copy| Arc::strong_count(copy) == 1)
    }

    fn evict(&self) {
        let Some(copy) = lock(&self.kept).take_if(|copy| Arc::strong_count(copy) == 1) else { return };
        let users = lock(&copy.users).clone();
        let wait = || users.iter().for_each(|stream| _ = stream.wait());
        // The memory is freed in the order of only one of these streams, and leaves the pool only at a later wait.
        wait();
        drop(copy);
        wait();
    }

    /// Lets its copy be the first to go, until its next fetch.
    pub fn mark_idle(&self) {
        self.last_fetch.store(0, Relaxed);
    }

    /// Gives up the copy's memory for a layer that `queue` brings. That upload follows the queue's earlier work, so only other
    /// streams are waited for.
    fn hand_over(&self, queue: &Queue) -> Option<DeviceCopy> {
        let copy = Arc::into_inner(lock(&self.kept).take_if(|copy| Arc::strong_count(copy) == 1)?)?;
        let is_own = |stream: &Arc<Stream>| queue.cuda.as_ref().is_some_and(|cuda| Arc::ptr_eq(&cuda.stream, stream));
        lock(&copy.users).iter().filter(|stream| !is_own(stream)).for_each(|stream| _ = stream.wait());
        Some(copy)
    }

    fn bring(&self, queue: &Queue, mut copy: DeviceCopy) -> Result<Arc<DeviceCopy>> {
        copy.arrived = match (&self.home, &queue.cuda) {
            (Home::Host(buffer), Some(cuda)) => Some(cuda.upload_aside(buffer, &copy.memory)?.into()),
            (Home::File(file), Some(cuda)) => {
                let (mut staging, mut buffer) = (lock(&queue.device.offload.staging), None);
                if staging.len() == STAGING_BUFFERS {
                    staging[0].1.wait()?;
                    buffer = staging.pop_front().map(|(old, _)| old).filter(|old| old.bytes() >= self.bytes);
                }
                let buffer = buffer.map_or_else(|| cuda.gpu().transfer_buffer(self.bytes), Ok)?;
                let own = buffer.slice(0, 0..self.bytes);
                // SAFETY: a buffer that is new, or whose upload has ended.
                unsafe { read_back(queue, file, &own) }?;
                let arrived = Arc::new(cuda.upload_aside(&own, &copy.memory)?);
                staging.push_back((buffer, arrived.clone()));
                Some(arrived)
            }
            // SAFETY: host memory that was just allocated, or that no fetch holds.
            (Home::File(file), None) => unsafe { read_back(queue, file, &copy.memory) }.map(|()| None)?,
            _ => return Err(error!(InvalidArgument, "these weights were offloaded from another device")),
        };
        queue.device.offload.fetched_bytes.fetch_add(self.bytes, Relaxed);
        Ok(Arc::new(copy))
    }

    /// Memory for a copy that stays: free memory, or that of copies which are worth less.
    fn lasting_place(&self, queue: &Queue) -> Result<Option<DeviceCopy>> {
        let (offload, missing) = (&queue.device.offload, self.bytes.saturating_sub(queue.device.unclaimed_bytes()?));
        if missing > 0 {
            let handed = offload.twin_to_replace(self).and_then(|twin| twin.hand_over(queue));
            if handed.is_some() || !offload.clear_room_for(self, missing) {
                return Ok(handed);
            }
        }
        match queue.owned(Dtype::U8, &[self.bytes]) {
            Err(error) if error.kind == ErrorKind::OutOfMemory => Ok(None),
            memory => Ok(Some(DeviceCopy::new(memory?))),
        }
    }

    fn mark_fetched(&self, queue: &Queue) {
        self.last_fetch.store(queue.device.offload.fetches.fetch_add(1, Relaxed) + 1, Relaxed);
    }

    /// Starts to bring the bytes to the device, and also gives whether they take scratch. With `None`, the plugin must read them
    /// again.
    pub fn fetch(&self, queue: &Queue) -> Result<Option<(*mut u8, Owner, bool)>> {
        let kept = lock(&self.kept).clone();
        if kept.is_none() && matches!(self.home, Home::ModelFiles) {
            return Ok(None);
        }
        let place = if kept.is_none() { self.lasting_place(queue)? } else { None };
        self.mark_fetched(queue);
        let (copy, stays) = match (kept, place) {
            (Some(copy), _) => (copy, true),
            (None, Some(place)) => (self.bring(queue, place)?, true),
            (None, None) => (self.bring(queue, DeviceCopy::new(queue.scratch(Dtype::U8, &[self.bytes])?))?, false),
        };
        let loan = self.lend(queue, copy, stays);
        Ok(Some((loan.copy.memory.data(), Arc::new(loan), !stays)))
    }

    /// Keeps a copy of weights that the plugin has read again, if there is room. Each dense part comes with its offset in the bytes.
    pub fn offer(&self, queue: &Queue, parts: &[(Tensor, usize)]) -> Result<()> {
        let misfit =
            parts.iter().find(|(part, offset)| !part.is_dense() || offset.saturating_add(part.bytes()) > self.bytes);
        ensure!(misfit.is_none(), InvalidArgument, "{misfit:?} is not a dense part of {} bytes", self.bytes);
        let place = self.lasting_place(queue)?;
        self.mark_fetched(queue);
        queue.device.offload.fetched_bytes.fetch_add(self.bytes, Relaxed);
        let Some(mut copy) = place else { return Ok(()) };
        for (part, offset) in parts {
            let to = copy.memory.slice(0, *offset..offset + part.bytes());
            queue.copy(&part.reinterpret(Dtype::U8, to.shape()), &to)?;
        }
        let record = |cuda: &cuda::Queue| {
            let event = Event::new(cuda.gpu())?;
            event.record(cuda.stream.raw).map(|()| Arc::new(event))
        };
        copy.arrived = queue.cuda.as_ref().map(record).transpose()?;
        self.lend(queue, Arc::new(copy), true);
        Ok(())
    }

    /// A copy that `stays` is kept after the loan.
    fn lend(&self, queue: &Queue, copy: Arc<DeviceCopy>, stays: bool) -> Prefetch {
        let loan = Prefetch { copy: copy.clone(), stream: queue.cuda.as_ref().map(|cuda| cuda.stream.clone()) };
        if stays {
            let mut users = lock(&copy.users);
            let new = loan.stream.clone().filter(|own| users.iter().all(|user| !Arc::ptr_eq(user, own)));
            // Each request has a stream of its own, and a copy may outlast any number of them. With no holder but `kept`, `copy`
            // and `loan`, an idle stream is done with it.
            if new.is_some() && users.len() > 1 && Arc::strong_count(&copy) <= 3 {
                let later = users.split_off(1);
                users.extend(later.into_iter().filter(|stream| !matches!(stream.is_idle(), Ok(true))));
            }
            users.extend(new);
            drop(users);
            lock(&self.kept).get_or_insert(copy);
        }
        loan
    }
}

impl DeviceCopy {
    fn new(memory: Tensor) -> Self {
        Self { memory, arrived: None, users: Mutex::default() }
    }
}

impl Prefetch {
    /// Puts its stream's later work behind the copy.
    pub fn wait(&self) -> Result<()> {
        self.copy
            .arrived
            .as_ref()
            .zip(self.stream.as_ref())
            .map_or(Ok(()), |(arrived, stream)| arrived.hold(stream.raw))
    }
}

impl Drop for Prefetch {
    fn drop(&mut self) {
        // The memory may be used again at once.
        let _ = self.wait();
    }
}

impl OffloadPool {
    fn live(&self) -> Vec<Arc<Offloaded>> {
        lock(&self.all).iter().filter_map(Weak::upgrade).collect()
    }

    /// How much a copy is worth keeping: whether the last two passes fetched the layer, and then its priority.
    fn worth(&self, layer: &Offloaded, count: usize) -> (bool, u32) {
        let last = layer.last_fetch.load(Relaxed);
        (last > 0 && self.fetches.load(Relaxed).saturating_sub(last) <= 2 * count, layer.priority)
    }

    /// The layers whose copies can be evicted, the least valuable first, and the number of offloaded layers.
    fn spares(&self) -> (Vec<Arc<Offloaded>>, usize) {
        let mut spares = self.live();
        let count = spares.len();
        spares.retain(|layer| layer.is_spare());
        spares.sort_by_cached_key(|layer| self.worth(layer, count));
        (spares, count)
    }

    /// The least valuable copy whose memory `wanted` can take as it is. A layer that is not yet in use replaces only an idle one.
    fn twin_to_replace(&self, wanted: &Offloaded) -> Option<Arc<Offloaded>> {
        let (spares, count) = self.spares();
        let worth @ (in_use, _) = self.worth(wanted, count);
        spares.into_iter().find(|spare| {
            let gives_way = spare.last_fetch.load(Relaxed) == 0 || (in_use && self.worth(spare, count) < worth);
            gives_way && spare.bytes == wanted.bytes && Arc::ptr_eq(&spare.account, &wanted.account)
        })
    }

    /// Evicts copies that are worth less than one of `wanted`, if they make up the `missing` bytes. Gives whether they do.
    fn clear_room_for(&self, wanted: &Offloaded, mut missing: usize) -> bool {
        let (spares, count) = self.spares();
        let (worth @ (in_use, _), mut displaced) = (self.worth(wanted, count), Vec::new());
        // An eviction waits for the device, which at a layer's first use is worth it only to save reading the layer again.
        let takes_idle = matches!(wanted.home, Home::ModelFiles);
        let gives_way = |spare: &&Arc<Offloaded>| {
            (takes_idle && spare.last_fetch.load(Relaxed) == 0) || (in_use && self.worth(spare, count) < worth)
        };
        for spare in spares.iter().filter(gives_way) {
            if missing > 0 {
                displaced.push(spare);
                missing = missing.saturating_sub(spare.bytes);
            }
        }
        displaced.iter().filter(|_| missing == 0).for_each(|spare| spare.evict());
        missing == 0
    }

    pub fn kept_bytes(&self) -> usize {
        self.reclaimable_bytes(None)
    }

    pub fn offloaded_bytes(&self) -> usize {
        self.live().iter().map(|layer| layer.bytes).sum()
    }
}

impl Reclaimable for OffloadPool {
    fn reclaimable_bytes(&self, account: Option<&Arc<Account>>) -> usize {
        let kept = |layer: &&Arc<Offloaded>| layer.account.matches(account) && lock(&layer.kept).is_some();
        self.live().iter().filter(kept).map(|layer| layer.bytes).sum()
    }

    fn reclaim(&self) -> bool {
        self.spares().0.first().map(|spare| spare.evict()).is_some()
    }
}

impl Device {
    /// The most that may be allocated while copies stay: the budget, less the driver's share and the pool's gaps.
    fn offload_limit(&self) -> Result<usize> {
        const MOST_DRIVER_SHARE: usize = 1_000_000_000;
        /// The pools grow in large pieces, which would outweigh a tiny budget.
        const GAPS_IN_HEADROOM: usize = 128 << 20;
        let (Some(budget), Some(gpu)) = (self.ledger.budget, &self.gpu) else {
            return Ok(self.ledger.budget.unwrap_or(usize::MAX));
        };
        gpu.pools.trim()?;
        let gaps = gpu.pools.bytes()?.saturating_sub(self.ledger.used.load(Relaxed) + GAPS_IN_HEADROOM);
        Ok(budget.saturating_sub(MOST_DRIVER_SHARE.min(budget / 8) + gaps))
    }

    /// Evicts the copies that an allocation would take over the limit.
    pub(super) fn make_room_for(&self, bytes: usize) -> Result<()> {
        if self.ledger.budget.is_some() && self.offload.kept_bytes() > 0 {
            // An eviction can leave a gap, which lowers the limit.
            while self.ledger.used.load(Relaxed).saturating_add(bytes) > self.offload_limit()? && self.offload.reclaim()
            {
            }
        }
        Ok(())
    }

    /// The bytes that further copies may take.
    fn unclaimed_bytes(&self) -> Result<usize> {
        const LEFT_TO_OTHERS: usize = 1 << 29;
        let allowed = self.offload_limit()?.saturating_sub(self.ledger.used.load(Relaxed));
        Ok(allowed.min(self.free_bytes()?.saturating_sub(LEFT_TO_OTHERS)))
    }
}
