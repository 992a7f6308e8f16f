//! Wan and LongLive: text-to-video diffusion, a whole clip at once or streamed a block of frames at a time.
//! `docs/wan.md` is the manual.
//!
//! - Wan: Open and Advanced Large-Scale Video Generative Models (arXiv:2503.20314) has the transformer and the VAE.
//! - Self Forcing: Bridging the Train-Test Gap in Autoregressive Video Diffusion (arXiv:2506.08009) denoises a block at a
//!   time against a rolling KV cache.
//! - LongLive: Real-time Interactive Long Video Generation (arXiv:2509.22622) adds the frame sink, and KV recaching at a
//!   new prompt.
//! - LongLive-2.0: An NVFP4 Parallel Infrastructure for Long Video Generation (arXiv:2605.18739) adds shots, each with a
//!   sink of its own.
//! - VACE: All-in-One Video Creation and Editing (arXiv:2503.07598) steers the network with a control video.
//!
//! | in the publishers' code | here |
//! | --- | --- |
//! | `WanModel`, `CausalWanModel`, `Head` | `network.rs` |
//! | `WanAttentionBlock`, `CausalWanAttentionBlock` | `block.rs` |
//! | `WanSelfAttention`, `WanT2VCrossAttention` | `rillet_nn::layers` |
//! | `rope_params`, `rope_apply`, and `CausalWanSelfAttention`'s reads and writes of the cache | `runner.rs` |
//! | `kv_cache` | `kv_cache.rs`, with its eviction and sinks in `window/` |
//! | `crossattn_cache` | `text.rs` |
//! | `WanT2V`, `WanTI2V`, `CausalInferencePipeline` | `sampler/` |
//! | `InteractiveCausalInferencePipeline`'s switching of prompts | `prompts/` |
//! | `FlowUniPCMultistepScheduler`, `FlowDPMSolverMultistepScheduler`, `FlowMatchScheduler` | `rillet_nn::diffusion` |
//! | `T5EncoderModel` | `rillet_nn::models::umt5` |
//! | `WanVAE`, `TAEHV` | `rillet_nn::models::{wan_vae, taehv}`, behind `autoencoder.rs` |
//! | `VaceWanModel` | `vace.rs`, with its control made in `live_input/` or `clip_inputs/` |
//! | `MLPProj`, `WanI2VCrossAttention`'s image keys | `image_embedding.rs` |
//! | `CLIPModel` | `rillet_nn::ClipVision` |
//! | `WanI2V`'s, `WanFLF2V`'s and `WanVace`'s preparation of their inputs | `clip_inputs/` |
//!
//! A "frame" in this crate is a latent frame, unless it is called a video frame or a pixel frame. A "block" is the run of
//! frames that is denoised together, except in `block.rs` and `network.rs`, where it is a transformer block.

mod autoencoder;
mod block;
mod cache;
mod cached_step;
mod clip_inputs;
mod decoder;
mod encoder;
mod files;
mod first_frame;
mod image_embedding;
mod inputs;
mod kv_cache;
mod live_input;
mod model;
mod needs;
mod network;
mod prompts;
mod request;
mod runner;
mod sampler;
mod tasks;
mod text;
mod vace;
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
        Extension::encoder::<encoder::Encoder>(),
        Extension::cache::<cache::Cache>(),
    ];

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
