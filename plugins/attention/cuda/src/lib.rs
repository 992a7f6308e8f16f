//! Attention on sm_80 and later, for every legal request.

mod decode;
mod eight_bit;
mod request;

use request::INLINE_WORDS;
use rillet_kernels::architecture::Tiles;
use rillet_kernels::attention::{self as kernels, packed};
use rillet_sdk::export_plugin;
use rillet_sdk::{Attention, AttentionBackend, Context, Dtype, Extent, Kernel, Matmul, Packed, Plan, Result, Tensor};
use std::ffi::CStr;

const WARPS: usize = 4;
const MAX_FUSED_HEAD_SIZE: usize = 128;
/// With more queries, launch latency does not matter, and programmatic dependent launch is not used.
const MAX_PDL_QUERIES: usize = 1024;
/// How many scores the unfused path holds at a time, so that its memory grows only with the keys.
const MAX_SCORES: usize = 1 << 24;

enum Path {
    /// FlashAttention on the tensor cores, with this many strips of 16 queries for each warp.
    Fused {
        strips: usize,
    },
    /// For text decoding, with each sequence's keys in this many splits.
    Decode {
        splits: usize,
    },
    EightBit,
    /// Two GEMMs around a softmax, for wide heads, whose output does not fit in registers.
    Unfused,
    Naive,
}

export_plugin!(families: [], attention_backends: [Path]);

impl AttentionBackend for Path {
    const NAME: &'static CStr = c"cuda";
    const PACKED_TILE_ROWS: usize = packed::TILE_ROWS;

    fn score(context: &Context, request: &Attention) -> u32 {
        match context.is_cuda() {
            true if eight_bit::supports(context, request) => 25,
            true if request.is_packed() => 0,
            true if decode::supports(request) => 40,
            true => 10,
            false => 0,
        }
    }

    fn plan(context: &Context, request: &Attention) -> Result<Plan<Self>> {
        if eight_bit::supports(context, request) {
            return Ok(Plan { state: Self::EightBit, workspace_bytes: eight_bit::workspace_bytes(request) });
        }
        if decode::supports(request) {
            let splits = decode::splits(context, request);
            return Ok(Plan {
                state: Self::Decode { splits },
                workspace_bytes: decode::workspace_bytes(request, splits),
            });
        }
        let ([queries, _, head_size], dtype, regular) =
            (request.queries.dims(), request.queries.dtype(), is_regular(request));
        let one_extent =
            request.sequences.iter().all(|sequence| sequence.extents.count == 1 && request.keys_of(sequence) > 0);
        let longest = request.sequences.iter().map(|sequence| request.keys_of(sequence)).max().unwrap_or(0);
        let state = match (dtype, request.out.dtype()) {
            (Dtype::Bf16, _) if regular && head_size <= MAX_FUSED_HEAD_SIZE => {
                // Two strips halve the reads of shared memory; one lets more blocks hide the latency of short work.
                Self::Fused { strips: if longest >= 1024 && queries >= 1024 { 2 } else { 1 } }
            }
            (Dtype::Bf16, _) | (Dtype::F32, Dtype::F32) if regular && one_extent && head_size > MAX_FUSED_HEAD_SIZE => {
                Self::Unfused
            }
            _ => Self::Naive,
        };
        Ok(Plan { state, workspace_bytes: request::table_bytes(request, INLINE_WORDS) })
    }

    fn run(&mut self, context: &Context, request: &Attention, workspace: &Tensor) -> Result<()> {
        let [_, heads, head_size] = request.queries.dims();
        let (kernel, tile, block) = match *self {
            Self::Decode { splits } => return decode::run(context, request, splits, workspace),
            Self::EightBit => return eight_bit::run(context, request, workspace),
            Self::Unfused => return run_unfused(context, request),
            Self::Naive => (specialize_naive(request, kernels::attention_naive()), WARPS, [32, WARPS, 1]),
            Self::Fused { strips } => {
                let (tile, depth) = (16 * WARPS * strips, head_size.next_multiple_of(16));
                let pitch = if depth == MAX_FUSED_HEAD_SIZE { depth } else { depth + 8 };
                let keys = if strips == 2 { Tiles::of(context.compute_capability()).attention_keys } else { 64 };
                let kernel = kernels::attention_mma()
                    .define("HEAD_SIZE", head_size)
                    .define("STRIPS", strips)
                    .define("KEY_TILE", keys)
                    .define("OUT", request.out.dtype())
                    .define("MASKED", u8::from(request.ranges.is_some() || request.bias.is_some()));
                // The kernel reads its sequences before it waits for the previous one, so it may start early only if
                // they are among its arguments.
                let kernel = kernel.early(request.queries.shape()[0] <= MAX_PDL_QUERIES && workspace.elements() == 0);
                (kernel.shared((tile + 2 * keys) * pitch * Dtype::Bf16.size()), tile, [32 * WARPS, 1, 1])
            }
        };
        let (argument, tiles) = request::encode(context, request, tile, INLINE_WORDS, workspace)?;
        // SAFETY: the core has checked the request, and `plan` what this kernel needs beyond that.
        unsafe { context.launch(kernel.shape([tiles, heads, 1], block).arg(&argument).arg(request.scale)) }
    }

    fn packed_bytes(context: &Context, rows: usize, heads: usize, head_size: usize) -> usize {
        if eight_bit::has_form(context, head_size) { packed::bytes(rows, heads) } else { 0 }
    }

    fn pack(context: &Context, new: &Extent, to: Packed) -> Result<()> {
        eight_bit::pack(context, new, to)
    }
}

/// Whether a request has one type and no scales, and can be read 16 bytes at a time.
fn is_regular(request: &Attention) -> bool {
    let head_size = request.queries.shape()[2];
    let scaled = request.query_scales.is_some()
        || request.extents.iter().any(|extent| extent.key_scales.is_some() || extent.value_scales.is_some());
    let mut operands = request
        .extents
        .iter()
        .flat_map(|extent| [&extent.keys, &extent.values])
        .chain([&request.queries, &request.out]);
    !scaled
        && request.key_dtype() == request.queries.dtype()
        && head_size.is_multiple_of(8)
        && operands.all(|tensor| tensor.is_aligned(16) && tensor.strides()[0] >= head_size as isize)
}

fn specialize_naive(request: &Attention, kernel: Kernel) -> Kernel {
    kernel
        .define("QUERY", request.queries.dtype())
        .define("KEY", request.key_dtype())
        .define("OUT", request.out.dtype())
        .define("HEAD_SIZE", request.queries.shape()[2])
}

fn run_unfused(context: &Context, request: &Attention) -> Result<()> {
    let argument = request::without_table(request);
    for sequence in &request.sequences {
        let extent = &request.extents_of(sequence)[0];
        let (keys, end) = (extent.rows(), sequence.queries.start + sequence.queries.count);
        let pitch = keys.next_multiple_of(8);
        let chunk = (MAX_SCORES / pitch).min(sequence.queries.count).max(1);
        let (all_dots, all_probs) =
            (context.scratch(Dtype::F32, &[chunk, pitch])?, context.scratch(request.key_dtype(), &[chunk, pitch])?);
        for head in 0..request.queries.shape()[1] {
            let [k, v] = [&extent.keys, &extent.values].map(|tensor| tensor.at(1, head / request.group()));
            for first in (sequence.queries.start..end).step_by(chunk) {
                let count = chunk.min(end - first);
                let [q, out] =
                    [&request.queries, &request.out].map(|tensor| tensor.at(1, head).slice(0, first..first + count));
                let [dots, probs] = [&all_dots, &all_probs].map(|tensor| tensor.slice(0, 0..count).slice(1, 0..keys));
                context.matmul(Matmul::new(&q, &k, &dots))?;
                let kernel = specialize_naive(request, kernels::softmax_rows())
                    .define("PROB", probs.dtype())
                    .shape([count.div_ceil(WARPS), 1, 1], [32, WARPS, 1]);
                let kernel = kernel.arg(&argument).arg(request.scale).arg(&dots).arg(&probs);
                // SAFETY: both matrices have `count` rows of `keys` at this pitch, and the core has checked the rest.
                unsafe { context.launch(kernel.arg(pitch).arg(keys).arg(first).arg(count).arg(head)) }?;
                context.matmul(Matmul::new(&probs, &v.permute(&[1, 0]), &out))?;
            }
        }
    }
    Ok(())
}
