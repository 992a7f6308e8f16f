//! GEMMs of one wave of small tiles, on `kernels/gemm/hopper_small.cu`. Unlike cuBLASLt's, they can be nodes of a
//! graph.

use super::Candidate;
use super::epilogue::as_image;
use crate::device::cuda::{Gpu, Queue};
use crate::device::{self, Matmul};
use rillet_base::{Dtype, Result, TensorMaps};
use rillet_kernels::gemm::{OperandMaps, gemm_hopper_small};

const TILE_ROWS: usize = 64;
const TILE_COLUMNS: [usize; 5] = [32, 64, 96, 128, 192];
const ROW_BYTES: usize = 128;
const SHARED_BYTES: usize = 200 << 10;
/// With more weights, reading them takes longer than the launch latency that this kernel saves.
const MAX_WEIGHTS: usize = 1 << 22;

pub(super) const GEMM: Candidate<Matmul> = Candidate { name: "hopper-small", supports, run };

fn grid(Matmul { a, b, .. }: &Matmul, tile_columns: usize) -> [usize; 3] {
    [b.shape()[0].div_ceil(tile_columns), a.shape()[0].div_ceil(TILE_ROWS), 1]
}

/// The narrowest tile with which all blocks run in one wave.
fn tile_columns(gpu: &Gpu, request: &Matmul) -> Option<usize> {
    TILE_COLUMNS.into_iter().find(|columns| grid(request, *columns).iter().product::<usize>() <= gpu.multiprocessors)
}

fn supports(gpu: &Gpu, request @ Matmul { a, b, out, epilogue, .. }: &Matmul) -> bool {
    gpu.tensor_maps.is_some()
        && [a, b].into_iter().all(|x| x.dtype() == Dtype::Bf16 && TensorMaps::can_describe(x))
        && matches!(out.dtype(), Dtype::Bf16 | Dtype::F32)
        && b.shape()[0].is_multiple_of(2)
        && [out].into_iter().chain(&epilogue.bias).all(|x| x.is_aligned(2 * x.dtype().size()))
        && !epilogue.gated
        && b.elements() <= MAX_WEIGHTS
        && tile_columns(gpu, request).is_some()
}

fn run(_: &device::Queue, cuda: &Queue, request @ Matmul { a, b, out, epilogue, constant_b }: &Matmul) -> Result<()> {
    let ([rows, depth], outputs) = (a.dims(), b.shape()[0]);
    let encoder = cuda.gpu().tensor_maps.as_ref().expect("`supports` has checked");
    let columns = tile_columns(cuda.gpu(), request).expect("`supports` has checked");
    let stage_bytes = (TILE_ROWS + columns) * ROW_BYTES + 16;
    let (stages, steps) = (SHARED_BYTES / stage_bytes, (depth * a.dtype().size()).div_ceil(ROW_BYTES));
    let maps = OperandMaps {
        inputs: encoder.describe(&as_image(a).at(0, 0), &[1, TILE_ROWS])?,
        weights: encoder.describe(&as_image(b).at(0, 0), &[1, columns])?,
    };
    let kernel = gemm_hopper_small()
        .define("TILE_COLUMNS", columns)
        .define("STAGES", stages)
        .shape(grid(request, columns), [160, 1, 1])
        .shared(stages * stage_bytes)
        .early(*constant_b);
    let kernel = kernel.arg(maps).arg(out).arg(out.strides()[0]).arg(rows as i32).arg(outputs as i32).arg(steps as i32);
    // SAFETY: TMA stays within the operands, pairs of outputs are aligned, and the request's check has covered
    // the rest.
    unsafe { cuda.launch(epilogue.pass_to(kernel, out.dtype())) }
}
