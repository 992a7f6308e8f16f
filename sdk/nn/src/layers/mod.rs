//! Layers that hold weights.
//!
//! The transformer layers take the residual stream and the norm that precedes them, since the pending residual add, the
//! norm and the quantisation of a GEMM's input run as one kernel. A diffusion transformer's block is then:
//!
//! ```
//! # use rillet_nn::{Residual, layers::*};
//! # use rillet_sdk::{Context, Result, Tensor};
//! struct Block {
//!     ada_ln: AdaLn,
//!     attention: SelfAttention,
//!     mlp: Mlp,
//! }
//!
//! impl Block {
//!     fn forward(&self, context: &Context, x: &mut Residual, time: &Tensor, inputs: SelfAttentionInputs) -> Result<()> {
//!         let [attention, mlp] = self.ada_ln.forward(context, time)?;
//!         let y = self.attention.forward(context, x, attention.norm(), inputs)?;
//!         x.add(context, y, attention.gate.as_ref())?;
//!         let y = self.mlp.forward(context, x, mlp.norm())?;
//!         x.add(context, y, mlp.gate.as_ref())
//!     }
//! }
//! ```

mod ada_ln;
mod attention;
pub(crate) mod conv_cache;
pub(crate) mod convolution;
mod cross_attention;
pub(crate) mod linear;
mod mlp;
mod norms;
mod self_attention;
pub(crate) mod spatial_attention;
mod token_shard;
pub(crate) mod upsample;
mod winograd_conv;

pub use ada_ln::{AdaLn, FinalAdaLn, Modulation};
pub use attention::AttentionConfig;
pub use conv_cache::{ConvCache, with_frames};
pub use convolution::Conv;
pub use cross_attention::{CrossAttention, CrossAttentionKv, PromptKv};
pub use linear::{FusedLinear, Linear, Share};
pub use mlp::Mlp;
pub use norms::{LayerNorm, RmsNorm};
pub use self_attention::{KvSource, NoKvCache, SelfAttention, SelfAttentionInputs};
pub use spatial_attention::SpatialAttention;
pub use token_shard::TokenShard;
pub use upsample::{Duplicate, Upsample};
pub use winograd_conv::WinogradConv;
