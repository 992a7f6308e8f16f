//! How a family's work is shared among ranks.

use crate::{Context, Error};
use core::ffi::c_void;

/// The kinds of parallelism that a model supports. But for the heads, a count of 0 or 1 means that it cannot be split that way.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Divisible {
    pub size: usize,
    /// The query heads of the attention whose tokens are sharded. With 1, only ring attention can shard them; with 0, nothing
    /// does.
    pub heads: usize,
    pub key_heads: usize,
    /// The most tensor ranks that its layers have channels for.
    pub tensor_ranks: usize,
    /// The most classifier-free guidance branches of a request, and those of a usual one.
    pub branches: usize,
    pub usual_branches: usize,
    /// The experts of the MoE layer that has the fewest.
    pub experts: usize,
    /// 1 when the family supports `split_weights`.
    pub splits_weights: u32,
    /// 1 when the model is so large that tensor parallelism should come first, unless the user chooses.
    pub prefers_tensor_ranks: u32,
}

/// A process group: some ranks, this one among them. Member `i` is rank `first + i * stride`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Group {
    /// This rank's place among the members.
    pub index: usize,
    pub count: usize,
    pub first: usize,
    pub stride: usize,
}

/// This rank's process groups, one for each kind of parallelism.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RanksLayout {
    /// Set by the plugin.
    pub size: usize,
    pub all: Group,
    /// Tensor parallelism: the members have the same tokens, and each has some of the heads and channels.
    pub tensor: Group,
    /// Sequence parallelism: each member has a shard of one branch's tokens.
    pub sequence: Group,
    /// Ulysses attention: the members of `sequence` that trade tokens for heads by an all-to-all.
    pub ulysses: Group,
    /// Guidance (CFG) parallelism: branch `i` runs on member `i % count`.
    pub guidance: Group,
    /// The ranks with the same heads and channels: the sequence groups of every guidance rank, one after another.
    pub replicas: Group,
    /// Expert parallelism: 1 when each of `all` has whole experts of its own.
    pub split_experts: u32,
    /// Weight sharding, as in FSDP: 1 when each of `sequence` keeps a part of each layer's weights, and all-gathers the rest
    /// as it comes to the layer.
    pub split_weights: u32,
}

/// How some tokens are sharded. A rank has the `front` ones, its own shard and the `rear` ones, in that order.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Cut {
    /// Tokens that are replicated on every rank, such as a prompt's.
    pub front: usize,
    pub rear: usize,
    /// The length of the shard of each member of `sequence`.
    pub runs: *const usize,
}

/// How one sequence of an attention is sharded.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Split {
    pub queries: Cut,
    /// The sharding of its last extent, or of its new tokens. Earlier extents are the same on every rank.
    pub keys: Cut,
}

/// Sequence-parallel attention (Ulysses and ring), which all the ranks of `sequence` ask for. Each gives the queries and keys that it has, with
/// all their heads, and gets those queries' results. `ranges` and `bias` are whole, as one rank would give them. There is no
/// FP8 input and no log-sum-exp.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Splitting {
    pub size: usize,
    /// One for each sequence.
    pub splits: *const Split,
    /// Unless 0, only this many channels of each query and key head are not zero, and only they are sent.
    pub channels: usize,
    /// Optional: writes the queries. It is called once the keys and values are on their way.
    pub make_queries: Option<unsafe extern "C" fn(user: *mut c_void, context: *mut Context) -> *mut Error>,
    pub user: *mut c_void,
}
