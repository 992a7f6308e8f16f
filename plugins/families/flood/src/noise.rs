//! Where a stream's noise comes from.

use crate::inputs::kept_rows_of;
use rillet_nn::normal_values;
use rillet_sdk::{Context, Map, Result, Tensor, error};

#[derive(Clone)]
pub enum Noise {
    Seeded(i64),
    /// A row for each frame, on the host.
    Given(Box<Tensor>),
}

impl Noise {
    /// From the options `noise` and `seed`.
    pub fn read(context: &Context, options: &Map, pose: usize) -> Result<Self> {
        let seeded = || options.need("seed", Map::int).map(Self::Seeded);
        kept_rows_of(context, options, "noise", pose)?.map_or_else(seeded, |rows| Ok(Self::Given(rows.into())))
    }

    /// The noise in the form of the options that `read` takes.
    pub fn save(&self) -> Map {
        match self {
            Self::Seeded(seed) => Map::new().with("seed", *seed),
            Self::Given(rows) => Map::new().with("noise", Tensor::clone(rows)),
        }
    }

    pub fn of_frame(&self, frame: usize, pose: usize) -> Result<Vec<f32>> {
        match self {
            Self::Seeded(seed) => Ok(normal_values(*seed, 0, frame, pose)),
            Self::Given(rows) => rows
                .as_slice::<f32>()
                .chunks_exact(pose)
                .nth(frame)
                .map(<[f32]>::to_vec)
                .ok_or_else(|| error!(State, "`noise` has no row for frame {frame}")),
        }
    }
}
