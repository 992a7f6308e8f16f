//! The benchmark of images and text. `docs/performance.md` says what each stage includes.

use super::{Arguments, Stage, Timer};
use crate::console::plain;
use crate::setup::Session;
use anyhow::Result;
use rillet_rs::{Model, Options, Sampler, abi};
use serde_json::{Value as Json, json};

macro_rules! files {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../../tests/golden/bagel/checkpoints/full-bagel-7b-mot/", $name)))),*] };
}

const FILES: [(&str, &str); 3] = files!("recipe.json", "files/config.json", "files/tokenizer.json");
const WARM_UP: usize = 2;
/// Tokens of each reply to a sample.
const TOKENS: usize = 16;
const BATCH: usize = 16;

pub fn measure(session: &Session, arguments: &Arguments) -> Result<Json> {
    let folder = tempfile::tempdir()?;
    std::fs::create_dir(folder.path().join("files"))?;
    FILES.iter().try_for_each(|(name, text)| std::fs::write(folder.path().join(name), text))?;
    let (model, timer) =
        (session.open(arguments.model.as_deref().unwrap_or(folder.path()))?, Timer::new(session, arguments));
    let (description, [width, height]) = (model.describe()?, arguments.size.unwrap_or([1024; 2]));
    let request = |task: &str, mut options: Json| {
        // A digit is always one token.
        options["prompt"] =
            (0..arguments.prompt_tokens).map(|index| char::from(b'0' + (index % 10) as u8)).collect::<String>().into();
        session.settings.apply(&description["schema"]["tasks"][task]["options"], &mut options);
        options
    };
    let mut image = request(
        "image",
        json!({"width": width, "height": height, "steps": WARM_UP + timer.samples + 1, "cfg_img_scale": 1, "cfg_interval": [0, 1]}),
    );
    let text = request("text", json!({"max_tokens": TOKENS * (WARM_UP + timer.samples)}));
    session.settings.apply_rest(&mut image);

    let mut stages = json!({});
    for stage in arguments.stages(&[Stage::Text, Stage::Batch, Stage::Denoise, Stage::Decode])? {
        stages[stage.name()] = match stage {
            Stage::Text => write(&timer, &model, &text, 1)?,
            Stage::Batch => write(&timer, &model, &text, BATCH)?,
            Stage::Denoise => {
                let mut sampler = model.sampler("image", &Options::new(&image)?)?;
                timer.time("denoising", WARM_UP, (1, "steps"), || Ok(sampler.step().and_then(|_| sampler.wait())?))?
            }
            _ => {
                let latents = model.sampler("image", &Options::new(&image)?)?.read("latents")?;
                let mut decoder = model.decoder(&Options::new(&json!({}))?)?;
                timer.time("decoding", WARM_UP, (1, "pictures"), || {
                    Ok(decoder.push(&latents.view()).and_then(|()| decoder.take(abi::FORMAT_RGB8).map(drop))?)
                })?
            }
        };
    }
    let precision = &description["options"]["precision"];
    Ok(json!({
        "work": format!("{width}x{height} with two branches, and text alone and in a batch of {BATCH}, {}", plain(precision)),
        "width": width, "height": height, "precision": precision, "prompt_tokens": arguments.prompt_tokens, "stages": stages,
    }))
}

fn write(timer: &Timer, model: &Model, options: &Json, replies: usize) -> Result<Json> {
    let start = |seed: usize| {
        let mut options = options.clone();
        options["seed"] = seed.into();
        model.sampler("text", &Options::new(&options)?)
    };
    let mut samplers: Vec<Sampler> = (0..replies).map(start).collect::<Result<_, _>>()?;
    timer.time("writing", WARM_UP, (TOKENS * replies, "tokens"), || {
        for _ in 0..TOKENS {
            for (step, sampler) in Sampler::step_batch(&mut samplers)?.into_iter().zip(&mut samplers) {
                sampler.read("text")?;
                if step?.done {
                    sampler.reset()?;
                }
            }
        }
        Ok(())
    })
}
