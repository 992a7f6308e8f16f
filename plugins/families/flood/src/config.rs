//! The sizes in a checkpoint's `config.yaml`.

use crate::window::ACTIVE;
use rillet_nn::ConfigSection;
use rillet_sdk::{Map, Result, ensure, error};
use serde_json::{Value as Json, json};
use serde_yaml_ng::Value as Yaml;

pub const HEAD_SIZE: usize = 128;
/// The values of a root row.
pub const ROOT: usize = 3;
const TARGET: &str = "DiffForcingPositionWanModel";
/// The kernels keep a frame's heads in registers.
const MAX_HEADS: usize = 16;
const MAX_TOKENS: usize = 4096;
/// The SEED checkpoint's config has the paper's guidance, and the publisher's live runtime replaces it.
const SEED_PAPER_GUIDANCE: f64 = 2.0;
const LIVE_GUIDANCE: f64 = 4.0;

#[derive(Clone)]
pub struct Config {
    /// The values of a frame that are generated.
    pub pose: usize,
    /// Whether frames are in the form that `skeleton` reads.
    pub has_skeleton: bool,
    pub width: usize,
    pub ffn_width: usize,
    pub layers: usize,
    pub frequencies: usize,
    pub time_scale: f64,
    pub text_width: usize,
    pub max_tokens: usize,
    /// The guidance scale that the publisher streams this checkpoint with.
    pub guidance: f64,
    pub encoder_path: Option<String>,
    pub tokenizer_folder: Option<String>,
}

impl Config {
    pub fn parse(file: &str, text: &str) -> Result<Self> {
        let yaml: Yaml =
            serde_yaml_ng::from_str(text).map_err(|error| error!(BadFile, "{file} is not valid YAML: {error}"))?;
        let target = yaml["model"]["target"].as_str().unwrap_or("absent");
        ensure!(
            target.ends_with(TARGET),
            Unsupported,
            "{file}: `model.target` is {target}; only {TARGET}, which follows a path, can stream"
        );
        let json = serde_json::to_value(&yaml["model"]["params"])
            .map_err(|error| error!(BadFile, "{file}: `model.params`: {error}"))?;
        check_design(file, &json)?;

        let (params, text) = (ConfigSection(file, &json), ConfigSection(file, &json["text_config"]));
        let (width, heads) = (params.size_or("hidden_dim", Some(1024))?, params.size_or("num_heads", Some(8))?);
        ensure!(
            width == heads * HEAD_SIZE && heads <= MAX_HEADS,
            Unsupported,
            "{file}: `hidden_dim` is {width} and `num_heads` {heads}; there must be up to {MAX_HEADS} heads of {HEAD_SIZE}"
        );
        let (inputs, frequencies) = (params.size("input_dim")?, params.size_or("freq_dim", Some(256))?);
        ensure!(inputs > ROOT, BadFile, "{file}: `input_dim` is {inputs}, which leaves no pose");
        ensure!(frequencies.is_multiple_of(2), BadFile, "{file}: `freq_dim` is {frequencies}; it must be even");
        let max_tokens = text.size_or("len", Some(512))?;
        ensure!(
            max_tokens <= MAX_TOKENS,
            Unsupported,
            "{file}: `text_config.len` is {max_tokens}; the most is {MAX_TOKENS}"
        );
        let has_skeleton =
            inputs == crate::skeleton::FRAME && json["representation"].as_str().is_none_or(|name| name == "mei138");
        let path = |key: &str| text.1[key].as_str().map(str::to_owned);
        Ok(Self {
            pose: inputs - ROOT,
            has_skeleton,
            width,
            ffn_width: params.size_or("ffn_dim", Some(2048))?,
            layers: params.size_or("num_layers", Some(8))?,
            frequencies,
            time_scale: params.number("time_embedding_scale", Some(1.0))?,
            text_width: text.size_or("dim", Some(4096))?,
            max_tokens,
            guidance: guidance(ConfigSection(file, &json["cfg_config"]), has_skeleton)?,
            encoder_path: path("checkpoint_path"),
            tokenizer_folder: path("tokenizer_path"),
        })
    }

    /// A frame's values, padded so that its row can be read in pieces of 16 bytes.
    pub fn input_width(&self) -> usize {
        (ROOT + self.pose).next_multiple_of(8)
    }

    /// The settings that change results and are in no tensor's shape, for the model's identity. Saved state depends on
    /// them.
    pub fn contents(&self) -> Json {
        json!({
            "pose": self.pose, "has_skeleton": self.has_skeleton, "frequencies": self.frequencies,
            "time_scale": self.time_scale, "text_len": self.max_tokens,
        })
    }

    pub fn describe(&self) -> Map {
        Map::new()
            .with("frame_values", ROOT + self.pose)
            .with("width", self.width)
            .with("layers", self.layers)
            .with("text_width", self.text_width)
    }
}

/// From `cfg_config`. The frames of SEED are those that have a skeleton.
fn guidance(scales: ConfigSection, is_seed: bool) -> Result<f64> {
    let text = scales.number("text_scale", Some(LIVE_GUIDANCE))?;
    let null =
        if scales.1["null_scale"].is_null() { 1.0 - text } else { scales.1["null_scale"].as_f64().unwrap_or(f64::NAN) };
    ensure!(
        (text + null - 1.0).abs() < 1e-6,
        Unsupported,
        "{}: `cfg_config` has a `text_scale` of {text} and a `null_scale` of {null}; they must add up to 1",
        scales.0
    );
    Ok(if is_seed && text == SEED_PAPER_GUIDANCE { LIVE_GUIDANCE } else { text })
}

/// Refuses the settings of another architecture.
fn check_design(file: &str, params: &Json) -> Result<()> {
    let fixed = [
        ("root_dim", json!(ROOT)),
        ("schedule_config.steps", json!(ACTIVE)),
        ("schedule_config.chunk_size", json!(ACTIVE)),
        ("schedule_config.noise_type", json!("linear")),
        ("schedule_config.sigma_type", json!("zero")),
        ("attn_type", json!("partial")),
        ("prediction_type", json!("vel")),
        ("text_config.cross_rope", json!(false)),
        ("spatial_shape", json!([1, 1])),
        ("rope_channel_split", json!([1, 0, 0])),
    ];
    for (key, wanted) in fixed {
        let value = match key.split('.').fold(params, |section, part| &section[part]) {
            Json::Null if key == "attn_type" => &json!("full"),
            Json::Null => &wanted,
            given => given,
        };
        ensure!(*value == wanted, Unsupported, "{file}: `{key}` is {value}; it must be {wanted}");
    }
    Ok(())
}
