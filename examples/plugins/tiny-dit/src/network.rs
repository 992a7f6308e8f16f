//! A diffusion transformer (DiT, arXiv:2212.09748) with the blocks of PixArt-α (arXiv:2310.00426). `train.py` has the same
//! network in PyTorch, under the same names.

use rillet_nn::diffusion::{Prediction, timestep_features};
use rillet_nn::layers::{
    AdaLn, AttentionConfig, CrossAttention, CrossAttentionKv, FinalAdaLn, Linear, Mlp, PromptKv, SelfAttention,
    SelfAttentionInputs, TokenShard,
};
use rillet_nn::load::Loader;
use rillet_nn::ops::{Norm, Residual, Rope, gather, rope_table, stage_indices};
use rillet_sdk::{Context, Dtype, Result, Tensor, ensure};

/// The channels of a latent, and the pixels that it has along each side.
pub const CHANNELS: usize = 8;
pub const STRIDE: usize = 8;
const WIDTH: usize = 64;
const HEADS: usize = 2;
const LAYERS: usize = 2;
const EPSILON: f32 = 1e-6;
const LONGEST_PROMPT: usize = 512;

struct Block {
    modulation: AdaLn,
    self_attn: SelfAttention,
    cross_attn: CrossAttention,
    cross_attn_kv: CrossAttentionKv,
    mlp: Mlp,
}

impl Block {
    fn load(loader: &Loader) -> Result<Self> {
        let attention = AttentionConfig::new(WIDTH, HEADS);
        Ok(Self {
            modulation: AdaLn::load(loader, "modulation", WIDTH, EPSILON)?,
            self_attn: SelfAttention::load(&loader.at("self_attn"), &attention)?,
            cross_attn: CrossAttention::load(&loader.at("cross_attn"), &attention)?,
            cross_attn_kv: CrossAttentionKv::load(&loader.at("cross_attn"), &attention)?,
            mlp: Mlp::load(&loader.at("mlp"), ["0", "2"], WIDTH, 2 * WIDTH)?,
        })
    }

    fn forward(
        &self,
        context: &Context,
        x: &mut Residual,
        time: &Tensor,
        text: &PromptKv,
        tokens: SelfAttentionInputs,
    ) -> Result<()> {
        let [attention, mlp] = self.modulation.forward(context, time)?;
        let y = self.self_attn.forward(context, x, attention.norm(), tokens)?;
        x.add(context, y, attention.gate.as_ref())?;
        self.cross_attn.add_to(context, x, Norm::default(), text)?;
        let y = self.mlp.forward(context, x, mlp.norm())?;
        x.add(context, y, mlp.gate.as_ref())
    }
}

pub struct Network {
    /// An embedding for each byte of a prompt, in place of a text encoder.
    byte_embedding: Tensor,
    latent_embedding: Linear,
    time_embedding: Linear,
    time_projection: Linear,
    blocks: Vec<Block>,
    head_modulation: FinalAdaLn,
    head: Linear,
}

impl Network {
    pub fn load(loader: &Loader) -> Result<Self> {
        let to_f32 = |name, outputs| Linear::load_with_output_type(&loader.at(name), &[outputs, WIDTH], Dtype::F32);
        Ok(Self {
            byte_embedding: loader.matrix("byte_embedding.weight", &[256, WIDTH])?,
            latent_embedding: Linear::load(&loader.at("latent_embedding"), &[WIDTH, 2 * CHANNELS])?,
            time_embedding: to_f32("time_embedding", WIDTH)?,
            time_projection: to_f32("time_projection", 6 * WIDTH)?,
            blocks: loader.layers("loading the network", "blocks", LAYERS, Block::load)?,
            head_modulation: FinalAdaLn::load(loader, "head_modulation", WIDTH, EPSILON)?,
            head: to_f32("head", CHANNELS)?,
        })
    }

    /// Each block's cross-attention keys and values. A zero byte ends the prompt, so that an empty one has a token too.
    pub fn encode_prompt(&self, context: &Context, prompt: &str) -> Result<Vec<PromptKv>> {
        ensure!(prompt.len() <= LONGEST_PROMPT, InvalidArgument, "a prompt has at most {LONGEST_PROMPT} bytes");
        let ids = stage_indices(context, prompt.bytes().chain([0]).map(usize::from), None)?;
        let embedded = context.activations(&[prompt.len() + 1, WIDTH])?;
        gather(context, &self.byte_embedding, &ids, &embedded)?;
        self.blocks.iter().map(|block| block.cross_attn_kv.forward(context, &embedded)).collect()
    }

    /// Predicts the velocity of a noisy latent frame, given the frame before it. Each latent is one token.
    pub fn forward(
        &self,
        context: &Context,
        run: Prediction,
        previous: &Tensor,
        text: &[PromptKv],
        rope: &Rope,
    ) -> Result<()> {
        let (noisy, previous) = (run.latent.as_rows(), previous.as_rows());
        let input = context.activations(&[noisy.shape()[0], 2 * CHANNELS])?;
        context.copy(&noisy, &input.slice(1, 0..CHANNELS))?;
        context.copy(&previous, &input.slice(1, CHANNELS..2 * CHANNELS))?;
        let mut x = Residual::new(self.latent_embedding.apply(context, &input)?);

        let features = context.stage(&timestep_features(&[run.timestep], WIDTH), context.dtype())?;
        let embedding = self.time_embedding.apply(context, &features)?;
        let activated = Residual::new(embedding.clone()).normalize(context, Norm::default().then_silu())?;
        let time = self.time_projection.apply(context, &activated)?;

        let tokens = TokenShard::new(context, noisy.shape()[0]);
        for (block, text) in self.blocks.iter().zip(text) {
            block.forward(context, &mut x, &time, text, SelfAttentionInputs::new(&tokens, Some(rope)))?;
        }
        let normed = x.normalize(context, self.head_modulation.forward(context, &embedding)?.norm())?;
        self.head.apply_into(context, &normed, &run.velocity.as_rows())
    }
}

/// 2D RoPE: the first half of each head is rotated by the token's row, and the second half by its column.
pub fn rope(context: &Context, [rows, columns]: [usize; 2]) -> Result<Rope> {
    const HEAD_SIZE: usize = WIDTH / HEADS;
    let angle = |position: usize, pair: usize| position as f64 * 0.5f64.powi((pair % (HEAD_SIZE / 4)) as i32 - 1);
    let table = |positions| context.keep(&rope_table(positions, HEAD_SIZE, angle), Dtype::F32);
    Ok(Rope {
        frame_angles: table(rows)?,
        spatial_angles: table(columns)?,
        frame_channels: HEAD_SIZE / 2,
        kept_channels: HEAD_SIZE,
    })
}
