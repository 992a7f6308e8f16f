//! Finding a model's files in the Wan, LongLive and diffusers layouts, and checking that they belong together.

mod names;
mod network;
mod presets;
mod prompts;
mod settings;

pub use network::{NetworkFile, open_network};
pub use presets::Preset;
pub use prompts::read_prompts;
pub use settings::Settings;

use crate::vae::{self, Statistics, VaeFile};
use rillet_nn::Surveyed;
use rillet_nn::umt5::Umt5;
use rillet_sdk::{Context, Map, Result, Source, ensure, error};
use std::path::Path;

const TEXT_ENCODERS: [&str; 3] =
    ["models_t5_umt5-xxl-enc-bf16.pth", "text_encoder/model.safetensors.index.json", "text_encoder/model.safetensors"];
const TOKENIZERS: [&str; 3] = ["umt5-xxl/tokenizer.json", "tokenizer/tokenizer.json", "tokenizer.json"];
const VAES: [&str; 4] = [
    "Wan2.2_VAE.pth",
    "Wan2.1_VAE.pth",
    "vae/diffusion_pytorch_model.safetensors.index.json",
    "vae/diffusion_pytorch_model.safetensors",
];
const USUAL_TEXT_LEN: usize = 512;

pub fn is_wan(source: &Source, options: &Map) -> bool {
    let class_is_wan = |file: &str| {
        let json = source.find(file).and_then(|path| source.json(path).ok());
        json.is_some_and(|json| json["_class_name"].as_str().is_some_and(|class| class.starts_with("Wan")))
    };
    let holds_network = |path: &str| {
        let marks = ["time_projection.1.weight", "condition_embedder.time_proj.weight"];
        source
            .weights(path)
            .is_ok_and(|file| file.tensors.keys().any(|name| marks.iter().any(|mark| name.ends_with(mark))))
    };
    network::STREAMING_FILES.iter().chain(&VAES[..2]).chain(&TEXT_ENCODERS[..1]).any(|name| source.find(name).is_some())
        || ["model_index.json", "config.json"].into_iter().any(class_is_wan)
        || options.text("weights").is_some_and(holds_network)
}

/// The file that `option` names, else the first of `usual` that the folder has.
fn locate<'a>(source: &'a Source, options: &'a Map, option: &str, usual: &[&str]) -> Result<&'a str> {
    let found = options.text(option).or_else(|| usual.iter().find_map(|name| source.find(name)));
    found.ok_or_else(|| {
        error!(NotFound, "the model's folder has no {}; add one, or set the option `{option}`", usual.join(" or "))
    })
}

/// A file beside `path`, if there is one.
fn sibling(source: &Source, path: &str, name: &str) -> Option<String> {
    let sibling = Path::new(path).with_file_name(name).to_string_lossy().into_owned();
    let exists = if source.has(path) { source.has(&sibling) } else { Path::new(&sibling).exists() };
    exists.then_some(sibling)
}

pub fn open_text_encoder(
    context: &Context,
    source: &Source,
    options: &Map,
    network: Option<&NetworkFile>,
) -> Result<Surveyed<Umt5>> {
    let path = locate(source, options, "text_encoder_file", &TEXT_ENCODERS)?;
    let tokenizer = source.tokenizer(locate(source, options, "tokenizer_file", &TOKENIZERS)?)?;
    let encoder =
        Umt5::open(source.weights(path)?, tokenizer, network.map_or(USUAL_TEXT_LEN, |file| file.config.text_len))?;
    if let Some(NetworkFile { checkpoint, config, .. }) = network {
        let (gives, takes) = (encoder.width, config.text_width);
        ensure!(
            gives == takes,
            BadFile,
            "{path} gives text of width {gives}, but {} takes {takes}",
            checkpoint.file.path
        );
    }
    Ok(Surveyed { bytes: encoder.survey(context)?.bytes, file: encoder, path: path.to_owned() })
}

/// A folder may hold both of Wan's VAEs; the one for the network's channels comes first.
fn usual_vaes(network: Option<&NetworkFile>) -> [&'static str; 4] {
    let mut names = VAES;
    if network.is_some_and(|file| file.config.out_channels == 16) {
        names.swap(0, 1);
    }
    names
}

fn open_vae(source: &Source, path: &str, network: Option<&NetworkFile>) -> Result<VaeFile> {
    let config =
        sibling(source, path, "config.json").map(|config| source.json(&config)).transpose()?.unwrap_or_default();
    let numbers = |key: &str| serde_json::from_value::<Vec<f32>>(config[key].clone()).ok();
    let statistics = numbers("latents_mean").zip(numbers("latents_std")).map(|(mean, std)| Statistics { mean, std });
    let file = VaeFile::open(source.weights(path)?, statistics)?;
    if let Some(NetworkFile { checkpoint, config, .. }) = network {
        let (has, makes) = (file.shape.channels, config.out_channels);
        ensure!(
            has == makes,
            BadFile,
            "{path} is a VAE for latents of {has} channels, but {} makes {makes}",
            checkpoint.file.path
        );
    }
    Ok(file)
}

pub fn open_decoder(
    context: &Context,
    source: &Source,
    options: &Map,
    network: Option<&NetworkFile>,
) -> Result<Surveyed<VaeFile>> {
    let path = locate(source, options, "vae_file", &usual_vaes(network))?;
    let file = open_vae(source, path, network)?;
    let survey = file.checkpoint.survey(context, |loader| vae::Decoder::load(loader, &file))?;
    file.checkpoint.report_unused(context, &survey, VaeFile::is_not_for_decoding);
    Ok(Surveyed { bytes: survey.bytes, file, path: path.to_owned() })
}

/// The publishers only decode with a light VAE, so the folder's own comes before `vae_file`.
pub fn open_encoder(
    context: &Context,
    source: &Source,
    options: &Map,
    network: Option<&NetworkFile>,
) -> Result<Surveyed<VaeFile>> {
    let usual = usual_vaes(network);
    let path = usual
        .iter()
        .find_map(|name| source.find(name))
        .map_or_else(|| locate(source, options, "vae_file", &usual), Ok)?;
    let file = open_vae(source, path, network)?;
    let survey = file.checkpoint.survey(context, |loader| vae::Encoder::load(loader, &file))?;
    Ok(Surveyed { bytes: survey.bytes, file, path: path.to_owned() })
}

/// The shift that a diffusers folder's scheduler has.
pub fn scheduler_shift(source: &Source) -> Result<Option<f64>> {
    let config = source.find("scheduler/scheduler_config.json").map(|path| source.json(path)).transpose()?;
    Ok(config.and_then(|config| config["flow_shift"].as_f64()))
}
