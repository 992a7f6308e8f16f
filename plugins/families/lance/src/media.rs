//! A given image or video: the frames that the model sees, and their sizes and latents.

use crate::config::{FPS, LATENT, PATCH_FRAMES, VIT_STRIDE};
use rillet_nn::llm::Fingerprint;
use rillet_nn::mot::Grid;
use rillet_nn::wan_vae::{Encoder, StreamState, TIME_STRIDE, latent_frames};
use rillet_nn::{Filter, RgbImage, normal_frames};
use rillet_sdk::{Context, Dtype, Map, Result, Saved, Tensor, bail, ensure, try_with_capacity};

/// The publisher speeds a longer video up to this length.
const MAX_SECONDS: f64 = 6.0;
/// The aspect ratios of the resolution buckets, as width over height.
const RATIOS: [f64; 6] = [21.0 / 9.0, 16.0 / 9.0, 4.0 / 3.0, 1.0, 3.0 / 4.0, 9.0 / 16.0];
const BUCKET_STRIDE: f64 = 16.0;

pub struct Media {
    /// The kept frames, at the size that they were given in.
    pub frames: Vec<RgbImage>,
    pub is_video: bool,
    /// The caller's noise for the VAE's sample, on the host.
    pub noise: Option<Tensor>,
    /// The digest of the frames and that noise.
    digest: Vec<u8>,
}

/// The indices of the frames that are kept of a video of `count`: 4k + 1 of them, evenly spread, at about 12 a second.
pub fn kept_frames(count: usize, fps: f64) -> Result<Vec<usize>> {
    let wanted = (FPS as f64 * (count as f64 / fps.round_ties_even()).min(MAX_SECONDS)).round_ties_even() as usize;
    ensure!(
        wanted > 0,
        InvalidArgument,
        "{count} frames at {fps} a second are too short to give one frame at {FPS} a second"
    );
    let last = (wanted - 1) / TIME_STRIDE * TIME_STRIDE;
    let index = |frame: usize| match frame {
        0 => 0,
        _ if frame == last => count - 1,
        _ => (frame as f64 * ((count - 1) as f64 / last as f64)) as usize,
    };
    Ok((0..=last).map(index).collect())
}

fn ratio_of([height, width]: [f64; 2]) -> f64 {
    width / height
}

/// The height and width, of about `resolution`² pixels, of the bucket that is nearest in shape to `size`.
fn bucket(resolution: usize, size: [usize; 2]) -> [usize; 2] {
    let area = (resolution * resolution) as f64;
    let snap = |side: f64| (side / BUCKET_STRIDE).round_ties_even().max(1.0) * BUCKET_STRIDE;
    let buckets = RATIOS.map(|ratio| {
        let (width, height) = (snap((area * ratio).sqrt()), snap((area / ratio).sqrt()));
        let [first, second] = [[snap(width / ratio), width], [height, snap(height * ratio)]];
        let errors = |size: [f64; 2]| [(ratio_of(size) - ratio).abs(), (size[0] * size[1] - area).abs()];
        if errors(second) < errors(first) { second } else { first }
    });
    let distance = |bucket: [f64; 2]| (ratio_of(bucket) - ratio_of(size.map(|side| side as f64))).abs();
    let nearest =
        buckets.into_iter().fold(buckets[0], |best, next| if distance(next) < distance(best) { next } else { best });
    nearest.map(|side| side as usize)
}

fn crop_centre(image: &RgbImage, size: [usize; 2]) -> Result<RgbImage> {
    image.cropped([0, 1].map(|axis| (image.size[axis] - size[axis]) / 2), size)
}

/// Crops the image to the bucket's shape, and resizes it to the bucket.
fn fit(image: &RgbImage, bucket: [usize; 2]) -> Result<RgbImage> {
    let (size @ [height, width], ratio) =
        (image.size.map(|side| side as f64), ratio_of(bucket.map(|side| side as f64)));
    let crop = if ratio_of(size) > ratio { [height, height * ratio] } else { [width / ratio, width] };
    crop_centre(image, crop.map(|side| (side.round_ties_even() as usize).max(1)))?.resized(bucket, Filter::Bicubic)
}

impl Media {
    fn new(frames: Vec<RgbImage>, is_video: bool, noise: Option<Tensor>) -> Self {
        let bytes =
            |fingerprint: Fingerprint| (0..4).flat_map(move |word| fingerprint.label(word, 0, false).to_le_bytes());
        let values: &[f32] = &noise.as_ref().map_or(Vec::new(), Tensor::to_vec);
        let of_frame =
            |(index, frame): (usize, &RgbImage)| frame.fingerprint(if index == 0 { values } else { &[] }, &[]);
        let digest = frames.iter().enumerate().map(of_frame).flat_map(bytes).collect();
        Self { frames, is_video, noise, digest }
    }

    pub fn image(context: &Context, image: &Tensor, noise: Option<&Tensor>) -> Result<Self> {
        Ok(Self::new(vec![RgbImage::read(context, image)?], false, on_host(context, noise)?))
    }

    pub fn video(context: &Context, video: &Tensor, fps: Option<f64>, noise: Option<&Tensor>) -> Result<Self> {
        let count = match (video.dtype(), video.shape()) {
            (Dtype::U8, &[count @ 1..=usize::MAX, _, _, _]) if RgbImage::size_of(&video.at(0, 0)).is_ok() => count,
            _ => bail!(InvalidArgument, "`video` is {video:?}; it must be bytes of [frames, height, width, 1 to 4]"),
        };
        let fps = fps.unwrap_or(FPS as f64);
        let (kept, seconds) = (kept_frames(count, fps)?, count as f64 / fps.round_ties_even());
        if seconds > MAX_SECONDS {
            context.warn(&format!(
                "the video lasts {seconds:.1} s, and Lance sees at most {MAX_SECONDS} s, so it is sped up {:.1} times; cut it to keep its speed",
                seconds / MAX_SECONDS
            ));
        }
        let frames = kept.iter().map(|index| RgbImage::read(context, &video.at(0, *index)));
        Ok(Self::new(frames.collect::<Result<_>>()?, true, on_host(context, noise)?))
    }

    pub fn save(&self) -> Result<Map> {
        let frames = self.frames.iter().map(RgbImage::to_tensor).collect::<Result<Vec<_>>>()?;
        Ok(Map::new().with("frames", frames).with("is_video", self.is_video).with("noise", self.noise.clone()))
    }

    pub fn restore(context: &Context, state: Saved) -> Result<Self> {
        let frames = state.tensors("frames").map(|frame| RgbImage::read(context, frame)).collect::<Result<Vec<_>>>()?;
        let is_video = state.plain("is_video")?;
        let has_count = if is_video { frames.len() % TIME_STRIDE == 1 } else { frames.len() == 1 };
        state.check("frames", has_count && frames.iter().all(|frame| frame.size == frames[0].size))?;
        Ok(Self::new(frames, is_video, on_host(context, state.0.tensor("noise"))?))
    }

    /// The prefix cache's key for this source, when it is encoded with these `settings`.
    pub fn fingerprint(&self, settings: &[usize]) -> Fingerprint {
        Fingerprint::of(&[&self.digest, &settings.iter().flat_map(|number| number.to_le_bytes()).collect::<Vec<_>>()])
    }

    pub fn vit_grid(&self, resolution: usize) -> Result<Grid> {
        let [rows, columns] = bucket(resolution, self.frames[0].size).map(|side| side / VIT_STRIDE);
        ensure!(
            rows * columns > 0,
            InvalidArgument,
            "a `vit_resolution` of {resolution} gives the source no token; raise it"
        );
        Ok(Grid([self.frames.len().div_ceil(PATCH_FRAMES), rows, columns]))
    }

    /// The frames as the vision encoder gets them: fitted to their bucket, and then cropped to whole tokens.
    pub fn vit_frames(&self, resolution: usize) -> Result<Vec<RgbImage>> {
        let size = bucket(resolution, self.frames[0].size);
        self.frames
            .iter()
            .map(|frame| crop_centre(&fit(frame, size)?, size.map(|side| side - side % VIT_STRIDE)))
            .collect()
    }

    /// It also checks the caller's noise against the grid.
    pub fn vae_grid(&self, resolution: usize) -> Result<Grid> {
        let [rows, columns] = bucket(resolution, self.frames[0].size).map(|side| side / LATENT.stride());
        let grid = Grid([latent_frames(self.frames.len()), rows, columns]);
        let shape = &LATENT.latent_shape(grid)[usize::from(!self.is_video)..];
        self.noise.iter().try_for_each(|noise| noise.check_floats("the source's noise", shape)).map(|()| grid)
    }

    /// One frame as the VAE gets it.
    pub fn vae_frame(&self, resolution: usize, index: usize) -> Result<RgbImage> {
        fit(&self.frames[index], bucket(resolution, self.frames[0].size))
    }
}

fn on_host(context: &Context, noise: Option<&Tensor>) -> Result<Option<Tensor>> {
    let copy =
        |noise: &Tensor| noise.check_floats("noise", noise.shape()).and_then(|()| context.to_host(noise, Dtype::F32));
    noise.map(copy).transpose()
}

/// A source as the VAE is to encode it.
#[derive(Clone, Copy)]
pub struct VaeInput<'a> {
    pub media: &'a Media,
    pub resolution: usize,
    pub seed: i64,
    /// The source's number in its request, so that each has its own noise.
    pub number: usize,
}

impl VaeInput<'_> {
    pub fn fingerprint(&self) -> Fingerprint {
        let drawn = if self.media.noise.is_some() { [0; 2] } else { [self.seed as usize, self.number] };
        self.media.fingerprint(&[self.resolution, drawn[0], drawn[1]])
    }

    /// Samples the latent tokens, host f32 `[tokens, channels]`. As in the publisher's code, the mean is normalised and the
    /// noise term is not.
    pub fn encode(&self, context: &Context, encoder: &Encoder) -> Result<Tensor> {
        let (_range, grid) = (context.trace(c"encode"), self.media.vae_grid(self.resolution)?);
        let shape @ [frames, channels, rows, columns] = LATENT.latent_shape(grid);
        // Denoising numbers its noises from 0 up, so these count down from the top.
        let seeded = || normal_frames(context, self.seed, usize::MAX - self.number, 0, &shape);
        let noise = self.media.noise.clone().map_or_else(seeded, Ok)?.reshape(&shape);
        let (mut tokens, mut stream) = (try_with_capacity(grid.tokens() * channels)?, StreamState::default());
        for frame in 0..frames {
            context.check_cancelled()?;
            let (chunk, [height, width]) =
                (Encoder::chunk_of(frame), [rows, columns].map(|side| side * LATENT.stride()));
            let pixels = Tensor::host_zeros(Dtype::F32, &[chunk.len(), height, width, 3])?;
            for (place, index) in chunk.enumerate() {
                context.copy(&self.media.vae_frame(self.resolution, index)?.floats()?, &pixels.at(0, place))?;
            }
            let moments = encoder.moments(context, &mut stream, &pixels.permute(&[0, 3, 1, 2]))?;
            let (moments, noise) =
                (context.to_host(&moments, Dtype::F32)?.to_vec::<f32>(), noise.at(0, frame).to_vec::<f32>());
            for (point, moments) in moments.chunks(2 * channels).enumerate() {
                let (mean, log_variance) = moments.split_at(channels);
                let sample = |channel: usize| {
                    mean[channel] + (log_variance[channel] / 2.0).exp() * noise[channel * rows * columns + point]
                };
                tokens.extend((0..channels).map(sample));
            }
        }
        Ok(Tensor::from_f32(tokens, &[grid.tokens(), channels]))
    }
}
