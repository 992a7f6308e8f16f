//! The transpose of a square of 32-bit words, in AVX.

use super::SQUARE;
use pulp::x86::V3;
use std::arch::x86_64::__m256;

pub type Simd = V3;
pub type Row = __m256;

// These are functions, since a closure would be compiled without the vector instructions.
#[inline(always)]
fn zip(simd: V3, x: __m256, y: __m256) -> [__m256; 2] {
    [simd.avx._mm256_unpacklo_ps(x, y), simd.avx._mm256_unpackhi_ps(x, y)]
}

#[inline(always)]
fn transposed_halves(simd: V3, a: __m256, b: __m256, c: __m256, d: __m256) -> [__m256; 4] {
    let ([ac_low, ac_high], [bd_low, bd_high]) = (zip(simd, a, c), zip(simd, b, d));
    pulp::cast([zip(simd, ac_low, bd_low), zip(simd, ac_high, bd_high)])
}

#[inline(always)]
pub fn transposed(simd: V3, mut rows: [__m256; SQUARE]) -> [__m256; SQUARE] {
    let [a, b, c, d, e, f, g, h] = rows;
    let (top, bottom) = (transposed_halves(simd, a, b, c, d), transposed_halves(simd, e, f, g, h));
    for i in 0..4 {
        rows[i] = simd.avx._mm256_permute2f128_ps::<0x20>(top[i], bottom[i]);
        rows[i + 4] = simd.avx._mm256_permute2f128_ps::<0x31>(top[i], bottom[i]);
    }
    rows
}
