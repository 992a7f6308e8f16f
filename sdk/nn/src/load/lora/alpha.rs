//! The alpha of a LoRA that has no `alpha` tensors: in its header, or in PEFT's `adapter_config.json` beside it.

use crate::Checkpoint;
use regex_lite::Regex;
use rillet_sdk::{ErrorKind, Result, Source, bail, ensure, error, with_slashes};
use serde_json::{Map, Value as Json};
use std::collections::BTreeMap;
use std::path::Path;

const CONFIG: &str = "adapter_config.json";
/// The entries of a header that hold PEFT's config: that of diffusers, and that of finetrainers.
const HEADER_CONFIGS: [&str; 2] = ["lora_adapter_metadata", "lora_config"];
/// The entries of a header that hold alpha alone.
const HEADER_ALPHAS: [&str; 2] = ["lora_alpha", "network_alpha"];
/// kohya's, which may be a word such as `Dynamic`. It counts only with kohya's names: tools that convert those to
/// PEFT's multiply alpha into the factors, and copy the header.
const KOHYA_ALPHA: &str = "ss_network_alpha";
/// What a pipeline of diffusers calls its network.
const NETWORKS: [&str; 2] = ["transformer", "unet"];
/// With these, PEFT changes the base model's weights before it trains.
const CHANGED_BASES: [&str; 5] = ["pissa", "olora", "corda", "loftq", "lora_ga"];
/// With one of these set, PEFT does more than add each product to a weight.
const OTHER_METHODS: [(&str, &str); 4] = [
    ("use_dora", "DoRA"),
    ("use_qalora", "QA-LoRA"),
    ("alora_invocation_tokens", "an activated LoRA"),
    ("layer_replication", "a LoRA of replicated layers"),
];

/// A key of `alpha_pattern`. PEFT takes it for a regular expression that the last components of a module's name match.
enum Pattern {
    Name(String),
    Expression(Regex),
}

impl Pattern {
    fn parse(key: &str) -> Result<Self> {
        if key.chars().all(|character| character.is_alphanumeric() || "._".contains(character)) {
            return Ok(Self::Name(key.to_owned()));
        }
        let expression = Regex::new(&format!(r"^(.*\.)?({key})$"));
        expression.map(Self::Expression).map_err(|error| error!(Unsupported, "`{key}` in `alpha_pattern`: {error}"))
    }

    fn matches(&self, module: &str) -> bool {
        match self {
            Self::Name(name) => module.strip_suffix(name).is_some_and(|rest| rest.is_empty() || rest.ends_with('.')),
            Self::Expression(expression) => expression.is_match(module),
        }
    }
}

/// What matters of PEFT's `LoraConfig`.
#[derive(Default)]
struct PeftConfig {
    alpha: Option<f64>,
    patterns: Vec<(Pattern, f64)>,
    /// rsLoRA divides alpha by the square root of the rank.
    rank_stabilized: bool,
}

fn number(key: &str, json: &Json) -> Result<f64> {
    json.as_f64().ok_or_else(|| error!(BadFile, "`{key}` is {json}; it must be a number"))
}

impl PeftConfig {
    fn parse(json: &Json) -> Result<Self> {
        let patterns = json["alpha_pattern"].as_object().into_iter().flatten();
        Ok(Self {
            alpha: (!json["lora_alpha"].is_null()).then(|| number("lora_alpha", &json["lora_alpha"])).transpose()?,
            patterns: patterns
                .map(|(key, alpha)| Ok((Pattern::parse(key)?, number(key, alpha)?)))
                .collect::<Result<_>>()?,
            rank_stabilized: json["use_rslora"] == true,
        })
    }
}

fn refuse_other_methods(json: &Json) -> Result<()> {
    if let Some(kind) = json["peft_type"].as_str().filter(|kind| !kind.eq_ignore_ascii_case("lora")) {
        bail!(Unsupported, "this adapter is of the kind {kind}, which cannot be applied; merge it with PEFT");
    }
    let is_set = |json: &Json| *json == true || json.as_array().is_some_and(|items| !items.is_empty());
    if let Some((key, kind)) = OTHER_METHODS.iter().find(|(key, _)| is_set(&json[key])) {
        bail!(Unsupported, "`{key}` makes this {kind}, which cannot be applied; merge it with PEFT");
    }
    let start = json["init_lora_weights"].as_str().unwrap_or_default();
    ensure!(
        !CHANGED_BASES.iter().any(|method| start.to_lowercase().starts_with(method)),
        Unsupported,
        "`init_lora_weights` is {start}, so this adapter is for changed base weights; have PEFT convert it to a plain LoRA"
    );
    Ok(())
}

/// A pipeline of diffusers puts the name of each component before its keys, as in `transformer.lora_alpha`.
fn by_component(json: Map<String, Json>) -> BTreeMap<String, Json> {
    let mut components = BTreeMap::<String, Json>::new();
    for (key, value) in json {
        let (component, key) = key.split_once('.').unwrap_or(("", &key));
        components.entry(component.to_owned()).or_default()[key] = value;
    }
    components
}

/// The `adapter_config.json` that may be this file's, with its path.
fn config_beside(source: &Source, adapter: &Checkpoint) -> Result<Option<(String, Json)>> {
    let file = &adapter.file;
    // A pack that did not keep the header was made without a renamed file's config too, and its weights stay as they
    // were.
    let may_be_renamed = adapter.nest.is_empty()
        && adapter.names().any(|name| name.contains(".lora_A."))
        && file.metadata("rillet_packed") != Some("without header");
    let beside = |path: &str| with_slashes(Path::new(path).with_file_name(CONFIG));
    // A relative path may lead to the model's folder for one file, and to the working directory for another.
    let (path, full_path) = (beside(&file.path), beside(&source.full_path(&file.path)));
    let path = if file.is_packed() || source.full_path(&path) == full_path { path } else { full_path };
    if !(has_peft_s_name(&file.path) || may_be_renamed) || file.is_packed() && !source.has(&path) {
        return Ok(None);
    }
    match source.json(&path) {
        Err(error) if error.kind == ErrorKind::NotFound => Ok(None),
        json => Ok(Some((path, json?))),
    }
}

fn has_peft_s_name(path: &str) -> bool {
    Path::new(path).file_stem().is_some_and(|stem| stem == "adapter_model")
}

/// Whether every factor has a rank that the config gives.
fn has_ranks_of(config: &Json, adapter: &Checkpoint) -> bool {
    let patterned = config["rank_pattern"].as_object().into_iter().flat_map(Map::values);
    let ranks: Vec<u64> = patterned.chain([&config["r"]]).filter_map(Json::as_u64).collect();
    let factors = adapter.file.tensors.iter().filter(|(name, _)| name.contains(".lora_A."));
    ranks.is_empty() || factors.filter_map(|(_, (shape, _))| shape.first()).all(|rank| ranks.contains(&(*rank as u64)))
}

/// By the component of a pipeline that each is for; the empty name is for any.
pub(super) struct Alphas(BTreeMap<String, PeftConfig>);

impl Alphas {
    /// `is_given` is whether the caller has given alpha.
    pub fn read(source: &Source, adapter: &Checkpoint, is_given: bool) -> Result<Self> {
        let (file, path) = (&adapter.file, &adapter.file.path);
        let parse = |json: &Json| {
            if !file.is_packed() {
                refuse_other_methods(json)?;
            }
            PeftConfig::parse(json)
        };
        if let Some((key, text)) = HEADER_CONFIGS.iter().find_map(|key| Some((key, file.metadata(key)?))) {
            let components = serde_json::from_str(text).map(by_component).map_err(|error| error!(BadFile, "{error}"));
            let configs = components
                .and_then(|all| all.into_iter().map(|(component, json)| Ok((component, parse(&json)?))).collect());
            return configs.map(Self).map_err(|error| error.within(format!("{path}: `{key}` in its header")));
        }
        let by_kohya = adapter.names().any(|name| name.contains(".lora_down.")).then_some(&KOHYA_ALPHA);
        let alpha = HEADER_ALPHAS.iter().chain(by_kohya).find_map(|key| file.metadata(key)?.trim().parse().ok());
        let mut config = PeftConfig::default();
        if let Some((config_path, json)) = config_beside(source, adapter)? {
            if has_peft_s_name(path) || has_ranks_of(&json, adapter) {
                config = parse(&json).map_err(|error| error.within(&config_path))?;
            } else {
                ensure!(
                    is_given || alpha.is_some() || adapter.names().any(|name| name.ends_with(".alpha")),
                    BadFile,
                    "{config_path} is for another rank than {path} beside it; give the adapter's `alpha`, or move it to a folder of its own"
                );
            }
        }
        config.alpha = alpha.or(config.alpha);
        config.rank_stabilized |= file.metadata("use_rslora").is_some_and(|flag| flag.eq_ignore_ascii_case("true"));
        Ok(Self([(String::new(), config)].into()))
    }

    /// What a module's product is multiplied by. `alpha` is the caller's, or the module's own tensor.
    pub fn scale(&self, module: &str, rank: usize, alpha: Option<f64>) -> f64 {
        let (first, rest) = module.split_once('.').unwrap_or(("", module));
        let config = [first, ""].iter().chain(&NETWORKS).find_map(|component| self.0.get(*component));
        let in_network = if NETWORKS.contains(&first) { rest } else { module.trim_start_matches("base_model.model.") };
        let configured = config.and_then(|config| {
            let patterned =
                config.patterns.iter().find(|(pattern, _)| pattern.matches(in_network) || pattern.matches(module));
            patterned.map(|(_, alpha)| *alpha).or(config.alpha)
        });
        let power = if config.is_some_and(|config| config.rank_stabilized) { 0.5 } else { 1.0 };
        alpha.or(configured).map_or(1.0, |alpha| alpha / (rank as f64).powf(power))
    }
}
