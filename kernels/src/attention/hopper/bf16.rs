//! bf16 attention on Hopper.

use crate::declare::{sources, structs};
use rillet_base::TensorMap;

sources! {
    SOURCE = [
        "common/swizzle.cuh", "common/hopper.cuh",
        "quantize/int8_groups.cuh",
        "attention/heads.cuh",
        "attention/softmax.cuh",
        "attention/hopper/scheduler.cuh",
        "attention/hopper/epilogue.cuh",
        "attention/hopper/bf16.cu",
    ] {
        /// Attention over keys and values in place.
        fn attention_hopper_bf16;
        /// Merges the tiles that were split along their keys.
        fn combine_splits;
    }
}

structs! {
    /// The tensor maps of one extent.
    struct KvMaps in "attention/hopper/bf16.cu" {
        keys: TensorMap,
        values: TensorMap,
    };

    /// The queries' tensor map, which `MAX_EXTENTS` of [`KvMaps`] follow.
    struct Maps in "attention/hopper/bf16.cu" {
        queries: TensorMap,
    } then at;

    /// The rows of one extent, within its tensor maps.
    struct Extent in "attention/hopper/bf16.cu" {
        first_row: i32,
        rows: i32,
    };
}
