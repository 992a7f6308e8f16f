//! INT8 groups: GEMMs that read and write them, and the comparison that attention's outputs share.

use crate::int8::rotated;
use crate::matmul::{dot, gelu, swiglu};
use crate::trial::{Output, Trial, indices, limit, scale_at, tensor_of};
use rillet_sdk::{Dtype, Matmul, Result, Tensor, abi};
use std::fmt::Debug;

pub const BLOCK: usize = abi::INT8_BLOCK as usize;
/// The largest of 256 normal values is about 3.05 deviations, so rounding leaves an error of `3.05 / 127 / √12`.
const ROUNDING: f64 = 0.007;

/// Rows, columns, depth, and the padding of each row. They reach each of Hopper's tiles, several waves, and the fallback.
const SHAPES: [[usize; 4]; 9] = [
    [1, 512, 256, 0],
    [17, 128, 384, 16],
    [130, 768, 640, 0],
    [33, 512, 256, 4],
    [150, 40, 1280, 0],
    [300, 1536, 512, 16],
    [9, 35, 128, 0],
    [800, 3072, 256, 0],
    [2900, 3072, 256, 0],
];

/// An output of INT8 groups.
pub struct Groups {
    pub codes: Tensor,
    pub scales: Output,
}

impl Groups {
    /// `shape` is the rows, and then any axes that together are a row. A group has this many `columns`.
    pub fn new(trial: &Trial, shape: &[usize], columns: usize, padding: usize) -> Result<Self> {
        let groups = shape[1..].iter().product::<usize>() / columns;
        let codes = trial.output(Dtype::I8, shape, padding)?.tensor;
        Ok(Self { codes, scales: trial.output(Dtype::F32, &[shape[0], groups], 0)? })
    }

    /// `expected` is the result before its rotation, and `error` the most that it may be off by then.
    pub fn compare(&self, trial: &mut Trial, case: impl Debug, expected: &[f64], error: f64) -> Result<()> {
        let (expected, columns) = (rotated(expected), self.codes.elements() / self.scales.tensor.elements().max(1));
        let tight = |group: &[f64]| group.iter().fold(0.0, |largest, value| value.abs().max(largest)) / 127.0;
        let tight_scales: Vec<f64> = expected.chunks(columns.max(1)).map(tight).collect();
        trial.compare_within((&case, "scales"), &self.scales, &tight_scales, error.hypot(ROUNDING))?;

        let (codes, scales) = (trial.download(&self.codes)?, trial.download(&self.scales.tensor)?);
        let values = codes.iter().enumerate().map(|(index, code)| (code * scales[index / columns]) as f32).collect();
        let widened = trial.output(Dtype::F32, &[codes.len()], 0)?;
        trial.context.copy(&Tensor::from_f32(values, &[codes.len()]), &widened.tensor)?;
        trial.compare_within(case, &widened, &expected, error.hypot(ROUNDING))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Variant {
    Reads,
    ReadsAndAccumulates,
    WritesGelu,
    WritesSwiGlu,
    ReadsAndWrites,
}

pub fn check(trial: &mut Trial) -> Result<()> {
    use Variant::*;
    let variants = [Reads, ReadsAndAccumulates, WritesGelu, WritesSwiGlu, ReadsAndWrites];
    let cases = SHAPES.into_iter().flat_map(|shape| variants.map(|variant| (shape, variant)));
    // Only a GPU has waves to fill.
    let most_outputs = if trial.light || trial.context.capabilities().host_memory { 1 << 20 } else { usize::MAX };
    let cases = trial.own(cases.filter(|([m, n, ..], _)| m * n <= most_outputs));
    for (shape, variant) in cases {
        [BLOCK, 2 * BLOCK].into_iter().try_for_each(|group| check_case(trial, shape, variant, group))?;
    }
    check_not_finite(trial)
}

fn check_case(trial: &mut Trial, shape @ [m, n, k, padding]: [usize; 4], variant: Variant, group: usize) -> Result<()> {
    use Variant::*;
    let (reads, writes) =
        (!matches!(variant, WritesGelu | WritesSwiGlu), !matches!(variant, Reads | ReadsAndAccumulates));
    let (context, out_shape) = (trial.context, [m, if variant == WritesSwiGlu { n / 2 } else { n }]);
    if (reads && !k.is_multiple_of(group)) || (writes && !out_shape[1].is_multiple_of(group)) {
        return Ok(());
    }
    let groups = if reads { k / group } else { 1 };
    let (a, b) = (trial.operand(Dtype::I8, &[m, k], padding)?, trial.operand(Dtype::I8, &[n, k], padding)?);
    let (a_scales, b_scales) = (trial.scales_of(Dtype::I8, m * groups)?, trial.scales_of(Dtype::I8, n)?);
    let shaped_scales = tensor_of(&a_scales).map(|all| if reads { all.reshape(&[m, groups]) } else { all.clone() });
    let (bias, before) = (trial.operand(Dtype::F32, &[n], 0)?, trial.operand(context.dtype(), &out_shape, 0)?);
    let (floats, quantized) =
        (trial.output(context.dtype(), &out_shape, 0)?, Groups::new(trial, &out_shape, group, padding)?);
    if variant == ReadsAndAccumulates {
        context.copy(&before.tensor, &floats.tensor)?;
    }
    context.matmul(Matmul {
        bias: Some(&bias.tensor),
        activation: match variant {
            WritesGelu => abi::ACTIVATION_GELU_TANH,
            WritesSwiGlu => abi::ACTIVATION_SWIGLU,
            _ => abi::ACTIVATION_NONE,
        },
        accumulate: variant == ReadsAndAccumulates,
        a_scales: shaped_scales.as_ref(),
        b_scales: tensor_of(&b_scales),
        out_scales: writes.then_some(&quantized.scales.tensor),
        ..Matmul::new(&a.tensor, &b.tensor, if writes { &quantized.codes } else { &floats.tensor })
    })?;

    let scaled = |(index, code): (usize, &f64)| code * scale_at(&a_scales, index / (k / groups));
    let rows: Vec<f64> = a.values.iter().enumerate().map(scaled).collect();
    let linear = |[row, column]: [usize; 2]| {
        dot(&rows[row * k..][..k], &b.values[column * k..][..k]) * scale_at(&b_scales, column) + bias.values[column]
    };
    let element = |index: [usize; 2]| match variant {
        WritesGelu => gelu(linear(index)),
        WritesSwiGlu => swiglu(linear, index),
        ReadsAndAccumulates => linear(index) + before.at(&index),
        _ => linear(index),
    };
    let expected: Vec<f64> = indices(out_shape).map(element).collect();
    // Without Hopper's kernel, the input, the product and the result are each rounded to bf16.
    let error = limit(&floats, 3);
    match writes {
        true => quantized.compare(trial, (shape, variant, group), &expected, error),
        false => trial.compare_within((shape, variant, group), &floats, &expected, error),
    }
}

/// INT8 has no NaN or infinity, so a group's scale must carry them on.
fn check_not_finite(trial: &mut Trial) -> Result<()> {
    let (context, [m, n, k]) = (trial.context, [20, 3 * BLOCK, BLOCK]);
    let (a, b) = (trial.operand(Dtype::I8, &[m, k], 0)?, trial.operand(Dtype::I8, &[n, k], 0)?);
    let (a_scales, b_scales) = (trial.scales_of(Dtype::I8, m)?, trial.scales_of(Dtype::I8, n)?);
    let mut bias = vec![0.0; n];
    (bias[5], bias[2 * BLOCK + 77]) = (f32::NAN, f32::INFINITY);
    let (bias, out) = (trial.upload(Dtype::F32, &[n], 0, bias)?, Groups::new(trial, &[m, n], BLOCK, 0)?);
    context.zero(&out.scales.tensor)?;
    context.matmul(Matmul {
        bias: Some(&bias.tensor),
        a_scales: tensor_of(&a_scales),
        b_scales: tensor_of(&b_scales),
        out_scales: Some(&out.scales.tensor),
        ..Matmul::new(&a.tensor, &b.tensor, &out.codes)
    })?;
    let finite = trial.download(&out.scales.tensor)?.iter().map(|scale| f32::from(scale.is_finite())).collect();
    context.copy(&Tensor::from_f32(finite, &[m, 3]), &out.scales.tensor)?;
    trial.compare("which scales are finite", &out.scales, &[0.0, 1.0, 0.0].repeat(m), 0)
}
