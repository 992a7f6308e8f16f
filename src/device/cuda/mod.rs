//! The CUDA device. The driver comes through cudarc; the other libraries through `libraries`, so that a missing one is
//! an error and the process has one copy of each.

mod compiler;
mod copy;
mod dry_run;
mod features;
mod gemm;
mod gpu;
mod graph;
mod kernel_cache;
mod kernels;
pub mod libraries;
mod memory;
mod queue;
mod stream;

pub use copy::{copy, upload_pieces};
pub use gemm::{convolve, matmul};
pub use gpu::{Binding, Gpu, GpuSettings, list_devices};
pub use graph::Graph;
pub use queue::Queue;
pub use stream::{Event, Stream};

use cudarc::driver::sys::{self, CUresult};
use rillet_base::{Error, ErrorKind, Result};
use std::ffi::CStr;

/// Calls the driver, and names the function if it fails. It goes in an `unsafe` block.
macro_rules! driver {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::device::cuda::check(cudarc::driver::sys::$function($($argument),*), stringify!($function))
    };
}
use driver;

fn check(result: CUresult, function: &str) -> Result<()> {
    if result == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = c"unknown error".as_ptr();
    // SAFETY: the driver gives a static string, or null for a code that it does not know.
    let text = unsafe {
        sys::cuGetErrorString(result, &mut text);
        if text.is_null() { "unknown error".into() } else { CStr::from_ptr(text).to_string_lossy() }
    };
    let kind = if result == CUresult::CUDA_ERROR_OUT_OF_MEMORY { ErrorKind::OutOfMemory } else { ErrorKind::Device };
    Err(Error::new(kind, format!("CUDA: {text} ({function}, code {})", result as u32)))
}

/// A driver or library handle, which is valid on any thread that has the context bound.
#[derive(Clone, Copy)]
pub struct Shared<T>(pub T);

// SAFETY: CUDA's handles are tied to a context and not to a thread, and its calls on them are thread-safe.
unsafe impl<T> Send for Shared<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Shared<*mut T> {}
