//! The tasks of the `bagel` cases.

use crate::{Case, Tensors};
use anyhow::{Context, Result, bail};
use rillet_rs::{Data, Model, Options, Sampler, Tensor};
use serde_json::{Value as Json, json};

const SIZES: [&str; 2] = ["vae_size", "vit_size"];
const GUIDANCE: [&str; 3] = ["cfg_img_scale", "cfg_interval", "renorm"];

pub fn replay(case: &Case) -> Result<Tensors> {
    let (model, Case { params, .. }) = (case.load("bagel", json!({"parts": []}))?, case);
    let run = |task, mut options: Json, inputs: &[&str]| -> Result<Options> {
        case.settings.apply_rest(&mut options);
        let with_input =
            |options: Options, name: &&str| anyhow::Ok(options.with_tensor(name, case.input(name)?.clone())?);
        Ok(model.run(task, &inputs.iter().try_fold(Options::new(&options)?, with_input)?)?)
    };
    let listed = |name: &str| params[name].as_array().with_context(|| format!("the case has no `{name}`"));
    let mut tensors = Tensors::new();
    match case.task.as_str() {
        "tokenize" => {
            for (index, text) in listed("texts")?.iter().enumerate() {
                tensors.insert(format!("ids.{index}"), run("tokenize", json!({"text": text}), &[])?.tensor("ids")?);
            }
        }
        "detokenize" => {
            for (index, ids) in listed("ids")?.iter().enumerate() {
                tensors.insert(format!("text.{index}"), run("detokenize", json!({"ids": ids}), &[])?.tensor("text")?);
            }
        }
        "preprocess" => {
            let released = |options: Json| with_schema_defaults(&model, options, &SIZES);
            let limits = released(
                json!({"vae_size": params["vae_size"], "vit_size": params["vit_size"], "max_pixels": params["max_pixels"]}),
            )?;
            let (prepared, mut sizes) = (run("prepare_image", limits, &["image"])?, Vec::new());
            for name in ["vae_rgb", "vit_rgb", "vit_pixels"] {
                tensors.insert(name.into(), prepared.tensor(name)?);
            }
            for size in params["sizes"].as_array().into_iter().flatten() {
                sizes.extend(
                    run("prepare_image", released(json!({"height": size[0], "width": size[1]}))?, &[])?
                        .tensor("sizes")?
                        .integers(),
                );
            }
            tensors.insert("sizes".into(), Tensor::new(&[sizes.len() / 6, 6], Data::I64(sizes)));
        }
        "vae" => {
            tensors.insert("encoded".into(), run("encode_image", json!({}), &["pixels", "noise"])?.tensor("latent")?);
            tensors.insert("decoded".into(), run("decode_latent", json!({}), &["latent"])?.tensor("pixels")?);
        }
        task @ ("text" | "image") => sample(case, &model, task, &[(String::new(), params)], &mut tensors)?,
        "batch" => {
            let requests: Vec<_> =
                listed("requests")?.iter().enumerate().map(|(index, params)| (format!("{index}."), params)).collect();
            sample(case, &model, "image", &requests, &mut tensors)?;
        }
        other => bail!("unknown task `{other}`"),
    }
    Ok(tensors)
}

/// A case's absent options are the schema's, and not its small model's or those of an edit.
fn with_schema_defaults(model: &Model, mut options: Json, names: &[&str]) -> Result<Json> {
    let schema = model.describe()?["schema"]["tasks"]["image"]["options"].take();
    for name in names.iter().copied() {
        if options[name].is_null() {
            options[name] = schema[name]["default"].clone();
        }
    }
    Ok(options)
}

/// `prefix` is before the name of each of the request's inputs.
fn request(case: &Case, model: &Model, task: &str, prefix: &str, params: &Json) -> Result<Options> {
    let mut members = with_schema_defaults(model, params.clone(), &SIZES)?;
    if task == "image" && params["cfg_text_scale"].as_f64().is_none_or(|scale| scale > 1.0) {
        members = with_schema_defaults(model, members, &GUIDANCE)?;
    }
    // The publisher's code reads control tokens in every text, and a case names its own system prompt.
    (members["allow_control_tokens"], members["system"]) =
        (json!(true), json!(params["system"].as_str().unwrap_or("")));
    (members["items"], members["keep_logits"]) = (json!([]), json!(task == "text"));
    members["temperature"] = json!(writes(task, params).then_some(0));
    case.settings.apply(&model.describe()?["schema"]["tasks"][task]["options"], &mut members);
    case.settings.apply_rest(&mut members);
    let with_input = |options: Options, name: &str, input: &str| match case.inputs.get(&format!("{prefix}{input}")) {
        Some(tensor) => options.with_tensor(name, tensor.clone()),
        None => Ok(options),
    };
    let mut options = with_input(with_input(Options::new(&members)?, "noise", "noise")?, "step_noise", "step_noise")?;
    for item in params["items"].as_array().into_iter().flatten() {
        let item = match item["image"].as_str() {
            Some(name) => {
                with_input(with_input(Options::new(&json!({}))?, "image", name)?, "noise", &format!("{name}.noise"))?
            }
            None => Options::new(item)?,
        };
        options = options.with_item("items", item)?;
    }
    Ok(options)
}

fn writes(task: &str, params: &Json) -> bool {
    task == "text" || !params["think"].is_null()
}

/// The outputs `tokens` and `reply` of a finished text. The publisher's reply lacks a last token that reached the limit.
fn written(model: &Model, sampler: &mut Sampler) -> Result<[(&'static str, Tensor); 2]> {
    let tokens = sampler.read("tokens")?;
    let reply = match tokens.integers().split_last() {
        Some((_, kept)) if sampler.describe()?["finish_reason"] == "length" => {
            model.run("detokenize", &Options::new(&json!({"ids": kept}))?)?.tensor("text")?
        }
        _ => sampler.read("reply")?,
    };
    Ok([("tokens", tokens), ("reply", reply)])
}

/// A request's sampler, with any thought already written. The publisher's picture also does without a thought's last token
/// if that reached the limit, so such a request starts again with a limit of one less.
fn start(
    case: &Case,
    model: &Model,
    task: &str,
    prefix: &str,
    params: &Json,
    tensors: &mut Tensors,
) -> Result<Sampler> {
    let mut sampler = model.sampler(task, &request(case, model, task, prefix, params)?)?;
    if params["think"].is_null() {
        return Ok(sampler);
    }
    let mut count = 0;
    while sampler.describe()?["finish_reason"].is_null() {
        count += sampler.step()?.count;
    }
    tensors.extend(written(model, &mut sampler)?.map(|(name, tensor)| (format!("{prefix}{name}"), tensor)));
    if sampler.describe()?["finish_reason"] == "stop" {
        return Ok(sampler);
    }
    let mut shorter = params.clone();
    shorter["think"]["max_tokens"] = json!(count - 1);
    Ok(model.sampler(task, &request(case, model, task, prefix, &shorter)?)?)
}

fn outputs(task: &str, params: &Json) -> impl Iterator<Item = &'static str> {
    let groups: [(bool, &[&str]); 5] = [
        (task == "text", &["logits"]),
        (task == "image", &["latent"]),
        (params["trajectory"] == true, &["trajectory", "timesteps"]),
        (!params["sde"].is_null(), &["log_probs"]),
        (params["cache"]["kind"] == "blocks", &["reused"]),
    ];
    groups.into_iter().filter(|(wanted, _)| *wanted).flat_map(|(_, names)| names).copied()
}

fn sample(case: &Case, model: &Model, task: &str, requests: &[(String, &Json)], tensors: &mut Tensors) -> Result<()> {
    let started = requests.iter().map(|(prefix, params)| start(case, model, task, prefix, params, tensors));
    let mut samplers: Vec<Sampler> = started.collect::<Result<_>>()?;
    let mut running: Vec<&mut Sampler> = samplers.iter_mut().collect();
    while !running.is_empty() {
        let steps = Sampler::step_batch(running.iter_mut().map(|sampler| &mut **sampler))?
            .into_iter()
            .collect::<Result<Vec<_>, _>>()?;
        running = running.into_iter().zip(steps).filter(|(_, step)| !step.done).map(|(sampler, _)| sampler).collect();
    }
    for (sampler, (prefix, params)) in samplers.iter_mut().zip(requests) {
        for name in outputs(task, params) {
            tensors.insert(format!("{prefix}{name}"), sampler.read(name)?);
        }
    }
    if task == "text" {
        tensors.extend(written(model, &mut samplers[0])?.map(|(name, tensor)| (name.to_owned(), tensor)));
    }
    if case.task == "image" && model.describe()?["parts"]["decoder"]["problem"].is_null() {
        let latents = samplers[0].read("latents")?;
        let latent = Tensor::floats(&latents.shape()[1..], latents.rows(0..1).values().to_vec());
        tensors.insert(
            "image".into(),
            model.run("decode_latent", &Options::new(&json!({}))?.with_tensor("latent", latent)?)?.tensor("pixels")?,
        );
    }
    Ok(())
}
