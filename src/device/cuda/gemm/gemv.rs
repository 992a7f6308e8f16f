//! GEMV: GEMMs of a few rows, as in text decoding, on `kernels/gemm/gemv.cu`.

use super::Candidate;
use crate::device::cuda::{Gpu, Queue};
use crate::device::{self, Matmul};
use rillet_base::{Dtype, Result, Tensor};

const MAX_ROWS: usize = 16;
const BLOCK_COLUMNS: usize = 32;

pub(super) const GEMM: Candidate<Matmul> = Candidate { name: "gemv", supports, run };

fn supports(gpu: &Gpu, Matmul { a, b, out, .. }: &Matmul) -> bool {
    let ([rows, depth], outputs) = (a.dims(), b.shape()[0]);
    let in_pieces =
        |x: &Tensor| x.is_dense_from(1) && x.is_aligned(16) && (depth * x.dtype().size()).is_multiple_of(16);
    let typed = a.dtype() == Dtype::Bf16
        && matches!(b.dtype(), Dtype::Bf16 | Dtype::Fp8 | Dtype::I8)
        && matches!(out.dtype(), Dtype::Bf16 | Dtype::F32);
    rows <= MAX_ROWS && typed && in_pieces(a) && in_pieces(b) && outputs.max(depth) < 1 << 30 && !gpu.library_products
}

fn run(_: &device::Queue, cuda: &Queue, Matmul { a, b, out, epilogue, constant_b }: &Matmul) -> Result<()> {
    let ([rows, depth], outputs) = (a.dims(), b.shape()[0]);
    let blocks = outputs.div_ceil(BLOCK_COLUMNS);
    // With few blocks, each needs more warps and buffers to keep enough loads in flight.
    let warps = if blocks <= cuda.gpu().multiprocessors { 16 } else { 8 };
    // A load of 8-bit weights is multiplied by twice as many inputs. Beyond 8 rows, those leave no registers for a second buffer.
    let buffers = if warps == 16 && (rows <= 8 || b.dtype() == Dtype::Bf16) { 2 } else { 1 };
    let kernel = rillet_kernels::gemm::gemv()
        .define("T", b.dtype())
        .define("ROW_TILES", rows.div_ceil(8))
        .define("WARPS", warps)
        .define("BUFFERS", buffers)
        .shape([blocks, 1, 1], [32 * warps, 1, 1])
        .early(*constant_b);
    let kernel = [a, b, out].into_iter().fold(kernel, |kernel, x| kernel.arg(x).arg(x.strides()[0]));
    let kernel = kernel.arg(rows as i32).arg(outputs as i32).arg(depth as i32);
    // SAFETY: both operands are read in whole aligned pieces, and the request's check has covered the rest.
    unsafe { cuda.launch(epilogue.pass_to(kernel, out.dtype())) }
}
