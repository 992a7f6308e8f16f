//! Attention for sm_80 and later.

pub mod hopper;
pub mod packed;

use crate::Address;
use crate::declare::{sources, structs};
use rillet_base::Tensor;

sources! {
    MMA = ["common/mma.cuh", "attention/heads.cuh", "attention/request.cuh", "attention/mma.cu"] {
        /// bf16 attention on the tensor cores.
        fn attention_mma;
    }
    MMA_8BIT = [
        "common/swizzle.cuh",
        "common/mma.cuh",
        "attention/heads.cuh",
        "attention/request.cuh",
        "attention/packed_kv.cuh",
        "attention/softmax.cuh",
        "attention/mma_8bit.cu",
    ] {
        /// INT8 attention over packed keys and values.
        fn attention_mma_8bit;
    }
    NAIVE = ["attention/heads.cuh", "attention/request.cuh", "attention/naive.cu"] {
        /// Attention for any types and head size.
        fn attention_naive;
        /// The softmax between two GEMMs, for wide heads.
        fn softmax_rows;
        /// Uploads part of a table of sequences and extents.
        fn write_table;
    }
    DECODE = ["attention/heads.cuh", "attention/request.cuh", "attention/softmax.cuh", "attention/decode.cu"] {
        /// Attention for sequences of one query, over one split of their keys.
        fn attention_decode;
        /// Merges the splits of [`attention_decode`].
        fn combine_decode_splits;
    }
}

structs! {
    /// A `[tokens, heads, ..]` tensor. The default stands for none.
    struct Heads in "attention/heads.cuh" {
        address: Address,
        row_stride: isize,
        head_stride: isize,
    };

    /// A run of keys and values.
    struct Extent in "attention/request.cuh" {
        keys: Heads,
        values: Heads,
        key_scales: Heads,
        value_scales: Heads,
        rows: usize,
    };

    /// A run of queries, and the extents that they attend to.
    struct Sequence in "attention/request.cuh" {
        first_query: usize,
        queries: usize,
        first_extent: usize,
        extents: usize,
        first_tile: usize,
    };

    /// A request. Its sequences and extents follow it, or are at `table`.
    struct Request in "attention/request.cuh" {
        queries: Heads,
        query_scales: Heads,
        out: Heads,
        bias: Heads,
        bias_key_stride: isize,
        log_sum_exp: Address,
        ranges: Address,
        heads: usize,
        group: usize,
        sequence_count: usize,
        table: Address,
    } then words;

    /// The words that one [`write_table`] uploads.
    struct Piece in "attention/naive.cu" {
        words: [u64; PIECE_WORDS],
    };
}

pub const PIECE_WORDS: usize = 256;

impl From<&Tensor> for Heads {
    fn from(tensor: &Tensor) -> Self {
        Self { address: tensor.into(), row_stride: tensor.strides()[0], head_stride: tensor.strides()[1] }
    }
}

impl From<&Option<Tensor>> for Heads {
    fn from(tensor: &Option<Tensor>) -> Self {
        tensor.as_ref().map(Self::from).unwrap_or_default()
    }
}
