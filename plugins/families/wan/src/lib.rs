//! Wan and LongLive: video diffusion, a whole clip at once or streamed a block at a time. `docs/wan.md` is the manual.

mod block;
mod cache;
mod decoder;
mod files;
mod inputs;
mod memory;
mod model;
mod needs;
mod network;
mod picture;
mod request;
mod runner;
mod sampler;
mod script;
mod tasks;
mod text;
mod vae;
mod window;

use model::Wan;
use rillet_sdk::{Context, Extension, Family, Map, Result, Source, export_plugin, include_c_str};
use std::ffi::CStr;
use std::sync::Arc;

export_plugin!(families: [Wan], attention_backends: []);

impl Family for Wan {
    const NAME: &'static CStr = c"wan";
    const SCHEMA: &'static CStr = include_c_str!("schema.json", "../../releases.json");
    const EXTENSIONS: &'static [Extension] = &[
        Extension::sampler::<sampler::Sampler>(),
        Extension::decoder::<decoder::Decoder>(),
        Extension::cache::<cache::Cache>(),
    ];

    fn claim(source: &Source, options: &Map) -> u32 {
        files::claim(source, options)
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
