//! Multi-head cross-attention to a prompt.
//!
//! A prompt's keys and values are the same in every denoising step, so the layer comes in two halves:
//! [`CrossAttentionKv`] runs once for each prompt, and [`CrossAttention`] in every step.

use super::attention::norm_and_rope;
use crate::{AttentionConfig, GemmInput, Linear, Loader, Matrices, Norm, Residual, RmsNorm};
use rillet_sdk::{Attention, Context, Extent, Result, Tensor};

/// The query and output projections of a cross-attention sublayer.
#[derive(Clone)]
pub struct CrossAttention {
    q: Linear,
    o: Linear,
    norm_q: Option<RmsNorm>,
    head_size: usize,
}

/// The key and value projections of a cross-attention sublayer.
#[derive(Clone)]
pub struct CrossAttentionKv {
    k: Linear,
    v: Linear,
    norm_k: Option<RmsNorm>,
}

/// One layer's keys and values of a prompt.
#[derive(Clone)]
pub struct PromptKv {
    /// `[prompt tokens, width]`
    pub keys: Tensor,
    /// `[prompt tokens, width]`
    pub values: Tensor,
    /// f32 `[prompt tokens]`, added to every query's scores.
    pub bias: Option<Tensor>,
}

impl CrossAttention {
    /// Reads the two projections, which are quantised if the precision asks for it, and any query norm.
    pub fn load(loader: &Loader, config: &AttentionConfig) -> Result<Self> {
        let ([q, _, _, o], [norm_q, _]) = (config.projection_names, config.norm_names);
        Ok(Self {
            q: config.load_projection(loader, q)?,
            o: config.load_projection(loader, o)?,
            norm_q: config.load_norm(loader, norm_q)?,
            head_size: config.head_size()?,
        })
    }

    /// `x += CrossAttention(norm(x), prompt)`. The output projection's GEMM does the residual add.
    pub fn add_to(&self, context: &Context, x: &mut Residual, norm: Norm, prompt: &PromptKv) -> Result<()> {
        let h = self.q.normalized_input(context, x, norm)?;
        let attended = self.attend(context, h, prompt)?;
        self.o.add_into(context, attended, &x.value(context)?)
    }

    /// As [`Self::add_to`], for two prompts, such as a text and an image. Each has a softmax of its own, and the results are summed.
    pub fn add_pair_to(&self, context: &Context, x: &mut Residual, norm: Norm, prompts: [&PromptKv; 2]) -> Result<()> {
        let q = self.queries(context, &self.q.normalized_input(context, x, norm)?)?;
        let [first, second] = prompts.map(|prompt| {
            let out = context.activations(q.shape())?;
            self.attend_into(context, &q, prompt, &(&out).into()).map(|()| out)
        });
        let mut sum = Residual::new(first?);
        sum.add(context, second?, None)?;
        let attended = self.o.normalized_input(context, &mut sum, Norm::default())?;
        self.o.add_into(context, attended, &x.value(context)?)
    }

    fn queries(&self, context: &Context, h: &GemmInput) -> Result<Tensor> {
        let q = self.q.apply(context, h)?;
        norm_and_rope(context, &q, Residual::new, self.norm_q.as_ref(), None).map(|()| q)
    }

    /// Once the queries exist nothing reads `h`, so attention may write over it.
    fn attend(&self, context: &Context, h: GemmInput, prompt: &PromptKv) -> Result<GemmInput> {
        let q = self.queries(context, &h)?;
        let attended = self.o.attention_output(context, &h)?;
        self.attend_into(context, &q, prompt, &attended).map(|()| attended)
    }

    fn attend_into(&self, context: &Context, q: &Tensor, prompt: &PromptKv, attended: &GemmInput) -> Result<()> {
        let [q, keys, values, out] =
            [q, &prompt.keys, &prompt.values, &attended.values].map(|x| x.split(1, self.head_size));
        let scores = [q.shape()[0], q.shape()[1], keys.shape()[0]];
        let bias = prompt.bias.as_ref().map(|bias| bias.strided(0, &scores, &[0, 0, 1]));
        let request = Attention::new(q, vec![Extent::new(keys, values)], out);
        context.attend(&Attention { bias, out_scales: attended.scales.clone(), ..request })
    }
}

impl CrossAttentionKv {
    /// Reads the two projections and any key norm. Their inputs are never quantised: they run seldom, and guidance
    /// multiplies their error.
    pub fn load(loader: &Loader, config: &AttentionConfig) -> Result<Self> {
        let ([_, k, v, _], [_, norm_k]) = (config.projection_names, config.norm_names);
        Ok(Self {
            k: config.load_projection(loader, k)?.with_unquantized_inputs(),
            v: config.load_projection(loader, v)?.with_unquantized_inputs(),
            norm_k: config.load_norm(loader, norm_k)?,
        })
    }

    /// The keys and values of an embedded prompt `[prompt tokens, width]`, in memory that may be kept between steps.
    pub fn forward(&self, context: &Context, prompt: &Tensor) -> Result<PromptKv> {
        let buffer = || context.owned(context.dtype(), prompt.shape());
        let kv = PromptKv { keys: buffer()?, values: buffer()?, bias: None };
        self.forward_into(context, prompt, &kv).map(|()| kv)
    }

    /// As [`Self::forward`], into the caller's buffers.
    pub fn forward_into(&self, context: &Context, prompt: &Tensor, out: &PromptKv) -> Result<()> {
        self.k.apply_into(context, prompt, &out.keys)?;
        norm_and_rope(context, &out.keys, Residual::new, self.norm_k.as_ref(), None)?;
        self.v.apply_into(context, prompt, &out.values)
    }
}

impl Matrices for CrossAttention {
    fn matrices(&mut self) -> Vec<&mut Tensor> {
        vec![self.q.matrix(), self.o.matrix()]
    }
}

impl Matrices for CrossAttentionKv {
    const SPLITS: bool = false;

    fn matrices(&mut self) -> Vec<&mut Tensor> {
        vec![self.k.matrix(), self.v.matrix()]
    }
}
