//! How a family's work is shared among ranks.

use crate::{Context, Error};
use core::ffi::c_void;

/// The ways in which a model can be split. But for the heads, a count of 0 or 1 means that it cannot be split that way.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Divisible {
    pub size: usize,
    /// Those of the attention whose tokens are split. With one head they go round a ring, and with 0 they stay whole.
    pub heads: usize,
    pub key_heads: usize,
    /// The most tensor ranks that its layers have channels for.
    pub tensor_ranks: usize,
    /// The most guidance branches of a request, and those of a usual one.
    pub branches: usize,
    pub usual_branches: usize,
    /// The fewest of any layer.
    pub experts: usize,
    /// 1 when it honours `split_weights`.
    pub splits_weights: u32,
    /// 1 when it is so large that its ranks should split the tensors, unless the user chooses.
    pub prefers_tensor_ranks: u32,
}

/// Some ranks, this one among them. Member `i` is rank `first + i * stride`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Group {
    /// This rank's place among the members.
    pub index: usize,
    pub count: usize,
    pub first: usize,
    pub stride: usize,
}

/// This rank's part in a model.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct RanksLayout {
    /// Set by the plugin.
    pub size: usize,
    pub all: Group,
    /// They have the same tokens, and each has some of the heads and channels.
    pub tensor: Group,
    /// Each has a run of one branch's tokens.
    pub sequence: Group,
    /// Those of `sequence` that share the heads within attention.
    pub ulysses: Group,
    /// Branch `i` runs on member `i % count`.
    pub guidance: Group,
    /// Those with the same heads and channels: the sequence groups of every guidance rank, one after another.
    pub replicas: Group,
    /// 1 when each of `all` has whole experts of its own.
    pub split_experts: u32,
    /// 1 when each of `sequence` keeps a part of each layer's weights, and gathers the rest as it comes to the layer.
    pub split_weights: u32,
}

/// How some tokens are shared. A rank has the `front` ones, its own run and the `rear` ones, in that order.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Cut {
    /// Joint tokens, which are the same on every rank.
    pub front: usize,
    pub rear: usize,
    /// The length of the run of each member of `sequence`.
    pub runs: *const usize,
}

/// How one sequence of an attention is shared.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Split {
    pub queries: Cut,
    /// Those of its last extent, or its new tokens. Earlier extents are the same on every rank.
    pub keys: Cut,
}

/// Makes an attention span the ranks of `sequence`, which all ask for it. Each gives the queries and keys that it has, with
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
