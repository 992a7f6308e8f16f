//! `llm_config.json`, the vision encoder's `config.json`, and the sizes that no file states.

use crate::files::LLM_CONFIG;
use rillet_nn::ConfigSection;
use rillet_nn::mot::{LatentConfig, MotConfig, PositionTable};
use rillet_sdk::{Result, ensure, error};
use serde_json::{Value as Json, json};

/// A token is one point of Wan 2.2's latent.
pub const LATENT: LatentConfig = LatentConfig { channels: 48, downsample: 16, patch: 1 };
/// The publisher computes this table, whatever the checkpoint holds under its name.
pub const POSITION_TABLE: PositionTable = PositionTable { frames: 31, side: 64, is_stored: false };
/// The frame rate of the videos that the model reads and makes.
pub const FPS: usize = 12;
/// A patch of the vision encoder is this many frames, of this many pixels a side.
pub const PATCH_FRAMES: usize = 2;
pub const PATCH: usize = 14;
/// The patches a side that the vision encoder merges into a token.
pub const MERGE: usize = 2;
/// The pixels a side of such a token.
pub const VIT_STRIDE: usize = MERGE * PATCH;

#[derive(Clone)]
pub struct VisionConfig {
    /// `hidden_size`
    pub width: usize,
    /// `intermediate_size`
    pub mlp_width: usize,
    /// `num_heads`
    pub heads: usize,
    /// `depth`
    pub layers: usize,
    /// `fullatt_block_indexes`: the layers that attend over a whole frame, and not within windows.
    pub full_attention: Vec<usize>,
    /// `window_size`, in merged tokens.
    pub window: usize,
}

pub fn read_llm(json: &Json) -> Result<MotConfig> {
    let mut config = MotConfig::read(&ConfigSection(LLM_CONFIG, json))?;
    ensure!(
        config.rope.multimodal,
        BadFile,
        "{LLM_CONFIG} has no `mrope_section` in `rope_scaling`, which Lance needs"
    );
    // The publisher casts the whole model to bfloat16, in training too, and that rounds these.
    config.rope.round_to_bf16();
    config.frame_distance = ConfigSection(LLM_CONFIG, &json["vision_config"]).size_or("tokens_per_second", Some(2))?;
    Ok(config)
}

impl VisionConfig {
    /// The keys are at the top of the file, or under `vision_config`.
    pub fn read(file: &str, json: &Json) -> Result<Self> {
        let vit = ConfigSection(file, json.get("vision_config").unwrap_or(json));
        vit.choice("hidden_act", &["silu"])?;
        let (width, heads, window) = (vit.size("hidden_size")?, vit.size("num_heads")?, vit.size("window_size")?);
        ensure!(
            width.is_multiple_of(4 * heads),
            BadFile,
            "{file}: a width of {width} does not make {heads} heads for 2D RoPE"
        );
        ensure!(
            window.is_multiple_of(VIT_STRIDE),
            Unsupported,
            "{file}: `window_size` must be a multiple of {VIT_STRIDE}"
        );
        Ok(Self {
            width,
            mlp_width: vit.size("intermediate_size")?,
            heads,
            layers: vit.size("depth")?,
            full_attention: serde_json::from_value(vit.1["fullatt_block_indexes"].clone())
                .map_err(|_| error!(BadFile, "{file}: `fullatt_block_indexes` must be a list of layers"))?,
            window: window / VIT_STRIDE,
        })
    }
}

/// The settings that change results and are in no tensor's shape. Saved state holds their digest, so these names and values
/// must not change.
pub fn contents(llm: &MotConfig, vision: Option<&VisionConfig>) -> Json {
    let vision = vision.map(|vision| {
        json!({"heads": vision.heads, "layers": vision.layers, "full": vision.full_attention, "window": vision.window})
    });
    json!({
        "layers": llm.layers, "heads": llm.heads, "key_heads": llm.key_heads, "eps": llm.epsilon,
        "rope": llm.rope.contents(), "frame_distance": llm.frame_distance, "vision": vision,
    })
}
