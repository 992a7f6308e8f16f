//! Texts and pictures: checked and prepared first, then appended to a context as blocks.

use crate::Bagel;
use crate::memory::Memory;
use crate::pass::{Block, Keys, Pass, staged};
use crate::sizes::{Sizes, Sizing};
use crate::trunk;
use rillet_nn::{Picture, gather, normal_frames};
use rillet_sdk::{Context, Dtype, Map, Result, Tensor, Value, bail};

pub enum Item {
    /// With START and END.
    Text(Vec<u32>),
    Image(Box<Image>),
}

pub struct Image {
    picture: Picture,
    pub sizes: Sizes,
    /// Whether it also goes through the VAE, and with what noise if not the seed's.
    for_editing: bool,
    noise: Option<Tensor>,
    seed: i64,
}

/// How a request or a cache takes pictures.
#[derive(Clone, Copy)]
pub struct Intake {
    pub sizing: Sizing,
    pub seed: i64,
}

impl Intake {
    pub fn read(model: &Bagel, options: &Map) -> Result<Self> {
        Ok(Self { sizing: Sizing::read(&model.config, options)?, seed: options.need("seed", Map::int)? })
    }

    pub fn image(
        &self,
        context: &Context,
        model: &Bagel,
        image: &Tensor,
        for_editing: bool,
        noise: Option<&Tensor>,
    ) -> Result<Item> {
        let sizes = self.sizing.of(Picture::size_of(image)?);
        model.config.vision()?.grid(sizes.vit)?;
        if for_editing {
            let canvas = model.canvas()?;
            let shape =
                canvas.latent_shape(canvas.grid(1, sizes.vae).map_err(|error| error.within("lower `vae_size`"))?);
            noise.map_or(Ok(()), |noise| noise.check_floats("noise", &shape[1..]))?;
        }
        let picture = Picture::read(context, image)?.resized(sizes.base);
        Ok(Item::Image(Box::new(Image { picture, sizes, for_editing, noise: noise.cloned(), seed: self.seed })))
    }

    /// A request's `items`, `image` and `prompt`.
    pub fn items(&self, context: &Context, model: &Bagel, options: &Map, for_editing: bool) -> Result<Vec<Item>> {
        let listed = |(index, item): (usize, &Value)| {
            let Value::Map(item) = item else { unreachable!("the schema has maps") };
            let read = || match (item.text("text"), item.tensor("image")) {
                (Some(text), None) => Item::text(model, text),
                (None, Some(image)) => self.image(context, model, image, for_editing, item.tensor("noise")),
                _ => bail!(InvalidArgument, "it must have either `text` or `image`"),
            };
            read().map_err(|error| error.within(format!("item {index}")))
        };
        let items = options.list("items").unwrap_or_default().iter().enumerate().map(listed);
        let image = options.tensor("image").map(|image| self.image(context, model, image, for_editing, None));
        items.chain(image).chain(options.text("prompt").map(|text| Item::text(model, text))).collect()
    }
}

impl Item {
    pub fn text(model: &Bagel, text: &str) -> Result<Self> {
        model.vocabulary()?.block(text).map(Self::Text)
    }

    pub fn rows(&self, model: &Bagel) -> Result<usize> {
        let area = |size: [usize; 2], stride: usize| size[0] * size[1] / (stride * stride) + 2;
        Ok(match self {
            Self::Text(ids) => ids.len(),
            Self::Image(image) if image.for_editing => {
                area(image.sizes.vit, model.config.vision()?.patch)
                    + area(image.sizes.vae, model.config.latent()?.stride())
            }
            Self::Image(image) => area(image.sizes.vit, model.config.vision()?.patch),
        })
    }

    /// On failure the memory may hold part of it.
    pub fn append_to(&self, context: &Context, model: &Bagel, memory: &mut Memory) -> Result<()> {
        let _range = context.trace(c"append");
        match self {
            Self::Text(ids) => append_ids(context, model, memory, ids),
            Self::Image(image) => {
                if image.for_editing {
                    image.append_latent(context, model, memory)?;
                }
                image.append_patches(context, model, memory).map(|()| memory.mark_picture(image.sizes.base))
            }
        }
    }
}

/// Writes the embeddings of some tokens.
pub fn embed(context: &Context, model: &Bagel, ids: &[u32], out: &Tensor) -> Result<()> {
    gather(context, &model.network(context)?.embedding, &staged(context, ids.iter().map(|id| *id as usize), None)?, out)
}

#[derive(PartialEq)]
enum Kind {
    Text,
    Patches,
    Latent,
}

fn store(context: &Context, model: &Bagel, memory: &mut Memory, x: &Tensor, kind: Kind) -> Result<()> {
    let (config, network, count, past) = (&model.config, model.network(context)?, x.shape()[0], memory.rows());
    let generation = (kind == Kind::Latent).then(|| model.generation(context)).transpose()?;
    let positions: Vec<usize> =
        (0..count).map(|row| memory.position() + if kind == Kind::Text { row } else { 0 }).collect();
    memory.make_room(context, model, count)?;
    let block = Block { memory, positions: positions.iter().map(|position| [*position; 3]).collect() };
    let mut pass = Pass::new(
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
    trunk::run(context, config, &pass, x, 0..config.layers)?;
    context.check_finite(x, c"the context")?;
    memory.commit(positions);
    Ok(())
}

pub fn append_ids(context: &Context, model: &Bagel, memory: &mut Memory, ids: &[u32]) -> Result<()> {
    memory.check_room(model, ids.len())?;
    let x = context.activations(&[ids.len(), model.config.width])?;
    embed(context, model, ids, &x)?;
    store(context, model, memory, &x, Kind::Text)
}

impl Image {
    fn append_patches(&self, context: &Context, model: &Bagel, memory: &mut Memory) -> Result<()> {
        let ([open, close], count) = (
            model.vocabulary()?.image_marks()?,
            model.config.vision()?.grid(self.sizes.vit)?.iter().product::<usize>(),
        );
        let x = context.activations(&[count + 2, model.config.width])?;
        embed(context, model, &[open], &x.slice(0, 0..1))?;
        model.vision(context)?.encode(
            context,
            &self.picture.clone().resized(self.sizes.vit).floats(),
            &x.slice(0, 1..count + 1),
        )?;
        embed(context, model, &[close], &x.slice(0, count + 1..count + 2))?;
        store(context, model, memory, &x, Kind::Patches)
    }

    fn append_latent(&self, context: &Context, model: &Bagel, memory: &mut Memory) -> Result<()> {
        let canvas = model.canvas()?;
        let grid = canvas.grid(1, self.sizes.vae)?;
        let (shape, count) = (canvas.latent_shape(grid), grid.tokens());
        // Sampling counts its draws from 0.
        let seeded = || normal_frames(context, self.seed, usize::MAX - memory.position(), 0, &shape[1..]);
        let noise = self.noise.clone().map_or_else(seeded, Ok)?;
        let latent =
            model.encoder(context)?.encode(context, &self.picture.clone().resized(self.sizes.vae).floats(), &noise)?;
        let tokens = context
            .to_host(&canvas.by_token(&latent.reshape(&shape)), Dtype::F32)?
            .reshape(&[count, canvas.config.token_width()]);
        let x = context.activations(&[count + 2, model.config.width])?;
        context.copy(&model.generation(context)?.embed(context, grid, &tokens, 0.0, &[])?, &x.slice(0, 0..count))?;
        embed(context, model, &model.vocabulary()?.image_marks()?, &x.slice(0, count..count + 2))?;
        store(context, model, memory, &x, Kind::Latent)
    }
}
