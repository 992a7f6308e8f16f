//! A transformer block: the publisher's `WanAttentionBlock`.

use crate::network::Config;
use rillet_nn::layers::{AdaLn, CrossAttention, LayerNorm, Mlp, PromptKv, SelfAttention, SelfAttentionInputs};
use rillet_nn::{Loader, Matrices, Residual};
use rillet_sdk::{Context, Result, Tensor};

#[derive(Clone)]
pub struct Block {
    modulation: AdaLn,
    self_attn: SelfAttention,
    /// The norm before cross-attention.
    norm3: Option<LayerNorm>,
    cross_attn: CrossAttention,
    ffn: Mlp,
}

impl Block {
    pub fn load(loader: &Loader, config: &Config) -> Result<Self> {
        let Config { width, ffn_width, epsilon, .. } = *config;
        Ok(Self {
            modulation: AdaLn::load(loader, "modulation", width, epsilon)?,
            self_attn: SelfAttention::load(&loader.at("self_attn"), &config.attention())?,
            norm3: config.cross_norm.then(|| LayerNorm::load(&loader.at("norm3"), width, epsilon)).transpose()?,
            cross_attn: CrossAttention::load(&loader.at("cross_attn"), &config.attention())?,
            ffn: Mlp::load(&loader.at("ffn"), ["0", "2"], width, ffn_width)?,
        })
    }

    /// `time` is the projected timestep of each frame, `[frames, 6 · width]`.
    pub fn forward(
        &self,
        context: &Context,
        x: &mut Residual,
        time: &Tensor,
        (text, image): (&PromptKv, Option<&PromptKv>),
        inputs: SelfAttentionInputs,
    ) -> Result<()> {
        let [attention, ffn] = self.modulation.forward(context, time)?;

        // x += gate · SelfAttention(LayerNorm(x) · (1 + scale) + shift)
        let y = self.self_attn.forward(context, x, attention.norm(), inputs)?;
        x.add(context, y, attention.gate.as_ref())?;

        // x += CrossAttention(LayerNorm(x), text), and likewise for any image
        let norm = self.norm3.as_ref().map(LayerNorm::norm).unwrap_or_default();
        match image {
            Some(image) => self.cross_attn.add_pair_to(context, x, norm, [text, image])?,
            None => self.cross_attn.add_to(context, x, norm, text)?,
        }

        // x += gate · FFN(LayerNorm(x) · (1 + scale) + shift)
        let y = self.ffn.forward(context, x, ffn.norm())?;
        x.add(context, y, ffn.gate.as_ref())
    }

    /// Runs the block only as far as storing its keys and values in the KV cache.
    pub fn write_kv(
        &self,
        context: &Context,
        x: &mut Residual,
        time: &Tensor,
        inputs: SelfAttentionInputs,
    ) -> Result<()> {
        let [attention, _] = self.modulation.forward(context, time)?;
        self.self_attn.write_kv(context, x, attention.norm(), inputs)
    }
}

impl Matrices for Block {
    fn matrices(&mut self) -> Vec<&mut Tensor> {
        [self.self_attn.matrices(), self.cross_attn.matrices(), self.ffn.matrices()].into_iter().flatten().collect()
    }
}
