//! Devices, and the queues through which work reaches them. Every operation is checked here and then goes to `cpu` or
//! to `cuda`.

mod accounts;
mod arena;
pub mod cpu;
pub mod cuda;
mod memory;
mod offload;
mod pixels;
mod requests;

pub use accounts::{Account, Accounts, Reclaimable, Reservation};
pub use memory::Ledger;
pub use offload::{OffloadPool, Offloaded, Prefetch};
pub use pixels::Pixels;
pub use requests::{Convolution, Epilogue, GATED_RUN, INT8_BLOCK, Matmul, PixelFormat, Recipe};

pub use arena::Arena;
use cpu::Threads;
use rillet_abi as abi;
use rillet_base::{Dtype, ErrorKind, HOST, Owner, Result, Tensor, available_host_memory, ensure};
use std::sync::Arc;
use std::sync::atomic::Ordering;

/// One device, as all the objects of a runtime share it.
pub struct Device {
    pub threads: Threads,
    pub ledger: Arc<Ledger>,
    pub accounts: Accounts,
    pub offload: Arc<OffloadPool>,
    pub gpu: Option<Arc<cuda::Gpu>>,
}

impl Device {
    pub fn id(&self) -> abi::Device {
        self.gpu.as_ref().map_or(HOST, |gpu| abi::Device { kind: abi::DEVICE_CUDA, index: gpu.index })
    }

    /// The `abi::CAPABILITY_*` bits.
    pub fn capabilities(&self) -> u64 {
        let emulated = abi::CAPABILITY_FP8_CONVOLUTION | abi::CAPABILITY_WINOGRAD | abi::CAPABILITY_INT8_GROUPS;
        let Some(gpu) = &self.gpu else { return abi::CAPABILITY_HOST_MEMORY | emulated };
        let fp8 = if gpu.features.fp8_tensor_cores { abi::CAPABILITY_FP8_TENSOR_CORES } else { 0 };
        let hopper = if gpu.features.wgmma { abi::CAPABILITY_WGMMA | abi::CAPABILITY_FP8_CONVOLUTION } else { 0 };
        let winograd = if gpu.library_products { 0 } else { abi::CAPABILITY_WINOGRAD };
        let groups = if gpu.features.wgmma && !gpu.library_products { abi::CAPABILITY_INT8_GROUPS } else { 0 };
        abi::CAPABILITY_ASYNC_QUEUE | abi::CAPABILITY_GRAPHS | fp8 | hopper | winograd | groups
    }

    fn free_bytes(&self) -> Result<usize> {
        self.gpu.as_ref().map_or_else(|| Ok(available_host_memory()), |gpu| gpu.available_bytes())
    }

    pub fn available_bytes(&self) -> Result<usize> {
        let allowed = self
            .ledger
            .budget
            .map_or(usize::MAX, |budget| budget.saturating_sub(self.ledger.used.load(Ordering::Relaxed)));
        Ok(self.free_bytes()?.min(allowed).saturating_add(self.accounts.reclaimable_bytes(None)))
    }

    /// Makes the CUDA context current on this thread until the guard drops.
    pub fn bind(&self) -> Result<Option<cuda::Binding>> {
        self.gpu.as_ref().map(|gpu| gpu.bind()).transpose()
    }
}

/// A stream and its scratch arena. On the CPU, work is done by the time each call returns.
pub struct Queue {
    pub device: Arc<Device>,
    pub cuda: Option<cuda::Queue>,
    /// The account that its allocations are charged to.
    pub account: Arc<Account>,
    /// Set when the queue must never touch the caller's stream: in a dry run, and in the player, which orders its work by waiting.
    pub ignores_caller: bool,
    pub arena: Arena,
}

impl Queue {
    /// A queue for the runtime's own work, which belongs to no model.
    pub fn new(device: &Arc<Device>) -> Result<Self> {
        Self::charging(device, Arc::default())
    }

    pub fn charging(device: &Arc<Device>, account: Arc<Account>) -> Result<Self> {
        let cuda = device.gpu.as_ref().map(cuda::Queue::new).transpose()?;
        let ignores_caller = device.gpu.as_ref().is_some_and(|gpu| gpu.is_dry_run());
        Ok(Self { device: device.clone(), cuda, account, ignores_caller, arena: Arena::default() })
    }

    /// Memory that lasts as long as its owner.
    pub fn allocate(&self, bytes: usize) -> Result<(*mut u8, Owner)> {
        self.device.ledger.check_injected_failure()?;
        let attempt = || {
            let charge = self.device.ledger.charge(&self.account, bytes)?;
            match &self.cuda {
                Some(cuda) => cuda.allocate(charge),
                None => memory::allocate_host(charge),
            }
        };
        self.device.make_room_for(bytes)?;
        loop {
            match attempt() {
                Err(error) if error.kind == ErrorKind::OutOfMemory && self.device.accounts.reclaim() => {}
                outcome => return outcome,
            }
        }
    }

    pub fn allocate_scratch(&self, bytes: usize) -> Result<(*mut u8, Owner)> {
        self.device.ledger.check_injected_failure()?;
        self.arena.take(bytes, |bytes| self.allocate(bytes))
    }

    /// Whether its device is only a stand-in, whose memory holds nothing.
    pub fn is_dry_run(&self) -> bool {
        self.device.gpu.as_ref().is_some_and(|gpu| gpu.is_dry_run())
    }

    pub fn release_scratch(&self) {
        self.arena.release();
    }

    pub fn holds_scratch(&self) -> bool {
        self.arena.in_use()
    }

    pub fn owned(&self, dtype: Dtype, shape: &[usize]) -> Result<Tensor> {
        Ok(self.tensor_over(self.allocate(Tensor::bytes_for(dtype, shape)?)?, dtype, shape))
    }

    pub fn scratch(&self, dtype: Dtype, shape: &[usize]) -> Result<Tensor> {
        Ok(self.tensor_over(self.allocate_scratch(Tensor::bytes_for(dtype, shape)?)?, dtype, shape))
    }

    fn tensor_over(&self, (data, owner): (*mut u8, Owner), dtype: Dtype, shape: &[usize]) -> Tensor {
        // SAFETY: both callers have just allocated this many bytes on this device.
        unsafe { Tensor::from_raw(data, self.device.id(), dtype, shape, Some(owner)) }
    }

    /// Refuses tensors that a kernel of this device could not read.
    pub fn check_resident<'a>(&self, tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
        let here = self.device.id();
        let stray = tensors.into_iter().find(|tensor| tensor.device() != here);
        ensure!(stray.is_none(), InvalidArgument, "the tensor {stray:?} is not on the runtime's device");
        Ok(())
    }

    pub fn copy(&self, from: &Tensor, to: &Tensor) -> Result<()> {
        let convertible = from.dtype() == to.dtype() || (from.dtype().is_float() && to.dtype().is_float());
        ensure!(from.shape() == to.shape() && convertible, InvalidArgument, "cannot copy {from:?} to {to:?}");
        self.check_resident([from, to].into_iter().filter(|tensor| !tensor.on_host()))?;
        match &self.cuda {
            _ if from.elements() == 0 => Ok(()),
            Some(cuda) if !from.on_host() || !to.on_host() => cuda::copy(self, cuda, from, to),
            _ => {
                cpu::copy(&self.device.threads, from, to);
                Ok(())
            }
        }
    }

    /// Fills a dense tensor in pieces. `write` takes the index of a byte, and host memory for the bytes from there on.
    pub fn fill(&self, to: &Tensor, write: impl Fn(usize, &Tensor) -> Result<()>) -> Result<()> {
        assert!(to.is_dense());
        match &self.cuda {
            Some(cuda) if !to.on_host() => cuda::upload_pieces(cuda, to, write),
            _ => write(0, to),
        }
    }

    /// A dense copy in host memory.
    pub fn to_host(&self, tensor: &Tensor) -> Result<Tensor> {
        let host = Tensor::host_zeros(tensor.dtype(), tensor.shape())?;
        self.copy(tensor, &host)?;
        Ok(host)
    }

    pub fn zero(&self, tensor: &Tensor) -> Result<()> {
        self.check_resident([tensor])?;
        ensure!(tensor.is_dense(), InvalidArgument, "only a dense tensor can be cleared");
        match &self.cuda {
            _ if tensor.elements() == 0 => {}
            Some(cuda) => cuda.zero(tensor)?,
            // SAFETY: a dense host tensor has this many bytes.
            None => unsafe { tensor.data().write_bytes(0, tensor.bytes()) },
        }
        Ok(())
    }

    pub fn check_finite(&self, tensor: &Tensor, stage: &str) -> Result<()> {
        self.check_resident([tensor])?;
        ensure!(tensor.is_dense() && tensor.dtype().is_float(), InvalidArgument, "cannot check {tensor:?}");
        match &self.cuda {
            Some(cuda) => cuda.check_finite(tensor, stage),
            None => cpu::first_non_finite(tensor).map_or(Ok(()), |_| Err(requests::not_finite(stage))),
        }
    }

    /// Gives an error that the device has raised since the last look.
    pub fn raised(&self) -> Result<()> {
        self.cuda.as_ref().map_or(Ok(()), cuda::Queue::raised)
    }

    pub fn wait(&self) -> Result<()> {
        self.cuda.as_ref().map_or(Ok(()), cuda::Queue::wait)
    }

    pub fn is_idle(&self) -> Result<bool> {
        self.cuda.as_ref().map_or(Ok(true), |cuda| cuda.stream.is_idle())
    }

    /// Puts our later work behind what the caller's stream holds now.
    pub fn follow_caller(&self) -> Result<()> {
        self.cuda.as_ref().filter(|_| !self.ignores_caller).map_or(Ok(()), cuda::Queue::follow_caller)
    }

    /// Puts our later work behind what `other` holds now.
    pub fn follow(&self, other: &Self) -> Result<()> {
        self.cuda.as_ref().zip(other.cuda.as_ref()).map_or(Ok(()), |(own, other)| own.follow(other))
    }

    /// Puts the caller's later work behind what our stream holds now.
    pub fn lead_caller(&self) -> Result<()> {
        self.cuda.as_ref().filter(|_| !self.ignores_caller).map_or(Ok(()), cuda::Queue::lead_caller)
    }

    pub fn matmul(&self, request: &Matmul) -> Result<()> {
        self.check_resident([&request.a, &request.b, &request.out].into_iter().chain(request.epilogue.tensors()))?;
        request.validate()?;
        match &self.cuda {
            _ if request.out.elements() == 0 => {}
            Some(cuda) => cuda::matmul(self, cuda, request)?,
            None if request.out.dtype() == Dtype::I8 => self.matmul_then_quantize(request.clone())?,
            None => cpu::matmul(&self.device.threads, request),
        }
        Ok(())
    }

    /// As [`Self::matmul`], but an output of INT8 groups is written as bf16 first.
    fn matmul_then_quantize(&self, mut request: Matmul) -> Result<()> {
        let Some(scales) = request.epilogue.out_scales.take() else { return self.matmul(&request) };
        let wide = self.scratch(Dtype::Bf16, request.out.shape())?;
        let out = std::mem::replace(&mut request.out, wide);
        self.matmul(&request)?;
        self.quantize_groups(&request.out, &out, &scales)
    }

    pub fn convolve(&self, request: &Convolution) -> Result<()> {
        self.check_resident(
            request.inputs.iter().chain([&request.weight, &request.out]).chain(request.epilogue.tensors()),
        )?;
        request.validate()?;
        match &self.cuda {
            Some(cuda) => cuda::convolve(self, cuda, request)?,
            None => cpu::convolve(&self.device.threads, request),
        }
        Ok(())
    }

    /// Writes dense `[rows, width]` floats as FP8, with a scale for each row.
    pub fn quantize_rows(&self, from: &Tensor, to: &Tensor, scales: &Tensor) -> Result<()> {
        match &self.cuda {
            Some(cuda) => cuda.quantize_rows(from, to, scales)?,
            None => cpu::quantize_rows(&self.device.threads, from, to, scales),
        }
        Ok(())
    }

    /// Writes dense `[rows, width]` floats as INT8 groups, which `RILLET_INT8_BLOCK` defines.
    pub fn quantize_groups(&self, from: &Tensor, to: &Tensor, scales: &Tensor) -> Result<()> {
        match &self.cuda {
            Some(cuda) => cuda.quantize_groups(from, to, scales)?,
            None => cpu::quantize_groups(&self.device.threads, from, to, scales),
        }
        Ok(())
    }

    /// Fills a dense tensor with a recipe's values, from element `first` on.
    pub fn synthesize(&self, recipe: Recipe, first: usize, out: &Tensor) -> Result<()> {
        match &self.cuda {
            Some(cuda) if !out.on_host() => cuda.synthesize(recipe, first, out)?,
            _ => cpu::synthesize(&self.device.threads, recipe, first, out),
        }
        Ok(())
    }
}
