//! A stand-in for an engine's own rendering: a kernel that fills the GPU for a millisecond, sixty times a second.
//!
//! It runs in the device's primary context and on its default stream, which are the runtime's context and its caller's stream.

use anyhow::{Context, Result, ensure};
use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

const PERIOD: Duration = Duration::from_nanos(1_000_000_000 / 60);
const BLOCK_THREADS: u32 = 512;
/// The driver's numbers for the attributes: the GPU's SMs, and the threads that one of them holds.
const ATTRIBUTES: [i32; 2] = [16, 39];
/// Each thread spins for a million nanoseconds.
const KERNEL: &CStr = c"
.version 7.0
.target sm_80
.address_size 64
.visible .entry spin() {
    .reg .u64 %end, %now;
    .reg .pred %is_early;
    mov.u64 %end, %globaltimer;
    add.u64 %end, %end, 1000000;
AGAIN:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %is_early, %now, %end;
    @%is_early bra AGAIN;
    ret;
}";

type Raw = *mut c_void;

rillet_base::function_table! {
    struct Driver {
        fn cuDevicePrimaryCtxRetain(*mut Raw, i32) -> i32;
        fn cuDevicePrimaryCtxRelease_v2(i32) -> i32;
        fn cuCtxSetCurrent(Raw) -> i32;
        fn cuDeviceGetAttribute(*mut i32, i32, i32) -> i32;
        fn cuModuleLoadData(*mut Raw, *const c_void) -> i32;
        fn cuModuleGetFunction(*mut Raw, Raw, *const c_char) -> i32;
        fn cuLaunchKernel(Raw, u32, u32, u32, u32, u32, u32, u32, Raw, *mut Raw, *mut Raw) -> i32;
        fn cuStreamSynchronize(Raw) -> i32;
    }
}

fn check(code: i32) -> Result<()> {
    ensure!(code == 0, "the CUDA driver refused the host's own work, with the code {code}");
    Ok(())
}

/// Works on the GPU of this index until `stop` is set. It gives the seconds from each launch to the end of its kernel.
pub fn run(gpu: i32, stop: &AtomicBool) -> Result<Vec<f64>> {
    // SAFETY: the runtime has loaded and started this library already, and keeps it. The declarations are those of `cuda.h`,
    // each call has a place for its result, and the kernel has no arguments and touches no memory.
    unsafe {
        let library = libloading::Library::new(crate::platform::CUDA_DRIVER).context("cannot open the CUDA driver")?;
        let find = |name: &str| {
            let symbol = library.get::<Raw>(name).map(|symbol| *symbol);
            symbol.map_err(|error| rillet_base::error!(NotFound, "{error}"))
        };
        let driver = Driver::resolve(find)?;
        let (mut context, mut module, mut kernel, mut sizes) = (null_mut(), null_mut(), null_mut(), [0; 2]);
        check((driver.cuDevicePrimaryCtxRetain)(&mut context, gpu))?;
        check((driver.cuCtxSetCurrent)(context))?;
        for (size, attribute) in sizes.iter_mut().zip(ATTRIBUTES) {
            check((driver.cuDeviceGetAttribute)(size, attribute, gpu))?;
        }
        check((driver.cuModuleLoadData)(&mut module, KERNEL.as_ptr().cast()))?;
        check((driver.cuModuleGetFunction)(&mut kernel, module, c"spin".as_ptr()))?;
        let blocks = sizes[0] as u32 * (sizes[1] as u32 / BLOCK_THREADS).max(1);
        let (mut due, mut seconds) = (Instant::now(), Vec::new());
        while !stop.load(Ordering::Relaxed) {
            let (start, none) = (Instant::now(), null_mut());
            check((driver.cuLaunchKernel)(kernel, blocks, 1, 1, BLOCK_THREADS, 1, 1, 0, null_mut(), none, none))?;
            check((driver.cuStreamSynchronize)(null_mut()))?;
            seconds.push(start.elapsed().as_secs_f64());
            due = (due + PERIOD).max(Instant::now());
            std::thread::sleep(due - Instant::now());
        }
        check((driver.cuDevicePrimaryCtxRelease_v2)(gpu)).map(|()| seconds)
    }
}
