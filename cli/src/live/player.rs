//! The stream behind the page. It makes a block only when one is asked for, and keeps only the latest.

use crate::pipeline::{Delivery, Event, Pipeline, latents_of};
use crate::task::{Request, Task};
use crate::video::frame_rate;
use anyhow::{Context, Result, ensure};
use axum::body::Bytes;
use image::ExtendedColorType;
use image::codecs::jpeg::JpegEncoder;
use rayon::prelude::*;
use rillet_rs::{Cache, Frames, Model, Options, Sampler, Tensor, abi};
use serde::Deserialize;
use serde_json::{Value as Json, json};
use std::collections::BTreeMap;
use std::time::Instant;

/// Each saved moment may come to hold as much memory as the stream's own cache.
const MOST_MOMENTS: usize = 4;
const JPEG_QUALITY: u8 = 88;

#[derive(Deserialize)]
#[serde(tag = "do", rename_all = "snake_case", deny_unknown_fields)]
pub enum Command {
    Status {},
    /// The latest block, or a new one if the page has `seen` that.
    Block {
        seen: u64,
    },
    Steer {
        prompt: String,
        cut: bool,
    },
    Save {},
    Rewind {
        moment: u64,
    },
    Forget {
        moment: u64,
    },
}

/// The length of `facts` in four little-endian bytes, `facts`, then the frames, whose sizes they list.
fn reply(facts: &Json, frames: &[Vec<u8>]) -> Bytes {
    let text = facts.to_string();
    let mut parts = vec![text.as_bytes()];
    parts.extend(frames.iter().map(Vec::as_slice));
    [&(text.len() as u32).to_le_bytes()[..], &parts.concat()].concat().into()
}

fn compress(frames: &Frames) -> Result<Vec<Vec<u8>>> {
    let jpeg = |pixels: &[u8]| {
        let mut file = Vec::new();
        let (width, height) = (frames.width as u32, frames.height as u32);
        JpegEncoder::new_with_quality(&mut file, JPEG_QUALITY).encode(
            pixels,
            width,
            height,
            ExtendedColorType::Rgb8,
        )?;
        Ok(file)
    };
    frames.bytes.par_chunks(frames.bytes.len() / frames.count).map(jpeg).collect()
}

/// Where the video stands after a block.
#[derive(Clone)]
struct Position {
    frames: usize,
    /// The block's latents, if the stream can be rewound.
    latents: Option<Tensor>,
    prompt: Json,
}

struct Moment {
    position: Position,
    caches: Vec<(&'static str, Cache)>,
}

pub struct Player {
    model: Model,
    description: Json,
    fps: usize,
    /// The stream's options, with the latest prompt.
    options: Json,
    image: Option<Tensor>,
    /// None until there is a prompt.
    sampler: Option<Sampler>,
    pipeline: Pipeline,
    position: Option<Position>,
    blocks_made: u64,
    latest: Option<Bytes>,
    moments: BTreeMap<u64, Moment>,
    moments_saved: u64,
}

impl Player {
    /// Also returns the description of the stream's sampler.
    pub fn new(model: Model, request: Request, image: Option<Tensor>, decoder_options: &Json) -> Result<(Self, Json)> {
        let mut player = Self {
            description: request.task.model.clone(),
            fps: frame_rate(request.task.model)?,
            pipeline: Pipeline::new(
                model.decoder(&Options::new(decoder_options)?)?,
                abi::FORMAT_RGB8,
                Delivery::Immediate,
            ),
            model,
            options: request.options,
            image,
            sampler: None,
            position: None,
            blocks_made: 0,
            latest: None,
            moments: BTreeMap::new(),
            moments_saved: 0,
        };
        // Even with no prompt yet, bad options are refused now, and the weights are loaded.
        let prompt = player.options["prompt"].clone();
        let sampler = player.start(if prompt.is_null() { "a video".into() } else { prompt.clone() })?;
        let stream = sampler.describe()?;
        // The image may have decided the size, and a rewind starts without the image.
        for side in ["width", "height"] {
            if player.image.is_some() && request.task.has(side) {
                player.options[side] = stream[side].clone();
            }
        }
        player.sampler = (!prompt.is_null()).then_some(sampler);
        Ok((player, stream))
    }

    pub fn obey(&mut self, command: Command) -> Result<Bytes> {
        match command {
            Command::Status {} => {}
            Command::Block { seen } => match &self.latest {
                Some(latest) if seen != self.blocks_made => return Ok(latest.clone()),
                _ => return self.make_block(),
            },
            Command::Steer { prompt, cut } => self.steer(prompt, cut)?,
            Command::Save {} => self.save()?,
            Command::Rewind { moment } => self.rewind(moment)?,
            Command::Forget { moment } => drop(self.moments.remove(&moment)),
        }
        Ok(reply(&self.status()?, &[]))
    }

    fn task(&self) -> Result<Task<'_>> {
        Task::need(&self.description, "stream")
    }

    fn request(&self, prompt: Json) -> Result<Options> {
        let mut options = self.options.clone();
        options["prompt"] = prompt;
        Ok(Options::new(&options)?)
    }

    fn start(&self, prompt: Json) -> Result<Sampler> {
        let request = self.request(prompt)?;
        let request =
            self.image.iter().try_fold(request, |request, image| request.with_tensor("image", image.clone()))?;
        Ok(self.model.sampler("stream", &request)?)
    }

    fn status(&self) -> Result<Json> {
        let moments = self.moments.iter().map(
            |(id, Moment { position, .. })| json!({"id": id, "frames": position.frames, "prompt": position.prompt}),
        );
        let stream = self.sampler.as_ref().map(Sampler::describe).transpose()?.map(|described| {
            let prompt = Some(&described["prompt"]).filter(|text| text.is_string()).unwrap_or(&self.options["prompt"]);
            json!({"prompt": prompt, "cached": described["cached_frames"], "pinned": described["pinned_frames"]})
        });
        let task = self.task()?;
        Ok(json!({
            "fps": self.fps, "stream": stream, "moments": moments.collect::<Json>(),
            "can": {"cut": task.has_update("cut"), "save": task.has("cache")},
        }))
    }

    fn make_block(&mut self) -> Result<Bytes> {
        let (can_rewind, start) = (self.task()?.has("cache"), Instant::now());
        let sampler = self.sampler.as_mut().context("give a prompt first")?;
        let (mut latents, mut frames) = (None, Vec::new());
        while frames.is_empty() {
            let last = self.pipeline.next_block(sampler, |event| {
                match event {
                    Event::Step(sampler, step) => {
                        latents = latents_of(&step).filter(|_| can_rewind).map(|name| sampler.read(name)).transpose()?
                    }
                    Event::Frames(decoded) => frames = compress(&decoded)?,
                }
                Ok(())
            })?;
            ensure!(!last.done || !frames.is_empty(), "the stream has ended");
        }

        let (mut facts, first) = (self.status()?, self.position.as_ref().map_or(0, |position| position.frames));
        self.position =
            Some(Position { frames: first + frames.len(), latents, prompt: facts["stream"]["prompt"].clone() });
        self.blocks_made += 1;
        facts["block"] = json!({
            "number": self.blocks_made, "first": first, "seconds": start.elapsed().as_secs_f64(),
            "sizes": frames.iter().map(Vec::len).collect::<Json>(),
        });
        Ok(self.latest.insert(reply(&facts, &frames)).clone())
    }

    fn steer(&mut self, prompt: String, cut: bool) -> Result<()> {
        let prompt = Some(prompt).filter(|text| !text.trim().is_empty());
        ensure!(prompt.is_some() || (cut && self.sampler.is_some()), "the prompt is empty");
        if self.sampler.is_none() {
            self.sampler = Some(self.start(prompt.clone().into())?);
        } else {
            let (task, mut updates) = (self.task()?, json!({}));
            for (name, value) in [("prompt", prompt.clone().map(Json::from)), ("cut", cut.then_some(true.into()))] {
                if let Some(value) = value {
                    ensure!(task.has_update(name), "{} has no update `{name}`", task.title());
                    updates[name] = value;
                }
            }
            let updates = Options::new(&updates)?;
            self.sampler.iter_mut().try_for_each(|sampler| sampler.update(&updates))?;
        }
        if let Some(prompt) = prompt {
            self.options["prompt"] = prompt.into();
        }
        Ok(())
    }

    fn save(&mut self) -> Result<()> {
        let task = Task::need(&self.description, "stream")?;
        task.need_option("Save moment", "cache")?;
        ensure!(self.moments.len() < MOST_MOMENTS, "{MOST_MOMENTS} moments are saved; forget one first");
        let (sampler, mut position) =
            self.sampler.as_mut().zip(self.position.clone()).context("there is nothing to save yet")?;
        let options = sampler.describe()?["options"].take();
        // Only a shot's first block has this prefix.
        let rest = position.prompt.as_str().and_then(|text| text.strip_prefix(options["scene_cut_prefix"].as_str()?));
        position.prompt = rest.map_or(position.prompt.clone(), Json::from);
        let fork = |name| Ok((name, sampler.fork_cache(name)?));
        let caches = task.stream_caches(&options).into_iter().map(fork).collect::<Result<_>>()?;
        self.moments_saved += 1;
        self.moments.insert(self.moments_saved, Moment { position, caches });
        Ok(())
    }

    fn rewind(&mut self, id: u64) -> Result<()> {
        let Moment { position, caches } = self.moments.get(&id).with_context(|| format!("there is no moment {id}"))?;
        let request = self.request(position.prompt.clone())?;
        let request = caches.iter().try_fold(request, |request, (name, cache)| request.with_cache(name, cache))?;
        let sampler = self.model.sampler("stream", &request)?;
        // The decoder looks back a few frames, so it is shown the moment's last block again.
        self.pipeline.decoder.reset()?;
        if let Some(latents) = &position.latents {
            self.pipeline.decode(&latents.view())?;
        }
        self.options["prompt"] = position.prompt.clone();
        (self.sampler, self.position, self.latest) = (Some(sampler), Some(position.clone()), None);
        Ok(())
    }
}
