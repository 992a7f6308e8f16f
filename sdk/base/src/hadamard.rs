//! The randomised Hadamard rotation that precedes INT8 quantisation, as in QuaRot (arXiv:2404.00456).
//!
//! A few channels of trained networks are far larger than the rest, and would take all of INT8's range. Rotating each block of
//! columns spreads them evenly. The rotation is orthogonal, so a GEMM of a rotated input and a rotated weight is unchanged.
//! Packed models hold rotated weights, so the signs and the block sizes must never change.

/// Bit `i` is set if column `i` of each block is negated first.
pub const SIGNS: u128 = 0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c834;

/// The number of columns that are rotated together in rows of this width, or `None` if such rows cannot be rotated.
pub fn hadamard_size(width: usize) -> Option<usize> {
    [128, 64].into_iter().find(|size| width.is_multiple_of(*size))
}

/// Rotates a row whose width has a [`hadamard_size`]. `kernels/norm/add_norm.cu` adds in the same order.
#[inline(always)]
pub fn rotate(row: &mut [f32]) {
    let size = hadamard_size(row.len()).expect("the operation has checked the width");
    let factor = (size as f64).sqrt().recip() as f32;
    for block in row.chunks_exact_mut(size) {
        for (column, value) in block.iter_mut().enumerate() {
            *value = if SIGNS >> column & 1 == 1 { -*value } else { *value };
        }
        for distance in (0..size.ilog2()).map(|stage| 1 << stage) {
            for pair in block.chunks_exact_mut(2 * distance) {
                let (low, high) = pair.split_at_mut(distance);
                low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
            }
        }
        block.iter_mut().for_each(|value| *value *= factor);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_sylvesters_matrix_with_the_signs_of_packed_models() {
        for (width, size) in [(256, 128), (192, 64)] {
            for column in 0..width {
                let mut row: Vec<f32> = (0..width).map(|other| f32::from(other == column)).collect();
                rotate(&mut row);
                let flips = (0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c834u128 >> (column % size) & 1) as u32;
                let entry = |other: usize| {
                    let sign =
                        if (flips + (column & other & (size - 1)).count_ones()).is_multiple_of(2) { 1.0 } else { -1.0 };
                    if other / size == column / size { sign / (size as f32).sqrt() } else { 0.0 }
                };
                assert!(row.iter().enumerate().all(|(other, value)| (value - entry(other)).abs() < 1e-7));
            }
        }
    }
}
