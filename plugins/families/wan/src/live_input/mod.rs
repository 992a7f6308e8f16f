//! The videos that a stream reads as it goes: the source of video-to-video, and VACE's control. Each comes as frames, which are
//! encoded at once, or as the latents that an encoder object has made. Either way the latents queue up until their block is finished.

mod encoding;
mod queue;

pub use encoding::{Input, InputEncoder};

use crate::Wan;
use crate::inputs::{check_host_range, shaped};
use crate::needs::Work;
use queue::FrameQueue;
use rillet_nn::wan_vae::{TIME_STRIDE, pixel_frames};
use rillet_sdk::{Context, Dtype, Map, Result, Saved, Tensor, bail, ensure};

/// What one call gives for an input.
pub enum Given<'a> {
    /// `[T, 3, height, width]`, and for a control perhaps its mask.
    Frames(&'a Tensor, Option<&'a Tensor>),
    /// `[latent frames, channels, H, W]`, and for a video perhaps its motion.
    Latents(&'a Tensor, Option<&'a Tensor>),
}

impl<'a> Given<'a> {
    /// Reads and checks the options or updates of one input.
    pub fn read(context: &Context, model: &Wan, input: Input, options: &'a Map, work: Work) -> Result<Option<Self>> {
        let ([height, width], channels) =
            (work.grid.0.map(|side| side * model.stride), model.network_config()?.out_channels);
        let (frames_name, latents_name) = (input.frames_name(), input.latents_name());
        let frames = shaped(options, frames_name, &[0, 3, height, width])?;
        let latents = shaped(options, latents_name, &work.grid.shape(0, input.videos() * channels))?;
        let (extra_name, main_name, main, tail) = match input {
            Input::Video => ("video_motion", latents_name, latents, vec![]),
            Input::Control => ("control_mask", frames_name, frames, vec![1, height, width]),
        };
        ensure!(
            main.is_some() || options.get(extra_name).is_none(),
            InvalidArgument,
            "`{extra_name}` needs `{main_name}` beside it"
        );
        let extra =
            main.map(|main| shaped(options, extra_name, &[&main.shape()[..1], &tail].concat())).transpose()?.flatten();
        Ok(match (frames, latents) {
            (Some(_), Some(_)) => bail!(InvalidArgument, "give `{frames_name}` or `{latents_name}`, not both"),
            (Some(frames), None) => {
                model.encoder_file()?;
                check_host_range(context, frames_name, frames, -1.0..=1.0)?;
                extra.iter().try_for_each(|mask| check_host_range(context, extra_name, mask, 0.0..=1.0))?;
                Some(Self::Frames(frames, extra))
            }
            (None, latents) => latents.map(|latents| Self::Latents(latents, extra)),
        })
    }
}

/// One input of a stream.
pub struct Feed {
    input: Input,
    /// Made when the first frames come.
    encoder: Option<InputEncoder>,
    latents: FrameQueue,
    /// For each latent frame, a video's motion or a control's mask. A motion below 0 was not given.
    extras: FrameQueue,
    /// The latent frames that have come.
    received: usize,
    /// The latent frames at the front of the queues that belong to the block under way.
    pub in_use: usize,
    /// The size of the first block that reads this input.
    first_block: usize,
    /// Set during an append, since the caller cannot know how much of one that failed has been queued.
    interrupted: bool,
}

impl Feed {
    pub fn new(model: &Wan, input: Input, work: Work, first_block: usize) -> Result<Self> {
        let ([height, width], channels) = (work.grid.0, model.network_config()?.out_channels);
        if input == Input::Control {
            model.vace_config()?;
        }
        let extra: &[usize] = if input == Input::Video { &[1] } else { &[model.stride.pow(2), height, width] };
        Ok(Self {
            input,
            encoder: None,
            latents: FrameQueue::new(&[input.videos() * channels, height, width]),
            extras: FrameQueue::new(extra),
            received: 0,
            in_use: 0,
            first_block,
            interrupted: false,
        })
    }

    pub fn check_usable(&self) -> Result<()> {
        let name = self.input.name();
        ensure!(
            !self.interrupted,
            State,
            "an earlier update stopped halfway; take `{name}` out of `inputs`, and give it again"
        );
        Ok(())
    }

    /// Refuses what `append` could not take, and makes the encoder that it needs.
    pub fn prepare(&mut self, context: &Context, model: &Wan, given: &Given, work: Work) -> Result<()> {
        let (has_frames, input) = (matches!(given, Given::Frames(..)), self.input);
        let took_frames = self.encoder.as_ref().is_some_and(|encoder| encoder.frames > 0);
        ensure!(
            has_frames == took_frames || (has_frames && self.received == 0),
            InvalidArgument,
            "one video cannot come both as `{}` and as `{}`; take `{}` out of `inputs` first",
            input.frames_name(),
            input.latents_name(),
            input.name()
        );
        if has_frames && self.encoder.is_none() {
            self.encoder = Some(InputEncoder::new(context, model, input, work)?);
        }
        self.check_usable()
    }

    /// Queues what has been through `prepare`. `wanted` is how many latent frames the blocks that have yet to begin need in all, if the
    /// stream has a length. Anything beyond those is ignored.
    pub fn append(&mut self, context: &Context, given: &Given, wanted: Option<usize>) -> Result<()> {
        let total = wanted.map(|wanted| self.received - self.unclaimed() + wanted);
        self.interrupted = true;
        match *given {
            Given::Frames(frames, mask) => self.append_frames(context, frames, mask, total.map(pixel_frames))?,
            Given::Latents(latents, motion) => {
                let room = total.map_or(usize::MAX, |total| total.saturating_sub(self.received));
                for index in 0..latents.shape()[0].min(room) {
                    match motion {
                        Some(motion) => self.extras.push(context, &motion.slice(0, index..index + 1)),
                        None => self.extras.push_constant(context, if self.input == Input::Video { -1.0 } else { 1.0 }),
                    }?;
                    self.latents.push(context, &latents.at(0, index))?;
                    self.received += 1;
                }
            }
        }
        self.interrupted = false;
        Ok(())
    }

    /// `length` is the video's, in frames.
    fn append_frames(
        &mut self,
        context: &Context,
        frames: &Tensor,
        mask: Option<&Tensor>,
        length: Option<usize>,
    ) -> Result<()> {
        let encoder = self.encoder.as_mut().expect("`prepare` makes it");
        let room = length.map_or(usize::MAX, |length| length.saturating_sub(encoder.frames));
        for index in 0..frames.shape()[0].min(room) {
            let mask = mask.map(|mask| mask.at(0, index));
            if self.input == Input::Control && gives_mask(encoder.frames, self.first_block) {
                match &mask {
                    Some(mask) => {
                        let stride = mask.shape()[1] / encoder.latent().shape()[1];
                        self.extras
                            .push(context, &mask.at(0, 0).split(1, stride).split(0, stride).permute(&[1, 3, 0, 2]))
                    }
                    None => self.extras.push_constant(context, 1.0),
                }?;
            }
            let finished = encoder.push(context, &frames.at(0, index), mask.as_ref())?;
            if finished || (Some(encoder.frames) == length && encoder.finish(context)?) {
                if self.input == Input::Video {
                    self.extras.push(context, &encoder.motion())?;
                }
                self.latents.push(context, encoder.latent())?;
                self.received += 1;
            }
        }
        Ok(())
    }

    /// The queued latent frames that no block has begun with.
    fn unclaimed(&self) -> usize {
        self.latents.len() - self.in_use
    }

    /// The latent frames that the next block to begin, which has `block` of them, still lacks.
    pub fn missing_latent_frames(&self, block: usize) -> usize {
        block.saturating_sub(self.unclaimed())
    }

    /// The video frames that give those latent frames. `wanted` is as in [`Self::append`].
    pub fn missing_frames(&self, model: &Wan, block: usize, wanted: Option<usize>) -> usize {
        let missing = self.missing_latent_frames(block);
        let lacking = model.encoder_file().map_or(0, |file| file.first_group_lacks());
        let frames_for = |latent_frames: usize| (latent_frames * TIME_STRIDE).saturating_sub(lacking);
        let total = self.received + missing;
        match self.encoder.as_ref().filter(|encoder| encoder.frames > 0 && missing > 0) {
            // The video's last frame fills the last group.
            Some(encoder) if wanted == Some(block) => pixel_frames(total).saturating_sub(encoder.frames),
            Some(encoder) => frames_for(total).saturating_sub(encoder.frames),
            None => frames_for(total) - frames_for(self.received),
        }
    }

    /// Copies the next block's input to `to`, `[frames, channels, H, W]`. A control's mask follows its latents.
    pub fn copy_block(&self, context: &Context, to: &Tensor) -> Result<()> {
        if self.input == Input::Video {
            return self.latents.copy_front(context, to);
        }
        let latent_channels = self.latents.channels();
        self.latents.copy_front(context, &to.slice(1, 0..latent_channels))?;
        self.extras.copy_front(context, &to.slice(1, latent_channels..to.shape()[1]))
    }

    /// The largest motion in the next block of a video. It waits for the device.
    pub fn motion(&self, context: &Context, block: usize) -> Result<f64> {
        let motions = context.scratch(Dtype::F32, &[block, 1])?;
        self.extras.copy_front(context, &motions)?;
        let motions = context.to_host(&motions, Dtype::F32)?.to_vec::<f32>();
        ensure!(
            motions.iter().all(|motion| *motion >= 0.0),
            State,
            "`adaptive_strength` needs `video_motion` beside `video_latents`; update it to false to go on"
        );
        Ok(motions.into_iter().fold(0.0, f32::max).into())
    }

    /// Drops the input of the block that has been finished.
    pub fn finish_block(&mut self) {
        self.latents.pop(self.in_use);
        self.extras.pop(std::mem::take(&mut self.in_use));
    }

    pub fn save(&self) -> Result<Map> {
        self.check_usable()?;
        Ok(Map::new()
            .with("encoder", self.encoder.as_ref().map(InputEncoder::save).transpose()?)
            .with("latents", self.latents.save())
            .with("extras", self.extras.save())
            .with("received", self.received)
            .with("in_use", self.in_use)
            .with("first_block", self.first_block))
    }

    pub fn restore(context: &Context, model: &Wan, input: Input, work: Work, state: Saved) -> Result<Self> {
        let mut feed = Self::new(model, input, work, state.plain("first_block")?)?;
        let encoder = |state| InputEncoder::new(context, model, input, work)?.restore(context, state);
        feed.encoder = state.optional("encoder").map(encoder).transpose()?;
        feed.latents.restore(context, state, "latents")?;
        feed.extras.restore(context, state, "extras")?;
        (feed.received, feed.in_use) = (state.plain("received")?, state.plain("in_use")?);
        state.check("first_block", (1..=work.block).contains(&feed.first_block))?;
        state.check("received", (feed.latents.len()..1 << 56).contains(&feed.received))?;
        state.check("in_use", feed.in_use <= feed.latents.len().min(feed.extras.len())).map(|()| feed)
    }
}

/// Whether a latent frame takes the mask of this video frame. The mask is resized block by block: of a block's `P` video frames, the
/// `i`-th of its `b` latent frames takes number `⌊(i + ½) P / b⌋`.
fn gives_mask(frame: usize, first_block: usize) -> bool {
    let first_frames = pixel_frames(first_block);
    if frame >= first_frames {
        return frame % TIME_STRIDE == TIME_STRIDE - 1;
    }
    (0..first_block).any(|index| (2 * index + 1) * first_frames / (2 * first_block) == frame)
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_latent_frame_takes_the_mask_from_its_middle() {
        let taken = |first_block| (0..17).filter(|frame| super::gives_mask(*frame, first_block)).collect::<Vec<_>>();
        assert_eq!([taken(1), taken(2), taken(3)], [[0, 3, 7, 11, 15], [1, 3, 7, 11, 15], [1, 4, 7, 11, 15]]);
    }
}
