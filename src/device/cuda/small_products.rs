//! Products of one wave of small tiles, on `kernels/small_products_hopper.cu`. Unlike cuBLASLt's, they join a graph.

use super::Queue;
use super::epilogue::as_picture;
use crate::device::Matmul;
use rillet_base::{Dtype, Kernel, Result, TensorMaps, include_c_str};
use std::ffi::CStr;

static SOURCE: &CStr = include_c_str!(
    "../../../kernels/prelude.cuh",
    "../../../kernels/hopper.cuh",
    "../../../kernels/epilogue.cuh",
    "../../../kernels/small_products_hopper.cu"
);

const TILE_ROWS: usize = 64;
const TILE_COLUMNS: [usize; 5] = [32, 64, 96, 128, 192];
const ROW_BYTES: usize = 128;
const SHARED_BYTES: usize = 200 << 10;
/// With more, reading them is most of the time.
const MOST_WEIGHTS: usize = 1 << 22;

/// Gives whether the kernel suits the request, and has done it if so.
pub fn matmul(cuda: &Queue, Matmul { a, b, out, epilogue, constant_b }: &Matmul) -> Result<bool> {
    let ([rows, depth], outputs) = (a.dims(), b.shape()[0]);
    let suits = [a, b].into_iter().all(|x| x.dtype() == Dtype::Bf16 && TensorMaps::can_describe(x))
        && matches!(out.dtype(), Dtype::Bf16 | Dtype::F32)
        && outputs.is_multiple_of(2)
        && [out].into_iter().chain(&epilogue.bias).all(|x| x.is_aligned(2 * x.dtype().size()))
        && !epilogue.gated
        && b.elements() <= MOST_WEIGHTS;
    let grid = |columns: usize| [outputs.div_ceil(columns), rows.div_ceil(TILE_ROWS), 1];
    let narrowest =
        TILE_COLUMNS.into_iter().find(|columns| grid(*columns).iter().product::<usize>() <= cuda.gpu().multiprocessors);
    let (true, Some(columns), Some(encoder)) = (suits, narrowest, &cuda.gpu().tensor_maps) else { return Ok(false) };

    let stage_bytes = (TILE_ROWS + columns) * ROW_BYTES + 16;
    let (stages, steps) = (SHARED_BYTES / stage_bytes, (depth * a.dtype().size()).div_ceil(ROW_BYTES));
    let maps = [
        encoder.describe(&as_picture(a).at(0, 0), &[1, TILE_ROWS])?.0,
        encoder.describe(&as_picture(b).at(0, 0), &[1, columns])?.0,
    ];
    let kernel = Kernel::new(SOURCE, c"small_products")
        .define("TILE_COLUMNS", columns)
        .define("STAGES", stages)
        .shape(grid(columns), [160, 1, 1])
        .shared(stages * stage_bytes)
        .early(*constant_b);
    let kernel = kernel
        .arg(maps.as_flattened())
        .arg(out)
        .arg(out.strides()[0])
        .arg(rows as i32)
        .arg(outputs as i32)
        .arg(steps as i32);
    // SAFETY: the copy engine stays within the operands, pairs of outputs are aligned, and the request's check has covered
    // the rest.
    unsafe { cuda.launch(epilogue.pass_to(kernel, out.dtype())) }.map(|()| true)
}
