//! The count of memory in use, and host allocations.

use super::Account;
use crate::lock;
use rillet_base::{Owner, Result, bail, check_host_memory, ensure, error};
use std::alloc::{self, Layout};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

pub const ALIGNMENT: usize = 256;

/// The bytes that a runtime holds on its device, against its budget.
#[derive(Default)]
pub struct Ledger {
    pub budget: Option<usize>,
    /// The number of a request that is to fail, and the requests so far.
    pub failing: Option<(usize, AtomicUsize)>,
    pub used: AtomicUsize,
    pub peak: AtomicUsize,
    pub allocations: AtomicUsize,
    pub watchers: Mutex<Vec<Weak<AtomicUsize>>>,
}

/// Bytes that count until this drops.
pub struct Charge {
    ledger: Arc<Ledger>,
    account: Arc<Account>,
    pub bytes: usize,
}

impl Ledger {
    /// The most bytes in use from now on.
    pub fn watch(&self) -> Arc<AtomicUsize> {
        let (peak, mut watchers) = (Arc::new(AtomicUsize::new(self.used.load(Relaxed))), lock(&self.watchers));
        watchers.retain(|watcher| watcher.strong_count() > 0);
        watchers.push(Arc::downgrade(&peak));
        peak
    }

    fn note_peak(&self, used: usize) {
        self.peak.fetch_max(used, Relaxed);
        for peak in lock(&self.watchers).iter().filter_map(Weak::upgrade) {
            peak.fetch_max(used, Relaxed);
        }
    }

    pub fn check_injected_failure(&self) -> Result<()> {
        let fails = self.failing.as_ref().is_some_and(|(number, made)| made.fetch_add(1, Relaxed) + 1 == *number);
        ensure!(!fails, OutOfMemory, "this allocation fails, as `failing_allocation` asks");
        Ok(())
    }

    pub fn charge(self: &Arc<Self>, account: &Arc<Account>, bytes: usize) -> Result<Charge> {
        ensure!(bytes < 1 << 56, OutOfMemory, "{bytes} bytes cannot be allocated");
        let (bytes, limit) = (bytes.max(1).next_multiple_of(ALIGNMENT), self.budget.unwrap_or(usize::MAX));
        match self.used.fetch_update(Relaxed, Relaxed, |used| Some(used + bytes).filter(|total| *total <= limit)) {
            Ok(before) => self.note_peak(before + bytes),
            Err(used) => {
                bail!(OutOfMemory, "{bytes} more bytes would pass the memory budget of {limit}; {used} are in use")
            }
        };
        self.allocations.fetch_add(1, Relaxed);
        account.used.fetch_add(bytes, Relaxed);
        Ok(Charge { ledger: self.clone(), account: account.clone(), bytes })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.ledger.used.fetch_sub(self.bytes, Relaxed);
        self.account.used.fetch_sub(self.bytes, Relaxed);
    }
}

struct HostBlock {
    address: usize,
    layout: Layout,
    _charge: Charge,
}

/// The memory is zeros, since safe code may read it before writing it.
pub fn allocate_host(charge: Charge) -> Result<(*mut u8, Owner)> {
    check_host_memory(charge.bytes)?;
    let refused = || error!(OutOfMemory, "the host cannot give {} more bytes", charge.bytes);
    // At a small alignment the allocator uses `calloc`, which need not touch the pages.
    let layout = Layout::array::<u8>(charge.bytes + ALIGNMENT).map_err(|_| refused())?;
    // SAFETY: the layout is not empty.
    let start = std::ptr::NonNull::new(unsafe { alloc::alloc_zeroed(layout) }).ok_or_else(refused)?.as_ptr();
    let data = start.map_addr(|address| address.next_multiple_of(ALIGNMENT));
    Ok((data, Arc::new(HostBlock { address: start as usize, layout, _charge: charge })))
}

impl Drop for HostBlock {
    fn drop(&mut self) {
        // SAFETY: allocated with this layout, and freed once.
        unsafe { alloc::dealloc(self.address as *mut u8, self.layout) }
    }
}
