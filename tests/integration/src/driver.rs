//! The CUDA driver, as a host program would use it. Handles and addresses are plain numbers, and last with the process.

use std::ffi::CStr;

const NON_BLOCKING: usize = 1;
const CAPTURE_GLOBALLY: usize = 0;

pub struct Driver(libloading::Library);

impl Driver {
    pub fn open() -> Self {
        // SAFETY: the driver's initialisers are sound to run, and `cuInit` takes flags.
        unsafe {
            let driver = Self(libloading::Library::new("libcuda.so.1").unwrap());
            driver.call("cuInit", &[0]);
            driver
        }
    }

    /// # Safety
    /// The function takes these integers or pointers. On x86-64 it never sees the zeros that follow them.
    unsafe fn status(&self, name: &str, arguments: &[usize]) -> i32 {
        type N = usize;
        let [a, b, c, d, e, f, g, h, i, j, k] = std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
        // SAFETY: the caller's promise.
        unsafe {
            let function = self.0.get::<unsafe extern "C" fn(N, N, N, N, N, N, N, N, N, N, N) -> i32>(name).unwrap();
            function(a, b, c, d, e, f, g, h, i, j, k)
        }
    }

    /// # Safety
    /// As for `status`.
    unsafe fn call(&self, name: &str, arguments: &[usize]) {
        // SAFETY: the caller's promise.
        assert_eq!(unsafe { self.status(name, arguments) }, 0, "{name}");
    }

    /// # Safety
    /// As for `status`, after a first argument that is a place for the result.
    unsafe fn make(&self, name: &str, arguments: &[usize]) -> usize {
        let mut made = 0usize;
        // SAFETY: the caller's promise.
        unsafe { self.call(name, &[&[&raw mut made as usize], arguments].concat()) };
        made
    }

    pub fn use_primary_context(&self) {
        // SAFETY: the first device, and then its context.
        unsafe { self.call("cuCtxSetCurrent", &[self.make("cuDevicePrimaryCtxRetain", &[0])]) }
    }

    /// It becomes the current one.
    pub fn new_context(&self) -> usize {
        // SAFETY: no flags, and the first device.
        unsafe { self.make("cuCtxCreate_v2", &[0, 0]) }
    }

    pub fn current_context(&self) -> usize {
        // SAFETY: a query.
        unsafe { self.make("cuCtxGetCurrent", &[]) }
    }

    /// One that does not wait for the default stream.
    pub fn new_stream(&self) -> usize {
        // SAFETY: it takes flags.
        unsafe { self.make("cuStreamCreate", &[NON_BLOCKING]) }
    }

    /// Whether the current context's work has all gone well.
    pub fn wait_for_all(&self) -> bool {
        // SAFETY: it takes nothing.
        unsafe { self.status("cuCtxSynchronize", &[]) == 0 }
    }

    /// New memory, filled in the default stream's order.
    pub fn filled(&self, byte: u8, count: usize) -> usize {
        // SAFETY: it fills what it has allocated.
        unsafe {
            let address = self.make("cuMemAlloc_v2", &[count]);
            self.call("cuMemsetD8_v2", &[address, byte.into(), count]);
            address
        }
    }

    /// In the order of `stream`.
    pub fn download(&self, address: usize, count: usize, stream: usize) -> Vec<u8> {
        let mut host = vec![0u8; count];
        // SAFETY: `host` has the room, and outlives the copy. The driver checks the device's side.
        unsafe {
            self.call("cuMemcpyDtoHAsync_v2", &[host.as_mut_ptr() as usize, address, count, stream]);
            self.call("cuStreamSynchronize", &[stream]);
        }
        host
    }

    pub fn kernel(&self, ptx: &CStr, name: &CStr) -> usize {
        // SAFETY: both are strings.
        unsafe {
            let module = self.make("cuModuleLoadData", &[ptx.as_ptr() as usize]);
            self.make("cuModuleGetFunction", &[module, name.as_ptr() as usize])
        }
    }

    /// With one thread in each block.
    ///
    /// # Safety
    /// `kernel` takes these addresses, and `stream` is 0 or a stream.
    pub unsafe fn launch(&self, kernel: usize, blocks: usize, stream: usize, addresses: &[usize]) {
        let places: Vec<*const usize> = addresses.iter().map(std::ptr::from_ref).collect();
        // SAFETY: the caller's promise; the arguments are copied before the call returns.
        unsafe { self.call("cuLaunchKernel", &[kernel, blocks, 1, 1, 1, 1, 1, 0, stream, places.as_ptr() as usize]) }
    }

    /// Runs `work` while a new stream is captured, in the mode that restricts every thread, and checks that the capture holds.
    pub fn while_capturing<T>(&self, work: impl FnOnce() -> T) -> T {
        let (stream, mut graph) = (self.new_stream(), 0usize);
        // SAFETY: a stream and a mode.
        unsafe { self.call("cuStreamBeginCapture_v2", &[stream, CAPTURE_GLOBALLY]) };
        let result = work();
        // SAFETY: that stream, and a place for the graph.
        unsafe { self.call("cuStreamEndCapture", &[stream, &raw mut graph as usize]) };
        result
    }
}
