//! What families share: layers, each with its CPU code and its kernel launch; flow samplers; umT5.

mod arithmetic;
mod checkpoint;
mod convolution;
mod flow;
mod history;
mod linear;
mod lora;
mod noise;
mod operand;
mod rope;
mod rows;
pub mod umt5;
mod upsample;

pub use arithmetic::{combine, largest, multiply};
pub use checkpoint::{Checkpoint, Loader, Survey};
pub use convolution::Conv;
pub use flow::{Method, Schedule, Solver, timestep_features};
pub use history::{History, with_frames};
pub use linear::Linear;
pub use lora::Lora;
pub use noise::normal_frames;
pub use operand::Operand;
pub use rope::{Rotation, angle_table};
pub use rows::{Norm, Statistic, Sum};
pub use upsample::{Duplicate, Upsample};

/// Elements of light work that are worth waking a thread for.
const TASK_ELEMENTS: usize = 1 << 16;

/// A kernel file with the prelude before it.
macro_rules! kernel_source {
    ($file:literal) => {
        rillet_sdk::include_c_str!(
            concat!(env!("CARGO_MANIFEST_DIR"), "/../../kernels/prelude.cuh"),
            concat!(env!("CARGO_MANIFEST_DIR"), "/../../kernels/", $file)
        )
    };
}
use kernel_source;
