//! The stateless tasks.

use crate::Bagel;
use crate::sizes::{Sizes, Sizing, check_order};
use rillet_nn::llm::run_tokenizer;
use rillet_nn::mot::MotModel;
use rillet_nn::{Filter, RgbImage};
use rillet_sdk::{Context, Dtype, Map, Result, Tensor, bail};

pub fn run(context: &Context, model: &Bagel, task: &str, options: &Map) -> Result<Map> {
    let space = || model.config.latent().map(|latent| latent.space());
    match task {
        "tokenize" | "detokenize" => run_tokenizer(&model.vocabulary()?.tokenizer, task, options),
        "prepare_image" => prepare_image(context, model, options),
        "encode_image" => space()?
            .encode_task(context, options, |pixels, noise| model.encoder(context)?.encode(context, pixels, noise)),
        _ => space()?.decode_task(context, options, |latent| model.decoder(context)?.decode(context, latent)),
    }
}

fn prepare_image(context: &Context, model: &Bagel, options: &Map) -> Result<Map> {
    check_order(options)?;
    let rgb = options.tensor("image").map(|image| RgbImage::read(context, image)).transpose()?;
    let size = match (&rgb, options.count("height"), options.count("width")) {
        (Some(rgb), None, None) => rgb.size,
        (None, Some(height), Some(width)) => [height, width],
        _ => bail!(InvalidArgument, "give either `image`, or `height` and `width`"),
    };
    let Sizes { base, vae, vit } = Sizing::read(&model.config, options)?.of(size);
    let sizes = Map::new().with("sizes", Tensor::from_vec([base, vae, vit].concat(), Dtype::I64, &[6]));
    let Some(rgb) = rgb else { return Ok(sizes) };
    let rgb = rgb.resized(base, Filter::Bicubic)?;
    let (vae, vit) = (rgb.resized(vae, Filter::Bicubic)?, rgb.resized(vit, Filter::Bicubic)?);
    let pixels = vit.floats()?.permute(&[2, 0, 1]);
    let bytes = |RgbImage { bytes, size }| Tensor::from_vec(bytes, Dtype::U8, &[size[0], size[1], 3]);
    Ok(sizes.with("vit_pixels", pixels).with("vae_rgb", bytes(vae)).with("vit_rgb", bytes(vit)))
}
