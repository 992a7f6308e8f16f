//! Products and convolutions on `kernels/products_hopper.cu`. Each function gives whether the kernel suits the request,
//! and has done it if so.

use super::Queue;
use super::epilogue::as_picture;
use crate::device::{self, Convolution, Epilogue, Matmul};
use rillet_base::{Dtype, Kernel, Result, Tensor, TensorMap, TensorMaps, include_c_str};
use std::ffi::CStr;

static SOURCE: &CStr = include_c_str!(
    "../../../kernels/prelude.cuh",
    "../../../kernels/hopper.cuh",
    "../../../kernels/epilogue.cuh",
    "../../../kernels/products_hopper.cu"
);

const MOST_FRAMES: usize = 8;
const ROW_BYTES: usize = 128;
const SHARED_BYTES: usize = 227 << 10;
/// Two pieces of 16 rows for each of eight warps.
const PIECE_BYTES: usize = 2 * 16 * 8 * ROW_BYTES;
/// What stays in the L2 cache while other data streams through it.
const CACHED_BYTES: usize = 12 << 20;

struct Problem<'a> {
    /// Each `[H, W, C]`.
    frames: &'a [Tensor],
    /// `[O, KT, KH, KW, C]`
    weight: &'a Tensor,
    out: &'a Tensor,
    /// Above, and to the left.
    padding: [usize; 2],
    epilogue: &'a Epilogue,
}

#[derive(Clone, Copy)]
struct Tiles {
    columns: usize,
    width: usize,
    height: usize,
    of_points: usize,
    of_columns: usize,
}

impl Tiles {
    /// The tiles with which the last block finishes soonest.
    fn choose(out: &Tensor, outputs: usize, taps_y: usize, blocks: usize) -> Self {
        let [frames, rows, row_points, out_columns] = out.dims();
        let with = |columns: usize, points: usize| {
            let width = if rows == 1 && taps_y == 1 { points } else { 16 };
            let of_points = frames * row_points.div_ceil(width) * rows.div_ceil(points / width);
            Self { columns, width, height: points / width, of_points, of_columns: outputs.div_ceil(columns) }
        };
        if let Some(columns) = [16, 64, 96, 128].into_iter().find(|columns| outputs <= *columns) {
            return with(columns, 256);
        }
        // Outputs leave a whole row of shared memory at a time.
        let able = [256, 192, 128]
            .into_iter()
            .filter(|columns| (columns / (outputs / out_columns) * out.dtype().size()).is_multiple_of(ROW_BYTES));
        // A narrower tile loads more for each product.
        let time = |tiles: &Self| tiles.count().div_ceil(blocks) * (tiles.columns + 48);
        able.map(|columns| with(columns, 128)).min_by_key(time).expect("256 always suits")
    }

    fn count(&self) -> usize {
        self.of_points * self.of_columns
    }
}

fn launch(
    cuda: &Queue,
    encoder: &TensorMaps,
    Problem { frames, weight, out, padding, epilogue }: Problem,
) -> Result<()> {
    let ([outputs, taps_t, taps_y, taps_x, channels], [count, height, width, _]) = (weight.dims(), out.dims());
    let blocks = cuda.gpu().multiprocessors / 2 * 2;
    let tiles = Tiles::choose(out, outputs, taps_y, blocks);
    let box_rows = tiles.height + taps_y - 1;
    let shared = |stages: usize| {
        let boxes = (stages + 2 * taps_y - 2) / taps_y;
        (boxes * box_rows * tiles.width + stages * tiles.columns) * ROW_BYTES + PIECE_BYTES + 16 * stages
    };
    let stages = (2..=12).rfind(|stages| shared(*stages) <= SHARED_BYTES).expect("two stages fit");

    let mut maps = [TensorMap::default(); MOST_FRAMES + 2];
    for (map, frame) in maps.iter_mut().zip(frames) {
        *map = encoder.describe(frame, &[box_rows, tiles.width])?;
    }
    let taps = if weight.is_dense() {
        weight.reshape(&[outputs, taps_t * taps_y * taps_x, channels])
    } else {
        weight.at(1, 0).at(1, 0)
    };
    maps[MOST_FRAMES] = encoder.describe(&taps, &[tiles.columns / 2, 1])?;
    maps[MOST_FRAMES + 1] = encoder.describe(out, &[1, 1, 16])?;

    let depth_bytes = channels * weight.dtype().size();
    // A band is a wave of blocks, or more if its points stay in the cache while many weights pass.
    let cached =
        if tiles.of_columns > 12 { CACHED_BYTES / (tiles.width * tiles.height * depth_bytes * taps_t) } else { 0 };
    let band = blocks.div_ceil(tiles.of_columns).max(12).max(cached).next_multiple_of(2);
    let geometry =
        [count, height, width, outputs, depth_bytes.div_ceil(ROW_BYTES), taps_t, taps_x, padding[0], padding[1], band];
    let kernel = Kernel::new(SOURCE, c"products")
        .define("T", weight.dtype())
        .define("TILE_COLUMNS", tiles.columns)
        .define("TILE_WIDTH", tiles.width)
        .define("STRIPS", tiles.width * tiles.height / 128)
        .define("TAPS_Y", taps_y)
        .define("STAGES", stages)
        .shape([tiles.count().next_multiple_of(2).min(blocks), 1, 1], [384, 1, 1])
        .shared(shared(stages))
        .arg(maps.map(|map| map.0).as_flattened())
        .arg(geometry.map(|number| number as i32).as_slice());
    // SAFETY: the copy engine stays within the tensors, and the request's check has covered the epilogue's.
    unsafe { cuda.launch(epilogue.pass_to(kernel, out.dtype())) }
}

/// The copy engine writes whole pieces of 16 bytes, even past the end of a row.
fn can_store(out: &Tensor) -> bool {
    TensorMaps::can_describe(out) && (out.shape()[out.rank() - 1] * out.dtype().size()).is_multiple_of(16)
}

/// Columns are finished in pairs.
fn suits(operands: &[&Tensor], out: &Tensor, epilogue: &Epilogue) -> bool {
    let dtype = operands[0].dtype();
    matches!(dtype, Dtype::Bf16 | Dtype::Fp8)
        && matches!(out.dtype(), Dtype::Bf16 | Dtype::Fp8)
        && operands.iter().all(|operand| operand.dtype() == dtype && TensorMaps::can_describe(operand))
        && out.shape()[out.rank() - 1].is_multiple_of(2)
        && [&epilogue.column_scales, &epilogue.bias].into_iter().flatten().all(|vector| vector.is_aligned(8))
}

pub fn matmul(cuda: &Queue, Matmul { a, b, out, epilogue, .. }: &Matmul) -> Result<bool> {
    let (Some(encoder), [outputs, depth]) = (&cuda.gpu().tensor_maps, b.dims()) else { return Ok(false) };
    if !suits(&[a, b], out, epilogue) || !can_store(out) || (epilogue.gated && outputs <= 128) {
        return Ok(false);
    }
    let out = as_picture(out);
    if a.dtype() == Dtype::Bf16 && !epilogue.gated {
        // In bf16 it beats cuBLASLt only on long sums or with an activation, and only when its waves are full.
        let blocks = cuda.gpu().multiprocessors;
        let count = Tiles::choose(&out, outputs, 1, blocks).count();
        if !(epilogue.gelu || depth >= 8192) || outputs < 1024 || 100 * count < 95 * count.next_multiple_of(blocks) {
            return Ok(false);
        }
    }
    let (frames, weight) = ([as_picture(a).at(0, 0)], b.split(1, depth).split(2, depth).split(3, depth));
    launch(cuda, encoder, Problem { frames: &frames, weight: &weight, out: &out, padding: [0; 2], epilogue })
        .map(|()| true)
}

pub fn convolve(queue: &device::Queue, cuda: &Queue, request: &Convolution) -> Result<bool> {
    let Convolution { inputs, weight, out, stride, pad_before, pad_after, epilogue } = request;
    let (Some(encoder), [outputs, taps_t, taps_y, ..]) = (&cuda.gpu().tensor_maps, weight.dims::<5>()) else {
        return Ok(false);
    };
    let regular = *stride == [1; 3] && pad_before[0] + pad_after[0] == 0 && taps_t <= 3 && taps_y <= 3;
    if !regular || !suits(&inputs.iter().chain([weight]).collect::<Vec<_>>(), out, epilogue) {
        return Ok(false);
    }
    let direct = can_store(out);
    let padded = || queue.scratch(out.dtype(), &[&out.shape()[..3], &[outputs.next_multiple_of(8)]].concat());
    let target = if direct { out.clone() } else { padded()?.slice(3, 0..outputs) };
    let (frames, run) = (request.frames(), MOST_FRAMES + 1 - taps_t);
    for first in (0..out.shape()[0]).step_by(run) {
        let part = first..out.shape()[0].min(first + run);
        let epilogue = &Epilogue {
            addend: epilogue.addend.as_ref().map(|addend| addend.slice(0, part.clone())),
            ..epilogue.clone()
        };
        let (frames, out) = (&frames[first..part.end + taps_t - 1], &target.slice(0, part));
        launch(cuda, encoder, Problem { frames, weight, out, padding: [pad_before[1], pad_before[2]], epilogue })?;
    }
    if !direct {
        queue.copy(&target, out)?;
    }
    Ok(true)
}
