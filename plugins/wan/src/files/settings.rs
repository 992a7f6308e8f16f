//! LongLive's YAML configs.

use rillet_sdk::{Context, Map, Result, Source, Value, abi, bail, ensure, error, unknown_name};
use serde_json::{Value as Json, json};
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::Path;

const SECTIONS: [&str; 6] = ["model_kwargs", "data", "inference", "checkpoints", "logging", "adapter"];
/// Keys, by their start, that choose how the publishers' program does its work and not what it makes.
const WITHOUT_EFFECT: [&str; 19] = [
    "model_name",
    "streaming_vae",
    "async_vae",
    "vae_device",
    "merge_lora",
    "sp_size",
    "dp_size",
    "torch_compile",
    "model_quant",
    "kv_quant",
    "output_folder",
    "save_",
    "inference_iter",
    "profile",
    "rank",
    "type",
    "dropout",
    "dtype",
    "verbose",
];
const VAE_TYPES: [(&str, Option<&str>); 3] =
    [("wan", None), ("mg_lightvae", Some("MG-LightVAE.pth")), ("mg_lightvae_v2", Some("MG-LightVAE_v2.pth"))];
/// What a config sets. The default is no config.
#[derive(Default)]
pub struct Settings {
    path: String,
    load: Map,
    /// Replaces the preset's.
    pub(super) stream: Option<Map>,
    pub(super) prompts: Map,
    pub(super) latent_frames: Option<usize>,
    pub(super) latent_size: Option<[usize; 2]>,
    pub(super) videos_per_prompt: Option<i64>,
}

/// A config, and which of its keys have been asked for.
struct Document {
    root: Json,
    known: RefCell<BTreeSet<&'static str>>,
}

impl Document {
    /// A key in one of these sections, or else at the top.
    fn get(&self, sections: &[&str], key: &'static str) -> Option<&Json> {
        self.known.borrow_mut().insert(key);
        sections.iter().map(|section| &self.root[section][key]).chain([&self.root[key]]).find(|value| !value.is_null())
    }

    fn flag(&self, sections: &[&str], key: &'static str) -> Result<Option<bool>> {
        // The publishers' reader follows YAML 1.1, in which these words are booleans.
        let read = |value: &Json| match value.as_str().map_or(value.to_string(), str::to_lowercase).as_str() {
            "true" | "yes" | "on" | "1" => Ok(true),
            "false" | "no" | "off" | "0" => Ok(false),
            _ => bail!(BadFile, "`{key}` is {value}; it must be true or false"),
        };
        self.get(sections, key).map(read).transpose()
    }

    fn count(&self, sections: &[&str], key: &'static str) -> Result<Option<usize>> {
        self.get(sections, key).map(|value| positive(key, value)).transpose()
    }

    fn unknown_keys(&self) -> Vec<&str> {
        let keys_of = |map| Json::as_object(map).into_iter().flat_map(|map| map.keys().map(String::as_str));
        let keys = SECTIONS.iter().flat_map(|section| keys_of(&self.root[section])).chain(keys_of(&self.root));
        let understood = |key: &str| {
            SECTIONS.contains(&key)
                || self.known.borrow().contains(key)
                || WITHOUT_EFFECT.iter().any(|start| key.starts_with(start))
        };
        keys.filter(|key| !understood(key)).collect()
    }
}

fn positive(key: &str, value: &Json) -> Result<usize> {
    let count = value.as_u64().filter(|count| (1..1 << 32).contains(count));
    count
        .map(|count| count as usize)
        .ok_or_else(|| error!(BadFile, "`{key}` has {value}, which is not a whole number above 0"))
}

impl Settings {
    pub fn read(context: &Context, source: &Source, path: &str) -> Result<Self> {
        let text = source.text(path)?;
        let warn = |message: &str| context.warn(&format!("{path}: {message}"));
        Self::parse(&text, context.wants_fp8(abi::FP8_LINEARS), &warn)
            .map(|settings| Self { path: path.to_owned(), ..settings })
            .map_err(|error| error.within(path))
    }

    fn parse(text: &str, fp8: bool, warn: &dyn Fn(&str)) -> Result<Self> {
        let invalid = |error: serde_yaml_ng::Error| error!(BadFile, "it is not valid YAML: {error}");
        let mut yaml: serde_yaml_ng::Value = serde_yaml_ng::from_str(text).map_err(invalid)?;
        yaml.apply_merge().map_err(invalid)?;
        let root = serde_json::to_value(yaml)
            .ok()
            .filter(Json::is_object)
            .ok_or_else(|| error!(BadFile, "it is not a YAML map of settings"))?;
        let document = Document { root, known: RefCell::default() };
        refuse_unsupported(&document)?;
        if document.flag(&["inference", "model_kwargs"], "fp8_quant")? == Some(true) && !fp8 {
            warn("`fp8_quant` takes effect only with the precision fp8");
        }

        let shape =
            document.get(&["data"], "image_or_video_shape").map(|shape| match shape.as_array().map(Vec::as_slice) {
                Some([_, frames, _, height, width]) => {
                    [frames, height, width].into_iter().map(|side| positive("image_or_video_shape", side)).collect()
                }
                _ => bail!(
                    BadFile,
                    "`image_or_video_shape` is {shape}; it must be [batch, frames, channels, height, width]"
                ),
            });
        let shape: Option<Vec<usize>> = shape.transpose()?;
        let switches = document.get(&["data"], "switch_frame_indices").map(frame_list).transpose()?;
        let settings = Self {
            path: String::new(),
            load: load_options(&document)?,
            stream: Some(stream_options(&document)?),
            prompts: Map::new()
                .with("path", document.get(&["data"], "data_path").cloned())
                .with("chunks_per_shot", document.get(&["data"], "chunks_per_shot").cloned())
                .with("i2v", document.flag(&["data", "inference"], "i2v")?)
                .with("switch_frame_indices", switches),
            latent_frames: document
                .count(&["data", "inference"], "num_output_frames")?
                .or(shape.as_ref().map(|shape| shape[0])),
            latent_size: shape.map(|shape| [shape[1], shape[2]]),
            videos_per_prompt: document.count(&["logging", "inference"], "num_samples")?.map(|count| count as i64),
        };
        let unknown = document.unknown_keys();
        if !unknown.is_empty() {
            warn(&format!("these keys are not used: {}", unknown.join(", ")));
        }
        Ok(settings)
    }

    /// The given options, with the config's where they are silent.
    pub fn load_options(&self, source: &Source, given: &Map) -> Result<Map> {
        // A config's paths start from the publishers' checkout, so a file of the same name in the folder will do.
        let find = |path: &str| match Path::new(path).file_name().and_then(|name| source.find(name.to_str()?)) {
            _ if source.has(path) || Path::new(path).exists() => Ok(path.to_owned()),
            Some(found) => Ok(found.to_owned()),
            None => bail!(NotFound, "{} names {path}, which is neither there nor in the model's folder", self.path),
        };
        let mut options = given.clone();
        for (name, value) in self.load.0.iter().filter(|(name, _)| given.get(name).is_none()) {
            let mut value = value.clone();
            value.visit_leaves(&mut |leaf| {
                if let Value::String(path) = leaf { find(path).map(|found| *path = found) } else { Ok(()) }
            })?;
            options.set(name, value);
        }
        if self.stream.is_some() {
            options.set("released_lora", false);
        }
        Ok(options)
    }
}

fn refuse_unsupported(document: &Document) -> Result<()> {
    let anywhere = &["inference", "model_kwargs"];
    for key in ["model_quant", "kv_quant"] {
        ensure!(
            document.flag(anywhere, key)? != Some(true),
            Unsupported,
            "`{key}` asks for NVFP4; use the BF16 release and its config"
        );
    }

    let method = document.get(anywhere, "rope_method");
    ensure!(method.is_none_or(|method| method == "linear"), Unsupported, "`rope_method` must be linear");
    ensure!(document.get(anywhere, "original_seq_len").is_none(), Unsupported, "`original_seq_len` must not be set");
    Ok(())
}

fn load_options(document: &Document) -> Result<Map> {
    let mut load = Map::new().with("use_ema", document.flag(&["checkpoints"], "use_ema")?);
    load.set("weights", document.get(&["checkpoints"], "generator_ckpt").cloned());
    let alpha = document.get(&["adapter"], "alpha");
    ensure!(alpha.is_none_or(Json::is_number), BadFile, "the adapter's `alpha` must be a number");
    if let Some(file) = document.get(&["checkpoints"], "lora_ckpt").filter(|_| !document.root["adapter"].is_null()) {
        load.set("config_lora", json!({"file": file, "alpha": alpha}));
    }
    if let Some(name) = document.get(&["inference"], "vae_type").map(|name| name.as_str().unwrap_or_default()) {
        let known = VAE_TYPES.iter().find(|(known, _)| *known == name);
        load.set("vae_file", known.ok_or_else(|| unknown_name("`vae_type`", name, VAE_TYPES.map(|(name, _)| name)))?.1);
    }
    Ok(load)
}

fn stream_options(document: &Document) -> Result<Map> {
    let anywhere = &["inference", "model_kwargs"];
    let mut stream = Map::new();
    for key in [
        "timestep_shift",
        "sink_size",
        "sampling_steps",
        "guidance_scale",
        "negative_prompt",
        "multi_shot_rope_offset",
        "scene_cut_prefix",
        "context_noise",
    ] {
        stream.set(key, document.get(anywhere, key).cloned());
    }
    for key in ["multi_shot_sink", "shot_clean_recache", "independent_first_frame", "warp_denoising_step"] {
        stream.set(key, document.flag(anywhere, key)?);
    }
    stream.set("seed", document.get(&["logging"], "seed").cloned());
    let t_scale = document.get(anywhere, "t_scale");
    stream.set("t_scale", document.get(&["inference"], "inference_t_scale").or(t_scale).cloned());
    let relative = [document.flag(anywhere, "use_relative_rope")?, document.flag(anywhere, "use_infinite_attention")?];
    stream.set("use_relative_rope", relative.contains(&Some(true)));

    let (steps, global_sink) = (document.get(anywhere, "denoising_step_list"), document.flag(anywhere, "global_sink")?);
    let first_version = steps.filter(|_| stream.get("sampling_steps").is_none());
    let block = document
        .count(&["model_kwargs", "inference"], "num_frame_per_block")?
        .unwrap_or(if first_version.is_some() { 3 } else { 8 });
    // Upstream's -1 is not unlimited.
    let window = document.get(anywhere, "local_attn_size").filter(|window| **window != -1).cloned();
    stream.set("local_attn_size", window.unwrap_or(json!(if first_version.is_some() { 21 } else { 3 * block })));
    stream.set("num_frame_per_block", block);
    if let Some(steps) = first_version {
        stream.set("sample_solver", "renoise");
        stream.set("scene_cut_prefix", "");
        stream.set("recache", if global_sink == Some(true) { "keep_sink" } else { "all" });
        // As a count, an even list leaves `sampling_steps` free to override it.
        let count = steps.as_array().map_or(0, Vec::len);
        let even = count > 0
            && (0..count).all(|step| steps[step].as_f64() == Some(1000.0 * (count - step) as f64 / count as f64));
        if even { stream.set("sampling_steps", count) } else { stream.set("denoising_step_list", steps.clone()) }
    }
    stream.0.retain(|_, value| !matches!(value, Value::Null));
    Ok(stream)
}

/// `40, 80`, a lone number, or a list.
fn frame_list(value: &Json) -> Result<Vec<usize>> {
    let text = value.as_str().map_or(value.to_string(), str::to_owned);
    let numbers = text.split([',', ' ', '[', ']']).filter(|piece| !piece.is_empty()).map(str::parse);
    numbers
        .collect::<Result<_, _>>()
        .map_err(|_| error!(BadFile, "`switch_frame_indices` is {value}; it must be whole numbers with commas between"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::files::Preset;

    fn parse(text: &str) -> (Settings, Vec<String>) {
        let warnings = RefCell::new(Vec::new());
        (
            Settings::parse(text, false, &|message| warnings.borrow_mut().push(message.to_owned())).unwrap(),
            warnings.take(),
        )
    }

    #[test]
    fn sections_win_over_the_top_level() {
        let (settings, warnings) = parse(
            "model_kwargs: {local_attn_size: -1, sink_size: 2, num_frame_per_block: 4, t_scale: 2, timestep_shift: 3}
sampling_steps: 9
inference_t_scale: 0.5
inference: {sampling_steps: 2, sink_size: 4, multi_shot_sink: yes, vae_type: mg_lightvae, sinc_size: 1}
data: {image_or_video_shape: [1, 16, 48, 22, 40]}
checkpoints: {lora_ckpt: a.pt}",
        );
        let expected = json!({"local_attn_size": 12, "sink_size": 4, "num_frame_per_block": 4, "t_scale": 0.5, "timestep_shift": 3,
            "sampling_steps": 2, "multi_shot_sink": true, "use_relative_rope": false});
        assert_eq!(settings.stream.as_ref().unwrap().to_json(), expected);
        assert_eq!(
            (settings.load.text("vae_file"), settings.load.map("config_lora").is_none()),
            (Some("MG-LightVAE.pth"), true)
        );
        let (size, description) = settings.describe(Preset::Wan, true, 16, None);
        assert_eq!(
            (size, description.int("pixel_frames"), description.text("default_task")),
            ([352, 640], Some(61), Some("stream"))
        );
        assert_eq!(warnings, ["these keys are not used: sinc_size"]);
    }

    #[test]
    fn reads_a_config_of_the_first_version() {
        let (settings, warnings) = parse(
            "denoising_step_list: [1000, 700]
global_sink: true
switch_frame_indices: 40, 80
num_output_frames: 120
lora_ckpt: models/lora.pt
adapter: {type: lora, rank: 4, alpha: 8}
model_kwargs: {local_attn_size: 12, use_infinite_attention: true}",
        );
        let expected = json!({"denoising_step_list": [1000, 700], "sample_solver": "renoise", "recache": "keep_sink", "scene_cut_prefix": "",
            "local_attn_size": 12, "num_frame_per_block": 3, "use_relative_rope": true});
        assert_eq!(settings.stream.unwrap().to_json(), expected);
        assert_eq!(settings.load.to_json()["config_lora"], json!({"file": "models/lora.pt", "alpha": 8}));
        assert_eq!(
            (&settings.prompts.to_json()["switch_frame_indices"], settings.latent_frames),
            (&json!([40, 80]), Some(120))
        );
        assert!(warnings.is_empty());
    }

    #[test]
    fn refuses_what_it_cannot_follow() {
        for (text, cause) in [
            ("kv_quant: true", "NVFP4"),
            ("rope_method: yarn", "linear"),
            ("i2v: maybe", "`i2v`"),
            ("- 1", "map"),
            ("a: [", "YAML"),
        ] {
            assert!(Settings::parse(text, false, &|_| ()).err().unwrap().message.contains(cause), "{text}");
        }
    }
}
