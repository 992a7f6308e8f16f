//! The network's file, with its release and its LoRAs.

use super::experts::{self, Expert};
use super::release::{self, Origin};
use super::sizes::ConfigFile;
use super::{Preset, Settings, names, places, scheduler, vace};
use crate::network::{Config, Network};
use rillet_nn::{Checkpoint, DryRun, Lora};
use rillet_sdk::{Context, Map, Release, Result, Source, WeightFile, bail, ensure};
use std::path::Path;
use std::sync::Arc;

#[derive(Clone)]
pub struct NetworkFile {
    /// The only network, or the high-noise expert.
    pub checkpoint: Arc<Checkpoint>,
    pub low_noise: Option<Arc<Checkpoint>>,
    /// Whether the path says that the network is for 480p. Nothing else tells Wan 2.1's two I2V models apart.
    pub is_480p: bool,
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
        Ok(self.with_loras_and_dry_runs(context, source, options)?.0)
    }

    /// The only network, or the high-noise expert and then the low-noise one.
    pub fn checkpoints(&self) -> impl Iterator<Item = &Arc<Checkpoint>> {
        [&self.checkpoint].into_iter().chain(&self.low_noise)
    }

    /// The network's path, if its file is a whole VACE release.
    pub fn own_vace(&self) -> Option<&str> {
        let is_whole = self.checkpoint.has(vace::MARK) && self.checkpoint.nest.is_empty() && self.low_noise.is_none();
        is_whole.then_some(&self.checkpoint.file.path)
    }

    fn with_loras_and_dry_runs(
        &self,
        context: &Context,
        source: &Source,
        options: &Map,
    ) -> Result<(Self, Vec<DryRun>)> {
        let (loras, has_experts) = (options.maps("lora").cloned().collect::<Vec<_>>(), self.low_noise.is_some());
        ensure!(
            has_experts || loras.iter().all(|lora| lora.text("expert").is_none_or(|name| name == "both")),
            InvalidArgument,
            "a LoRA names an `expert`, and this model has only one network"
        );
        let (mut checkpoints, mut dry_runs) = (Vec::new(), Vec::new());
        for (plain, expert) in self.checkpoints().zip([Expert::High, Expert::Low]) {
            let own = loras.iter().filter(|lora| !has_experts || Expert::of_lora(lora).is_none_or(|its| its == expert));
            let own = own.map(|lora| Lora::open(context, source, lora)).collect::<Result<_>>()?;
            let (checkpoint, dry_run) = self.adapt(context, plain, own)?;
            checkpoints.push(Arc::new(checkpoint));
            dry_runs.push(dry_run);
        }
        let (checkpoint, low_noise) = (checkpoints.remove(0), checkpoints.pop());
        Ok((Self { checkpoint, low_noise, loras, ..self.clone() }, dry_runs))
    }

    fn adapt(&self, context: &Context, plain: &Checkpoint, loras: Vec<Lora>) -> Result<(Checkpoint, DryRun)> {
        let mut checkpoint = plain.clone();
        checkpoint.loras = loras;
        // Paths cannot tell two LoRAs apart, and many are called `lora.pt`.
        let released = self
            .released_lora
            .clone()
            .filter(|released| checkpoint.loras.iter().all(|other| !other.file.same_content(context, &released.file)));
        checkpoint.loras.splice(0..0, released);
        let dry_run = checkpoint.dry_run(context, |loader| Network::load(loader, &self.config))?;
        checkpoint.check_loras(context, &dry_run.names.iter().collect::<Vec<_>>())?;
        Ok((checkpoint, dry_run))
    }

    pub fn describe(&self) -> Map {
        let Config { width, ffn_width, heads, layers, text_width, text_len, .. } = self.config;
        let loras =
            |checkpoint: &Checkpoint| checkpoint.loras.iter().map(|lora| lora.file.path.clone()).collect::<Vec<_>>();
        let sizes = [
            ("width", width),
            ("ffn_width", ffn_width),
            ("heads", heads),
            ("layers", layers),
            ("text_width", text_width),
            ("text_len", text_len),
        ];
        let sizes = sizes.into_iter().fold(Map::new(), |map, (name, size)| map.with(name, size));
        self.low_noise
            .iter()
            .fold(sizes.with("lora", loras(&self.checkpoint)), |map, low| map.with("low_noise_lora", loras(low)))
    }
}

fn open_checkpoint(weights: WeightFile, nests: [&str; 3]) -> Result<Checkpoint> {
    let mut checkpoint = Checkpoint::new(weights, &[&nests], &["model.", "diffusion_model."])?;
    if checkpoint.names().any(|name| name.starts_with("condition_embedder.")) {
        checkpoint.set_alias(names::diffusers_name);
    }
    checkpoint.lora_alias = Some(names::diffusers_name);
    Ok(checkpoint)
}

pub fn open_network(context: &Context, source: &Source, options: &Map, settings: &Settings) -> Result<NetworkFile> {
    let (path, low_path) = experts::pair(source, options, places::network(source, options)?)?;
    let path = path.as_str();
    let weights = source.weights(path)?;
    let mut origin = Origin::of(context, source, options, &weights)?;
    ensure!(
        low_path.is_some()
            || options.get("preset").is_some()
            || source.is_packed()
            || origin.release.is_none_or(|release| release.pipeline_keys.is_empty()),
        NotFound,
        "{path} is one of the two experts of Wan 2.2 A14B, and its name does not tell which; name the two with the options `weights` and `low_noise_file`"
    );
    let use_ema = options.choice("use_ema").unwrap_or(origin.release.is_some_and(|release| release.ema));
    let nests = if use_ema { ["generator_ema", "generator", "model"] } else { ["generator", "generator_ema", "model"] };
    let checkpoint = open_checkpoint(weights, nests)?;
    ensure!(
        !options.flag("use_ema") || checkpoint.nest == "generator_ema/" || source.is_packed(),
        InvalidArgument,
        "`use_ema` is set, and {path} has no averaged weights under `generator_ema`"
    );
    if let Some(key) = checkpoint.nest.strip_suffix('/') {
        context.inform(&format!("{path}: the network is the one under `{key}`"));
    }
    let config_file = ConfigFile::find(source, path)?;
    let config = config_file.sizes_of(&checkpoint)?;
    let open_low = |low_path: &str| {
        let low = open_checkpoint(source.weights(low_path)?, nests)?;
        let is_alike = ConfigFile::find(source, low_path)?.sizes_of(&low)? == config;
        ensure!(
            is_alike,
            BadFile,
            "the experts {path} and {low_path} differ in their sizes, so they are not of one model"
        );
        Ok(Arc::new(low))
    };
    let low_noise = low_path.as_deref().map(open_low).transpose()?;

    let chosen = options.text("preset").map(Preset::named);
    let known = (config.out_channels == 48, settings.is_whole());
    let preset = chosen.map_or_else(|| origin.preset(context, source, &checkpoint, config_file.class(), known), Ok)?;
    if !source.is_packed() {
        settings.check_network(path, config.out_channels, preset.is_wan() && options.get("weights").is_none())?;
    }
    let is_lenient = chosen.is_some() || settings.is_whole() || source.is_packed();
    let mut scheduler = if preset.is_wan() { scheduler::clip_options(source, path, is_lenient)? } else { Map::new() };
    if let Some(boundary) = release::pipeline_of(source, path)?.and_then(|index| index["boundary_ratio"].as_f64()) {
        scheduler.0.extend(low_noise.as_ref().map(|_| ("boundary_ratio".to_owned(), boundary.into())));
    }
    let full_path = source.full_path(path).to_lowercase();

    let released_lora = match options.map("config_lora") {
        Some(lora) => Some(lora.clone()),
        None if options.flag("released_lora") => released_lora(context, source, path, origin.release)?,
        None => None,
    };
    let released_lora = released_lora.map(|lora| Lora::open(context, source, &lora)).transpose()?;
    let plain = NetworkFile {
        checkpoint: checkpoint.into(),
        low_noise,
        is_480p: full_path.rfind("480p") > full_path.rfind("720p"),
        released_lora,
        loras: Vec::new(),
        config,
        release: origin.release,
        preset,
        scheduler,
    };
    let (file, dry_runs) = plain.with_loras_and_dry_runs(context, source, options)?;
    for (checkpoint, dry_run) in file.checkpoints().zip(dry_runs) {
        checkpoint
            .report_unused(context, &dry_run.names, |name| file.own_vace().is_some() && name.starts_with("vace_"))?;
    }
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
