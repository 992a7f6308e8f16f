//! Norms, with the residual adds and RoPE that are fused into them.

use crate::Address;
use crate::declare::{flags, sources, structs};

sources! {
    ADD_NORM = ["norm/add_norm.cu"] {
        /// A residual add, norm, modulation, activation, RoPE, Hadamard rotation and quantisation in one pass.
        fn add_norm;
    }
    GROUP_NORM = ["norm/group_norm.cu"] {
        /// Partial sums of each channel and of its squares.
        fn group_norm_sums;
        /// GroupNorm's scale and shift for each channel, from those sums.
        fn group_norm_affine;
    }
    QK_NORM_ROPE = ["norm/qk_norm_rope.cu"] {
        /// Splits a fused QKV projection, with RMSNorm and RoPE. Its last argument is a slice of [`Target`].
        fn qk_norm_rope;
    }
}

structs! {
    /// One f32 vector for each group of rows.
    struct Table in "norm/add_norm.cu" {
        data: Address,
        stride: isize,
    };

    /// The RoPE of [`add_norm`].
    struct Rope in "norm/add_norm.cu" {
        frame_angles: Address,
        spatial_angles: Address,
        frame_tokens: usize,
        frame_channels: usize,
        kept_channels: usize,
    };

    /// One extent of a KV cache that [`qk_norm_rope`] writes.
    struct Target in "norm/qk_norm_rope.cu" {
        keys: Address,
        values: Address,
        rows: usize,
    };

    /// The sizes of [`qk_norm_rope`].
    struct Counts in "norm/qk_norm_rope.cu" {
        rows: u32,
        query_heads: u32,
        key_heads: u32,
        query_rows: u32,
        angle_rows: u32,
    };
}

flags! {
    /// The `STAGES` macro: which parts of [`add_norm`] run.
    struct Stages in "norm/add_norm.cu" {
        bias: BIAS = 0,
        add: ADD = 1,
        gate: GATE = 2,
        write_out: WRITE_OUT = 3,
        layer_norm: LAYER_NORM = 4,
        rms_norm: RMS_NORM = 5,
        write_sum: WRITE_SUM = 6,
        scale: SCALE = 7,
        shift: SHIFT = 8,
        silu: SILU = 9,
        rope: ROPE = 10,
        row_scales: ROW_SCALES = 11,
        hadamard: HADAMARD = 12,
    }
}
