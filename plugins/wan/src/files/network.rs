//! The network's file, its sizes and its adapters.

use super::places::{LONGLIVE_1, NETWORK, STREAMING_FILES};
use super::{Preset, USUAL_TEXT_LEN, names};
use crate::network::{Config, Network, PATCH};
use rillet_nn::{Checkpoint, Lora, Section, Survey};
use rillet_sdk::{Context, Map, Result, Source, ensure};
use serde_json::{Value as Json, json};
use std::sync::Arc;

const USUAL_HEAD_SIZE: usize = 128;

#[derive(Clone)]
pub struct NetworkFile {
    pub checkpoint: Arc<Checkpoint>,
    /// The release's or the config's.
    own_adapter: Option<Lora>,
    pub config: Config,
    pub preset: Preset,
}

impl NetworkFile {
    /// With its own adapter, unless the option `lora` lists that too, and then with those.
    pub fn adapted(&self, context: &Context, source: &Source, options: &Map) -> Result<Self> {
        Ok(self.adapted_and_surveyed(context, source, options)?.0)
    }

    fn adapted_and_surveyed(&self, context: &Context, source: &Source, options: &Map) -> Result<(Self, Survey)> {
        let mut checkpoint = Checkpoint::clone(&self.checkpoint);
        checkpoint.adapters = Lora::open_all(context, source, options)?;
        // Paths cannot tell two adapters apart, and many are called `lora.pt`.
        let own = self
            .own_adapter
            .clone()
            .filter(|own| checkpoint.adapters.iter().all(|other| other.file.digest != own.file.digest));
        checkpoint.adapters.splice(0..0, own);
        let survey = checkpoint.survey(context, |loader| Network::load(loader, &self.config))?;
        checkpoint.check_adapters(context, &survey.names.iter().collect::<Vec<_>>())?;
        Ok((Self { checkpoint: checkpoint.into(), ..self.clone() }, survey))
    }

    pub fn describe(&self) -> Map {
        let Config { width, ffn_width, heads, layers, text_width, text_len, .. } = self.config;
        let adapters: Vec<&str> = self.checkpoint.adapters.iter().map(|lora| lora.file.path.as_str()).collect();
        let sizes = [
            ("width", width),
            ("ffn_width", ffn_width),
            ("heads", heads),
            ("layers", layers),
            ("text_width", text_width),
            ("text_len", text_len),
        ];
        sizes.into_iter().fold(Map::new(), |map, (name, size)| map.with(name, size)).with("lora", adapters)
    }
}

pub fn open_network(context: &Context, source: &Source, options: &Map) -> Result<NetworkFile> {
    let path = NETWORK.locate(source, options)?;
    let nests = if options.flag("use_ema") {
        ["generator_ema", "generator", "model"]
    } else {
        ["generator", "generator_ema", "model"]
    };
    let mut checkpoint = Checkpoint::new(source.weights(path)?, &[&nests], &["model.", "diffusion_model."])?;
    if let Some(key) = checkpoint.nest.strip_suffix('/') {
        context.inform(&format!("{path}: the network is the one under `{key}`"));
    }
    if checkpoint.names().any(|name| name.starts_with("condition_embedder.")) {
        checkpoint.set_alias(names::diffusers_name);
    }
    let config = read_config(&checkpoint, &ConfigFile::find(source, path)?)?;
    checkpoint.adapter_alias = Some(names::diffusers_name);
    let (preset, own_adapter) =
        (guess_preset(source, path, &checkpoint, &config), own_adapter(context, source, options, path)?);
    let plain = NetworkFile { checkpoint: checkpoint.into(), own_adapter, config, preset };
    let (file, survey) = plain.adapted_and_surveyed(context, source, options)?;
    file.checkpoint.report_unused(context, &survey.names, |_| false);
    Ok(file)
}

/// Nothing in the tensors tells a streaming network from a whole-clip one, but only the former's trainers nest them.
fn guess_preset(source: &Source, path: &str, checkpoint: &Checkpoint, config: &Config) -> Preset {
    let replaces_streaming = !NETWORK.usual.iter().any(|name| path.ends_with(name))
        && STREAMING_FILES.iter().any(|name| source.find(name).is_some());
    let streams = checkpoint.nest.starts_with("generator")
        || STREAMING_FILES.iter().any(|name| path.ends_with(name))
        || replaces_streaming;
    match config.out_channels {
        _ if !streams => Preset::Wan,
        48 => Preset::LongLive2,
        _ if path.rsplit('/').next().unwrap_or(path).to_lowercase().replace('-', "_").contains("self_forcing") => {
            Preset::SelfForcing
        }
        _ => Preset::LongLive1,
    }
}

fn own_adapter(context: &Context, source: &Source, options: &Map, path: &str) -> Result<Option<Lora>> {
    let mut own = options.map("config_lora").cloned();
    if path.ends_with(LONGLIVE_1) && options.flag("released_lora") {
        own = source.weights_beside(path, "lora.pt").map(|file| Map::new().with("file", file));
        if own.is_none() && options.get("lora").is_none() {
            context
                .warn(&format!("{path} was released with a lora.pt that is not beside it; long videos will be poor"));
        }
    }
    own.map(|own| Lora::open(context, source, &own)).transpose()
}

/// Wan's `config.json` or that of diffusers; null when the folder has neither.
#[derive(Default)]
struct ConfigFile {
    path: String,
    json: Json,
}

impl ConfigFile {
    fn find(source: &Source, weights: &str) -> Result<Self> {
        let usual = ["transformer/config.json", "config.json"]
            .into_iter()
            .filter_map(|name| source.find(name).map(str::to_owned));
        for path in source.settings_beside(weights, "config.json").into_iter().chain(usual) {
            let json = source.json(&path)?;
            if json.get("ffn_dim").is_some() {
                return Ok(Self { path, json });
            }
        }
        Ok(Self::default())
    }

    /// The value of the first of these keys that is set.
    fn size(&self, keys: &[&str]) -> Result<Option<usize>> {
        keys.iter()
            .find(|key| !self.json[key].is_null())
            .map(|key| Section(&self.path, &self.json).size(key))
            .transpose()
    }

    fn switch(&self, key: &str) -> Option<bool> {
        self.json.get(key).map(|value| !matches!(value, Json::Null | Json::Bool(false)))
    }
}

/// What the config does not say comes from the tensors.
fn read_config(checkpoint: &Checkpoint, file: &ConfigFile) -> Result<Config> {
    let (path, json) = (&file.path, &file.json);
    let image_model = !json["image_dim"].is_null()
        || checkpoint.names().any(|name| name.contains("img_emb.") || name.contains(".k_img."));
    ensure!(
        !image_model,
        Unsupported,
        "{} has an image encoder's inputs (`image_dim`), as the 14B models do; use a 5B or 1.3B model",
        checkpoint.file.path
    );
    let patch = &json["patch_size"];
    ensure!(
        patch.is_null() || *patch == json!([1, PATCH, PATCH]),
        Unsupported,
        "{path}: `patch_size` is {patch}, not [1, 2, 2]"
    );

    let size = |keys: &[&str], otherwise: &dyn Fn() -> Result<usize>| file.size(keys)?.map_or_else(otherwise, Ok);
    let side = |name: &'static str, axis: usize| move || Ok(checkpoint.shape::<2>(name)?[axis]);
    let patches = |axis: usize| move || Ok(checkpoint.shape::<5>("patch_embedding.weight")?[axis]);
    let (heads, head_size) = (file.size(&["num_heads", "num_attention_heads"])?, file.size(&["attention_head_dim"])?);
    let width = size(&["dim"], &|| heads.zip(head_size).map_or_else(patches(0), |(heads, size)| Ok(heads * size)))?;
    let heads = heads.unwrap_or(width.div_ceil(USUAL_HEAD_SIZE));
    ensure!(
        width.is_multiple_of(2 * heads) && width / heads >= 6,
        BadFile,
        "{}: a width of {width} does not make {heads} heads",
        checkpoint.file.path
    );
    let layers = size(&["num_layers"], &|| Ok(checkpoint.count_layers("blocks.").max(1)))?;
    let in_some_block = |name: &str| (0..layers).any(|layer| checkpoint.has(&format!("blocks.{layer}.{name}")));
    let config = Config {
        width,
        heads,
        layers,
        ffn_width: size(&["ffn_dim"], &side("blocks.0.ffn.0.weight", 0))?,
        in_channels: size(&["in_dim", "in_channels"], &patches(1))?,
        out_channels: size(&["out_dim", "out_channels"], &|| {
            Ok(side("head.head.weight", 0)()?.div_ceil(PATCH * PATCH))
        })?,
        freq_width: size(&["freq_dim"], &side("time_embedding.0.weight", 1))?,
        text_width: size(&["text_dim"], &side("text_embedding.0.weight", 1))?,
        text_len: size(&["text_len"], &|| Ok(USUAL_TEXT_LEN))?,
        epsilon: json["eps"].as_f64().unwrap_or(1e-6) as f32,
        qk_norm: file
            .switch("qk_norm")
            .unwrap_or_else(|| in_some_block("self_attn.norm_q.weight") || in_some_block("self_attn.norm_k.weight")),
        cross_norm: file
            .switch("cross_attn_norm")
            .unwrap_or_else(|| in_some_block("norm3.weight") || in_some_block("norm3.bias")),
    };
    let (takes, makes) = (config.in_channels, config.out_channels);
    ensure!(
        takes >= makes,
        BadFile,
        "{}: the network takes {takes} channels, fewer than the {makes} that it makes",
        checkpoint.file.path
    );
    ensure!(config.freq_width.is_multiple_of(2), BadFile, "{}: `freq_dim` must be even", checkpoint.file.path);
    Ok(config)
}
