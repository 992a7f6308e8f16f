//! 8-bit attention on Hopper.

use crate::Address;
use crate::declare::{sources, structs};

sources! {
    SOURCE = [
        "common/swizzle.cuh", "common/hopper.cuh",
        "quantize/int8_groups.cuh",
        "attention/heads.cuh",
        "attention/packed_kv.cuh",
        "attention/softmax.cuh",
        "attention/hopper/scheduler.cuh",
        "attention/hopper/epilogue.cuh",
        "attention/hopper/eight_bit.cu",
    ] {
        /// Attention over packed keys and values.
        fn attention_hopper_8bit;
        /// Merges the tiles that were split along their keys.
        fn combine_splits;
    }
}

structs! {
    /// A run of packed keys and values.
    struct Extent in "attention/hopper/eight_bit.cu" {
        tiles: Address,
        first_row: i32,
        rows: i32,
    };
}
