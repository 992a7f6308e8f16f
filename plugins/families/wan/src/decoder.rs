//! The streaming decoder, as the API sees it.

use crate::Wan;
use crate::vae::{self, Stream, TIME_STRIDE};
use rillet_sdk::{Context, Map, Object, Result, Saved, Tensor, abi, ensure, plain};
use std::sync::Arc;

const TORN: &str = "an earlier push stopped halfway, so the decoder must be reset";

pub struct Decoder {
    network: Arc<vae::Decoder>,
    model: Arc<Wan>,
    /// The user's choice.
    tiled: Option<bool>,
    stream: Stream,
    /// The latents' height and width, from the first push on.
    size: Option<[usize; 2]>,
    /// Set while decoding, since stopping halfway leaves the layers at different frames.
    torn: bool,
}

impl Object for Decoder {
    type Model = Wan;

    fn create(context: &Context, model: &Arc<Wan>, _task: &str, options: &Map) -> Result<Self> {
        let (network, tiled) = (model.decoder(context)?, options.choice("tiled"));
        Ok(Self { network, model: model.clone(), tiled, stream: Stream::default(), size: None, torn: false })
    }

    fn describe(&self) -> Map {
        Map::new().with("latent_frames", self.stream.latent_frames).with("tiled", self.stream.tiled)
    }

    fn save(&self, context: &Context) -> Result<Map> {
        ensure!(!self.torn, State, "{TORN}");
        let state = self.stream.save().with("size", plain(&self.size));
        Ok(state.with("fp8", context.wants_fp8(abi::FP8_CONVOLUTIONS)))
    }

    fn restore(context: &Context, model: &Arc<Wan>, task: &str, options: &Map, state: Saved) -> Result<Self> {
        let (decoder, fp8) = (Self::create(context, model, task, options)?, state.plain::<bool>("fp8")?);
        // Only state of format 1 names its VAE here. For later state, the core has compared all of the VAE.
        if let Some(sampled) = state.plain::<Option<String>>("identity")? {
            ensure!(sampled == model.decoder_identity()?, InvalidArgument, "it was saved with another VAE");
        }
        ensure!(
            fp8 == context.wants_fp8(abi::FP8_CONVOLUTIONS),
            Unsupported,
            "it was saved {} FP8 convolutions, and loads only so",
            if fp8 { "with" } else { "without" }
        );
        Ok(Self { stream: Stream::restore(context, state)?, size: state.plain("size")?, ..decoder })
    }

    fn reset(&mut self, _context: &Context) -> Result<()> {
        (self.stream, self.size, self.torn) = (Stream::default(), None, false);
        Ok(())
    }
}

impl rillet_sdk::Decoder for Decoder {
    fn measure(&self, latents: &Tensor) -> Result<[usize; 3]> {
        ensure!(!self.torn, State, "{TORN}");
        let shape = self.network.shape;
        let [height, width] = self.size.unwrap_or([0, 0]);
        crate::inputs::check_shape("latents", latents, &[0, shape.channels, height, width])?;
        let [frames, _, height, width] = latents.dims();
        let short = if self.stream.latent_frames == 0 { TIME_STRIDE - 1 } else { 0 };
        Ok([frames * TIME_STRIDE - short, height * shape.stride(), width * shape.stride()])
    }

    fn decode(&mut self, context: &Context, latents: &Tensor, pictures: &Tensor) -> Result<()> {
        let (_range, [frames, _, height, width]) = (context.trace(c"decode"), latents.dims());
        if self.stream.latent_frames == 0 {
            self.stream.tiled = self.tiled.map_or_else(|| self.model.tiles_decoder(context, [height, width]), Ok)?;
        }
        (self.size, self.torn) = (Some([height, width]), true);
        let mut done = 0;
        for frame in 0..frames {
            let count = if self.stream.latent_frames == 0 { 1 } else { TIME_STRIDE };
            self.network.decode(
                context,
                &mut self.stream,
                &latents.slice(0, frame..frame + 1),
                &pictures.slice(0, done..done + count),
            )?;
            done += count;
        }
        self.torn = false;
        Ok(())
    }
}
