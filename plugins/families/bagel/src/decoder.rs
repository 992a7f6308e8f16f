//! The decoder, as the API sees it. Images do not depend on one another, so it has no state.

use crate::{Bagel, vae};
use rillet_nn::image_io::{LatentSpace, decode_each};
use rillet_sdk::{Context, Map, Object, Result, Saved, Tensor};
use std::sync::Arc;

pub struct Decoder {
    network: Arc<vae::Decoder>,
    space: LatentSpace,
}

impl Object for Decoder {
    type Model = Bagel;

    fn create(context: &Context, model: &Arc<Bagel>, _task: &str, _options: &Map) -> Result<Self> {
        Ok(Self { network: model.decoder(context)?, space: model.config.latent()?.space() })
    }

    /// Each image is decoded by itself, so nothing is remembered.
    fn save(&self, _context: &Context) -> Result<Map> {
        Ok(Map::new())
    }

    fn restore(context: &Context, model: &Arc<Bagel>, task: &str, options: &Map, _state: Saved) -> Result<Self> {
        Self::create(context, model, task, options)
    }

    fn reset(&mut self, _context: &Context) -> Result<()> {
        Ok(())
    }
}

impl rillet_sdk::Decoder for Decoder {
    fn measure(&self, latents: &Tensor) -> Result<[usize; 3]> {
        self.space.measure(latents)
    }

    fn decode(&mut self, context: &Context, latents: &Tensor, images: &Tensor) -> Result<()> {
        decode_each(context, latents, images, |latent| self.network.decode(context, latent))
    }
}
