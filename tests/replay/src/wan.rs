//! The tasks of the `wan` cases.

use crate::{Case, Tensors};
use anyhow::{Context, Result, bail, ensure};
use rillet_rs::{Model, Options, Tensor, abi};
use serde_json::{Value as Json, json};

/// Params that are not options of the task.
const OWN_PARAMS: [&str; 4] = ["lora", "vae_file", "decode", "chunks"];

pub fn replay(case: &Case) -> Result<Tensors> {
    let Case { params, .. } = case;
    let model = case.load(
        "wan",
        json!({"parts": [], "released_lora": false, "lora": params["lora"], "vae_file": params["vae_file"]}),
    )?;
    let run = |task, output: &str| -> Result<Tensors> {
        let outputs = model.run(task, &request(case, &model, task, json!({}))?)?;
        Ok([(output.to_owned(), outputs.tensor(output)?)].into())
    };
    match case.task.as_str() {
        "text_encode" => encode_text(case, &model),
        "dit_forward" => run("forward", "velocity"),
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
    // A diffusers folder's shift is the exception.
    let released = description["defaults"][&case.task].as_object().into_iter().flat_map(|defaults| defaults.keys());
    for name in released.filter(|name| *name != "timestep_shift") {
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
    loop {
        let done = sampler.advance()?.done;
        blocks.push(sampler.read("latents")?);
        if done {
            break;
        }
    }
    let mut tensors = Tensors::from([("latents".into(), Tensor::join(&blocks))]);
    if case.params["decode"] == true {
        let chunks: Vec<usize> = blocks.iter().map(|block| block.shape()[0]).collect();
        tensors.insert("video".into(), decode(model, &json!({}), &tensors["latents"], &chunks)?);
    }
    Ok(tensors)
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
