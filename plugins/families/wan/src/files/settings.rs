//! The settings of a YAML config. A publisher's complete file is read as their code reads it, and any other file is
//! laid over the preset.

use super::document::{Document, positive};
use rillet_sdk::{Context, Map, Result, Source, Value, bail, ensure, error, unknown_name};
use serde_json::{Value as Json, json};
use std::path::Path;

/// A config that a folder runs with.
const OWN_CONFIG: &str = "rillet.yaml";
/// How the paths in LongLive 2.0's files start, which its users are to fill in or to override.
const PLACEHOLDER: &str = "/path/to/";
const VAE_TYPES: [(&str, Option<&str>); 3] =
    [("wan", None), ("mg_lightvae", Some("MG-LightVAE.pth")), ("mg_lightvae_v2", Some("MG-LightVAE_v2.pth"))];

/// Whose code a file was written for. A whole file has every key that its publisher's inference cannot do without.
#[derive(Clone, Copy, Default, PartialEq)]
enum Dialect {
    /// Some keys, to lay over the preset.
    #[default]
    Overlay,
    LongLive2,
    LongLive1,
    /// Self-Forcing and its descendants pass their training config to inference, which reads a few of its keys.
    Training,
}

/// What a config sets. The default stands for no config.
#[derive(Default)]
pub struct Settings {
    path: String,
    dialect: Dialect,
    load: Map,
    /// Options of a stream. Those of a whole file replace the preset's.
    pub(super) sampling: Map,
    pub(super) prompts: Map,
    pub(super) latent_frames: Option<usize>,
    latent_channels: Option<usize>,
    pub(super) latent_size: Option<[usize; 2]>,
    pub(super) videos_per_prompt: Option<i64>,
    /// Whether the file leaves its network for the user to name.
    lacks_network: bool,
}

impl Dialect {
    fn of(document: &Document) -> Self {
        let has_all = |keys: &[&str]| keys.iter().all(|key| document.has(key));
        let is_causal = has_all(&["model_kwargs", "num_frame_per_block"]);
        if ["distribution_loss", "distillation_loss", "trainer"].iter().any(|key| document.has(key)) {
            Self::Training
        } else if is_causal && has_all(&["image_or_video_shape", "sampling_steps"]) {
            Self::LongLive2
        } else if is_causal && has_all(&["denoising_step_list", "generator_ckpt"]) {
            Self::LongLive1
        } else {
            Self::Overlay
        }
    }
}

impl Settings {
    /// The option `config`, over the folder's own unless that is a whole file or the option `preset` is given.
    pub fn find(context: &Context, source: &Source, given: &Map) -> Result<Self> {
        let read = |path| Self::read(context, source, path);
        let chosen = given.text("config").map(read).transpose()?;
        if !source.has(OWN_CONFIG) || given.get("preset").is_some() || chosen.as_ref().is_some_and(Self::is_whole) {
            return Ok(chosen.unwrap_or_default());
        }
        let own = read(OWN_CONFIG)?;
        Ok(match chosen {
            Some(chosen) => chosen.over(own),
            None => own,
        })
    }

    fn read(context: &Context, source: &Source, path: &str) -> Result<Self> {
        let text = source.text(path)?;
        let warn = |message: &str| context.warn(&format!("{path}: {message}"));
        Self::parse(&text, context.linear_quantization().is_some(), &warn)
            .map(|settings| Self { path: path.to_owned(), ..settings })
            .map_err(|error| error.within(path))
    }

    fn over(self, mut base: Self) -> Self {
        lay_over(&mut base.load, &self.load);
        lay_over(&mut base.sampling, &self.sampling);
        lay_over(&mut base.prompts, &self.prompts);
        Self {
            path: self.path,
            latent_frames: self.latent_frames.or(base.latent_frames),
            latent_channels: self.latent_channels.or(base.latent_channels),
            latent_size: self.latent_size.or(base.latent_size),
            videos_per_prompt: self.videos_per_prompt.or(base.videos_per_prompt),
            ..base
        }
    }

    pub fn is_whole(&self) -> bool {
        self.dialect != Dialect::Overlay
    }

    /// Whether the network's own preset decides between a stream and a whole clip.
    pub(super) fn keeps_task(&self) -> bool {
        match self.dialect {
            Dialect::Overlay => self.sampling.get("num_frame_per_block").is_none(),
            dialect => dialect == Dialect::Training,
        }
    }

    fn parse(text: &str, fp8: bool, warn: &dyn Fn(&str)) -> Result<Self> {
        let document = Document::parse(text)?;
        let dialect = Dialect::of(&document);
        refuse_unsupported(&document)?;
        if dialect == Dialect::Training {
            return Ok(Self {
                dialect,
                sampling: training_options(&document)?,
                lacks_network: true,
                ..Self::default()
            });
        }
        if document.flag("fp8_quant")? == Some(true) && !fp8 {
            warn("`fp8_quant` takes effect only with the precision fp8");
        }

        let shape = document.get("image_or_video_shape").map(|shape| match shape.as_array().map(Vec::as_slice) {
            Some([_, sides @ ..]) if sides.len() == 4 => {
                sides.iter().map(|side| positive("image_or_video_shape", side)).collect()
            }
            _ => {
                bail!(BadFile, "`image_or_video_shape` is {shape}; it must be [batch, frames, channels, height, width]")
            }
        });
        let shape: Option<Vec<usize>> = shape.transpose()?;
        let settings = Self {
            path: String::new(),
            dialect,
            load: load_options(&document, dialect)?,
            sampling: sampling_options(&document, dialect)?,
            prompts: without_nulls(
                Map::new()
                    .with("path", filled_in(&document, "data_path")?)
                    .with("chunks_per_shot", document.get("chunks_per_shot").cloned())
                    .with("i2v", document.flag("i2v")?)
                    .with("switch_frame_indices", document.get("switch_frame_indices").map(frame_list).transpose()?),
            ),
            latent_frames: document.count("num_output_frames")?.or(shape.as_ref().map(|shape| shape[0])),
            latent_channels: shape.as_ref().map(|shape| shape[1]),
            latent_size: shape.map(|shape| [shape[2], shape[3]]),
            videos_per_prompt: document.count("num_samples")?.map(|count| count as i64),
            lacks_network: document.path("generator_ckpt")?.is_some_and(is_placeholder),
        };
        let unused = document.unused_keys();
        if !unused.is_empty() {
            warn(&format!("these keys are not used: {}", unused.join(", ")));
        }
        Ok(settings)
    }

    /// A config's paths start from the publisher's checkout, so the file or folder of the model's folder that ends most alike will do.
    fn locate(&self, source: &Source, path: &str) -> Result<Option<String>> {
        if source.has(path) || Path::new(path).exists() {
            return Ok(Some(path.to_owned()));
        }
        let shared_ending = |entry: &Path| {
            entry.components().rev().zip(Path::new(path).components().rev()).take_while(|(a, b)| a == b).count()
        };
        let mut entries: Vec<&Path> = source.files.iter().flat_map(|file| Path::new(file).ancestors()).collect();
        let longest = entries.iter().map(|entry| shared_ending(entry)).max().unwrap_or(0).max(1);
        entries.retain(|entry| shared_ending(entry) == longest);
        entries.sort_by_key(|entry| (entry.components().count(), *entry));
        entries.dedup();
        match entries[..] {
            // A path that ends with all of an entry's path can mean no other.
            [first, second, ..] if first.components().count() > longest => bail!(
                InvalidArgument,
                "{} names {path}, which could be {} or {}",
                self.path,
                first.display(),
                second.display()
            ),
            _ => Ok(entries.first().map(|entry| entry.to_string_lossy().into_owned())),
        }
    }

    /// The given options, with the config's where they are silent.
    pub fn load_options(&self, source: &Source, given: &Map) -> Result<Map> {
        let mut options = given.clone();
        for (name, value) in self.load.0.iter().filter(|(name, _)| given.get(name).is_none()) {
            let mut value = value.clone();
            value.visit_leaves(&mut |leaf| {
                let Value::String(path) = leaf else { return Ok(()) };
                let lost =
                    || error!(NotFound, "{} names {path}, which is neither there nor in the model's folder", self.path);
                *path = self.locate(source, path)?.ok_or_else(lost)?;
                Ok(())
            })?;
            options.set(name, value);
        }
        if matches!(self.dialect, Dialect::LongLive1 | Dialect::LongLive2) {
            options.set("released_lora", false);
        }
        Ok(options)
    }

    /// A `data_path` that is nowhere stays as it is, and fails only a request that has no prompt of its own.
    pub fn locate_prompts(&mut self, source: &Source) {
        if let Some(Ok(Some(found))) = self.prompts.text("path").map(|path| self.locate(source, path)) {
            self.prompts.set("path", found);
        }
    }

    /// `is_wans_own` is whether the network is the whole-clip one that the folder came with.
    pub(super) fn check_network(&self, network: &str, channels: usize, is_wans_own: bool) -> Result<()> {
        let Self { path, latent_channels, lacks_network, .. } = self;
        ensure!(
            !(*lacks_network && is_wans_own),
            NotFound,
            "{path} is for a streaming network, and the model's folder has only {network}; name that network with the option `weights`"
        );
        if let Some(stated) = latent_channels.filter(|stated| *stated != channels) {
            bail!(BadFile, "{path} is for latents of {stated} channels, but {network} makes {channels}");
        }
        Ok(())
    }
}

/// A count of steps replaces a list of them, and one guidance scale serves both experts.
pub(super) fn lay_over(base: &mut Map, changes: &Map) {
    if changes.get("sampling_steps").is_some() {
        base.0.remove("denoising_step_list");
    }
    if changes.get("guidance_scale").is_some() {
        base.0.remove("guidance_scale_2");
    }
    base.0.extend(changes.0.clone());
}

fn without_nulls(mut map: Map) -> Map {
    map.0.retain(|_, value| !matches!(value, Value::Null));
    map
}

fn is_placeholder(path: &str) -> bool {
    path.starts_with(PLACEHOLDER) && !Path::new(path).exists()
}

fn filled_in<'a>(document: &'a Document, key: &'static str) -> Result<Option<&'a str>> {
    Ok(document.path(key)?.filter(|path| !is_placeholder(path)))
}

fn refuse_unsupported(document: &Document) -> Result<()> {
    for key in ["model_quant", "kv_quant"] {
        let asks = document.flag(key)? == Some(true);
        ensure!(!asks, Unsupported, "`{key}` asks for NVFP4; use the BF16 release and its config");
    }
    ensure!(
        document.get("rope_method").is_none_or(|method| method == "linear"),
        Unsupported,
        "`rope_method` must be linear"
    );
    ensure!(document.get("original_seq_len").is_none(), Unsupported, "`original_seq_len` must not be set");
    Ok(())
}

fn load_options(document: &Document, dialect: Dialect) -> Result<Map> {
    let mut load = Map::new().with("use_ema", document.flag("use_ema")?);
    load.set("weights", filled_in(document, "generator_ckpt")?);
    // The publishers' code reads `lora_ckpt` only with an `adapter`.
    let wants_lora = document.has_adapter() || dialect == Dialect::Overlay;
    if let Some(file) = wants_lora.then(|| document.path("lora_ckpt")).transpose()?.flatten() {
        let alpha = document.of_adapter("alpha");
        ensure!(alpha.is_none_or(Json::is_number), BadFile, "the adapter's `alpha` must be a number");
        ensure!(
            document.of_adapter("type").is_none_or(|kind| kind == "lora"),
            Unsupported,
            "the adapter's `type` must be lora"
        );
        load.set("config_lora", (!is_placeholder(file)).then(|| json!({"file": file, "alpha": alpha})));
    }
    if let Some(name) = document.get("vae_type").map(|name| name.as_str().unwrap_or_default()) {
        let known = VAE_TYPES.iter().find(|(known, _)| *known == name);
        load.set("vae_file", known.ok_or_else(|| unknown_name("`vae_type`", name, VAE_TYPES.map(|(name, _)| name)))?.1);
    }
    Ok(without_nulls(load))
}

/// As a count, an even list leaves `sampling_steps` free to override it.
fn renoise_options(steps: &Json) -> Map {
    let count = steps.as_array().map_or(0, Vec::len);
    let even =
        count > 0 && (0..count).all(|step| steps[step].as_f64() == Some(1000.0 * (count - step) as f64 / count as f64));
    let options = Map::new().with("sample_solver", "renoise");
    if even { options.with("sampling_steps", count) } else { options.with("denoising_step_list", steps.clone()) }
}

/// A config's `local_attn_size`, unless that is -1, which leaves the window to the publisher's code. A list gives each step of
/// training its own window, and inference takes the largest.
fn window_of(given: &Json) -> Option<Json> {
    let windows = given.as_array().and_then(|list| list.iter().map(Json::as_i64).collect::<Option<Vec<_>>>());
    Some(windows.and_then(|windows| windows.into_iter().max()).map_or(given.clone(), Json::from))
        .filter(|window| *window != -1)
}

/// What Self-Forcing's code, and LongLive 1's after it, takes from `model_kwargs` alone.
fn model_kwargs(document: &Document) -> Map {
    let get = |key| document.get_in(&["model_kwargs"], key).cloned();
    Map::new()
        .with("timestep_shift", get("timestep_shift").unwrap_or(json!(8)))
        .with("sink_size", get("sink_size"))
        // A window of -1 is the 21 frames of their cache.
        .with("local_attn_size", get("local_attn_size").as_ref().and_then(window_of).unwrap_or(json!(21)))
        .with("scene_cut_prefix", "")
}

/// Reads the few keys of a training config that inference uses. Its `guidance_scale` and `generator_ckpt` are for
/// training.
fn training_options(document: &Document) -> Result<Map> {
    let mut steps = document.get_in(&[""], "denoising_step_list").cloned().ok_or_else(|| {
        error!(
            Unsupported,
            "it is a training config with no `denoising_step_list`; give the publisher's config for inference"
        )
    })?;
    // CausVid's list ends with the clean result, which is no step.
    if let Some(steps) = steps.as_array_mut().filter(|_| document.has("distillation_loss")) {
        steps.pop_if(|last| last.as_f64() == Some(0.0));
    }
    let mut options = renoise_options(&steps)
        .with("denoising_step_list_first_chunk", document.get("denoising_step_list_first_chunk").cloned())
        .with("warp_denoising_step", document.flag("warp_denoising_step")?.unwrap_or(false))
        .with("num_frame_per_block", document.count("num_frame_per_block")?.unwrap_or(1))
        .with("independent_first_frame", document.flag("independent_first_frame")?)
        .with("context_noise", document.get("context_noise").cloned())
        .with("guidance_scale", 1.0);
    options.0.extend(model_kwargs(document).0);
    Ok(without_nulls(options))
}

fn sampling_options(document: &Document, dialect: Dialect) -> Result<Map> {
    let mut options = Map::new();
    for key in ["seed", "context_noise", "denoising_step_list_first_chunk"] {
        options.set(key, document.get(key).cloned());
    }
    for key in ["independent_first_frame", "warp_denoising_step"] {
        options.set(key, document.flag(key)?);
    }
    let (block, relative) = (document.count("num_frame_per_block")?, document.flag("use_relative_rope")?);
    options.set("num_frame_per_block", block);
    options.set("use_relative_rope", relative.max(document.flag("use_infinite_attention")?));

    let steps = (dialect == Dialect::LongLive1 || !document.has("sampling_steps"))
        .then(|| document.get("denoising_step_list"))
        .flatten();
    options.0.extend(steps.map(renoise_options).unwrap_or_default().0);
    let keeps_sink = (dialect != Dialect::LongLive2).then(|| document.flag("global_sink")).transpose()?.flatten();
    let keeps_sink = keeps_sink.or((dialect == Dialect::LongLive1).then_some(false));
    options.set("recache", keeps_sink.map(|keeps| if keeps { "keep_sink" } else { "all" }));
    if dialect == Dialect::LongLive1 {
        options.0.extend(model_kwargs(document).0);
        return Ok(without_nulls(options));
    }

    for key in [
        "timestep_shift",
        "sink_size",
        "sampling_steps",
        "guidance_scale",
        "negative_prompt",
        "multi_shot_rope_offset",
        "scene_cut_prefix",
        "strength",
    ] {
        options.0.extend(document.get(key).map(|value| (key.to_owned(), value.clone().into())));
    }
    for key in ["multi_shot_sink", "shot_clean_recache"] {
        options.set(key, document.flag(key)?);
    }
    let t_scale = document.get("t_scale");
    options.set("t_scale", document.get("inference_t_scale").or(t_scale).cloned());
    // In LongLive 2.0, a window of -1 is three blocks.
    let window = document.get("local_attn_size").and_then(window_of);
    let is_default = dialect == Dialect::LongLive2 || document.has("local_attn_size");
    options.set("local_attn_size", window.or(block.filter(|_| is_default).map(|block| json!(3 * block))));
    Ok(without_nulls(options))
}

/// Reads frame numbers written as `40, 80`, as a lone number, or as a list.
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
    use std::cell::RefCell;

    fn parse(text: &str) -> (Settings, Vec<String>) {
        let warnings = RefCell::new(Vec::new());
        (
            Settings::parse(text, false, &|message| warnings.borrow_mut().push(message.to_owned())).unwrap(),
            warnings.take(),
        )
    }

    #[test]
    fn sections_win_over_the_top_level_and_what_loses_is_reported() {
        let (settings, warnings) = parse(
            "model_kwargs: {local_attn_size: -1, sink_size: 2, num_frame_per_block: 4, t_scale: 2, timestep_shift: 3}
sampling_steps: 9
inference_t_scale: 0.5
inference: {sampling_steps: 2, sink_size: 4, multi_shot_sink: yes, vae_type: mg_lightvae, sinc_size: 1}
data: {image_or_video_shape: [1, 16, 48, 22, 40]}
checkpoints: {lora_ckpt: a.pt}",
        );
        let expected = json!({"local_attn_size": 12, "sink_size": 4, "num_frame_per_block": 4, "t_scale": 0.5, "timestep_shift": 3,
            "sampling_steps": 2, "multi_shot_sink": true});
        assert_eq!(settings.sampling.to_json(), expected);
        assert_eq!(settings.load.to_json(), json!({"vae_file": "MG-LightVAE.pth"}));
        assert_eq!((settings.latent_size, settings.latent_frames), (Some([22, 40]), Some(16)));
        let unused = "inference.sinc_size, checkpoints.lora_ckpt, sampling_steps, model_kwargs.sink_size";
        assert_eq!(warnings, [format!("these keys are not used: {unused}")]);
    }

    #[test]
    fn a_list_of_windows_gives_its_largest() {
        let window = |text: &str| parse(text).0.sampling.to_json()["local_attn_size"].clone();
        let first_version = "denoising_step_list: [1000, 700]\nnum_frame_per_block: 3\ngenerator_ckpt: a.pt\nmodel_kwargs: {local_attn_size: WINDOW}";
        let second_version =
            "inference: {sink_size: 0}\nmodel_kwargs: {num_frame_per_block: 4, local_attn_size: WINDOW}";
        for (given, expected) in [("[9, -1, 15]", [15, 15]), ("[-1, -1]", [21, 12]), ("-1", [21, 12])] {
            assert_eq!([first_version, second_version].map(|text| window(&text.replace("WINDOW", given))), expected);
        }
    }

    #[test]
    fn reads_a_config_of_the_first_version() {
        let (settings, warnings) = parse(
            "denoising_step_list: [1000, 700]
num_frame_per_block: 3
global_sink: true
switch_frame_indices: 40, 80
num_output_frames: 120
generator_ckpt: null
lora_ckpt: models/lora.pt
adapter: {type: lora, rank: 4, alpha: 8}
model_kwargs: {local_attn_size: 12, use_infinite_attention: true}",
        );
        let expected = json!({"denoising_step_list": [1000, 700], "sample_solver": "renoise", "recache": "keep_sink", "scene_cut_prefix": "",
            "local_attn_size": 12, "num_frame_per_block": 3, "use_relative_rope": true, "timestep_shift": 8});
        assert_eq!(settings.sampling.to_json(), expected);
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
            ("algorithm: {trainer: diffusion}", "training config"),
            ("lora_ckpt: a.pt\nadapter: {type: dora}", "`type`"),
            ("- 1", "map"),
            ("a: [", "YAML"),
        ] {
            assert!(Settings::parse(text, false, &|_| ()).err().unwrap().message.contains(cause), "{text}");
        }
    }
}
