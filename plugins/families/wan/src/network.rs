//! The diffusion transformer: the publisher's `WanModel`, and LongLive's `CausalWanModel`.

use crate::block::Block;
use crate::image_embedding::{ImageConfig, ImageEmbedding};
use crate::vace::{Control, SideStack, Vace};
use rillet_nn::layers::{
    AttentionConfig, CrossAttentionKv, FinalAdaLn, KvSource, Linear, PromptKv, SelfAttentionInputs, TokenShard,
};
use rillet_nn::wan_vae::TIME_STRIDE;
use rillet_nn::{Layers, Loader, Norm, Residual, Rope, bytes_of};
use rillet_sdk::{Context, Dtype, Result, Tensor, ensure};
use std::ops::Range;

/// The side of the square of latent pixels that makes one token.
pub const PATCH: usize = 2;
/// A whole clip's pass is long if its tokens, the width and the layers multiply to this. It then takes a good part of a second
/// even on a large GPU.
const LONG_PASS: usize = 1_000_000_000;
/// A paced pass waits for the device after this many blocks.
const BLOCKS_PER_WAIT: usize = 4;

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub width: usize,
    pub ffn_width: usize,
    pub heads: usize,
    pub layers: usize,
    /// The latents' channels, and then any conditioning's.
    pub in_channels: usize,
    pub out_channels: usize,
    pub freq_width: usize,
    pub text_width: usize,
    pub text_len: usize,
    pub epsilon: f32,
    pub qk_norm: bool,
    pub cross_norm: bool,
    /// Set if cross-attention also reads CLIP's tokens of an image.
    pub image: Option<ImageConfig>,
}

impl Config {
    pub fn head_size(&self) -> usize {
        self.width / self.heads
    }

    /// Whether the extra channels are those of image-to-video: a mask of the given frames, and their latents.
    pub fn takes_images(&self) -> bool {
        self.in_channels == 2 * self.out_channels + TIME_STRIDE
    }

    /// Whether a whole clip's pass of this many tokens is paced: it waits for the device now and then. Otherwise a caller would queue
    /// minutes of steps at once, which no progress bar follows and no cancel stops.
    pub fn paces(&self, tokens: usize) -> bool {
        bytes_of(&[tokens, self.width, self.layers]) >= LONG_PASS
    }

    /// The sizes of both self-attention and cross-attention.
    pub fn attention(&self) -> AttentionConfig {
        AttentionConfig {
            qk_norm: self.qk_norm.then_some(self.epsilon),
            ..AttentionConfig::new(self.width, self.heads)
        }
    }
}

pub struct Network {
    pub config: Config,
    patch_embedding: Linear,
    text_embedding: [Linear; 2],
    time_embedding: [Linear; 2],
    time_projection: Linear,
    blocks: Layers<Block>,
    /// Each block's cross-attention key and value projections, which run only for a new prompt.
    text_projections: Layers<CrossAttentionKv>,
    image_embedding: Option<ImageEmbedding>,
    head_modulation: FinalAdaLn,
    head: Linear,
}

/// A prompt's cross-attention keys and values, for every layer.
///
/// The publisher pads each prompt to `text_len` tokens, and attends to the padding too. The `n` padding tokens are all
/// equal, so here they are one key whose score is raised by `ln n`.
pub struct TextKv {
    /// `[layers, keys then values, text_len, width]`. Any layers of VACE follow the network's own.
    kv: Tensor,
    /// The same of an image, `[layers, keys then values, its tokens, width]`.
    image_kv: Option<Tensor>,
    main_layers: usize,
    /// `[text_len]`
    bias: Tensor,
    /// The keys in use: the prompt's tokens, and one for any padding.
    pub keys: usize,
}

/// The inputs of a forward pass.
pub struct Inputs<'a> {
    /// f32 `[frames, in channels, H, W]`
    pub latents: &'a Tensor,
    /// Each frame's sinusoidal timestep embedding, `[frames, freq width]`.
    pub time_features: &'a Tensor,
    pub text: &'a TextKv,
    pub query_rope: &'a Rope,
    pub key_rope: &'a Rope,
    pub kv: &'a dyn KvSource,
    /// How many of the last tokens give keys and values.
    pub kv_tokens: usize,
    /// What VACE makes its hints from, if the pass gets any.
    pub control: Option<Control<'a>>,
    /// See [`Config::paces`].
    pub is_paced: bool,
}

/// Each frame's embedded timestep, f32.
pub struct Time {
    /// `[frames, width]`, which modulates the head.
    pub embedding: Tensor,
    /// `[frames, 6 · width]`, which modulates the blocks.
    projected: Tensor,
}

/// What a forward pass takes through the blocks, beside the hidden states.
pub struct Conditions<'a> {
    pub time: &'a Time,
    pub text: &'a TextKv,
    pub attention: SelfAttentionInputs<'a>,
    pub side: Option<SideStack<'a>>,
    /// See [`Config::paces`].
    pub is_paced: bool,
}

impl TextKv {
    pub fn new(context: &Context, config: &Config, vace: Option<&Vace>, image_tokens: Option<&Tensor>) -> Result<Self> {
        ensure!(
            config.image.is_some() == image_tokens.is_some(),
            Unsupported,
            "this network reads an image through CLIP, which only the task `generate` gives it"
        );
        let image_kv =
            |tokens: &Tensor| context.owned(context.dtype(), &[config.layers, 2, tokens.shape()[0], config.width]);
        let image_kv = image_tokens.map(image_kv).transpose()?;
        let layers = config.layers + vace.map_or(0, |vace| vace.config.layers.len());
        let kv = context.owned(context.dtype(), &[layers, 2, config.text_len, config.width])?;
        Ok(Self {
            kv,
            image_kv,
            main_layers: config.layers,
            bias: context.owned(Dtype::F32, &[config.text_len])?,
            keys: 0,
        })
    }

    /// The buffer's address, which tells this prompt's keys and values from any others that are alive.
    pub fn address(&self) -> usize {
        self.kv.data().addr()
    }

    pub fn of_side_layer(&self, layer: usize) -> PromptKv {
        self.of_layer(self.main_layers + layer)
    }

    fn of_image(&self, layer: usize) -> Option<PromptKv> {
        let both = self.image_kv.as_ref()?.at(0, layer);
        Some(PromptKv { keys: both.at(0, 0), values: both.at(0, 1), bias: None })
    }

    fn of_layer(&self, layer: usize) -> PromptKv {
        let [keys, values] = [0, 1].map(|which| self.kv.at(0, layer).at(0, which).slice(0, 0..self.keys));
        PromptKv { keys, values, bias: Some(self.bias.slice(0, 0..self.keys)) }
    }
}

/// A view of latents `[frames, channels, H, W]` as `[frame, row, column, row in the patch, column in the patch, channel]`.
fn by_patch(latents: &Tensor) -> Tensor {
    latents.split(3, PATCH).split(2, PATCH).permute(&[0, 2, 4, 3, 5, 1])
}

/// The tokens of latents `[frames, channels, H, W]`.
pub fn token_count(latents: &Tensor) -> usize {
    latents.elements() / (latents.shape()[1] * PATCH * PATCH)
}

/// The latents as `[tokens, channels · PATCH²]`.
pub fn patchify(context: &Context, latents: &Tensor) -> Result<Tensor> {
    let patches = context.stage(&by_patch(latents).permute(&[0, 1, 2, 5, 3, 4]), context.dtype())?;
    let token_width = latents.shape()[1] * PATCH * PATCH;
    Ok(patches.reshape(&[patches.elements() / token_width, token_width]))
}

/// Writes tokens `[tokens, PATCH² · channels]` to their places in `latents`.
fn unpatchify(context: &Context, tokens: &Tensor, latents: &Tensor) -> Result<()> {
    let patches = by_patch(latents);
    context.copy(&tokens.reshape(patches.shape()), &patches)
}

/// The key and value projections of the cross-attention of `count` blocks under `module`.
pub fn load_prompt_layers(
    loader: &Loader,
    stage: &str,
    module: &str,
    count: usize,
    attention: AttentionConfig,
) -> Result<Layers<CrossAttentionKv>> {
    let projections = move |loader: &Loader, _| CrossAttentionKv::load(&loader.at("cross_attn"), &attention);
    Layers::load_reloadable(loader, stage, module, count, projections)
}

impl Network {
    pub fn load(loader: &Loader, config: &Config) -> Result<Self> {
        let Config { width, in_channels, out_channels, .. } = *config;
        let linear = |name: &str, outputs, inputs| Linear::load(&loader.at(name), &[outputs, inputs]);
        let giving_f32 =
            |name: &str, outputs| Linear::load_with_output_type(&loader.at(name), &[outputs, width], Dtype::F32);
        let own_config = config.clone();
        let block = move |loader: &Loader, _| Block::load(loader, &own_config);
        Ok(Self {
            config: config.clone(),
            patch_embedding: Linear::load(&loader.at("patch_embedding"), &[width, in_channels, 1, PATCH, PATCH])?,
            text_embedding: [
                linear("text_embedding.0", width, config.text_width)?,
                linear("text_embedding.2", width, width)?,
            ],
            time_embedding: [
                linear("time_embedding.0", width, config.freq_width)?,
                giving_f32("time_embedding.2", width)?,
            ],
            time_projection: giving_f32("time_projection.1", 6 * width)?,
            blocks: Layers::load_reloadable(loader, "loading the network", "blocks", config.layers, block)?,
            text_projections: load_prompt_layers(
                loader,
                "loading the prompt's layers",
                "blocks",
                config.layers,
                config.attention(),
            )?,
            image_embedding: config.image.map(|image| ImageEmbedding::load(loader, config, image)).transpose()?,
            head_modulation: FinalAdaLn::load(&loader.at("head"), "modulation", width, config.epsilon)?,
            head: giving_f32("head.head", PATCH * PATCH * out_channels)?,
        })
    }

    /// Computes every layer's cross-attention keys and values from the text encoder's `[tokens, text width]`.
    pub fn set_text(
        &self,
        context: &Context,
        embeddings: &Tensor,
        vace: Option<&Vace>,
        text: &mut TextKv,
    ) -> Result<()> {
        let (tokens, Config { text_len, text_width, .. }) = (embeddings.shape()[0], &self.config);
        text.keys = (tokens + 1).min(*text_len);
        let padded = context.activations(&[text.keys, *text_width])?;
        context.zero(&padded)?;
        context.copy(embeddings, &padded.slice(0, 0..tokens))?;
        let bias = (0..*text_len).map(|key| if key == tokens { ((text_len - tokens) as f32).ln() } else { 0.0 });
        context.copy(&Tensor::from_f32(bias.collect(), &[*text_len]), &text.bias)?;

        let [first, second] = &self.text_embedding;
        let embedded = second.apply(context, &first.apply_with_gelu(context, &padded)?)?;
        for next in self.text_projections.each(context, 0..self.config.layers) {
            let (layer, projections) = next?;
            projections.forward_into(context, &embedded, &text.of_layer(layer))?;
        }
        for next in vace.into_iter().flat_map(|vace| vace.text_projections.each(context, 0..vace.config.layers.len())) {
            let (layer, projections) = next?;
            projections.forward_into(context, &embedded, &text.of_side_layer(layer))?;
        }
        Ok(())
    }

    /// Computes every layer's cross-attention keys and values from CLIP's tokens.
    pub fn set_image(&self, context: &Context, tokens: &Tensor, text: &TextKv) -> Result<()> {
        let Some(embedding) = &self.image_embedding else { return Ok(()) };
        let embedded = embedding.embed(context, tokens)?;
        for next in embedding.projections.each(context, 0..self.config.layers) {
            let (layer, projections) = next?;
            text.of_image(layer).map_or(Ok(()), |kv| projections.forward_into(context, &embedded, &kv))?;
        }
        Ok(())
    }

    /// Lets the other expert's layers take the place of this one's on the device.
    pub fn mark_idle(&self, context: &Context) -> Result<()> {
        self.blocks.mark_idle(context).and_then(|()| self.text_projections.mark_idle(context))
    }

    /// This rank's share of the latents' tokens, `[tokens, width]`.
    pub fn embed_latents(&self, context: &Context, latents: &Tensor, shard: &TokenShard) -> Result<Tensor> {
        self.patch_embedding.apply(context, &patchify(context, latents)?.slice(0, shard.tokens()))
    }

    pub fn embed_time(&self, context: &Context, features: &Tensor) -> Result<Time> {
        let silu = |x: Tensor| Residual::new(x).normalize(context, Norm::default().then_silu());
        let [first, second] = &self.time_embedding;
        let embedding = second.apply(context, &silu(first.apply(context, features)?)?)?;
        Ok(Time { projected: self.time_projection.apply(context, &silu(embedding.clone())?)?, embedding })
    }

    /// Runs these blocks on `x`, and adds any hints that follow them.
    pub fn run_blocks(
        &self,
        context: &Context,
        x: &mut Residual,
        conditions: &mut Conditions,
        layers: Range<usize>,
    ) -> Result<()> {
        self.run_blocks_until(context, x, conditions, layers, None)
    }

    /// The block `kv_only` only stores its keys and values.
    fn run_blocks_until(
        &self,
        context: &Context,
        x: &mut Residual,
        Conditions { time: Time { projected: time, .. }, text, attention, side, is_paced }: &mut Conditions,
        layers: Range<usize>,
        kv_only: Option<usize>,
    ) -> Result<()> {
        for next in self.blocks.each(context, layers) {
            let (layer, block) = next?;
            let attention = SelfAttentionInputs { layer, ..*attention };
            if kv_only == Some(layer) {
                return block.write_kv(context, x, time, attention);
            }
            block.forward(context, x, time, (&text.of_layer(layer), text.of_image(layer).as_ref()), attention)?;
            side.iter_mut().try_for_each(|side| side.add_hint(context, layer, x, time, text))?;
            if *is_paced && (layer + 1).is_multiple_of(BLOCKS_PER_WAIT) {
                context.wait()?;
            }
        }
        Ok(())
    }

    /// The head: writes the f32 `velocity` from the last block's result.
    pub fn write_velocity(
        &self,
        context: &Context,
        mut x: Residual,
        time: &Time,
        shard: &TokenShard,
        velocity: &Tensor,
    ) -> Result<()> {
        let modulation = self.head_modulation.forward(context, &time.embedding)?;
        let y = context.scratch(Dtype::F32, &[token_count(velocity), PATCH * PATCH * self.config.out_channels])?;
        let normed = x.normalize(context, modulation.norm())?;
        self.head.apply_into(context, &normed, &y.slice(0, shard.tokens()))?;
        drop((normed, modulation));
        shard.all_gather(context, &y)?;
        unpatchify(context, &y, velocity)?;
        context.check_finite(velocity, c"the network's output")
    }

    /// Writes the f32 `velocity`. Without one, the pass only fills the KV cache, and ends at the last layer's keys.
    pub fn forward(&self, context: &Context, inputs: &Inputs, velocity: Option<&Tensor>) -> Result<()> {
        let shard = &TokenShard::with_kv_tokens(context, token_count(inputs.latents), inputs.kv_tokens);
        let mut x = shard.residual(self.embed_latents(context, inputs.latents, shard)?);
        let time = &self.embed_time(context, inputs.time_features)?;

        let start_side = |control| SideStack::start(context, control, &mut x, shard, inputs.query_rope);
        let side = inputs.control.map(start_side).transpose()?;
        let (query_rope, key_rope) = (Some(inputs.query_rope), Some(inputs.key_rope));
        let attention = SelfAttentionInputs { shard, query_rope, key_rope, kv: inputs.kv, layer: 0 };
        let (conditions, layers) = (
            &mut Conditions { time, text: inputs.text, attention, side, is_paced: inputs.is_paced },
            self.config.layers,
        );
        self.run_blocks_until(context, &mut x, conditions, 0..layers, velocity.is_none().then_some(layers - 1))?;
        velocity.map_or(Ok(()), |velocity| self.write_velocity(context, x, time, shard, velocity))
    }
}
