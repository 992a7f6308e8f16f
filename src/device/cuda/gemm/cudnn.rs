//! Convolutions on cuDNN, for the requests that our own kernel does not take.

use super::Candidate;
use crate::device::cuda::libraries::CUDNN;
use crate::device::cuda::{Queue, Shared, copy};
use crate::device::{self, Convolution};
use crate::lock;
use rillet_base::{Dtype, Result, Tensor, ensure};
use rillet_cudnn::{Attribute, Cudnn, Kind, Name, Plan};
use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Mutex;

pub(super) const CONVOLUTION: Candidate<Convolution> =
    Candidate { name: "cudnn", supports: |_, request| !request.winograd, run: convolve };

pub struct Handle {
    api: Cudnn,
    raw: Shared<*mut c_void>,
}

impl Handle {
    fn new() -> Result<Self> {
        // SAFETY: the symbols are cuDNN's, and `raw` is a place for the handle.
        unsafe {
            let (api, mut raw) = (Cudnn::resolve(|name| CUDNN.symbol(name))?, null_mut());
            api.check((api.cudnnCreate)(&mut raw), "cudnnCreate").map(|()| Self { api, raw: Shared(raw) })
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: destroyed once, by its GPU, with the context bound.
        unsafe { (self.api.cudnnDestroy)(self.raw.0) };
    }
}

impl Queue {
    /// This stream's cuDNN handle.
    pub fn cudnn(&self) -> Result<(Cudnn, *mut c_void)> {
        self.decline_recording("cuDNN")?;
        let mut slot = self.cudnn.borrow_mut();
        if slot.is_none() {
            let idle = lock(&self.gpu().idle_cudnn).pop();
            let handle = idle.map_or_else(Handle::new, Ok)?;
            // SAFETY: a live handle, which is given another stream before it is used after this one has gone.
            let status = unsafe { (handle.api.cudnnSetStream)(handle.raw.0, self.stream.raw.0.cast()) };
            handle.api.check(status, "cudnnSetStream")?;
            *slot = Some(handle);
        }
        Ok(slot.as_ref().map(|handle| (handle.api, handle.raw.0)).expect("just made"))
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct PlanKey {
    dtype: Dtype,
    /// Of the input, the weight and the output, each as `[batch or outputs, T, H, W, channels]`.
    shapes: [[usize; 5]; 3],
    alignments: [usize; 3],
    /// The stride, the padding before and the padding after.
    geometry: [[usize; 3]; 3],
}

/// Plans are kept for as long as the GPU, since graphs may hold their kernels.
#[derive(Default)]
pub struct PlanCache(Mutex<HashMap<PlanKey, Plan>>);

impl PlanCache {
    pub fn clear(&self) {
        lock(&self.0).clear();
    }
}

fn plan(api: &Cudnn, handle: *mut c_void, key: &PlanKey) -> Result<Plan> {
    // With one tap in time the frames are a batch of images, for which cuDNN has more kernels.
    let flat = key.shapes[1][1] == 1 && key.geometry.map(|values| values[0]) == [1, 0, 0];
    let tensor = |slot: usize| {
        let [outer, t, h, w, c] = key.shapes[slot].map(|side| side as i64);
        let (shape, strides) = match flat {
            true => (vec![outer * t, c, h, w], vec![h * w * c, 1, w * c, c]),
            false => (vec![outer, c, t, h, w], vec![t * h * w * c, 1, h * w * c, w * c, c]),
        };
        api.tensor(slot, key.dtype, &shape, &strides, Some(key.alignments[slot]))
    };
    let [stride, before, after] = key.geometry.map(|values| values.map(|value| value as i64));
    let first = usize::from(flat);
    let geometry = api.descriptor(
        Kind::CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR,
        &[
            (Name::CUDNN_ATTR_CONVOLUTION_COMP_TYPE, Attribute::DataType(Dtype::F32)),
            (Name::CUDNN_ATTR_CONVOLUTION_CONV_MODE, Attribute::CrossCorrelation),
            (Name::CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, Attribute::Ints(&[3 - first as i64])),
            (Name::CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, Attribute::Ints(&before[first..])),
            (Name::CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, Attribute::Ints(&after[first..])),
            (Name::CUDNN_ATTR_CONVOLUTION_DILATIONS, Attribute::Ints(&[1; 3][first..])),
            (Name::CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, Attribute::Ints(&stride[first..])),
        ],
    )?;
    let (input, weight, out) = (tensor(0)?, tensor(1)?, tensor(2)?);
    let operation = api.descriptor(
        Kind::CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
        &[
            (Name::CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, Attribute::Descriptor(&input)),
            (Name::CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, Attribute::Descriptor(&weight)),
            (Name::CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, Attribute::Descriptor(&out)),
            (Name::CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, Attribute::Descriptor(&geometry)),
            (Name::CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, Attribute::Float(1.0)),
            (Name::CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, Attribute::Float(0.0)),
        ],
    )?;
    api.plan(handle, &operation, key.dtype == Dtype::F32)
}

fn convolve(queue: &device::Queue, cuda: &Queue, request: &Convolution) -> Result<()> {
    let Convolution { inputs, weight, out, epilogue, .. } = request;
    // cuDNN is slower in FP8 than in bf16, which holds every FP8 and INT8 value.
    let dtype = if weight.dtype().is_quantized() { Dtype::Bf16 } else { weight.dtype() };
    let joined = |runs: &[Tensor], shape: &[usize]| {
        if let [whole] = runs
            && whole.dtype() == dtype
        {
            return Ok(whole.clone());
        }
        let (whole, mut done) = (queue.scratch(dtype, shape)?, 0);
        for run in runs {
            copy(queue, cuda, run, &whole.slice(0, done..done + run.shape()[0]))?;
            done += run.shape()[0];
        }
        Result::<Tensor>::Ok(whole)
    };
    let (input, weight) =
        (joined(inputs, &request.input_shape())?, joined(std::slice::from_ref(weight), weight.shape())?);
    if epilogue.is_empty() && out.is_dense() {
        return run(queue, cuda, request, [&input, &weight, out]);
    }
    let acc = queue.scratch(dtype, out.shape())?;
    run(queue, cuda, request, [&input, &weight, &acc])?;
    epilogue.apply(cuda, &acc, out)
}

fn run(queue: &device::Queue, cuda: &Queue, request: &Convolution, tensors: [&Tensor; 3]) -> Result<()> {
    let ([input, weight, out], dtype) = (tensors, tensors[0].dtype());
    ensure!(tensors.iter().all(|x| x.dtype() == dtype), Unsupported, "CUDA cannot convolve {input:?} with {weight:?}");
    let batch_of_one = |x: &Tensor| x.split(0, x.shape()[0]).dims();
    let key = PlanKey {
        dtype,
        shapes: [batch_of_one(input), weight.dims(), batch_of_one(out)],
        alignments: tensors.map(|x| 1 << (x.data().addr() | 16).trailing_zeros()),
        geometry: [request.stride, request.pad_before, request.pad_after],
    };
    if cuda.gpu().is_dry_run() {
        return Ok(());
    }
    let (api, handle) = cuda.cudnn()?;
    let mut plans = lock(&cuda.gpu().convolutions.0);
    if !plans.contains_key(&key) {
        let plan =
            plan(&api, handle, &key).map_err(|error| error.within(format!("convolving {input:?} with {weight:?}")))?;
        plans.insert(key.clone(), plan);
    }
    let workspace = queue.scratch(Dtype::U8, &[plans[&key].workspace_bytes])?;
    // SAFETY: the plan was made for these shapes and alignments.
    unsafe { plans[&key].run(handle, &tensors.map(|x| x.data().cast()), workspace.data().cast()) }
}
