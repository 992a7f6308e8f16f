//! The task `decoder`: Wan's VAE decoder or TAEHV's, as a streaming object of the API.

use crate::Wan;
use crate::autoencoder::{self, StreamState};
use rillet_nn::wan_vae::pixel_frames;
use rillet_sdk::{Context, Map, Object, Result, Saved, Tensor, abi, ensure, plain};
use std::sync::Arc;

const INTERRUPTED: &str = "an earlier push stopped halfway, so the decoder must be reset";

pub struct Decoder {
    network: Arc<autoencoder::Decoder>,
    model: Arc<Wan>,
    /// The option `tiled`, if the user set it.
    tiled: Option<bool>,
    stream: StreamState,
    /// The latents' height and width, from the first push on.
    size: Option<[usize; 2]>,
    /// Set while decoding, since stopping halfway leaves the layers at different frames.
    interrupted: bool,
}

fn runs_int8(context: &Context) -> bool {
    context.wants_int8(abi::INT8_CONVOLUTIONS) && context.capabilities().winograd
}

impl Object for Decoder {
    type Model = Wan;

    fn create(context: &Context, model: &Arc<Wan>, _task: &str, options: &Map) -> Result<Self> {
        let (network, tiled) = (model.decoder(context)?, options.choice("tiled"));
        Ok(Self {
            network,
            model: model.clone(),
            tiled,
            stream: StreamState::default(),
            size: None,
            interrupted: false,
        })
    }

    fn describe(&self) -> Map {
        Map::new().with("latent_frames", self.stream.vae.latent_frames).with("tiled", self.stream.vae.tiled)
    }

    fn save(&self, context: &Context) -> Result<Map> {
        ensure!(!self.interrupted, State, "{INTERRUPTED}");
        let state = self.stream.save().with("size", plain(&self.size));
        let state = state.with("int8", runs_int8(context));
        Ok(state.with("fp8", context.wants_fp8(abi::FP8_CONVOLUTIONS)))
    }

    fn restore(context: &Context, model: &Arc<Wan>, task: &str, options: &Map, state: Saved) -> Result<Self> {
        let (decoder, fp8) = (Self::create(context, model, task, options)?, state.plain::<bool>("fp8")?);
        // Only state of format 1 names its VAE here. For later state, the core has compared all of the VAE.
        if let Some(sampled) = state.plain::<Option<String>>("identity")? {
            ensure!(
                sampled == model.decoder_file()?.checkpoint().identity(),
                InvalidArgument,
                "it was saved with another VAE"
            );
        }
        let int8 = state.plain::<Option<bool>>("int8")?.unwrap_or(false);
        let wanted = [context.wants_fp8(abi::FP8_CONVOLUTIONS), runs_int8(context)];
        for ((name, was_used), is_wanted) in [("FP8", fp8), ("INT8", int8)].into_iter().zip(wanted) {
            let how = if was_used { "with" } else { "without" };
            ensure!(was_used == is_wanted, Unsupported, "it was saved {how} {name} convolutions, and loads only so");
        }
        Ok(Self { stream: StreamState::restore(context, state)?, size: state.plain("size")?, ..decoder })
    }

    fn reset(&mut self, _context: &Context) -> Result<()> {
        (self.stream, self.size, self.interrupted) = (StreamState::default(), None, false);
        Ok(())
    }
}

impl rillet_sdk::Decoder for Decoder {
    fn measure(&self, latents: &Tensor) -> Result<[usize; 3]> {
        ensure!(!self.interrupted, State, "{INTERRUPTED}");
        let shape = self.model.decoder_file()?.shape();
        let [height, width] = self.size.unwrap_or([0, 0]);
        crate::inputs::check_shape("latents", latents, &[0, shape.channels, height, width])?;
        let ([frames, _, height, width], done) = (latents.dims(), self.stream.vae.latent_frames.min(1));
        Ok([pixel_frames(done + frames) - done, height * shape.stride(), width * shape.stride()])
    }

    fn decode(&mut self, context: &Context, latents: &Tensor, pixels: &Tensor) -> Result<()> {
        let (_range, [.., height, width]) = (context.trace(c"decode"), latents.dims::<4>());
        if self.stream.vae.latent_frames == 0 && matches!(*self.network, autoencoder::Decoder::Vae(_)) {
            self.stream.vae.tiled =
                self.tiled.map_or_else(|| self.model.tiles_decoder(context, [height, width]), Ok)?;
        }
        (self.size, self.interrupted) = (Some([height, width]), true);
        self.network.decode(context, &mut self.stream, latents, pixels)?;
        self.interrupted = false;
        Ok(())
    }
}
