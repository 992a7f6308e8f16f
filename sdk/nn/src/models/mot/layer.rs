//! One decoder layer of the mixture of transformers: `Qwen2MoTDecoderLayer` in the publisher's code.

use super::MotConfig;
use crate::llm::{GatedMlp, HiddenStates, PackedAttention, QkNorm};
use crate::parallel::{own_heads, own_mlp_channels, scaled};
use crate::{FusedLinear, Linear, Loader, Matrices, RmsNorm, Share};
use rillet_sdk::{Context, Result, Tensor};
use std::ops::Range;

/// One expert's weights in one layer.
#[derive(Clone)]
pub struct Layer {
    input_layernorm: RmsNorm,
    qkv_proj: Linear,
    qk_norm: QkNorm,
    o_proj: Linear,
    post_attention_layernorm: RmsNorm,
    mlp: GatedMlp,
}

/// Each range of tokens goes through its own expert's weights, and all tokens meet in one attention. With `kv_only`,
/// the layer ends once its keys and values are stored.
pub fn forward(
    context: &Context,
    experts: &[(&Layer, &Range<usize>)],
    attention: &PackedAttention,
    x: &HiddenStates,
    kv_only: bool,
) -> Result<()> {
    // x += o_proj(attention(rope(qk_norm(qkv_proj(norm(x))))))
    for (expert, tokens) in experts {
        let h = x.slice(tokens).normalized_for(&expert.input_layernorm, &expert.qkv_proj)?;
        let qkv = expert.qkv_proj.apply(context, h)?;
        attention.qk_norm_rope(&qkv, tokens, &expert.qk_norm)?;
    }
    if kv_only {
        return attention.store_kv();
    }
    // Attention orders tokens by sequence, and `x` by expert.
    let o_projs: Vec<_> = experts.iter().map(|(expert, _)| &expert.o_proj).collect();
    let attended =
        if experts.len() > 1 { attention.attend_and_reorder(&o_projs)? } else { attention.attend(&o_projs)? };
    let of = |all: &Tensor, tokens: &Range<usize>| all.slice(0, tokens.clone());
    x.add(|sum| {
        experts.iter().try_for_each(|(expert, tokens)| {
            expert.o_proj.add_into(context, attended.rows((*tokens).clone()), &of(sum, tokens))
        })
    })?;

    // x += mlp(norm(x))
    x.add(|sum| {
        experts.iter().try_for_each(|(expert, tokens)| {
            let h = x.slice(tokens).normalized_for(&expert.post_attention_layernorm, &expert.mlp.gate_up_proj)?;
            expert.mlp.add_into(context, h, &of(sum, tokens))
        })
    })
}

impl Layer {
    pub fn load(loader: &Loader, config: &MotConfig, suffix: &str) -> Result<Self> {
        let MotConfig { width, mlp_width, epsilon, .. } = *config;
        let (attention, mlp, key_width) =
            (loader.at("self_attn"), loader.at(format!("mlp{suffix}")), config.key_heads * config.head_size());
        let norm = |name: &str| RmsNorm::load(&loader.at(format!("{name}{suffix}")), width, epsilon);
        let head_norm = |name: &str| attention.floats(&format!("{name}{suffix}.weight"), &[config.head_size()]);
        let [q, k, v, o] = ["q", "k", "v", "o"].map(|name| format!("{name}_proj{suffix}"));
        let large = || FusedLinear { large: true, unquantized_few_rows: suffix.is_empty(), ..FusedLinear::default() };
        let (heads, channels) = (
            own_heads(loader.context, [config.heads, config.key_heads]),
            own_mlp_channels(loader.context, mlp_width, config.mlp_unit()),
        );
        let [queries, keys] = [&heads.queries, &heads.keys].map(|heads| scaled(heads, config.head_size()));
        Ok(Self {
            input_layernorm: norm("input_layernorm")?,
            qkv_proj: Linear::load_fused(
                &attention,
                FusedLinear {
                    parts: &[(&q, width), (&k, key_width), (&v, key_width)],
                    inputs: &[width],
                    biased: true,
                    share: Share::Outputs(&[queries.clone(), keys.clone(), keys]),
                    ..large()
                },
            )?,
            qk_norm: QkNorm {
                weights: [head_norm("q_norm")?, head_norm("k_norm")?],
                epsilon,
                rope_first: false,
                grouped: false,
            },
            o_proj: Linear::load_fused(
                &attention,
                FusedLinear { parts: &[(&o, width)], inputs: &[width], share: Share::Inputs(&queries), ..large() },
            )?,
            post_attention_layernorm: norm("post_attention_layernorm")?,
            mlp: GatedMlp {
                gate_up_proj: Linear::load_fused(
                    &mlp,
                    FusedLinear {
                        parts: &[("gate_proj", mlp_width), ("up_proj", mlp_width)],
                        inputs: &[width],
                        gated: true,
                        share: Share::Outputs(&[channels.clone(), channels.clone()]),
                        ..large()
                    },
                )?,
                down_proj: Linear::load_fused(
                    &mlp,
                    FusedLinear {
                        parts: &[("down_proj", width)],
                        inputs: &[mlp_width],
                        share: Share::Inputs(&channels),
                        ..large()
                    },
                )?,
            },
        })
    }
}

impl Matrices for Layer {
    fn matrices(&mut self) -> Vec<&mut Tensor> {
        [self.qkv_proj.matrix(), self.o_proj.matrix()].into_iter().chain(self.mlp.matrices()).collect()
    }
}
