//! Token sampling and classifier-free guidance.

use crate::declare::{sources, structs};

sources! {
    TOKENS = ["sampling/tokens.cu"] {
        /// Reduces each part of a row of logits to a [`Candidate`].
        fn sample_tokens;
    }
    GUIDANCE = ["sampling/guidance.cu"] {
        /// Guidance over text and image conditions, with renormalisation.
        fn classifier_free_guidance;
    }
}

structs! {
    /// How to sample one row. `forced` is a token to return, or negative.
    struct Draw in "sampling/tokens.cu" {
        temperature: f32,
        forced: i32,
        key: u64,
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
