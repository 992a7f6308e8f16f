//! Dense bf16 attention through cuDNN: one sequence, one extent, no mask.

use rillet_cudnn::{Attribute, Cudnn, Kind, Name};
use rillet_sdk::{Attention, AttentionBackend, Context, Dtype, Error, ErrorKind, Plan, Result, Tensor};
use rillet_sdk::{bail, export_plugin};
use std::ffi::{CStr, c_void};

/// The first version with attention as one operation.
const MIN_VERSION: usize = 91301;
/// A plan takes most of a second to build, which only large requests earn back.
const MIN_SCORES: usize = 1 << 21;
/// With fewer keys, as in cross-attention, it gains less than a step loses by running without a CUDA graph.
const MIN_KEYS: usize = 1024;

struct Sdpa(rillet_cudnn::Plan);

export_plugin!(families: [], attention_backends: [Sdpa]);

impl AttentionBackend for Sdpa {
    const NAME: &'static CStr = c"cudnn";

    fn score(context: &Context, request: &Attention) -> u32 {
        let ([sequence], [extent]) = (&request.sequences[..], &request.extents[..]) else { return 0 };
        let [queries, _, head_size] = request.queries.dims();
        let extras = [&request.ranges, &request.bias, &request.query_scales, &extent.key_scales, &extent.value_scales];
        let regular = |tensor: &&Tensor| {
            tensor.dtype() == Dtype::Bf16
                && tensor.is_aligned(16)
                && tensor.strides()[..2].iter().all(|stride| *stride > 0)
        };
        let supported = context.is_cuda()
            && extras.iter().all(|extra| extra.is_none())
            && [&request.queries, &extent.keys, &extent.values, &request.out].iter().all(regular)
            && head_size.is_multiple_of(8)
            && head_size <= 128
            && request.keys_of(sequence) > 1
            && request.scale > 0.0;
        match supported {
            true if queries * extent.rows() >= MIN_SCORES && extent.rows() >= MIN_KEYS => 20,
            true => 5,
            false => 0,
        }
    }

    fn plan(context: &Context, request: &Attention) -> Result<Plan<Self>> {
        // Whatever stops cuDNN here, the general backend can still run the request.
        let plan = build(context, request).map_err(|error| Error::new(ErrorKind::Unsupported, error.message))?;
        Ok(Plan { workspace_bytes: plan.workspace_bytes, state: Self(plan) })
    }

    fn run(&mut self, context: &Context, request: &Attention, workspace: &Tensor) -> Result<()> {
        let extent = &request.extents[0];
        let operands =
            [&request.queries, &extent.keys, &extent.values, &request.out].map(|tensor| tensor.data().cast());
        let scale = std::ptr::from_ref(&request.scale).cast_mut().cast();
        let statistics = request.log_sum_exp.as_ref().map(|tensor| tensor.data().cast());
        let pointers: Vec<*mut c_void> = operands.into_iter().chain([scale]).chain(statistics).collect();
        // SAFETY: the request has the form that was planned, and the pointers are in the order of `build`'s slots.
        unsafe { self.0.run(context.library_handle(c"cudnn")?, &pointers, workspace.data().cast()) }
    }
}

fn build(context: &Context, request: &Attention) -> Result<rillet_cudnn::Plan> {
    // SAFETY: the host gives cuDNN's own symbols.
    let api = unsafe { Cudnn::resolve(|name| context.library_symbol(c"cudnn", name)) }?;
    let version = api.version();
    if version < MIN_VERSION {
        let found = format!("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
        let cause = format!("cuDNN is version {found}, and its attention needs 9.13.1 or later");
        context.warn(&format!("{cause}, so bf16 attention runs on rillet's own kernel, which may be slower"));
        bail!(Unsupported, "{cause}");
    }
    // `[tokens, heads, channels]` as cuDNN's `[batch, heads, tokens, channels]`.
    let describe = |slot: usize, tensor: &Tensor| {
        let [tokens, heads, channels] = tensor.dims().map(|side| side as i64);
        let [token_stride, head_stride] = [0, 1].map(|axis| tensor.strides()[axis] as i64);
        let strides = [(tokens * token_stride).max(heads * head_stride), head_stride, token_stride, 1];
        let alignment = 1 << (tensor.data().addr() | 16).trailing_zeros();
        api.tensor(slot, tensor.dtype(), &[1, heads, tokens, channels], &strides, Some(alignment))
    };
    let extent = &request.extents[0];
    let mut operands = vec![
        (Name::CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC, describe(0, &request.queries)?),
        (Name::CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC, describe(1, &extent.keys)?),
        (Name::CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC, describe(2, &extent.values)?),
        (Name::CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC, describe(3, &request.out)?),
        (Name::CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC, api.tensor(4, Dtype::F32, &[1; 4], &[1; 4], None)?),
    ];
    if let Some(statistics) = &request.log_sum_exp {
        operands.push((Name::CUDNN_ATTR_OPERATION_SDPA_FWD_STATSDESC, describe(5, &statistics.split(1, 1))?));
    }
    let attributes: Vec<_> = operands.iter().map(|(name, tensor)| (*name, Attribute::Descriptor(tensor))).collect();
    let operation = api.descriptor(Kind::CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR, &attributes)?;
    api.plan(context.library_handle(c"cudnn")?, &operation, false)
}
