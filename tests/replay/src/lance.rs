//! The tasks of the `lance` cases.

use crate::{Case, Tensors};
use anyhow::{Context, Result, bail};
use rillet_rs::{Model, Options, Tensor};
use serde_json::{Value as Json, json};

const SOURCES: [&str; 2] = ["image", "video"];

pub fn replay(case: &Case) -> Result<Tensors> {
    let (model, mut tensors) = (case.load("lance", json!({}))?, Tensors::new());
    let mut keep = |prefix: &str, outputs: &Options, names: &[&str]| {
        tensors.extend(names.iter().filter_map(|name| Some((format!("{prefix}{name}"), outputs.tensor(name).ok()?))));
    };
    match case.task.as_str() {
        "embed_image" => {
            let outputs = model.run("embed_image", &request(case, &model, "embed_image", case.params.clone())?)?;
            keep("", &outputs, &["embedding", "latent", "vae_rgb", "vit_rgb", "frames"]);
        }
        "sequence" => {
            for (index, params) in
                case.params["requests"].as_array().context("the case has no `requests`")?.iter().enumerate()
            {
                let mut params = params.clone();
                params["for_task"] = params["task"].take();
                let outputs = model.run("sequence", &request(case, &model, "sequence", params)?)?;
                keep(
                    &format!("{index}."),
                    &outputs,
                    &["grids", "ids", "positions", "no_text_ids", "no_text_positions"],
                );
            }
        }
        task @ ("text" | "image" | "video") => return sample(case, &model, task),
        other => bail!("unknown task `{other}`"),
    }
    Ok(tensors)
}

/// The options among `params` that the task has, with the inputs that they name.
fn request(case: &Case, model: &Model, task: &str, mut params: Json) -> Result<Options> {
    let (schema, named) = (model.describe()?["schema"]["tasks"][task]["options"].take(), params.clone());
    let items = named["items"].as_array().cloned().unwrap_or_default();
    let has = |source: &str| items.iter().chain([&named]).any(|item| item[source].is_string());
    let makes_video = task == "video" || named["for_task"] == "video";
    // The publisher rounds a length down and not up, ignores a size beside a source, and reads control tokens in a prompt.
    let frames = named["pixel_frames"].as_u64().filter(|_| makes_video && !has("video"));
    params["pixel_frames"] = json!(frames.map(|frames| frames.saturating_sub(1) / 4 * 4 + 1));
    let sizes = ["width", "height"].into_iter().filter(|_| SOURCES.into_iter().any(has));
    sizes.chain(SOURCES).chain(["items"]).for_each(|name| params[name] = Json::Null);
    (params["allow_control_tokens"], params["keep_logits"]) = (json!(true), json!(true));
    if let Some(members) = params.as_object_mut() {
        members.retain(|name, value| !value.is_null() && !schema[name].is_null());
    }
    case.settings.apply(&schema, &mut params);
    case.settings.apply_rest(&mut params);

    let with_source = |mut options: Options, item: &Json, noise: &str| {
        for (source, name) in SOURCES.into_iter().filter_map(|source| Some((source, item[source].as_str()?))) {
            options = options.with_tensor(source, case.input(name)?.clone())?;
            if let Some(given) = case.inputs.get(&format!("{name}.noise")).filter(|_| task != "sequence") {
                options = options.with_tensor(noise, given.clone())?;
            }
        }
        anyhow::Ok(options)
    };
    let mut options = with_source(Options::new(&params)?, &named, "source_noise")?;
    for item in &items {
        options =
            options.with_item("items", with_source(Options::new(&json!({"fps": item["fps"]}))?, item, "noise")?)?;
    }
    match case.inputs.get("noise").filter(|_| !schema["noise"].is_null()) {
        Some(noise) => Ok(options.with_tensor("noise", noise.clone())?),
        None => Ok(options),
    }
}

fn sample(case: &Case, model: &Model, task: &str) -> Result<Tensors> {
    let (mut sampler, mut tensors) =
        (model.sampler(task, &request(case, model, task, case.params.clone())?)?, Tensors::new());
    let mut done = sampler.step()?.done;
    if task != "text" {
        tensors.insert("probe.velocities".into(), sampler.read("velocities")?);
    }
    while !done {
        done = sampler.step()?.done;
    }
    for name in if task == "text" { &["tokens", "logits", "reply"][..] } else { &["latent"] } {
        tensors.insert((*name).into(), sampler.read(name)?);
    }
    if task != "text" {
        let latents = Options::new(&json!({}))?.with_tensor("latents", sampler.read("latents")?)?;
        let pixels = model.run("decode_latents", &latents)?.tensor("pixels")?;
        let shape = &pixels.shape()[usize::from(task == "image")..];
        tensors.insert(task.into(), Tensor::floats(shape, pixels.values().to_vec()));
    }
    Ok(tensors)
}
