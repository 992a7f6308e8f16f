//! GEMMs and convolutions on `kernels/gemm/hopper.cu`.

use super::Candidate;
use super::epilogue::as_image;
use super::implicit::{ImplicitGemm, is_regular, launch_convolution, launch_gemm};
use crate::device::cuda::{Gpu, Queue};
use crate::device::{self, Convolution, Epilogue, Matmul};
use rillet_base::{Dtype, Result, Tensor, TensorMaps};
use rillet_kernels::gemm::{Geometry, Maps, gemm_hopper};

pub(super) const GEMM: Candidate<Matmul> = Candidate { name: "hopper", supports: supports_gemm, run: gemm };
pub(super) const CONVOLUTION: Candidate<Convolution> =
    Candidate { name: "hopper", supports: supports_convolution, run: convolve };

const ROW_BYTES: usize = 128;
const SHARED_BYTES: usize = 227 << 10;
/// The output's staging buffers: two pieces of 16 rows for each of eight warps.
const PIECE_BYTES: usize = 2 * 16 * 8 * ROW_BYTES;
/// About how much stays in the L2 cache while other data streams through it.
const CACHED_BYTES: usize = 12 << 20;

#[derive(Clone, Copy)]
struct Tiles {
    columns: usize,
    width: usize,
    height: usize,
    pixel_tiles: usize,
    column_tiles: usize,
}

impl Tiles {
    /// The tiles with which the last block finishes soonest. `groups` is as [`Matmul::groups`] gives it.
    fn choose(out: &Tensor, outputs: usize, taps_y: usize, blocks: usize, groups: [Option<usize>; 2]) -> Self {
        let [frames, rows, row_pixels, out_columns] = out.dims();
        // A tile writes whole groups, if need be in two passes.
        let group_columns = groups[1].unwrap_or(0) * (outputs / out_columns);
        let with = |columns: usize, pixels: usize| {
            let width = if rows == 1 && taps_y == 1 { pixels } else { 16 };
            let pixel_tiles = frames * row_pixels.div_ceil(width) * rows.div_ceil(pixels / width);
            let column_tiles = outputs.div_ceil(columns.max(group_columns));
            Self { columns, width, height: pixels / width, pixel_tiles, column_tiles }
        };
        if group_columns > 128 {
            return with(256, 128);
        }
        // The kernel takes INT8 groups only in tiles of 128 pixels.
        if let Some(columns) = [16, 64, 96, 128].into_iter().find(|columns| outputs <= *columns && groups == [None; 2])
        {
            return with(columns, 256);
        }
        // Outputs leave a whole row of shared memory at a time.
        let able = [256, 192, 128]
            .into_iter()
            .filter(|columns| (columns / (outputs / out_columns) * out.dtype().size()).is_multiple_of(ROW_BYTES));
        // A narrower tile loads more for each multiplication.
        let time = |tiles: &Self| tiles.count().div_ceil(blocks) * (tiles.columns + 48);
        able.map(|columns| with(columns, 128)).min_by_key(time).expect("256 always suits")
    }

    fn count(&self) -> usize {
        self.pixel_tiles * self.column_tiles
    }
}

fn launch(cuda: &Queue, gemm: ImplicitGemm, groups: [Option<usize>; 2]) -> Result<()> {
    let (ImplicitGemm { winograd, frames, weight, out, padding, epilogue }, [count, used_taps_t]) =
        (&gemm, gemm.frames_and_taps());
    let ([outputs, taps_t, taps_y, taps_x, channels], [_, height, width, _]) = (weight.dims(), out.dims());
    let encoder = cuda.gpu().tensor_maps.as_ref().expect("`supports` has checked");
    // Blocks come in clusters of two.
    let blocks = cuda.gpu().multiprocessors / 2 * 2;
    let tiles = Tiles::choose(&out.slice(0, 0..count), outputs, taps_y, blocks, groups);
    let box_rows = tiles.height + taps_y - 1;
    let shared = |stages: usize| {
        let boxes = (stages + 2 * taps_y - 2) / taps_y;
        (boxes * box_rows * tiles.width + stages * tiles.columns) * ROW_BYTES + PIECE_BYTES + 16 * stages
    };
    let stages = (2..=12).rfind(|stages| shared(*stages) <= SHARED_BYTES).expect("two stages fit");

    let mut maps = Maps::default();
    for (map, frame) in maps.frames.iter_mut().zip(*frames) {
        *map = encoder.describe(frame, &[box_rows, tiles.width])?;
    }
    let taps = if weight.is_dense() {
        weight.reshape(&[outputs, taps_t * taps_y * taps_x, channels])
    } else {
        weight.at(1, 0).at(1, 0)
    };
    maps.weights = encoder.describe(&taps, &[tiles.columns / 2, 1])?;
    maps.out = encoder.describe(out, &[1, 1, 16])?;

    let depth_bytes = channels * weight.dtype().size();
    // A band is one wave of blocks, or more if its pixels stay in L2 while many weights pass.
    let cached =
        if tiles.column_tiles > 12 { CACHED_BYTES / (tiles.width * tiles.height * depth_bytes * taps_t) } else { 0 };
    let band = blocks.div_ceil(tiles.column_tiles).max(12).max(cached).next_multiple_of(2);
    let geometry = Geometry {
        frames: count as i32,
        height: height as i32,
        width: width as i32,
        outputs: outputs as i32,
        depth_steps: depth_bytes.div_ceil(ROW_BYTES) as i32,
        taps_t: used_taps_t as i32,
        taps_x: taps_x as i32,
        pad_y: padding[0] as i32,
        pad_x: padding[1] as i32,
        band: band as i32,
    };
    let kernel = gemm_hopper()
        .define("T", weight.dtype())
        .define("TILE_COLUMNS", tiles.columns)
        .define("TILE_WIDTH", tiles.width)
        .define("STRIPS", tiles.width * tiles.height / 128)
        .define("TAPS_Y", taps_y)
        .define("STAGES", stages)
        .define("WINOGRAD", u8::from(*winograd))
        .shape([tiles.count().next_multiple_of(2).min(blocks), 1, 1], [384, 1, 1])
        .shared(shared(stages))
        .arg(maps)
        .arg(geometry);
    // SAFETY: TMA stays within the tensors, and the request's check has covered the epilogue's.
    unsafe { cuda.launch(epilogue.pass_with_groups_to(kernel, out.dtype(), groups)) }
}

/// TMA stores whole 16-byte chunks, even past the end of a row.
fn can_store(out: &Tensor) -> bool {
    TensorMaps::can_describe(out) && (out.shape()[out.rank() - 1] * out.dtype().size()).is_multiple_of(16)
}

/// Whether the kernel takes these types and layouts. Its epilogue works on pairs of columns.
fn suits(operands: &[&Tensor], out: &Tensor, epilogue: &Epilogue) -> bool {
    let dtype = operands[0].dtype();
    matches!(dtype, Dtype::Bf16 | Dtype::Fp8 | Dtype::I8)
        && matches!(out.dtype(), Dtype::Bf16 | Dtype::Fp8 | Dtype::I8)
        && operands.iter().all(|operand| operand.dtype() == dtype && TensorMaps::can_describe(operand))
        && out.shape()[out.rank() - 1].is_multiple_of(2)
        && [&epilogue.column_scales, &epilogue.bias].into_iter().flatten().all(|vector| vector.is_aligned(8))
}

fn supports_gemm(gpu: &Gpu, Matmul { a, b, out, epilogue, .. }: &Matmul) -> bool {
    let [outputs, depth] = b.dims();
    if gpu.tensor_maps.is_none() || !suits(&[a, b], out, epilogue) || !can_store(out) {
        return false;
    }
    if epilogue.gated {
        return outputs > 128;
    }
    // In bf16 the kernel beats cuBLASLt only with a long K or an activation, and only when its waves are full.
    let fills_waves = || {
        let count = Tiles::choose(&as_image(out), outputs, 1, gpu.multiprocessors, [None; 2]).count();
        100 * count >= 95 * count.next_multiple_of(gpu.multiprocessors)
    };
    a.dtype().is_quantized() || ((epilogue.gelu || depth >= 8192) && outputs >= 1024 && fills_waves())
}

fn gemm(_: &device::Queue, cuda: &Queue, request: &Matmul) -> Result<()> {
    launch_gemm(request, |gemm| launch(cuda, gemm, request.groups()))
}

fn supports_convolution(gpu: &Gpu, request: &Convolution) -> bool {
    let Convolution { inputs, weight, out, epilogue, .. } = request;
    gpu.tensor_maps.is_some()
        && is_regular(request)
        && suits(&inputs.iter().chain([weight]).collect::<Vec<_>>(), out, epilogue)
}

fn convolve(queue: &device::Queue, cuda: &Queue, request: &Convolution) -> Result<()> {
    let (out, [frames, height, width, outputs]) = (&request.out, request.out.dims());
    if can_store(out) {
        return launch_convolution(request, out, |gemm| launch(cuda, gemm, [None; 2]));
    }
    let padded =
        queue.scratch(out.dtype(), &[frames, height, width, outputs.next_multiple_of(8)])?.slice(3, 0..outputs);
    if request.epilogue.accumulate {
        queue.copy(out, &padded)?;
    }
    launch_convolution(request, &padded, |gemm| launch(cuda, gemm, [None; 2]))?;
    queue.copy(&padded, out)
}
