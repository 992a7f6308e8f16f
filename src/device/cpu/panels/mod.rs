//! Packs a GEMM's B operand: converts it to f32 and transposes it in one pass, into the layout that the `gemm` crate
//! reads fastest. The crate's own packing transposes an element at a time, which costs as much as a GEMM with a hundred
//! rows.

#[cfg_attr(target_arch = "x86_64", path = "avx.rs")]
#[cfg_attr(target_arch = "aarch64", path = "neon.rs")]
mod vectors;

use rillet_base::{Dtype, Tensor};
use std::ops::Range;
use vectors::{Row, Simd, transposed};

/// The columns of the widest kernel in `gemm`.
pub const PANEL_WIDTH: usize = 64;
const SQUARE: usize = 8;

/// Writes `[depth, PANEL_WIDTH]` from these rows of `matrix`, whose rows are dense.
pub fn pack(matrix: &Tensor, rows: Range<usize>, depth: Range<usize>, panel: &mut [f32]) {
    let mut done = rows.start;
    if let (Some(simd), Dtype::Bf16 | Dtype::F32) = (Simd::try_new(), matrix.dtype())
        && depth.len().is_multiple_of(2 * SQUARE)
    {
        while done + SQUARE <= rows.end {
            let (square, panel) = (done..done + SQUARE, &mut panel[done - rows.start..]);
            simd.vectorize(
                #[inline(always)]
                || pack_squares(simd, matrix, square, depth.clone(), panel),
            );
            done += SQUARE;
        }
    }
    let mut values = vec![0.0; if done < rows.end { depth.len() } else { 0 }];
    for row in done..rows.end {
        matrix.read(&[row, depth.start], &mut values);
        panel[row - rows.start..].iter_mut().step_by(PANEL_WIDTH).zip(&values).for_each(|(to, value)| *to = *value);
    }
}

/// A pair of bf16 values is transposed as one word, and then separated.
#[inline(always)]
fn pack_squares(simd: Simd, matrix: &Tensor, rows: Range<usize>, depth: Range<usize>, panel: &mut [f32]) {
    assert!(matrix.on_host() && matrix.is_dense_from(1) && depth.end <= matrix.shape()[1]);
    let per_word = size_of::<f32>() / matrix.dtype().size();
    let starts: [*mut u8; SQUARE] = std::array::from_fn(|row| matrix.address(&[rows.start + row, depth.start]));
    for square in 0..depth.len() / (SQUARE * per_word) {
        // SAFETY: each row has this many whole squares within `depth`.
        let words = starts.map(|start| unsafe { start.cast::<Row>().add(square).read_unaligned() });
        for (index, column) in transposed(simd, words).into_iter().enumerate() {
            let words: [u32; SQUARE] = pulp::cast(column);
            let to = &mut panel[(square * SQUARE + index) * per_word * PANEL_WIDTH..];
            if per_word == 1 {
                to[..SQUARE].copy_from_slice(&words.map(f32::from_bits));
            } else {
                to[..SQUARE].copy_from_slice(&words.map(|pair| f32::from_bits(pair << 16)));
                to[PANEL_WIDTH..][..SQUARE].copy_from_slice(&words.map(|pair| f32::from_bits(pair & 0xffff_0000)));
            }
        }
    }
}
