//! Finding a model's files in the Wan, LongLive and diffusers layouts, and checking that they belong together.

mod defaults;
mod names;
mod network;
mod places;
mod presets;
mod prompts;
mod settings;

pub use network::{NetworkFile, open_network};
pub use presets::Preset;
pub use prompts::read_prompts;
pub use settings::Settings;

use crate::vae::{self, Statistics, VaeFile};
use places::{NETWORK, Role, STREAMING_FILES, TEXT_ENCODER, TOKENIZER, VAE_2_1, VAE_2_2};
use rillet_nn::Surveyed;
use rillet_nn::umt5::Umt5;
use rillet_sdk::{Context, Map, Result, Source, ensure};

const USUAL_TEXT_LEN: usize = 512;
/// Of the weight files in an unknown folder.
const MOST_TRIED: usize = 8;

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
    let released = STREAMING_FILES.iter().chain(&VAE_2_2.usual[..2]).chain(&TEXT_ENCODER.usual[..1]);
    // Other families' networks are made of the same parts, but lie in no folder with Wan's VAE.
    let has_vae = || [VAE_2_1, VAE_2_2].iter().any(|role| !role.repackaged(source).is_empty());
    released.into_iter().any(|name| source.find(name).is_some())
        || ["model_index.json", "config.json"].into_iter().any(class_is_wan)
        || options.text("weights").is_some_and(holds_network)
        || (has_vae() && NETWORK.repackaged(source).into_iter().take(MOST_TRIED).any(holds_network))
}

pub fn open_text_encoder(
    context: &Context,
    source: &Source,
    options: &Map,
    network: Option<&NetworkFile>,
) -> Result<Surveyed<Umt5>> {
    let path = TEXT_ENCODER.locate(source, options)?;
    let tokenizer = source.tokenizer(TOKENIZER.locate(source, options)?)?;
    let encoder =
        Umt5::open(source.weights(path)?, tokenizer, network.map_or(USUAL_TEXT_LEN, |file| file.config.text_len))?;
    if let Some(NetworkFile { checkpoint, config, .. }) = network {
        encoder.check_width(config.text_width, &checkpoint.file.path)?;
    }
    Ok(Surveyed { bytes: encoder.survey(context)?.bytes, file: encoder, path: path.to_owned() })
}

fn vae_role(network: Option<&NetworkFile>) -> Role {
    if network.is_some_and(|file| file.config.out_channels == 16) { VAE_2_1 } else { VAE_2_2 }
}

fn open_vae(source: &Source, path: &str, network: Option<&NetworkFile>) -> Result<VaeFile> {
    let config =
        source.settings_beside(path, "config.json").map(|config| source.json(&config)).transpose()?.unwrap_or_default();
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
    let path = vae_role(network).locate(source, options)?;
    let file = open_vae(source, path, network)?;
    let survey = file.checkpoint.survey(context, |loader| vae::Decoder::load(loader, &file))?;
    file.checkpoint.report_unused(context, &survey.names, VaeFile::is_not_for_decoding);
    Ok(Surveyed { bytes: survey.bytes, file, path: path.to_owned() })
}

/// The publishers only decode with a light VAE, so the folder's own comes before `vae_file`.
pub fn open_encoder(
    context: &Context,
    source: &Source,
    options: &Map,
    network: Option<&NetworkFile>,
) -> Result<Surveyed<VaeFile>> {
    let (role, none) = (vae_role(network), Map::new());
    let path = role.locate(source, &none).or_else(|_| role.locate(source, options))?;
    let file = open_vae(source, path, network)?;
    let survey = file.checkpoint.survey(context, |loader| vae::Encoder::load(loader, &file))?;
    Ok(Surveyed { bytes: survey.bytes, file, path: path.to_owned() })
}

/// The shift that a diffusers folder's scheduler has.
pub fn scheduler_shift(source: &Source) -> Result<Option<f64>> {
    let config = source.find("scheduler/scheduler_config.json").map(|path| source.json(path)).transpose()?;
    Ok(config.and_then(|config| config["flow_shift"].as_f64()))
}
