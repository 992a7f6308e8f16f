//! The file of CLIP, for a network that reads its tokens.

use super::{NetworkFile, places};
use crate::image_embedding::ImageConfig;
use rillet_nn::{Checkpoint, ClipConfig};
use rillet_sdk::{Map, Result, Source, ensure};
use std::sync::Arc;

pub fn open_image_encoder(
    source: &Source,
    options: &Map,
    network: &NetworkFile,
    ImageConfig { width, positions }: ImageConfig,
) -> Result<(Arc<Checkpoint>, ClipConfig)> {
    let network = &network.checkpoint.file.path;
    let path = places::image_encoder(source, options, network)?;
    let checkpoint = Checkpoint::new(source.weights(path)?, &[], &ClipConfig::PREFIXES)?;
    let config = ClipConfig::of(&checkpoint)?;
    ensure!(config.width == width, BadFile, "{path} is a CLIP of width {}, but {network} takes {width}", config.width);
    ensure!(
        positions.is_none_or(|positions| positions == 2 * config.tokens),
        BadFile,
        "{path} gives {} tokens for an image, but {network} takes {} for two",
        config.tokens,
        positions.unwrap_or(0)
    );
    Ok((checkpoint.into(), config))
}
