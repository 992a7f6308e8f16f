//! The CPU version of `kernels/norm/add_norm.cu`.

use super::{AddNorm, NormKind};
use crate::{Rope, TASK_ELEMENTS};
use rillet_sdk::math::exp;
use rillet_sdk::{Context, INT8_MAX, Result, fp8_scale, hadamard};
use std::ops::Range;

/// Independent partial sums, so that the compiler may use vectors.
const LANES: usize = 16;

pub fn run(context: &Context, pass: &AddNorm) -> Result<()> {
    let [rows, width] = pass.x.dims();
    let vectors = pulp::Arch::new();
    context.parallel_runs(rows, TASK_ELEMENTS / width, |rows| {
        vectors.dispatch(
            #[inline(always)]
            || run_rows(pass, rows),
        );
    })
}

#[inline(always)]
fn mean(values: &[f32], each: impl Fn(f32) -> f32) -> f32 {
    let (chunks, rest) = values.as_chunks::<LANES>();
    let mut lanes = [0.0; LANES];
    for chunk in chunks {
        lanes.iter_mut().zip(chunk).for_each(|(lane, value)| *lane += each(*value));
    }
    (lanes.iter().sum::<f32>() + rest.iter().map(|value| each(*value)).sum::<f32>()) / values.len() as f32
}

#[inline(always)]
fn run_rows(pass: &AddNorm, rows: Range<usize>) {
    let width = pass.x.shape()[1];
    let (mut x, mut branch) = (vec![0.0; width], vec![0.0; width]);
    // The bias, the gate, the scale and the shift, which change nothing until they are read.
    let mut tables = [0.0, 1.0, 1.0, 0.0].map(|neutral| vec![neutral; width]);
    for row in rows.clone() {
        let global_row = pass.first_row + row;
        if row == rows.start || global_row.is_multiple_of(pass.group_rows) {
            for (table, values) in pass.tables.iter().zip(&mut tables) {
                table.iter().for_each(|table| table.read(&[global_row / pass.group_rows], values));
            }
        }
        let [bias, gate, scale, shift] = &tables;
        pass.x.read(&[row], &mut x);
        pass.branch.iter().for_each(|matrix| matrix.read(&[row], &mut branch));
        for (((x, bias), gate), branch) in x.iter_mut().zip(bias).zip(gate).zip(&branch) {
            *x = *x + bias + gate * branch;
        }
        if pass.write_sum {
            // SAFETY: the caller's access writes the outputs, and each row belongs to one thread.
            unsafe { pass.x.write(&[row], &x) };
        }
        let Some(out) = &pass.out else { continue };
        let center = if let NormKind::Layer(_) = pass.norm.kind { mean(&x, |value| value) } else { 0.0 };
        let inverse = match pass.norm.kind {
            NormKind::None => 1.0,
            NormKind::Layer(epsilon) | NormKind::Rms(epsilon) => {
                (mean(&x, |value| (value - center).powi(2)) + epsilon).sqrt().recip()
            }
        };
        for ((x, scale), shift) in x.iter_mut().zip(scale).zip(shift) {
            *x = (*x - center) * inverse * scale + shift;
        }
        if pass.norm.silu {
            for x in &mut x {
                *x /= 1.0 + exp(-*x);
            }
        }
        if let Some(rope) = pass.norm.rope {
            apply_rope(rope, global_row, &mut x);
        }
        if pass.norm.hadamard {
            hadamard::rotate(&mut x);
        }
        let row_scale = pass.row_stats.as_ref().map(|[scales, l2_norms]| {
            let largest = x.iter().fold(0.0, |largest, value| value.abs().max(largest));
            let squares = mean(&x, |value| value * value) * width as f32;
            // Rounding to INT8 would lose a NaN or an infinity, so the scale takes it on from the sum of squares.
            let scale =
                if pass.norm.hadamard { (largest / INT8_MAX).max(1e-30) + 0.0 * squares } else { fp8_scale(largest) };
            // SAFETY: the caller's access writes the outputs, and each row belongs to one thread.
            unsafe {
                scales.write(&[row], &[scale]);
                l2_norms.write(&[row], &[squares.sqrt()]);
            }
            scale
        });
        if let Some(gain) = row_scale.or(pass.norm.out_scale).map(f32::recip) {
            x.iter_mut().for_each(|value| *value *= gain);
        }
        // SAFETY: the caller's access writes the outputs, and each row belongs to one thread.
        unsafe { out.write(&[row], &x) };
    }
}

#[inline(always)]
fn apply_rope(rope: &Rope, row: usize, x: &mut [f32]) {
    let [frame_tokens, head_size] = rope.spatial_angles.dims();
    let mut angles = vec![0.0; head_size];
    rope.spatial_angles.read(&[row % frame_tokens], &mut angles);
    rope.frame_angles.read(&[row / frame_tokens], &mut angles[..rope.frame_channels]);
    for head in x.chunks_exact_mut(head_size) {
        head[rope.kept_channels.min(head_size)..].fill(0.0);
        for ([a, b], [cosine, sine]) in head.as_chunks_mut().0.iter_mut().zip(angles.as_chunks().0) {
            (*a, *b) = (*a * cosine - *b * sine, *a * sine + *b * cosine);
        }
    }
}
