//! Planning device memory, and offloading layers.

pub(crate) mod offload;
pub(crate) mod planner;

pub use offload::{Cursor, Layers, Matrices, Streamable};
mod resident;

pub use planner::{Footprint, MemoryEstimate, MemoryPlan, MemoryPlanner, MemoryStrategy, amount, bytes_of};
pub use resident::{Resident, Unloading};
