//! Appending texts and pictures to a context, as blocks.

use crate::Bagel;
use crate::items::{Image, Item};
use crate::memory::Memory;
use crate::pass::{Block, arrange};
use crate::trunk;
use rillet_nn::llm::{Fingerprint, Keys};
use rillet_nn::{Filter, given_or_normal, staged};
use rillet_sdk::{Context, Dtype, Result, Tensor};

impl Item {
    /// On failure the memory may hold part of it.
    pub fn append_to(&self, context: &Context, model: &Bagel, memory: &mut Memory) -> Result<()> {
        let _range = context.trace(c"append");
        match self {
            Self::Text(ids) => append_ids(context, model, memory, ids, Rows::Recalled),
            Self::Image(image) => {
                if image.for_editing {
                    image.append_latent(context, model, memory)?;
                }
                image.append_patches(context, model, memory).map(|()| memory.mark_picture(image))
            }
        }
    }
}

/// Writes the embeddings of some tokens.
pub fn embed(context: &Context, model: &Bagel, ids: &[u32], out: &Tensor) -> Result<()> {
    model.network(context)?.embedding.embed(context, ids.iter().copied(), out)
}

/// Where appended rows come from.
#[derive(Clone, Copy, PartialEq)]
pub enum Rows {
    /// From the prefix cache, as far as it has them.
    Recalled,
    /// A hit rounds differently, so a sampler that has started takes none: it then goes on alike in every runtime.
    Computed,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Text,
    Patches,
    Latent,
}

/// Appends a row for each label. `fill` writes the inputs of the last of them, which the prefix cache lacks; those of a
/// picture come whole.
fn store(
    context: &Context,
    model: &Bagel,
    memory: &mut Memory,
    kind: Kind,
    rows: Rows,
    labels: &[u64],
    fill: impl FnOnce(&Tensor) -> Result<()>,
) -> Result<()> {
    memory.check_room(model, labels.len())?;
    let positions: Vec<usize> =
        (0..labels.len()).map(|row| memory.position() + if kind == Kind::Text { row } else { 0 }).collect();
    let found = if rows == Rows::Recalled { memory.recall(context, labels, &positions)? } else { 0 };
    let (labels, positions) = (&labels[found..], &positions[found..]);
    if labels.is_empty() {
        return Ok(());
    }
    let (config, network, count, past) = (&model.config, model.network(context)?, labels.len(), memory.rows());
    let (generation, x) = (
        (kind == Kind::Latent).then(|| model.generation(context)).transpose()?,
        context.activations(&[count, config.width])?,
    );
    fill(&x)?;
    memory.past.make_room(context, count)?;
    let block = Block { memory, positions: positions.iter().map(|position| [*position; 3]).collect() };
    let (mut pass, runs) = arrange(
        context,
        config,
        &network.expert,
        generation.as_ref().map(|part| &part.expert),
        &[block],
        Keys::Stored,
    )?;
    pass.ranges = (kind == Kind::Text)
        .then(|| staged(context, (0..count).flat_map(|row| [0, past + row + 1]), Some(2)))
        .transpose()?;
    trunk::run(context, config, &pass, &runs, &x, 0..config.layers)?;
    context.check_finite(&x, c"the context")?;
    memory.commit(labels, positions);
    memory.past.share(context)
}

pub fn append_ids(context: &Context, model: &Bagel, memory: &mut Memory, ids: &[u32], rows: Rows) -> Result<()> {
    let labels: Vec<u64> = ids.iter().copied().map(u64::from).collect();
    store(context, model, memory, Kind::Text, rows, &labels, |x| {
        embed(context, model, &ids[ids.len() - x.shape()[0]..], x)
    })
}

/// Those of a picture's tokens, with OPEN and CLOSE.
fn labels(fingerprint: &Fingerprint, tokens: usize) -> Vec<u64> {
    (0..tokens + 2).map(|row| fingerprint.label(row, 0, row <= tokens)).collect()
}

impl Image {
    fn fingerprint(&self, kind: Kind, [height, width]: [usize; 2], noise: &[f32]) -> Fingerprint {
        self.picture.fingerprint(noise, &[kind as usize, height, width])
    }

    fn pixels(&self, size: [usize; 2]) -> Result<Tensor> {
        self.picture.resized(size, Filter::Bicubic)?.floats()
    }

    fn append_patches(&self, context: &Context, model: &Bagel, memory: &mut Memory) -> Result<()> {
        let ([open, close], count) =
            (model.vocabulary()?.image_marks()?, model.config.vision()?.grid(self.sizes.vit)?.iter().product());
        store(
            context,
            model,
            memory,
            Kind::Patches,
            Rows::Recalled,
            &labels(&self.fingerprint(Kind::Patches, self.sizes.vit, &[]), count),
            |x| {
                embed(context, model, &[open], &x.slice(0, 0..1))?;
                model.vision(context)?.encode(context, &self.pixels(self.sizes.vit)?, &x.slice(0, 1..count + 1))?;
                embed(context, model, &[close], &x.slice(0, count + 1..count + 2))
            },
        )
    }

    fn append_latent(&self, context: &Context, model: &Bagel, memory: &mut Memory) -> Result<()> {
        let canvas = model.canvas()?;
        let grid = canvas.grid(1, self.sizes.vae).map_err(|error| error.within("lower `vae_size`"))?;
        let (shape, count) = (canvas.latent_shape(grid), grid.tokens());
        // Sampling counts its draws from 0.
        let noise = given_or_normal(
            context,
            self.noise.as_ref(),
            self.intake.seed,
            usize::MAX - memory.position(),
            &shape[1..],
        )?;
        store(
            context,
            model,
            memory,
            Kind::Latent,
            Rows::Recalled,
            &labels(&self.fingerprint(Kind::Latent, self.sizes.vae, noise.as_slice()), count),
            |x| {
                let latent = model.encoder(context)?.encode(context, &self.pixels(self.sizes.vae)?, &noise)?;
                let tokens = context
                    .to_host(&canvas.by_token(&latent.reshape(&shape)), Dtype::F32)?
                    .reshape(&[count, canvas.config.token_width()]);
                context.copy(
                    &model.generation(context)?.embed(context, grid, &tokens, 0..count, 0.0, &[])?,
                    &x.slice(0, 0..count),
                )?;
                embed(context, model, &model.vocabulary()?.image_marks()?, &x.slice(0, count..count + 2))
            },
        )
    }
}
