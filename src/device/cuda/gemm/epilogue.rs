//! The epilogue of a GEMM or a convolution, as `kernels/gemm/epilogue.cuh` takes it.

use crate::device::cuda::Queue;
use crate::device::{Epilogue, INT8_BLOCK};
use rillet_base::{Dtype, Kernel, Result, Tensor};
use rillet_kernels::gemm::{self, EpilogueParts, Layout};

impl Epilogue {
    pub(super) fn is_empty(&self) -> bool {
        self.tensors().next().is_none() && !self.gelu && !self.gated && !self.accumulate
    }

    /// Specialises a kernel for this epilogue, and appends the epilogue as its next argument.
    pub(super) fn pass_to(&self, kernel: Kernel, out: Dtype) -> Kernel {
        self.pass_with_groups_to(kernel, out, [None; 2])
    }

    /// As [`Self::pass_to`]. `groups` is as [`Matmul::groups`](crate::device::Matmul::groups) gives it.
    pub(super) fn pass_with_groups_to(&self, kernel: Kernel, out: Dtype, groups: [Option<usize>; 2]) -> Kernel {
        let [wide_groups, wide_out_groups] = groups.map(|group| group == Some(2 * INT8_BLOCK));
        let Self { row_scales, column_scales, bias, addend, out_scales, .. } = self;
        let parts = EpilogueParts {
            column_scales: column_scales.is_some(),
            add_bias: bias.is_some(),
            gelu: self.gelu,
            addend: addend.is_some(),
            accumulate: self.accumulate,
            row_scales: row_scales.is_some() && groups[0].is_none(),
            gated: self.gated,
            group_scales: groups[0].is_some(),
            wide_groups,
            wide_out_groups,
        };
        let argument = gemm::Epilogue {
            row_scales: row_scales.into(),
            column_scales: column_scales.into(),
            out_scales: out_scales.into(),
            bias: bias.into(),
            addend: addend.into(),
            addend_strides: addend.as_ref().map_or([0; 4], strides),
        };
        kernel
            .define("OUT", out)
            .define("BIAS", bias.as_ref().map_or(Dtype::F32, Tensor::dtype))
            .define("EPILOGUE", parts.bits())
            .arg(argument)
    }

    /// Runs the epilogue as a kernel of its own, on a library's result. Both tensors are `[T, H, W, columns]`, with
    /// dense columns.
    pub(super) fn apply(&self, cuda: &Queue, acc: &Tensor, out: &Tensor) -> Result<()> {
        let aligned = |x: &Tensor, vector: usize| x.is_aligned((vector * x.dtype().size()).min(16));
        let vectors = [acc, out].into_iter().chain(&self.column_scales).chain(&self.bias);
        let suits =
            |vector: &usize| out.shape()[3].is_multiple_of(*vector) && vectors.clone().all(|x| aligned(x, *vector));
        let vector = [8, 4].into_iter().find(suits).unwrap_or(1);
        let kernel = gemm::apply_epilogue().define("ACC", acc.dtype()).define("VECTOR", vector);
        let layout = Layout { shape: out.dims(), acc_strides: strides(acc), out_strides: strides(out) };
        let kernel = kernel.threads(out.elements() / vector).arg(acc).arg(out).arg(layout);
        // SAFETY: the accumulators cover the output, and the request's check has covered the others.
        unsafe { cuda.launch(self.pass_to(kernel, out.dtype())) }
    }
}

fn strides(video: &Tensor) -> [isize; 4] {
    std::array::from_fn(|axis| video.strides()[axis])
}

/// A matrix as `[1, 1, rows, columns]`: one frame of an image with one row of pixels.
pub(super) fn as_image(matrix: &Tensor) -> Tensor {
    let rows = matrix.shape()[0];
    matrix.split(0, rows).split(1, rows)
}
