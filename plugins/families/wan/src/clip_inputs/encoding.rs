//! Turns a whole clip's images and videos into the network's inputs.

use super::pixels::{Filter, Image, Video};
use crate::Wan;
use crate::autoencoder::{Encoder, StreamState};
use crate::runner::Grid;
use rillet_nn::wan_vae::{TIME_STRIDE, pixel_frames};
use rillet_sdk::{Context, Dtype, Result, Tensor, try_collect};
use std::sync::Arc;

/// CLIP's tokens of these images, one after the other: f32 `[tokens, CLIP's width]`.
pub fn clip_tokens(context: &Context, model: &Wan, images: &[&Image]) -> Result<Tensor> {
    let (config, encoder) = (model.image_encoder_config()?, model.image_encoder(context)?);
    let all = context.owned(Dtype::F32, &[images.len() * config.tokens, config.width])?;
    for (index, image) in images.iter().enumerate() {
        let tokens = encoder.encode(context, &image.stretched([config.side(); 2], Filter::Bicubic)?.values)?;
        context.copy(&tokens, &all.slice(0, index * config.tokens..(index + 1) * config.tokens))?;
    }
    Ok(all)
}

/// The VAE's encoder, for videos of one clip's size and length. It holds four video frames at a time.
pub struct ClipEncoder<'a> {
    context: &'a Context,
    encoder: Arc<Encoder>,
    grid: Grid,
    stride: usize,
    channels: usize,
    /// The clip's latent frames, without any references.
    frames: usize,
    /// How many frames fewer than four the encoder takes for a video's first latent frame.
    first_group_lacks: usize,
}

impl<'a> ClipEncoder<'a> {
    pub fn new(context: &'a Context, model: &Wan, grid: Grid, frames: usize) -> Result<Self> {
        let file = model.encoder_file()?;
        let (channels, first_group_lacks) = (file.shape().channels, file.first_group_lacks());
        Ok(Self {
            context,
            encoder: model.encoder(context)?,
            grid,
            stride: model.stride,
            channels,
            frames,
            first_group_lacks,
        })
    }

    fn size(&self) -> [usize; 2] {
        self.grid.0.map(|side| side * self.stride)
    }

    /// Fills `latents`, `[latent frames, Z, H, W]`, from the video whose frames `frame` gives. `None` is a grey frame.
    fn encode(&self, latents: &Tensor, frame: impl Fn(usize) -> Result<Option<Vec<f32>>>) -> Result<()> {
        let (context, [height, width], count) = (self.context, self.size(), latents.shape()[0]);
        let (group, mut stream) =
            (context.owned(Dtype::F32, &[TIME_STRIDE, 3, height, width])?, StreamState::default());
        // `grey_groups` counts the latest whole groups that were all grey.
        let (mut next, mut grey_groups) = (0, 0usize);
        for index in 0..count {
            let length = TIME_STRIDE - if index == 0 { self.first_group_lacks } else { 0 };
            let mut is_grey = length == TIME_STRIDE;
            for place in 0..length {
                match frame((next + place).min(pixel_frames(count) - 1))? {
                    Some(values) => {
                        is_grey = false;
                        context.copy(&Tensor::from_f32(values, &[3, height, width]), &group.at(0, place))?
                    }
                    None => context.zero(&group.at(0, place))?,
                }
            }
            (next, grey_groups) = (next + length, if is_grey { grey_groups + 1 } else { 0 });
            stream.vae.set_repeats(grey_groups.saturating_sub(1));
            self.encoder.encode_group(context, &mut stream, &group.slice(0, 0..length), &latents.at(0, index))?;
            context.check_cancelled()?;
            context.progress("encoding the input", index + 1, count)?;
        }
        Ok(())
    }

    fn zeros(&self, frames: usize, channels: usize) -> Result<Tensor> {
        self.context.zeros(Dtype::F32, &self.grid.shape(frames, channels))
    }

    pub fn video(&self, video: Video) -> Result<Tensor> {
        let latents = self.zeros(self.frames, self.channels)?;
        self.encode(&latents, |index| video.frame(self.context, index).map(Some)).map(|()| latents)
    }

    /// Image-to-video's extra channels: a mask of the given frames, and the latents of a video that is grey but for them.
    pub fn conditioning(&self, first: &Image, last: Option<&Image>) -> Result<Tensor> {
        let (all, end) = (self.zeros(self.frames, TIME_STRIDE + self.channels)?, pixel_frames(self.frames) - 1);
        let given = |index: usize| if index == 0 { Some(first) } else { last.filter(|_| index == end) };
        let stretch = |image: &Image| Ok(image.stretched(self.size(), Filter::Bicubic)?.values);
        self.encode(&all.slice(1, TIME_STRIDE..TIME_STRIDE + self.channels), |index| {
            given(index).map(stretch).transpose()
        })?;
        let ones = Tensor::from_f32(vec![1.0; self.grid.0[0] * self.grid.0[1]], &self.grid.0);
        for slot in (0..self.frames * TIME_STRIDE).filter(|slot| given(slot.saturating_sub(TIME_STRIDE - 1)).is_some())
        {
            self.context.copy(&ones, &all.at(0, slot / TIME_STRIDE).at(0, slot % TIME_STRIDE))?;
        }
        Ok(all)
    }

    /// VACE's control: a frame for each reference, and then the latents of the video's kept part and of its generated part, with
    /// the mask's pixels.
    pub fn control(&self, video: Option<Video>, mask: Option<Video>, references: &[Image]) -> Result<Tensor> {
        let (&Self { context, channels, stride, frames, .. }, [height, width]) = (self, self.size());
        let (total, mask_channels) = (references.len() + frames, 2 * channels..2 * channels + stride * stride);
        let all = self.zeros(total, mask_channels.end)?;
        for (index, reference) in references.iter().enumerate() {
            let latent = all.slice(0, index..index + 1).slice(1, 0..channels);
            self.encode(&latent, |_| Ok(Some(reference.letterboxed([height, width])?.values)))?;
        }
        let own = all.slice(0, references.len()..total);
        let mask_at = |index| match mask {
            Some(mask) => mask.frame(context, index),
            None => try_collect(height * width, std::iter::repeat_n(1.0, height * width)),
        };
        for (part, is_generated) in [false, true].into_iter().enumerate() {
            self.encode(&own.slice(1, part * channels..(part + 1) * channels), |index| {
                let Some(video) = video.filter(|_| is_generated || mask.is_some()) else { return Ok(None) };
                let (mut values, mask) = (video.frame(context, index)?, mask_at(index)?);
                for (value, level) in values.iter_mut().zip(mask.iter().cycle()) {
                    *value *= f32::from((*level > 0.5) == is_generated);
                }
                Ok(Some(values))
            })?;
        }
        for frame in 0..frames {
            let nearest =
                Tensor::from_f32(mask_at((2 * frame + 1) * pixel_frames(frames) / (2 * frames))?, &[height, width]);
            let by_offset =
                context.to_host(&nearest.split(1, stride).split(0, stride).permute(&[1, 3, 0, 2]), Dtype::F32)?;
            context.copy(&by_offset, &own.at(0, frame).slice(0, mask_channels.clone()).split(0, stride))?;
        }
        Ok(all)
    }
}
