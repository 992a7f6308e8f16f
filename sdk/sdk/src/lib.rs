//! Rust over rillet's plugin ABI. Implement [`Family`] or [`AttentionBackend`], and name it in [`export_plugin!`].
//! `docs/plugins.md` is the guide.
//!
//! Misuse of a safe function gives an error, or a panic that becomes one. What cannot be checked, such as launching a kernel
//! or replaying a graph, is `unsafe`. [`Tensor`] explains who owns memory and who may write it.

mod backend;
mod capabilities;
mod context;
mod family;
mod family_table;
mod graphs;
mod identity;
mod job;
mod kv;
mod loans;
mod memory;
mod object_tables;
mod offload;
mod operations;
mod precision;
mod ranks;
mod saved;
mod source;
mod tokenizer;
mod weights;

pub use backend::{AttentionBackend, Plan, backend_table};
pub use capabilities::Capabilities;
pub use context::{Context, Trace};
pub use family::{Cache, Decoder, Encoder, Family, Object, Sampler, Step};
pub use family_table::family_table;
pub use graphs::Graphs;
pub use job::Job;
pub use kv::{KeyTransform, Kv, KvAttention, KvRows, KvSequence, Queries};
pub use memory::{Reclaimable, Registration, Reservation};
pub use object_tables::Extension;
pub use offload::{Offloaded, Prefetch};
pub use operations::{Convolution, Geometry, Matmul};
pub use ranks::{Gathering, MakeQueries, Splitting};
pub use rillet_abi as abi;
pub use rillet_base::*;
pub use saved::{Saved, numbers, plain};
pub use source::Source;
pub use tokenizer::Tokenizer;
pub use weights::{Adapter, WeightFile, WeightRequest};

/// Defines `rillet_plugin_entry`. Every entry that it leads to catches panics, which the core could not do for it.
///
/// ```ignore
/// rillet_sdk::export_plugin!(families: [Mine], attention_backends: []);
/// ```
#[macro_export]
macro_rules! export_plugin {
    (families: [$($family:ty),*], attention_backends: [$($backend:ty),*]) => {
        #[unsafe(no_mangle)]
        extern "C" fn rillet_plugin_entry(_host: *const $crate::abi::Host) -> *const $crate::abi::Plugin {
            const FAMILIES: &[*const $crate::abi::Family] = &[$(&$crate::family_table::<$family>()),*];
            const BACKENDS: &[*const $crate::abi::AttentionBackend] = &[$(&$crate::backend_table::<$backend>()),*];
            const PLUGIN: &$crate::abi::Plugin = &$crate::abi::Plugin {
                size: size_of::<$crate::abi::Plugin>(),
                abi: $crate::abi::PLUGIN_ABI,
                host_size: size_of::<$crate::abi::Host>(),
                families: FAMILIES.as_ptr(),
                family_count: FAMILIES.len(),
                attention_backends: BACKENDS.as_ptr(),
                attention_backend_count: BACKENDS.len(),
            };
            PLUGIN
        }
    };
}
