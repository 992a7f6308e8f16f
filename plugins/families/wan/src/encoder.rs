//! The task `encoder`: turns frames, as they come, into the tensors that a stream takes as updates.

use crate::live_input::{Input, InputEncoder};
use crate::needs::Work;
use crate::{Wan, inputs};
use rillet_nn::wan_vae::TIME_STRIDE;
use rillet_sdk::{Context, Dtype, Map, Object, Result, Saved, Tensor, ensure};
use std::sync::Arc;

/// The core gives up to eight frames in a call, which finish no more latent frames than this.
const MOST_LATENT_FRAMES: usize = 2;

/// One input's encoder, and what it has finished in the current call.
struct Lane {
    encoder: InputEncoder,
    latents: Tensor,
    motions: Tensor,
}

pub struct Encoder {
    lanes: Vec<Lane>,
    /// The frames' height and width.
    size: [usize; 2],
}

impl Encoder {
    /// Calls `step` this many times on each lane. It says whether it has finished a latent frame.
    fn collect(
        &mut self,
        context: &Context,
        calls: usize,
        step: impl Fn(&mut InputEncoder, usize) -> Result<bool>,
    ) -> Result<Map> {
        ensure!(calls <= MOST_LATENT_FRAMES * TIME_STRIDE, Internal, "the encoder was given {calls} frames at once");
        let mut outputs = Map::new();
        for Lane { encoder, latents, motions } in &mut self.lanes {
            let mut finished = 0;
            for index in 0..calls {
                if step(encoder, index)? {
                    context.copy(encoder.latent(), &latents.at(0, finished))?;
                    context.copy(&encoder.motion(), &motions.slice(0, finished..finished + 1))?;
                    finished += 1;
                }
            }
            outputs.set(encoder.input.latents_name(), latents.slice(0, 0..finished));
            if encoder.input == Input::Video {
                outputs.set("video_motion", motions.slice(0, 0..finished));
            }
        }
        Ok(outputs)
    }
}

impl Object for Encoder {
    type Model = Wan;

    fn create(context: &Context, model: &Arc<Wan>, _task: &str, options: &Map) -> Result<Self> {
        let work = Work { grid: inputs::grid(model, options, None, model.size)?, ..model.usual };
        let lane = |input| {
            let encoder = InputEncoder::new(context, model, input, work)?;
            let latents = context.owned(Dtype::F32, &[&[MOST_LATENT_FRAMES], encoder.latent().shape()].concat())?;
            Ok(Lane { encoder, latents, motions: context.owned(Dtype::F32, &[MOST_LATENT_FRAMES])? })
        };
        let lanes: Vec<Lane> =
            Input::ALL.into_iter().filter(|input| input.is_listed(options)).map(lane).collect::<Result<_>>()?;
        ensure!(!lanes.is_empty(), InvalidArgument, "`inputs` is empty; list `video`, `control` or both");
        Ok(Self { lanes, size: work.grid.0.map(|side| side * model.stride) })
    }

    fn describe(&self) -> Map {
        let needed = TIME_STRIDE - self.lanes[0].encoder.waiting();
        Map::new().with("height", self.size[0]).with("width", self.size[1]).with("frames_needed", needed)
    }

    fn reset(&mut self, context: &Context) -> Result<()> {
        self.lanes.iter_mut().try_for_each(|lane| lane.encoder.reset(context))
    }

    fn save(&self, _context: &Context) -> Result<Map> {
        let state = Map::new().with("height", self.size[0]).with("width", self.size[1]);
        self.lanes.iter().try_fold(state, |state, lane| Ok(state.with(lane.encoder.input.name(), lane.encoder.save()?)))
    }

    fn restore(context: &Context, model: &Arc<Wan>, task: &str, options: &Map, state: Saved) -> Result<Self> {
        let Self { lanes, size } = Self::create(context, model, task, &state.over(options, &["height", "width"]))?;
        let restore = |lane: Lane| {
            let saved = state.part(lane.encoder.input.name())?;
            Ok(Lane { encoder: lane.encoder.restore(context, saved)?, ..lane })
        };
        Ok(Self { lanes: lanes.into_iter().map(restore).collect::<Result<_>>()?, size })
    }
}

impl rillet_sdk::Encoder for Encoder {
    fn encode(&mut self, context: &Context, frames: &Tensor) -> Result<Map> {
        let planar = frames.permute(&[0, 3, 1, 2]);
        self.collect(context, frames.shape()[0], |encoder, index| encoder.push(context, &planar.at(0, index), None))
    }

    fn finish(&mut self, context: &Context) -> Result<Map> {
        self.collect(context, 1, |encoder, _| encoder.finish(context))
    }
}
