//! HunyuanImage-3: one decoder-only mixture of experts that generates text and denoises images, in one token sequence.
//!
//! Cao et al., *HunyuanImage 3.0 Technical Report*, 2025, <https://arxiv.org/abs/2509.23951>. `docs/hunyuan.md` is the
//! manual.
//!
//! | in <https://github.com/Tencent-Hunyuan/HunyuanImage-3.0> | here |
//! | --- | --- |
//! | `HunyuanImage3ForCausalMM` | `sampler`, `prefill` and `text_generator` |
//! | `HunyuanImage3Model`, `HunyuanImage3DecoderLayer` | `transformer` |
//! | `HunyuanMoE`, `HunyuanTopKGate`, `HunyuanMLP` | `moe` |
//! | `HunyuanImage3Text2ImagePipeline` | `image_denoiser` |
//! | `FlowMatchDiscreteScheduler` | `schedule` |
//! | `UNetDown`, `UNetUp`, `TimestepEmbedder` | `latent` |
//! | `TokenizerWrapper` | `sequence` and `vocabulary` |
//! | `HunyuanImage3ImageProcessor`, `ResolutionGroup` | `reference` and `sizes` |
//! | `Siglip2VisionTransformer`, `LightProjector` | `vision` |
//! | `AutoencoderKLConv3D` | `vae` and `tiles` |

mod cache;
mod config;
mod constraints;
mod conversation;
mod decoder;
mod image_denoiser;
mod latent;
mod literals;
mod memory;
mod model;
mod moe;
mod prefill;
mod presets;
mod reference;
mod request;
mod sampler;
mod schedule;
mod sequence;
mod sizes;
mod tasks;
mod text_generator;
mod tiles;
mod transformer;
mod vae;
mod vision;
mod vocabulary;

use model::Hunyuan;
use rillet_sdk::{Context, Extension, Family, Map, Result, Source, export_plugin, include_c_str};
use std::ffi::CStr;
use std::sync::Arc;

export_plugin!(families: [Hunyuan], attention_backends: []);

impl Family for Hunyuan {
    const NAME: &'static CStr = c"hunyuan";
    const SCHEMA: &'static CStr = include_c_str!("schema.json", "../../releases.json");
    const EXTENSIONS: &'static [Extension] = &[
        Extension::sampler::<sampler::Sampler>(),
        Extension::decoder::<decoder::Decoder>(),
        Extension::cache::<cache::Cache>(),
    ];

    fn claim(source: &Source, _options: &Map) -> u32 {
        // The text, so that a damaged config gets this family's error.
        let config = source.has("config.json").then(|| source.text("config.json").ok()).flatten().unwrap_or_default();
        if ["HunyuanImage3ForCausalMM", "hunyuan_image_3_moe"].iter().any(|name| config.contains(name)) {
            10
        } else {
            0
        }
    }

    fn load(context: &Context, source: Source, options: &Map) -> Result<(Self, Map)> {
        Self::open(context, &source, options)
    }

    fn derive(&self, context: &Context, options: &Map) -> Result<(Self, Map)> {
        self.with_loras(context, options)
    }

    fn run(self: &Arc<Self>, context: &Context, task: &str, options: &Map) -> Result<Map> {
        tasks::run(context, self, task, options)
    }
}
