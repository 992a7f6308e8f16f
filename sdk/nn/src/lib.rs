//! Building blocks for a model family's plugin. Each runs on the CPU and on CUDA, so a model is written once.
//!
//! | module | holds |
//! | --- | --- |
//! | [`ops`] | operations on tensors: fused norms, RoPE, a mixture of experts, token sampling, quantisation |
//! | [`layers`] | layers with weights: linear, convolution, self-attention, cross-attention, the MLP, AdaLN |
//! | [`load`] | reading checkpoints and their configs, with LoRAs and dry runs |
//! | [`memory`] | planning for a memory budget, and offloading layers |
//! | [`parallel`] | sharding weights and tokens over ranks |
//! | [`diffusion`] | schedules, solvers, guidance, step caches and the denoising loop |
//! | [`llm`] | KV contexts, prefill and token-by-token decoding |
//! | [`models`] | whole models that several families load: text and vision encoders, and VAEs |
//!
//! The items of every module but `parallel` and `llm` are also exported here. A family starts from `rillet-sdk`, which
//! has the traits that it implements. The tutorial in rillet's `docs/plugins.md` builds one.

pub mod diffusion;
pub mod layers;
pub mod llm;
pub mod load;
pub mod memory;
pub mod models;
pub mod ops;
pub mod parallel;

pub use diffusion::*;
pub use layers::*;
pub use load::*;
pub use memory::*;
pub use models::*;
pub use ops::*;

/// Elements of light work that are worth waking a thread for.
const TASK_ELEMENTS: usize = 1 << 16;

/// A GEMM with up to this many rows runs as a GEMV: its time is that of reading its weights and launching its kernels.
pub const GEMV_ROWS: usize = 16;
