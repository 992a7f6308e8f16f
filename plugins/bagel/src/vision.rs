//! SigLIP, and the connector that makes rows of the trunk from it.

use crate::config::VisionConfig;
use crate::pass::staged;
use rillet_nn::{Joined, Linear, Loader, Norm, Sum, add_gathered, exact_gelu};
use rillet_sdk::{Attention, Context, Extent, Result, Tensor, ensure};

const EPSILON: f32 = 1e-6;

pub struct Vision {
    config: VisionConfig,
    patch_embedding: Linear,
    position_embedding: Tensor,
    layers: Vec<Layer>,
    post_norm: LayerNorm,
    connector: [Linear; 2],
    trunk_positions: Tensor,
}

struct Layer {
    norms: [LayerNorm; 2],
    qkv: Linear,
    out: Linear,
    mlp: [Linear; 2],
}

struct LayerNorm([Tensor; 2]);

impl LayerNorm {
    fn load(loader: &Loader, width: usize) -> Result<Self> {
        Ok(Self([loader.floats("weight", &[width])?, loader.floats("bias", &[width])?]))
    }

    fn apply(&self, context: &Context, x: &Tensor) -> Result<Tensor> {
        Sum::new(x.clone()).normalize(context, Norm::layer(EPSILON, &self.0[0], &self.0[1]))
    }
}

fn two_layers(loader: &Loader, [inputs, hidden, outputs]: [usize; 3]) -> Result<[Linear; 2]> {
    Ok([Linear::load(&loader.at("fc1"), &[hidden, inputs])?, Linear::load(&loader.at("fc2"), &[outputs, hidden])?])
}

impl Layer {
    fn load(loader: &Loader, VisionConfig { width, mlp_width, .. }: VisionConfig) -> Result<Self> {
        let qkv = Joined {
            parts: &["q_proj", "k_proj", "v_proj"].map(|name| (name, width)),
            inputs: &[width],
            biased: true,
            ..Joined::default()
        };
        Ok(Self {
            norms: [
                LayerNorm::load(&loader.at("layer_norm1"), width)?,
                LayerNorm::load(&loader.at("layer_norm2"), width)?,
            ],
            qkv: Linear::load_joined(&loader.at("self_attn"), qkv)?,
            out: Linear::load(&loader.at("self_attn.out_proj"), &[width, width])?,
            mlp: two_layers(&loader.at("mlp"), [width, mlp_width, width])?,
        })
    }
}

impl VisionConfig {
    /// The patches down and across a picture of this size.
    pub fn grid(self, [height, width]: [usize; 2]) -> Result<[usize; 2]> {
        let most = self.side * self.patch;
        ensure!(
            height.max(width) <= most,
            InvalidArgument,
            "the vision encoder would get {width}x{height}, and its limit is {most} a side; lower `vit_size`"
        );
        Ok([height / self.patch, width / self.patch])
    }
}

impl Vision {
    pub fn load(loader: &Loader, config: VisionConfig, trunk_width: usize) -> Result<Self> {
        let (vit, VisionConfig { width, patch, side, .. }) = (loader.at("vit_model.vision_model"), config);
        Ok(Self {
            config,
            patch_embedding: Linear::load(&vit.at("embeddings.patch_embedding"), &[width, 3 * patch * patch])?,
            position_embedding: vit.matrix("embeddings.position_embedding.weight", &[side * side, width])?,
            layers: vit.layers("loading the vision encoder", "encoder.layers", config.layers, |loader| {
                Layer::load(loader, config)
            })?,
            post_norm: LayerNorm::load(&vit.at("post_layernorm"), width)?,
            connector: two_layers(&loader.at("connector"), [width, trunk_width, trunk_width])?,
            trunk_positions: loader.matrix("vit_pos_embed.pos_embed", &[side * side, trunk_width])?,
        })
    }

    /// From floats `[H, W, 3]`, a row of `out` for each patch.
    pub fn encode(&self, context: &Context, pixels: &Tensor, out: &Tensor) -> Result<()> {
        let (_range, VisionConfig { width, heads, patch, side, .. }) = (context.trace(c"vision encoder"), self.config);
        let [rows, columns] = self.config.grid([pixels.shape()[0], pixels.shape()[1]])?;
        let places = staged(context, (0..rows * columns).map(|index| index / columns * side + index % columns), None)?;
        let patches =
            context.stage(&pixels.split(1, patch).split(0, patch).permute(&[0, 2, 1, 3, 4]), context.dtype())?;
        let x = self.patch_embedding.apply(context, &patches.reshape(&[rows * columns, 3 * patch * patch]))?;
        add_gathered(context, &self.position_embedding, &places, &x)?;
        for layer in &self.layers {
            context.check_cancelled()?;
            let h = layer.norms[0].apply(context, &x)?;
            let qkv = layer.qkv.apply(context, &h)?.reshape(&[rows * columns, 3, heads, width / heads]);
            context.attend(&Attention::new(
                qkv.at(1, 0),
                vec![Extent::new(qkv.at(1, 1), qkv.at(1, 2))],
                h.split(1, width / heads),
            ))?;
            layer.out.add_into(context, &h, &x)?;
            let hidden = layer.mlp[0].apply_with_gelu(context, &layer.norms[1].apply(context, &x)?)?;
            layer.mlp[1].add_into(context, &hidden, &x)?;
        }
        let h = self.post_norm.apply(context, &x)?;
        let hidden = if self.config.exact_gelu {
            self.connector[0].apply(context, &h).and_then(|hidden| exact_gelu(context, &hidden).map(|()| hidden))?
        } else {
            self.connector[0].apply_with_gelu(context, &h)?
        };
        self.connector[1].apply_into(context, &hidden, out)?;
        add_gathered(context, &self.trunk_positions, &places, out)
    }
}
