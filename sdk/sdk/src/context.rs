//! The context of a call: memory, threads, kernels and reporting.

use crate::loans::Loans;
use rillet_abi as abi;
use rillet_base::ffi::c_string;
use rillet_base::{
    Access, Dtype, Error, ErrorKind, HeldAccess, Kernel, Map, Owner, Result, Tensor, Value, catch_panic, ensure,
};
use std::ffi::{CStr, c_void};
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::{Arc, OnceLock};

/// The host table.
#[derive(Clone, Copy)]
pub(crate) struct Host(pub &'static abi::Host);

impl Host {
    /// A named table of functions that the first release lacked.
    pub fn extension<T: abi::HostExtension>(self) -> Result<&'static T> {
        // SAFETY: a string; the result is null, or the table of that name, which lasts for ever.
        let table = unsafe { (self.0.extension)(T::NAME.as_ptr()).cast::<T>().as_ref() };
        table.ok_or_else(|| rillet_base::error!(Unsupported, "the plugin needs a later rillet, with {:?}", T::NAME))
    }

    /// # Safety
    /// `error` is null or from this host, and is not used again.
    pub unsafe fn check(self, error: *mut abi::Error) -> Result<()> {
        if error.is_null() {
            return Ok(());
        }
        // SAFETY: the caller's promise; the message is copied before the error is released.
        unsafe {
            let message = CStr::from_ptr((self.0.error_message)(error)).to_string_lossy().into_owned();
            let kind = ErrorKind::from_code((self.0.error_code)(error));
            (self.0.error_release)(error);
            Err(Error::new(kind, message))
        }
    }
}

/// Calls an entry of the host table and checks its error. It goes in an `unsafe` block.
macro_rules! host_call {
    ($host:expr, $table:ident::$entry:ident($($argument:expr),* $(,)?)) => {
        $host.extension::<rillet_abi::$table>().and_then(|table| $host.check((table.$entry)($($argument),*)))
    };
    ($host:expr, $entry:ident($($argument:expr),* $(,)?)) => {
        $host.check(($host.0.$entry)($($argument),*))
    };
}
pub(crate) use host_call;

/// Something that the host made, and the entry that releases it.
pub(crate) struct Held<T> {
    pub raw: *mut T,
    pub release: unsafe extern "C" fn(*mut T),
}

// SAFETY: the header lets any thread release these, and read those that we share.
unsafe impl<T> Send for Held<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Held<T> {}

impl<T> Drop for Held<T> {
    fn drop(&mut self) {
        // SAFETY: its own release, called once.
        unsafe { (self.release)(self.raw) }
    }
}

/// The stream and the arena of the current call.
pub struct Context {
    pub(crate) raw: *mut abi::Context,
    pub(crate) host: Host,
    public: abi::Context,
    pub(crate) loans: Loans,
}

/// A stage of the runtime's profile and a profiler's range, open until this drops.
pub struct Trace<'a>(&'a Context);

impl Context {
    /// The body of an entry that the core calls: no panic leaves it.
    ///
    /// # Safety
    /// `raw` is the context of the current call.
    pub(crate) unsafe fn guard(raw: *mut abi::Context, body: impl FnOnce(&Self) -> Result<()>) -> *mut abi::Error {
        // SAFETY: the caller's promise, and the host table lasts for ever.
        unsafe {
            let context = Self { raw, host: Host(&*(*raw).host), public: *raw, loans: Loans::default() };
            match catch_panic(|| body(&context)) {
                Ok(()) => null_mut(),
                Err(error) => (context.host.0.error_create)(error.kind as i32, c_string(&error.message).as_ptr()),
            }
        }
    }

    /// As `guard`, for an entry that cannot report: a panic gives `fallback`.
    ///
    /// # Safety
    /// As for `guard`.
    pub(crate) unsafe fn guard_or<T>(raw: *mut abi::Context, fallback: T, body: impl FnOnce(&Self) -> Result<T>) -> T {
        let mut value = fallback;
        // SAFETY: the caller's promise; the error is the host's.
        unsafe { ((*(*raw).host).error_release)(Self::guard(raw, |context| body(context).map(|made| value = made))) };
        value
    }

    /// For an operation that picks its CUDA kernel or its CPU code. For anything else, ask [`Self::capabilities`].
    pub fn is_cuda(&self) -> bool {
        self.public.device.kind == abi::DEVICE_CUDA
    }

    /// The type of activations.
    pub fn dtype(&self) -> Dtype {
        Dtype::from_abi(self.public.dtype).unwrap_or(Dtype::F32)
    }

    /// The GPU's number of SMs, or 0 on the CPU.
    pub fn multiprocessors(&self) -> usize {
        self.public.multiprocessors as usize
    }

    /// `10 * major + minor`, or 0 on the CPU, for looking up a kernel's tile shapes. For anything else, ask [`Self::capabilities`].
    pub fn compute_capability(&self) -> u32 {
        self.public.compute_capability
    }

    /// Whether the user wants this `abi::FP8_*` part in FP8.
    pub fn wants_fp8(&self, part: u32) -> bool {
        self.public.fp8_parts & part != 0
    }

    /// # Safety
    /// `data` is device memory for this shape. Either `buffer` keeps it alive and no other tensor writes it, or `buffer` is null
    /// and the caller makes the result a borrowed tensor.
    pub(crate) unsafe fn tensor(
        &self,
        buffer: *mut abi::Buffer,
        data: *mut c_void,
        dtype: Dtype,
        shape: &[usize],
    ) -> Tensor {
        let owner =
            (!buffer.is_null()).then(|| Arc::new(Held { raw: buffer, release: self.host.0.buffer_release }) as Owner);
        // SAFETY: the caller's promise.
        let tensor = unsafe { Tensor::from_raw(data.cast(), self.public.device, dtype, shape, owner) };
        if buffer.is_null() { tensor } else { tensor.locked() }
    }

    pub fn device(&self) -> abi::Device {
        self.public.device
    }

    /// Begins the checks of an operation whose tensors must all be on this device.
    pub fn access<'a>(&self) -> Access<'a> {
        Access::on(self.public.device)
    }

    fn allocate(&self, lifetime: u32, dtype: Dtype, shape: &[usize]) -> Result<Tensor> {
        let (bytes, mut buffer, mut data) = (Tensor::bytes_for(dtype, shape)?, null_mut(), null_mut());
        // SAFETY: places for the results, which are then that much memory and its owner.
        unsafe {
            host_call!(self.host, allocate(self.raw, bytes, lifetime, &mut buffer, &mut data))?;
            Ok(self.tensor(buffer, data, dtype, shape))
        }
    }

    /// Memory to keep, with no set content.
    pub fn owned(&self, dtype: Dtype, shape: &[usize]) -> Result<Tensor> {
        self.allocate(abi::MEMORY_OWNED, dtype, shape)
    }

    /// Zeros to keep.
    pub fn zeros(&self, dtype: Dtype, shape: &[usize]) -> Result<Tensor> {
        let tensor = self.owned(dtype, shape)?;
        self.zero(&tensor).map(|()| tensor)
    }

    /// Memory for this call, with no set content.
    pub fn scratch(&self, dtype: Dtype, shape: &[usize]) -> Result<Tensor> {
        self.allocate(abi::MEMORY_SCRATCH, dtype, shape)
    }

    /// Scratch of the activations' type.
    pub fn activations(&self, shape: &[usize]) -> Result<Tensor> {
        self.scratch(self.dtype(), shape)
    }

    /// What can still be allocated.
    pub fn available_bytes(&self) -> Result<usize> {
        let mut bytes = 0;
        // SAFETY: a place for the number.
        unsafe { host_call!(self.host, memory_available(self.raw, &mut bytes)) }.map(|()| bytes)
    }

    /// Copies with any strides, converting floats, within or between the host and the device.
    pub fn copy(&self, from: &Tensor, to: &Tensor) -> Result<()> {
        // SAFETY: the access has checked both tensors.
        let copy = || unsafe { host_call!(self.host, copy(self.raw, &from.to_abi(), &to.to_abi())) };
        Access::new().reads([from]).writes([to]).run(copy)
    }

    /// A dense copy on the device, to keep.
    pub fn keep(&self, from: &Tensor, dtype: Dtype) -> Result<Tensor> {
        let to = self.owned(dtype, from.shape())?;
        self.copy(from, &to).map(|()| to)
    }

    /// A dense copy on the device, for this call.
    pub fn stage(&self, from: &Tensor, dtype: Dtype) -> Result<Tensor> {
        let to = self.scratch(dtype, from.shape())?;
        self.copy(from, &to).map(|()| to)
    }

    /// A dense copy on the host. It waits for the device.
    pub fn to_host(&self, from: &Tensor, dtype: Dtype) -> Result<Tensor> {
        let to = Tensor::host_zeros(dtype, from.shape())?;
        self.copy(from, &to).map(|()| to)
    }

    pub fn zero(&self, tensor: &Tensor) -> Result<()> {
        // SAFETY: the access has checked the tensor.
        Access::new().writes([tensor]).run(|| unsafe { host_call!(self.host, zero(self.raw, &tensor.to_abi())) })
    }

    /// On CUDA the error comes from a later call.
    pub fn check_finite(&self, tensor: &Tensor, stage: &CStr) -> Result<()> {
        // SAFETY: a string, and a tensor that the access has checked.
        let check = || unsafe { host_call!(self.host, check_finite(self.raw, &tensor.to_abi(), stage.as_ptr())) };
        Access::new().reads([tensor]).run(check)
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the current context.
        unsafe { host_call!(self.host, wait(self.raw)) }
    }

    /// Cuts `0..count` into runs of `run`, and gives them to the runtime's threads. They share this thread's [`Access`].
    pub fn parallel_runs(&self, count: usize, run: usize, body: impl Fn(Range<usize>) + Sync) -> Result<()> {
        unsafe extern "C" fn call(user: *mut c_void, index: usize) {
            // SAFETY: `user` is the closure below, which outlives `parallel_for`.
            unsafe { (*user.cast::<&(dyn Fn(usize) + Sync)>())(index) }
        }
        let (run, fault, access) = (run.max(1), OnceLock::new(), HeldAccess::of_this_thread());
        let mut task: &(dyn Fn(usize) + Sync) = &|index| {
            let work = || {
                let first = index * run;
                // SAFETY: the calling thread waits in `parallel_for`, and `body` has no context with which to write.
                unsafe { access.enter(|| body(first..count.min(first.saturating_add(run)))) };
                Ok(())
            };
            if let Err(error) = catch_panic(work) {
                fault.get_or_init(|| error);
            }
        };
        // SAFETY: the closure is `Sync` and catches its panics.
        unsafe { (self.host.0.parallel_for)(self.raw, count.div_ceil(run), call, (&raw mut task).cast()) };
        fault.into_inner().map_or(Ok(()), Err)
    }

    /// # Safety
    /// The arguments are what the kernel takes, and keep it within their memory. Its tensors are on this device, and it writes
    /// only those that may be written; [`Self::access`] checks both.
    pub unsafe fn launch(&self, kernel: Kernel) -> Result<()> {
        // SAFETY: the caller's promise, and the source is static.
        kernel.with_abi(|launch| unsafe { host_call!(self.host, launch(self.raw, launch)) })
    }

    pub fn library_symbol(&self, library: &CStr, name: &str) -> Result<*mut c_void> {
        let mut symbol = null_mut();
        // SAFETY: two strings and a place for the result.
        unsafe {
            host_call!(self.host, library_symbol(self.raw, library.as_ptr(), c_string(name).as_ptr(), &mut symbol))
        }?;
        Ok(symbol)
    }

    pub fn library_handle(&self, library: &CStr) -> Result<*mut c_void> {
        let mut handle = null_mut();
        // SAFETY: a string and a place for the result.
        unsafe { host_call!(self.host, library_handle(self.raw, library.as_ptr(), &mut handle)) }?;
        Ok(handle)
    }

    /// Gives the core a result, which may hold no cache and no KV store.
    pub(crate) fn set_result(&self, result: &Map) -> Result<()> {
        let has_handle = result.leaves().any(|leaf| matches!(leaf, Value::Cache(_) | Value::Kv(_)));
        ensure!(!has_handle, Internal, "only saved state may hold a KV store, and no result may hold a cache");
        // SAFETY: it has no handle.
        unsafe { self.set_result_with_handles(result) }
    }

    /// # Safety
    /// Each handle in `result` is a KV store that lasts, unchanged, until the core's next call on the object.
    pub(crate) unsafe fn set_result_with_handles(&self, result: &Map) -> Result<()> {
        // SAFETY: the caller's promise, and the access has checked the tensors.
        let set = || result.with_abi(|map| unsafe { host_call!(self.host, set_result(self.raw, map)) });
        Access::new().reads(result.leaves().filter_map(Value::as_tensor)).run(set)
    }

    fn log(&self, level: i32, message: &str) {
        // SAFETY: a string.
        unsafe { (self.host.0.log)(self.raw, level, c_string(message).as_ptr()) }
    }

    pub fn warn(&self, message: &str) {
        self.log(abi::LOG_WARNING, message);
    }

    pub fn inform(&self, message: &str) {
        self.log(abi::LOG_INFO, message);
    }

    /// It fails when the caller has cancelled.
    pub fn progress(&self, stage: &str, done: usize, total: usize) -> Result<()> {
        // SAFETY: a string.
        unsafe { host_call!(self.host, progress(self.raw, c_string(stage).as_ptr(), done as u64, total as u64)) }
    }

    pub fn check_cancelled(&self) -> Result<()> {
        // SAFETY: the current context.
        unsafe { host_call!(self.host, check_cancelled(self.raw)) }
    }

    #[must_use]
    pub fn trace(&self, name: &CStr) -> Trace<'_> {
        // SAFETY: a string.
        unsafe { (self.host.0.trace_push)(self.raw, name.as_ptr()) };
        Trace(self)
    }
}

impl Drop for Trace<'_> {
    fn drop(&mut self) {
        // SAFETY: it closes the range that this opened.
        unsafe { (self.0.host.0.trace_pop)(self.0.raw) }
    }
}
