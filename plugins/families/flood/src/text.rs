//! A prompt's embeddings, and the keys and values that each block's cross-attention makes of them.

use crate::config::Config;
use crate::inputs::checked_floats;
use crate::network::{EPSILON, Network};
use rillet_nn::Norm;
use rillet_sdk::{Context, Dtype, Graphs, Result, Tensor, ensure};
use std::marker::PhantomData;
use std::sync::Arc;
use xxhash_rust::xxh3::xxh3_128;

/// The tokens that attention takes at a time.
pub const TILE: usize = 16;
/// The tokens that are projected at a time. Every length then uses the same kernels, so a new prompt compiles nothing.
const CHUNK: usize = 2 * TILE;
const MAX_TOKENS: usize = 1 << 14;

/// The text encoder's output, which may be borrowed from the caller.
#[derive(Clone)]
pub struct TextEmbeddings<'a> {
    /// f32 `[tokens, text width]`
    pub values: Tensor,
    /// A hash of `values`, which caches use as their key.
    pub digest: u128,
    loan: PhantomData<&'a Tensor>,
}

impl<'a> TextEmbeddings<'a> {
    pub fn new(context: &Context, name: &str, tensor: &'a Tensor, config: &Config) -> Result<Self> {
        let (width, tokens) = (config.text_width, tensor.shape().first().copied().unwrap_or(0));
        let fits = tensor.shape() == [tokens, width] && (1..=MAX_TOKENS).contains(&tokens);
        ensure!(fits, InvalidArgument, "`{name}` is {tensor:?}; it must be [1 to {MAX_TOKENS} tokens, {width}]");
        let values = checked_floats(context, name, tensor)?;
        let digest = values.with_slice(|values: &[f32]| xxh3_128(bytemuck::cast_slice(values)))?;
        Ok(Self { digest, values, loan: PhantomData })
    }

    pub fn tokens(&self) -> usize {
        self.values.shape()[0]
    }

    pub fn to_host(&self, context: &Context) -> Result<TextEmbeddings<'static>> {
        Ok(TextEmbeddings {
            values: context.to_host(&self.values, Dtype::F32)?,
            digest: self.digest,
            loan: PhantomData,
        })
    }

    fn to_device(&self, context: &Context) -> Result<TextEmbeddings<'static>> {
        Ok(TextEmbeddings { values: context.keep(&self.values, Dtype::F32)?, digest: self.digest, loan: PhantomData })
    }
}

/// A prompt's cross-attention keys and values. Streams share them, so each holds those that it uses until its work is
/// done.
pub struct TextKv {
    /// Kept so that saved state, and a snapshot that moves to the other precision, can project them again.
    pub features: TextEmbeddings<'static>,
    /// `[tiles, blocks, 2, TILE · width]`: the keys as `[TILE, width]`, times the weights of the queries' norm, and the
    /// values as `[width, TILE]`.
    pub tiles: Tensor,
}

/// Projects embeddings to keys and values a chunk at a time, in fixed buffers so that a graph can do it.
pub struct TextProjector {
    /// Beyond a chunk's last token this holds older embeddings, whose keys no query sees.
    input: Tensor,
    tiles: Tensor,
    graph: Graphs<()>,
}

impl TextProjector {
    pub fn new(context: &Context, network: &Network) -> Result<Self> {
        let (&Config { width, layers, text_width, .. }, dtype) = (&network.config, network.dtype);
        let input = context.owned(dtype, &[CHUNK, text_width])?;
        context.zero(&input)?;
        Ok(Self {
            input,
            tiles: context.owned(dtype, &[CHUNK / TILE, layers, 2, TILE * width])?,
            graph: Graphs::default(),
        })
    }

    fn project(context: &Context, network: &Network, input: &Tensor, tiles: &Tensor) -> Result<()> {
        let (&Config { width, layers, .. }, dtype) = (&network.config, network.dtype);
        let (hidden, embedded) = (context.scratch(dtype, &[CHUNK, width])?, context.scratch(dtype, &[CHUNK, width])?);
        network.text_embedding[0].apply_with_gelu_into(context, input, &hidden)?;
        network.text_embedding[1].apply_into(context, &hidden, &embedded)?;

        let pairs = context.scratch(dtype, &[layers, CHUNK, 2 * width])?;
        for (index, block) in network.blocks.iter().enumerate() {
            block.cross_kv.apply_into(context, &embedded, &pairs.at(0, index))?;
        }
        let keys = pairs.as_rows().slice(1, 0..width);
        Norm::rms(EPSILON, &network.text_gains).apply(context, &keys, &keys)?;
        let by_tile = pairs.split(1, TILE).permute(&[1, 0, 2, 3]);
        context.copy(&by_tile.slice(3, 0..width), &tiles.at(2, 0).split(2, width))?;
        context.copy(&by_tile.slice(3, width..2 * width).permute(&[0, 1, 3, 2]), &tiles.at(2, 1).split(2, TILE))
    }

    pub fn make(
        &mut self,
        context: &Context,
        network: &Network,
        features: &TextEmbeddings,
        use_graph: bool,
    ) -> Result<TextKv> {
        let (features, tokens) = (features.to_device(context)?, features.tokens());
        let tiles = context.owned(network.dtype, &[&[tokens.div_ceil(CHUNK)], self.tiles.shape()].concat())?;
        let project = |context: &Context| Self::project(context, network, &self.input, &self.tiles);
        for (chunk, first) in (0..tokens).step_by(CHUNK).enumerate() {
            let count = CHUNK.min(tokens - first);
            context.copy(&features.values.slice(0, first..first + count), &self.input.slice(0, 0..count))?;
            if use_graph {
                // SAFETY: the graph reads and writes this projector's own buffers, and the weights of the one network
                // that its stream holds.
                unsafe { self.graph.run(context, (), &project) }?;
            } else {
                project(context)?;
            }
            context.copy(&self.tiles, &tiles.at(0, chunk))?;
        }
        // Other streams will read them.
        context.wait()?;
        Ok(TextKv {
            features,
            tiles: tiles.reshape(&[&[tiles.shape()[0] * CHUNK / TILE], &self.tiles.shape()[1..]].concat()),
        })
    }
}

impl TextKv {
    /// For a text of one token, `[blocks, width]`: what cross-attention adds to every frame.
    pub fn constants(&self, context: &Context, network: &Network) -> Result<Option<Tensor>> {
        if self.features.tokens() > 1 {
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
    /// The prompt as it was given. None if only embeddings were.
    pub string: Option<Arc<str>>,
    pub text: Arc<TextKv>,
}

impl PartialEq for Prompt {
    fn eq(&self, other: &Self) -> bool {
        self.string.as_ref().zip(other.string.as_ref()).is_none_or(|(own, other)| own == other)
            && self.text.features.digest == other.text.features.digest
    }
}
