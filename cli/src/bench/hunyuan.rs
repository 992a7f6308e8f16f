//! The benchmark of HunyuanImage-3.

use super::images::{TOKENS, WARM_UP, pixels};
use super::subject::{Subject, recipe};
use super::{Arguments, Stage};
use crate::console::plain;
use crate::setup::Session;
use anyhow::Result;
use rillet_rs::Options;
use serde_json::{Value as Json, json};

macro_rules! release {
    ($folder:literal) => {
        recipe!($folder: "recipe.json", "files/config.json", "files/generation_config.json", "files/tokenizer.json", "files/model.safetensors.index.json")
    };
}
const INSTRUCT: &[(&str, &str)] = release!("hunyuan/checkpoints/full-instruct");
const DISTILLED: &[(&str, &str)] = release!("hunyuan/checkpoints/full-instruct-distil");

pub fn measure(session: &Session, arguments: &Arguments) -> Result<Json> {
    let ([width, height], wanted) = (
        arguments.size.unwrap_or([1024; 2]),
        arguments.stages(&[Stage::Text, Stage::Batch, Stage::Denoise, Stage::Decode, Stage::Picture])?,
    );
    let image = json!({"width": width, "height": height, "bot_task": "image", "system_prompt": ""});
    let (mut stages, mut description) = (json!({}), Json::Null);
    // The two do not fit one card together.
    for group in wanted.chunk_by(|_, next| *next != Stage::Picture) {
        let files = if group == [Stage::Picture] { DISTILLED } else { INSTRUCT };
        let subject =
            Subject::open(session, arguments, files, json!({"parts": [], "precision": "fp8", "expert_bits": 4}))?;
        let (runs, mut endless) = (WARM_UP + subject.timer.samples, image.clone());
        endless["steps"] = runs.into();
        for stage in group {
            let text = json!({"max_new_tokens": TOKENS * runs, "system_prompt": "", "stop_tokens": []});
            stages[stage.name()] = if *stage == Stage::Picture {
                whole_pictures(&subject, &image)
            } else {
                subject.time(*stage, endless.clone(), text)
            }?;
        }
        description = subject.description;
    }
    let (precision, bits) = (&description["options"]["precision"], &description["expert_bits"]);
    Ok(json!({
        "work": format!("{width}x{height} and text, {} with experts of {bits} bits", plain(precision)),
        "width": width, "height": height, "precision": precision, "expert_bits": bits, "prompt_tokens": arguments.prompt_tokens(), "stages": stages,
    }))
}

/// Each has a new prompt, so the prefix cache saves nothing.
fn whole_pictures(subject: &Subject, image: &Json) -> Result<Json> {
    let (mut decoder, mut number) = (subject.decoder()?, 0);
    subject.timer.time("making pictures", WARM_UP, (1, "pictures"), || {
        number += 1;
        let mut sampler =
            subject.model.sampler("image", &Options::new(&subject.request("image", image.clone(), number))?)?;
        sampler.advance()?;
        pixels(&mut decoder, &sampler.view("latents")?)
    })
}
