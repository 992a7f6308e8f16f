//! The transformer, `HunyuanImage3Model`: attention and a mixture of experts in each layer, for text and image tokens
//! alike.

use crate::config::Config;
use crate::moe::{Moe, linear};
use crate::sequence::Position;
use rillet_nn::llm::{Embedding, ForwardBatch, ForwardMode, HiddenStates, QkNorm};
use rillet_nn::parallel::{own_heads, scaled};
use rillet_nn::{FusedLinear, Layers, Linear, Loader, Matrices, MoeConfig, Norm, RmsNorm, Share, Streamable};
use rillet_sdk::{Context, Dtype, Heads, Result, Tensor};

pub struct Transformer {
    pub embedding: Embedding,
    layers: Layers<DecoderLayer>,
    layer_count: usize,
    norm: RmsNorm,
    pub head: Streamable<Linear>,
}

/// `HunyuanImage3DecoderLayer`
#[derive(Clone)]
struct DecoderLayer {
    heads: usize,
    input_layernorm: RmsNorm,
    qkv_proj: Linear,
    qk_norm: QkNorm,
    o_proj: Linear,
    post_attention_layernorm: RmsNorm,
    moe: Moe,
}

impl DecoderLayer {
    /// With `kv_only`, the layer ends once its keys and values are stored.
    fn forward(
        &self,
        context: &Context,
        batch: &ForwardBatch,
        index: usize,
        x: &HiddenStates,
        kv_only: bool,
    ) -> Result<()> {
        // x += o_proj(attention(qk_norm(rope(qkv_proj(norm(x))))))
        let attention = batch.attention(context, index, self.heads)?;
        let h = x.normalized_for(&self.input_layernorm, &self.qkv_proj)?;
        let qkv = self.qkv_proj.apply(context, h)?;
        attention.qk_norm_rope(&qkv, &(0..batch.token_count()), &self.qk_norm)?;
        if kv_only {
            return attention.store_kv();
        }
        let attended = attention.attend(&[&self.o_proj])?;
        x.add(|sum| self.o_proj.add_into(context, &attended, sum))?;

        // x += moe(norm(x))
        let h = x.normalized(&self.post_attention_layernorm)?;
        self.moe.add_to(context, batch, h, x)
    }

    fn load(loader: &Loader, config: &Config, (mixture, shared): (MoeConfig, usize)) -> Result<Self> {
        let (&Config { width, heads, key_heads, head_size, epsilon, .. }, attention) = (config, loader.at("self_attn"));
        let head_norm = |name| attention.floats(name, &[head_size]);
        let attended = scaled(&own_heads(loader.context, [heads, key_heads]).queries, head_size);
        let row_parallel = FusedLinear { share: Share::Inputs(&attended), ..FusedLinear::default() };
        Ok(Self {
            heads,
            input_layernorm: RmsNorm::load(&loader.at("input_layernorm"), width, epsilon)?,
            qkv_proj: load_qkv(&attention, config)?,
            qk_norm: QkNorm {
                weights: [head_norm("query_layernorm.weight")?, head_norm("key_layernorm.weight")?],
                epsilon,
                rope_first: true,
                grouped: true,
            },
            o_proj: linear(&attention, "o_proj", [width, heads * head_size], row_parallel)?,
            post_attention_layernorm: RmsNorm::load(&loader.at("post_attention_layernorm"), width, epsilon)?,
            moe: Moe::load(&loader.at("mlp"), mixture, shared)?,
        })
    }
}

impl Matrices for DecoderLayer {
    fn matrices(&mut self) -> Vec<&mut Tensor> {
        [self.qkv_proj.matrix(), self.o_proj.matrix()].into_iter().chain(self.moe.matrices()).collect()
    }
}

impl Transformer {
    pub fn load(loader: &Loader, config: &Config) -> Result<Self> {
        let (shape, layer_count) = ([config.vocabulary, config.width], config.layers.len());
        let layer = |loader: &Loader, index: usize| DecoderLayer::load(loader, config, config.layers[index]);
        Ok(Self {
            embedding: Embedding::load(loader, "model.wte.weight", shape)?,
            layers: Layers::load(loader, "loading the network", "model.layers", layer_count, layer)?,
            layer_count,
            norm: RmsNorm::load(&loader.at("model.ln_f"), config.width, config.epsilon)?,
            head: Streamable::load(loader, |loader| {
                linear(loader, "lm_head", shape, FusedLinear { output: Some(Dtype::F32), ..FusedLinear::default() })
            })?,
        })
    }

    /// The norm before the LM head. Image tokens skip it.
    pub fn final_norm(&self) -> Norm<'_> {
        self.norm.norm()
    }

    /// Runs every layer on the hidden states `x`, in place. Unless it `needs_output`, a prefill stops at the last keys
    /// and values.
    pub fn forward(&self, context: &Context, batch: &ForwardBatch, x: &Tensor, needs_output: bool) -> Result<()> {
        let x = HiddenStates::new(context, x);
        for next in self.layers.each(context, 0..self.layer_count) {
            let (index, layer) = next?;
            if batch.sequences.is_empty() {
                // A rank with no guidance branch to run still serves other ranks' tokens with its experts.
                layer.moe.add_to(context, batch, x.normalized(&layer.post_attention_layernorm)?, &x)?;
            } else {
                let kv_only = batch.mode == ForwardMode::Prefill && !needs_output && index + 1 == self.layer_count;
                layer.forward(context, batch, index, &x, kv_only)?;
            }
        }
        Ok(())
    }
}

/// 2D RoPE, as host f32 `[positions, head size]`. Channel pairs alternate between y and x.
pub fn rope_table(config: &Config, positions: &[Position]) -> Tensor {
    let frequencies: Vec<f64> =
        (0..config.head_size / 2).map(|pair| config.theta.powf(-2.0 * pair as f64 / config.head_size as f64)).collect();
    rillet_nn::rope_table(positions.len(), config.head_size, |row, pair| {
        positions[row][pair % 2] as f64 * frequencies[pair]
    })
}

/// In the checkpoint, each KV head follows the query heads that read it. A tensor-parallel rank with only some of those
/// query heads reads two ranges.
fn load_qkv(loader: &Loader, &Config { width, heads, key_heads, head_size, .. }: &Config) -> Result<Linear> {
    let (Heads { queries, keys }, readers) = (own_heads(loader.context, [heads, key_heads]), heads / key_heads);
    let (groups, first) = (scaled(&keys, readers + 2), queries.start + 2 * keys.start);
    let runs = if queries.len() < readers {
        vec![first..first + queries.len(), groups.end - 2..groups.end]
    } else {
        Vec::from([groups])
    };
    let runs: Vec<_> = runs.iter().map(|run| scaled(run, head_size)).collect();
    let (parts, share) = (&vec![("qkv_proj", (heads + 2 * key_heads) * head_size); runs.len()], Share::Outputs(&runs));
    Linear::load_fused(
        loader,
        FusedLinear {
            parts,
            inputs: &[width],
            large: true,
            unquantized_few_rows: true,
            share,
            ..FusedLinear::default()
        },
    )
}
