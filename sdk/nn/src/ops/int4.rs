//! Weights in four bits, as `docs/packing.md` defines them. This is the twin of `kernels/quantize/int4.cu`.

use crate::{Quantized, TASK_ELEMENTS};
use rillet_kernels::quantize::quantize_int4;
use rillet_sdk::{Context, Dtype, Result, Tensor, f32_to_fp8, fp8_scale, fp8_to_f32};

/// The columns that share their levels.
pub const GROUP: usize = 128;
const WORDS: usize = GROUP / 8;
/// How far below the top's FP8 code that of each level is.
const STEPS: [u8; 8] = [35, 22, 16, 12, 9, 6, 3, 0];
/// With these, every level is a normal number.
const LOWEST_TOP: u8 = 43;
const HIGHEST_TOP: u8 = 126;
const TRIES: u8 = 8;

fn column_in_group(word: usize, index: usize) -> usize {
    word % 4 * 32 + index / 4 * 16 + word / 4 * 4 + index % 4
}

fn sign_bit(index: usize) -> usize {
    index % 4 * 8 + index / 4 * 4 + 3
}

/// The codes, the tops and the scales of a matrix of this shape.
pub(crate) fn parts([rows, depth]: [usize; 2]) -> [(Dtype, Vec<usize>); 3] {
    let groups = depth / GROUP;
    [(Dtype::U8, vec![groups, rows, GROUP / 2]), (Dtype::U8, vec![groups, rows]), (Dtype::F32, vec![rows])]
}

/// Gives the words and their squared error.
fn encode(group: &[f32], top: u8) -> ([u32; WORDS], f32) {
    let (sizes, mut error) = (STEPS.map(|step| fp8_to_f32(top - step)), 0.0);
    let mut weight = |word: usize, index: usize| {
        let value = group[column_in_group(word, index)];
        let level = sizes.windows(2).filter(|pair| value.abs() > 0.5 * (pair[0] + pair[1])).count();
        error += (value.abs() - sizes[level]).powi(2);
        (level as u32) << (4 * index) | u32::from(value < 0.0) << sign_bit(index)
    };
    (std::array::from_fn(|word| (0..8).fold(0, |bits, index| bits | weight(word, index))), error)
}

/// The top that gives the least error, and its words. Clipping a group's largest weight often serves the others.
fn best_encoding(group: &[f32]) -> (u8, [u32; WORDS]) {
    let first = f32_to_fp8(group.iter().fold(0.0, |largest, value| value.abs().max(largest))) + 2;
    let tops = (0..TRIES).map(|lower| first.saturating_sub(lower).clamp(LOWEST_TOP, HIGHEST_TOP));
    let best = tops.map(|top| (top, encode(group, top))).min_by(|a, b| a.1.1.total_cmp(&b.1.1));
    best.map(|(top, (words, _))| (top, words)).expect("there are tries")
}

/// From dense floats whose rows are whole groups. It gives [`parts`].
pub(crate) fn quantize(context: &Context, matrix: &Tensor) -> Result<[Tensor; 3]> {
    let [rows, depth] = matrix.dims();
    assert!(
        depth.is_multiple_of(GROUP) && matrix.is_dense() && matrix.on_host() != context.is_cuda(),
        "cannot quantise {matrix:?}"
    );
    let [codes, tops, scales] = parts([rows, depth]).map(|(dtype, shape)| context.owned(dtype, &shape));
    let (codes, tops, scales) = (codes?, tops?, scales?);
    if context.is_cuda() {
        let kernel = quantize_int4().define("T", matrix.dtype()).shape([rows, 1, 1], [32, 1, 1]);
        // SAFETY: a block for each row of a dense matrix, and outputs of the shapes that go with it.
        unsafe { context.launch(kernel.arg(matrix).arg(depth as u32).arg(&codes).arg(&tops).arg(&scales)) }?;
        return Ok([codes, tops, scales]);
    }
    context.parallel_runs(rows, TASK_ELEMENTS / depth, |run| {
        let mut values = vec![0.0; depth];
        for row in run {
            matrix.read(&[row], &mut values);
            let scale = fp8_scale(values.iter().fold(0.0, |largest, value| value.abs().max(largest)));
            // Codes cannot hold NaN, and a damaged weight must still show.
            let kept = if values.iter().all(|value| value.is_finite()) { scale } else { f32::NAN };
            values.iter_mut().for_each(|value| *value /= scale);
            // SAFETY: each row belongs to one thread, and `address` checks the place of each whole, aligned group.
            unsafe {
                scales.write(&[row], &[kept]);
                for (group, (top, words)) in values.chunks(GROUP).map(best_encoding).enumerate() {
                    codes.address(&[group, row]).cast::<[u32; WORDS]>().write(words);
                    tops.address(&[group, row]).write(top);
                }
            }
        }
    })?;
    Ok([codes, tops, scales])
}

/// The FP8 `[rows, depth]` that a matrix on the host stands for, without its scales.
pub(crate) fn expand(context: &Context, Quantized { values: codes, tops, .. }: &Quantized) -> Result<Tensor> {
    let (tops, [groups, rows, _]) = (tops.as_ref().expect("it is in four bits"), codes.dims());
    assert!(codes.on_host() && codes.is_dense() && codes.shape()[2] == GROUP / 2 && tops.shape() == [groups, rows]);
    let out = context.scratch(Dtype::Fp8, &[rows, groups, GROUP])?;
    context.parallel_runs(rows, TASK_ELEMENTS / (groups * GROUP), |run| {
        for (row, group) in run.flat_map(|row| (0..groups).map(move |group| (row, group))) {
            // SAFETY: `address` checks the place of each whole group.
            let (words, top) = unsafe {
                (codes.address(&[group, row]).cast::<[u32; WORDS]>().read_unaligned(), *tops.address(&[group, row]))
            };
            let mut bytes = [0; GROUP];
            for (word, index) in (0..GROUP).map(|weight| (weight / 8, weight % 8)) {
                let size = top.wrapping_sub(STEPS[(words[word] >> (4 * index) & 7) as usize]);
                bytes[column_in_group(word, index)] = size | ((words[word] >> sign_bit(index)) as u8) << 7;
            }
            // SAFETY: as above, and each row belongs to one thread.
            unsafe { out.address(&[row, group]).cast::<[u8; GROUP]>().write(bytes) };
        }
    })?;
    Ok(out.reshape(&[rows, groups * GROUP]))
}
