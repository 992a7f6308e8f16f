//! The tasks of the `hunyuan` cases.

use crate::{Case, Tensors};
use anyhow::{Context, Result, bail};
use rillet_rs::{Model, Options, Sampler, Tensor};
use serde_json::{Value as Json, json};

/// The keys of a request that are for the replay, and not for the model.
const OWN_KEYS: [&str; 6] = ["images", "image_sizes", "decode", "start", "timestep", "timestep_r"];

struct Replay<'a> {
    case: &'a Case,
    model: Model,
}

pub fn replay(case: &Case) -> Result<Tensors> {
    let (replay, params) = (Replay { model: case.load("hunyuan", json!({"parts": []}))?, case }, &case.params);
    let requests = || params["requests"].as_array().context("the case has no `requests`");
    let outputs = |results: Options, names: &[(&str, &str)]| {
        names.iter().map(|(to, from)| Ok((to.to_string(), results.tensor(from)?))).collect()
    };
    match case.task.as_str() {
        "sequence" => Ok(requests()?
            .iter()
            .enumerate()
            .map(|(index, request)| replay.sequence(index, request))
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .flatten()
            .collect()),
        "batch" => replay.batch(requests()?),
        "generate" => replay.generate(),
        "forward" => {
            let sigmas = ["timestep", "timestep_r"].map(|name| params[name].as_f64().unwrap_or(0.0) / 1000.0);
            let mut sampler = replay.sampler("image", params, json!({"sigmas": sigmas}), "", Some("latents"))?;
            Ok([("velocity".into(), finished(&mut sampler, "velocities")?)].into())
        }
        "text_logits" => {
            let forced = case.input("continuation")?.integers();
            let extra = json!({"forced_tokens": forced, "max_new_tokens": forced.len() + 1, "keep_logits": true, "do_sample": false});
            Ok([("logits".into(), finished(&mut replay.sampler("text", params, extra, "", None)?, "logits")?)].into())
        }
        "text_generate" => Ok([(
            "tokens".into(),
            finished(&mut replay.sampler("text", params, json!({"do_sample": false}), "", None)?, "tokens")?,
        )]
        .into()),
        "preprocess" => outputs(
            replay.run("prepare_image", &[("image", "image")])?,
            &["vae_pixels", "vit_patches", "vit_grid"].map(|name| (name, name)),
        ),
        "vision" => outputs(replay.run("embed_image", &[("image", "image")])?, &[("embedding", "embedding")]),
        "vae_encode" => {
            outputs(replay.run("encode_image", &[("pixels", "pixels"), ("noise", "noise")])?, &[("latents", "latent")])
        }
        "vae_decode" => outputs(replay.run("decode_latent", &[("latent", "latents")])?, &[("image", "pixels")]),
        other => bail!("unknown task `{other}`"),
    }
}

fn finished(sampler: &mut Sampler, output: &str) -> Result<Tensor> {
    while !sampler.step()?.done {}
    Ok(sampler.read(output)?)
}

impl Replay<'_> {
    /// A case says all that it has, so none of the release's own settings apply. The publisher's code reads control tokens
    /// in every text.
    fn options(&self, task: &str, params: &Json, extra: Json) -> Result<Options> {
        let mut members = json!({"system_prompt": "", "bot_task": "image", "allow_control_tokens": true});
        let given = [params, &extra].into_iter().filter_map(Json::as_object).flatten();
        given
            .filter(|(name, value)| {
                !value.is_null() && (!OWN_KEYS.contains(&name.as_str()) || extra.get(name).is_some())
            })
            .for_each(|(name, value)| members[name] = value.clone());
        self.case.settings.apply(&self.model.describe()?["schema"]["tasks"][task]["options"], &mut members);
        self.case.settings.apply_rest(&mut members);
        Ok(Options::new(&members)?)
    }

    /// `prefix` is before the name of each of the request's inputs.
    fn sampler(&self, task: &str, params: &Json, extra: Json, prefix: &str, noise: Option<&str>) -> Result<Sampler> {
        let (mut options, input) =
            (self.options(task, params, extra)?, |name: &str| self.case.input(&format!("{prefix}{name}")).cloned());
        for index in 0..params["images"].as_u64().unwrap_or(0) {
            let item = Options::new(&json!({}))?.with_tensor("image", input(&format!("image.{index}"))?)?;
            options =
                options.with_item("items", item.with_tensor("noise", input(&format!("image_noise.{index}"))?)?)?;
        }
        if let Some(name) = noise {
            options = options.with_tensor("noise", input(name)?)?;
        }
        Ok(self.model.sampler(task, &options)?)
    }

    /// Each input is an option's name and the case's.
    fn run(&self, task: &str, inputs: &[(&str, &str)]) -> Result<Options> {
        let mut members = self.case.params.clone();
        self.case.settings.apply_rest(&mut members);
        let with_input = |options: Options, (name, input): &(&str, &str)| {
            anyhow::Ok(options.with_tensor(name, self.case.input(input)?.clone())?)
        };
        Ok(self.model.run(task, &inputs.iter().try_fold(Options::new(&members)?, with_input)?)?)
    }

    fn sequence(&self, index: usize, request: &Json) -> Result<Tensors> {
        let sizes: Vec<Json> = request["image_sizes"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|size| json!({"height": size[0], "width": size[1]}))
            .collect();
        let results = self.model.run("sequence", &self.options("sequence", request, json!({"image_sizes": sizes}))?)?;
        let found = ["tokens", "positions", "spans", "size"]
            .into_iter()
            .filter_map(|name| Some((format!("{index}.{name}"), results.tensor(name).ok()?)));
        Ok(found.filter(|(_, tensor)| tensor.shape()[0] > 0).collect())
    }

    fn generate(&self) -> Result<Tensors> {
        let latent = finished(&mut self.sampler("image", &self.case.params, json!({}), "", Some("noise"))?, "latent")?;
        let mut tensors = Tensors::from([("latents".into(), latent.clone())]);
        if self.case.params["decode"] == true {
            let decoded = self.model.run("decode_latent", &Options::new(&json!({}))?.with_tensor("latent", latent)?)?;
            tensors.insert("image".into(), decoded.tensor("pixels")?);
        }
        Ok(tensors)
    }

    fn batch(&self, requests: &[Json]) -> Result<Tensors> {
        let (mut running, mut tensors, mut tick) = (Vec::new(), Tensors::new(), 0);
        while tensors.len() < requests.len() {
            for (index, request) in
                requests.iter().enumerate().filter(|(_, request)| request["start"].as_u64().unwrap_or(0) == tick)
            {
                running.push((index, self.sampler("image", request, json!({}), &format!("{index}."), Some("noise"))?));
            }
            let steps = Sampler::step_batch(running.iter_mut().map(|(_, sampler)| sampler))?;
            for ((index, mut sampler), step) in std::mem::take(&mut running).into_iter().zip(steps) {
                if step?.done {
                    tensors.insert(format!("{index}.latents"), sampler.read("latent")?);
                } else {
                    running.push((index, sampler));
                }
            }
            tick += 1;
        }
        Ok(tensors)
    }
}
