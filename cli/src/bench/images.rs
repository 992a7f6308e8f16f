//! What the benchmarks of images and text share. `docs/performance.md` says what each stage includes.

use super::subject::Subject;
use super::{Stage, Timer};
use anyhow::Result;
use rillet_rs::{Decoder, Model, Options, Sampler, View, abi};
use serde_json::Value as Json;

pub const WARM_UP: usize = 2;
/// Tokens of each reply to a sample.
pub const TOKENS: usize = 16;
pub const BATCH: usize = 16;

pub fn pixels(decoder: &mut Decoder, latents: &View) -> Result<()> {
    Ok(decoder.push(latents).and_then(|()| decoder.take(abi::FORMAT_RGB8).map(drop))?)
}

impl Subject<'_> {
    /// With the caller's settings. Prompts of different numbers start differently.
    pub fn request(&self, task: &str, mut options: Json, number: usize) -> Json {
        // A digit is always one token.
        options["prompt"] = number
            .to_string()
            .chars()
            .rev()
            .chain(('0'..='9').cycle())
            .take(self.prompt_tokens)
            .collect::<String>()
            .into();
        self.session.settings.apply(&self.description["schema"]["tasks"][task]["options"], &mut options);
        options
    }

    /// `image` and `text` are requests that last for every sample.
    pub fn time(&self, stage: Stage, image: Json, text: Json) -> Result<Json> {
        let (text, mut image) = (self.request("text", text, 0), self.request("image", image, 0));
        self.session.settings.apply_rest(&mut image);
        let start = || self.model.sampler("image", &Options::new(&image)?);
        match stage {
            Stage::Text => write(&self.timer, &self.model, &text, 1),
            Stage::Batch => write(&self.timer, &self.model, &text, BATCH),
            Stage::Decode => {
                let (mut decoder, latents) = (self.decoder()?, start()?.read("latents")?);
                self.timer.time("decoding", WARM_UP, (1, "pictures"), || pixels(&mut decoder, &latents.view()))
            }
            _ => {
                let mut sampler = start()?;
                self.timer
                    .time("denoising", WARM_UP, (1, "steps"), || Ok(sampler.step().and_then(|_| sampler.wait())?))
            }
        }
    }
}

fn write(timer: &Timer, model: &Model, options: &Json, replies: usize) -> Result<Json> {
    let start = |seed: usize| {
        let mut options = options.clone();
        options["seed"] = seed.into();
        model.sampler("text", &Options::new(&options)?)
    };
    let mut samplers: Vec<Sampler> = (0..replies).map(start).collect::<Result<_, _>>()?;
    timer.time("writing", WARM_UP, (TOKENS * replies, "tokens"), || {
        for _ in 0..TOKENS {
            for (step, sampler) in Sampler::step_batch(&mut samplers)?.into_iter().zip(&mut samplers) {
                sampler.read("text")?;
                if step?.done {
                    sampler.reset()?;
                }
            }
        }
        Ok(())
    })
}
