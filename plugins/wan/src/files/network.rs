//! The network's file, its sizes and its adapters.

use super::{Preset, USUAL_TEXT_LEN, locate, names, sibling};
use crate::network::{Config, Network, PATCH};

use rillet_nn::{Checkpoint, Lora, Surveyed};
use rillet_sdk::{Context, Dtype, Map, Result, Source, WeightRequest, ensure, error};
use serde_json::{Value as Json, json};

const LONGLIVE_1: &str = "longlive_base.pt";
pub const STREAMING_FILES: [&str; 2] = ["model_bf16.pt", LONGLIVE_1];
const FILES: [&str; 6] = [
    STREAMING_FILES[0],
    STREAMING_FILES[1],
    "transformer/diffusion_pytorch_model.safetensors.index.json",
    "transformer/diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
];
const USUAL_HEAD_SIZE: usize = 128;
/// Beyond any network, and small enough that products of sizes cannot overflow.
const LARGEST_SIZE: u64 = 1 << 20;

pub struct NetworkFile {
    pub checkpoint: Checkpoint,
    pub config: Config,
    pub preset: Preset,
}

impl NetworkFile {
    pub fn describe(&self) -> Map {
        let Config { width, ffn_width, heads, layers, text_width, text_len, .. } = self.config;
        let adapters: Vec<&str> =
            self.checkpoint.adapters.iter().map(|lora| lora.checkpoint.file.path.as_str()).collect();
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

pub fn open_network(context: &Context, source: &Source, options: &Map) -> Result<Surveyed<NetworkFile>> {
    let path = locate(source, options, "weights", &FILES)?;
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
    checkpoint.adapters = open_adapters(context, source, options, path)?;
    let survey = checkpoint.survey(context, |loader| Network::load(loader, &config))?;
    checkpoint.report_unused(context, &survey, |_| false);
    checkpoint.adapters.iter().try_for_each(|lora| lora.check_coverage(context, &survey))?;
    let preset = guess_preset(source, path, &checkpoint, &config);
    Ok(Surveyed { file: NetworkFile { checkpoint, config, preset }, path: path.to_owned(), bytes: survey.bytes })
}

/// Nothing in the tensors tells a streaming network from a whole-clip one, but only the former's trainers nest them.
fn guess_preset(source: &Source, path: &str, checkpoint: &Checkpoint, config: &Config) -> Preset {
    let replaces_streaming = !FILES.iter().any(|name| path.ends_with(name))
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

/// Whether two adapters are one, by their names and their first tensor. Paths cannot tell, and many are called `lora.pt`.
fn is_same(context: &Context, one: &Lora, other: &Lora) -> Result<bool> {
    let first = |Lora { checkpoint, .. }: &Lora| {
        let Some((name, (shape, _))) = checkpoint.file.tensors.first_key_value() else { return Ok(Vec::new()) };
        let tensor = checkpoint.file.read(context, &WeightRequest { name, shape, ..Default::default() })?;
        context.to_host(&tensor, Dtype::F32).map(|values| values.to_vec::<u32>())
    };
    Ok(one.checkpoint.file.tensors == other.checkpoint.file.tensors && first(one)? == first(other)?)
}

/// The release's or the config's own adapter, unless the caller lists that too, and then the caller's.
fn open_adapters(context: &Context, source: &Source, options: &Map, path: &str) -> Result<Vec<Lora>> {
    let mut own = options.map("config_lora").cloned();
    if path.ends_with(LONGLIVE_1) && options.flag("released_lora") {
        own = sibling(source, path, "lora.pt").map(|file| Map::new().with("file", file));
        if own.is_none() && options.get("lora").is_none() {
            context
                .warn(&format!("{path} was released with a lora.pt that is not beside it; long videos will be poor"));
        }
    }
    let open = |lora| {
        Lora::open(source, lora, &[&["generator_lora"]], &["base_model.", "model.", "diffusion_model.", "transformer."])
    };
    let mut adapters: Vec<Lora> = options.maps("lora").map(open).collect::<Result<_>>()?;
    if let Some(own) = own.as_ref().map(open).transpose()?
        && !adapters.iter().map(|other| is_same(context, &own, other)).collect::<Result<Vec<_>>>()?.contains(&true)
    {
        adapters.insert(0, own);
    }
    Ok(adapters)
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
        for path in sibling(source, weights, "config.json").into_iter().chain(usual) {
            let json = source.json(&path)?;
            if json.get("ffn_dim").is_some() {
                return Ok(Self { path, json });
            }
        }
        Ok(Self::default())
    }

    /// The value of the first of these keys that is set.
    fn size(&self, keys: &[&str]) -> Result<Option<usize>> {
        let Some((key, value)) = keys.iter().map(|key| (key, &self.json[key])).find(|(_, value)| !value.is_null())
        else {
            return Ok(None);
        };
        let size = value.as_u64().filter(|size| (1..=LARGEST_SIZE).contains(size));
        size.map(|size| Some(size as usize))
            .ok_or_else(|| error!(BadFile, "{}: `{key}` is {value}, which is not a size", self.path))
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
