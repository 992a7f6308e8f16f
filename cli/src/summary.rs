//! The line in which a command says what it runs.

use crate::console::{CONSOLE, items, members, plain};
use crate::task::Task;
use serde_json::Value as Json;

/// Prints the line, from the descriptions of a model and of its sampler.
pub fn announce(model: &Json, sampler: &Json) {
    CONSOLE.say(&line(model, sampler));
}

/// An entry of a description, or else the option of that name. The entry is the value in force if they differ.
fn stated<'a>(description: &'a Json, name: &str) -> Option<&'a Json> {
    [&description[name], &description["options"][name]].into_iter().find(|value| !value.is_null())
}

fn of_role<'a>(model: &Json, sampler: &'a Json, role: &str) -> Option<&'a Json> {
    stated(sampler, Task::find(model, &plain(&sampler["task"]))?.role(role)?)
}

/// The denoising steps that a sampler takes, or takes for each block.
pub fn steps(model: &Json, sampler: &Json) -> Option<u64> {
    let timesteps = sampler["timesteps"].as_array().map(|timesteps| timesteps.len() as u64);
    timesteps.or(sampler["updates"].as_u64()).or(of_role(model, sampler, "steps").and_then(Json::as_u64))
}

fn line(model: &Json, sampler: &Json) -> String {
    let name = plain(stated(model, "release").unwrap_or(&model["family"]));
    let preset = stated(model, "preset");
    let (steps, guidance) = (steps(model, sampler), of_role(model, sampler, "guidance").and_then(Json::as_f64));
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
    let source = if files.is_empty() { String::new() } else { format!("; from {}", files.join(", ")) };
    format!("model: {}{source}", settings.into_iter().flatten().collect::<Vec<_>>().join(", "))
}
