//! The transpose of a square of 32-bit words, in NEON.

use super::SQUARE;
use std::arch::aarch64::{float32x4_t, vzip1q_f32, vzip2q_f32};

pub type Simd = pulp::aarch64::Neon;
pub type Row = [float32x4_t; 2];

#[inline(always)]
fn zip(x: float32x4_t, y: float32x4_t) -> [float32x4_t; 2] {
    // SAFETY: every aarch64 processor that runs Linux has NEON.
    unsafe { [vzip1q_f32(x, y), vzip2q_f32(x, y)] }
}

/// The transpose of one half of four rows.
#[inline(always)]
fn transposed_quarter(rows: &[Row], half: usize) -> [float32x4_t; 4] {
    let ([ac_low, ac_high], [bd_low, bd_high]) = (zip(rows[0][half], rows[2][half]), zip(rows[1][half], rows[3][half]));
    let ([first, second], [third, fourth]) = (zip(ac_low, bd_low), zip(ac_high, bd_high));
    [first, second, third, fourth]
}

#[inline(always)]
pub fn transposed(_: Simd, rows: [Row; SQUARE]) -> [Row; SQUARE] {
    let quarters = [0, 1].map(|half| [&rows[..4], &rows[4..]].map(|rows| transposed_quarter(rows, half)));
    std::array::from_fn(|column| quarters[column / 4].map(|quarter| quarter[column % 4]))
}
