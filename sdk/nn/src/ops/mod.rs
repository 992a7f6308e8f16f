//! Operations on tensors. Each runs on the context's device: as a kernel of `rillet-kernels` on CUDA, and on the
//! runtime's threads on the CPU. GEMM, convolution and attention are the core's, and are methods of
//! [`Context`](rillet_sdk::Context).
//!
//! | to do | use |
//! | --- | --- |
//! | a residual add, LayerNorm, RMSNorm, AdaLN or RoPE | [`Residual`] and [`Norm`] |
//! | a weighted sum, as in a solver's step | [`combine`] |
//! | ReLU, a soft clamp or a threshold | [`Activation`] |
//! | an embedding lookup | [`gather()`] |
//! | QK norm and RoPE into a KV cache | [`QkNormRope`] |
//! | GroupNorm | [`GroupNorm`] |
//! | a mixture of experts | [`Experts`] |
//! | sampling a token | [`TokenSampler`] |
//! | FP8, INT8 or 4-bit weights | [`Quantized`] |
//!
//! Every operation checks its tensors, and gives an error that names the argument if one is on another device, has the
//! wrong type, shape or layout, is read-only where it is written, or partly overlaps an output. *Dense* means
//! contiguous in row-major order. On CUDA, an operation only queues its work, unless it says that it waits.

mod activation;
mod check;
pub(crate) mod elementwise;
pub(crate) mod gather;
pub(crate) mod gemm_input;
pub(crate) mod group_norm;
pub mod int4;
pub(crate) mod moe;
pub(crate) mod norm;
pub(crate) mod qk_norm_rope;
pub(crate) mod quantized;
pub(crate) mod rope;
pub(crate) mod sampling;
pub(crate) mod winograd;

pub use activation::Activation;
pub use elementwise::{abs_max, combine, distance, exact_gelu, multiply, raise_to_rms_difference};
pub use gather::{add_gathered, gather, indices, stage_indices};
pub use gemm_input::{GemmInput, RowFormat};
pub use group_norm::GroupNorm;
pub use moe::{Experts, MoeConfig, MoeInputs};
pub use norm::{Norm, NormKind, Residual};
pub use qk_norm_rope::QkNormRope;
pub use quantized::{Quantized, WeightBits};
pub use rillet_sdk::hadamard::hadamard_size;
pub use rope::{Rope, rope_table};
pub use sampling::{Choice, Draw, TokenSampler};
