//! The activations of large batches. They move to whichever stream comes first in a batch, so a crowd has one set and
//! not one each.

use rillet_sdk::{Context, Dtype, Result, Tensor};
use std::cell::{Cell, RefCell};

/// Every pass asks for its buffers in the same order.
#[derive(Default)]
pub struct Workspace {
    buffers: RefCell<Vec<Tensor>>,
    taken: Cell<usize>,
}

impl Workspace {
    pub fn is_empty(&self) -> bool {
        self.buffers.borrow().is_empty()
    }

    pub fn begin_pass(&self) -> &Self {
        self.taken.set(0);
        self
    }

    pub fn take(&self, context: &Context, dtype: Dtype, shape: &[usize]) -> Result<Tensor> {
        let (mut buffers, index) = (self.buffers.borrow_mut(), self.taken.replace(self.taken.get() + 1));
        let bytes = Tensor::bytes_for(dtype, shape)?;
        if buffers.get(index).is_none_or(|buffer| buffer.bytes() < bytes) {
            // The old buffer is freed in the order of the CUDA stream that made it, which may be another.
            context.wait()?;
            let (larger, end) = (context.owned(Dtype::U8, &[bytes + bytes / 8])?, buffers.len().min(index + 1));
            buffers.splice(index..end, [larger]);
        }
        Ok(buffers[index].slice(0, 0..bytes).reinterpret(dtype, shape))
    }
}
