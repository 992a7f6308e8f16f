//! The requests that a plugin passes to the host table. An optional tensor is absent when it is all zeros.

use crate::{Context, Dtype, Error, Kv, Splitting, Tensor, Weights};
use core::ffi::{c_char, c_void};

pub const ACTIVATION_NONE: u32 = 0;
/// GELU in its tanh form.
pub const ACTIVATION_GELU_TANH: u32 = 1;
/// `silu(gate) · value`. The rows of `b` come in runs, gates and then their values, so `out` has N / 2 columns.
pub const ACTIVATION_SWIGLU: u32 = 2;
/// The length of those runs.
pub const SWIGLU_RUN: u32 = 8;
/// *INT8 groups* are a form of matrix. Each block of this many columns has been multiplied by the Hadamard matrix of
/// `docs/packing.md`. A group is one or two such blocks of a row, and is rounded so that its largest absolute value is 127. The
/// scales are dense f32 `[rows, groups]`. Rows are aligned to 4 bytes.
pub const INT8_BLOCK: u32 = 128;

/// A GEMM: `out = activation(a · bᵀ + bias)`, accumulated in f32.
///
/// The rows of `a` and `out` are dense; `b` has a stride of 1 along either axis. On CUDA `a` and `b` are both f32 or
/// both bf16, and `out` is their type or f32. The CPU takes any mix of float types.
///
/// On any device `b` may be quantised: FP8 or INT8. Then `a` may have the same type. If that is FP8, `out` may be FP8 too,
/// unless the activation is SwiGLU. FP8 tensor cores keep about 14 bits of a sum. INT8 operands are from -127 to 127, and K is then
/// at most 131,072. A quantised `b` with a wider `a` is fast only up to 16 rows.
///
/// An INT8 `a` may be INT8 groups, and beside any INT8 `a`, so may `out`. That is fast with
/// `RILLET_CAPABILITY_INT8_GROUPS`, and groups of two blocks are read faster than those of one.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Matmul {
    pub size: usize,
    /// `[M, K]`
    pub a: Tensor,
    /// `[N, K]`
    pub b: Tensor,
    /// Optional: `[N]`, of the type of `out`; f32 when `b` is quantised.
    pub bias: Tensor,
    /// `[M, N]`
    pub out: Tensor,
    /// A `RILLET_ACTIVATION_*` value.
    pub activation: u32,
    /// 1 adds the result to `out`; there is then no activation, and `out` is not quantised.
    pub accumulate: u32,
    /// 1 promises that no graph that holds this GEMM writes `b`, so it may be read ahead.
    pub constant_b: u32,
    /// For a quantised `a`: dense f32 `[M]`, which multiplies its rows, or the scales of its INT8 groups.
    pub a_scales: Tensor,
    /// For a quantised `b`: dense f32 `[N]`, which multiplies its rows.
    pub b_scales: Tensor,
    /// For an FP8 `out`: dense f32, `[M]`. The caller chooses them; a result that is too large for its scale saturates.
    /// For an INT8 `out`, an output: the scales of its groups.
    pub out_scales: Tensor,
}

/// A cross-correlation over time, rows and columns, summed as in `rillet_matmul`, plus `bias` and `addend`. On CUDA the
/// inputs, the weight and `out` share one type, f32 or bf16. On any device the first two may both be FP8, or both INT8.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Convolution {
    pub size: usize,
    /// Dense `[T, H, W, C]` that follow one another in time, so that earlier frames need not be copied to join them.
    pub inputs: *const Tensor,
    pub input_count: usize,
    pub stride: [u32; 3],
    /// Zeros before the input, on each axis.
    pub pad_before: [u32; 3],
    /// Zeros after the input, on each axis.
    pub pad_after: [u32; 3],
    /// Dense `[O, KT, KH, KW, C]`.
    pub weight: Tensor,
    /// For FP8 and INT8: dense f32 `[O]`, which multiplies each sum.
    pub weight_scales: Tensor,
    /// Optional: dense f32 `[O]`.
    pub bias: Tensor,
    /// Optional: shaped and typed as `out`, with any strides.
    pub addend: Tensor,
    /// `[T', H', W', O]`, with dense channels.
    pub out: Tensor,
    /// 1 to add the result to `out`. It needs `RILLET_CAPABILITY_WINOGRAD`.
    pub accumulate: u32,
    /// 1 for operands that have had Winograd's transform F(2, 3) along time. `KT` is then 4, and `p[i]` is the 2D convolution of
    /// input frame `i` with tap `i`. The sums of the two output frames are `2 p[0] + p[1] + p[2]` and `2 p[0] - p[1] + p[3]`. Three
    /// input frames give the first alone. It needs `RILLET_CAPABILITY_WINOGRAD`, no FP8, strides of 1, no padding in time and at
    /// most 1 in space, at most 3 × 3 taps in space, and channels and outputs that are multiples of 16. On CUDA, `out` is bf16.
    pub winograd: u32,
}

/// Contiguous keys and their values. Every element is finite, seen or not.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Extent {
    /// `[n, key heads, head size]`, each head dense.
    pub keys: Tensor,
    /// Shaped and typed as `keys`.
    pub values: Tensor,
    /// Optional, for FP8: f32 `[n, key heads]` with any strides, 0 included. It multiplies each key.
    pub key_scales: Tensor,
    /// As `key_scales`, for the values.
    pub value_scales: Tensor,
    /// Set only for the backend that packed these rows. `keys` and `values` then give just their shape.
    pub packed: *mut c_void,
    /// The row of `packed` that the extent starts at.
    pub packed_row: usize,
}

/// A run of consecutive items.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Span {
    pub start: usize,
    pub count: usize,
}

/// Queries that share their keys. The keys are those of its extents, joined in order and numbered from 0.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Sequence {
    pub queries: Span,
    pub extents: Span,
}

/// Softmax attention over packed sequences. Query head `h` reads key head `h * key heads / heads`. A query that sees no
/// key gives zeros, and a log-sum-exp of minus infinity.
///
/// The arrays are host memory, read during the call. Lengths and masks that change under a graph go in `ranges`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Attention {
    pub size: usize,
    /// `[queries, heads, head size]` in f32, bf16 or FP8, each head dense. The head size is at most 1024.
    pub queries: Tensor,
    /// Optional, for FP8: f32 `[queries, heads]` with any strides.
    pub query_scales: Tensor,
    /// Shaped as `queries`, in f32 or bf16 with each head dense, or dense in FP8 or INT8.
    pub out: Tensor,
    /// For an FP8 `out`, an output: dense f32 `[queries]`, which multiplies its rows. An INT8 `out` is INT8 groups
    /// of one block, with all of a query's heads as one row, and this gets their scales.
    pub out_scales: Tensor,
    /// Optional output: dense f32 `[queries, heads]`, the natural log of the sum of `exp(score)`.
    pub log_sum_exp: Tensor,
    /// Optional: dense i32 `[queries, 2]` on the device. A query sees its sequence's keys from the first number up to
    /// the second, which is excluded. Both are clamped to the keys that exist.
    pub ranges: Tensor,
    /// Optional: f32 `[queries, heads, keys of the longest sequence]` with any strides, zero and negative included. It
    /// is added to the scaled scores; minus infinity hides a key.
    pub bias: Tensor,
    /// Multiplies each dot product.
    pub scale: f32,
    /// 1 lets a backend round the queries, keys, values and weights to 8 bits.
    pub approximate: u32,
    /// The sequences' queries follow one another and cover `queries`.
    pub sequences: *const Sequence,
    pub sequence_count: usize,
    /// The extents all have one type. Sequences may share them.
    pub extents: *const Extent,
    pub extent_count: usize,
}

/// The shape of one token's keys in a KV cache.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct KvLayout {
    pub size: usize,
    pub layers: usize,
    pub heads: usize,
    pub head_size: usize,
    /// 1 lets a backend keep the rows in an 8-bit form of its own. The store then takes no `transform_keys`.
    pub approximate: u32,
    /// 1 for a cache that is sharded by head over the Ulysses ranks. Only calls with `splitting` may write to it.
    pub split_heads: u32,
    /// 1 for a rolling cache, whose reserved rows are overwritten again and again. After a fork, the first of the two to be used
    /// keeps the memory, and only the rows that it overwrites are copied. In return, call `kv_reserve` before each graph launch.
    pub rolling: u64,
}

/// One context's share of a `rillet_kv_attention`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct KvSequence {
    pub kv: *mut Kv,
    /// How many of the packed tokens are this sequence's.
    pub tokens: usize,
    /// How many of the packed queries are.
    pub queries: usize,
    /// The reserved rows that take those tokens, in order. They add up to `tokens`. With none, the tokens are not stored,
    /// and are the last keys that the queries attend to.
    pub writes: *const Span,
    pub write_count: usize,
    /// The rows that its queries then attend to, in key order.
    pub reads: *const Span,
    pub read_count: usize,
}

/// Stores the keys and values of new tokens in one layer, then attends.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct KvAttention {
    pub size: usize,
    pub layer: usize,
    /// `[tokens, key heads, head size]`. Nothing is copied when it is the tensor that `kv_target` gave.
    pub keys: Tensor,
    pub values: Tensor,
    /// As in `rillet_attention`. When absent, the call only stores.
    pub queries: Tensor,
    pub out: Tensor,
    pub out_scales: Tensor,
    pub ranges: Tensor,
    pub scale: f32,
    pub approximate: u32,
    pub sequences: *const KvSequence,
    pub sequence_count: usize,
    /// Optional: writes to `out` the keys to use in place of the `stored` ones, which start at `row` of a sequence's
    /// store. It serves positions that change after a key is cached.
    pub transform_keys: Option<
        unsafe extern "C" fn(
            user: *mut c_void,
            context: *mut Context,
            sequence: usize,
            row: usize,
            stored: *const Tensor,
            out: *const Tensor,
        ) -> *mut Error,
    >,
    pub user: *mut c_void,
    /// Optional. The `tokens` and `queries` of a sequence are then those that this rank has, and its `writes` take those
    /// of all. `transform_keys` sees only this rank's heads.
    pub splitting: *const Splitting,
}

/// A CUDA kernel and one launch of it. The source is compiled on first use and cached on disk.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Launch {
    pub size: usize,
    /// CUDA C++ that includes nothing. Its address identifies it, so it must never move or change.
    pub source: *const c_char,
    /// The name of an `extern "C"` kernel in it.
    pub entry: *const c_char,
    /// NVRTC options, separated by spaces, such as `-DWIDTH=128`. May be NULL.
    pub options: *const c_char,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    /// Bytes of dynamic shared memory.
    pub shared_bytes: u32,
    /// 1 asks for programmatic dependent launch in a graph, on sm_90 and later, so the kernel may start early. Each of its threads
    /// then runs `griddepcontrol.wait` before it writes anything, or reads what the graph writes.
    pub starts_early: u32,
    /// A pointer to each argument, as for `cuLaunchKernel`.
    pub arguments: *mut *mut c_void,
}

/// A tensor in a weight file.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct WeightInfo {
    pub size: usize,
    /// The keys that lead to it, joined by `/`: `generator/blocks.0.ffn.0.weight`.
    pub name: *const c_char,
    /// Zero for a type that the host cannot read.
    pub dtype: Dtype,
    pub ndim: i32,
    pub shape: *const i64,
}

/// A LoRA's update of a weight: `weight += scale * up · down`. Axes after a factor's first count as one.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Adapter {
    pub weights: *const Weights,
    /// The name of a `[rank, in]` tensor.
    pub down: *const c_char,
    /// The name of an `[out, rank]` tensor. With NULL, `down` is the whole difference.
    pub up: *const c_char,
    pub scale: f32,
}

/// A tensor-parallel shard of a weight. Its `axis` is `blocks` equal blocks, such as Q, K and V, and `run` is taken from
/// each. With no blocks, the whole tensor is read.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct WeightPart {
    pub axis: usize,
    pub blocks: usize,
    pub run: Span,
}

/// Asks for one tensor of a weight file, dense and on the context's device.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct WeightRequest {
    pub size: usize,
    pub name: *const c_char,
    /// The shape that it must have in the file, which may lack sides of 1 in front.
    pub shape: *const i64,
    pub ndim: i32,
    /// The type wanted. Zero asks for what suits `matmul` and `convolve`: the context's on CUDA and for
    /// a tensor that is stored quantised, and else the stored type. Integers stay as they are.
    pub dtype: Dtype,
    /// Optional: `ndim` axes of the stored tensor, in the order wanted.
    pub axes: *const i32,
    /// Optional: the indices along the first axis to read, in place of all.
    pub rows: *const i64,
    pub row_count: usize,
    /// LoRAs, merged in f32 before the conversion.
    pub adapters: *const Adapter,
    pub adapter_count: usize,
    /// Optional: the part to read, in place of all. Not with `rows`.
    pub part: WeightPart,
}
