//! Estimates of the device memory that a request takes, for the memory planner.

use crate::autoencoder::AutoencoderFile;
use crate::kv_cache::{DECODER_HISTORY, may_approximate};
use crate::network::Config;
use crate::runner::Grid;
use rillet_nn::wan_vae::{TIME_STRIDE, latent_frames};
use rillet_nn::{Mlp, bytes_of};
use rillet_sdk::{Context, Kv, Map};

/// About how many activations of the network's width a forward pass holds at once.
const WIDE_TENSORS: usize = 8;
/// About how many f32 copies of a block's latents a sampler holds.
const LATENT_COPIES: usize = 10;
/// Those of CLIP ViT-H/14.
const USUAL_IMAGE_TOKENS: usize = 257;

/// The sizes of a request that decide its memory.
#[derive(Clone, Copy)]
pub struct Work {
    pub grid: Grid,
    /// The latent frames of one block.
    pub block: usize,
    /// The latent frames of the longest forward pass.
    pub pass: usize,
    /// The latent frames that the KV cache holds.
    pub cached: usize,
    pub branches: usize,
    /// `use_relative_rope`, which decides how the cache may be stored.
    pub relative: bool,
    /// The f32 copies of the hidden states that a step cache holds.
    pub hidden_copies: usize,
}

impl Work {
    /// The sizes of a request with no options, from a model's description.
    pub fn usual(description: &Map, grid: Grid, branches: usize) -> Self {
        let stream =
            description.map("defaults").and_then(|defaults| defaults.map("stream")).cloned().unwrap_or_default();
        let [block, window] = ["num_frame_per_block", "local_attn_size"].map(|name| stream.count(name).unwrap_or(1));
        let relative = stream.flag("use_relative_rope");
        if description.text("default_task") == Some("stream") {
            let recaches = stream.text("recache").is_some_and(|recache| recache != "none");
            return Self {
                grid,
                block,
                pass: if recaches { window } else { block },
                cached: window,
                branches,
                relative,
                hidden_copies: 0,
            };
        }
        let block = latent_frames(description.count("pixel_frames").unwrap_or(1).max(1));
        Self { grid, block, pass: block, cached: 0, branches, relative, hidden_copies: 0 }
    }

    /// The KV cache of one guidance branch.
    pub fn cache_bytes(self, context: &Context, config: &Config) -> usize {
        let (sizes, tokens) =
            ([config.layers, config.heads, config.head_size()], bytes_of(&[self.cached, self.grid.tokens()]));
        // The runtime refuses only a size that overflows.
        Kv::bytes_split_by_head(context, sizes, may_approximate(context, self.relative, tokens), tokens)
            .unwrap_or(bytes_of(&[usize::MAX]))
    }

    /// The KV cache of one guidance branch, and its text's keys and values.
    pub fn branch_bytes(self, context: &Context, config: &Config) -> usize {
        let image_tokens = config.image.map_or(0, |image| image.positions.unwrap_or(USUAL_IMAGE_TOKENS));
        let text = bytes_of(&[config.layers, 2, config.text_len + image_tokens, config.width, context.dtype().size()]);
        self.cache_bytes(context, config) + text
    }

    /// The activations of a forward pass.
    pub fn scratch_bytes(self, context: &Context, config: &Config) -> usize {
        let tokens = bytes_of(&[self.pass, self.grid.tokens()]) / context.layout().sequence.count;
        let hidden = tokens.min(Mlp::MOST_TOKENS) * config.ffn_width;
        bytes_of(&[bytes_of(&[tokens, WIDE_TENSORS, config.width]) + hidden, context.dtype().size()])
    }

    /// The KV caches, the text's keys and values, the activations, any step cache and the latents.
    pub fn sampler_bytes(self, context: &Context, config: &Config) -> usize {
        let layout = context.layout();
        let step_cache = bytes_of(&[self.hidden_copies, self.pass, self.grid.tokens(), config.width, 4]);
        let pass = self.scratch_bytes(context, config) + step_cache / layout.sequence.count;
        let latents = bytes_of(&[LATENT_COPIES, 4, bytes_of(&self.grid.shape(self.block, config.in_channels))]);
        let history = if self.cached > 0 { DECODER_HISTORY } else { 0 };
        let history = bytes_of(&[self.branches, 4, bytes_of(&self.grid.shape(history, config.out_channels))]);
        let branches = self.branches.div_ceil(layout.guidance.count) * self.branch_bytes(context, config);
        branches + pass + latents + history
    }

    /// The decoder's memory: for whole frames, and in tiles. A stream has the frames of two blocks in flight.
    pub fn decoding_bytes(self, context: &Context, vae: &AutoencoderFile) -> [usize; 2] {
        let ([height, width], stride, blocks) =
            (self.grid.0, vae.shape().stride(), if self.cached > 0 { 2 } else { 1 });
        let frames =
            bytes_of(&[blocks, self.block, TIME_STRIDE, height * stride, width * stride, 3, context.dtype().size()]);
        [false, true].map(|tiled| frames + vae.decoding_bytes(context, self.grid.0, tiled))
    }
}
