//! Kernels that have been compiled and loaded into a context.

use super::compiler::Compiler;
use super::features::Architecture;
use super::kernel_cache::KernelCache;
use super::{Shared, Stream, driver};
use crate::lock;
use cudarc::driver::sys::{self, CUfunction_attribute};
use rillet_base::{Result, ensure};
use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::path::PathBuf;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

struct Module {
    raw: Shared<sys::CUmodule>,
    /// Each entry point, with the dynamic shared memory that it is allowed so far.
    functions: HashMap<CString, (Function, u32)>,
}

/// One source with one set of options. Each has a lock of its own, so that several compile at once.
pub struct Variant {
    source: CString,
    options: String,
    module: Mutex<Option<Module>>,
}

pub struct Kernels {
    compiler: Compiler,
    cache: KernelCache,
    /// The most shared memory that a block can have.
    shared_bytes: usize,
    /// By their source's address, and then by their options.
    variants: Mutex<HashMap<usize, HashMap<String, Arc<Variant>>>>,
}

#[derive(Clone, Copy)]
pub struct Function(Shared<sys::CUfunction>);

impl Kernels {
    pub fn new(architecture: Architecture, cache: Option<PathBuf>) -> Result<Self> {
        let (compiler, shared_bytes) = (Compiler::new(architecture)?, architecture.features().shared_bytes);
        Ok(Self { compiler, cache: KernelCache(cache), shared_bytes, variants: Mutex::default() })
    }

    /// The variant of `source` with these options, which may not be compiled yet, and whether this call added it.
    pub fn variant(&self, source: &CStr, options: &str) -> (Arc<Variant>, bool) {
        let mut all = lock(&self.variants);
        let of_source = all.entry(source.as_ptr() as usize).or_default();
        if let Some(known) = of_source.get(options) {
            return (known.clone(), false);
        }
        let new = Arc::new(Variant { source: source.into(), options: options.into(), module: Mutex::default() });
        of_source.insert(options.into(), new.clone());
        (new, true)
    }

    /// Compiles and loads a variant ahead of its first launch, unless another thread is at it. That launch reports any error.
    pub fn prepare(&self, variant: &Variant) {
        if let Ok(mut module) = variant.module.try_lock()
            && module.is_none()
        {
            *module = self.load(variant).ok();
        }
    }

    pub fn function(&self, source: &CStr, entry: &CStr, options: &str, shared_bytes: u32) -> Result<Function> {
        let (variant, _) = self.variant(source, options);
        let mut slot = lock(&variant.module);
        let module = match &mut *slot {
            Some(module) => module,
            empty => {
                empty.insert(self.load(&variant).map_err(|error| error.within(format!("kernel {entry:?} {options}")))?)
            }
        };
        if !module.functions.contains_key(entry) {
            let mut raw = null_mut();
            // SAFETY: a loaded module, and a place for the function.
            unsafe { driver!(cuModuleGetFunction(&mut raw, module.raw.0, entry.as_ptr())) }
                .map_err(|error| error.within(format!("kernel {entry:?}")))?;
            module.functions.insert(entry.to_owned(), (Function(Shared(raw)), 0));
        }
        let (function, allowed) = module.functions.get_mut(entry).expect("just inserted");
        if shared_bytes > *allowed {
            let (mut fixed, attribute) = (0, CUfunction_attribute::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
            // SAFETY: a loaded function, and a place for the result.
            unsafe { driver!(cuFuncGetAttribute(&mut fixed, attribute, function.0.0)) }?;
            let (needed, most) = (fixed as usize + shared_bytes as usize, self.shared_bytes);
            ensure!(
                needed <= most,
                Unsupported,
                "kernel {entry:?} needs {needed} bytes of shared memory, and this GPU has {most}"
            );
            let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: a loaded function.
            unsafe { driver!(cuFuncSetAttribute(function.0.0, limit, shared_bytes as i32)) }?;
            *allowed = shared_bytes;
        }
        Ok(*function)
    }

    fn load(&self, Variant { source, options, .. }: &Variant) -> Result<Module> {
        let key = [self.compiler.identity.as_bytes(), options.as_bytes(), source.to_bytes()].join(&0);
        let binary = self.cache.get_or_compile(&key, || self.compiler.compile(source, options))?;
        let mut raw = null_mut();
        // SAFETY: a whole cubin, which the driver copies.
        unsafe { driver!(cuModuleLoadData(&mut raw, binary.as_ptr().cast())) }?;
        Ok(Module { raw: Shared(raw), functions: HashMap::new() })
    }

    pub fn unload(&self) {
        let variants = std::mem::take(&mut *lock(&self.variants)).into_values().flat_map(HashMap::into_values);
        for module in variants.filter_map(|variant| lock(&variant.module).take()) {
            // SAFETY: every stream has gone by the time the GPU is dropped.
            unsafe { sys::cuModuleUnload(module.raw.0) };
        }
    }
}

/// A kernel, its shape and its arguments.
pub struct Launch(pub(super) sys::CUDA_KERNEL_NODE_PARAMS);

impl Launch {
    pub fn new(function: Function, raw: &rillet_abi::Launch) -> Self {
        let rillet_abi::Launch { grid, block, shared_bytes, arguments, .. } = *raw;
        Self(sys::CUDA_KERNEL_NODE_PARAMS {
            func: function.0.0,
            gridDimX: grid[0],
            gridDimY: grid[1],
            gridDimZ: grid[2],
            blockDimX: block[0],
            blockDimY: block[1],
            blockDimZ: block[2],
            sharedMemBytes: shared_bytes,
            kernelParams: arguments,
            extra: null_mut(),
            kern: null_mut(),
            ctx: null_mut(),
        })
    }

    /// # Safety
    /// The arguments are what the kernel takes, and keep it within their memory.
    pub unsafe fn start(&self, stream: &Stream) -> Result<()> {
        let Self(launch) = self;
        // SAFETY: the caller's promise.
        unsafe {
            driver!(cuLaunchKernel(
                launch.func,
                launch.gridDimX,
                launch.gridDimY,
                launch.gridDimZ,
                launch.blockDimX,
                launch.blockDimY,
                launch.blockDimZ,
                launch.sharedMemBytes,
                stream.raw.0,
                launch.kernelParams,
                null_mut()
            ))
        }
    }
}
