//! The CPU device.

mod convolution;
mod copy;
mod elements;
mod epilogue;
mod matmul;
mod padded;
mod panels;
mod winograd;

pub use convolution::convolve;
pub use copy::copy;
pub use elements::{first_non_finite, quantize_groups, quantize_rows, synthesize, write_pixels};
pub use matmul::matmul;

use rayon::prelude::*;
use rillet_base::{Result, check_host_memory, error};
use std::ops::Range;

/// A thread's stack, which Rust makes 2 MiB.
const THREAD_BYTES: usize = 2 << 20;

/// A runtime's own pool, so that the host program's is left alone.
pub struct Threads(rayon::ThreadPool);

impl Threads {
    pub fn new(count: Option<usize>) -> Result<Self> {
        // `panels` has done its packing. The setting belongs to this library's own copy of the crate.
        gemm::set_lhs_packing_threshold_single_thread(usize::MAX >> 8);
        let count = count.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
        check_host_memory(count * THREAD_BYTES).map_err(|error| error.within(format!("{count} threads")))?;
        let builder = rayon::ThreadPoolBuilder::new().num_threads(count).thread_name(|index| format!("rillet-{index}"));
        builder.build().map(Self).map_err(|error| error!(OutOfMemory, "cannot start {count} threads: {error}"))
    }

    pub fn count(&self) -> usize {
        self.0.current_num_threads()
    }

    pub fn for_each(&self, count: usize, body: impl Fn(usize) + Sync) {
        if count < 2 || self.count() < 2 {
            (0..count).for_each(body);
        } else {
            self.0.install(|| (0..count).into_par_iter().for_each(&body));
        }
    }

    /// `body` takes the index of a chunk's first item, and the chunk.
    pub fn try_for_each_chunk<T: Send, E: Send>(
        &self,
        items: &mut [T],
        chunk: usize,
        body: impl Fn(usize, &mut [T]) -> Result<(), E> + Sync,
    ) -> Result<(), E> {
        if items.len() <= chunk || self.count() < 2 {
            return body(0, items);
        }
        self.0.install(|| {
            items.par_chunks_mut(chunk).enumerate().try_for_each(|(index, items)| body(index * chunk, items))
        })
    }

    /// Cuts `0..count` into runs of `run`.
    pub fn for_each_run(&self, count: usize, run: usize, body: impl Fn(Range<usize>) + Sync) {
        let run = run.max(1);
        self.for_each(count.div_ceil(run), |index| body(index * run..count.min((index + 1) * run)));
    }
}

/// Elements of light work that are worth waking a thread for.
const TASK_ELEMENTS: usize = 1 << 17;
