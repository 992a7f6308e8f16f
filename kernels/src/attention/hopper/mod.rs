//! What Hopper's two attention kernels share, and the 8-bit KV format.

pub mod bf16;
pub mod eight_bit;

use super::Heads;
use crate::Address;
use crate::declare::{sources, structs};

sources! {
    PACK_KV = [
        "common/hopper.cuh",
        "attention/heads.cuh",
        "attention/hopper/packed_kv.cuh",
        "attention/hopper/pack_kv.cu",
    ] {
        /// Packs keys and values into [`PackedTile`]s.
        fn pack_kv;
        /// Raises an FP8 output's scale to cover packed values.
        fn output_scale_packed;
        /// Raises an FP8 output's scale to cover bf16 values.
        fn output_scale_bf16;
    }
}

structs! {
    /// A run of queries, and the extents that they attend to.
    struct Sequence in "attention/hopper/scheduler.cuh" {
        first_query: i32,
        queries: i32,
        first_extent: i32,
        extents: i32,
        first_tile: i32,
        keys: i32,
    };

    /// The sequences of one launch, and how their tiles are scheduled.
    struct Request in "attention/hopper/scheduler.cuh" {
        queries: Heads,
        query_scales: Heads,
        out: Heads,
        bias: Heads,
        log_sum_exp: Address,
        ranges: Address,
        out_scale: Address,
        out_scales: Address,
        partials: Address,
        heads: i32,
        group: i32,
        tiles: i32,
        sequence_count: i32,
        whole_tiles: i32,
        split_tiles: i32,
        splits: i32,
        work_items: i32,
        sequences: [Sequence; MAX_SEQUENCES],
    };

    /// The bf16 means of a tile's keys and of its values.
    struct Means in "attention/hopper/packed_kv.cuh" {
        key: [u16; 128],
        value: [u16; 128],
    };

    /// The int8 keys and FP8 values of 128 tokens of one head, less their means.
    struct PackedTile in "attention/hopper/packed_kv.cuh" {
        keys: [u8; 128 * 128],
        values: [u8; 128 * 128],
        key_scale: f32,
        value_scale: f32,
        value_mean_scale: f32,
        unused: f32,
        means: Means,
        padding: [f32; 28],
    };
}

/// The sequences that one launch has room for.
pub const MAX_SEQUENCES: usize = 12;
