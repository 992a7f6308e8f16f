//! The table of tokens. A tensor rank has one run of it.

use crate::layers::linear::weight_part;
use crate::parallel::{all_reduce, own_channels};
use crate::{Loader, Streamable, add_gathered, gather, indices};
use rillet_sdk::{Context, Dtype, Result, Tensor, WeightRequest};
use std::ops::Range;

pub struct Embedding {
    table: Streamable<Tensor>,
    held: Range<usize>,
    /// The vocabulary and the width.
    pub shape: [usize; 2],
}

impl Embedding {
    pub fn load(loader: &Loader, name: &str, shape: [usize; 2]) -> Result<Self> {
        let held = own_channels(loader.context, shape[0], 1);
        let request =
            WeightRequest { name, shape: &shape, part: weight_part(0, shape[0], 1, &held), ..Default::default() };
        Ok(Self { table: Streamable::load(loader, |loader| loader.read(request))?, held, shape })
    }

    /// A token's row in this rank's table, or -1.
    pub(super) fn row_of(&self, token: u32) -> i32 {
        if self.held.contains(&(token as usize)) { token as i32 - self.held.start as i32 } else { -1 }
    }

    /// `rows` is what `row_of` gave, on the device.
    pub(super) fn look_up(&self, context: &Context, rows: &Tensor, out: &Tensor) -> Result<()> {
        let table = self.table.get(context)?;
        if context.layout().tensor.count == 1 {
            return gather(context, &table, rows, out);
        }
        context.zero(out)?;
        all_reduce(context, out, |part| add_gathered(context, &table, rows, part))
    }

    pub fn embed(&self, context: &Context, tokens: impl IntoIterator<Item = u32>, out: &Tensor) -> Result<()> {
        let rows = indices(tokens.into_iter().map(|token| self.row_of(token)), &out.shape()[..1]);
        self.look_up(context, &context.stage(&rows, Dtype::I32)?, out)
    }
}
