//! The benchmark of BAGEL.

use super::images::{BATCH, TOKENS, WARM_UP};
use super::subject::{Subject, recipe};
use super::{Arguments, Stage};
use crate::console::plain;
use crate::setup::Session;
use anyhow::Result;
use serde_json::{Value as Json, json};

const FILES: &[(&str, &str)] =
    recipe!("bagel/checkpoints/full-bagel-7b-mot": "recipe.json", "files/config.json", "files/tokenizer.json");

pub fn measure(session: &Session, arguments: &Arguments) -> Result<Json> {
    let (subject, [width, height]) =
        (Subject::open(session, arguments, FILES, json!({"parts": []}))?, arguments.size.unwrap_or([1024; 2]));
    let (runs, mut stages) = (WARM_UP + subject.timer.samples, json!({}));
    for stage in arguments.stages(&[Stage::Text, Stage::Batch, Stage::Denoise, Stage::Decode])? {
        let image =
            json!({"width": width, "height": height, "steps": runs + 1, "cfg_img_scale": 1, "cfg_interval": [0, 1]});
        stages[stage.name()] = subject.time(stage, image, json!({"max_tokens": TOKENS * runs}))?;
    }
    let precision = &subject.description["options"]["precision"];
    Ok(json!({
        "work": format!("{width}x{height} with two branches, and text alone and in a batch of {BATCH}, {}", plain(precision)),
        "width": width, "height": height, "precision": precision, "prompt_tokens": arguments.prompt_tokens(), "stages": stages,
    }))
}
