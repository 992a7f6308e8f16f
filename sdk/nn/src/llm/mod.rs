//! What decoder-only language models share, including those that also denoise images.
//!
//! - A [`KvContext`] holds one sequence's keys and values. Forks and the prefix cache share them without a copy.
//! - A [`ForwardBatch`] packs the new tokens of several sequences, to prefill, denoise or decode them in one pass.
//! - A decoder layer is written with [`HiddenStates`], [`PackedAttention`] and [`GatedMlp`], which hide tensor parallelism.
//! - A [`TokenDecoder`] gives each sequence its next token in one CUDA graph, and a [`Transcript`] collects the reply.
//! - A [`DenoisingGraph`] runs the layers of a denoising step as one CUDA graph.

mod batch;
mod checkpoint;
mod decode;
mod denoising_graph;
mod embedding;
mod kv_context;
mod layer;
mod options;
mod rope;
mod tokens;
mod transcript;

pub use batch::{ForwardBatch, ForwardMode, PackedAttention, QkNorm, TokenSharding};
pub use checkpoint::{find_network, sized_by};
pub use decode::{DecodeInput, DecodeOutput, LanguageModel, TokenDecoder, max_batched_tokens};
pub use denoising_graph::DenoisingGraph;
pub use embedding::Embedding;
pub use kv_context::{Fingerprint, KvContext, TOKEN_BITS, token_of};
pub use layer::{GatedMlp, HiddenStates};
pub use options::{check_forced_tokens, integers, pair, refuse_unused, warn_unused};
pub use rope::{Position, Rope};
pub use tokens::{ControlTokens, TextLimits, run_tokenizer, special_id, text_ids};
pub use transcript::{Sampling, Transcript, text_tensor, token_tensor};
