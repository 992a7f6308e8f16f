//! BAGEL: one language model that reads pictures and text, writes text, and makes pictures. `docs/bagel.md` is the manual.

mod branches;
mod cache;
mod config;
mod decoder;
mod denoise;
mod guidance;
mod history;
mod items;
mod latent;
mod memory;
mod model;
mod painter;
mod pass;
mod prefill;
mod release;
mod request;
mod rope;
mod sampler;
mod schedule;
mod sizes;
mod step_cache;
mod tasks;
mod trunk;
mod vae;
mod vision;
mod vocabulary;
mod writer;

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
        // Lance's repository also has Wan's VAE, so this must outweigh that family's claim.
        if release::refusal(source).is_some() {
            return 100;
        }
        let named = rillet_nn::read_config(source, "config.json").is_ok_and(|config| config["model_type"] == "bagel");
        if named || ["llm_config.json", "ema.safetensors"].iter().all(|file| source.has(file)) { 10 } else { 0 }
    }

    fn load(context: &Context, source: Source, options: &Map) -> Result<(Self, Map)> {
        release::refusal(&source).map_or(Ok(()), Err)?;
        Self::open(context, &source, options)
    }

    fn derive(&self, context: &Context, options: &Map) -> Result<(Self, Map)> {
        self.changed(context, options)
    }

    fn run(self: &Arc<Self>, context: &Context, task: &str, options: &Map) -> Result<Map> {
        tasks::run(context, self, task, options)
    }
}
