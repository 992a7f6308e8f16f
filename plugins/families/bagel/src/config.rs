//! The three config files.

use crate::rope::Rope;
use rillet_nn::image_io::LatentSpace;
use rillet_nn::{ConfigSection, GATED_RUN, QkNormRope, SiglipConfig, TokenSampler, read_config};
use rillet_sdk::abi::Divisible;
use rillet_sdk::{Result, Source, ensure, error};
use serde_json::{Value as Json, json};

/// The most pixels to a side of a patch, or of a latent point. A picture is never smaller than one token.
const LARGEST_STRIDE: usize = 64;

#[derive(Clone)]
pub struct Config {
    pub width: usize,
    pub mlp_width: usize,
    pub layers: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub vocabulary: usize,
    pub epsilon: f32,
    pub rope: Rope,
    pub max_positions: usize,
    pub latent: Option<LatentConfig>,
    pub vision: Option<VisionConfig>,
}

#[derive(Clone, Copy)]
pub struct LatentConfig {
    pub channels: usize,
    pub downsample: usize,
    /// Latent points to a token, on each side.
    pub patch: usize,
    /// The side of the position table. It is true only under `mrope`.
    pub stated_side: usize,
}

#[derive(Clone, Copy)]
pub struct VisionConfig {
    pub tower: SiglipConfig,
    pub patch: usize,
    /// Of the position tables, in patches.
    pub side: usize,
    pub exact_gelu: bool,
}

/// A file of its own wins over its copy in `config.json`.
fn part_of(source: &Source, main: &Json, name: &str) -> Result<Json> {
    let found = [read_config(source, &format!("{name}.json"))?, main[name].clone()].into_iter().find(Json::is_object);
    found.ok_or_else(|| error!(NotFound, "the model's folder has no {name}.json, and config.json has no `{name}`"))
}

impl Config {
    pub fn read(source: &Source) -> Result<Self> {
        let json = read_config(source, "config.json")?;
        let (main, llm) = (
            ConfigSection("config.json", &json),
            ConfigSection("llm_config.json", &part_of(source, &json, "llm_config")?),
        );
        llm.choice("hidden_act", &["silu"])?;
        let (width, heads, key_heads) =
            (llm.size("hidden_size")?, llm.size("num_attention_heads")?, llm.size("num_key_value_heads")?);
        let (mlp_width, vocabulary) =
            (llm.size("intermediate_size")?, llm.size("vocab_size")?.min(TokenSampler::MOST_TOKENS));
        let fits = width.is_multiple_of(heads)
            && heads.is_multiple_of(key_heads)
            && QkNormRope::takes_head_size(width / heads);
        ensure!(
            fits,
            Unsupported,
            "llm_config.json: a width of {width} with {heads} and {key_heads} heads; a head must be a power of two from 16 to 512"
        );
        ensure!(
            mlp_width.is_multiple_of(GATED_RUN),
            Unsupported,
            "llm_config.json: `intermediate_size` must be a multiple of {GATED_RUN}"
        );
        Ok(Self {
            width,
            mlp_width,
            layers: llm.size("num_hidden_layers")?,
            heads,
            key_heads,
            vocabulary,
            epsilon: llm.number("rms_norm_eps", Some(1e-6))? as f32,
            rope: Rope::read(&llm, width / heads)?,
            max_positions: llm.size_or("max_position_embeddings", Some(32768))?,
            latent: (json["visual_gen"] != false).then(|| LatentConfig::read(&main)).transpose()?,
            vision: (json["visual_und"] != false)
                .then(|| VisionConfig::read(&main, &part_of(source, &json, "vit_config")?))
                .transpose()?,
        })
    }

    /// What changes results and is in no tensor's shape. Saved state holds a digest of it, so its names and values are a format.
    pub fn contents(&self) -> Json {
        let latent = self.latent.map(|LatentConfig { channels, patch, stated_side, .. }| {
            json!({"channels": channels, "patch": patch, "side": self.rope.multimodal.then_some(stated_side)})
        });
        let vision = self.vision.map(|VisionConfig { tower, patch, side, exact_gelu }| {
            json!({"heads": tower.heads, "layers": tower.layers, "eps": tower.epsilon, "patch": patch, "side": side, "exact_gelu": exact_gelu})
        });
        json!({
            "layers": self.layers, "heads": self.heads, "key_heads": self.key_heads, "eps": self.epsilon,
            "rope": self.rope.contents(), "latent": latent, "vision": vision,
        })
    }

    /// The channels that tensor ranks take at a time. FP8 needs multiples of 16.
    pub fn mlp_unit(&self) -> usize {
        if self.mlp_width.is_multiple_of(2 * GATED_RUN) { 2 * GATED_RUN } else { GATED_RUN }
    }

    pub fn divisible(&self) -> Divisible {
        let (heads, key_heads, tensor_ranks) = (self.heads, self.key_heads, self.mlp_width / self.mlp_unit());
        Divisible {
            heads,
            key_heads,
            tensor_ranks,
            branches: 3,
            usual_branches: 2,
            splits_weights: 1,
            ..Divisible::default()
        }
    }

    pub fn head_size(&self) -> usize {
        self.width / self.heads
    }

    pub fn latent(&self) -> Result<LatentConfig> {
        self.latent.ok_or_else(|| error!(Unsupported, "this model makes no pictures: its `visual_gen` is false"))
    }

    pub fn vision(&self) -> Result<VisionConfig> {
        self.vision.ok_or_else(|| error!(Unsupported, "this model reads no pictures: its `visual_und` is false"))
    }
}

impl LatentConfig {
    fn read(main: &ConfigSection) -> Result<Self> {
        let vae = ConfigSection(main.0, &main.1["vae_config"]);
        Ok(Self {
            channels: vae.size_or("z_channels", Some(16))?,
            downsample: vae.size_up_to("downsample", Some(8), LARGEST_STRIDE)?,
            patch: main.size_up_to("latent_patch_size", Some(2), LARGEST_STRIDE)?,
            stated_side: main.size_or("max_latent_size", Some(32))?,
        })
    }

    pub fn space(self) -> LatentSpace {
        LatentSpace { channels: self.channels, downsample: self.downsample }
    }

    pub fn token_width(self) -> usize {
        self.patch * self.patch * self.channels
    }

    /// Pixels to a token, on each side.
    pub fn stride(self) -> usize {
        self.patch * self.downsample
    }
}

impl VisionConfig {
    fn read(main: &ConfigSection, json: &Json) -> Result<Self> {
        let vit = ConfigSection("vit_config.json", json);
        let tower = SiglipConfig::read(&vit)?;
        Ok(Self {
            // The publishers drop the last one.
            tower: SiglipConfig { layers: tower.layers - 1, ..tower },
            patch: vit.size_up_to("patch_size", Some(14), LARGEST_STRIDE)?,
            side: main.size_or("vit_max_num_patch_per_side", Some(70))?,
            exact_gelu: main.choice("connector_act", &["gelu_pytorch_tanh", "gelu"])? == "gelu",
        })
    }
}
