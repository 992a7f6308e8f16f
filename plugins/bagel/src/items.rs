//! Texts and pictures, checked and prepared before any is appended to a context.

use crate::Bagel;
use crate::sizes::{Sizes, Sizing};
use rillet_nn::{Filter, Picture};
use rillet_sdk::{Context, Map, Result, Tensor, bail};

pub enum Item {
    /// With START and END.
    Text(Vec<u32>),
    Image(Box<Image>),
}

pub struct Image {
    pub picture: Picture,
    pub sizes: Sizes,
    /// Whether it also goes through the VAE, and with what noise if not the seed's.
    pub for_editing: bool,
    pub noise: Option<Tensor>,
    pub seed: i64,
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

    /// As the options that `read` takes.
    pub fn add_to(&self, options: Map) -> Map {
        self.sizing.add_to(options).with("seed", self.seed)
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
        let picture = Picture::read(context, image)?.resized(sizes.base, Filter::Bicubic);
        Ok(Item::Image(Box::new(Image { picture, sizes, for_editing, noise: noise.cloned(), seed: self.seed })))
    }

    /// A request's `items`, `image` and `prompt`.
    pub fn items(&self, context: &Context, model: &Bagel, options: &Map, for_editing: bool) -> Result<Vec<Item>> {
        let listed = |(index, item): (usize, &Map)| {
            let read = || match (item.text("text"), item.tensor("image")) {
                (Some(text), None) => Item::text(model, text),
                (None, Some(image)) => self.image(context, model, image, for_editing, item.tensor("noise")),
                _ => bail!(InvalidArgument, "it must have either `text` or `image`"),
            };
            read().map_err(|error| error.within(format!("item {index}")))
        };
        let items = options.maps("items").enumerate().map(listed);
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
}
