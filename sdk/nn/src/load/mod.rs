//! Reading checkpoints, configs and LoRAs.

pub(crate) mod checkpoint;
pub(crate) mod config;
pub(crate) mod lazy_part;
pub(crate) mod loader;
pub(crate) mod lora;
pub(crate) mod releases;
pub(crate) mod shared_part;
pub(crate) mod weight_cache;

pub use checkpoint::Checkpoint;
pub use config::{ConfigSection, read_config};
pub use lazy_part::{CheckedFile, LazyPart};
pub use loader::{DryRun, Loader};
pub use lora::Lora;
pub use releases::releases;
pub use shared_part::{AnyPart, SharedPart};
pub use weight_cache::{GATED_RUN, LoadOverrides, WeightCache};
