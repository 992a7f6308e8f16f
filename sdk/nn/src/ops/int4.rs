//! 4-bit weights, as `docs/packing.md` defines them: a sign and one of eight magnitudes, which follow from the FP8
//! scale of a group of columns. `kernels/quantize/int4.cu` is the CUDA version.

use super::check::Op;
use crate::{Quantized, TASK_ELEMENTS};
use rillet_kernels::quantize::quantize_int4;
use rillet_sdk::{Context, Dtype, Result, Tensor, f32_to_fp8, fp8_scale, fp8_to_f32};

/// The columns that share a group scale.
pub const GROUP: usize = 128;
const WORDS: usize = GROUP / 8;
/// How far below the group scale each magnitude is, in FP8 codes.
const STEPS: [u8; 8] = [35, 22, 16, 12, 9, 6, 3, 0];
/// Between these group scales, every magnitude is a normal FP8 number.
const MIN_GROUP_SCALE: u8 = 43;
const MAX_GROUP_SCALE: u8 = 126;
const TRIES: u8 = 8;

fn column_in_group(word: usize, index: usize) -> usize {
    word % 4 * 32 + index / 4 * 16 + word / 4 * 4 + index % 4
}

fn sign_bit(index: usize) -> usize {
    index % 4 * 8 + index / 4 * 4 + 3
}

/// The types and shapes of a matrix's codes, group scales and row scales.
pub(crate) fn parts([rows, depth]: [usize; 2]) -> [(Dtype, Vec<usize>); 3] {
    let groups = depth / GROUP;
    [(Dtype::U8, vec![groups, rows, GROUP / 2]), (Dtype::U8, vec![groups, rows]), (Dtype::F32, vec![rows])]
}

/// Encodes a group with this scale. Returns its words and their squared error.
fn encode(group: &[f32], group_scale: u8) -> ([u32; WORDS], f32) {
    let (magnitudes, mut error) = (STEPS.map(|step| fp8_to_f32(group_scale - step)), 0.0);
    let mut weight = |word: usize, index: usize| {
        let value = group[column_in_group(word, index)];
        let level = magnitudes.windows(2).filter(|pair| value.abs() > 0.5 * (pair[0] + pair[1])).count();
        error += (value.abs() - magnitudes[level]).powi(2);
        (level as u32) << (4 * index) | u32::from(value < 0.0) << sign_bit(index)
    };
    (std::array::from_fn(|word| (0..8).fold(0, |bits, index| bits | weight(word, index))), error)
}

/// The group scale with the least error, and the words. Clipping a group's largest weight often serves the others.
fn best_encoding(group: &[f32]) -> (u8, [u32; WORDS]) {
    let first = f32_to_fp8(group.iter().fold(0.0, |largest, value| value.abs().max(largest))) + 2;
    let group_scales = (0..TRIES).map(|lower| first.saturating_sub(lower).clamp(MIN_GROUP_SCALE, MAX_GROUP_SCALE));
    let best = group_scales
        .map(|group_scale| (group_scale, encode(group, group_scale)))
        .min_by(|a, b| a.1.1.total_cmp(&b.1.1));
    best.map(|(group_scale, (words, _))| (group_scale, words)).expect("there are tries")
}

/// Quantises dense floats whose rows are whole groups, into the three [`parts`].
pub(crate) fn quantize(context: &Context, matrix: &Tensor) -> Result<[Tensor; 3]> {
    let argument = Op("4-bit quantisation").arg("matrix", matrix).floats()?.dense()?;
    let [_, depth] = argument.dims()?;
    argument.must(depth > 0 && depth.is_multiple_of(GROUP), format_args!("have a multiple of {GROUP} columns"))?;
    context.access().reads([matrix]).run(|| run_quantize(context, matrix))
}

fn run_quantize(context: &Context, matrix: &Tensor) -> Result<[Tensor; 3]> {
    let [rows, depth] = matrix.dims();
    let [codes, group_scales, scales] = parts([rows, depth]).map(|(dtype, shape)| context.owned(dtype, &shape));
    let (codes, group_scales, scales) = (codes?, group_scales?, scales?);
    if context.is_cuda() {
        let kernel = quantize_int4().define("T", matrix.dtype()).shape([rows, 1, 1], [32, 1, 1]);
        // SAFETY: a block for each row of a dense matrix, and outputs of the shapes that go with it.
        unsafe { context.launch(kernel.arg(matrix).arg(depth as u32).arg(&codes).arg(&group_scales).arg(&scales)) }?;
        return Ok([codes, group_scales, scales]);
    }
    context.parallel_runs(rows, TASK_ELEMENTS / depth, |run| {
        let mut values = vec![0.0; depth];
        for row in run {
            matrix.read(&[row], &mut values);
            let scale = fp8_scale(values.iter().fold(0.0, |largest, value| value.abs().max(largest)));
            // Codes cannot hold NaN, and a damaged weight must still show.
            let kept = if values.iter().all(|value| value.is_finite()) { scale } else { f32::NAN };
            values.iter_mut().for_each(|value| *value /= scale);
            // SAFETY: the outputs are new, each row belongs to one thread, and `address` checks the place of each whole, aligned group.
            unsafe {
                scales.write(&[row], &[kept]);
                for (group, (group_scale, words)) in values.chunks(GROUP).map(best_encoding).enumerate() {
                    codes.address(&[group, row]).cast::<[u32; WORDS]>().write(words);
                    group_scales.address(&[group, row]).write(group_scale);
                }
            }
        }
    })?;
    Ok([codes, group_scales, scales])
}

/// Decodes a matrix on the host to FP8 `[rows, depth]`, without applying its row scales.
pub(crate) fn dequantize(
    context: &Context,
    Quantized { values: codes, group_scales, .. }: &Quantized,
) -> Result<Tensor> {
    let (group_scales, [groups, rows, _]) = (group_scales.as_ref().expect("the weights are 4-bit"), codes.dims());
    assert!(
        codes.on_host() && codes.is_dense() && codes.shape()[2] == GROUP / 2 && group_scales.shape() == [groups, rows]
    );
    let out = context.scratch(Dtype::Fp8, &[rows, groups, GROUP])?;
    context.parallel_runs(rows, TASK_ELEMENTS / (groups * GROUP), |run| {
        for (row, group) in run.flat_map(|row| (0..groups).map(move |group| (row, group))) {
            // SAFETY: `address` checks the place of each whole group, and the caller's access keeps writers out.
            let (words, group_scale) = unsafe {
                (
                    codes.address(&[group, row]).cast::<[u32; WORDS]>().read_unaligned(),
                    *group_scales.address(&[group, row]),
                )
            };
            let mut bytes = [0; GROUP];
            for (word, index) in (0..GROUP).map(|weight| (weight / 8, weight % 8)) {
                let magnitude = group_scale.wrapping_sub(STEPS[(words[word] >> (4 * index) & 7) as usize]);
                bytes[column_in_group(word, index)] = magnitude | ((words[word] >> sign_bit(index)) as u8) << 7;
            }
            // SAFETY: as above, and each row belongs to one thread.
            unsafe { out.address(&[row, group]).cast::<[u8; GROUP]>().write(bytes) };
        }
    })?;
    Ok(out.reshape(&[rows, groups * GROUP]))
}
