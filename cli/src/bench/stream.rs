//! The benchmark of streaming video. `docs/performance.md` says what each stage includes.

use super::subject::{Subject, recipe};
use super::{Arguments, Stage};
use crate::console::plain;
use crate::setup::Session;
use anyhow::{Context, Result};
use rillet_rs::{Options, Tensor, abi};
use serde_json::{Value as Json, json};

const FILES: &[(&str, &str)] = recipe!("wan/checkpoints/full-longlive2-5b": "recipe.json");
/// The first decodes a shorter block, and the second makes the plans of a whole one.
const DECODER_WARM_UP: usize = 2;

/// Uniform, with a deviation of 1. Zeros would run faster than real data.
fn varied(shape: &[usize]) -> Tensor {
    let value = |index: usize| {
        let mixed = (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((mixed ^ mixed >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40) as f32 / (1 << 23) as f32 * 3f32.sqrt()
            - 3f32.sqrt()
    };
    Tensor::floats(shape, (0..shape.iter().product()).map(value).collect())
}

struct Bench<'a> {
    subject: &'a Subject<'a>,
    request: Options,
    pictures: usize,
}

pub fn measure(session: &Session, arguments: &Arguments) -> Result<Json> {
    let subject = Subject::open(session, arguments, FILES, json!({"parts": []}))?;
    let description = &subject.description;
    let number = |value: &Json| {
        value.as_u64().map(|number| number as usize).with_context(|| plain(&description["parts"]["network"]["problem"]))
    };
    let [width, height] = arguments.size.unwrap_or([number(&description["width"])?, number(&description["height"])?]);
    let mut options = json!({"width": width, "height": height});
    session.settings.apply(&description["schema"]["tasks"]["stream"]["options"], &mut options);
    session.settings.apply_rest(&mut options);
    let setting = |name: &str| number(options.get(name).unwrap_or(&description["defaults"]["stream"][name]));
    let (block, window, stride) =
        (setting("num_frame_per_block")?, setting("local_attn_size")?, number(&description["stride"])?);
    let prompt = varied(&[arguments.prompt_tokens(), number(&description["network"]["text_width"])?]);
    let request =
        Options::new(&options)?.with_tensor("negative_embeds", prompt.clone())?.with_tensor("prompt_embeds", prompt)?;
    let bench = Bench { subject: &subject, request, pictures: 4 * block };

    // One block beyond those that fill the cache, so that the clean pass sees it full too.
    let (warm_up, mut stages) = (window.div_ceil(block.max(1)) + 1, json!({}));
    for stage in arguments.stages(&[Stage::Denoise, Stage::Decode, Stage::Stream])? {
        stages[stage.name()] = match stage {
            Stage::Denoise => bench.denoise(warm_up)?,
            Stage::Decode => bench.decode(&varied(&[
                block,
                number(&description["latent_channels"])?,
                height / stride,
                width / stride,
            ]))?,
            _ => bench.stream(warm_up)?,
        };
    }
    let precision = &description["options"]["precision"];
    Ok(json!({
        "work": format!("{width}x{height}, blocks of {block} latent frames in a window of {window}, {}", plain(precision)),
        "width": width, "height": height, "block": block, "window": window, "precision": precision,
        "prompt_tokens": arguments.prompt_tokens(), "network": description["network"], "decoder": description["parts"]["decoder"]["file"], "stages": stages,
    }))
}

impl Bench<'_> {
    fn time(&self, stage: &str, warm_up: usize, block: impl FnMut() -> Result<()>) -> Result<Json> {
        self.subject.timer.time(stage, warm_up, (self.pictures, "pictures"), block)
    }

    fn denoise(&self, warm_up: usize) -> Result<Json> {
        let mut sampler = self.subject.model.sampler("stream", &self.request)?;
        let mut report = self.time("denoising", warm_up, || Ok(sampler.advance().and_then(|_| sampler.wait())?))?;
        report["attention_backends"] = sampler.describe()?["attention_backends"].take();
        Ok(report)
    }

    fn decode(&self, latents: &Tensor) -> Result<Json> {
        let mut decoder = self.subject.decoder()?;
        self.time("decoding", DECODER_WARM_UP, || {
            Ok(decoder.push(&latents.view()).and_then(|()| decoder.take(abi::FORMAT_RGB8).map(drop))?)
        })
    }

    fn stream(&self, warm_up: usize) -> Result<Json> {
        let (mut sampler, mut decoder) =
            (self.subject.model.sampler("stream", &self.request)?, self.subject.decoder()?);
        let mut in_flight = false;
        // Pictures lag a block behind, hence one more to warm up.
        self.time("streaming", warm_up + 1, || {
            sampler.advance()?;
            decoder.push(&sampler.view("latents")?)?;
            if std::mem::replace(&mut in_flight, true) {
                decoder.take(abi::FORMAT_RGB8)?;
            }
            Ok(())
        })
    }
}
