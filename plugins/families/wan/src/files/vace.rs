//! The file of a VACE module.

use super::{NetworkFile, names};
use crate::vace::{Vace, VaceConfig};
use rillet_nn::Checkpoint;
use rillet_sdk::{Context, Map, Result, Source, WeightFile, ensure, error};
use std::sync::Arc;

pub(super) const MARK: &str = "vace_patch_embedding.weight";

#[derive(Clone)]
pub struct VaceFile {
    pub checkpoint: Arc<Checkpoint>,
    pub config: VaceConfig,
}

pub fn holds_vace(file: &WeightFile) -> bool {
    file.tensors.keys().any(|name| name.ends_with(MARK))
}

impl VaceFile {
    /// The file is a module alone, or a whole VACE release, of which only the module is read. `stride` is the VAE's.
    pub fn open(context: &Context, source: &Source, path: &str, network: &NetworkFile, stride: usize) -> Result<Self> {
        let weights = source.weights(path)?;
        ensure!(holds_vace(&weights), BadFile, "{path} is no VACE module: it has no `{MARK}`");
        let mut checkpoint = Checkpoint::new(weights, &[], &["model.", "diffusion_model."])?;
        if checkpoint.has("vace_blocks.0.proj_in.weight") {
            checkpoint.set_alias(names::diffusers_name);
        }
        let ([width, channels, ..], main) = (checkpoint.shape::<5>(MARK)?, &network.config);
        let (network_path, wanted) = (&network.checkpoint.file.path, 2 * main.out_channels + stride * stride);
        ensure!(
            [width, channels] == [main.width, wanted],
            BadFile,
            "{path} is a VACE module for a width of {width} and a control of {channels} channels, but {network_path} has {} and {wanted}",
            main.width
        );

        let count = checkpoint.count_layers("vace_blocks.").max(1);
        let stated = source.settings_beside(path, "config.json").map(|config| source.json(&config)).transpose()?;
        let layers: Vec<usize> =
            match stated.map(|mut config| config["vace_layers"].take()).filter(|list| !list.is_null()) {
                Some(list) => {
                    serde_json::from_value(list).map_err(|error| error!(BadFile, "{path}: `vace_layers`: {error}"))?
                }
                None => (0..count).map(|index| index * main.layers / count).collect(),
            };
        ensure!(
            layers.len() == count && layers.is_sorted_by(|a, b| a < b) && layers[count - 1] < main.layers,
            BadFile,
            "{path}: its {count} blocks cannot follow the layers {layers:?} of the {} that {network_path} has",
            main.layers
        );
        let config = VaceConfig { channels, layers };
        let dry_run = checkpoint.dry_run(context, |loader| Vace::load(loader, main, &config))?;
        checkpoint.report_unused(context, &dry_run.names, |name| !name.starts_with("vace_"))?;
        Ok(Self { checkpoint: checkpoint.into(), config })
    }

    /// All that saved state depends on. The names and values are part of the format of that state.
    pub fn contents(&self) -> Map {
        Map::new().with("weights", self.checkpoint.contents()).with("layers", self.config.layers.clone())
    }
}
