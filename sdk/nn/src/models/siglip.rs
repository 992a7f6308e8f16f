//! The transformer of SigLIP's vision tower (arXiv:2303.15343). A family embeds the patches itself.

use crate::{ConfigSection, FusedLinear, LayerNorm, Linear, Loader, Residual};
use rillet_sdk::{Attention, Context, Extent, Result, Tensor, ensure};

/// The sizes of a SigLIP vision tower.
#[derive(Clone, Copy)]
pub struct SiglipConfig {
    /// `hidden_size`
    pub width: usize,
    /// `intermediate_size`
    pub mlp_width: usize,
    /// `num_attention_heads`
    pub heads: usize,
    /// `num_hidden_layers`
    pub layers: usize,
    /// `layer_norm_eps`
    pub epsilon: f32,
}

/// The tower's encoder layers and final norm.
pub struct Siglip {
    config: SiglipConfig,
    layers: Vec<Layer>,
    post_norm: LayerNorm,
}

struct Layer {
    norms: [LayerNorm; 2],
    qkv: Linear,
    out: Linear,
    mlp: [Linear; 2],
}

impl SiglipConfig {
    /// Reads the sizes from a vision config in the form of `transformers`.
    pub fn read(vit: &ConfigSection) -> Result<Self> {
        let (width, heads) = (vit.size("hidden_size")?, vit.size("num_attention_heads")?);
        ensure!(width.is_multiple_of(heads), BadFile, "{}: a width of {width} does not make {heads} heads", vit.0);
        let epsilon = vit.number("layer_norm_eps", Some(1e-6))? as f32;
        Ok(Self {
            width,
            mlp_width: vit.size("intermediate_size")?,
            heads,
            layers: vit.size("num_hidden_layers")?,
            epsilon,
        })
    }
}

impl Layer {
    fn load(loader: &Loader, config @ SiglipConfig { width, mlp_width, .. }: SiglipConfig) -> Result<Self> {
        let qkv = FusedLinear {
            parts: &["q_proj", "k_proj", "v_proj"].map(|name| (name, width)),
            inputs: &[width],
            biased: true,
            ..FusedLinear::default()
        };
        Ok(Self {
            norms: [
                LayerNorm::load(&loader.at("layer_norm1"), config.width, config.epsilon)?,
                LayerNorm::load(&loader.at("layer_norm2"), config.width, config.epsilon)?,
            ],
            qkv: Linear::load_fused(&loader.at("self_attn"), qkv)?,
            out: Linear::load(&loader.at("self_attn.out_proj"), &[width, width])?,
            mlp: Linear::load_pair(&loader.at("mlp"), ["fc1", "fc2"], [width, mlp_width, width])?,
        })
    }
}

impl Siglip {
    /// Reads the modules `encoder.layers` and `post_layernorm`.
    pub fn load(loader: &Loader, config: SiglipConfig) -> Result<Self> {
        Ok(Self {
            config,
            layers: loader.layers("loading the vision encoder", "encoder.layers", config.layers, |loader| {
                Layer::load(loader, config)
            })?,
            post_norm: LayerNorm::load(&loader.at("post_layernorm"), config.width, config.epsilon)?,
        })
    }

    /// Encodes embedded patches `x`, `[tokens, width]`, and overwrites them. Only the first `keys` tokens are attended
    /// to, so padding goes last.
    pub fn encode(&self, context: &Context, x: &Tensor, keys: usize) -> Result<Tensor> {
        let (rows, SiglipConfig { width, heads, .. }) = (x.shape()[0], self.config);
        let normalize = |norm: &LayerNorm| Residual::new(x.clone()).normalize(context, norm.norm());
        for layer in &self.layers {
            context.check_cancelled()?;
            let h = normalize(&layer.norms[0])?;
            let qkv = layer.qkv.apply(context, &h)?.reshape(&[rows, 3, heads, width / heads]);
            let seen = qkv.slice(0, 0..keys);
            context.attend(&Attention::new(
                qkv.at(1, 0),
                vec![Extent::new(seen.at(1, 1), seen.at(1, 2))],
                h.split(1, width / heads),
            ))?;
            layer.out.add_into(context, &h, x)?;
            let hidden = layer.mlp[0].apply_with_gelu(context, &normalize(&layer.norms[1])?)?;
            layer.mlp[1].add_into(context, &hidden, x)?;
        }
        normalize(&self.post_norm)
    }
}
