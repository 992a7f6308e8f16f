//! Attention: choosing a backend for each request, and sequence parallelism (Ulysses and ring attention) around any backend.

mod ring;
mod router;
mod ulysses;

pub use router::{Router, pack, packed_bytes};
pub use ulysses::{Keys, Splitting, Ulysses, attend_split};
