//! Texts and images, checked and prepared before any is appended to a context.

use crate::Bagel;
use crate::sizes::{Sizes, Sizing};
use rillet_nn::llm::ControlTokens;
use rillet_nn::mot::MotModel;
use rillet_nn::{Filter, RgbImage};
use rillet_sdk::{Context, Dtype, Map, Result, Saved, Tensor, bail};
use std::sync::Arc;

pub enum Item {
    /// Token ids, from `<|im_start|>` to `<|im_end|>`.
    Text(Vec<u32>),
    Image(Box<Image>),
}

#[derive(Clone)]
pub struct Image {
    /// The pixels, at the size `sizes.base`.
    pub rgb: Arc<RgbImage>,
    pub sizes: Sizes,
    pub preprocessor: Preprocessor,
    /// Whether the image goes through the VAE as well as the ViT.
    pub for_editing: bool,
    /// The noise of the VAE's sample, on the host. Without it, the seed gives one.
    pub noise: Option<Tensor>,
}

/// How a request or a cache resizes images, and the seed of their VAE noise.
#[derive(Clone, Copy)]
pub struct Preprocessor {
    pub sizing: Sizing,
    pub seed: i64,
}

impl Preprocessor {
    pub fn read(model: &Bagel, options: &Map) -> Result<Self> {
        Ok(Self { sizing: Sizing::read(&model.config, options)?, seed: options.need("seed", Map::int)? })
    }

    /// Adds the options that `read` takes.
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
        let sizes = self.sizing.of(RgbImage::size_of(image)?);
        let noise = check_image(context, model, sizes, for_editing, noise)?;
        let rgb = RgbImage::read(context, image)?.resized(sizes.base, Filter::Bicubic)?.into();
        Ok(Item::Image(Box::new(Image { rgb, sizes, preprocessor: *self, for_editing, noise })))
    }

    /// A request's `items`, `image` and `prompt`, which follow `length` tokens. It fails at the first that does not
    /// fit.
    pub fn items(
        &self,
        context: &Context,
        model: &Bagel,
        options: &Map,
        for_editing: bool,
        mut length: usize,
    ) -> Result<Vec<Item>> {
        let text = |text| Item::text(model, text, ControlTokens::read(options));
        let listed = |(index, item): (usize, &Map)| {
            let read = || match (item.text("text"), item.tensor("image"), item.tensor("noise")) {
                (Some(words), None, None) => Item::text(model, words, ControlTokens::read(options)),
                (Some(_), None, Some(_)) => bail!(InvalidArgument, "`noise` is for an `image`, not for a `text`"),
                (None, Some(image), noise) => self.image(context, model, image, for_editing, noise),
                _ => bail!(InvalidArgument, "it must have either `text` or `image`"),
            };
            read().map_err(|error| error.within(format!("item {index}")))
        };
        let image =
            options.tensor("image").into_iter().map(|image| self.image(context, model, image, for_editing, None));
        let all = options.maps("items").enumerate().map(listed).chain(image);
        let admit = |item: Result<Item>| {
            let (item, before) = (item?, length);
            length += item.token_count(model)?;
            model.check_capacity(before, length - before).map(|()| item)
        };
        all.chain(options.text("prompt").into_iter().map(text)).map(admit).collect()
    }
}

/// Refuses sizes that the encoders cannot take, and gives a copy of `noise` on the host.
fn check_image(
    context: &Context,
    model: &Bagel,
    sizes: Sizes,
    for_editing: bool,
    noise: Option<&Tensor>,
) -> Result<Option<Tensor>> {
    model.config.vision()?.grid(sizes.vit)?;
    if !for_editing && noise.is_none() {
        return Ok(None);
    }
    let latent_layout = model.latent_layout()?;
    let shape = latent_layout
        .config
        .latent_shape(latent_layout.grid(1, sizes.vae).map_err(|error| error.within("lower `vae_size`"))?);
    let copy =
        |noise: &Tensor| noise.check_floats("noise", &shape[1..]).and_then(|()| context.to_host(noise, Dtype::F32));
    noise.map(copy).transpose()
}

impl Image {
    pub fn save(&self) -> Result<Map> {
        let state = Map::new().with("image", self.rgb.to_tensor()?).with("noise", self.noise.clone());
        Ok(self.preprocessor.add_to(state.with("for_editing", self.for_editing)))
    }

    pub fn restore(context: &Context, model: &Bagel, state: Saved) -> Result<Self> {
        let (preprocessor, rgb) =
            (Preprocessor::read(model, state.0)?, RgbImage::read(context, state.tensor("image")?)?);
        let (sizes, for_editing) = (preprocessor.sizing.with_base(rgb.size), state.plain("for_editing")?);
        let noise = check_image(context, model, sizes, for_editing, state.0.tensor("noise"))?;
        Ok(Self { rgb: rgb.into(), sizes, preprocessor, for_editing, noise })
    }

    /// The image as an image request with this seed takes it. One that has been through the VAE keeps its noise.
    pub fn to_edit(&self, seed: i64) -> Self {
        let preprocessor =
            if self.for_editing { self.preprocessor } else { Preprocessor { seed, ..self.preprocessor } };
        Self { for_editing: true, preprocessor, ..self.clone() }
    }
}

impl Item {
    pub fn text(model: &Bagel, text: &str, control: ControlTokens) -> Result<Self> {
        model.vocabulary()?.block(text, control).map(Self::Text)
    }

    pub fn token_count(&self, model: &Bagel) -> Result<usize> {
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
