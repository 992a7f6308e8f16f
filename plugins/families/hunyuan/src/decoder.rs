//! The decoder, as the API sees it. Images do not depend on one another, so it has no state.

use crate::{Hunyuan, tiles};
use rillet_nn::image_io::decode_each;
use rillet_nn::llm::pair;
use rillet_nn::{Filter, RgbImage};
use rillet_sdk::{Context, Dtype, Group, Map, Object, Result, Saved, Tensor, try_collect};
use std::sync::Arc;

pub struct Decoder {
    model: Arc<Hunyuan>,
    tiled: bool,
    /// The ranks that share the tiles.
    ranks: Option<Group>,
    /// The height and width that each image is resized to.
    resize: Option<[usize; 2]>,
}

/// Decodes a latent `[Z, H, W]` to pixels `[f H, f W, 3]`, where f is the VAE's downsampling factor.
pub fn decode(
    context: &Context,
    model: &Hunyuan,
    latent: &Tensor,
    tiled: bool,
    ranks: Option<Group>,
) -> Result<Tensor> {
    let network = model.decoder.get(context)?;
    if tiled {
        tiles::decode(context, &network, &model.config.vae, latent, ranks)
    } else {
        network.decode(context, latent)
    }
}

/// Resizes pixels `[H, W, 3]` as the publisher does: as bytes, with Pillow's Lanczos filter. It waits for the device.
fn resized(context: &Context, pixels: &Tensor, size: [usize; 2]) -> Result<Tensor> {
    context.check_finite(pixels, c"the decoded image")?;
    let ([height, width, _], values) = (pixels.dims(), context.to_host(pixels, Dtype::F32)?.try_to_vec::<f32>()?);
    // Ties round up, as they do when the core writes an image that is not resized.
    let bytes = try_collect(values.len(), values.iter().map(|value| ((value + 1.0) * 127.5 + 0.5) as u8))?;
    RgbImage { bytes, size: [height, width] }.resized(size, Filter::Lanczos)?.floats()
}

impl Object for Decoder {
    type Model = Hunyuan;

    fn create(context: &Context, model: &Arc<Hunyuan>, _task: &str, options: &Map) -> Result<Self> {
        let resize = options.get("resize").map(|_| pair(options, "resize")).transpose()?;
        model.decoder.get(context).map(|_| Self {
            resize: resize.map(|size| size.map(|side| side as usize)),
            model: model.clone(),
            tiled: options.flag("tiled"),
            ranks: options.flag("across_ranks").then(|| context.layout().all),
        })
    }

    /// Each image is decoded by itself, so nothing is remembered.
    fn save(&self, _context: &Context) -> Result<Map> {
        Ok(Map::new())
    }

    fn restore(context: &Context, model: &Arc<Hunyuan>, task: &str, options: &Map, _state: Saved) -> Result<Self> {
        Self::create(context, model, task, options)
    }

    fn reset(&mut self, _context: &Context) -> Result<()> {
        Ok(())
    }
}

impl rillet_sdk::Decoder for Decoder {
    const ROUNDS_PIXELS: bool = true;

    fn measure(&self, latents: &Tensor) -> Result<[usize; 3]> {
        let own @ [count, ..] = self.model.config.vae.space.measure(latents)?;
        Ok(self.resize.map_or(own, |[height, width]| [count, height, width]))
    }

    fn decode(&mut self, context: &Context, latents: &Tensor, images: &Tensor) -> Result<()> {
        decode_each(context, latents, images, |latent| {
            let pixels = decode(context, &self.model, latent, self.tiled, self.ranks)?;
            match self.resize {
                Some(size) => resized(context, &pixels, size),
                None => Ok(pixels),
            }
        })
    }
}
