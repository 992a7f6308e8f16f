//! Scalar functions for CPU loops.

/// GELU in its tanh form, written as `x · sigmoid(2u)`.
#[inline]
pub fn gelu_tanh(x: f32) -> f32 {
    x / (1.0 + exp(-1.595_769_2 * (x + 0.044715 * x * x * x)))
}

/// `e^x` to within 2 ulp, in a form that the compiler can vectorise; `f32::exp` is a call into libm. It gives 0 below
/// -87 and saturates above 88.
#[inline]
pub fn exp(x: f32) -> f32 {
    // Adding 1.5 · 2^23 rounds to an integer and leaves that integer in the low bits.
    const ROUND: f32 = 12_582_912.0;
    let clamped = x.clamp(-87.0, 88.0);
    let shifted = clamped * std::f32::consts::LOG2_E + ROUND;
    let n = shifted - ROUND;
    let r = clamped - n * 0.693_359_4 + n * 2.121_944_4e-4;
    let taylor = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let series = taylor.iter().fold(1.0 / 5040.0, |sum, term| sum * r + term);
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * power }
}

/// Output number `index` of SplitMix64.
#[inline]
pub fn split_mix(seed: u64, index: u64) -> u64 {
    let z = seed.wrapping_add((index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ z >> 31
}

#[cfg(test)]
mod tests {
    use super::exp;

    #[test]
    fn exp_matches_libm() {
        for i in -8600..8700 {
            let x = i as f32 / 100.0;
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7, "{x}");
        }
        assert_eq!(exp(f32::NEG_INFINITY), 0.0);
        assert!(exp(f32::NAN).is_nan());
    }
}
