//! One transformer block: self-attention, cross-attention to the prompt, and an MLP. Each frame is one token, and is
//! modulated (AdaLN) by its own noise level.

use crate::config::{Config, HEAD_SIZE};
use crate::network::{LEVELS, Time, linear, modulation};
use crate::pass::Modulation;
use crate::residual::{BlockTokens, Residual, StepBuffers, first};
use rillet_nn::{Linear, Loader, Mlp, multiply};
use rillet_sdk::{Attention, Context, Dtype, Extent, Result, Tensor};

/// Where each sublayer's shift, scale and gate start in a block's modulation.
const SELF_ATTENTION: usize = 0;
const MLP: usize = 3;

pub struct Block {
    /// `[noise levels, 6, width]`, with 1 added to the two scales.
    modulation: Tensor,
    qkv: Linear,
    qk_gains: [Tensor; 2],
    o: Linear,
    cross_norm: [Tensor; 2],
    cross_q: Linear,
    pub cross_kv: Linear,
    pub cross_o: Linear,
    cross_gains: [Tensor; 2],
    mlp: Mlp,
}

impl Block {
    pub fn forward(&self, step: &StepBuffers, tokens: &BlockTokens, x: &mut Residual) -> Result<()> {
        // x += gate · self_attention(adaln(x))
        let h = x.normalize(&tokens.keys, self.adaln(SELF_ATTENTION))?;
        let attended = self.self_attention(step, tokens, x, h)?;
        x.add(attended, Some(self.gate(SELF_ATTENTION)));

        // x += cross_attention(layer_norm(x), prompt)
        let mut h = x.normalize_for_cross_attention(tokens, self.cross_layer_norm(), self.adaln(MLP))?;
        if !tokens.prompted.is_empty() {
            x.add(self.cross_attention(step, tokens, h)?, None);
            h = x.normalize_selected(&tokens.prompted, self.adaln(MLP))?;
        }

        // x += gate · mlp(adaln(x))
        x.add(self.mlp(step, tokens, h)?, Some(self.gate(MLP)));
        Ok(())
    }

    fn adaln(&self, sublayer: usize) -> Modulation {
        Modulation { shift: self.modulation.at(1, sublayer), scale: self.modulation.at(1, sublayer + 1) }
    }

    fn gate(&self, sublayer: usize) -> Tensor {
        self.modulation.at(1, sublayer + 2)
    }

    /// An affine layer norm, as a modulation that is the same at every noise level.
    fn cross_layer_norm(&self) -> Modulation {
        let [scale, shift] = self.cross_norm.each_ref().map(|vector| {
            let width = vector.elements();
            vector.split(0, width).broadcast(&[LEVELS, width])
        });
        Modulation { scale, shift }
    }

    fn self_attention(&self, step: &StepBuffers, tokens: &BlockTokens, x: &Residual, h: &Tensor) -> Result<Tensor> {
        let (StepBuffers { context, ops, .. }, width) = (step, h.shape()[1]);
        let (h, qkv) = (first(h, &tokens.keys), first(&step.qkv, &tokens.keys));
        let q = first(&step.qkv, &tokens.queries).slice(1, 0..width);
        if tokens.is_last {
            // Only the active frames have queries here, so their inputs are gathered and projected apart.
            let active = x.normalize_gathered(&tokens.queries, self.adaln(SELF_ATTENTION))?;
            self.qkv.outputs(0..width).apply_into(context, &active, &q)?;
            self.qkv.outputs(width..3 * width).apply_into(context, &h, &qkv.slice(1, width..3 * width))?;
        } else {
            self.qkv.apply_into(context, &h, &qkv)?;
        }
        let [k, v] = [1, 2].map(|part| qkv.split(1, width).at(1, part));
        ops.qk_norm_rope([
            (tokens.queries.clone(), &q, &self.qk_gains[0]),
            (tokens.keys.clone(), &k, &self.qk_gains[1]),
        ])?;
        let heads = |tensor: &Tensor| tensor.split(1, HEAD_SIZE);
        let (attended, out) = (first(&step.attended, &tokens.queries), first(&step.branch, &tokens.queries));
        context.attend(&Attention {
            ranges: Some(ops.ranges().slice(0, tokens.queries.clone())),
            ..Attention::new(heads(&q), vec![Extent::new(heads(&k), heads(&v))], heads(&attended))
        })?;
        self.o.apply_into(context, &attended, &out).map(|()| out)
    }

    fn cross_attention(&self, step: &StepBuffers, tokens: &BlockTokens, h: &Tensor) -> Result<Tensor> {
        let (q, out) = (first(&step.attended, &tokens.prompted), first(&step.branch, &tokens.prompted));
        self.cross_q.apply_into(step.context, &first(h, &tokens.prompted), &q)?;
        // The result replaces the queries.
        step.ops.cross_attend(tokens.prompted.clone(), tokens.block, &q)?;
        self.cross_o.apply_into(step.context, &q, &out).map(|()| out)
    }

    fn mlp(&self, step: &StepBuffers, tokens: &BlockTokens, h: &Tensor) -> Result<Tensor> {
        let (hidden, out) = (first(&step.hidden, &tokens.outputs), first(&step.branch, &tokens.outputs));
        self.mlp.forward_into(step.context, &first(h, &tokens.outputs), &hidden, &out).map(|()| out)
    }

    pub fn load(
        loader: &Loader,
        &Config { width, ffn_width, .. }: &Config,
        dtype: Dtype,
        time: Option<&Time>,
    ) -> Result<Self> {
        let layer = |modules: &[&str], outputs, inputs| linear(loader, modules, outputs, &[inputs], [dtype; 2]);
        let pair = |first, second| Result::Ok([loader.floats(first, &[width])?, loader.floats(second, &[width])?]);
        Ok(Self {
            modulation: modulation(loader, [6, width], time.map(|time| time.projected.split(1, width)))?,
            qkv: layer(&["self_attn.q", "self_attn.k", "self_attn.v"], width, width)?,
            qk_gains: pair("self_attn.norm_q.weight", "self_attn.norm_k.weight")?,
            o: layer(&["self_attn.o"], width, width)?,
            cross_norm: pair("cross_attn_norm_layer.weight", "cross_attn_norm_layer.bias")?,
            cross_q: layer(&["cross_attn.q"], width, width)?,
            cross_kv: layer(&["cross_attn.k", "cross_attn.v"], width, width)?,
            cross_o: layer(&["cross_attn.o"], width, width)?,
            cross_gains: pair("cross_attn.norm_q.weight", "cross_attn.norm_k.weight")?,
            mlp: Mlp { up: layer(&["ffn.0"], ffn_width, width)?, down: layer(&["ffn.2"], width, ffn_width)? },
        })
    }
}

/// `[blocks, width]`: the weights of cross-attention's query norm and key norm, multiplied, so that the keys can carry
/// both.
pub fn text_gains(context: &Context, blocks: &[Block], width: usize) -> Result<Tensor> {
    let gains = context.owned(Dtype::F32, &[blocks.len(), width])?;
    for (index, Block { cross_gains: [of_queries, of_keys], .. }) in blocks.iter().enumerate() {
        context.copy(of_keys, &gains.at(0, index))?;
        multiply(context, &gains.at(0, index), of_queries)?;
    }
    Ok(gains)
}
