//! Lance: BAGEL's mixture of transformers with multimodal RoPE, joined to Wan 2.2's VAE and Qwen2.5-VL's vision encoder.
//! It makes, edits and answers questions about images and videos. `docs/lance.md` is the manual.
//!
//! | in <https://github.com/bytedance/Lance> | here |
//! | --- | --- |
//! | the transformer, its latent embedding, denoising and text generation | `rillet_nn::mot`, driven by `sampler` |
//! | the chat template, the position ids and the system prompts | `sequence` |
//! | frame sampling, and the resolution buckets | `media` |
//! | Qwen2.5-VL's vision transformer | `vision` |
//! | Wan 2.2's VAE | `rillet_nn::wan_vae`, behind `media` and `decoder` |

mod cache;
mod config;
mod conversation;
mod decoder;
mod export;
mod files;
mod media;
mod model;
mod prefill;
mod sampler;
mod sequence;
mod tasks;
mod variant;
mod vision;

use model::Lance;
use rillet_sdk::{Context, Extension, Family, Map, Result, Source, export_plugin, include_c_str};
use std::ffi::CStr;
use std::sync::Arc;

export_plugin!(families: [Lance], attention_backends: []);

impl Family for Lance {
    const NAME: &'static CStr = c"lance";
    const SCHEMA: &'static CStr = include_c_str!("schema.json", "../../releases.json");
    const EXTENSIONS: &'static [Extension] = &[
        Extension::sampler::<sampler::Sampler>(),
        Extension::decoder::<decoder::Decoder>(),
        Extension::cache::<cache::Cache>(),
    ];

    fn claim(source: &Source, options: &Map) -> u32 {
        // The repository also has Wan's VAE, so this outweighs that family's claim.
        if files::is_lance(source, options) { 20 } else { 0 }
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
