//! Sequences of one query, as in text decoding, on `kernels/attention/decode.cu`.

use crate::request;
use rillet_kernels::attention::{attention_decode, combine_decode_splits};
use rillet_sdk::{Attention, Context, Dtype, Kernel, Result, Tensor};

const MAX_GROUP: usize = 8;
const MAX_SPLITS: usize = 32;
/// The keys that a block takes in one step.
const BLOCK_KEYS: usize = 64;
/// With this much room among the arguments, the table of a usual batch needs no upload.
const INLINE_WORDS: usize = 448;

pub fn supports(request: &Attention) -> bool {
    crate::is_regular(request)
        && request.queries.dtype() == Dtype::Bf16
        && matches!(request.queries.shape()[2], 64 | 128)
        && request.group() <= MAX_GROUP
        && request.bias.is_none()
        && request.sequences.len() <= u16::MAX.into()
        && request.sequences.iter().all(|sequence| sequence.queries.count == 1)
}

/// How many splits the keys of each sequence get: enough for two blocks on each SM.
pub fn splits(context: &Context, request: &Attention) -> usize {
    let [queries, heads, _] = request.queries.dims();
    let longest = request.sequences.iter().map(|sequence| request.keys_of(sequence)).max().unwrap_or(0);
    (2 * context.multiprocessors() / (queries * heads / request.group()))
        .min(longest.div_ceil(BLOCK_KEYS))
        .clamp(1, MAX_SPLITS)
}

pub fn workspace_bytes(request: &Attention, splits: usize) -> usize {
    let [queries, heads, head_size] = request.queries.dims();
    request::table_bytes(request, INLINE_WORDS) + queries * heads * splits * (head_size + 2) * size_of::<f32>()
}

pub fn run(context: &Context, request: &Attention, splits: usize, workspace: &Tensor) -> Result<()> {
    let [queries, heads, head_size] = request.queries.dims();
    let (argument, _) = request::encode(context, request, 1, INLINE_WORDS, workspace)?;
    let partials = workspace.slice(0, request::table_bytes(request, INLINE_WORDS)..workspace.elements());
    let kernel = |kernel: Kernel, grid, threads| {
        let kernel = kernel.define("HEAD_SIZE", head_size).define("OUT", request.out.dtype());
        kernel.define("INLINE_WORDS", INLINE_WORDS).shape(grid, [threads, 1, 1]).early(true).arg(&argument)
    };
    // SAFETY: the core has checked the request, and `supports` what the kernels need beyond that.
    unsafe {
        context.launch(
            kernel(attention_decode(), [splits, heads / request.group(), queries], 128)
                .arg(request.scale)
                .arg(&partials),
        )?;
        context
            .launch(kernel(combine_decode_splits(), [heads, queries, 1], head_size).arg(&partials).arg(splits as i32))
    }
}
