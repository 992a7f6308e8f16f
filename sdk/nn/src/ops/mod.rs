//! Operations on tensors, each with its CPU code and its kernel launch.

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

pub use elementwise::{combine, distance, exact_gelu, largest, multiply};
pub use gather::{add_gathered, gather, indices, staged};
pub use gemm_input::GemmInput;
pub use group_norm::GroupNorm;
pub use moe::{Experts, Mixture, Routed};
pub use norm::{Norm, Residual, Statistic};
pub use qk_norm_rope::QkNormRope;
pub use quantized::{Bits, Quantized};
pub use rope::{Rotation, angle_table};
pub use sampling::{Choice, Draw, TokenSampler, TopKTopP};
