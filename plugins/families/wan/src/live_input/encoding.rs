//! Encodes an input of a stream one frame at a time, so that the result does not depend on how the frames are split.

use crate::Wan;
use crate::autoencoder::{Encoder, StreamState};
use crate::needs::Work;
use rillet_nn::wan_vae::TIME_STRIDE;
use rillet_nn::{Activation, MemoryPlan, bytes_of, combine, multiply, raise_to_rms_difference};
use rillet_sdk::{Context, Dtype, Map, Result, Saved, Tensor, ensure};
use std::sync::Arc;

const INTERRUPTED: &str = "an earlier push stopped halfway, so the encoder must be reset";

/// A video that a stream reads.
#[derive(Clone, Copy, PartialEq)]
pub enum Input {
    /// The source of video-to-video.
    Video,
    /// VACE's control video.
    Control,
}

impl Input {
    pub const ALL: [Self; 2] = [Self::Video, Self::Control];

    /// Its name in the option `inputs`.
    pub fn name(self) -> &'static str {
        ["video", "control"][self as usize]
    }

    /// The option that gives its frames.
    pub fn frames_name(self) -> &'static str {
        ["video", "control_video"][self as usize]
    }

    /// The option that gives its latents.
    pub fn latents_name(self) -> &'static str {
        ["video_latents", "control_latents"][self as usize]
    }

    /// The videos that are encoded for it: VACE encodes the kept part and the generated part separately.
    pub fn videos(self) -> usize {
        1 + self as usize
    }

    /// Whether the option `inputs` lists it.
    pub fn is_listed(self, options: &Map) -> bool {
        options.texts("inputs").any(|name| name == self.name())
    }
}

pub struct InputEncoder {
    pub input: Input,
    weights: Arc<Encoder>,
    /// One for each of the input's videos.
    states: Vec<StreamState>,
    /// The current group of four frames, f32 `[videos, 4, 3, height, width]`.
    groups: Tensor,
    /// The places of the first group that stay empty.
    lacking: usize,
    /// The frames so far.
    pub frames: usize,
    /// The latest result, f32 `[videos · Z, H, W]`.
    latent: Tensor,
    /// The motion of the latest two latent frames, frame `f` at `f % 2`. TAEHV finishes a latent frame only after the next one's
    /// motion has begun.
    motions: Tensor,
    /// Set while encoding, since stopping halfway leaves the layers at different frames.
    interrupted: bool,
    _plan: MemoryPlan,
}

impl InputEncoder {
    /// `work` is that of the stream, and has the size.
    pub fn new(context: &Context, model: &Wan, input: Input, work: Work) -> Result<Self> {
        let (file, videos, [height, width]) = (model.encoder_file()?, input.videos(), work.grid.0);
        let plan =
            model.reserve_beside(context, work, bytes_of(&[videos, file.encoding_bytes(context, work.grid.0)]))?;
        Ok(Self {
            input,
            weights: model.encoder(context)?,
            states: (0..videos).map(|_| StreamState::default()).collect(),
            groups: context
                .zeros(Dtype::F32, &[videos, TIME_STRIDE, 3, height * model.stride, width * model.stride])?,
            lacking: file.first_group_lacks(),
            frames: 0,
            latent: context.owned(Dtype::F32, &[videos * file.shape().channels, height, width])?,
            motions: context.zeros(Dtype::F32, &[2, 1])?,
            interrupted: false,
            _plan: plan,
        })
    }

    /// The frames of the current group that have come.
    pub fn waiting(&self) -> usize {
        (self.frames + self.lacking) % TIME_STRIDE
    }

    fn check_usable(&self) -> Result<()> {
        ensure!(!self.interrupted, State, "{INTERRUPTED}");
        Ok(())
    }

    /// Takes the next `frame`, `[3, height, width]`. A control's `mask`, `[1, height, width]`, is above 1/2 where the video is to be
    /// generated, which without a mask is everywhere. Returns whether that finishes a latent frame.
    pub fn push(&mut self, context: &Context, frame: &Tensor, mask: Option<&Tensor>) -> Result<bool> {
        self.check_usable()?;
        self.interrupted = true;
        let place = self.groups.at(1, self.waiting());
        let (first, last) = (place.at(0, 0), place.at(0, self.input.videos() - 1));
        context.copy(frame, &last)?;
        match (self.input, mask) {
            (Input::Video, _) => self.measure_motion(context)?,
            (Input::Control, None) => context.zero(&first)?,
            (Input::Control, Some(mask)) => {
                let generated = context.stage(&context.stage(mask, Dtype::F32)?.broadcast(last.shape()), Dtype::F32)?;
                Activation::Threshold(0.5).apply(context, &generated)?;
                context.copy(&last, &first)?;
                multiply(context, &last, &generated)?;
                combine(context, &[(1.0, &first), (-1.0, &last)], &first)?;
            }
        }
        self.advance(context)
    }

    /// Ends the video, whose last frame fills the last group. Returns whether that finishes a latent frame.
    pub fn finish(&mut self, context: &Context) -> Result<bool> {
        self.check_usable()?;
        let unfinished = self.frames > 0 && self.waiting() > 0;
        while unfinished && self.waiting() > 0 {
            self.interrupted = true;
            let [last, next] = [self.waiting() - 1, self.waiting()].map(|place| self.groups.at(1, place));
            (0..self.input.videos()).try_for_each(|video| context.copy(&last.at(0, video), &next.at(0, video)))?;
            if self.input == Input::Video {
                self.measure_motion(context)?;
            }
            self.advance(context)?;
        }
        Ok(unfinished)
    }

    /// Latent frame `f` owns the frames `4f − 3` to `4f`, whatever the encoder. Its motion is their largest difference from the frame
    /// before.
    fn measure_motion(&self, context: &Context) -> Result<()> {
        if self.frames == 0 {
            return Ok(());
        }
        let motion = self.motions.at(0, self.frames.div_ceil(TIME_STRIDE) % 2);
        if self.frames % TIME_STRIDE == 1 {
            context.zero(&motion)?;
        }
        let [frame, before] = [0, TIME_STRIDE - 1].map(|ahead| (self.waiting() + ahead) % TIME_STRIDE);
        raise_to_rms_difference(
            context,
            &self.groups.at(0, 0).at(0, frame),
            &self.groups.at(0, 0).at(0, before),
            &motion,
        )
    }

    /// Counts the frame that has been placed, and encodes the group if that is then whole.
    fn advance(&mut self, context: &Context) -> Result<bool> {
        self.frames += 1;
        if self.waiting() == 0 {
            let (_range, channels) = (context.trace(c"encode video"), self.latent.shape()[0] / self.states.len());
            for (video, state) in self.states.iter_mut().enumerate() {
                let group = self.groups.at(0, video).slice(0, TIME_STRIDE - self.frames.min(TIME_STRIDE)..TIME_STRIDE);
                self.weights.encode_group(context, state, &group, &self.latent.split(0, channels).at(0, video))?;
            }
            context.check_finite(&self.latent, c"the encoded latents")?;
        }
        self.interrupted = false;
        Ok(self.waiting() == 0)
    }

    /// The latent frame that the latest call finished.
    pub fn latent(&self) -> &Tensor {
        &self.latent
    }

    /// The motion of that latent frame, f32 `[1]`.
    pub fn motion(&self) -> Tensor {
        self.motions.at(0, ((self.frames + self.lacking) / TIME_STRIDE - 1) % 2)
    }

    pub fn reset(&mut self, context: &Context) -> Result<()> {
        self.states.fill_with(StreamState::default);
        (self.frames, self.interrupted) = (0, false);
        context.zero(&self.motions)
    }

    pub fn save(&self) -> Result<Map> {
        self.check_usable()?;
        Ok(Map::new()
            .with("states", self.states.iter().map(StreamState::save).collect::<Vec<_>>())
            .with("groups", self.groups.clone())
            .with("frames", self.frames)
            .with("motions", self.motions.clone()))
    }

    /// Continues a new encoder from what [`Self::save`] gave.
    pub fn restore(mut self, context: &Context, state: Saved) -> Result<Self> {
        let states = state.parts("states");
        state.check("states", states.len() == self.states.len())?;
        self.states = states.into_iter().map(|state| StreamState::restore(context, state)).collect::<Result<_>>()?;
        self.frames = state.plain("frames")?;
        state.check("frames", self.frames < 1 << 60)?;
        state.fill(context, "groups", &self.groups)?;
        state.fill(context, "motions", &self.motions).map(|()| self)
    }
}
