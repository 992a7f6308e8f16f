//! How Wan 2.1's image-to-video networks read CLIP's tokens: the publisher's `MLPProj`, and the keys and values of
//! `WanI2VCrossAttention`.

use crate::network::{Config, load_prompt_layers};
use rillet_nn::layers::{AttentionConfig, CrossAttentionKv, LayerNorm, Linear};
use rillet_nn::{Layers, Loader, Residual, combine};
use rillet_sdk::{Context, Result, Tensor};

const EPSILON: f32 = 1e-5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ImageConfig {
    /// CLIP's width.
    pub width: usize,
    /// The tokens of the first and the last image together, if the network takes both.
    pub positions: Option<usize>,
}

pub struct ImageEmbedding {
    positions: Option<Tensor>,
    norms: [LayerNorm; 2],
    mlp: [Linear; 2],
    /// Each block's key and value projections of the embedded tokens.
    pub projections: Layers<CrossAttentionKv>,
}

impl ImageEmbedding {
    pub fn load(loader: &Loader, network: &Config, ImageConfig { width, positions }: ImageConfig) -> Result<Self> {
        let attention = AttentionConfig {
            projection_names: ["q", "k_img", "v_img", "o"],
            norm_names: ["norm_q", "norm_k_img"],
            ..network.attention()
        };
        let mlp = loader.at("img_emb.proj");
        Ok(Self {
            positions: positions.map(|count| loader.floats("img_emb.emb_pos", &[1, count, width])).transpose()?,
            norms: [LayerNorm::load(&mlp.at(0), width, EPSILON)?, LayerNorm::load(&mlp.at(4), network.width, EPSILON)?],
            mlp: Linear::load_pair(&mlp, ["1", "3"], [width, width, network.width])?,
            projections: load_prompt_layers(loader, "loading the image's layers", "blocks", network.layers, attention)?,
        })
    }

    /// From CLIP's f32 `[tokens, CLIP's width]` to `[tokens, width]`.
    pub fn embed(&self, context: &Context, tokens: &Tensor) -> Result<Tensor> {
        let x = context.activations(tokens.shape())?;
        let terms: Vec<_> = [tokens].into_iter().chain(&self.positions).map(|term| (1.0, term)).collect();
        combine(context, &terms, &x)?;
        let hidden =
            self.mlp[0].apply_with_exact_gelu(context, &Residual::new(x).normalize(context, self.norms[0].norm())?)?;
        Residual::new(self.mlp[1].apply(context, &hidden)?).normalize(context, self.norms[1].norm())
    }
}
