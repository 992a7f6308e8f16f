//! The objects behind the API's handles.

mod array;
mod batch;
mod cache;
mod decoder;
mod encoder;
mod fingerprint;
mod history;
mod inputs;
mod model;
mod precompile;
mod runtime;
mod sampler;
mod saving;
mod stateful;

pub use array::Array;
pub use batch::step_batch;
pub use cache::Cache;
pub use decoder::Decoder;
pub use encoder::Encoder;
pub use model::Model;
pub use runtime::{Runtime, probe};
pub use sampler::Sampler;
pub use saving::Savable;
