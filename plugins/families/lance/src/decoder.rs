//! The decoder, as the API sees it. Each push is one whole image or video, so it has no state.

use crate::Lance;
use crate::config::LATENT;
use rillet_nn::wan_vae::{self, StreamState, pixel_frames};
use rillet_sdk::{Context, Map, Object, Result, Saved, Tensor};
use std::sync::Arc;

pub struct Decoder {
    model: Arc<Lance>,
    network: Arc<wan_vae::Decoder>,
    /// The option `tiled`, if the user set it.
    tiled: Option<bool>,
}

impl Object for Decoder {
    type Model = Lance;

    fn create(context: &Context, model: &Arc<Lance>, _task: &str, options: &Map) -> Result<Self> {
        Ok(Self {
            model: model.clone(),
            network: model.variant(false).decoder(context)?,
            tiled: options.choice("tiled"),
        })
    }

    fn save(&self, _context: &Context) -> Result<Map> {
        Ok(Map::new())
    }

    fn restore(context: &Context, model: &Arc<Lance>, task: &str, options: &Map, _state: Saved) -> Result<Self> {
        Self::create(context, model, task, options)
    }

    fn reset(&mut self, _context: &Context) -> Result<()> {
        Ok(())
    }
}

impl rillet_sdk::Decoder for Decoder {
    const ROUNDS_PIXELS: bool = true;

    fn measure(&self, latents: &Tensor) -> Result<[usize; 3]> {
        LATENT.space().measure(latents).map(|[frames, height, width]| [pixel_frames(frames), height, width])
    }

    fn decode(&mut self, context: &Context, latents: &Tensor, pixels: &Tensor) -> Result<()> {
        let (_range, mut stream) = (context.trace(c"decode"), StreamState::default());
        let planned = || self.model.variant(false).strategy(context).map(|strategy| strategy.tile_decoder);
        stream.tiled = self.tiled.map_or_else(planned, Ok)?;
        self.network.decode(context, &mut stream, latents, pixels)
    }
}
