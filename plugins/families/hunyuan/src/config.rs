//! `config.json` and `generation_config.json`.

use rillet_nn::image_io::LatentSpace;
use rillet_nn::{ConfigSection, MoeConfig, QkNormRope, SiglipConfig, WeightBits, releases};
use rillet_sdk::abi::Divisible;
use rillet_sdk::{Map, Release, Result, Source, Span, ensure, error, unknown_name};
use serde_json::{Value as Json, json};

const FILE: &str = "config.json";
pub const SETTINGS_FILE: &str = "generation_config.json";
const MAX_LAYERS: usize = 1024;
/// Limits of the sizes that decide how much memory a given image takes, before any tensor's shape is checked.
const MAX_PATCH: usize = 64;
const MAX_PATCHES: usize = 1 << 14;
const MAX_LATENT_CHANNELS: usize = 1024;

/// The flags that every release has. Another value would be another architecture.
const FIXED_FLAGS: [(&str, bool); 10] = [
    ("use_qk_norm", true),
    ("use_mixed_mlp_moe", true),
    ("norm_topk_prob", true),
    ("attention_bias", false),
    ("mlp_bias", false),
    ("use_cla", false),
    ("use_mla", false),
    ("moe_drop_tokens", false),
    ("group_limited_greedy", false),
    ("tie_word_embeddings", false),
];

/// The keys of `generation_config.json` that are read.
const SETTINGS: [&str; 11] = [
    "sequence_template",
    "use_system_prompt",
    "bot_task",
    "drop_think",
    "diff_infer_steps",
    "diff_guidance_scale",
    "flow_shift",
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
];

pub struct Config {
    pub width: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub head_size: usize,
    pub vocabulary: usize,
    pub epsilon: f32,
    pub theta: f64,
    pub max_positions: usize,
    /// For each layer, its routed experts, and the width of its shared MLP as a number of experts.
    pub layers: Vec<(MoeConfig, usize)>,
    pub distilled: bool,
    pub mean_flow: bool,
    /// Whether sequences have the words of a conversation.
    pub instruct: bool,
    pub base_size: usize,
    /// The channels between the latent and the transformer.
    pub patch_width: usize,
    pub vae: VaeConfig,
    pub vision: VisionConfig,
    settings: Json,
}

pub struct VaeConfig {
    pub space: LatentSpace,
    /// The channels of each level, from the pixels on.
    pub widths: Vec<usize>,
    pub blocks: usize,
    pub tile_pixels: usize,
    pub scaling: f64,
}

#[derive(Clone, Copy)]
pub struct VisionConfig {
    pub tower: SiglipConfig,
    pub patch: usize,
    /// The side of the position table, in patches.
    pub side: usize,
    /// The ViT tokens that each image takes, with padding.
    pub tokens: usize,
}

fn require(ConfigSection(file, json): &ConfigSection, key: &str, only: Json) -> Result<()> {
    ensure!(
        json[key].is_null() || json[key] == only,
        Unsupported,
        "{file}: `{key}` is {}; it must be {only}",
        json[key]
    );
    Ok(())
}

/// A list of sizes; or one size, which stands for `count` of it.
fn sizes(ConfigSection(file, json): &ConfigSection, key: &str, count: usize) -> Result<Vec<usize>> {
    let items = json[key].as_array().cloned().unwrap_or_else(|| vec![json[key].clone(); count]);
    items.iter().map(|item| ConfigSection(file, &json!({key: item})).size(key)).collect()
}

/// `generation_config.json`, under the caller's own settings.
fn read_settings(source: &Source, given: Option<&Map>) -> Result<Json> {
    let mut settings = if source.has(SETTINGS_FILE) { source.json(SETTINGS_FILE)? } else { json!({}) };
    ensure!(settings.is_object(), BadFile, "{SETTINGS_FILE} must be a JSON object");
    for (key, value) in given.iter().flat_map(|given| &given.0) {
        if !SETTINGS.contains(&key.as_str()) {
            return Err(unknown_name("key", key, SETTINGS).within("option `generation_config`"));
        }
        settings[key] = value.to_json();
    }
    Ok(settings)
}

impl Config {
    pub fn read(source: &Source, options: &Map, bits: WeightBits) -> Result<Self> {
        let (json, settings) = (source.json(FILE)?, read_settings(source, options.map("generation_config"))?);
        let main = ConfigSection(FILE, &json);
        FIXED_FLAGS.iter().try_for_each(|(key, only)| require(&main, key, json!(only)))?;
        [
            ("hidden_act", json!("silu")),
            ("moe_layer_num_skipped", json!(0)),
            ("patch_size", json!(1)),
            ("img_proj_type", json!("unet")),
        ]
        .into_iter()
        .try_for_each(|(key, only)| require(&main, key, only))?;
        let (width, heads, key_heads) =
            (main.size("hidden_size")?, main.size("num_attention_heads")?, main.size("num_key_value_heads")?);
        let head_size = main.size_or("attention_head_dim", Some(width / heads))?;
        ensure!(
            heads.is_multiple_of(key_heads) && QkNormRope::supports_head_size(head_size),
            Unsupported,
            "{FILE}: {heads} and {key_heads} heads of {head_size}; the second must divide the first, and a head be a power of two from 16 to 512"
        );
        let (vae, base_size) = (
            VaeConfig::read(&ConfigSection("config.json's `vae`", &json["vae"]))?,
            main.size_or("image_base_size", Some(1024))?,
        );
        ensure!(
            base_size.is_multiple_of(16 * vae.space.downsample),
            BadFile,
            "{FILE}: `image_base_size` must be a multiple of {}",
            16 * vae.space.downsample
        );
        Ok(Self {
            width,
            heads,
            key_heads,
            head_size,
            vocabulary: main.size("vocab_size")?,
            epsilon: main.number("rms_norm_eps", Some(1e-5))? as f32,
            theta: main.number("rope_theta", Some(1e4))?,
            max_positions: main.size("max_position_embeddings")?,
            layers: read_layers(&main, width, bits)?,
            distilled: json["cfg_distilled"] == true,
            mean_flow: json["use_meanflow"] == true,
            instruct: ConfigSection(SETTINGS_FILE, &settings).choice("sequence_template", &["pretrain", "instruct"])?
                == "instruct",
            base_size,
            patch_width: main.size_or("patch_embed_hidden_dim", Some(1024))?,
            vae,
            vision: VisionConfig::read(&json)?,
            settings,
        })
    }

    /// The settings that change results and are in no tensor's shape. Saved state holds their digest, so these names
    /// and values must not change.
    pub fn contents(&self) -> Json {
        let (Self { vae, vision, .. }, tower) = (self, self.vision.tower);
        let layers: Vec<_> =
            self.layers.iter().map(|(mixture, shared)| [mixture.experts, mixture.top_k, *shared]).collect();
        json!({
            "heads": self.heads, "key_heads": self.key_heads, "eps": self.epsilon, "rope_theta": self.theta, "layers": layers,
            "distilled": self.distilled, "mean_flow": self.mean_flow, "instruct": self.instruct, "base_size": self.base_size,
            "vae": {"widths": vae.widths, "blocks": vae.blocks, "tile_pixels": vae.tile_pixels, "scaling": vae.scaling},
            "vision": {"heads": tower.heads, "layers": tower.layers, "eps": tower.epsilon, "patch": vision.patch, "rows": vision.tokens},
        })
    }

    /// The release's name. All three have the same files, so only their settings tell them apart.
    pub fn release(&self) -> Option<String> {
        let repository = match (self.instruct, self.distilled) {
            (false, false) => "tencent/HunyuanImage-3.0",
            (true, false) => "tencent/HunyuanImage-3.0-Instruct",
            (true, true) => "tencent/HunyuanImage-3.0-Instruct-Distil",
            (false, true) => return None,
        };
        Release::of_repository(&releases::<crate::Hunyuan>(), repository).map(|row| row.name.clone())
    }

    /// The layers, the key heads and the head size.
    pub fn layout(&self) -> [usize; 3] {
        [self.layers.len(), self.key_heads, self.head_size]
    }

    pub fn divisible(&self) -> Divisible {
        let least =
            |count: fn(&MoeConfig) -> usize| self.layers.iter().map(|(mixture, _)| count(mixture)).min().unwrap_or(0);
        let branches = if self.distilled { 1 } else { 2 };
        Divisible {
            heads: self.heads,
            key_heads: self.key_heads,
            tensor_ranks: least(|mixture| mixture.intermediate / mixture.unit()),
            branches,
            usual_branches: branches,
            experts: least(|mixture| mixture.experts),
            splits_weights: 1,
            prefers_tensor_ranks: 1,
            ..Divisible::default()
        }
    }

    /// The release's own values of each task's options.
    pub fn defaults(&self) -> Map {
        let copy = |options: &Map, keys: &[&str]| {
            keys.iter().fold(options.clone(), |options, key| options.with(key, self.settings[key].clone()))
        };
        let request = copy(&Map::new(), &["use_system_prompt", "drop_think"]);
        let text = copy(&request, &["do_sample", "temperature", "top_k", "top_p"]);
        let guided = |options: Map| options.with("guidance_scale", self.settings["diff_guidance_scale"].clone());
        let reasoning =
            self.settings["bot_task"].as_str().filter(|task| ["think", "recaption", "think_recaption"].contains(task));
        let image = guided(copy(&text, &["flow_shift"]))
            .with("steps", self.settings["diff_infer_steps"].clone())
            .with("bot_task", reasoning);
        Map::new().with("image", image).with("text", text).with("sequence", guided(request))
    }
}

fn read_layers(main: &ConfigSection, width: usize, bits: WeightBits) -> Result<Vec<(MoeConfig, usize)>> {
    let count = main.size("num_hidden_layers")?;
    ensure!(count <= MAX_LAYERS, Unsupported, "{FILE}: {count} layers; the most is {MAX_LAYERS}");
    let each = |key| {
        let sizes = sizes(main, key, count)?;
        ensure!(sizes.len() >= count, BadFile, "{FILE}: `{key}` has {} entries for {count} layers", sizes.len());
        Ok(sizes)
    };
    let (experts, chosen, hidden, shared) =
        (each("num_experts")?, each("moe_topk")?, each("moe_intermediate_size")?, each("num_shared_expert")?);
    let layer = |index: usize| {
        let mixture = MoeConfig {
            experts: experts[index],
            top_k: chosen[index],
            width,
            intermediate: hidden[index],
            bits,
            local_experts: Span { start: 0, count: experts[index] },
        };
        mixture.check().map(|()| (mixture, shared[index])).map_err(|error| error.within(FILE))
    };
    (0..count).map(layer).collect()
}

impl VaeConfig {
    fn read(vae: &ConfigSection) -> Result<Self> {
        require(vae, "ffactor_temporal", json!(4)).and(require(vae, "shift_factor", Json::Null))?;
        ["downsample_match_channel", "upsample_match_channel"]
            .iter()
            .try_for_each(|key| require(vae, key, json!(true)))?;
        let (widths, downsample) = (sizes(vae, "block_out_channels", 1)?, vae.size("ffactor_spatial")?);
        let fits = (3..=5).contains(&widths.len()) && downsample == 1 << (widths.len() - 1);
        ensure!(
            fits,
            Unsupported,
            "{}: {} levels do not make an `ffactor_spatial` of {downsample}, which must be 4, 8 or 16",
            vae.0,
            widths.len()
        );
        Ok(Self {
            space: LatentSpace { channels: vae.size_up_to("latent_channels", None, MAX_LATENT_CHANNELS)?, downsample },
            widths,
            blocks: vae.size("layers_per_block")?,
            tile_pixels: vae.size_or("sample_size", Some(384))?,
            scaling: vae.number("scaling_factor", None)?,
        })
    }
}

impl VisionConfig {
    fn read(json: &Json) -> Result<Self> {
        let (vit, aligner) = (
            ConfigSection("config.json's `vit`", &json["vit"]),
            ConfigSection("config.json's `vit_aligner`", &json["vit_aligner"]),
        );
        require(&aligner, "projector_type", json!("mlp_gelu")).and(require(&aligner, "depth", json!(2)))?;
        let side = Some(vit.size("num_patches")?).filter(|count| count.isqrt().pow(2) == *count).map(usize::isqrt);
        Ok(Self {
            tower: SiglipConfig::read(&vit)?,
            patch: vit.size_up_to("patch_size", Some(16), MAX_PATCH)?,
            side: side.ok_or_else(|| error!(BadFile, "{}: `num_patches` must be a square", vit.0))?,
            tokens: ConfigSection("config.json's `vit_processor`", &json["vit_processor"]).size_up_to(
                "max_num_patches",
                None,
                MAX_PATCHES,
            )?,
        })
    }
}
