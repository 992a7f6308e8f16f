//! HunyuanImage-3: one mixture of experts that writes text and denoises pictures. `docs/hunyuan.md` is the manual.

mod cache;
mod config;
mod conversation;
mod decoder;
mod fit;
mod latent;
mod literals;
mod model;
mod painter;
mod prefill;
mod presets;
mod reference;
mod request;
mod rules;
mod sampler;
mod schedule;
mod sequence;
mod sizes;
mod tasks;
mod tiles;
mod trunk;
mod vae;
mod vision;
mod vocabulary;
mod writer;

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
        self.adapted(context, options)
    }

    fn run(self: &Arc<Self>, context: &Context, task: &str, options: &Map) -> Result<Map> {
        tasks::run(context, self, task, options)
    }
}
