//! The tasks of the `wan` cases.

use crate::{Case, Tensors};
use anyhow::{Context, Result, bail, ensure};
use rillet_rs::{Model, Options, Sampler, Tensor, abi};
use serde_json::{Value as Json, json};
use std::collections::BTreeMap;

/// Params that are not options of the task.
const OWN_PARAMS: [&str; 6] = ["lora", "vae_file", "vae_encoder_file", "vace_file", "decode", "chunks"];

pub fn replay(case: &Case) -> Result<Tensors> {
    let Case { params, .. } = case;
    let mut load = json!({"parts": [], "released_lora": false});
    OWN_PARAMS[..4].iter().for_each(|name| load[name] = params[name].clone());
    // In a case, a LoRA's name does not tell its expert.
    for lora in
        load["lora"].as_array_mut().into_iter().flatten().filter(|lora| lora.is_object() && lora["expert"].is_null())
    {
        lora["expert"] = "both".into();
    }
    let model = case.load("wan", load)?;
    let run = |task, output: &str| -> Result<Tensors> {
        let outputs = model.run(task, &request(case, &model, task, json!({}))?)?;
        Ok([(output.to_owned(), outputs.tensor(output)?)].into())
    };
    match case.task.as_str() {
        "text_encode" => encode_text(case, &model),
        "dit_forward" => run("forward", "velocity"),
        "encode_clip" => run("encode_clip", "embeds"),
        "vae_encode" => run("encode_video", "latents"),
        "vae_decode" => {
            let (latents, mut options) = (case.input("latents")?, json!({}));
            case.settings.apply_rest(&mut options);
            let chunks: Option<Vec<usize>> =
                serde_json::from_value(params["chunks"].clone()).context("`chunks` must be a list of counts")?;
            Ok([("video".into(), decode(&model, &options, latents, &chunks.unwrap_or(latents.shape()[..1].to_vec()))?)]
                .into())
        }
        "generate" | "stream" => sample(case, &model),
        other => bail!("unknown task `{other}`"),
    }
}

/// `options`, then the case's params and inputs, then the settings.
fn request(case: &Case, model: &Model, task: &str, mut options: Json) -> Result<Options> {
    for (name, value) in
        case.params.as_object().into_iter().flatten().filter(|(name, _)| !OWN_PARAMS.contains(&name.as_str()))
    {
        options[name] = value.clone();
    }
    case.settings.apply(&model.describe()?["schema"]["tasks"][task]["options"], &mut options);
    case.settings.apply_rest(&mut options);
    Ok(case
        .inputs
        .iter()
        .try_fold(Options::new(&options)?, |options, (name, tensor)| options.with_tensor(name, tensor.clone()))?)
}

fn encode_text(case: &Case, model: &Model) -> Result<Tensors> {
    let (mut tensors, mut options) = (Tensors::new(), json!({}));
    case.settings.apply_rest(&mut options);
    for (index, prompt) in case.params["prompts"].as_array().context("the case has no `prompts`")?.iter().enumerate() {
        options["prompt"] = prompt.clone();
        let outputs = model.run("encode_text", &Options::new(&options)?)?;
        for name in ["ids", "embeds"] {
            tensors.insert(format!("{name}.{index}"), outputs.tensor(name)?);
        }
    }
    Ok(tensors)
}

fn sample(case: &Case, model: &Model) -> Result<Tensors> {
    // A case's absent params are neutral, and not the checkpoint's released settings.
    let (description, mut neutral) = (model.describe()?, json!({"guidance_scale": 1}));
    // The exceptions are those whose default is the checkpoint's own, and guidance.
    let kept = ["timestep_shift", "boundary_ratio", "negative_prompt", "guidance_scale", "guidance_scale_2"];
    let released = description["defaults"][&case.task].as_object().into_iter().flat_map(|defaults| defaults.keys());
    for name in released.filter(|name| !kept.contains(&name.as_str())) {
        neutral[name] = description["schema"]["tasks"][&case.task]["options"][name]["default"].clone();
    }
    // A case gives its steps in one of two ways.
    if case.params["denoising_step_list"].is_null() {
        neutral["denoising_step_list"] = json!([]);
    } else {
        neutral["sampling_steps"] = Json::Null;
    }
    let (mut sampler, mut blocks) =
        (model.sampler(&case.task, &request(case, model, &case.task, neutral)?)?, Vec::new());
    ensure!(!sampler.describe()?["total_latent_frames"].is_null(), "inputs.safetensors has no `noise`");
    let mut probes: BTreeMap<&str, Vec<Tensor>> = BTreeMap::new();
    loop {
        let done = sampler.advance()?.done;
        blocks.push(sampler.read("latents")?);
        for (name, value) in probes_of(case, &mut sampler)? {
            probes.entry(name).or_default().push(value);
        }
        if done {
            break;
        }
    }
    let mut tensors = Tensors::from([("latents".into(), Tensor::join(&blocks))]);
    probes.get_mut("block_embeds").into_iter().for_each(|blocks| pad_to_longest(blocks));
    tensors.extend(probes.into_iter().map(|(name, blocks)| (format!("probe.{name}"), Tensor::join(&blocks))));
    if case.params["decode"] == true {
        let chunks: Vec<usize> = blocks.iter().map(|block| block.shape()[0]).collect();
        tensors.insert("video".into(), decode(model, &json!({}), &tensors["latents"], &chunks)?);
    }
    Ok(tensors)
}

/// The intermediate values of the block that a stream with live input or mixed prompts has just finished.
fn probes_of(case: &Case, sampler: &mut Sampler) -> Result<Vec<(&'static str, Tensor)>> {
    let mut probes = Vec::new();
    if let Some(strength) = sampler.describe()?["strength"].as_f64() {
        probes.push(("strengths", Tensor::floats(&[1], vec![strength as f32])));
        probes.push(("video_latents", sampler.read("video_latents")?));
    }
    if case.task == "stream" && case.inputs.contains_key("control_video") {
        probes.push(("control", sampler.read("control")?));
    }
    if ["prompt_weights", "transition_blocks"].iter().any(|name| !case.params[name].is_null()) {
        probes.push(("block_embeds", sampler.read("prompt_embeds")?));
    }
    Ok(probes)
}

/// Makes each `[tokens, width]` a `[1, most tokens, width]`, with rows of zeros.
fn pad_to_longest(embeddings: &mut [Tensor]) {
    let tokens = embeddings.iter().map(|rows| rows.shape()[0]).max().unwrap_or(0);
    for rows in embeddings {
        let (width, mut values) = (rows.shape()[1], rows.values().to_vec());
        values.resize(tokens * width, 0.0);
        *rows = Tensor::floats(&[1, tokens, width], values);
    }
}

fn decode(model: &Model, options: &Json, latents: &Tensor, chunks: &[usize]) -> Result<Tensor> {
    let frames = latents.shape()[0];
    ensure!(
        frames > 0 && chunks.iter().sum::<usize>() == frames,
        "`chunks` do not add up to the {frames} latent frames"
    );
    let (mut decoder, mut pictures, mut done) = (model.decoder(&Options::new(options)?)?, Vec::new(), 0);
    for count in chunks {
        decoder.push(&latents.rows(done..done + count).view())?;
        pictures.extend(decoder.take(abi::FORMAT_RGB32F)?.map(|taken| taken.planar()));
        done += count;
    }
    Ok(Tensor::join(&pictures))
}
