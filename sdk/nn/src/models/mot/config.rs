//! The sizes in a Qwen2 `llm_config.json`.

use crate::llm::Rope;
use crate::{ConfigSection, GATED_RUN, QkNormRope, TokenSampler, bytes_of};
use rillet_sdk::abi::Divisible;
use rillet_sdk::{Context, Result, ensure};

/// For the memory estimate: about how many tensors of the hidden size a forward pass holds.
const WIDE_TENSORS: usize = 6;

/// The sizes that both experts share.
#[derive(Clone)]
pub struct MotConfig {
    /// `hidden_size`
    pub width: usize,
    /// `intermediate_size`
    pub mlp_width: usize,
    /// `num_hidden_layers`
    pub layers: usize,
    /// `num_attention_heads`
    pub heads: usize,
    /// `num_key_value_heads`
    pub key_heads: usize,
    /// `vocab_size`
    pub vocabulary: usize,
    /// `rms_norm_eps`
    pub epsilon: f32,
    /// From `rope_theta` and `rope_scaling`.
    pub rope: Rope,
    /// `max_position_embeddings`
    pub max_positions: usize,
    /// Under multimodal RoPE, how far apart in time the frames of an image block are.
    pub frame_distance: usize,
}

impl MotConfig {
    /// Refuses sizes that the kernels cannot run.
    pub fn read(llm: &ConfigSection) -> Result<Self> {
        llm.choice("hidden_act", &["silu"])?;
        let (file, width) = (llm.0, llm.size("hidden_size")?);
        let (heads, key_heads) = (llm.size("num_attention_heads")?, llm.size("num_key_value_heads")?);
        let (mlp_width, vocabulary) =
            (llm.size("intermediate_size")?, llm.size("vocab_size")?.min(TokenSampler::MAX_VOCABULARY));
        ensure!(
            width.is_multiple_of(heads)
                && heads.is_multiple_of(key_heads)
                && QkNormRope::supports_head_size(width / heads),
            Unsupported,
            "{file}: a width of {width} with {heads} and {key_heads} heads; a head must be a power of two from 16 to 512"
        );
        ensure!(
            mlp_width.is_multiple_of(GATED_RUN),
            Unsupported,
            "{file}: `intermediate_size` must be a multiple of {GATED_RUN}"
        );
        Ok(Self {
            width,
            mlp_width,
            layers: llm.size("num_hidden_layers")?,
            heads,
            key_heads,
            vocabulary,
            epsilon: llm.number("rms_norm_eps", Some(1e-6))? as f32,
            rope: Rope::read(llm, width / heads)?,
            max_positions: llm.size_or("max_position_embeddings", Some(32768))?,
            frame_distance: 2,
        })
    }

    /// The channels of one attention head.
    pub fn head_size(&self) -> usize {
        self.width / self.heads
    }

    /// The layers, the KV heads and the head size, as [`KvContext::new`](crate::llm::KvContext::new) takes them.
    pub fn kv_layout(&self) -> [usize; 3] {
        [self.layers, self.key_heads, self.head_size()]
    }

    /// How ranks can share a model whose requests have up to this many guidance branches.
    pub fn divisible(&self, branches: usize) -> Divisible {
        Divisible {
            heads: self.heads,
            key_heads: self.key_heads,
            tensor_ranks: self.mlp_width / self.mlp_unit(),
            branches,
            usual_branches: 2,
            splits_weights: 1,
            ..Divisible::default()
        }
    }

    /// About the memory of a request's KV cache and activations. `latent_tokens` counts those of every guidance branch.
    pub fn work_bytes(&self, context: &Context, context_tokens: usize, latent_tokens: usize) -> usize {
        let size = context.dtype().size();
        let cache = bytes_of(&[context_tokens, self.layers, 2, self.key_heads, self.head_size(), size]);
        let activations =
            bytes_of(&[context_tokens.max(latent_tokens), WIDE_TENSORS * self.width + self.mlp_width, size]);
        cache + activations / context.layout().sequence.count
    }

    /// Tensor parallelism splits the MLP's channels in multiples of this. FP8 needs multiples of 16.
    pub fn mlp_unit(&self) -> usize {
        if self.mlp_width.is_multiple_of(2 * GATED_RUN) { 2 * GATED_RUN } else { GATED_RUN }
    }
}
