//! Planning device memory, offloading layers, and letting the runtime unload idle parts.

mod offload;
mod planner;
mod resident;

pub use offload::{Cursor, Layers, Matrices, Streamable};
pub use planner::{Footprint, MemoryEstimate, MemoryPlan, MemoryPlanner, MemoryStrategy, amount, bytes_of};
pub use resident::{Resident, Unloading};
