//! A prompt's features, and the keys and values that each block makes of them.

use crate::config::Config;
use crate::inputs::sane_values;
use crate::network::{EPSILON, Network};
use rillet_nn::Norm;
use rillet_sdk::{Context, Result, Tensor, ensure};
use std::sync::Arc;

/// The tokens that attention takes at a time.
pub const TILE: usize = 16;
/// The tokens that are made at a time. Every length then uses the same kernels, so a new prompt compiles nothing.
const RUN: usize = 2 * TILE;
const MOST_TOKENS: usize = 1 << 14;

/// The encoder's rows.
#[derive(Clone)]
pub struct Features {
    pub values: Arc<Vec<f32>>,
    pub tokens: usize,
}

impl PartialEq for Features {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.values, &other.values)
            || bytemuck::cast_slice::<_, u8>(&self.values) == bytemuck::cast_slice::<_, u8>(&other.values)
    }
}

impl Features {
    pub fn new(context: &Context, name: &str, tensor: &Tensor, config: &Config) -> Result<Self> {
        let (width, tokens) = (config.text_width, tensor.shape().first().copied().unwrap_or(0));
        let fits = tensor.shape() == [tokens, width] && (1..=MOST_TOKENS).contains(&tokens);
        ensure!(fits, InvalidArgument, "`{name}` is {tensor:?}; it must be [1 to {MOST_TOKENS} tokens, {width}]");
        Ok(Self { values: sane_values(context, name, tensor)?.into(), tokens })
    }
}

/// Any stream of the model may read one, so each holds those that it uses until its work is done.
pub struct Text {
    pub features: Features,
    /// `[tiles, blocks, 2, TILE · width]`: the keys as `[TILE, width]`, times the weights of the queries' norm, and the
    /// values as `[width, TILE]`.
    pub tiles: Tensor,
}

impl Text {
    pub fn new(context: &Context, network: &Network, features: Features) -> Result<Self> {
        let (&Config { width, layers, text_width, .. }, dtype) = (&network.config, network.dtype);
        let tiles = context.owned(dtype, &[features.tokens.next_multiple_of(RUN) / TILE, layers, 2, TILE * width])?;
        for (run, values) in features.values.chunks(RUN * text_width).enumerate() {
            let padded = Tensor::host_zeros(dtype, &[RUN * text_width])?;
            // SAFETY: new memory, which nothing else has seen.
            unsafe { padded.write(&[0], values) };
            let (hidden, embedded) = (context.scratch(dtype, &[RUN, width])?, context.scratch(dtype, &[RUN, width])?);
            network.text_embedding[0].apply_with_gelu_into(
                context,
                &context.stage(&padded.reshape(&[RUN, text_width]), dtype)?,
                &hidden,
            )?;
            network.text_embedding[1].apply_into(context, &hidden, &embedded)?;

            let pairs = context.scratch(dtype, &[layers, RUN, 2 * width])?;
            for (index, block) in network.blocks.iter().enumerate() {
                block.cross_kv.apply_into(context, &embedded, &pairs.at(0, index))?;
            }
            let keys = pairs.as_rows().slice(1, 0..width);
            Norm::rms(EPSILON, &network.text_gains).apply(context, &keys, &keys)?;
            let (from, to) = (pairs.split(1, TILE).permute(&[1, 0, 2, 3]), tiles.split(0, RUN / TILE).at(0, run));
            context.copy(&from.slice(3, 0..width), &to.at(2, 0).split(2, width))?;
            context.copy(&from.slice(3, width..2 * width).permute(&[0, 1, 3, 2]), &to.at(2, 1).split(2, TILE))?;
        }
        // Other streams will read them.
        context.wait()?;
        Ok(Self { features, tiles })
    }

    /// For a text of one token, `[blocks, width]`: what cross-attention adds to every frame.
    pub fn constants(&self, context: &Context, network: &Network) -> Result<Option<Tensor>> {
        if self.features.tokens > 1 {
            return Ok(None);
        }
        let values = context.stage(&self.tiles.at(0, 0).at(1, 1).split(1, TILE).at(2, 0), network.dtype)?;
        let constants = context.owned(network.dtype, values.shape())?;
        for (index, block) in network.blocks.iter().enumerate() {
            let [value, constant] = [&values, &constants].map(|all| all.slice(0, index..index + 1));
            block.cross_o.apply_into(context, &value, &constant)?;
        }
        Ok(Some(constants))
    }
}

#[derive(Clone)]
pub struct Prompt {
    /// As it was given; features alone have none.
    pub string: Option<Arc<str>>,
    pub text: Arc<Text>,
}

impl PartialEq for Prompt {
    fn eq(&self, other: &Self) -> bool {
        self.string.as_ref().zip(other.string.as_ref()).is_none_or(|(own, other)| own == other)
            && self.text.features == other.text.features
    }
}
