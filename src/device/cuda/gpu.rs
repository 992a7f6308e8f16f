//! One GPU: its context, its memory pools, and the caches that its streams share.

use super::dry_run::DryRun;
use super::features::Architecture;
use super::gemm::{cublas, cudnn};
use super::kernels::Kernels;
use super::memory::{DevicePools, PinnedPool};
use super::{Shared, driver, libraries};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUstreamCaptureMode as CaptureMode};
use rillet_base::{Error, Map, Result, TensorMaps, available_host_memory, bail, ensure, error};
use rillet_kernels::architecture::Features;
use std::ffi::CStr;
use std::marker::PhantomData;
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, OnceLock};

pub struct GpuSettings<'a> {
    /// An index or a UUID; none for the first device, or that of `context`.
    pub which: Option<&'a str>,
    pub context: Option<usize>,
    pub caller_stream: usize,
    pub priority: i32,
    pub library_products: bool,
    /// The compute capability of a lesser card, whose code is to run.
    pub act_as: Option<u32>,
    pub kernel_cache: Option<PathBuf>,
}

pub struct Gpu {
    pub index: i32,
    pub compute_capability: u32,
    pub features: Features,
    pub multiprocessors: usize,
    /// Present when the core's GEMM kernels for Hopper are to be used.
    pub(super) tensor_maps: Option<TensorMaps>,
    pub(in crate::device) library_products: bool,
    /// Whether graphs can use programmatic dependent launch, which also needs CUDA 12.3.
    pub(super) overlaps_kernels: bool,
    pub(super) priority: i32,
    pub(super) caller_stream: Shared<sys::CUstream>,
    pub pools: DevicePools,
    pub(super) pinned: PinnedPool,
    /// The error that stopped the ranks. Once it is set, the results of their collectives are missing.
    pub broken: Arc<OnceLock<Error>>,
    pub(super) kernels: Arc<Kernels>,
    /// Whether the GPU and the host have one memory between them, as on DGX Spark.
    pub(in crate::device) is_integrated: bool,
    /// Present if this is only a stand-in for a GPU.
    pub(super) dry_run: Option<DryRun>,
    pub(super) cublas: OnceLock<Result<cublas::Cublas>>,
    pub(super) convolutions: cudnn::PlanCache,
    /// cuDNN handles that no queue is using. They are reused because destroying one waits for the whole device.
    pub(super) idle_cudnn: Mutex<Vec<cudnn::Handle>>,
    /// This field is last, so that the context is released after everything that lives in it.
    context: Context,
}

struct Context {
    raw: Shared<sys::CUcontext>,
    /// The device whose primary context this is, unless it is the caller's own.
    primary_of: Option<sys::CUdevice>,
}

/// While this lives, a context is current on this thread; then the caller's is again.
pub struct Binding {
    callers_mode: CaptureMode,
    _this_thread: PhantomData<*const ()>,
}

/// In any other mode, waiting for a stream or allocating would ruin a graph that the host is capturing meanwhile.
const OWN_MODE: CaptureMode = CaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;

impl Context {
    fn bind(&self) -> Result<Binding> {
        // SAFETY: the context is retained, or the caller keeps it alive as `rillet.h` requires.
        unsafe { driver!(cuCtxPushCurrent_v2(self.raw.0)) }?;
        let mut binding = Binding { callers_mode: OWN_MODE, _this_thread: PhantomData };
        // SAFETY: it swaps a valid mode with this thread's.
        unsafe { driver!(cuThreadExchangeStreamCaptureMode(&mut binding.callers_mode)) }.map(|()| binding)
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        // SAFETY: it undoes the calls that made this binding, on the same thread.
        unsafe {
            if self.callers_mode != OWN_MODE {
                sys::cuThreadExchangeStreamCaptureMode(&mut self.callers_mode);
            }
            sys::cuCtxPopCurrent_v2(&mut null_mut());
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if let Some(device) = self.primary_of {
            // SAFETY: it undoes our one retain.
            unsafe { sys::cuDevicePrimaryCtxRelease_v2(device) };
        }
    }
}

/// Starts the driver, and gives the number of devices.
fn start() -> Result<i32> {
    libraries::DRIVER.symbol("cuInit")?;
    let version = libraries::driver_version().unwrap_or(0);
    // cudarc panics on a missing function; those that are newer than 12.0 are guarded where they are used.
    ensure!(version >= 12000, Unsupported, "the NVIDIA driver is too old for CUDA 12; install 525 or later");
    let mut count = 0;
    // SAFETY: the driver is loaded, and `count` is a place for the result.
    unsafe {
        driver!(cuInit(0))?;
        driver!(cuDeviceGetCount(&mut count))?;
    }
    Ok(count)
}

fn attribute(index: i32, attribute: Attribute) -> Result<u32> {
    let mut value = 0;
    // SAFETY: a query with a place for its result. A device's handle is its index.
    unsafe { driver!(cuDeviceGetAttribute(&mut value, attribute, index)) }.map(|()| value as u32)
}

fn compute_capability(index: i32) -> Result<u32> {
    let major = attribute(index, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    Ok(10 * major + attribute(index, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
}

fn describe_device(index: i32) -> Result<Map> {
    let (mut name, mut uuid, mut memory) = ([0u8; 256], sys::CUuuid { bytes: [0; 16] }, 0);
    // SAFETY: queries with places for their results; the name's last byte stays NUL.
    unsafe {
        driver!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, index))?;
        driver!(cuDeviceGetUuid_v2(&mut uuid, index))?;
        driver!(cuDeviceTotalMem_v2(&mut memory, index))?;
    }
    let hex: String = uuid.bytes.iter().map(|byte| format!("{:02x}", *byte as u8)).collect();
    Ok(Map::new()
        .with("device", format!("cuda:{index}"))
        .with("name", CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
        .with("uuid", format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]))
        .with("memory_bytes", memory)
        .with("compute_capability", compute_capability(index)? as usize))
}

pub(super) fn compute_capabilities() -> Result<Vec<u32>> {
    (0..start()?).map(compute_capability).collect()
}

pub fn list_devices() -> Result<Vec<Map>> {
    (0..start()?).map(describe_device).collect()
}

fn find_device(which: &str) -> Result<i32> {
    let devices = list_devices()?;
    let named = |device: &Map| device.text("uuid").is_some_and(|uuid| uuid.eq_ignore_ascii_case(which));
    let index = which.parse().ok().or_else(|| devices.iter().position(named));
    let missing = || error!(NotFound, "there is no CUDA device `{which}`; the driver sees {}", devices.len());
    index.filter(|index| *index < devices.len()).map(|index| index as i32).ok_or_else(missing)
}

impl Gpu {
    pub fn open(settings: GpuSettings) -> Result<Self> {
        start()?;
        let (context, index) = match settings.context {
            Some(address) => {
                let (context, mut index) = (Context { raw: Shared(address as _), primary_of: None }, 0);
                let _bound = context.bind()?;
                // SAFETY: a context is current.
                unsafe { driver!(cuCtxGetDevice(&mut index)) }?;
                if settings.which.map(find_device).transpose()?.is_some_and(|asked| asked != index) {
                    bail!(InvalidArgument, "`cuda_context` is on device {index}, which is not `device`");
                }
                (context, index)
            }
            None => {
                let (index, mut raw) = (find_device(settings.which.unwrap_or("0"))?, null_mut());
                // SAFETY: a valid device; `Context` releases it.
                unsafe { driver!(cuDevicePrimaryCtxRetain(&mut raw, index)) }?;
                (Context { raw: Shared(raw), primary_of: Some(index) }, index)
            }
        };
        let architecture = Architecture::new(compute_capability(index)?, settings.act_as)?;
        // Every model needs these, so their absence is reported now and not in the middle of a load.
        libraries::CUBLAS_LT.symbol("cublasLtMatmul")?;
        let kernels = Kernels::new(architecture, settings.kernel_cache)?;
        let multiprocessors = attribute(index, Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        // SAFETY: the symbol is the driver's.
        let resolve = || unsafe { TensorMaps::resolve(|name| libraries::DRIVER.symbol(name)) };
        let features = architecture.features();
        let tensor_maps = (features.wgmma && !settings.library_products).then(resolve).transpose()?;
        let has_pools = attribute(index, Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0;
        let _bound = context.bind()?;
        Ok(Self {
            index,
            compute_capability: architecture.compute_capability,
            features,
            multiprocessors,
            tensor_maps,
            priority: settings.priority,
            library_products: settings.library_products,
            overlaps_kernels: features.dependent_launch && libraries::driver_version() >= Some(12030),
            caller_stream: Shared(settings.caller_stream as _),
            pools: if has_pools { DevicePools::new(index)? } else { DevicePools::NONE },
            pinned: PinnedPool::default(),
            broken: Arc::default(),
            kernels: kernels.into(),
            is_integrated: attribute(index, Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0,
            dry_run: None,
            cublas: OnceLock::new(),
            convolutions: Default::default(),
            idle_cudnn: Mutex::default(),
            context,
        })
    }

    pub(super) fn stand_in(&self, dry_run: DryRun) -> Self {
        Self {
            pools: DevicePools::NONE,
            pinned: PinnedPool::default(),
            broken: Arc::default(),
            kernels: self.kernels.clone(),
            dry_run: Some(dry_run),
            cublas: OnceLock::new(),
            convolutions: Default::default(),
            idle_cudnn: Mutex::default(),
            context: Context { raw: self.context.raw, primary_of: None },
            ..*self
        }
    }

    pub fn is_dry_run(&self) -> bool {
        self.dry_run.is_some()
    }

    pub fn bind(&self) -> Result<Binding> {
        self.context.bind()
    }

    /// A `CUstream` of the host program's, unless it is the one that the runtime was given.
    pub fn other_stream(&self, address: usize) -> Option<Shared<sys::CUstream>> {
        // NULL and `CU_STREAM_LEGACY`, which is 1, both name the default stream.
        (address.max(1) != self.caller_stream.0.addr().max(1)).then_some(Shared(address as sys::CUstream))
    }

    /// Waits for every stream of the context, the host program's too.
    pub fn wait_for_all(&self) -> Result<()> {
        let _bound = self.bind()?;
        // SAFETY: the context is current.
        unsafe { driver!(cuCtxSynchronize()) }
    }

    /// The device's free bytes and total bytes.
    fn memory(&self) -> Result<[usize; 2]> {
        let (_bound, mut free, mut total) = (self.bind()?, 0, 0);
        // SAFETY: a context is current.
        unsafe { driver!(cuMemGetInfo_v2(&mut free, &mut total)) }?;
        if self.is_dry_run() {
            free = total;
        } else if self.is_integrated {
            // On an integrated GPU, CUDA counts the page cache as used, though the system gives it up on demand.
            free = available_host_memory().min(total);
        }
        Ok([free, total])
    }

    pub fn available_bytes(&self) -> Result<usize> {
        self.pools.trim()?;
        Ok(self.memory()?[0])
    }

    /// The device, and how much of its memory is taken by this process and any other.
    pub fn describe(&self) -> Result<Map> {
        let [free, total] = self.memory()?;
        Ok(describe_device(self.index)?
            .with("memory_taken_bytes", total - free)
            .with("pool_bytes", self.pools.bytes()?)
            .with("pool_peak_bytes", self.pools.peak_bytes()?))
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        let _bound = self.bind();
        self.convolutions.clear();
        crate::lock(&self.idle_cudnn).clear();
        self.cublas.take();
        if !self.is_dry_run() {
            self.kernels.unload();
        }
        self.pinned.free_all();
        // SAFETY: every allocation holds this GPU, so all have been freed or queued to be.
        unsafe { self.pools.destroy() };
    }
}
