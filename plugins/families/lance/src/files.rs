//! Where a model's files are. The repository has a folder for each transformer, with its config and tokenizer, and keeps the
//! VAE and the vision encoder beside those folders.

use rillet_nn::read_config;
use rillet_sdk::{Map, Result, Source, bail, error, with_slashes};
use std::path::Path;

pub const LLM_CONFIG: &str = "llm_config.json";
pub const VAE: &str = "Wan2.2_VAE.pth";
pub const VIT: &str = "Qwen2.5-VL-ViT/vit.safetensors";
/// The folders of the transformer for images, and of the one for videos.
const FOLDERS: [&str; 2] = ["Lance_3B", "Lance_3B_Video"];
const NETWORKS: [&str; 3] = ["model.safetensors", "model.safetensors.index.json", "ema.safetensors"];

/// The path of the file `name` in the folder of `path`.
pub fn beside(path: &str, name: &str) -> String {
    with_slashes(Path::new(path).with_file_name(name))
}

/// The path of a file that belongs with a transformer: beside it, or else at the top of the model's folder.
pub fn companion(source: &Source, network: &str, name: &str) -> String {
    source.settings_beside(network, name).unwrap_or_else(|| name.to_owned())
}

/// Each transformer that has a config beside it.
fn listed_networks(source: &Source) -> Vec<String> {
    let configs = source.files.iter().filter(|file| Path::new(file).ends_with(LLM_CONFIG));
    configs
        .filter_map(|config| NETWORKS.iter().map(|name| beside(config, name)).find(|path| source.has(path)))
        .collect()
}

pub fn is_lance(source: &Source, options: &Map) -> bool {
    let is_bagel = |path: &str| read_config(source, path).is_ok_and(|config| config["model_type"] == "bagel");
    let is_network = |network: &String| {
        let config = read_config(source, &beside(network, LLM_CONFIG));
        config.is_ok_and(|config| {
            config["vision_config"].is_object() || config["rope_scaling"]["mrope_section"].is_array()
        }) && !is_bagel(&beside(network, "config.json"))
    };
    let mut networks = listed_networks(source).into_iter().chain(options.text("weights").map(str::to_owned));
    !is_bagel("config.json") && networks.any(|network| is_network(&network))
}

/// The one transformer, or the one for images and then the one for videos.
pub fn networks(source: &Source, options: &Map) -> Result<Vec<String>> {
    if let Some(given) = options.text("weights") {
        return Ok(vec![given.to_owned()]);
    }
    let found = listed_networks(source);
    let in_folder =
        |folder| found.iter().find(|path| Path::new(path).parent().is_some_and(|own| own.ends_with(folder)));
    match (found.len(), FOLDERS.map(in_folder)) {
        (0, _) => bail!(NotFound, "the model's folder has no {} with {LLM_CONFIG} beside it", NETWORKS[0]),
        (1, _) => Ok(found),
        (2, [Some(image), Some(video)]) => Ok(vec![image.clone(), video.clone()]),
        _ => bail!(
            InvalidArgument,
            "the model's folder holds several networks: {}; choose one with `weights`",
            found.join(", ")
        ),
    }
}

/// A file that the transformers share: the one that `option` names, or `usual` in the model's folder or in the one above.
pub fn shared(source: &Source, options: &Map, option: &str, usual: &str) -> Result<String> {
    if let Some(path) = options.text(option).map_or_else(|| source.find_one(&[usual]), |given| Ok(Some(given)))? {
        return Ok(path.to_owned());
    }
    let above = format!("../{usual}");
    // A packed model holds its own copy under that path.
    let is_there =
        if source.is_packed() { source.weights(&above).is_ok() } else { source.folder().join(&above).is_file() };
    is_there
        .then_some(above)
        .ok_or_else(|| error!(NotFound, "{usual} is neither in the model's folder nor beside it; give `{option}`"))
}
