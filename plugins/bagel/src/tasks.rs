//! The stateless tasks.

use crate::sizes::{Sizes, Sizing};
use crate::{Bagel, vae};
use rillet_nn::{Picture, normal_frames};
use rillet_sdk::{Context, Dtype, Map, Result, Tensor, Value, bail};

pub fn run(context: &Context, model: &Bagel, task: &str, options: &Map) -> Result<Map> {
    match task {
        "tokenize" => {
            let ids = model.vocabulary()?.ids(options.need("text", Map::text)?)?;
            Ok(Map::new()
                .with("ids", Tensor::from_vec(ids.iter().copied().map(i64::from).collect(), Dtype::I64, &[ids.len()])))
        }
        "detokenize" => {
            let (tokenizer, ids) =
                (&model.vocabulary()?.tokenizer, options.need("ids", Map::list)?.iter().filter_map(Value::as_float));
            let bytes = ids.map(|id| tokenizer.decode(id as u32)).collect::<Result<Vec<_>>>()?.concat();
            let text = String::from_utf8_lossy(&bytes);
            Ok(Map::new().with("text", Tensor::from_vec(text.as_bytes().to_vec(), Dtype::U8, &[text.len()])))
        }
        "prepare_image" => prepare_image(context, model, options),
        "encode_image" => encode_image(context, model, options),
        _ => decode_latent(context, model, options.need("latent", Map::tensor)?),
    }
}

fn prepare_image(context: &Context, model: &Bagel, options: &Map) -> Result<Map> {
    let picture = options.tensor("image").map(|image| Picture::read(context, image)).transpose()?;
    let size = match (&picture, options.count("height"), options.count("width")) {
        (Some(picture), None, None) => picture.size,
        (None, Some(height), Some(width)) => [height, width],
        _ => bail!(InvalidArgument, "give either `image`, or `height` and `width`"),
    };
    let Sizes { base, vae, vit } = Sizing::read(&model.config, options)?.of(size);
    let sizes = Map::new().with("sizes", Tensor::from_vec([base, vae, vit].concat(), Dtype::I64, &[6]));
    let Some(picture) = picture.map(|picture| picture.resized(base)) else { return Ok(sizes) };
    let (vae, vit) = (picture.clone().resized(vae), picture.resized(vit));
    let bytes = |Picture { bytes, size }| Tensor::from_vec(bytes, Dtype::U8, &[size[0], size[1], 3]);
    Ok(sizes
        .with("vit_pixels", vit.floats().permute(&[2, 0, 1]))
        .with("vae_rgb", bytes(vae))
        .with("vit_rgb", bytes(vit)))
}

fn encode_image(context: &Context, model: &Bagel, options: &Map) -> Result<Map> {
    let (pixels, unit) = (options.need("pixels", Map::tensor)?, vae::DOWNSAMPLE);
    let shape = match *pixels.shape() {
        [3, height @ (1..), width @ (1..)] if height % unit == 0 && width % unit == 0 && pixels.dtype().is_float() => {
            [model.config.latent()?.channels, height / unit, width / unit]
        }
        _ => bail!(
            InvalidArgument,
            "`pixels` is {pixels:?}; it must be floats of [3, height, width], in multiples of {unit}"
        ),
    };
    let noise = match options.tensor("noise") {
        Some(noise) => noise.check_floats("noise", &shape).map(|()| noise.clone())?,
        None => normal_frames(context, options.need("seed", Map::int)?, 0, 0, &shape)?,
    };
    Ok(Map::new().with("latent", model.encoder(context)?.encode(context, &pixels.permute(&[1, 2, 0]), &noise)?))
}

fn decode_latent(context: &Context, model: &Bagel, latent: &Tensor) -> Result<Map> {
    let side = |axis: usize| latent.shape().get(axis).map_or(1, |side| (*side).max(1));
    latent.check_floats("latent", &[model.config.latent()?.channels, side(1), side(2)])?;
    let pixels = model.decoder(context)?.decode(context, latent)?;
    context.check_finite(&pixels, c"the decoded picture")?;
    Ok(Map::new().with("pixels", context.to_host(&pixels.permute(&[2, 0, 1]), Dtype::F32)?))
}
