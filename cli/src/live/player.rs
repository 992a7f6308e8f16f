//! The stream behind the page. It makes a block only when one is asked for, and keeps only the latest.

use anyhow::{Context, Result, bail, ensure};
use axum::body::Bytes;
use image::ExtendedColorType;
use image::codecs::jpeg::JpegEncoder;
use rayon::prelude::*;
use rillet_rs::{Cache, Decoder, Model, Options, Pictures, Sampler, Tensor, abi};
use serde::Deserialize;
use serde_json::{Value as Json, json};
use std::collections::BTreeMap;
use std::time::Instant;

/// Each may come to hold as much memory as the stream's own cache.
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

/// The length of `facts` in four little-endian bytes, `facts`, then the pictures, whose sizes they list.
fn reply(facts: &Json, pictures: &[Vec<u8>]) -> Bytes {
    let text = facts.to_string();
    let mut parts = vec![text.as_bytes()];
    parts.extend(pictures.iter().map(Vec::as_slice));
    [&(text.len() as u32).to_le_bytes()[..], &parts.concat()].concat().into()
}

fn compress(pictures: &Pictures) -> Result<Vec<Vec<u8>>> {
    let jpeg = |pixels: &[u8]| {
        let mut file = Vec::new();
        let (width, height) = (pictures.width as u32, pictures.height as u32);
        JpegEncoder::new_with_quality(&mut file, JPEG_QUALITY).encode(
            pixels,
            width,
            height,
            ExtendedColorType::Rgb8,
        )?;
        Ok(file)
    };
    pictures.bytes.par_chunks(pictures.bytes.len() / pictures.count).map(jpeg).collect()
}

/// Where the video stands after a block.
#[derive(Clone)]
struct Position {
    pictures: usize,
    latents: Tensor,
    prompt: Json,
}

struct Moment {
    position: Position,
    caches: Vec<(&'static str, Cache)>,
}

pub struct Player {
    model: Model,
    fps: Json,
    options: Json,
    image: Option<Tensor>,
    /// None until there is a prompt.
    sampler: Option<Sampler>,
    decoder: Decoder,
    position: Option<Position>,
    blocks_made: u64,
    latest: Option<Bytes>,
    moments: BTreeMap<u64, Moment>,
    moments_saved: u64,
}

impl Player {
    /// Also gives the description of the stream's sampler.
    pub fn new(model: Model, options: Json, image: Option<Tensor>, decoder_options: &Json) -> Result<(Self, Json)> {
        let mut player = Self {
            fps: model.describe()?["fps"].take(),
            decoder: model.decoder(&Options::new(decoder_options)?)?,
            model,
            options,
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
        // The picture may have decided the size, and a rewind starts without the picture.
        for side in ["width", "height"] {
            player.options[side] = stream[side].clone();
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
            |(id, Moment { position, .. })| json!({"id": id, "pictures": position.pictures, "prompt": position.prompt}),
        );
        let stream = self.sampler.as_ref().map(Sampler::describe).transpose()?.map(|mut described| {
            json!({"prompt": described["prompt"].take(), "cached": described["cached_frames"].take(), "pinned": described["pinned_frames"].take()})
        });
        Ok(json!({"fps": self.fps, "stream": stream, "moments": moments.collect::<Json>()}))
    }

    fn make_block(&mut self) -> Result<Bytes> {
        let (sampler, start) = (self.sampler.as_mut().context("give a prompt first")?, Instant::now());
        let output = sampler.advance()?.ready.context("the stream has ended")?;
        let latents = sampler.read(output)?;
        self.decoder.push(&latents.view())?;
        let pictures = compress(&self.decoder.take(abi::FORMAT_RGB8)?.context("the decoder gave no pictures")?)?;

        let (mut facts, first) = (self.status()?, self.position.as_ref().map_or(0, |position| position.pictures));
        self.position =
            Some(Position { pictures: first + pictures.len(), latents, prompt: facts["stream"]["prompt"].clone() });
        self.blocks_made += 1;
        facts["block"] = json!({
            "number": self.blocks_made, "first": first, "seconds": start.elapsed().as_secs_f64(),
            "sizes": pictures.iter().map(Vec::len).collect::<Json>(),
        });
        Ok(self.latest.insert(reply(&facts, &pictures)).clone())
    }

    fn steer(&mut self, prompt: String, cut: bool) -> Result<()> {
        let prompt = Some(prompt).filter(|text| !text.trim().is_empty());
        match &mut self.sampler {
            Some(sampler) if cut || prompt.is_some() => {
                sampler.update(&Options::new(&json!({"prompt": prompt, "cut": cut}))?)?
            }
            None if prompt.is_some() => self.sampler = Some(self.start(prompt.into())?),
            _ => bail!("the prompt is empty"),
        }
        Ok(())
    }

    fn save(&mut self) -> Result<()> {
        ensure!(self.moments.len() < MOST_MOMENTS, "{MOST_MOMENTS} moments are saved; forget one first");
        let (sampler, mut position) =
            self.sampler.as_mut().zip(self.position.clone()).context("there is nothing to save yet")?;
        let options = sampler.describe()?["options"].take();
        // Only a shot's first block has this prefix.
        let rest = position.prompt.as_str().and_then(|text| text.strip_prefix(options["scene_cut_prefix"].as_str()?));
        position.prompt = rest.map_or(position.prompt.clone(), Json::from);
        let mut caches = vec![("cache", sampler.fork_cache("cache")?)];
        if options["guidance_scale"].as_f64().is_some_and(|scale| scale != 1.0) {
            caches.push(("negative_cache", sampler.fork_cache("negative_cache")?));
        }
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
        self.decoder.reset()?;
        self.decoder.push(&position.latents.view())?;
        self.decoder.take(abi::FORMAT_RGB8)?;
        (self.sampler, self.position, self.latest) = (Some(sampler), Some(position.clone()), None);
        Ok(())
    }
}
