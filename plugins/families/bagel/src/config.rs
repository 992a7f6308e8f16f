//! `config.json`, `llm_config.json` and `vit_config.json`.

use rillet_nn::mot::{LatentConfig, MotConfig};
use rillet_nn::{ConfigSection, SiglipConfig, read_config};
use rillet_sdk::{Result, Source, error};
use serde_json::{Value as Json, json};

/// The most pixels to a side of a patch, or of a latent point. An image is never smaller than one token.
const MAX_STRIDE: usize = 64;

#[derive(Clone)]
pub struct Config {
    pub llm: MotConfig,
    pub latent: Option<LatentConfig>,
    /// The side of the latents' position table, as the config states it. It can be trusted only under multimodal RoPE.
    pub stated_side: usize,
    pub vision: Option<VisionConfig>,
}

#[derive(Clone, Copy)]
pub struct VisionConfig {
    pub tower: SiglipConfig,
    pub patch: usize,
    /// The side of the position tables, in patches.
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
        let main = ConfigSection("config.json", &json);
        let generates = json["visual_gen"] != false;
        Ok(Self {
            llm: MotConfig::read(&ConfigSection("llm_config.json", &part_of(source, &json, "llm_config")?))?,
            latent: generates.then(|| read_latent(&main)).transpose()?,
            stated_side: if generates { main.size_or("max_latent_size", Some(32))? } else { 0 },
            vision: (json["visual_und"] != false)
                .then(|| VisionConfig::read(&main, &part_of(source, &json, "vit_config")?))
                .transpose()?,
        })
    }

    /// The settings that change results and are in no tensor's shape. Saved state holds their digest, so these names
    /// and values must not change.
    pub fn contents(&self) -> Json {
        let latent = self.latent.map(|LatentConfig { channels, patch, .. }| {
            json!({"channels": channels, "patch": patch, "side": self.llm.rope.multimodal.then_some(self.stated_side)})
        });
        let vision = self.vision.map(|VisionConfig { tower, patch, side, exact_gelu }| {
            json!({"heads": tower.heads, "layers": tower.layers, "eps": tower.epsilon, "patch": patch, "side": side, "exact_gelu": exact_gelu})
        });
        json!({
            "layers": self.llm.layers, "heads": self.llm.heads, "key_heads": self.llm.key_heads, "eps": self.llm.epsilon,
            "rope": self.llm.rope.contents(), "latent": latent, "vision": vision,
        })
    }

    pub fn latent(&self) -> Result<LatentConfig> {
        self.latent.ok_or_else(|| error!(Unsupported, "this model makes no images: its `visual_gen` is false"))
    }

    pub fn vision(&self) -> Result<VisionConfig> {
        self.vision.ok_or_else(|| error!(Unsupported, "this model reads no images: its `visual_und` is false"))
    }
}

fn read_latent(main: &ConfigSection) -> Result<LatentConfig> {
    let vae = ConfigSection(main.0, &main.1["vae_config"]);
    Ok(LatentConfig {
        channels: vae.size_or("z_channels", Some(16))?,
        downsample: vae.size_up_to("downsample", Some(8), MAX_STRIDE)?,
        patch: main.size_up_to("latent_patch_size", Some(2), MAX_STRIDE)?,
    })
}

impl VisionConfig {
    fn read(main: &ConfigSection, json: &Json) -> Result<Self> {
        let vit = ConfigSection("vit_config.json", json);
        let tower = SiglipConfig::read(&vit)?;
        Ok(Self {
            // The publisher runs SigLIP without its last layer.
            tower: SiglipConfig { layers: tower.layers - 1, ..tower },
            patch: vit.size_up_to("patch_size", Some(14), MAX_STRIDE)?,
            side: main.size_or("vit_max_num_patch_per_side", Some(70))?,
            exact_gelu: main.choice("connector_act", &["gelu_pytorch_tanh", "gelu"])? == "gelu",
        })
    }
}
