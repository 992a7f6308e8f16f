//! GEMMs and convolutions, and the epilogue that they share.

use crate::Address;
use crate::declare::{flags, sources, structs};
use rillet_base::TensorMap;

sources! {
    EPILOGUE = ["gemm/epilogue.cuh", "gemm/epilogue.cu"] {
        /// The epilogue alone, after a library's GEMM or convolution.
        fn apply_epilogue;
    }
    GEMV = ["common/streaming.cuh", "gemm/epilogue.cuh", "gemm/gemv.cu"] {
        /// A GEMM of up to 16 rows.
        fn gemv;
    }
    HOPPER = [
        "common/swizzle.cuh", "common/hopper.cuh", "quantize/int8_groups.cuh", "gemm/epilogue.cuh", "gemm/hopper.cu",
    ] {
        /// A persistent GEMM or convolution on Hopper.
        fn gemm_hopper;
    }
    HOPPER_SMALL = ["common/swizzle.cuh", "common/hopper.cuh", "gemm/epilogue.cuh", "gemm/hopper_small.cu"] {
        /// A GEMM of one wave of small tiles on Hopper.
        fn gemm_hopper_small;
    }
    MMA = ["common/mma.cuh", "gemm/epilogue.cuh", "gemm/mma.cu"] {
        /// A GEMM or a convolution on sm_80 and later.
        fn gemm_mma;
    }
    WINOGRAD = ["gemm/winograd.cu"] {
        /// The one INT8 scale of frames after Winograd's transform, as [`RANGE_BLOCKS`] partial results.
        fn winograd_range;
        /// The input transform of Winograd's F(2, 3) along time.
        fn winograd_input;
    }
}

structs! {
    /// The epilogue's tensors. Strides are by frame, y, x and column.
    struct Epilogue in "gemm/epilogue.cuh" {
        row_scales: Address,
        column_scales: Address,
        out_scales: Address,
        bias: Address,
        addend: Address,
        addend_strides: [isize; 4],
    };

    /// The accumulators and the output of [`apply_epilogue`], by frame, y, x and column.
    struct Layout in "gemm/epilogue.cu" {
        shape: [usize; 4],
        acc_strides: [isize; 4],
        out_strides: [isize; 4],
    };

    /// The tensors of [`gemm_hopper`].
    struct Maps in "gemm/hopper.cu" {
        frames: [TensorMap; MAX_FRAMES],
        weights: TensorMap,
        out: TensorMap,
    };

    /// The sizes of [`gemm_hopper`].
    struct Geometry in "gemm/hopper.cu" {
        frames: i32,
        height: i32,
        width: i32,
        outputs: i32,
        depth_steps: i32,
        taps_t: i32,
        taps_x: i32,
        pad_y: i32,
        pad_x: i32,
        band: i32,
    };

    /// The operands of [`gemm_hopper_small`].
    struct OperandMaps in "gemm/hopper_small.cu" {
        inputs: TensorMap,
        weights: TensorMap,
    };

    /// The tensors and the sizes of [`gemm_mma`].
    struct Problem in "gemm/mma.cu" {
        frames: [Address; MAX_FRAMES],
        weights: Address,
        out: Address,
        out_strides: [isize; 3],
        pixel_bytes: i32,
        weight_bytes: i32,
        depth_bytes: i32,
        in_height: i32,
        in_width: i32,
        height: i32,
        width: i32,
        outputs: i32,
        taps_t: i32,
        pad_y: i32,
        pad_x: i32,
        band: i32,
    };

    /// The frames that [`winograd_input`] transforms.
    struct Frames in "gemm/winograd.cu" {
        values: [Address; 4],
        scales: [Address; 4],
        l2_norms: [Address; 4],
        pixels: usize,
        count: u32,
        channels: u32,
    };
}

flags! {
    /// The `EPILOGUE` macro: which parts the epilogue has.
    struct EpilogueParts in "gemm/epilogue.cuh" {
        column_scales: COLUMN_SCALES = 0,
        add_bias: ADD_BIAS = 1,
        gelu: GELU = 2,
        addend: ADDEND = 3,
        accumulate: ACCUMULATE = 4,
        row_scales: ROW_SCALES = 5,
        gated: GATED = 6,
        group_scales: GROUP_SCALES = 7,
        wide_groups: WIDE_GROUPS = 8,
        wide_out_groups: WIDE_OUT_GROUPS = 9,
    }
}

/// The input frames that one launch of [`gemm_hopper`] or [`gemm_mma`] has room for.
pub const MAX_FRAMES: usize = 8;
/// The blocks of [`winograd_range`], each of 1024 threads.
pub const RANGE_BLOCKS: usize = 32;
