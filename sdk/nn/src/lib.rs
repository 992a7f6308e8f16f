//! What families share: layers, each with its CPU code and its kernel launch; flow samplers; umT5.

pub mod diffusion;
pub mod layers;
pub mod llm;
pub mod load;
pub mod memory;
pub mod models;
pub mod ops;
pub mod parallel;

pub use diffusion::*;
pub use layers::*;
pub use load::*;
pub use memory::*;
pub use models::*;
pub use ops::*;

/// Elements of light work that are worth waking a thread for.
const TASK_ELEMENTS: usize = 1 << 16;

/// Up to this many rows, a layer takes as long as reading its weights and starting its kernels.
pub const FEW_ROWS: usize = 16;
