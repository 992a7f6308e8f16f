//! BAGEL: one mixture of transformers that reads images and text, generates text, and generates images by flow
//! matching.
//!
//! Deng et al., *Emerging Properties in Unified Multimodal Pretraining*, 2025, <https://arxiv.org/abs/2505.14683>.
//! `docs/bagel.md` is the manual.
//!
//! | in <https://github.com/ByteDance-Seed/Bagel> | here |
//! | --- | --- |
//! | `InterleaveInferencer` | `sampler`, with its three contexts in `branches` |
//! | `Qwen2Model`, `Qwen2MoTDecoderLayer`, `PackedAttentionMoT` | `rillet_nn::mot` |
//! | `NaiveCache` | `cached_context` |
//! | `Bagel.forward_cache_update_*` | `prefill` |
//! | `Bagel.generate_text` | `rillet_nn::mot::TextGenerator` |
//! | `Bagel.generate_image` | `denoising`, and `rillet_nn::mot::Denoiser` |
//! | `Bagel._forward_flow` | `rillet_nn::mot::{Denoiser, Guidance}` |
//! | `vae2llm`, `llm2vae`, `TimestepEmbedder`, `PositionEmbedding` | `rillet_nn::mot::Generation` |
//! | `SiglipVisionModel`, `MLPconnector` | `vision` |
//! | `AutoEncoder` | `vae` |
//! | `ImageTransform` | `sizes` and `items` |

mod branches;
mod cache;
mod cached_context;
mod config;
mod decoder;
mod denoising;
mod history;
mod items;
mod latent;
mod model;
mod prefill;
mod request;
mod sampler;
mod sizes;
mod tasks;
mod vae;
mod vision;

use model::Bagel;
use rillet_sdk::{Context, Extension, Family, Map, Result, Source, export_plugin, include_c_str};
use std::ffi::CStr;
use std::sync::Arc;

export_plugin!(families: [Bagel], attention_backends: []);

impl Family for Bagel {
    const NAME: &'static CStr = c"bagel";
    const SCHEMA: &'static CStr = include_c_str!("schema.json", "../../releases.json");
    const EXTENSIONS: &'static [Extension] = &[
        Extension::sampler::<sampler::Sampler>(),
        Extension::decoder::<decoder::Decoder>(),
        Extension::cache::<cache::Cache>(),
    ];

    fn claim(source: &Source, _options: &Map) -> u32 {
        let named = rillet_nn::read_config(source, "config.json").is_ok_and(|config| config["model_type"] == "bagel");
        if named || ["llm_config.json", "ema.safetensors"].iter().all(|file| source.has(file)) { 10 } else { 0 }
    }

    fn load(context: &Context, source: Source, options: &Map) -> Result<(Self, Map)> {
        Self::open(context, &source, options)
    }

    fn derive(&self, context: &Context, options: &Map) -> Result<(Self, Map)> {
        self.changed(context, options)
    }

    fn run(self: &Arc<Self>, context: &Context, task: &str, options: &Map) -> Result<Map> {
        tasks::run(context, self, task, options)
    }
}
