//! What families share: layers, each with its CPU code and its kernel launch; flow samplers; umT5.

mod arithmetic;
pub mod autoencoder;
mod checkpoint;
mod choose;
mod convolution;
mod experts;
mod fit;
mod flow;
mod four_bits;
mod gather;
mod group_norm;
mod history;
pub mod language;
mod layers;
mod linear;
mod loader;
mod lora;
mod noise;
mod operand;
mod part;
mod picture;
mod pixel_attention;
mod quantized;
pub mod ranks;
mod releases;
mod rope;
mod rows;
mod section;
mod shared;
mod shelf;
mod siglip;
mod split_heads;
pub mod stills;
pub mod umt5;
mod upsample;

pub use arithmetic::{combine, distance, exact_gelu, largest, multiply};
pub use checkpoint::Checkpoint;
pub use choose::{Choice, Chooser, Draw, Likeliest};
pub use convolution::Conv;
pub use experts::{Experts, Mixture, Routed};
pub use fit::{Fit, Footprint, Measures, Needs, Plan, amount, bytes_of};
pub use flow::{Method, Schedule, Solver, timestep_features, warp};
pub use gather::{add_gathered, gather, indices, staged};
pub use group_norm::GroupNorm;
pub use history::{History, with_frames};
pub use layers::{Cursor, Layers, Matrices, Streamable};
pub use linear::{Joined, Linear, Share};
pub use loader::{Loader, Survey};
pub use lora::Lora;
pub use noise::{given_or_normal, normal_frames, normal_values};
pub use operand::Operand;
pub use part::{Part, Surveyed};
pub use picture::{Filter, Picture};
pub use pixel_attention::PixelAttention;
pub use quantized::{Bits, Quantized};
pub use releases::releases;
pub use rope::{Rotation, angle_table};
pub use rows::{Norm, Statistic, Sum};
pub use section::{Section, read_config};
pub use shared::{AnyPart, Shared};
pub use shelf::{GATED_RUN, Shelf, Stock};
pub use siglip::{Siglip, SiglipConfig};
pub use split_heads::SplitHeads;
pub use upsample::{Duplicate, Upsample};

/// Elements of light work that are worth waking a thread for.
const TASK_ELEMENTS: usize = 1 << 16;

/// Up to this many rows, a layer takes as long as reading its weights and starting its kernels.
pub const FEW_ROWS: usize = 16;

/// Kernel files with the prelude before them.
macro_rules! kernel_source {
    ($($file:literal),+) => {
        rillet_sdk::include_c_str!(
            concat!(env!("CARGO_MANIFEST_DIR"), "/../../kernels/prelude.cuh"),
            $(concat!(env!("CARGO_MANIFEST_DIR"), "/../../kernels/", $file)),+
        )
    };
}
use kernel_source;
