//! Element-wise work on the host. `kernels/elementwise/utilities.cu` is the CUDA version.

use super::{TASK_ELEMENTS, Threads};
use crate::device::{PixelFormat, Recipe};
use rillet_base::math::split_mix;
use rillet_base::{INT8_MAX, Tensor, fp8_scale, hadamard};

const PIECE: usize = 4096;

/// The index of the first NaN or infinity in a dense tensor.
pub fn first_non_finite(tensor: &Tensor) -> Option<usize> {
    let (flat, mut values) = (tensor.reshape(&[tensor.elements()]), [0.0; PIECE]);
    (0..flat.elements()).step_by(PIECE).find_map(|start| {
        let values = &mut values[..PIECE.min(flat.elements() - start)];
        flat.read(&[start], values);
        // A fold does not stop early, so it runs on vectors.
        let spoilt = values.iter().fold(false, |any, value| any | !value.is_finite());
        spoilt.then(|| start + values.iter().take_while(|value| value.is_finite()).count())
    })
}

fn recipe_value(recipe: Recipe, index: usize) -> f32 {
    let unit = (split_mix(recipe.seed, index as u64) >> 40) as i32 as f32 / (1 << 23) as f32 - 1.0;
    let bits = (recipe.center + unit * recipe.spread).to_bits();
    f32::from_bits(bits.wrapping_add(0x7fff + (bits >> 16 & 1)) & 0xffff_0000)
}

pub fn synthesize(threads: &Threads, recipe: Recipe, first: usize, out: &Tensor) {
    let flat = out.reshape(&[out.elements()]);
    threads.for_each_run(flat.elements(), TASK_ELEMENTS, |run| {
        let mut values = [0.0; PIECE];
        for start in run.clone().step_by(PIECE) {
            let values = &mut values[..PIECE.min(run.end - start)];
            values.iter_mut().zip(first + start..).for_each(|(value, index)| *value = recipe_value(recipe, index));
            // SAFETY: the tensor is ours to fill, and each thread has its own run.
            unsafe { flat.write(&[start], values) };
        }
    });
}

pub fn quantize_rows(threads: &Threads, from: &Tensor, to: &Tensor, scales: &Tensor) {
    let [rows, width] = from.dims();
    threads.for_each_run(rows, TASK_ELEMENTS / width, |run| {
        let mut values = vec![0.0f32; width];
        for row in run {
            from.read(&[row], &mut values);
            let scale = fp8_scale(values.iter().fold(0.0, |largest, value| value.abs().max(largest)));
            values.iter_mut().for_each(|value| *value /= scale);
            // SAFETY: each row belongs to one thread.
            unsafe {
                to.write(&[row], &values);
                scales.write(&[row], &[scale]);
            }
        }
    });
}

pub fn quantize_groups(threads: &Threads, from: &Tensor, to: &Tensor, scales: &Tensor) {
    let [rows, groups] = scales.dims();
    let columns = from.shape()[1] / groups;
    threads.for_each_run(rows * groups, TASK_ELEMENTS / columns, |run| {
        let mut values = vec![0.0f32; columns];
        for (row, group) in run.map(|index| (index / groups, index % groups)) {
            from.read(&[row, group * columns], &mut values);
            hadamard::rotate(&mut values);
            // INT8 has no NaN or infinity, so the scale must take them on. As bits, they are above every other magnitude.
            let largest = values.iter().fold(1e-28f32.to_bits(), |largest, value| largest.max(value.abs().to_bits()));
            let scale = f32::from_bits(largest) / INT8_MAX;
            values.iter_mut().for_each(|value| *value /= scale);
            // SAFETY: each group belongs to one thread.
            unsafe {
                to.write(&[row, group * columns], &values);
                scales.write(&[row, group], &[scale]);
            }
        }
    });
}

pub fn write_pixels(threads: &Threads, pictures: &Tensor, format: PixelFormat, lift: f32, rows: &Tensor) {
    let [count, row_bytes] = rows.dims();
    let source = pictures.reshape(&[count, pictures.shape()[2] * 3]);
    threads.for_each_run(count, TASK_ELEMENTS / row_bytes, |run| {
        let mut values = vec![0.0; source.shape()[1]];
        for row in run {
            source.read(&[row], &mut values);
            // SAFETY: the row lies in `rows`, and no other thread has it.
            let bytes = unsafe { std::slice::from_raw_parts_mut(rows.address(&[row]), row_bytes) };
            for (pixel, out) in values.as_chunks::<3>().0.iter().zip(bytes.chunks_exact_mut(format.pixel_bytes())) {
                let pixel = pixel.map(|value| value.clamp(-1.0, 1.0));
                let [r, g, b] = pixel.map(|value| (255.0 * ((value + 1.0) * 0.5) + lift) as u8);
                match format {
                    PixelFormat::Rgb8 => out.copy_from_slice(&[r, g, b]),
                    PixelFormat::Rgba8 => out.copy_from_slice(&[r, g, b, 255]),
                    PixelFormat::Bgra8 => out.copy_from_slice(&[b, g, r, 255]),
                    PixelFormat::Rgb32f => out.copy_from_slice(bytemuck::cast_slice(&pixel)),
                }
            }
        }
    });
}
