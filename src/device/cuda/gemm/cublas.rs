//! GEMMs on cuBLASLt, for the requests that our own kernels do not take.
//!
//! cuBLAS is column-major, so `out = a · bᵀ` is asked for as `outᵀ = b · aᵀ`.

use super::Candidate;
use super::epilogue::as_image;
use crate::device::cuda::libraries::CUBLAS_LT;
use crate::device::cuda::{Gpu, Queue, Shared, copy};
use crate::device::{self, Matmul};
use cudarc::cublaslt::sys::{
    cublasComputeType_t as Compute, cublasLtEpilogue_t as Epilogue, cublasLtMatmulAlgo_t as Algorithm,
    cublasLtMatmulDescAttributes_t as Setting, cublasLtMatmulHeuristicResult_t as Choice,
    cublasLtMatmulPreferenceAttributes_t as Preference, cudaDataType_t as DataType,
};
use rillet_base::{Dtype, ErrorKind, Lru, Result, Tensor, bail, ensure, function_table};
use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

pub(super) const FUSED: Candidate<Matmul> = Candidate { name: "cublasLt", supports: has_epilogue_for, run };
pub(super) const UNFUSED: Candidate<Matmul> =
    Candidate { name: "cublasLt-unfused", supports: |_, _| true, run: run_unfused };

type Raw = *mut c_void;

const NOT_SUPPORTED: i32 = 15;
const MAX_WORKSPACE: u64 = 32 << 20;
/// Prompts of ever new lengths would otherwise grow the table without end.
const MAX_PLANS: usize = 512;

function_table! {
    struct Api {
        fn cublasLtCreate(*mut Raw) -> i32;
        fn cublasLtDestroy(Raw) -> i32;
        fn cublasLtGetStatusString(i32) -> *const c_char;
        fn cublasLtMatmulDescCreate(*mut Raw, Compute, DataType) -> i32;
        fn cublasLtMatmulDescDestroy(Raw) -> i32;
        fn cublasLtMatmulDescSetAttribute(Raw, Setting, *const c_void, usize) -> i32;
        fn cublasLtMatrixLayoutCreate(*mut Raw, DataType, u64, u64, i64) -> i32;
        fn cublasLtMatrixLayoutDestroy(Raw) -> i32;
        fn cublasLtMatmulPreferenceCreate(*mut Raw) -> i32;
        fn cublasLtMatmulPreferenceDestroy(Raw) -> i32;
        fn cublasLtMatmulPreferenceSetAttribute(Raw, Preference, *const c_void, usize) -> i32;
        fn cublasLtMatmulAlgoGetHeuristic(Raw, Raw, Raw, Raw, Raw, Raw, Raw, i32, *mut Choice, *mut i32) -> i32;
        fn cublasLtMatmul(Raw, Raw, *const f32, Raw, Raw, Raw, Raw, *const f32, Raw, Raw, Raw, Raw, *const Algorithm, Raw, usize, Raw) -> i32;
    }
}

/// Something that cuBLASLt made, and the function that destroys it.
struct Owned(Shared<Raw>, unsafe extern "C" fn(Raw) -> i32);

impl Owned {
    fn raw(&self) -> Raw {
        self.0.0
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: its own destructor, called once.
        unsafe { (self.1)(self.raw()) };
    }
}

pub struct Cublas {
    api: Api,
    handle: Owned,
}

impl Api {
    fn check(&self, status: i32) -> Result<()> {
        // SAFETY: it gives a static string for any status.
        let text = || unsafe { CStr::from_ptr((self.cublasLtGetStatusString)(status)) }.to_string_lossy();
        ensure!(status != NOT_SUPPORTED, Unsupported, "cuBLASLt: {}", text());
        ensure!(status == 0, Device, "cuBLASLt: {}", text());
        Ok(())
    }

    fn create(&self, create: impl FnOnce(*mut Raw) -> i32, destroy: unsafe extern "C" fn(Raw) -> i32) -> Result<Owned> {
        let mut raw = null_mut();
        self.check(create(&mut raw))?;
        Ok(Owned(Shared(raw), destroy))
    }

    fn set<T>(&self, description: &Owned, setting: Setting, value: T) -> Result<()> {
        let (data, size) = ((&raw const value).cast(), size_of::<T>());
        // SAFETY: cuBLASLt reads `size` bytes, and refuses a size that is not the setting's.
        self.check(unsafe { (self.cublasLtMatmulDescSetAttribute)(description.raw(), setting, data, size) })
    }

    fn prefer<T>(&self, preferences: &Owned, preference: Preference, value: T) -> Result<()> {
        let (data, size) = ((&raw const value).cast(), size_of::<T>());
        // SAFETY: as in `set`.
        self.check(unsafe { (self.cublasLtMatmulPreferenceSetAttribute)(preferences.raw(), preference, data, size) })
    }
}

impl Gpu {
    fn cublas(&self) -> Result<&Cublas> {
        // A dry run starts the real GPU's library, and plans with it.
        if let Some(dry_run) = &self.dry_run {
            return dry_run.real.cublas();
        }
        // SAFETY: the symbols are cuBLASLt's, and `create` passes a place for the handle.
        let open = || unsafe {
            let api = Api::resolve(|name| CUBLAS_LT.symbol(name))?;
            Ok(Cublas { api, handle: api.create(|raw| (api.cublasLtCreate)(raw), api.cublasLtDestroy)? })
        };
        self.cublas.get_or_init(open).as_ref().map_err(Clone::clone)
    }

    pub fn cublas_handle(&self) -> Result<Raw> {
        Ok(self.cublas()?.handle.raw())
    }
}

/// A matrix as cuBLAS sees it: its dense axis is its rows.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Layout {
    dtype: Dtype,
    rows: usize,
    columns: usize,
    leading: usize,
    alignment: u32,
}

impl Layout {
    fn of(matrix: &Tensor) -> Self {
        let [columns, rows] = matrix.dims();
        let leading = if columns == 1 { rows } else { matrix.strides()[0] as usize };
        let alignment = 1 << (matrix.data().addr() | (leading * matrix.dtype().size()) | 16).trailing_zeros();
        Self { dtype: matrix.dtype(), rows, columns, leading, alignment }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct PlanKey {
    /// The layouts of `b`, `a` and `out`.
    layouts: [Layout; 3],
    transpose_b: bool,
    epilogue: Epilogue,
}

struct GemmPlan {
    description: Owned,
    layouts: [Owned; 3],
    choice: Choice,
}

pub struct PlanCache(Lru<PlanKey, Arc<GemmPlan>>);

impl Default for PlanCache {
    fn default() -> Self {
        Self(Lru::new(MAX_PLANS))
    }
}

fn plan(Cublas { api, handle }: &Cublas, key: &PlanKey) -> Result<GemmPlan> {
    let layout = |index: usize| {
        let Layout { dtype, rows, columns, leading, .. } = key.layouts[index];
        let dtype = match dtype {
            Dtype::F32 => DataType::CUDA_R_32F,
            Dtype::Fp8 => DataType::CUDA_R_8F_E4M3,
            _ => DataType::CUDA_R_16BF,
        };
        // SAFETY: `create` passes a place for the layout.
        let create =
            |raw| unsafe { (api.cublasLtMatrixLayoutCreate)(raw, dtype, rows as u64, columns as u64, leading as i64) };
        api.create(create, api.cublasLtMatrixLayoutDestroy)
    };
    let layouts = [layout(0)?, layout(1)?, layout(2)?];
    // SAFETY: `create` passes a place for the description.
    let describe =
        |raw| unsafe { (api.cublasLtMatmulDescCreate)(raw, Compute::CUBLAS_COMPUTE_32F, DataType::CUDA_R_32F) };
    let description = api.create(describe, api.cublasLtMatmulDescDestroy)?;
    api.set(&description, Setting::CUBLASLT_MATMUL_DESC_TRANSA, i32::from(key.transpose_b))?;
    api.set(&description, Setting::CUBLASLT_MATMUL_DESC_EPILOGUE, key.epilogue)?;

    // SAFETY: as above.
    let preferences =
        api.create(|raw| unsafe { (api.cublasLtMatmulPreferenceCreate)(raw) }, api.cublasLtMatmulPreferenceDestroy)?;
    let [b, a, out] = key.layouts.map(|layout| layout.alignment);
    api.prefer(&preferences, Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, MAX_WORKSPACE)?;
    api.prefer(&preferences, Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, b)?;
    api.prefer(&preferences, Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, a)?;
    api.prefer(&preferences, Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, out)?;
    api.prefer(&preferences, Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, out)?;
    // Split-K partial sums must be added in f32, and in a fixed order.
    let in_f32 = cudarc::cublaslt::sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
    api.prefer(&preferences, Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, in_f32)?;

    let ([b, a, out], mut found) = (layouts.each_ref().map(Owned::raw), 0);
    // SAFETY: all zeros is a valid `Choice`, and there is room for the one asked for.
    let choice = unsafe {
        let mut choice: Choice = std::mem::zeroed();
        let heuristic = api.cublasLtMatmulAlgoGetHeuristic;
        api.check(heuristic(
            handle.raw(),
            description.raw(),
            b,
            a,
            out,
            out,
            preferences.raw(),
            1,
            &mut choice,
            &mut found,
        ))?;
        choice
    };
    ensure!(found > 0, Unsupported, "cuBLASLt has no kernel for this GEMM");
    Ok(GemmPlan { description, layouts, choice })
}

/// cuBLASLt has no SwiGLU, its GELU is not accurate enough for f32, and it has FP8 row scales only on some GPUs.
fn has_epilogue_for(_: &Gpu, Matmul { b, out, epilogue, .. }: &Matmul) -> bool {
    !(b.dtype().is_quantized() || epilogue.gated || (epilogue.gelu && out.dtype() == Dtype::F32))
}

/// A plain GEMM, and then our epilogue kernel. INT8 operands, and FP8 ones that cuBLASLt cannot take, are
/// widened, which is exact.
fn run_unfused(queue: &device::Queue, cuda: &Queue, Matmul { a, b, out, epilogue, .. }: &Matmul) -> Result<()> {
    // INT8 is chosen for its accuracy, so its sums are not rounded before the epilogue.
    let is_exact = out.dtype() == Dtype::F32 || b.dtype() == Dtype::I8;
    let acc = queue.scratch(if is_exact { Dtype::F32 } else { Dtype::Bf16 }, &[a.shape()[0], b.shape()[0]])?;
    let regular = |x: &Tensor| x.is_dense_from(1) && x.is_aligned(16) && x.shape()[1].is_multiple_of(16);
    let native =
        a.dtype() == Dtype::Fp8 && cuda.gpu().features.fp8_tensor_cores && [a, b, &acc].into_iter().all(regular);
    let widened = |x: &Tensor| {
        if !x.dtype().is_quantized() {
            return Ok(x.clone());
        }
        let wide = queue.scratch(if a.dtype() == Dtype::F32 { Dtype::F32 } else { Dtype::Bf16 }, x.shape())?;
        copy(queue, cuda, x, &wide).map(|()| wide)
    };
    let multiply =
        |a, b| run(queue, cuda, &Matmul { a, b, out: acc.clone(), epilogue: Default::default(), constant_b: false });
    // Which FP8 shapes cuBLASLt has kernels for depends on the card and on its version.
    match native.then(|| multiply(a.clone(), b.clone())) {
        Some(Err(error)) if error.kind != ErrorKind::Unsupported => return Err(error),
        Some(Ok(())) => {}
        _ => multiply(widened(a)?, widened(b)?)?,
    }
    epilogue.apply(cuda, &as_image(&acc), &as_image(out))
}

fn run(queue: &device::Queue, cuda: &Queue, request: &Matmul) -> Result<()> {
    let Matmul { a, b, out, epilogue: device::Epilogue { bias, gelu, accumulate, .. }, .. } = request;
    match (a.dtype(), out.dtype()) {
        (Dtype::F32, Dtype::F32) | (Dtype::Bf16 | Dtype::Fp8, Dtype::Bf16 | Dtype::F32) if a.dtype() == b.dtype() => {}
        _ => bail!(Unsupported, "CUDA cannot multiply {a:?} and {b:?} into {out:?}"),
    }
    let transpose_b = b.is_dense_from(1);
    let b = if transpose_b { b.clone() } else { b.permute(&[1, 0]) };
    let epilogue = match (bias.is_some(), gelu) {
        (false, false) => Epilogue::CUBLASLT_EPILOGUE_DEFAULT,
        (true, false) => Epilogue::CUBLASLT_EPILOGUE_BIAS,
        (false, true) => Epilogue::CUBLASLT_EPILOGUE_GELU,
        (true, true) => Epilogue::CUBLASLT_EPILOGUE_GELU_BIAS,
    };
    let key = PlanKey { layouts: [&b, a, out].map(Layout::of), transpose_b, epilogue };

    let PlanCache(plans) = &mut *cuda.matmuls.borrow_mut();
    let plan = match plans.get(&key) {
        Some(plan) => plan.clone(),
        None => {
            let plan =
                Arc::new(plan(cuda.gpu().cublas()?, &key).map_err(|error| error.within(format!("{a:?} by {b:?}")))?);
            plans.insert(key, plan.clone());
            plan
        }
    };
    // The epilogue reads the bias in 16-byte pieces.
    let bias = match bias {
        Some(bias) if !bias.is_aligned(16) => {
            let aligned = queue.scratch(bias.dtype(), bias.shape())?;
            queue.copy(bias, &aligned)?;
            Some(aligned)
        }
        other => other.clone(),
    };
    let workspace = queue.scratch(Dtype::U8, &[plan.choice.workspaceSize])?;
    let (bias, kept) = (bias.as_ref().map(|bias| Shared(bias.data())), f32::from(*accumulate));
    let operands = [&b, a, out, &workspace].map(|tensor| Shared(tensor.data().cast::<c_void>()));
    cuda.call(move |stream| {
        let (Cublas { api, handle }, GemmPlan { description, layouts, choice }) = (stream.gpu.cublas()?, &*plan);
        if let Some(bias) = bias {
            api.set(description, Setting::CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.0)?;
        }
        let ([b, a, out, workspace], [b_layout, a_layout, out_layout]) =
            (operands.map(|x| x.0), layouts.each_ref().map(Owned::raw));
        // SAFETY: the layouts were made from these tensors' shapes and strides, and the workspace is as large as asked.
        api.check(unsafe {
            (api.cublasLtMatmul)(
                handle.raw(),
                description.raw(),
                &1.0,
                b,
                b_layout,
                a,
                a_layout,
                &kept,
                out,
                out_layout,
                out,
                out_layout,
                &choice.algo,
                workspace,
                choice.workspaceSize,
                stream.raw.0.cast(),
            )
        })
    })
}
