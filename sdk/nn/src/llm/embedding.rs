//! The token embedding table, which tensor parallelism splits by vocabulary.

use crate::layers::linear::weight_part;
use crate::parallel::{all_reduce, own_channels};
use crate::{Loader, Streamable, add_gathered, gather, indices};
use rillet_sdk::{Context, Dtype, Result, Tensor, WeightRequest};
use std::ops::Range;

/// A language model's token embeddings.
pub struct Embedding {
    table: Streamable<Tensor>,
    /// The token ids that this tensor-parallel rank has.
    shard: Range<usize>,
    /// The vocabulary size and the hidden size.
    pub shape: [usize; 2],
}

impl Embedding {
    /// Reads this rank's shard of the tensor `name`, whose whole shape is `[vocabulary, width]`.
    pub fn load(loader: &Loader, name: &str, shape: [usize; 2]) -> Result<Self> {
        let shard = own_channels(loader.context, shape[0], 1);
        let request =
            WeightRequest { name, shape: &shape, part: weight_part(0, shape[0], 1, &shard), ..Default::default() };
        Ok(Self { table: Streamable::load(loader, |loader| loader.read(request))?, shard, shape })
    }

    /// A token's index in this rank's shard, or -1 if another rank has it.
    pub(super) fn local_index(&self, token: u32) -> i32 {
        if self.shard.contains(&(token as usize)) { token as i32 - self.shard.start as i32 } else { -1 }
    }

    /// `local_indices` holds results of [`Self::local_index`], on the device.
    pub(super) fn look_up(&self, context: &Context, local_indices: &Tensor, out: &Tensor) -> Result<()> {
        let table = self.table.get(context)?;
        if context.layout().tensor.count == 1 {
            return gather(context, &table, local_indices, out);
        }
        context.zero(out)?;
        all_reduce(context, out, |part| add_gathered(context, &table, local_indices, part))
    }

    /// Writes each token's embedding to a row of `out`.
    pub fn embed(&self, context: &Context, tokens: impl IntoIterator<Item = u32>, out: &Tensor) -> Result<()> {
        let local_indices = indices(tokens.into_iter().map(|token| self.local_index(token)), &out.shape()[..1]);
        self.look_up(context, &context.stage(&local_indices, Dtype::I32)?, out)
    }
}
