//! The decoder, as the API sees it. Images do not depend on one another, so it has no state.

use crate::{Hunyuan, tiles};
use rillet_nn::image_io::decode_each;
use rillet_sdk::{Context, Group, Map, Object, Result, Saved, Tensor};
use std::sync::Arc;

pub struct Decoder {
    model: Arc<Hunyuan>,
    tiled: bool,
    /// The ranks that share the tiles.
    ranks: Option<Group>,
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

impl Object for Decoder {
    type Model = Hunyuan;

    fn create(context: &Context, model: &Arc<Hunyuan>, _task: &str, options: &Map) -> Result<Self> {
        model.decoder.get(context).map(|_| Self {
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
        self.model.config.vae.space.measure(latents)
    }

    fn decode(&mut self, context: &Context, latents: &Tensor, images: &Tensor) -> Result<()> {
        decode_each(context, latents, images, |latent| decode(context, &self.model, latent, self.tiled, self.ranks))
    }
}
