//! A denoising step of FloodDiffusion, apart from its GEMMs and its self-attention.

use crate::Address;
use crate::declare::{sources, structs};

sources! {
    STEP = ["motion/common.cuh", "motion/step.cu"] {
        /// Builds the network's inputs, the table of [`Row`]s and the attention ranges.
        fn motion_prepare;
        /// The gated residual add and AdaLN.
        fn motion_add_norm;
        /// As [`motion_add_norm`], with an f32 output.
        fn motion_add_norm_f32;
        /// RMSNorm and RoPE of queries and keys.
        fn motion_qk_norm_rope;
        /// The output head, guidance and the Euler step.
        fn motion_euler_step;
    }
    CROSS_ATTENTION = ["attention/softmax.cuh", "motion/common.cuh", "motion/cross_attention.cu"] {
        /// Each row's attention to its own prompt, in bf16.
        fn motion_cross_attention;
        /// The same in f32.
        fn motion_cross_attention_naive;
    }
}

structs! {
    /// One frame's token in one guidance pass.
    struct Row in "motion/common.cuh" {
        text: Address,
        tokens: u32,
        level: u32,
        position: u32,
        source: u32,
    };

    /// A frame's prompt and root trajectory.
    struct Frame in "motion/step.cu" {
        tiles: Address,
        tokens: u32,
        root: [f32; 3],
    };

    /// One stream at one step. The new frame's noise follows it.
    struct StreamState in "motion/step.cu" {
        steps: usize,
        cutoff: usize,
        latents: Address,
        out: Address,
        null_text: Address,
        null_tokens: u32,
        reads_prompts: u32,
        window: u32,
        first_row: u32,
        rows: u32,
        guidance: f32,
        frames: [Frame; MAX_WINDOW],
    } then noise;

    /// One f32 vector for each noise level.
    struct ByLevel in "motion/step.cu" {
        data: Address,
        stride: isize,
    };

    /// The tables of [`motion_add_norm`].
    struct Modulation in "motion/step.cu" {
        gate: ByLevel,
        scale: ByLevel,
        shift: ByLevel,
        unprompted_scale: ByLevel,
        unprompted_shift: ByLevel,
    };

    /// The sizes of [`motion_add_norm`].
    struct Counts in "motion/step.cu" {
        x_rows: u32,
        branch_rows: u32,
        first_unprompted: u32,
        block: u32,
    };

    /// The queries or the keys of [`motion_qk_norm_rope`].
    struct HeadRows in "motion/step.cu" {
        table: Address,
        x: Address,
        stride: isize,
        gains: Address,
        rows: usize,
    };
}

/// The frames that a [`StreamState`] has room for.
pub const MAX_WINDOW: usize = 150;
