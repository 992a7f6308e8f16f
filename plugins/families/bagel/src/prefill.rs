//! Prefill: computing the keys and values of the texts and images that are appended to a context.

use crate::Bagel;
use crate::cached_context::CachedContext;
use crate::items::{Image, Item};
use rillet_nn::llm::Fingerprint;
use rillet_nn::mot::{BlockKind, MotModel, Prefill, block_labels};
use rillet_nn::{Filter, given_or_normal};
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

/// Whether appended tokens may come from the prefix cache.
#[derive(Clone, Copy, PartialEq)]
pub enum PrefixCache {
    /// Only the tokens that the prefix cache lacks are computed.
    Use,
    /// A hit rounds differently, so a sampler that has started takes none. Its result then does not depend on earlier
    /// requests.
    Bypass,
}

/// Appends a token for each label. `fill` writes the embeddings of those that the prefix cache lacks, which are the
/// last of a text or all of an image.
fn store(
    context: &Context,
    model: &Bagel,
    cached: &mut CachedContext,
    kind: BlockKind,
    prefix_cache: PrefixCache,
    labels: &[u64],
    fill: impl FnOnce(&Tensor) -> Result<()>,
) -> Result<()> {
    cached.check_capacity(model, labels.len())?;
    let position = |index| [cached.position() + if kind == BlockKind::Text { index } else { 0 }; 3];
    let positions: Vec<_> = (0..labels.len()).map(position).collect();
    let found = if prefix_cache == PrefixCache::Use { cached.kv.reuse_prefix(context, labels)? } else { 0 };
    let (reused, computed) = positions.split_at(found);
    cached.positions.extend(reused.iter().map(|position| position[0]));
    if computed.is_empty() {
        return Ok(());
    }
    Prefill { kind, labels: &labels[found..], positions: computed }.run(context, model, &mut cached.kv, fill)?;
    cached.positions.extend(computed.iter().map(|position| position[0]));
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
    store(context, model, cached, BlockKind::Text, prefix_cache, &labels, |x| {
        model.embed(context, &ids[ids.len() - x.shape()[0]..], x)
    })
}

impl Image {
    fn fingerprint(&self, kind: BlockKind, [height, width]: [usize; 2], noise: &[f32]) -> Fingerprint {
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
            BlockKind::Patches,
            PrefixCache::Use,
            &block_labels(&self.fingerprint(BlockKind::Patches, self.sizes.vit, &[]), count),
            |x| {
                model.embed(context, &[open], &x.slice(0, 0..1))?;
                model.vision(context)?.encode(context, &self.pixels(self.sizes.vit)?, &x.slice(0, 1..count + 1))?;
                model.embed(context, &[close], &x.slice(0, count + 1..count + 2))
            },
        )
    }

    fn append_latent(&self, context: &Context, model: &Bagel, cached: &mut CachedContext) -> Result<()> {
        let latent_layout = model.latent_layout()?;
        let grid = latent_layout.grid(1, self.sizes.vae).map_err(|error| error.within("lower `vae_size`"))?;
        let (shape, count) = (latent_layout.config.latent_shape(grid), grid.tokens());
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
            BlockKind::Latent,
            PrefixCache::Use,
            &block_labels(&self.fingerprint(BlockKind::Latent, self.sizes.vae, noise.as_slice()), count),
            |x| {
                let latent = model.encoder(context)?.encode(context, &self.pixels(self.sizes.vae)?, &noise)?;
                let tokens = context
                    .to_host(&latent_layout.config.by_token(&latent.reshape(&shape)), Dtype::F32)?
                    .reshape(&[count, latent_layout.config.token_width()]);
                context.copy(
                    &model.generation(context)?.embed(context, grid, &tokens, 0..count, 0.0, &[])?,
                    &x.slice(0, 0..count),
                )?;
                model.embed(context, &model.vocabulary()?.image_delimiters()?, &x.slice(0, count..count + 2))
            },
        )
    }
}
