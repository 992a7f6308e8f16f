//! Wan's VAE or the TAEHV that stands in for it, behind one interface.

use rillet_nn::taehv::{self, TaehvFile};
use rillet_nn::wan_vae::{self, LatentFormat, Statistics, TIME_STRIDE, VaeFile};
use rillet_nn::{CheckedFile, Checkpoint, bytes_of};
use rillet_sdk::{Context, Map, Result, Saved, Source, Tensor};
use serde_json::json;

pub enum AutoencoderFile {
    Vae(VaeFile),
    Taehv(TaehvFile),
}

pub enum Decoder {
    Vae(Box<wan_vae::Decoder>),
    Taehv(Box<taehv::Decoder>),
}

pub enum Encoder {
    Vae(Box<wan_vae::Encoder>),
    Taehv(Box<taehv::Encoder>),
}

/// What a decoder or an encoder remembers of a video. The half that belongs to the other kind of network stays empty.
#[derive(Default)]
pub struct StreamState {
    /// It counts the latent frames for both kinds.
    pub vae: wan_vae::StreamState,
    taehv: taehv::StreamState,
}

fn wrapped<File>(checked: CheckedFile<File>, wrap: fn(File) -> AutoencoderFile) -> CheckedFile<AutoencoderFile> {
    CheckedFile { file: wrap(checked.file), path: checked.path, bytes: checked.bytes }
}

impl AutoencoderFile {
    pub fn open(source: &Source, path: &str) -> Result<Self> {
        let weights = source.weights(path)?;
        if TaehvFile::is_in(&weights) {
            return TaehvFile::new(weights).map(Self::Taehv);
        }
        VaeFile::open(source, path).map(Self::Vae)
    }

    pub fn check_decoder(self, context: &Context, path: &str) -> Result<CheckedFile<Self>> {
        Ok(match self {
            Self::Vae(file) => wrapped(file.check_decoder(context, path)?, Self::Vae),
            Self::Taehv(file) => wrapped(file.check_decoder(context, path)?, Self::Taehv),
        })
    }

    pub fn check_encoder(self, context: &Context, path: &str) -> Result<CheckedFile<Self>> {
        Ok(match self {
            Self::Vae(file) => wrapped(file.check_encoder(context, path)?, Self::Vae),
            Self::Taehv(file) => wrapped(file.check_encoder(context, path)?, Self::Taehv),
        })
    }

    fn parts(&self) -> (&Checkpoint, LatentFormat, Option<&Statistics>) {
        match self {
            Self::Vae(file) => (&file.checkpoint, file.shape, Some(&file.statistics)),
            Self::Taehv(file) => (&file.checkpoint, file.shape, file.statistics.as_ref()),
        }
    }

    pub fn checkpoint(&self) -> &Checkpoint {
        self.parts().0
    }

    pub fn shape(&self) -> LatentFormat {
        self.parts().1
    }

    /// All that saved state depends on. The names and values are part of the format of that state.
    pub fn contents(&self) -> Map {
        let statistics = self.parts().2.map(|statistics| json!([statistics.mean, statistics.std]));
        Map::new().with("weights", self.checkpoint().contents()).with("statistics", statistics)
    }

    /// The copies of a video's first frame that are missing from the encoder's first group of four.
    pub fn first_group_lacks(&self) -> usize {
        if let Self::Vae(_) = self { TIME_STRIDE - 1 } else { 0 }
    }

    pub fn load_decoder(&self, context: &Context) -> Result<Decoder> {
        let loader = self.checkpoint().loader(context);
        Ok(match self {
            Self::Vae(file) => Decoder::Vae(wan_vae::Decoder::load(&loader, file)?.into()),
            Self::Taehv(file) => Decoder::Taehv(taehv::Decoder::load(&loader, file)?.into()),
        })
    }

    pub fn load_encoder(&self, context: &Context) -> Result<Encoder> {
        let loader = self.checkpoint().loader(context);
        Ok(match self {
            Self::Vae(file) => Encoder::Vae(wan_vae::Encoder::load(&loader, file)?.into()),
            Self::Taehv(file) => Encoder::Taehv(taehv::Encoder::load(&loader, file)?.into()),
        })
    }

    /// About how much device memory decoding latents of this height and width takes.
    pub fn decoding_bytes(&self, context: &Context, [height, width]: [usize; 2], tiled: bool) -> usize {
        let per_pixel = match self {
            Self::Vae(file) => wan_vae::Decoder::bytes_per_latent_pixel(context, file, tiled),
            Self::Taehv(_) => taehv::Decoder::bytes_per_latent_pixel(context),
        };
        bytes_of(&[height, width, per_pixel])
    }

    /// About how much device memory encoding to latents of this height and width takes, with a group of f32 frames.
    pub fn encoding_bytes(&self, context: &Context, [height, width]: [usize; 2]) -> usize {
        let per_pixel = match self {
            Self::Vae(file) => wan_vae::Encoder::bytes_per_latent_pixel(context, file),
            Self::Taehv(_) => taehv::Encoder::bytes_per_latent_pixel(context),
        };
        bytes_of(&[height, width, per_pixel + TIME_STRIDE * 3 * self.shape().stride().pow(2) * size_of::<f32>()])
    }
}

impl StreamState {
    pub fn save(&self) -> Map {
        self.vae.save().with("taehv", self.taehv.save())
    }

    pub fn restore(context: &Context, state: Saved) -> Result<Self> {
        let taehv = state.optional("taehv").map(|state| taehv::StreamState::restore(context, state)).transpose()?;
        Ok(Self { vae: wan_vae::StreamState::restore(context, state)?, taehv: taehv.unwrap_or_default() })
    }
}

impl Decoder {
    /// Decodes the next `latents`, `[latent frames, Z, H, W]`, into `pixels`, `[frames, height, width, 3]`.
    pub fn decode(&self, context: &Context, stream: &mut StreamState, latents: &Tensor, pixels: &Tensor) -> Result<()> {
        let decoder = match self {
            Self::Vae(decoder) => return decoder.decode(context, &mut stream.vae, latents, pixels),
            Self::Taehv(decoder) => decoder,
        };
        let mut done = 0;
        for frame in 0..latents.shape()[0] {
            let frames = done..done + if stream.vae.latent_frames == 0 { 1 } else { TIME_STRIDE };
            decoder.decode_frame(
                context,
                &mut stream.taehv,
                &latents.at(0, frame),
                &pixels.slice(0, frames.clone()),
            )?;
            (done, stream.vae.latent_frames) = (frames.end, stream.vae.latent_frames + 1);
        }
        Ok(())
    }
}

impl Encoder {
    /// Encodes the next group of frames, `[T, 3, height, width]`, into `latent`, `[Z, H, W]`.
    pub fn encode_group(
        &self,
        context: &Context,
        stream: &mut StreamState,
        pixels: &Tensor,
        latent: &Tensor,
    ) -> Result<()> {
        match self {
            Self::Vae(encoder) => encoder.encode_chunk(context, &mut stream.vae, pixels, latent),
            Self::Taehv(encoder) => encoder.encode_chunk(context, &mut stream.taehv, pixels, latent),
        }
    }

    /// Encodes a whole video, `[T, 3, height, width]`, to f32 `[latent frames, Z, H, W]` in memory that may be kept.
    pub fn encode(&self, context: &Context, video: &Tensor) -> Result<Tensor> {
        let encoder = match self {
            Self::Vae(encoder) => return encoder.encode(context, video),
            Self::Taehv(encoder) => encoder,
        };
        let ([count, _, height, width], mut stream) = (video.dims(), taehv::StreamState::default());
        let [rows, columns] = encoder.shape.latent_size([height, width])?;
        let shape = [count.div_ceil(TIME_STRIDE), encoder.shape.channels, rows, columns];
        let latents = context.owned(rillet_sdk::Dtype::F32, &shape)?;
        let group = context.owned(context.dtype(), &[TIME_STRIDE, 3, height, width])?;
        for frame in 0..shape[0] {
            // The last frame fills the last group.
            for place in 0..TIME_STRIDE {
                context.copy(&video.at(0, (frame * TIME_STRIDE + place).min(count - 1)), &group.at(0, place))?;
            }
            encoder.encode_chunk(context, &mut stream, &group, &latents.at(0, frame))?;
        }
        context.check_finite(&latents, c"the encoded latents").map(|()| latents)
    }
}
