//! The grids of latent tokens that a checkpoint's position table covers.

use crate::config::Config;
use rillet_nn::Checkpoint;
use rillet_nn::mot::{Grid, LatentConfig, PositionTable};
use rillet_sdk::{Result, ensure};

const TABLE: &str = PositionTable::NAME;

/// How latents are cut into tokens, and the largest grid that the position table covers.
#[derive(Clone, Copy)]
pub struct LatentLayout {
    pub config: LatentConfig,
    pub table: PositionTable,
}

impl LatentLayout {
    pub fn read(checkpoint: &Checkpoint, config: &Config) -> Result<Self> {
        let (latent, [rows, _]) = (config.latent()?, checkpoint.shape(TABLE)?);
        // The config's side is stale in the release.
        let side = if config.llm.rope.multimodal { config.stated_side } else { rows.isqrt() };
        let whole = if config.llm.rope.multimodal { rows.is_multiple_of(side * side) } else { rows == side * side };
        ensure!(
            whole,
            BadFile,
            "{}: the {rows} rows of `{TABLE}` are not squares of side {side}",
            checkpoint.file.path
        );
        Ok(Self { config: latent, table: PositionTable { frames: rows / (side * side), side, is_stored: true } })
    }

    pub fn largest_side(self) -> usize {
        self.table.side * self.config.stride()
    }

    /// The token grid of an image. Each side, in pixels, is rounded down to whole tokens.
    pub fn grid(self, frames: usize, [height, width]: [usize; 2]) -> Result<Grid> {
        let (stride, most) = (self.config.stride(), self.table.frames);
        let [rows, columns] = [height, width].map(|side| (side / stride).max(1));
        ensure!(
            rows.max(columns) <= self.table.side,
            InvalidArgument,
            "the size {width}x{height} is past the position table; the limit is {} a side",
            self.largest_side()
        );
        ensure!(frames <= most, InvalidArgument, "{frames} frames are past the position table; the limit is {most}");
        Ok(Grid([frames, rows, columns]))
    }
}
