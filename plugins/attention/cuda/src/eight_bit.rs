//! INT8 attention over packed keys and values, on `kernels/attention/mma_8bit.cu`. Hopper has a faster backend of its own.

use crate::request::{self, INLINE_WORDS};
use rillet_kernels::attention::attention_mma_8bit;
use rillet_kernels::attention::packed::{self, HEAD_SIZE, MIN_QUERIES_TO_PACK};
use rillet_sdk::{Attention, Context, Dtype, Extent, Packed, Result, Tensor};

const QUERY_TILE: usize = 128;
/// A tile each of queries, keys and values, and the kernel's `State`. Two blocks then just fit an SM of 100 KB.
const SHARED_BYTES: usize = 3 * 128 * HEAD_SIZE + 1024;

pub fn has_form(context: &Context, head_size: usize) -> bool {
    context.is_cuda() && !context.capabilities().wgmma && head_size == HEAD_SIZE
}

/// Whether it can run the request, and either must or is faster than bf16.
pub fn supports(context: &Context, request: &Attention) -> bool {
    let has_many = request.sequences.iter().any(|sequence| sequence.queries.count >= MIN_QUERIES_TO_PACK);
    let is_aligned = |extent: &Extent| extent.keys.is_aligned(16) && extent.values.is_aligned(16);
    has_form(context, request.queries.shape()[2])
        && (request.is_packed() || (request.approximate && has_many))
        && request.bias.is_none()
        && request.scale > 0.0
        && request.queries.is_aligned(16)
        && request.out.is_aligned(16)
        && request.extents.iter().all(is_aligned)
}

pub fn workspace_bytes(request: &Attention) -> usize {
    request.extents.iter().map(packed::missing_bytes).sum::<usize>() + request::table_bytes(request, INLINE_WORDS)
}

pub fn run(context: &Context, request: &Attention, workspace: &Tensor) -> Result<()> {
    // SAFETY: `supports` has checked the heads' alignment, and the workspace has `workspace_bytes`.
    let (extents, used) =
        packed::pack_missing(&request.extents, Dtype::I8, workspace, context.multiprocessors(), |kernel| unsafe {
            context.launch(kernel)
        })?;
    let (request, rest) = (&Attention { extents, ..request.clone() }, workspace.slice(0, used..workspace.elements()));
    let (argument, tiles) = request::encode(context, request, QUERY_TILE, INLINE_WORDS, &rest)?;
    let kernel = attention_mma_8bit()
        .define("QUERY", request.queries.dtype())
        .define("OUT", request.out.dtype())
        .define("RANGES", u8::from(request.ranges.is_some()))
        .shape([tiles, request.queries.shape()[1], 1], [128, 1, 1])
        .shared(SHARED_BYTES);
    // SAFETY: the core has checked the request, and `supports` what this kernel needs beyond that.
    unsafe { context.launch(kernel.arg(&argument).arg(request.scale)) }
}

pub fn pack(context: &Context, new: &Extent, to: Packed) -> Result<()> {
    let new = context.aligned_extent(new)?;
    // SAFETY: the heads are aligned, and the core gives tiles for these rows.
    unsafe { context.launch(packed::packing(&new, to, Dtype::I8, true, context.multiprocessors())) }
}
