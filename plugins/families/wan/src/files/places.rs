//! Where each part's file is: under its released name, or repackaged under a name that tells which part it is. Two files that
//! could both be a part are an error.

use super::experts::Expert;
use super::release;
use super::vace::holds_vace;
use rillet_nn::taehv::TaehvFile;
use rillet_nn::wan_vae::VaeFile;
use rillet_sdk::{Map, Result, Source, WeightFile, bail, with_slashes};
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

const WEIGHT_ENDINGS: [&str; 5] = [".safetensors", ".sft", ".gguf", ".pt", ".pth"];
const INDEX_ENDING: &str = ".index.json";
/// The folders in which publishers and ComfyUI keep one part of a model.
const PART_FOLDERS: [&str; 14] = [
    "transformer",
    "transformer_2",
    "high_noise_model",
    "low_noise_model",
    "image_encoder",
    "clip_vision",
    "diffusion_models",
    "unet",
    "text_encoder",
    "text_encoders",
    "vae",
    "tokenizer",
    "umt5-xxl",
    "google",
];
/// Words in the path of a file that is some other part than the network.
const OTHER_PARTS: [&str; 6] = ["vae", "t5", "text_encoder", "image_encoder", "adapter", "clip"];
/// An error lists no more files than this.
const MOST_LISTED: usize = 6;

fn file_name(path: &str) -> &str {
    path.rsplit(std::path::is_separator).next().unwrap_or(path)
}

/// The folder of the model that a file is part of.
pub fn model_folder(path: &str) -> &Path {
    let is_part_folder = |folder: &&Path| PART_FOLDERS.iter().any(|name| folder.ends_with(name));
    Path::new(path).ancestors().skip(1).find(|folder| !is_part_folder(folder)).unwrap_or(Path::new(""))
}

/// The path of `name` in the folder above that of `path`.
pub fn above(path: &str, name: &str) -> String {
    let folder = Path::new(path).parent().and_then(Path::parent).unwrap_or(Path::new(".."));
    with_slashes(folder.join(name))
}

/// Whether the network lies in one of ComfyUI's folders, where unrelated networks are side by side.
pub fn is_comfyui(network: &str) -> bool {
    ["diffusion_models", "unet"].iter().any(|folder| Path::new(network).starts_with(folder))
}

/// The weight files whose lower-case path `suits`. A set of shards is listed once: by its index, or else by its first
/// shard.
fn weight_files(source: &Source, suits: impl Fn(&str) -> bool) -> Vec<&str> {
    let files = || source.files.iter().map(String::as_str).filter(|file| suits(&file.to_lowercase()));
    let is_weights = |path: &str| WEIGHT_ENDINGS.iter().any(|ending| path.ends_with(ending));
    let (mut sets, mut indexed) = (BTreeMap::new(), BTreeSet::new());
    for (index, whole) in files().filter_map(|file| Some((file, file.strip_suffix(INDEX_ENDING)?))) {
        let listing = source.json(index).unwrap_or_default();
        let shards = listing["weight_map"].as_object().into_iter().flat_map(|map| map.values());
        indexed.extend(shards.filter_map(|shard| Some(Path::new(index).with_file_name(shard.as_str()?))));
        sets.extend(is_weights(whole).then_some((whole.to_owned(), index)));
    }
    for file in files().filter(|file| is_weights(file) && !indexed.contains(Path::new(file))) {
        let whole = file
            .rsplit_once("-of-")
            .and_then(|(start, end)| Some(format!("{}.{}", start.rsplit_once('-')?.0, end.rsplit_once('.')?.1)));
        sets.entry(whole.unwrap_or(file.to_owned())).or_insert(file);
    }
    sets.into_values().collect()
}

/// Of several files, keeps those that pass, unless none does.
fn prefer(files: &mut Vec<&str>, passes: impl Fn(&str) -> bool) {
    let passed: Vec<&str> =
        if files.len() > 1 { files.iter().copied().filter(|file| passes(file)).collect() } else { Vec::new() };
    if !passed.is_empty() {
        *files = passed;
    }
}

/// Keeps the files of the innermost model folder that holds `companion`, if that has any.
pub fn prefer_near(files: &mut Vec<&str>, companion: Option<&str>) {
    let depth = |file: &str| {
        let folder = model_folder(file);
        companion.filter(|path| Path::new(path).starts_with(folder)).map(|_| folder.components().count())
    };
    let deepest = files.iter().filter_map(|file| depth(file)).max();
    prefer(files, |file| depth(file) == deepest);
}

fn only<'a>(files: &[&'a str], part: &str, usual: &str, option: &str) -> Result<&'a str> {
    let label =
        |file: &&str| match release::by_path(file, None).filter(|row| option == "weights" && !release::is_base(row)) {
            Some(row) => format!("{file} ({})", row.name),
            None => (*file).to_owned(),
        };
    match files {
        [] => {
            bail!(NotFound, "the model's folder has no {part}, such as {usual}; add one, or set the option `{option}`")
        }
        [file] => Ok(file),
        _ => bail!(
            InvalidArgument,
            "the model's folder has more than one {part}: {}; choose with the option `{option}`",
            files.iter().take(MOST_LISTED).map(label).collect::<Vec<_>>().join(" and ")
        ),
    }
}

pub fn holds_network(file: &WeightFile) -> bool {
    let marks = ["time_projection.1.weight", "condition_embedder.time_proj.weight"];
    file.tensors.keys().any(|name| marks.iter().any(|mark| name.ends_with(mark)))
}

/// The files that could be the network, judged by their paths alone.
pub fn possible_networks(source: &Source) -> Vec<&str> {
    weight_files(source, |path| {
        let is_lora = path.contains("lora") && !path.contains("merged");
        release::by_published_name(path).is_some() || !(is_lora || OTHER_PARTS.iter().any(|word| path.contains(word)))
    })
}

pub fn text_encoders(source: &Source) -> Vec<&str> {
    weight_files(source, |path| path.contains("umt5") || path.contains("text_encoder/"))
}

/// The VAE files, without the light ones and TAEHV, which are used only on request.
pub fn full_vaes(source: &Source) -> Vec<&str> {
    weight_files(source, |path| {
        path.contains("vae") && !["lightvae", "taew2", "taehv"].iter().any(|word| path.contains(word))
    })
}

/// A streaming release is only a network, so its users put it with the Wan download whose network it replaces.
fn replacement_of_base<'a>(source: &Source, networks: &[&'a str]) -> Option<&'a str> {
    let is_base = |file: &&str| file_name(file).starts_with("diffusion_pytorch_model");
    let (bases, others): (Vec<&str>, Vec<&str>) = networks.iter().copied().partition(is_base);
    let (&[base], &[other]) = (&bases[..], &others[..]) else { return None };
    let has_own_encoder = model_folder(other) != model_folder(base)
        && text_encoders(source).iter().any(|encoder| model_folder(encoder) == model_folder(other));
    let replaces = release::by_path(other, None).is_some_and(|row| row.refused.is_none() && !release::is_base(row));
    (replaces && !has_own_encoder).then_some(other)
}

pub fn network<'a>(source: &'a Source, options: &'a Map) -> Result<&'a str> {
    if let Some(path) = options.text("weights") {
        return Ok(path);
    }
    let mut files = possible_networks(source);
    let is_other_part = |file: WeightFile| TaehvFile::is_in(&file) || (holds_vace(&file) && !holds_network(&file));
    files.retain(|file| {
        let is_named_so = ["tae", "vace"].iter().any(|word| file.to_lowercase().contains(word));
        let is_chosen =
            ["vae_file", "vae_encoder_file", "vace_file"].iter().any(|name| options.text(name) == Some(file));
        !((is_named_so || is_chosen) && source.weights(file).is_ok_and(is_other_part))
    });
    prefer(&mut files, |file| release::by_path(file, None).is_none_or(|row| !row.training));
    // A damaged file counts if its name is a release's, so that the error is not hidden by another network.
    prefer(&mut files, |file| {
        source.weights(file).map_or_else(|_| release::by_path(file, None).is_some(), |weights| holds_network(&weights))
    });
    // A low-noise expert is found from its high-noise one.
    let is_low =
        |file: &str| Expert::by_name(file) == Some(Expert::Low) || options.text("low_noise_file") == Some(file);
    if files.iter().any(|file| Expert::by_name(file) == Some(Expert::High) || file.contains("transformer/"))
        || options.get("low_noise_file").is_some()
    {
        prefer(&mut files, |file| !is_low(file));
    }
    if let [first, _, ..] = files[..] {
        let refusal =
            |file: &str| release::by_path(file, release::pipeline_of(source, file).ok()?.as_ref())?.refusal(file);
        if let Some(refusal) = refusal(first).filter(|_| files.iter().all(|file| refusal(file).is_some())) {
            return Err(refusal);
        }
    }
    let usual = "model_bf16.pt, longlive_base.pt or diffusion_pytorch_model.safetensors";
    replacement_of_base(source, &files).map_or_else(|| only(&files, "network", usual, "weights"), Ok)
}

pub fn text_encoder<'a>(source: &'a Source, options: &'a Map, network: Option<&str>) -> Result<&'a str> {
    let mut files = options.text("text_encoder_file").map_or_else(|| text_encoders(source), |path| vec![path]);
    prefer_near(&mut files, network);
    only(&files, "text encoder", "models_t5_umt5-xxl-enc-bf16.pth", "text_encoder_file")
}

pub fn image_encoder<'a>(source: &'a Source, options: &'a Map, network: &str) -> Result<&'a str> {
    let is_named_so =
        |path: &str| ["clip_vision", "open-clip", "image_encoder/"].iter().any(|word| path.contains(word));
    let mut files =
        options.text("image_encoder_file").map_or_else(|| weight_files(source, is_named_so), |path| vec![path]);
    prefer_near(&mut files, Some(network));
    // ComfyUI's folder also holds other models' image encoders.
    prefer(&mut files, |file| ["clip_vision_h", "vit-h"].iter().any(|word| file.to_lowercase().contains(word)));
    let usual = "models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth or clip_vision_h.safetensors";
    only(&files, "CLIP image encoder", usual, "image_encoder_file")
}

/// The tokenizer of the text encoder at `encoder`, or `None` if the folder has none. ComfyUI's folders also hold other
/// models' tokenizers.
pub fn tokenizer<'a>(source: &'a Source, options: &'a Map, encoder: &str) -> Result<Option<&'a str>> {
    if let Some(path) = options.text("tokenizer_file") {
        return Ok(Some(path));
    }
    let is_related = |file: &str| {
        let folder = model_folder(file);
        file.contains("umt5") || Path::new(encoder).starts_with(folder) || folder.as_os_str().is_empty()
    };
    let mut files: Vec<&str> = source.files.iter().map(String::as_str).collect();
    files.retain(|file| ["tokenizer.json", "spiece.model"].contains(&file_name(file)) && is_related(file));
    prefer_near(&mut files, Some(encoder));
    // The publishers ship both forms of one tokenizer, and run the JSON.
    prefer(&mut files, |file| file.ends_with(".json"));
    prefer(&mut files, |file| file.contains("umt5"));
    (!files.is_empty()).then(|| only(&files, "tokenizer", "tokenizer.json", "tokenizer_file")).transpose()
}

/// The folder's own VAE. `network` is the network's path, and the channels of its latents.
pub fn vae<'a>(source: &'a Source, network: Option<(&str, usize)>) -> Result<&'a str> {
    let mut files = full_vaes(source);
    prefer_near(&mut files, network.map(|(path, _)| path));
    // Qwen-Image's VAE has the tensors of Wan 2.1's.
    prefer(&mut files, |file| !file.to_lowercase().contains("qwen"));
    prefer(&mut files, |file| {
        let vae = source.weights(file).and_then(|weights| VaeFile::new(weights, None));
        vae.is_ok_and(|vae| network.is_none_or(|(_, channels)| vae.shape.channels == channels))
    });
    only(&files, "VAE", "Wan2.2_VAE.pth or Wan2.1_VAE.pth", "vae_file")
}
