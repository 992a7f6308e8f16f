//! A mixture of experts: routing and grouped GEMMs.

use crate::Address;
use crate::declare::{sources, structs};
use rillet_base::TensorMap;

sources! {
    ROUTING = ["moe/common.cuh", "moe/routing.cu"] {
        /// Picks each token's experts.
        fn moe_top_k;
        /// Sorts the choices into slots by expert, and cuts those into tiles.
        fn moe_sort;
        /// Copies each token to its slots.
        fn moe_permute;
        /// Adds to each token the weighted sum of its slots.
        fn moe_combine;
    }
    PORTABLE = ["common/streaming.cuh", "quantize/int4.cuh", "moe/common.cuh", "moe/weights.cuh", "moe/grouped_gemm.cu"] {
        /// Dequantises the experts' weights to bf16.
        fn moe_dequantize;
        /// The grouped GEMM for any type and depth.
        fn grouped_gemm_naive;
        /// The grouped GEMM on the tensor cores, for few tokens.
        fn grouped_gemm_mma;
    }
    TILED = ["common/streaming.cuh", "common/mma.cuh", "quantize/int4.cuh", "moe/common.cuh", "moe/weights.cuh", "moe/grouped_gemm_tiled.cu"] {
        /// Quantises inputs to INT8, with a scale for each group of columns.
        fn moe_quantize;
        /// The grouped GEMM on sm_80 and later, for many tokens.
        fn grouped_gemm_tiled;
    }
    HOPPER = ["common/swizzle.cuh", "common/hopper.cuh", "quantize/int4.cuh", "moe/common.cuh", "moe/grouped_gemm_hopper.cu"] {
        /// The grouped GEMM on Hopper, for many tokens.
        fn grouped_gemm_hopper;
    }
}

structs! {
    /// Consecutive slots of one expert.
    struct Tile in "moe/common.cuh" {
        expert: i32,
        first: i32,
        count: i32,
        tiles: i32,
    };

    /// One weight matrix of every expert.
    struct ExpertWeights in "moe/common.cuh" {
        values: Address,
        group_scales: Address,
        scales: Address,
        outputs: usize,
        depth: usize,
    };

    /// The argument of [`grouped_gemm_hopper`].
    struct GroupedGemm in "moe/grouped_gemm_hopper.cu" {
        inputs: TensorMap,
        weights: TensorMap,
        experts: ExpertWeights,
        tiles: Address,
        slot_scales: Address,
        out: Address,
    };
}
