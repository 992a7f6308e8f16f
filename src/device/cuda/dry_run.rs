//! A stand-in for a GPU, on which a model runs without memory and without work, to learn which kernels it needs. Its addresses
//! are made up, its copies and library calls do nothing, and a launch only asks for its kernel to be compiled for the real GPU.

use super::Gpu;
use super::kernels::Variant;
use crate::device::memory::Charge;
use crate::lock;
use rillet_base::{Owner, Result, ensure};
use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex};

/// A bound on the threads that run NVRTC, since a few large kernels take most of the time.
const MOST_THREADS: usize = 12;

pub struct DryRun {
    pub real: Arc<Gpu>,
    requests: Sender<Arc<Variant>>,
    next_address: AtomicUsize,
    abandoned: Arc<AtomicBool>,
}

impl DryRun {
    pub(super) fn allocate(&self, charge: Charge) -> (*mut u8, Owner) {
        (self.next_address.fetch_add(charge.bytes, Relaxed) as *mut u8, Arc::new(charge))
    }

    pub(super) fn launch(&self, source: &CStr, options: &str) -> Result<()> {
        ensure!(!self.abandoned.load(Relaxed), Cancelled, "the dry run is no longer needed");
        if let (variant, true) = self.real.kernels.variant(source, options) {
            // With no thread to take it, it is compiled at its first real launch.
            let _ = self.requests.send(variant);
        }
        Ok(())
    }
}

impl Gpu {
    /// Gives `run` a stand-in for this GPU, and compiles what it launches there on up to `threads` threads. It returns when all is
    /// compiled, or soon after `abandoned` is set.
    pub fn dry_run(self: &Arc<Self>, threads: usize, abandoned: &Arc<AtomicBool>, run: impl FnOnce(Self)) {
        let (requests, waiting) = channel::<Arc<Variant>>();
        let waiting = Mutex::new(waiting);
        let next = || lock(&waiting).recv().ok().filter(|_| !abandoned.load(Relaxed));
        let compile =
            || self.bind().map(|_bound| std::iter::from_fn(next).for_each(|variant| self.kernels.prepare(&variant)));
        std::thread::scope(|scope| {
            for _ in 0..threads.min(MOST_THREADS) {
                // Compilers recurse deeply, and expect the stack of a main thread.
                let _ = std::thread::Builder::new().stack_size(8 << 20).spawn_scoped(scope, compile);
            }
            let (real, abandoned) = (self.clone(), abandoned.clone());
            run(self.stand_in(DryRun { real, requests, next_address: (1 << 40).into(), abandoned }));
        });
    }
}
