//! FloodDiffusion 2: streaming text-to-motion. A small diffusion transformer denoises a rolling window in which each
//! frame is one token at its own noise level (diffusion forcing), so every step finishes one frame.
//!
//! *FloodDiffusion 2: Efficient and Path Controllable Streaming Motion Generation* extends Cai et al., *FloodDiffusion:
//! Tailored Diffusion Forcing for Streaming Motion Generation*, 2025, <https://arxiv.org/abs/2512.03520>.
//! `docs/flood.md` is the manual.
//!
//! | in <https://github.com/caiyy17/FloodDiffusion2> | here |
//! | --- | --- |
//! | `DiffForcingPositionWanModel` | `sampler`, with its schedule in `window` |
//! | the transformer of `models/tools/wan_model.py` | `network` |
//! | its `blocks` | `block`, with the fused per-frame operations in `pass` |
//! | its `text_embedding`, and cross-attention's `k` and `v` | `text` |
//! | `models/tools/t5.py` | `rillet_nn::umt5` |
//! | the recovery of joints in `visualization/` | `skeleton` |

mod batch;
mod block;
mod config;
mod files;
mod inputs;
mod model;
mod network;
mod noise;
mod pass;
mod path;
mod path_file;
mod prompt_file;
mod residual;
mod sampler;
mod skeleton;
mod snapshot;
mod steering;
mod stream_texts;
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
        self.with_loras(context, options)
    }

    fn run(self: &Arc<Self>, context: &Context, task: &str, options: &Map) -> Result<Map> {
        tasks::run(context, self, task, options)
    }
}
