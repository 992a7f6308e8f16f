//! INT8 groups where Hopper's kernel cannot take them: conversions of their own, around a plain GEMM.

use super::Candidate;
use crate::device::cuda::Queue;
use crate::device::{self, INT8_BLOCK, Matmul};
use rillet_base::{Dtype, Result, Tensor};
use rillet_kernels::quantize::{dequantize_groups, quantize_groups};

pub(super) const UNFUSED: Candidate<Matmul> = Candidate { name: "unfused-groups", supports: |_, _| true, run };

fn run(queue: &device::Queue, cuda: &Queue, request: &Matmul) -> Result<()> {
    let mut plain = request.clone();
    if let [Some(group), _] = request.groups() {
        let (a, count, scales) = (&request.a, request.a.elements(), plain.epilogue.row_scales.take());
        plain.a = queue.scratch(Dtype::Bf16, a.shape())?;
        let kernel = dequantize_groups().define("T", Dtype::Bf16).define("BLOCKS", group / INT8_BLOCK).threads(count);
        let kernel =
            kernel.arg(a).arg(a.strides()[0]).arg(scales.as_ref()).arg(&plain.a).arg(count).arg(a.shape()[1] as u32);
        // SAFETY: two matrices of one shape, and the request's check has covered the scales.
        unsafe { cuda.launch(kernel) }?;
    }
    queue.matmul_then_quantize(plain)
}

impl Queue {
    /// See [`device::Queue::quantize_groups`].
    pub fn quantize_groups(&self, from: &Tensor, to: &Tensor, scales: &Tensor) -> Result<()> {
        let (count, row_groups) = (scales.elements(), scales.shape()[1]);
        let blocks = from.shape()[1] / row_groups / INT8_BLOCK;
        let kernel =
            quantize_groups().define("T", from.dtype()).define("BLOCKS", blocks).threads(32 * count.div_ceil(16));
        let kernel = kernel.arg(from).arg(to).arg(to.strides()[0]).arg(scales).arg(count).arg(row_groups as u32);
        // SAFETY: two matrices of one shape, whose rows are whole groups, and a scale for each group.
        unsafe { self.launch(kernel) }
    }
}
