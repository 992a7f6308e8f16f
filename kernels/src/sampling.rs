//! Token sampling and classifier-free guidance.

use crate::declare::{sources, structs};

sources! {
    TOKENS = ["sampling/radix_select.cuh", "sampling/tokens.cu"] {
        /// Finds the least likely token of each row that top-k and top-p keep.
        fn top_k_top_p_cutoffs;
        /// Reduces each part of a row of logits to a [`Candidate`].
        fn sample_tokens;
    }
    GUIDANCE = ["sampling/guidance.cu"] {
        /// Guidance over text and image conditions, with renormalisation.
        fn classifier_free_guidance;
    }
}

structs! {
    /// How to sample one row. `forced` is a token to return, or negative. A `top_k` of 0 keeps every token.
    struct Draw in "sampling/tokens.cu" {
        temperature: f32,
        forced: i32,
        key: u64,
        top_k: u32,
        top_p: f32,
        banned_groups: u32,
        padding: u32,
    };

    /// The best token of part of a row, and that part's share of the softmax's denominator.
    struct Candidate in "sampling/tokens.cu" {
        score: f32,
        token: f32,
        logit: f32,
        max_logit: f32,
        sum_exp: f32,
    };
}
