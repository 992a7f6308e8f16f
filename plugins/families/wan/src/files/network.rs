//! The network's file, with its release and its LoRAs.

use super::release::Origin;
use super::sizes::ConfigFile;
use super::{Preset, Settings, names, places, scheduler};
use crate::network::{Config, Network};
use rillet_nn::{Checkpoint, DryRun, Lora};
use rillet_sdk::{Context, Map, Release, Result, Source, bail, ensure};
use std::path::Path;
use std::sync::Arc;

#[derive(Clone)]
pub struct NetworkFile {
    pub checkpoint: Arc<Checkpoint>,
    /// The LoRA that the release or the config comes with.
    released_lora: Option<Lora>,
    /// The items of the option `lora`.
    pub loras: Vec<Map>,
    pub config: Config,
    pub release: Option<&'static Release>,
    pub preset: Preset,
    /// The options of `generate` that a diffusers folder's scheduler sets.
    pub scheduler: Map,
}

impl NetworkFile {
    /// The network with the released LoRA and then those of the option `lora`. A LoRA that is in both is applied once.
    pub fn with_loras(&self, context: &Context, source: &Source, options: &Map) -> Result<Self> {
        Ok(self.with_loras_and_dry_run(context, source, options)?.0)
    }

    fn with_loras_and_dry_run(&self, context: &Context, source: &Source, options: &Map) -> Result<(Self, DryRun)> {
        let mut checkpoint = Checkpoint::clone(&self.checkpoint);
        checkpoint.loras = Lora::open_all(context, source, options)?;
        // Paths cannot tell two LoRAs apart, and many are called `lora.pt`.
        let released = self
            .released_lora
            .clone()
            .filter(|released| checkpoint.loras.iter().all(|other| !other.file.same_content(context, &released.file)));
        checkpoint.loras.splice(0..0, released);
        let dry_run = checkpoint.dry_run(context, |loader| Network::load(loader, &self.config))?;
        checkpoint.check_loras(context, &dry_run.names.iter().collect::<Vec<_>>())?;
        Ok((
            Self { checkpoint: checkpoint.into(), loras: options.maps("lora").cloned().collect(), ..self.clone() },
            dry_run,
        ))
    }

    pub fn describe(&self) -> Map {
        let Config { width, ffn_width, heads, layers, text_width, text_len, .. } = self.config;
        let loras: Vec<&str> = self.checkpoint.loras.iter().map(|lora| lora.file.path.as_str()).collect();
        let sizes = [
            ("width", width),
            ("ffn_width", ffn_width),
            ("heads", heads),
            ("layers", layers),
            ("text_width", text_width),
            ("text_len", text_len),
        ];
        sizes.into_iter().fold(Map::new(), |map, (name, size)| map.with(name, size)).with("lora", loras)
    }
}

pub fn open_network(context: &Context, source: &Source, options: &Map, settings: &Settings) -> Result<NetworkFile> {
    let path = places::network(source, options)?;
    let weights = source.weights(path)?;
    let mut origin = Origin::of(context, source, options, &weights)?;
    let use_ema = options.choice("use_ema").unwrap_or(origin.release.is_some_and(|release| release.ema));
    let nests = if use_ema { ["generator_ema", "generator", "model"] } else { ["generator", "generator_ema", "model"] };
    let mut checkpoint = Checkpoint::new(weights, &[&nests], &["model.", "diffusion_model."])?;
    ensure!(
        !options.flag("use_ema") || checkpoint.nest == "generator_ema/" || source.is_packed(),
        InvalidArgument,
        "`use_ema` is set, and {path} has no averaged weights under `generator_ema`"
    );
    if let Some(key) = checkpoint.nest.strip_suffix('/') {
        context.inform(&format!("{path}: the network is the one under `{key}`"));
    }
    if checkpoint.names().any(|name| name.starts_with("condition_embedder.")) {
        checkpoint.set_alias(names::diffusers_name);
    }
    let config_file = ConfigFile::find(source, path)?;
    let config = config_file.sizes_of(&checkpoint)?;
    checkpoint.lora_alias = Some(names::diffusers_name);

    let chosen = options.text("preset").map(Preset::named);
    let known = (config.out_channels == 48, settings.is_whole());
    let preset = chosen.map_or_else(|| origin.preset(context, source, &checkpoint, config_file.class(), known), Ok)?;
    if !source.is_packed() {
        settings.check_network(path, config.out_channels, preset.is_wan() && options.get("weights").is_none())?;
    }
    let is_lenient = chosen.is_some() || settings.is_whole() || source.is_packed();
    let scheduler = if preset.is_wan() { scheduler::clip_options(source, path, is_lenient)? } else { Map::new() };

    let released_lora = match options.map("config_lora") {
        Some(lora) => Some(lora.clone()),
        None if options.flag("released_lora") => released_lora(context, source, path, origin.release)?,
        None => None,
    };
    let released_lora = released_lora.map(|lora| Lora::open(context, source, &lora)).transpose()?;
    let plain = NetworkFile {
        checkpoint: checkpoint.into(),
        released_lora,
        loras: Vec::new(),
        config,
        release: origin.release,
        preset,
        scheduler,
    };
    let (file, dry_run) = plain.with_loras_and_dry_run(context, source, options)?;
    file.checkpoint.report_unused(context, &dry_run.names, |_| false)?;
    Ok(file)
}

/// The LoRA that the published network needs. A repackaging under another name has it merged already.
fn released_lora(context: &Context, source: &Source, path: &str, release: Option<&Release>) -> Result<Option<Map>> {
    let stem = |path: &str| Path::new(path).file_stem().unwrap_or_default().to_string_lossy().to_lowercase();
    let is_published = |release: &&Release| release.files.iter().any(|file| stem(path).starts_with(&stem(file)));
    let Some(lora) = release.filter(is_published).and_then(|release| release.lora.as_deref()) else { return Ok(None) };
    let converted = format!("{}.safetensors", stem(lora));
    let missing =
        format!("{path} was released with a {lora} that is not beside it, and long videos are poor without it");
    match source.weights_beside(path, lora).or_else(|| source.weights_beside(path, &converted)) {
        Some(file) => return Ok(Some(Map::new().with("file", file))),
        None if source.is_packed() => context.warn(&missing),
        None => bail!(NotFound, "{missing}; put it there, or set the option `released_lora` to false"),
    }
    Ok(None)
}
