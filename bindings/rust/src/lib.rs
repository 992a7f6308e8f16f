//! Safe Rust over `rillet.h`, which documents each call. The library is opened when it is first needed.

mod encoder;
mod error;
mod job;
mod launch;
mod library;
mod objects;
mod options;
mod platform;
mod player;
mod runtime;
mod saving;
mod settings;
mod tensor;

pub use encoder::{Encoder, Pixels};
pub use error::{Error, Result};
pub use launch::{Rank, exit_code, on_ranks, while_supervising};
pub use library::open_library;
pub use objects::{Cache, Canceller, Decoder, Frames, Model, Sampler, Step};
pub use options::Options;
pub use player::{Controls, Player, PlayerFrame};
pub use rillet_abi as abi;
pub use runtime::{Observer, Runtime, probe, probe_plugins, probe_with, ranks_id};
pub use settings::Settings;
pub use tensor::{Data, Tensor, View, read_tensors, serialize_tensors, write_tensors};
