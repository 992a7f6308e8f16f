//! What Hopper's two attention kernels share.

pub mod bf16;
pub mod eight_bit;

use super::Heads;
use crate::Address;
use crate::declare::structs;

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
        first_share: i32,
        spare_blocks: i32,
        sequences: [Sequence; MAX_SEQUENCES],
    };
}

/// The sequences that one launch has room for.
pub const MAX_SEQUENCES: usize = 12;
