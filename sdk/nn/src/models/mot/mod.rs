//! The mixture of transformers (MoT) of BAGEL, arXiv:2505.14683: a Qwen2 decoder with two full sets of layer weights.
//! Text and ViT tokens use the *understanding* expert, VAE tokens the *generation* expert, and all of them share one
//! attention.
//!
//! [`route_tokens`] packs a batch, and [`forward`] runs the layers on it. A family that implements [`MotModel`] builds
//! its contexts with [`Prefill`], makes images with a [`Denoiser`], and replies with a [`TextGenerator`].

mod config;
mod denoiser;
mod generation;
mod guidance;
mod layer;
mod model;
mod prefill;
mod routing;
mod schedule;
mod text_generator;
mod velocity;
mod vocabulary;

pub use config::MotConfig;
pub use denoiser::{Denoiser, DenoiserSetup};
pub use generation::{Generation, Grid, LatentConfig, PositionTable};
pub use guidance::Guidance;
pub use model::{MotModel, MotTransformer, replacements};
pub use prefill::{BlockKind, Prefill, block_labels};
pub use routing::{MotSequence, Route, route_tokens};
pub use schedule::read_schedule;
pub use text_generator::{Reply, TextGenerator};
pub use velocity::Branch;
pub use vocabulary::Vocabulary;

use crate::llm::{Embedding, ForwardBatch, ForwardMode, HiddenStates};
use crate::{FusedLinear, Layers, Linear, Loader, Norm, RmsNorm, Streamable};
use layer::Layer;
use rillet_sdk::{Context, Dtype, Result, Tensor};
use std::ops::Range;

/// One expert's weights in every layer, and its final norm.
pub struct Expert {
    layers: Layers<Layer>,
    norm: RmsNorm,
}

impl Expert {
    /// `suffix` ends the name of each of the expert's modules: empty for understanding, `_moe_gen` for generation.
    /// Progress is reported as `stage`.
    pub fn load(loader: &Loader, config: &MotConfig, suffix: &str, stage: &str) -> Result<Self> {
        let model = loader.at("language_model.model");
        Ok(Self {
            layers: Layers::load(&model, stage, "layers", config.layers, |loader, _| {
                Layer::load(loader, config, suffix)
            })?,
            norm: RmsNorm::load(&model.at(format!("norm{suffix}")), config.width, config.epsilon)?,
        })
    }

    /// The norm after the last layer, as an operation.
    pub fn norm(&self) -> Norm<'_> {
        self.norm.norm()
    }

    /// Applies the norm after the last layer, into scratch memory.
    pub fn final_norm(&self, context: &Context, x: &Tensor) -> Result<Tensor> {
        HiddenStates::new(context, x).normalized(&self.norm)
    }
}

/// The weights that text needs.
pub struct Understanding {
    /// The token embeddings.
    pub embedding: Embedding,
    /// The understanding expert.
    pub expert: Expert,
    /// The LM head, which gives f32 logits.
    pub head: Streamable<Linear>,
}

impl Understanding {
    /// Reads the modules under `language_model`.
    pub fn load(loader: &Loader, config: &MotConfig) -> Result<Self> {
        let MotConfig { vocabulary, width, .. } = *config;
        let head = FusedLinear {
            parts: &[("language_model.lm_head", vocabulary)],
            inputs: &[width],
            large: true,
            unquantized_few_rows: true,
            output: Some(Dtype::F32),
            ..FusedLinear::default()
        };
        Ok(Self {
            embedding: Embedding::load(loader, "language_model.model.embed_tokens.weight", [vocabulary, width])?,
            expert: Expert::load(loader, config, "", "loading the network")?,
            head: Streamable::load(loader, |loader| Linear::load_fused(loader, head))?,
        })
    }
}

/// Runs these layers on the hidden states `x`, in place. A prefill stops once the model's last layer has stored its
/// keys and values, so it leaves no final hidden states.
pub fn forward(
    context: &Context,
    config: &MotConfig,
    batch: &ForwardBatch,
    routes: &[Route],
    x: &Tensor,
    layers: Range<usize>,
) -> Result<()> {
    let x = HiddenStates::new(context, x);
    // Offloaded weights are fetched once for each expert, however many routes lead to it.
    let by_expert: Vec<&[Route]> = routes.chunk_by(|one, next| std::ptr::eq(one.0, next.0)).collect();
    let mut cursors: Vec<_> = by_expert.iter().map(|routes| routes[0].0.layers.each(context, layers.clone())).collect();
    for index in layers.filter(|_| !batch.sequences.is_empty()) {
        let weights: Vec<_> = cursors.iter_mut().flat_map(Iterator::next).collect::<Result<_>>()?;
        let experts: Vec<_> = (weights.iter().zip(&by_expert))
            .flat_map(|((_, layer), routes)| routes.iter().map(move |(_, tokens)| (&**layer, tokens)))
            .collect();
        let kv_only = batch.mode == ForwardMode::Prefill && index + 1 == config.layers;
        layer::forward(context, &experts, &batch.attention(context, index, config.heads)?, &x, kv_only)?;
    }
    Ok(())
}
