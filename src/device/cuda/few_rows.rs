//! Products of a few rows, on `kernels/few_rows.cu`.

use super::Queue;
use crate::device::Matmul;
use rillet_base::{Dtype, Kernel, Result, Tensor, include_c_str};
use std::ffi::CStr;

static SOURCE: &CStr = include_c_str!(
    "../../../kernels/prelude.cuh",
    "../../../kernels/streaming.cuh",
    "../../../kernels/epilogue.cuh",
    "../../../kernels/few_rows.cu"
);

const MOST_ROWS: usize = 16;
const BLOCK_COLUMNS: usize = 32;

/// Gives whether the kernel suits the request, and has done it if so.
pub fn matmul(cuda: &Queue, Matmul { a, b, out, epilogue, constant_b }: &Matmul) -> Result<bool> {
    let ([rows, depth], outputs) = (a.dims(), b.shape()[0]);
    let in_pieces =
        |x: &Tensor| x.is_dense_from(1) && x.is_aligned(16) && (depth * x.dtype().size()).is_multiple_of(16);
    let typed = a.dtype() == Dtype::Bf16
        && matches!(b.dtype(), Dtype::Bf16 | Dtype::Fp8)
        && matches!(out.dtype(), Dtype::Bf16 | Dtype::F32);
    if rows > MOST_ROWS
        || !typed
        || !in_pieces(a)
        || !in_pieces(b)
        || outputs.max(depth) >= 1 << 30
        || cuda.gpu().library_products
    {
        return Ok(false);
    }
    let blocks = outputs.div_ceil(BLOCK_COLUMNS);
    // Few blocks need more of both to keep enough loads in flight.
    let (warps, buffers) = if blocks <= cuda.gpu().multiprocessors { (16, 2) } else { (8, 1) };
    let kernel = Kernel::new(SOURCE, c"few_rows")
        .define("T", b.dtype())
        .define("ROW_TILES", rows.div_ceil(8))
        .define("WARPS", warps)
        .define("BUFFERS", buffers)
        .shape([blocks, 1, 1], [32 * warps, 1, 1])
        .early(*constant_b);
    let kernel = [a, b, out].into_iter().fold(kernel, |kernel, x| kernel.arg(x).arg(x.strides()[0]));
    let kernel = kernel.arg(rows as i32).arg(outputs as i32).arg(depth as i32);
    // SAFETY: both operands are read in whole aligned pieces, and the request's check has covered the rest.
    unsafe { cuda.launch(epilogue.pass_to(kernel, out.dtype())) }.map(|()| true)
}
