//! The line in which a command says what it runs.

use crate::console::{CONSOLE, items, members, plain};
use serde_json::Value as Json;

/// Families have different names for one setting.
const STEPS: [&str; 4] = ["updates", "steps", "sampling_steps", "window"];
const GUIDANCE: [&str; 3] = ["guidance_scale", "cfg_text_scale", "cfg_scale"];

/// From the descriptions of a model and of its sampler.
pub fn announce(model: &Json, sampler: &Json) {
    CONSOLE.say(&line(model, sampler));
}

/// What a description states itself is in force, whatever its options say.
fn stated<'a>(description: &'a Json, names: &[&str]) -> Option<&'a Json> {
    let places = [description, &description["options"]];
    places.into_iter().flat_map(|place| names.iter().map(|name| &place[name])).find(|value| !value.is_null())
}

fn line(model: &Json, sampler: &Json) -> String {
    let name = plain(stated(model, &["release"]).unwrap_or(&model["family"]));
    let preset = stated(sampler, &["preset"]).or(stated(model, &["preset"]));
    let steps = sampler["timesteps"].as_array().map(|steps| steps.len().into()).or(stated(sampler, &STEPS).cloned());
    let guidance = stated(sampler, &GUIDANCE).and_then(Json::as_f64);
    let settings = [
        Some(name),
        preset.map(|preset| format!("preset {}", plain(preset))),
        steps.map(|steps| if steps == 1 { "1 step".into() } else { format!("{steps} steps") }),
        guidance.map(|scale| format!("guidance {}", scale as f32)),
    ];

    let parts = members(&model["parts"]).map(|(_, part)| &part["file"]);
    let loras = items(&model["options"]["lora"]).map(|lora| &lora["file"]);
    let mut files: Vec<&str> = Vec::new();
    for file in [&model["parts"]["network"]["file"]].into_iter().chain(loras).chain(parts).filter_map(Json::as_str) {
        if !files.contains(&file) {
            files.push(file);
        }
    }
    format!("model: {}; from {}", settings.into_iter().flatten().collect::<Vec<_>>().join(", "), files.join(", "))
}
