//! Types that are decoded as they are read: FP8, INT8, and the blocks of GGUF.

use crate::device::cpu::Threads;
use half::f16;
use rillet_base::fp8_to_f32;
use std::convert::Infallible;

const TASK_ELEMENTS: usize = 1 << 16;
const LARGEST_BLOCK: usize = 256;

pub struct Codec {
    /// The hashes of tensors hold it.
    pub name: &'static str,
    /// The elements in one block.
    pub elements: usize,
    pub bytes: usize,
    /// Decodes whole blocks.
    blocks: fn(&[u8], &mut [f32]),
}

impl Codec {
    /// Fills `to` from `bytes`, less their first `skipped` elements.
    pub fn decode(&self, threads: &Threads, bytes: &[u8], skipped: usize, to: &mut [f32]) {
        let Ok(()) = threads.try_for_each_chunk(to, TASK_ELEMENTS, |first, mut chunk| {
            let mut place = skipped + first;
            while !chunk.is_empty() {
                let (from, within) = (&bytes[place / self.elements * self.bytes..], place % self.elements);
                let whole = if within == 0 { chunk.len() / self.elements * self.elements } else { 0 };
                let count = if whole > 0 { whole } else { chunk.len().min(self.elements - within) };
                let (piece, rest) = chunk.split_at_mut(count);
                if whole > 0 {
                    (self.blocks)(from, piece);
                } else {
                    let mut block = [0.0; LARGEST_BLOCK];
                    (self.blocks)(from, &mut block[..self.elements]);
                    piece.copy_from_slice(&block[within..within + count]);
                }
                (place, chunk) = (place + count, rest);
            }
            Ok::<(), Infallible>(())
        });
    }
}

/// A block is `$elements` in `$bytes`. Each `$group` of them shares a `$scale` and an `$offset`, and `$code` is that of element `$i`.
macro_rules! codec {
    ($name:ident: $elements:literal in $bytes:literal, |$block:ident, $g:ident, $i:ident| groups of $group:literal,
     $scale_and_offset:expr, $code:expr) => {
        pub static $name: Codec = Codec {
            name: stringify!($name),
            elements: $elements,
            bytes: $bytes,
            blocks: |from, to| {
                for ($block, to) in from.as_chunks::<$bytes>().0.iter().zip(to.as_chunks_mut::<$elements>().0) {
                    for ($g, to) in to.as_chunks_mut::<$group>().0.iter_mut().enumerate() {
                        let (scale, offset): (f32, f32) = $scale_and_offset;
                        for ($i, to) in ($g * $group..).zip(to) {
                            *to = scale * f32::from($code) + offset;
                        }
                    }
                }
            },
        };
    };
}

#[inline]
fn half(bytes: &[u8]) -> f32 {
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32()
}

/// Field `index` of `BITS` bits. `RUN` fields lie in the lowest bits of as many bytes, the next `RUN` above them, and so on.
#[inline]
fn field<const BITS: usize, const RUN: usize>(bytes: &[u8], index: usize) -> i16 {
    let (run, per_byte) = (index / RUN, 8 / BITS);
    i16::from(bytes[run / per_byte * RUN + index % RUN] >> (run % per_byte * BITS) & ((1 << BITS) - 1))
}

/// Q4_K and Q5_K start with two factors, and twelve bytes that hold six bits of scale and of minimum for each of eight groups.
#[inline]
fn six_bit_scales(block: &[u8], group: usize) -> (f32, f32) {
    let packed = &block[4..16];
    let (scale, minimum) = match group {
        0..4 => (packed[group] & 63, packed[group + 4] & 63),
        _ => (packed[group + 4] & 15 | packed[group - 4] >> 6 << 4, packed[group + 4] >> 4 | packed[group] >> 6 << 4),
    };
    (half(block) * f32::from(scale), -half(&block[2..]) * f32::from(minimum))
}

codec!(E4M3: 1 in 1, |b, _g, _i| groups of 1, (1.0, 0.0), fp8_to_f32(b[0]));
codec!(E5M2: 1 in 1, |b, _g, _i| groups of 1, (1.0, 0.0), half(&[0, b[0]]));
codec!(INT8: 1 in 1, |b, _g, _i| groups of 1, (1.0, 0.0), b[0] as i8);
codec!(Q4_0: 32 in 18, |b, _g, i| groups of 32, (half(b), 0.0), field::<4, 16>(&b[2..], i) - 8);
codec!(Q4_1: 32 in 20, |b, _g, i| groups of 32, (half(b), half(&b[2..])), field::<4, 16>(&b[4..], i));
codec!(Q5_0: 32 in 22, |b, _g, i| groups of 32, (half(b), 0.0),
    field::<4, 16>(&b[6..], i) + 16 * field::<1, 1>(&b[2..], i) - 16);
codec!(Q5_1: 32 in 24, |b, _g, i| groups of 32, (half(b), half(&b[2..])),
    field::<4, 16>(&b[8..], i) + 16 * field::<1, 1>(&b[4..], i));
codec!(Q8_0: 32 in 34, |b, _g, i| groups of 32, (half(b), 0.0), b[2 + i] as i8);
codec!(Q2_K: 256 in 84, |b, g, i| groups of 16,
    (half(&b[80..]) * f32::from(b[g] & 15), -half(&b[82..]) * f32::from(b[g] >> 4)),
    field::<2, 32>(&b[16..], i));
codec!(Q3_K: 256 in 110, |b, g, i| groups of 16,
    (half(&b[108..]) * f32::from(field::<4, 8>(&b[96..], g) + 16 * field::<2, 4>(&b[104..], g) - 32), 0.0),
    field::<2, 32>(&b[32..], i) + 4 * field::<1, 32>(b, i) - 4);
codec!(Q4_K: 256 in 144, |b, g, i| groups of 32, six_bit_scales(b, g), field::<4, 32>(&b[16..], i));
codec!(Q5_K: 256 in 176, |b, g, i| groups of 32, six_bit_scales(b, g),
    field::<4, 32>(&b[48..], i) + 16 * field::<1, 32>(&b[16..], i));
codec!(Q6_K: 256 in 210, |b, g, i| groups of 16, (half(&b[208..]) * f32::from(b[192 + g] as i8), 0.0),
    field::<4, 64>(b, i) + 16 * field::<2, 32>(&b[128..], i) - 32);
