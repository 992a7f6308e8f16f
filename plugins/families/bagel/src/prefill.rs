//! Prefill: computing the keys and values of the texts and images that are appended to a context.

use crate::Bagel;
use crate::cached_context::CachedContext;
use crate::items::{Image, Item};
use rillet_nn::llm::{Fingerprint, ForwardMode};
use rillet_nn::mot::{self, MotSequence};
use rillet_nn::{Filter, given_or_normal, stage_indices};
use rillet_sdk::{Context, Dtype, Result, Tensor};

impl Item {
    /// On failure the context may hold part of the item.
    pub fn append_to(&self, context: &Context, model: &Bagel, cached: &mut CachedContext) -> Result<()> {
        let _range = context.trace(c"append");
        match self {
            Self::Text(ids) => append_ids(context, model, cached, ids, PrefixCache::Use),
            Self::Image(image) => {
                if image.for_editing {
                    image.append_latent(context, model, cached)?;
                }
                image.append_patches(context, model, cached).map(|()| cached.mark_image(image))
            }
        }
    }
}

/// Writes the embeddings of some tokens.
pub fn embed(context: &Context, model: &Bagel, ids: &[u32], out: &Tensor) -> Result<()> {
    model.network(context)?.embedding.embed(context, ids.iter().copied(), out)
}

/// Whether appended tokens may come from the prefix cache.
#[derive(Clone, Copy, PartialEq)]
pub enum PrefixCache {
    /// Only the tokens that the prefix cache lacks are computed.
    Use,
    /// A hit rounds differently, so a sampler that has started takes none. Its result then does not depend on earlier
    /// requests.
    Bypass,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Text,
    Patches,
    Latent,
}

/// Appends a token for each label. `fill` writes the embeddings of those that the prefix cache lacks, which are the
/// last of a text or all of an image.
fn store(
    context: &Context,
    model: &Bagel,
    cached: &mut CachedContext,
    kind: Kind,
    prefix_cache: PrefixCache,
    labels: &[u64],
    fill: impl FnOnce(&Tensor) -> Result<()>,
) -> Result<()> {
    cached.check_capacity(model, labels.len())?;
    let positions: Vec<usize> =
        (0..labels.len()).map(|index| cached.position() + if kind == Kind::Text { index } else { 0 }).collect();
    let found = if prefix_cache == PrefixCache::Use { cached.reuse_prefix(context, labels, &positions)? } else { 0 };
    let (labels, positions) = (&labels[found..], &positions[found..]);
    if labels.is_empty() {
        return Ok(());
    }
    let (config, network, count, earlier) =
        (&model.config, model.network(context)?, labels.len(), cached.token_count());
    let (generation, x) = (
        (kind == Kind::Latent).then(|| model.generation(context)).transpose()?,
        context.activations(&[count, config.llm.width])?,
    );
    fill(&x)?;
    cached.kv.reserve(context, count)?;
    let sequence = MotSequence { kv: &cached.kv, positions: positions.iter().map(|position| [*position; 3]).collect() };
    let (mut batch, routes) = mot::route_tokens(
        context,
        &config.llm,
        &network.expert,
        generation.as_ref().map(|part| &part.expert),
        &[sequence],
        ForwardMode::Prefill,
    )?;
    batch.key_ranges = (kind == Kind::Text)
        .then(|| stage_indices(context, (0..count).flat_map(|index| [0, earlier + index + 1]), Some(2)))
        .transpose()?;
    mot::forward(context, &config.llm, &batch, &routes, &x, 0..config.llm.layers)?;
    context.check_finite(&x, c"the context")?;
    cached.commit(labels, positions);
    cached.kv.publish_prefix(context)
}

pub fn append_ids(
    context: &Context,
    model: &Bagel,
    cached: &mut CachedContext,
    ids: &[u32],
    prefix_cache: PrefixCache,
) -> Result<()> {
    let labels: Vec<u64> = ids.iter().copied().map(u64::from).collect();
    store(context, model, cached, Kind::Text, prefix_cache, &labels, |x| {
        embed(context, model, &ids[ids.len() - x.shape()[0]..], x)
    })
}

/// The labels of an image's tokens and its two delimiters.
fn labels(fingerprint: &Fingerprint, tokens: usize) -> Vec<u64> {
    (0..tokens + 2).map(|index| fingerprint.label(index, 0, index <= tokens)).collect()
}

impl Image {
    fn fingerprint(&self, kind: Kind, [height, width]: [usize; 2], noise: &[f32]) -> Fingerprint {
        self.rgb.fingerprint(noise, &[kind as usize, height, width])
    }

    fn pixels(&self, size: [usize; 2]) -> Result<Tensor> {
        self.rgb.resized(size, Filter::Bicubic)?.floats()
    }

    fn append_patches(&self, context: &Context, model: &Bagel, cached: &mut CachedContext) -> Result<()> {
        let ([open, close], count) =
            (model.vocabulary()?.image_delimiters()?, model.config.vision()?.grid(self.sizes.vit)?.iter().product());
        store(
            context,
            model,
            cached,
            Kind::Patches,
            PrefixCache::Use,
            &labels(&self.fingerprint(Kind::Patches, self.sizes.vit, &[]), count),
            |x| {
                embed(context, model, &[open], &x.slice(0, 0..1))?;
                model.vision(context)?.encode(context, &self.pixels(self.sizes.vit)?, &x.slice(0, 1..count + 1))?;
                embed(context, model, &[close], &x.slice(0, count + 1..count + 2))
            },
        )
    }

    fn append_latent(&self, context: &Context, model: &Bagel, cached: &mut CachedContext) -> Result<()> {
        let latent_layout = model.latent_layout()?;
        let grid = latent_layout.grid(1, self.sizes.vae).map_err(|error| error.within("lower `vae_size`"))?;
        let (shape, count) = (latent_layout.latent_shape(grid), grid.tokens());
        // Denoising numbers its noises from 0 up, so these count down from the top.
        let noise = given_or_normal(
            context,
            self.noise.as_ref(),
            self.preprocessor.seed,
            usize::MAX - cached.position(),
            &shape[1..],
        )?;
        store(
            context,
            model,
            cached,
            Kind::Latent,
            PrefixCache::Use,
            &labels(&self.fingerprint(Kind::Latent, self.sizes.vae, noise.as_slice()), count),
            |x| {
                let latent = model.encoder(context)?.encode(context, &self.pixels(self.sizes.vae)?, &noise)?;
                let tokens = context
                    .to_host(&latent_layout.by_token(&latent.reshape(&shape)), Dtype::F32)?
                    .reshape(&[count, latent_layout.config.token_width()]);
                context.copy(
                    &model.generation(context)?.embed(context, grid, &tokens, 0..count, 0.0, &[])?,
                    &x.slice(0, 0..count),
                )?;
                embed(context, model, &model.vocabulary()?.image_delimiters()?, &x.slice(0, count..count + 2))
            },
        )
    }
}
