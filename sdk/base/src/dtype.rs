//! Element types, and their conversion on the host.

use crate::{Result, error};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use rillet_abi as abi;
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dtype {
    F32,
    Bf16,
    F16,
    F64,
    Fp8,
    I8,
    U8,
    I32,
    I64,
}

impl Dtype {
    pub const ALL: [Self; 9] =
        [Self::F32, Self::Bf16, Self::F16, Self::F64, Self::Fp8, Self::I8, Self::U8, Self::I32, Self::I64];

    pub const fn size(self) -> usize {
        match self {
            Self::Fp8 | Self::I8 | Self::U8 => 1,
            Self::Bf16 | Self::F16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::F64 | Self::I64 => 8,
        }
    }

    /// Whether `copy` converts to and from it.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::Bf16 | Self::F16 | Self::F64)
    }

    /// Whether it is an 8-bit operand of a GEMM, which comes with scales.
    pub const fn is_quantized(self) -> bool {
        matches!(self, Self::Fp8 | Self::I8)
    }

    /// Its name in messages, and its type in `prelude.cuh`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::F64 => "f64",
            Self::Fp8 => "fp8",
            Self::I8 => "i8",
            Self::U8 => "u8",
            Self::I32 => "i32",
            Self::I64 => "i64",
        }
    }

    pub const fn to_abi(self) -> abi::Dtype {
        let code = match self {
            Self::F16 | Self::F32 | Self::F64 => abi::DTYPE_FLOAT,
            Self::Bf16 => abi::DTYPE_BFLOAT,
            Self::Fp8 => abi::DTYPE_FLOAT8_E4M3,
            Self::U8 => abi::DTYPE_UINT,
            Self::I8 | Self::I32 | Self::I64 => abi::DTYPE_INT,
        };
        abi::Dtype { code, bits: 8 * self.size() as u8, lanes: 1 }
    }

    pub fn from_abi(raw: abi::Dtype) -> Result<Self> {
        Self::ALL.into_iter().find(|dtype| dtype.to_abi() == raw).ok_or_else(|| {
            error!(InvalidArgument, "unknown element type: code {}, {} bits, {} lanes", raw.code, raw.bits, raw.lanes)
        })
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

pub const FP8_MAX: f32 = 448.0;

/// The scale at which values up to this size fit FP8.
pub fn fp8_scale(largest: f32) -> f32 {
    (largest / FP8_MAX).max(1e-30)
}

/// INT8 is symmetric, so -128 is not used.
pub const INT8_MAX: f32 = 127.0;

/// To the nearest; what is too large becomes `FP8_MAX`.
pub fn f32_to_fp8(value: f32) -> u8 {
    let size = value.abs().min(FP8_MAX);
    let code = if value.is_nan() {
        0x7f
    } else if size < 1.0 / 64.0 {
        (size * 512.0).round_ties_even() as u32
    } else {
        let bits = size.to_bits() - (120 << 23);
        (bits + 0x7ffff + (bits >> 20 & 1)) >> 20
    };
    (code | value.to_bits() >> 24 & 0x80) as u8
}

pub fn fp8_to_f32(bits: u8) -> f32 {
    if bits & 0x7f == 0x7f {
        return f32::NAN;
    }
    // Placed in an f32's fields, the bits read as the value times 2^-120, subnormals included.
    f32::from_bits(u32::from(bits & 0x80) << 24 | u32::from(bits & 0x7f) << 20) * 2f32.powi(120)
}

/// Widens or narrows consecutive floats to f32.
///
/// # Safety
/// `from` is aligned host memory that holds `to.len()` elements of `dtype` and does not overlap `to`.
#[inline]
pub unsafe fn read_floats(from: *const u8, dtype: Dtype, to: &mut [f32]) {
    fn convert<T: Copy>(from: &[T], to: &mut [f32], each: impl Fn(T) -> f32) {
        to.iter_mut().zip(from).for_each(|(to, from)| *to = each(*from));
    }
    use std::slice::from_raw_parts as view;
    let count = to.len();
    // SAFETY: each arm views the memory as the type that the caller promised.
    unsafe {
        match dtype {
            Dtype::F32 => to.copy_from_slice(view(from.cast(), count)),
            Dtype::Bf16 => convert(view(from.cast::<u16>(), count), to, |bits| f32::from_bits(u32::from(bits) << 16)),
            Dtype::F16 => view(from.cast::<f16>(), count).convert_to_f32_slice(to),
            Dtype::F64 => convert(view(from.cast::<f64>(), count), to, |value| value as f32),
            Dtype::Fp8 => convert(view(from, count), to, fp8_to_f32),
            Dtype::I8 => convert(view(from.cast::<i8>(), count), to, f32::from),
            _ => panic!("{dtype} is not a float type"),
        }
    }
}

/// Stores f32 values as consecutive floats, rounding to nearest.
///
/// # Safety
/// `to` is aligned, writable host memory for `from.len()` elements of `dtype` that nothing else is using.
#[inline]
pub unsafe fn write_floats(from: &[f32], to: *mut u8, dtype: Dtype) {
    use std::slice::from_raw_parts_mut as view;
    let count = from.len();
    // SAFETY: each arm views the memory as the type that the caller promised.
    unsafe {
        match dtype {
            Dtype::F32 => view(to.cast(), count).copy_from_slice(from),
            Dtype::Bf16 => view(to.cast::<bf16>(), count).convert_from_f32_slice(from),
            Dtype::F16 => view(to.cast::<f16>(), count).convert_from_f32_slice(from),
            Dtype::F64 => view(to.cast::<f64>(), count).iter_mut().zip(from).for_each(|(to, x)| *to = f64::from(*x)),
            Dtype::Fp8 => view(to, count).iter_mut().zip(from).for_each(|(to, x)| *to = f32_to_fp8(*x)),
            Dtype::I8 => {
                let round = |x: f32| x.clamp(-INT8_MAX, INT8_MAX).round_ties_even() as i8;
                view(to.cast::<i8>(), count).iter_mut().zip(from).for_each(|(to, x)| *to = round(*x));
            }
            _ => panic!("{dtype} cannot be written from f32"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{f32_to_fp8, fp8_to_f32};

    #[test]
    fn encodes_the_nearest_fp8_with_ties_to_even() {
        for code in 0..0x7eu8 {
            let (low, high) = (fp8_to_f32(code), fp8_to_f32(code + 1));
            let middle = (low + high) / 2.0;
            let values = [low, middle.next_down(), middle, middle.next_up(), -high];
            assert_eq!(values.map(f32_to_fp8), [code, code, code + code % 2, code + 1, code + 0x81]);
        }
        assert_eq!([1e9, f32::NEG_INFINITY, f32::NAN].map(f32_to_fp8), [0x7e, 0xfe, 0x7f]);
    }

    #[test]
    fn decodes_fp8() {
        assert_eq!([0x00, 0x01, 0x38, 0x7e, 0xc0].map(fp8_to_f32), [0.0, 1.0 / 512.0, 1.0, 448.0, -2.0]);
        assert!(fp8_to_f32(0xff).is_nan());
    }
}
