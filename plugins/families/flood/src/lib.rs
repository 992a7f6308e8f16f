//! FloodDiffusion 2: a skeleton that follows prompts and a path, a frame at a time. `docs/flood.md` is the manual.

mod batch;
mod config;
mod files;
mod held_texts;
mod inputs;
mod model;
mod network;
mod noise;
mod pass;
mod path;
mod path_file;
mod prompt_file;
mod recent;
mod sampler;
mod skeleton;
mod snapshot;
mod steering;
mod tasks;
mod text;
mod window;
mod workspace;

use model::Flood;
use rillet_sdk::{Context, Extension, Family, Map, Result, Source, export_plugin, include_c_str};
use std::ffi::CStr;
use std::sync::Arc;

/// Frames a second.
const FPS: usize = 30;

export_plugin!(families: [Flood], attention_backends: []);

impl Family for Flood {
    const NAME: &'static CStr = c"flood";
    const SCHEMA: &'static CStr = include_c_str!("schema.json", "../../releases.json");
    const EXTENSIONS: &'static [Extension] =
        &[Extension::sampler::<sampler::Sampler>(), Extension::cache::<snapshot::Snapshot>()];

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
