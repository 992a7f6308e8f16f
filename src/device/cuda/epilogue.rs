//! What follows the sums of a product or a convolution, as `kernels/epilogue.cuh` takes it.

use super::Queue;
use crate::device::Epilogue;
use rillet_base::{Dtype, Kernel, Result, Tensor, include_c_str};
use std::ffi::CStr;

static FINISH: &CStr =
    include_c_str!("../../../kernels/prelude.cuh", "../../../kernels/epilogue.cuh", "../../../kernels/finish.cu");

impl Epilogue {
    pub(super) fn is_empty(&self) -> bool {
        self.tensors().next().is_none() && !self.gelu && !self.gated && !self.accumulate
    }

    /// Specialises a kernel for it, and makes it the kernel's next argument.
    pub(super) fn pass_to(&self, kernel: Kernel, out: Dtype) -> Kernel {
        let Self { row_scales, column_scales, bias, addend, out_scales, .. } = self;
        let parts = [
            column_scales.is_some(),
            bias.is_some(),
            self.gelu,
            addend.is_some(),
            self.accumulate,
            row_scales.is_some(),
            self.gated,
        ];
        let addresses =
            [row_scales, column_scales, out_scales, bias, addend].map(|x| x.as_ref().map_or(0, |x| x.data() as isize));
        kernel
            .define("OUT", out)
            .define("BIAS", bias.as_ref().map_or(Dtype::F32, Tensor::dtype))
            .define("EPILOGUE", parts.iter().rev().fold(0, |bits, present| bits << 1 | u32::from(*present)))
            .arg([&addresses[..], addend.as_ref().map_or(&[0; 4][..], Tensor::strides)].concat().as_slice())
    }

    /// Runs it alone, after a library's product. Both tensors are `[T, H, W, columns]` with dense channels.
    pub(super) fn finish(&self, cuda: &Queue, sums: &Tensor, out: &Tensor) -> Result<()> {
        let aligned = |x: &Tensor, vector: usize| x.is_aligned((vector * x.dtype().size()).min(16));
        let vectors = [sums, out].into_iter().chain(&self.column_scales).chain(&self.bias);
        let suits =
            |vector: &usize| out.shape()[3].is_multiple_of(*vector) && vectors.clone().all(|x| aligned(x, *vector));
        let vector = [8, 4].into_iter().find(suits).unwrap_or(1);
        let kernel = Kernel::new(FINISH, c"finish").define("SUM", sums.dtype()).define("VECTOR", vector);
        let layout = [bytemuck::cast_slice(out.shape()), sums.strides(), out.strides()].concat();
        let kernel = kernel.threads(out.elements() / vector).arg(sums).arg(out).arg(layout.as_slice());
        // SAFETY: the sums cover the output, and the request's check has covered the others.
        unsafe { cuda.launch(self.pass_to(kernel, out.dtype())) }
    }
}

/// A matrix as a picture of one row.
pub(super) fn as_picture(matrix: &Tensor) -> Tensor {
    let rows = matrix.shape()[0];
    matrix.split(0, rows).split(1, rows)
}
