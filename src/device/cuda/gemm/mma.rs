//! INT8 GEMMs, and convolutions, on `kernels/gemm/mma.cu`.

use super::Candidate;
use super::implicit::{ImplicitGemm, is_regular, launch_convolution, launch_gemm};
use crate::device::cuda::{Gpu, Queue};
use crate::device::{self, Convolution, Matmul};
use rillet_base::{Dtype, Result, Tensor};
use rillet_kernels::gemm::{Problem, gemm_mma};

pub(super) const GEMM: Candidate<Matmul> = Candidate { name: "mma", supports: supports_gemm, run: gemm };
pub(super) const CONVOLUTION: Candidate<Convolution> =
    Candidate { name: "mma", supports: supports_convolution, run: convolve };

const TILE_PIXELS: usize = 128;
const ROW_BYTES: usize = 64;
/// About as many rows as a wave of blocks has columns, which reads the fewest bytes.
const BAND: usize = 16;

/// The columns of a tile.
fn tile_columns(gemm: &ImplicitGemm, gpu: &Gpu) -> usize {
    let (multiprocessors, widest) = (gpu.multiprocessors, gpu.features.tiles.gemm_columns);
    let ([frames, _], [_, height, width, _], outputs) =
        (gemm.frames_and_taps(), gemm.out.dims(), gemm.weight.shape()[0]);
    let waves = |columns: usize| {
        (frames * (height * width).div_ceil(TILE_PIXELS) * outputs.div_ceil(columns)).div_ceil(multiprocessors)
    };
    match outputs {
        // A lane needs a run of gates and the run of their values.
        _ if gemm.epilogue.gated => widest,
        // The second frame's partial sum takes as many registers as the accumulators.
        _ if gemm.winograd => widest / 2,
        ..=64 => 32,
        // A narrower tile loads more for each multiplication.
        _ => [widest, widest / 2]
            .into_iter()
            .min_by_key(|columns| waves(*columns) * (columns + 48))
            .expect("there are two"),
    }
}

fn launch(cuda: &Queue, gemm: ImplicitGemm) -> Result<()> {
    let (ImplicitGemm { winograd, frames, weight, out, padding, epilogue }, [count, taps_t]) =
        (&gemm, gemm.frames_and_taps());
    let ([outputs, _, taps_y, taps_x, channels], [_, height, width, _]) = (weight.dims(), out.dims());
    let (columns, size) = (tile_columns(&gemm, cuda.gpu()), weight.dtype().size());
    let stages = cuda.gpu().features.tiles.gemm_stages;
    let mut problem = Problem {
        weights: (*weight).into(),
        out: (*out).into(),
        out_strides: [0, 1, 2].map(|axis| out.strides()[axis]),
        // The stride of an axis of length 1 may be anything.
        pixel_bytes: (size * if frames[0].shape()[1] == 1 { channels } else { frames[0].strides()[1] as usize }) as i32,
        weight_bytes: (weight.strides()[0] * size as isize) as i32,
        depth_bytes: (channels * size) as i32,
        in_height: frames[0].shape()[0] as i32,
        in_width: frames[0].shape()[1] as i32,
        height: height as i32,
        width: width as i32,
        outputs: outputs as i32,
        taps_t: taps_t as i32,
        pad_y: padding[0] as i32,
        pad_x: padding[1] as i32,
        band: BAND as i32,
        ..Problem::default()
    };
    problem.frames.iter_mut().zip(*frames).for_each(|(address, frame)| *address = frame.into());
    let mut vectors = [Some(*out), epilogue.column_scales.as_ref(), epilogue.bias.as_ref()].into_iter().flatten();
    let is_aligned = outputs.is_multiple_of(8) && vectors.all(|vector| vector.is_aligned(16));
    let kernel = gemm_mma()
        .define("T", weight.dtype())
        .define("TILE_COLUMNS", columns)
        .define("STAGES", stages)
        .define("TAPS_Y", taps_y)
        .define("TAPS_X", taps_x)
        .define("WINOGRAD", u8::from(*winograd))
        .define("VECTOR", if is_aligned { 8 } else { 1 })
        .shape([(height * width).div_ceil(TILE_PIXELS) * outputs.div_ceil(columns), count, 1], [256, 1, 1])
        .shared(stages * (TILE_PIXELS + columns) * ROW_BYTES)
        .arg(problem);
    // SAFETY: `suits` has checked the operands, and the request's check has covered the output and the epilogue.
    unsafe { cuda.launch(epilogue.pass_to(kernel, out.dtype())) }
}

/// Whether the kernel can copy an operand: 16 bytes at a time, at offsets that fit 32 bits with room for any padding.
fn suits(operand: &Tensor) -> bool {
    let (last, size) = (operand.rank() - 1, operand.dtype().size());
    operand.is_dense_from(last)
        && operand.is_aligned(16)
        && (operand.shape()[last] * size).is_multiple_of(16)
        && operand.bytes().max(operand.shape()[0] * operand.strides()[0].unsigned_abs() * size) < 2_000_000_000
}

/// cuBLASLt is as fast in bf16 and FP8, and has no epilogue for INT8.
fn supports_gemm(gpu: &Gpu, Matmul { a, b, .. }: &Matmul) -> bool {
    !gpu.library_products && a.dtype() == Dtype::I8 && suits(a) && suits(b)
}

fn gemm(_: &device::Queue, cuda: &Queue, request: &Matmul) -> Result<()> {
    launch_gemm(request, |gemm| launch(cuda, gemm))
}

fn supports_convolution(gpu: &Gpu, request: &Convolution) -> bool {
    let Convolution { weight, pad_before, pad_after, .. } = request;
    !gpu.library_products
        && matches!(weight.dtype(), Dtype::I8 | Dtype::Bf16)
        && is_regular(request)
        && weight.shape()[3] <= 3
        && pad_before.iter().chain(pad_after).all(|padding| *padding <= 1)
        && request.frames().iter().chain([weight]).all(|operand| operand.dtype() == weight.dtype() && suits(operand))
}

fn convolve(_: &device::Queue, cuda: &Queue, request: &Convolution) -> Result<()> {
    launch_convolution(request, &request.out, |gemm| launch(cuda, gemm))
}
