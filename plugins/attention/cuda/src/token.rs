//! Sequences of one query, on `kernels/attention_token.cu`.

use crate::request;
use rillet_sdk::{Attention, Context, Dtype, Kernel, Result, Tensor, include_c_str};
use std::ffi::CStr;

static SOURCE: &CStr = include_c_str!(
    "../../../../kernels/prelude.cuh",
    "../../../../kernels/heads.cuh",
    "../../../../kernels/attention_request.cuh",
    "../../../../kernels/attention_token.cu"
);

const MOST_GROUP: usize = 8;
const MOST_PARTS: usize = 32;
/// What a block takes in one step.
const BLOCK_KEYS: usize = 64;
/// With this many, the table of a usual batch needs no kernel of its own.
const INLINE_WORDS: usize = 448;

pub fn suits(request: &Attention) -> bool {
    crate::is_regular(request)
        && request.queries.dtype() == Dtype::Bf16
        && matches!(request.queries.shape()[2], 64 | 128)
        && request.group() <= MOST_GROUP
        && request.bias.is_none()
        && request.sequences.len() <= u16::MAX.into()
        && request.sequences.iter().all(|sequence| sequence.queries.count == 1)
}

/// Enough for two blocks on each multiprocessor.
pub fn parts(context: &Context, request: &Attention) -> usize {
    let [queries, heads, _] = request.queries.dims();
    let longest = request.sequences.iter().map(|sequence| request.keys_of(sequence)).max().unwrap_or(0);
    (2 * context.multiprocessors() / (queries * heads / request.group()))
        .min(longest.div_ceil(BLOCK_KEYS))
        .clamp(1, MOST_PARTS)
}

pub fn workspace_bytes(request: &Attention, parts: usize) -> usize {
    let [queries, heads, head_size] = request.queries.dims();
    request::table_bytes(request, INLINE_WORDS) + queries * heads * parts * (head_size + 2) * size_of::<f32>()
}

pub fn run(context: &Context, request: &Attention, parts: usize, workspace: &Tensor) -> Result<()> {
    let [queries, heads, head_size] = request.queries.dims();
    let (words, _) = request::encode(context, request, 1, INLINE_WORDS, workspace)?;
    let partials = workspace.slice(0, request::table_bytes(request, INLINE_WORDS)..workspace.elements());
    let kernel = |entry, grid, threads| {
        let kernel = Kernel::new(SOURCE, entry).define("HEAD_SIZE", head_size).define("OUT", request.out.dtype());
        kernel.define("INLINE_WORDS", INLINE_WORDS).shape(grid, [threads, 1, 1]).early(true).arg(words.as_slice())
    };
    // SAFETY: the core has checked the request, and `suits` what the kernels need beyond that.
    unsafe {
        context.launch(
            kernel(c"attend_token", [parts, heads / request.group(), queries], 128).arg(request.scale).arg(&partials),
        )?;
        context.launch(kernel(c"join_parts", [heads, queries, 1], head_size).arg(&partials).arg(parts as i32))
    }
}
