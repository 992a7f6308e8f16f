//! Reading checkpoints, configs and LoRAs.
//!
//! A family writes one constructor for each part of its model, which reads tensors by name through a [`Loader`].
//! [`SharedPart`] first runs it as a dry run, which checks every name and shape and counts the bytes, and runs it for
//! real when the part is first needed. A [`Checkpoint`] says where the tensors are, and which LoRAs to merge into them.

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
pub use releases::{release_name, releases};
pub use shared_part::{AnyPart, SharedPart};
pub use weight_cache::{GATED_RUN, LoadOverrides, WeightCache};
