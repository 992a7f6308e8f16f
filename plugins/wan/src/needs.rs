//! What a request takes of memory, for the plan.

use crate::network::Config;
use crate::runner::Grid;
use crate::vae::{TIME_STRIDE, VaeFile};
use rillet_nn::bytes_of;
use rillet_sdk::{Context, abi, share};

/// About how many tensors of the network's width a pass holds, and how many f32 copies of a block a sampler does.
const WIDE_TENSORS: usize = 8;
const LATENT_COPIES: usize = 10;

#[derive(Clone, Copy)]
pub struct Work {
    pub grid: Grid,
    /// In latent frames: a block, the longest pass, and the cache.
    pub block: usize,
    pub pass: usize,
    pub cached: usize,
    pub branches: usize,
}

impl Work {
    /// That of one branch.
    pub fn cache_bytes(self, context: &Context, config: &Config) -> usize {
        let ulysses = context.layout().ulysses;
        let width = share(config.heads, ulysses.count, ulysses.index).len() * config.head_size();
        let packed = context.wants_fp8(abi::FP8_ATTENTION) && context.compute_capability() == 90;
        bytes_of(&[
            config.layers,
            2,
            self.cached,
            self.grid.tokens(),
            width,
            if packed { 1 } else { context.dtype().size() },
        ])
    }

    pub fn sampler_bytes(self, context: &Context, config: &Config) -> usize {
        let (size, layout) = (context.dtype().size(), context.layout());
        let text = bytes_of(&[config.layers, 2, config.text_len, config.width, size]);
        let row = WIDE_TENSORS * config.width + config.ffn_width;
        let pass = bytes_of(&[self.pass, self.grid.tokens(), row, size]) / layout.sequence.count;
        let latents = bytes_of(&[LATENT_COPIES, 4, bytes_of(&self.grid.shape(self.block, config.in_channels))]);
        self.branches.div_ceil(layout.guidance.count) * (self.cache_bytes(context, config) + text) + pass + latents
    }

    /// Whole, and in tiles. A stream has the pictures of two blocks in flight.
    pub fn decoding_bytes(self, context: &Context, vae: &VaeFile) -> [usize; 2] {
        let ([height, width], stride, blocks) = (self.grid.0, vae.shape.stride(), if self.cached > 0 { 2 } else { 1 });
        let pictures =
            bytes_of(&[blocks, self.block, TIME_STRIDE, height * stride, width * stride, 3, context.dtype().size()]);
        [false, true]
            .map(|tiled| pictures + bytes_of(&[height, width, crate::vae::Decoder::bytes_a_point(context, vae, tiled)]))
    }
}
