//! VACE (arXiv:2503.07598): a side stack of transformer blocks that reads a control video, and adds a hint to the main stack after
//! some of its blocks. The publisher's `VaceWanModel`.

use crate::block::Block;
use crate::network::{Config, PATCH, TextKv, load_prompt_layers, patchify};
use rillet_nn::layers::{CrossAttentionKv, Linear, SelfAttentionInputs, TokenShard};
use rillet_nn::{Layers, Loader, Matrices, Residual, Rope};
use rillet_sdk::{Context, Result, Tensor};

#[derive(Clone)]
pub struct VaceConfig {
    /// The control's channels: the latents of the video's kept part and of its generated part, and then the mask's pixels.
    pub channels: usize,
    /// The main block that each side block's hint follows, in rising order.
    pub layers: Vec<usize>,
}

pub struct Vace {
    pub config: VaceConfig,
    patch_embedding: Linear,
    before_proj: Linear,
    blocks: Layers<SideBlock>,
    /// Each block's cross-attention key and value projections, which run only for a new prompt.
    pub text_projections: Layers<CrossAttentionKv>,
}

#[derive(Clone)]
struct SideBlock {
    block: Block,
    after_proj: Linear,
}

impl Matrices for SideBlock {
    fn matrices(&mut self) -> Vec<&mut Tensor> {
        self.block.matrices().into_iter().chain([self.after_proj.matrix()]).collect()
    }
}

/// What controls a forward pass.
#[derive(Clone, Copy)]
pub struct Control<'a> {
    pub vace: &'a Vace,
    /// f32 `[frames, channels, H, W]`
    pub latents: &'a Tensor,
    /// What multiplies the hints, f32 `[width]`.
    pub scale: &'a Tensor,
}

/// The side stack, on its way through a forward pass.
pub struct SideStack<'a> {
    control: Control<'a>,
    c: Residual,
    /// The side blocks that have run.
    done: usize,
    attention: SelfAttentionInputs<'a>,
}

impl Vace {
    pub fn load(loader: &Loader, network: &Config, config: &VaceConfig) -> Result<Self> {
        let (width, count, own_config) = (network.width, config.layers.len(), network.clone());
        let block = move |loader: &Loader, _| {
            let after_proj = Linear::load(&loader.at("after_proj"), &[width; 2])?;
            Ok(SideBlock { block: Block::load(loader, &own_config)?, after_proj })
        };
        Ok(Self {
            config: config.clone(),
            patch_embedding: Linear::load(
                &loader.at("vace_patch_embedding"),
                &[width, config.channels, 1, PATCH, PATCH],
            )?,
            before_proj: Linear::load(&loader.at("vace_blocks.0.before_proj"), &[width; 2])?,
            blocks: Layers::load_reloadable(loader, "loading VACE", "vace_blocks", count, block)?,
            text_projections: load_prompt_layers(
                loader,
                "loading VACE's prompt layers",
                "vace_blocks",
                count,
                network.attention(),
            )?,
        })
    }
}

impl<'a> SideStack<'a> {
    /// `c = before_proj(patch_embedding(control)) + x`, where `x` is the main stack's input. The stack attends among the pass's own
    /// tokens. Only differences of position count there, so `rope` may number the frames from anywhere.
    pub fn start(
        context: &Context,
        control: Control<'a>,
        x: &mut Residual,
        shard: &'a TokenShard,
        rope: &'a Rope,
    ) -> Result<Self> {
        let Vace { patch_embedding, before_proj, .. } = control.vace;
        let tokens = patch_embedding.apply(context, &patchify(context, control.latents)?.slice(0, shard.tokens()))?;
        let mut c = shard.residual(before_proj.apply(context, &tokens)?);
        c.add(context, x.value(context)?, None)?;
        // The main stack is about to overwrite `x`.
        c.value(context)?;
        Ok(Self { control, c, done: 0, attention: SelfAttentionInputs::new(shard, Some(rope)) })
    }

    /// If a hint follows the main block `layer`, runs its side block and adds it: `x += scale · after_proj(c)`. If a step cache has
    /// skipped main blocks, their side blocks run first, and add nothing.
    pub fn add_hint(
        &mut self,
        context: &Context,
        layer: usize,
        x: &mut Residual,
        time: &Tensor,
        text: &TextKv,
    ) -> Result<()> {
        let Control { vace, scale, .. } = self.control;
        let Ok(index) = vace.config.layers.binary_search(&layer) else { return Ok(()) };
        for next in vace.blocks.each(context, self.done..index + 1) {
            let (own, side) = next?;
            side.block.forward(context, &mut self.c, time, (&text.of_side_layer(own), None), self.attention)?;
            if own == index {
                x.add(context, side.after_proj.apply(context, &self.c.value(context)?)?, Some(scale))?;
            }
        }
        self.done = index + 1;
        Ok(())
    }
}
