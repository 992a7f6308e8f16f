//! cuDNN's backend API, as far as one-operation graphs need it. The core uses it for convolution and the
//! `attention-cudnn` plugin for attention; each resolves the symbols in the process's one cuDNN.

pub use cudarc::cudnn::sys::{cudnnBackendAttributeName_t as Name, cudnnBackendDescriptorType_t as Kind};

use cudarc::cudnn::sys::cudnnBackendAttributeType_t as Type;
use cudarc::cudnn::sys::{cudnnBackendHeurMode_t, cudnnBackendNumericalNote_t as Note, cudnnDataType_t};
use rillet_base::{Dtype, Result, bail, function_table};
use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;

type Raw = *mut c_void;

/// Memory plans leave room for this much. Some engines ask for gigabytes, where the next one needs none.
const MAX_WORKSPACE: i64 = 128 << 20;

function_table! {
    pub struct Cudnn {
        fn cudnnGetVersion() -> usize;
        fn cudnnGetErrorString(i32) -> *const c_char;
        fn cudnnCreate(*mut Raw) -> i32;
        fn cudnnDestroy(Raw) -> i32;
        fn cudnnSetStream(Raw, Raw) -> i32;
        fn cudnnBackendCreateDescriptor(Kind, *mut Raw) -> i32;
        fn cudnnBackendDestroyDescriptor(Raw) -> i32;
        fn cudnnBackendSetAttribute(Raw, Name, Type, i64, *const c_void) -> i32;
        fn cudnnBackendGetAttribute(Raw, Name, Type, i64, *mut i64, *mut c_void) -> i32;
        fn cudnnBackendFinalize(Raw) -> i32;
        fn cudnnBackendExecute(Raw, Raw, Raw) -> i32;
    }
}

/// A descriptor's attribute.
pub enum Attribute<'a> {
    Ints(&'a [i64]),
    Float(f32),
    Flag(bool),
    DataType(Dtype),
    CrossCorrelation,
    Descriptor(&'a Descriptor),
    Handle(Raw),
    Pointers(&'a [Raw]),
    Heuristics(cudnnBackendHeurMode_t),
}

pub struct Descriptor {
    api: Cudnn,
    raw: Raw,
}

// SAFETY: a descriptor is heap memory that cuDNN ties to no thread.
unsafe impl Send for Descriptor {}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: created by this library, and destroyed once.
        unsafe { (self.api.cudnnBackendDestroyDescriptor)(self.raw) };
    }
}

/// An operation, compiled.
pub struct Plan {
    plan: Descriptor,
    pub workspace_bytes: usize,
}

impl Cudnn {
    /// `90119` for 9.1.19.
    pub fn version(&self) -> usize {
        // SAFETY: it takes nothing and needs no device.
        unsafe { (self.cudnnGetVersion)() }
    }

    pub fn check(&self, status: i32, doing: impl std::fmt::Debug) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives a static string for any status.
        let text = unsafe { CStr::from_ptr((self.cudnnGetErrorString)(status)) }.to_string_lossy();
        match status / 1000 {
            3 => bail!(Unsupported, "cuDNN cannot do {doing:?}: {text}"),
            _ => bail!(Device, "cuDNN failed in {doing:?}: {text}"),
        }
    }

    fn blank(&self, kind: Kind) -> Result<Descriptor> {
        let mut raw = null_mut();
        // SAFETY: `raw` is a place for the descriptor.
        self.check(unsafe { (self.cudnnBackendCreateDescriptor)(kind, &mut raw) }, kind)?;
        Ok(Descriptor { api: *self, raw })
    }

    /// A finalised descriptor.
    pub fn descriptor(&self, kind: Kind, attributes: &[(Name, Attribute)]) -> Result<Descriptor> {
        let descriptor = self.blank(kind)?;
        for (name, attribute) in attributes {
            match attribute {
                Attribute::Ints(values) => descriptor.set(*name, Type::CUDNN_TYPE_INT64, values),
                Attribute::Float(value) => descriptor.set(*name, Type::CUDNN_TYPE_FLOAT, &[*value]),
                Attribute::Flag(value) => descriptor.set(*name, Type::CUDNN_TYPE_BOOLEAN, &[*value]),
                Attribute::DataType(dtype) => descriptor.set(*name, Type::CUDNN_TYPE_DATA_TYPE, &[data_type(*dtype)?]),
                Attribute::CrossCorrelation => descriptor.set(*name, Type::CUDNN_TYPE_CONVOLUTION_MODE, &[1u32]),
                Attribute::Descriptor(other) => {
                    descriptor.set(*name, Type::CUDNN_TYPE_BACKEND_DESCRIPTOR, &[other.raw])
                }
                Attribute::Handle(handle) => descriptor.set(*name, Type::CUDNN_TYPE_HANDLE, &[*handle]),
                Attribute::Pointers(pointers) => descriptor.set(*name, Type::CUDNN_TYPE_VOID_PTR, pointers),
                Attribute::Heuristics(mode) => descriptor.set(*name, Type::CUDNN_TYPE_HEUR_MODE, &[*mode]),
            }?;
        }
        // SAFETY: a live descriptor.
        self.check(unsafe { (self.cudnnBackendFinalize)(descriptor.raw) }, kind)?;
        Ok(descriptor)
    }

    /// The tensor that will be pointer number `slot` of [`Plan::run`]. With no `alignment` it is a scalar on the host.
    pub fn tensor(
        &self,
        slot: usize,
        dtype: Dtype,
        shape: &[i64],
        strides: &[i64],
        alignment: Option<usize>,
    ) -> Result<Descriptor> {
        self.descriptor(
            Kind::CUDNN_BACKEND_TENSOR_DESCRIPTOR,
            &[
                (Name::CUDNN_ATTR_TENSOR_DATA_TYPE, Attribute::DataType(dtype)),
                (Name::CUDNN_ATTR_TENSOR_DIMENSIONS, Attribute::Ints(shape)),
                (Name::CUDNN_ATTR_TENSOR_STRIDES, Attribute::Ints(strides)),
                (Name::CUDNN_ATTR_TENSOR_UNIQUE_ID, Attribute::Ints(&[slot as i64 + 1])),
                (Name::CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, Attribute::Ints(&[alignment.unwrap_or(16) as i64])),
                (Name::CUDNN_ATTR_TENSOR_IS_BY_VALUE, Attribute::Flag(alignment.is_none())),
            ],
        )
    }

    /// Compiles the first engine that cuDNN's heuristics offer whose workspace is modest, and whose results are repeatable
    /// and, with `full_f32`, not rounded to TF32. Timing the engines would give other bits from one run to the next.
    pub fn plan(&self, handle: Raw, operation: &Descriptor, full_f32: bool) -> Result<Plan> {
        let graph = self.descriptor(
            Kind::CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
            &[
                (Name::CUDNN_ATTR_OPERATIONGRAPH_OPS, Attribute::Descriptor(operation)),
                (Name::CUDNN_ATTR_OPERATIONGRAPH_HANDLE, Attribute::Handle(handle)),
            ],
        )?;
        let harmful = |note: u32| {
            let rounds = [Note::CUDNN_NUMERICAL_NOTE_TENSOR_CORE, Note::CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS];
            let unsound =
                [Note::CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC, Note::CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION];
            unsound.iter().chain(rounds.iter().filter(|_| full_f32)).any(|known| *known as u32 == note)
        };
        for mode in [cudnnBackendHeurMode_t::CUDNN_HEUR_MODE_A, cudnnBackendHeurMode_t::CUDNN_HEUR_MODE_FALLBACK] {
            for config in self.engine_configs(&graph, mode).unwrap_or_default() {
                if self.numerical_notes(&config)?.into_iter().any(harmful) {
                    continue;
                }
                let attributes = [
                    (Name::CUDNN_ATTR_EXECUTION_PLAN_HANDLE, Attribute::Handle(handle)),
                    (Name::CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, Attribute::Descriptor(&config)),
                ];
                if let Ok(plan) = self.descriptor(Kind::CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, &attributes) {
                    let mut bytes = [0i64];
                    plan.get(Name::CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, Type::CUDNN_TYPE_INT64, &mut bytes)?;
                    if bytes[0] <= MAX_WORKSPACE {
                        return Ok(Plan { plan, workspace_bytes: bytes[0] as usize });
                    }
                }
            }
        }
        bail!(Unsupported, "cuDNN {} has no engine for this operation", self.version())
    }

    fn engine_configs(&self, graph: &Descriptor, mode: cudnnBackendHeurMode_t) -> Result<Vec<Descriptor>> {
        const MOST: usize = 64;
        let heuristics = self.descriptor(
            Kind::CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR,
            &[
                (Name::CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, Attribute::Descriptor(graph)),
                (Name::CUDNN_ATTR_ENGINEHEUR_MODE, Attribute::Heuristics(mode)),
            ],
        )?;
        let blanks = (0..MOST).map(|_| self.blank(Kind::CUDNN_BACKEND_ENGINECFG_DESCRIPTOR));
        let mut configs = blanks.collect::<Result<Vec<_>>>()?;
        let mut raws: Vec<Raw> = configs.iter().map(|config| config.raw).collect();
        configs.truncate(heuristics.get(
            Name::CUDNN_ATTR_ENGINEHEUR_RESULTS,
            Type::CUDNN_TYPE_BACKEND_DESCRIPTOR,
            &mut raws,
        )?);
        Ok(configs)
    }

    fn numerical_notes(&self, config: &Descriptor) -> Result<Vec<u32>> {
        let engine = self.blank(Kind::CUDNN_BACKEND_ENGINE_DESCRIPTOR)?;
        config.get(Name::CUDNN_ATTR_ENGINECFG_ENGINE, Type::CUDNN_TYPE_BACKEND_DESCRIPTOR, &mut [engine.raw])?;
        let mut notes = [0u32; 32];
        let count = engine.get(Name::CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, Type::CUDNN_TYPE_NUMERICAL_NOTE, &mut notes)?;
        Ok(notes[..count].to_vec())
    }
}

impl Descriptor {
    /// `T` must be the C type that `kind` names.
    fn set<T>(&self, name: Name, kind: Type, values: &[T]) -> Result<()> {
        // SAFETY: cuDNN reads `len` values of `kind`, which each caller in this file pairs with `T`.
        let status = unsafe {
            (self.api.cudnnBackendSetAttribute)(self.raw, name, kind, values.len() as i64, values.as_ptr().cast())
        };
        self.api.check(status, name)
    }

    /// Gives how many values were written.
    fn get<T>(&self, name: Name, kind: Type, values: &mut [T]) -> Result<usize> {
        let (room, mut count) = (values.len() as i64, 0);
        // SAFETY: cuDNN writes at most `room` values of `kind`, which each caller in this file pairs with `T`.
        let status = unsafe {
            (self.api.cudnnBackendGetAttribute)(self.raw, name, kind, room, &mut count, values.as_mut_ptr().cast())
        };
        self.api.check(status, name)?;
        Ok(count.min(room) as usize)
    }
}

impl Plan {
    /// # Safety
    /// `handle` is live, and `pointers` and `workspace` are memory as the plan's tensors describe it.
    pub unsafe fn run(&self, handle: Raw, pointers: &[Raw], workspace: Raw) -> Result<()> {
        let api = &self.plan.api;
        let ids: Vec<i64> = (1..=pointers.len() as i64).collect();
        let pack = api.descriptor(
            Kind::CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
            &[
                (Name::CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, Attribute::Ints(&ids)),
                (Name::CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, Attribute::Pointers(pointers)),
                (Name::CUDNN_ATTR_VARIANT_PACK_WORKSPACE, Attribute::Pointers(&[workspace])),
            ],
        )?;
        // SAFETY: the caller's promise.
        api.check(unsafe { (api.cudnnBackendExecute)(handle, self.plan.raw, pack.raw) }, "cudnnBackendExecute")
    }
}

fn data_type(dtype: Dtype) -> Result<cudnnDataType_t> {
    match dtype {
        Dtype::F32 => Ok(cudnnDataType_t::CUDNN_DATA_FLOAT),
        Dtype::Bf16 => Ok(cudnnDataType_t::CUDNN_DATA_BFLOAT16),
        other => bail!(Unsupported, "cuDNN is not used for {other}"),
    }
}
