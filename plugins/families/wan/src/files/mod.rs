//! Finding a model's files in the Wan, LongLive and diffusers layouts, and checking that they belong together.

mod defaults;
mod document;
mod experts;
mod image_encoder;
mod names;
mod network;
mod places;
mod prompts;
mod release;
mod scheduler;
mod settings;
mod sizes;
mod vace;

pub use image_encoder::open_image_encoder;
pub use network::{NetworkFile, open_network};
pub use prompts::read_prompts;
pub use release::Preset;
pub use settings::Settings;
pub use vace::VaceFile;

use crate::autoencoder::AutoencoderFile;
use rillet_nn::CheckedFile;
use rillet_nn::umt5::{Umt5, open_tokenizer};
use rillet_sdk::{Context, Map, Result, Source, ensure};

const USUAL_TEXT_LEN: usize = 512;
/// The most weight files of an unknown folder that `claim` opens.
const MOST_TRIED: usize = 8;

/// Other families use Wan's text encoder and VAE, so a folder with only those is claimed weakly.
pub fn claim(source: &Source, options: &Map) -> u32 {
    let class_is_wan = |file: &str| {
        let json = source.find(file).and_then(|path| source.json(path).ok());
        json.is_some_and(|json| json["_class_name"].as_str().is_some_and(|class| class.starts_with("Wan")))
    };
    let holds_network = |path: &str| source.weights(path).is_ok_and(|file| places::holds_network(&file));
    // Other families' networks are made of the same parts, but lie in no folder with Wan's VAE.
    let has_vae = !places::full_vaes(source).is_empty();
    let is_network = |path: &&str| {
        release::by_published_name(path).is_some()
            || ((has_vae || release::by_path(path, None).is_some()) && holds_network(path))
    };
    let has_network = options.text("weights").is_some_and(holds_network)
        || places::possible_networks(source).iter().take(MOST_TRIED).any(is_network)
        || ["model_index.json", "config.json"].into_iter().any(class_is_wan);
    let parts = ["Wan2.2_VAE.pth", "Wan2.1_VAE.pth", "models_t5_umt5-xxl-enc-bf16.pth"];
    if has_network { 10 } else { 5 * u32::from(parts.iter().any(|name| source.find(name).is_some())) }
}

pub fn open_text_encoder(
    context: &Context,
    source: &Source,
    options: &Map,
    network: Option<&NetworkFile>,
) -> Result<CheckedFile<Umt5>> {
    let path = places::text_encoder(source, options, network.map(|file| file.checkpoint.file.path.as_str()))?;
    let weights = source.weights(path)?;
    let tokenizer = open_tokenizer(context, source, places::tokenizer(source, options, path)?, &weights)?;
    let encoder = Umt5::open(weights, tokenizer, network.map_or(USUAL_TEXT_LEN, |file| file.config.text_len))?;
    if let Some(NetworkFile { checkpoint, config, .. }) = network {
        encoder.check_width(config.text_width, &checkpoint.file.path)?;
    }
    Ok(CheckedFile { bytes: encoder.dry_run(context)?.bytes, file: encoder, path: path.to_owned() })
}

fn own_vae<'a>(source: &'a Source, network: Option<&NetworkFile>) -> Result<&'a str> {
    places::vae(source, network.map(|file| (file.checkpoint.file.path.as_str(), file.config.out_channels)))
}

fn open_vae(source: &Source, path: &str, network: Option<&NetworkFile>) -> Result<AutoencoderFile> {
    let file = AutoencoderFile::open(source, path)?;
    if let Some(NetworkFile { checkpoint, config, .. }) = network {
        let (has, makes) = (file.shape().channels, config.out_channels);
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
) -> Result<CheckedFile<AutoencoderFile>> {
    let path = options.text("vae_file").map_or_else(|| own_vae(source, network), Ok)?;
    open_vae(source, path, network)?.check_decoder(context, path)
}

/// The publishers only decode with a light VAE, so the folder's own comes before `vae_file`.
pub fn open_encoder(
    context: &Context,
    source: &Source,
    options: &Map,
    network: Option<&NetworkFile>,
) -> Result<CheckedFile<AutoencoderFile>> {
    let own = || own_vae(source, network).or_else(|error| options.text("vae_file").ok_or(error));
    let path = options.text("vae_encoder_file").map_or_else(own, Ok)?;
    open_vae(source, path, network)?.check_encoder(context, path)
}
