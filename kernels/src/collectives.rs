//! The arithmetic around collectives.

use crate::declare::{sources, structs};

sources! {
    REDUCE = ["collectives/reduce.cu"] {
        /// Adds up the ranks' parts of an all-reduce.
        fn accumulate;
        /// Merges two partial results of ring attention.
        fn merge_attention;
        /// Maps key ranges onto the keys that a rank holds.
        fn renumber_key_ranges;
    }
}

structs! {
    /// A run of keys that is kept.
    struct KeyRun in "collectives/reduce.cu" {
        start: i32,
        end: i32,
    };

    /// All the keys that are kept.
    struct Kept in "collectives/reduce.cu" {
        runs: [KeyRun; 3],
    };
}
