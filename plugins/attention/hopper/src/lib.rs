//! Attention on Hopper for heads of 128 channels: in bf16, or in 8 bits over keys and values that it has packed.

mod launch;
mod output_scale;
mod split;

use output_scale::output_scale;
use rillet_kernels::attention::packed::{self, HEAD_SIZE, MIN_QUERIES_TO_PACK};
use rillet_sdk::{
    Attention, AttentionBackend, Context, Dtype, Extent, Packed, Plan, Result, Tensor, TensorMaps, export_plugin,
};
use std::ffi::CStr;

enum Hopper {
    Bf16(TensorMaps),
    EightBit,
}

export_plugin!(families: [], attention_backends: [Hopper]);

fn supports_bf16(request: &Attention) -> bool {
    let regular =
        |tensor: &Tensor| tensor.dtype() == Dtype::Bf16 && (tensor.elements() == 0 || TensorMaps::can_describe(tensor));
    let plain = |extent: &Extent| {
        extent.key_scales.is_none() && extent.value_scales.is_none() && regular(&extent.keys) && regular(&extent.values)
    };
    request.query_scales.is_none()
        && regular(&request.queries)
        && request.extents.iter().all(plain)
        && request.bias.as_ref().is_none_or(|bias| bias.is_dense_from(2))
        && request.sequences.iter().all(|sequence| sequence.extents.count <= launch::BF16.extents)
}

fn supports_eight_bit(request: &Attention) -> bool {
    (request.approximate || request.is_packed())
        && request.bias.is_none()
        && request.queries.is_aligned(16)
        && request.extents.iter().all(|extent| extent.keys.is_aligned(16) && extent.values.is_aligned(16))
        && request.sequences.iter().all(|sequence| sequence.extents.count <= launch::EIGHT_BIT.extents)
}

impl AttentionBackend for Hopper {
    const NAME: &'static CStr = c"hopper";
    const WRITES_FP8: bool = true;
    const WRITES_INT8: bool = true;
    const PACKED_TILE_ROWS: usize = packed::TILE_ROWS;

    fn score(context: &Context, request: &Attention) -> u32 {
        let supported = context.capabilities().wgmma
            && request.queries.shape()[2] == HEAD_SIZE
            && request.scale > 0.0
            && request.out.is_aligned(16)
            && request.ranges.as_ref().is_none_or(|ranges| ranges.is_aligned(8))
            && (supports_bf16(request) || supports_eight_bit(request));
        if supported { 30 } else { 0 }
    }

    fn plan(context: &Context, request: &Attention) -> Result<Plan<Self>> {
        let few = request.sequences.iter().all(|sequence| sequence.queries.count < MIN_QUERIES_TO_PACK);
        let (state, limits, packed_bytes) = if supports_bf16(request) && (few || !supports_eight_bit(request)) {
            // SAFETY: the host gives the driver's own symbol.
            (Self::Bf16(unsafe { TensorMaps::resolve(|name| context.library_symbol(c"cuda", name)) }?), launch::BF16, 0)
        } else {
            (Self::EightBit, launch::EIGHT_BIT, request.extents.iter().map(packed::missing_bytes).sum())
        };
        let workspace_bytes = packed_bytes + launch::partial_bytes(context, request, limits) + size_of::<f32>();
        Ok(Plan { state, workspace_bytes })
    }

    fn run(&mut self, context: &Context, request: &Attention, workspace: &Tensor) -> Result<()> {
        let (extents, packed_bytes) = match self {
            Self::Bf16(_) => (request.extents.clone(), 0),
            Self::EightBit => packed::pack_missing(
                &request.extents,
                Dtype::Fp8,
                workspace,
                context.multiprocessors(),
                // SAFETY: `score` has checked the heads' alignment, and `plan` has asked for this workspace.
                |kernel| unsafe { context.launch(kernel) },
            )?,
        };
        let last = workspace.elements() - size_of::<f32>();
        let scratch = launch::Scratch {
            partials: workspace.slice(0, packed_bytes..last),
            out_scale: workspace.slice(0, last..workspace.elements()),
        };
        if request.out.dtype() == Dtype::Fp8 {
            output_scale(context, &extents, &scratch.out_scale)?;
        }
        match self {
            Self::Bf16(encoder) => launch::bf16(context, request, encoder, &scratch),
            Self::EightBit => launch::eight_bit(context, request, &extents, &scratch),
        }
    }

    fn packed_bytes(context: &Context, rows: usize, heads: usize, head_size: usize) -> usize {
        if context.capabilities().wgmma && head_size == HEAD_SIZE { packed::bytes(rows, heads) } else { 0 }
    }

    fn pack(context: &Context, new: &Extent, to: Packed) -> Result<()> {
        let new = context.aligned_extent(new)?;
        // SAFETY: the heads are aligned, and the core gives tiles for these rows.
        unsafe { context.launch(packed::packing(&new, to, Dtype::Fp8, true, context.multiprocessors())) }
    }
}
