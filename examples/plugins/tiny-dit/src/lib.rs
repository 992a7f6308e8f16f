//! A whole video family: a small diffusion transformer that denoises one frame after another, and its decoder.
//! `docs/plugins.md` walks through it.

#![forbid(unsafe_code)]

mod network;

use network::{CHANNELS, Network, STRIDE};
use rillet_nn::diffusion::{DenoisingLoop, Guidance, Schedule, Solver, normal_frames};
use rillet_nn::layers::{Linear, PromptKv};
use rillet_nn::load::Checkpoint;
use rillet_nn::ops::Rope;
use rillet_sdk::{Context, Dtype, Extension, Family, Map, Object, Result, Source, Step, Tensor, bail, ensure};
use std::ffi::CStr;
use std::sync::Arc;

const WEIGHTS: &str = "tiny_dit.safetensors";
const STEPS: usize = 8;

rillet_sdk::export_plugin!(families: [TinyDit], attention_backends: []);

struct TinyDit {
    network: Network,
    /// Turns each latent into its square of pixels.
    decoder: Linear,
}

impl Family for TinyDit {
    const NAME: &'static CStr = c"tiny_dit";
    const SCHEMA: &'static CStr = rillet_sdk::include_c_str!("schema.json");
    const EXTENSIONS: &'static [Extension] = &[Extension::sampler::<Stream>(), Extension::decoder::<Decoder>()];

    fn claim(source: &Source, _options: &Map) -> u32 {
        u32::from(source.has(WEIGHTS))
    }

    fn load(context: &Context, source: Source, options: &Map) -> Result<(Self, Map)> {
        let checkpoint = Checkpoint::find(&source, options.text("weights"), &[WEIGHTS])?;
        let loader = checkpoint.loader(context);
        let decoder = Linear::load(&loader.at("decoder"), &[STRIDE * STRIDE * 3, CHANNELS])?;
        let description = Map::new().with("fps", 8usize).with("pixel_frames", 32usize);
        Ok((Self { network: Network::load(&loader)?, decoder }, description))
    }
}

/// One video in progress.
struct Stream {
    model: Arc<TinyDit>,
    denoising: DenoisingLoop,
    text: Vec<PromptKv>,
    rope: Rope,
    seed: i64,
    /// The latest finished latent frame, which is zeros before the first.
    previous: Tensor,
    finished_frames: usize,
    length: Option<usize>,
}

impl Object for Stream {
    type Model = TinyDit;

    fn create(context: &Context, model: &Arc<TinyDit>, _task: &str, options: &Map) -> Result<Self> {
        let (height, width) = (options.need("height", Map::count)?, options.need("width", Map::count)?);
        let is_whole = height.is_multiple_of(STRIDE) && width.is_multiple_of(STRIDE);
        ensure!(is_whole, InvalidArgument, "the sides must be multiples of {STRIDE}, and not {width}x{height}");
        let (shape, seed) = ([1, height / STRIDE, width / STRIDE, CHANNELS], options.need("seed", Map::int)?);
        let schedule = Schedule::linear(Solver::Euler, STEPS, 1.0);
        let mut denoising = DenoisingLoop::new(context, schedule, Guidance::None, &shape, seed)?;
        denoising.start(context, None)?;
        Ok(Self {
            model: model.clone(),
            text: model.network.encode_prompt(context, options.need("prompt", Map::text)?)?,
            rope: network::rope(context, [shape[1], shape[2]])?,
            previous: context.zeros(Dtype::F32, &shape)?,
            finished_frames: 0,
            length: options.count("pixel_frames"),
            denoising,
            seed,
        })
    }
}

impl rillet_sdk::Sampler for Stream {
    fn step(&mut self, context: &Context) -> Result<Step> {
        let frame = self.finished_frames;
        ensure!(self.length != Some(frame), State, "the video has ended");
        if self.denoising.steps_left() == 0 {
            let noise = normal_frames(context, self.seed, 0, frame, self.previous.shape())?;
            self.denoising.start(context, Some(&noise))?;
        }
        let network = &self.model.network;
        let step = self
            .denoising
            .step(context, |run| network.forward(context, run, &self.previous, &self.text, &self.rope))?;
        if !step.done {
            return Ok(step);
        }
        context.copy(&self.denoising.latent(), &self.previous)?;
        self.finished_frames += 1;
        let done = self.length == Some(self.finished_frames);
        Ok(Step { first: frame, steps_left: if done { 0 } else { STEPS }, done, ..step })
    }

    fn read(&mut self, _context: &Context, _name: &str) -> Result<Tensor> {
        ensure!(self.finished_frames > 0, State, "no frame has been finished");
        Ok(self.previous.clone())
    }

    fn update(&mut self, context: &Context, updates: &Map) -> Result<()> {
        if let Some(prompt) = updates.text("prompt") {
            self.text = self.model.network.encode_prompt(context, prompt)?;
        }
        Ok(())
    }
}

struct Decoder(Arc<TinyDit>);

impl Object for Decoder {
    type Model = TinyDit;

    fn create(_context: &Context, model: &Arc<TinyDit>, _task: &str, _options: &Map) -> Result<Self> {
        Ok(Self(model.clone()))
    }
}

impl rillet_sdk::Decoder for Decoder {
    fn measure(&self, latents: &Tensor) -> Result<[usize; 3]> {
        match *latents.shape() {
            [frames, rows, columns, CHANNELS] => Ok([frames, rows * STRIDE, columns * STRIDE]),
            _ => bail!(InvalidArgument, "the latents are {latents:?}, and not [frames, rows, columns, {CHANNELS}]"),
        }
    }

    fn decode(&mut self, context: &Context, latents: &Tensor, frames: &Tensor) -> Result<()> {
        let squares = self.0.decoder.apply(context, &context.stage(&latents.as_rows(), context.dtype())?)?;
        // A pixel shuffle: both sides are viewed as [frames · rows, columns, y, x · 3].
        let shape = [latents.shape()[0] * latents.shape()[1], STRIDE, latents.shape()[2], STRIDE * 3];
        let pixels = frames.reshape(&shape).permute(&[0, 2, 1, 3]);
        context.copy(&squares.reshape(pixels.shape()), &pixels)
    }
}
