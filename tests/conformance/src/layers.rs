//! The norms and the element-wise operations of `nn`.

use crate::trial::{Trial, roundings};
use rillet_nn::{
    GemmInput, GroupNorm, Norm, NormKind, Residual, Rope, combine, distance, exact_gelu, multiply, rope_table,
};
use rillet_sdk::{Dtype, Result, Tensor};

/// Groups, rows in each, the width, and the head size for a rotation.
const ROWS: [[usize; 4]; 10] = [
    [1, 1, 2, 2],
    [1, 5, 3, 0],
    [3, 7, 10, 10],
    [2, 113, 40, 0],
    [1, 67, 256, 128],
    [2, 9, 1000, 0],
    [3, 5, 1024, 64],
    [2, 3, 3072, 128],
    [1, 2, 4096, 0],
    [1, 3, 20_002, 2],
];
const EPSILON: f32 = 1e-3;

pub fn check_add_norm(trial: &mut Trial) -> Result<()> {
    let (context, dtype) = (trial.context, trial.context.dtype());
    for shape @ [groups, places, width, head_size] in trial.own(ROWS) {
        let rows = groups * places;
        for (variant, kind) in
            [NormKind::Layer(EPSILON), NormKind::Rms(EPSILON), NormKind::None].into_iter().enumerate()
        {
            let (gated, silu, rotated) = (variant == 0, variant != 0, variant == 1 && head_size > 0);
            let (x, branch) = (trial.operand(dtype, &[rows, width], 0)?, trial.operand(dtype, &[rows, width], 0)?);
            let (bias, gate) =
                (trial.operand(Dtype::F32, &[width], 0)?, trial.operand(Dtype::F32, &[groups, width], 0)?);
            let (scale, shift) =
                (trial.operand(Dtype::F32, &[groups, width], 0)?, trial.operand(Dtype::F32, &[width], 0)?);
            let (frame_channels, kept_channels) = (head_size / 6 * 2, head_size - head_size / 8 * 2);
            let angle = |by_frame: bool, index: usize, pair: usize| {
                (index * (pair + 1)) as f64 * if by_frame { 0.7 } else { 0.3 }
            };
            let table = |by_frame, count| {
                context
                    .keep(&rope_table(count, head_size.max(2), |index, pair| angle(by_frame, index, pair)), Dtype::F32)
            };
            let rope = Rope {
                frame_angles: table(true, groups)?,
                spatial_angles: table(false, places)?,
                frame_channels,
                kept_channels,
            };

            let (summed, out) = (trial.output(dtype, &[rows, width], 0)?, trial.output(dtype, &[rows, width], 0)?);
            context.copy(&x.tensor, &summed.tensor)?;
            let mut sum = Residual::with_bias(summed.tensor.clone(), &bias.tensor);
            sum.add(context, branch.tensor.clone(), gated.then_some(&gate.tensor))?;
            let norm = Norm {
                kind,
                scale: Some(&scale.tensor),
                shift: Some(&shift.tensor),
                silu,
                rope: rotated.then_some(&rope),
                out_scale: None,
                hadamard: false,
            };
            sum.normalize_into(context, norm, &out.tensor)?;

            let (mut sums, mut results) = (Vec::new(), Vec::new());
            for row in 0..rows {
                let group = row / places;
                let term = |c: usize| {
                    x.at(&[row, c])
                        + bias.values[c]
                        + branch.at(&[row, c]) * if gated { gate.at(&[group, c]) } else { 1.0 }
                };
                let sum: Vec<f64> = (0..width).map(term).collect();
                let mean = if variant == 0 { sum.iter().sum::<f64>() / width as f64 } else { 0.0 };
                let variance = sum.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / width as f64;
                let deviation = if kind == NormKind::None { 1.0 } else { (variance + f64::from(EPSILON)).sqrt() };
                let normed = (0..width).map(|c| (sum[c] - mean) / deviation * scale.at(&[group, c]) + shift.values[c]);
                let mut y: Vec<f64> =
                    normed.map(|value| if silu { value / (1.0 + (-value).exp()) } else { value }).collect();
                for (index, [a, b]) in y.as_chunks_mut().0.iter_mut().enumerate().filter(|_| rotated) {
                    let pair = index % (head_size / 2);
                    let (sine, cosine) = if 2 * pair < frame_channels {
                        angle(true, group, pair)
                    } else {
                        angle(false, row % places, pair)
                    }
                    .sin_cos();
                    (*a, *b) = if 2 * pair < kept_channels {
                        (*a * cosine - *b * sine, *a * sine + *b * cosine)
                    } else {
                        (0.0, 0.0)
                    };
                }
                sums.extend(sum);
                results.extend(y);
            }
            trial.compare((shape, variant, "sum"), &summed, &sums, roundings(dtype))?;
            trial.compare((shape, variant, "norm"), &out, &results, roundings(dtype))?;
        }
    }
    Ok(())
}

pub fn check_group_norm(trial: &mut Trial) -> Result<()> {
    let (context, dtype) = (trial.context, trial.context.dtype());
    for shape @ [points, channels] in [[2, 64], [77, 32], [1031, 160], [70_001, 32], [5, 1024]] {
        let offset = trial.normal(points * channels, 1.0).into_iter().map(|value| value + 2.0).collect();
        let x = trial.upload(dtype, &shape, 0, offset)?;
        let (weight, bias) = (trial.operand(Dtype::F32, &[channels], 0)?, trial.operand(Dtype::F32, &[channels], 0)?);
        let (norm, out) =
            (GroupNorm { weight: weight.tensor, bias: bias.tensor, epsilon: EPSILON }, trial.output(dtype, &shape, 0)?);
        context.copy(&norm.apply(context, &x.tensor, false)?, &out.tensor)?;
        let size = channels / 32;
        let moments = |group: usize| {
            let values = || x.values.chunks(size).skip(group).step_by(32).flatten();
            let mean = values().sum::<f64>() / (points * size) as f64;
            (
                mean,
                (values().map(|value| (value - mean).powi(2)).sum::<f64>() / (points * size) as f64
                    + f64::from(EPSILON))
                .sqrt(),
            )
        };
        let moments: Vec<_> = (0..32).map(moments).collect();
        let normed = |(value, c): (&f64, usize)| {
            (value - moments[c / size].0) / moments[c / size].1 * weight.values[c] + bias.values[c]
        };
        trial.compare(
            shape,
            &out,
            &x.values.iter().zip((0..channels).cycle()).map(normed).collect::<Vec<_>>(),
            roundings(dtype),
        )?;
    }
    Ok(())
}

/// The standard normal distribution function, by its series.
fn normal_below(x: f64) -> f64 {
    let terms = (0..200).scan(x, |term, k| Some(std::mem::replace(term, *term * x * x / f64::from(2 * k + 3))));
    0.5 + terms.sum::<f64>() * (-x * x / 2.0).exp() / std::f64::consts::TAU.sqrt()
}

pub fn check_arithmetic(trial: &mut Trial) -> Result<()> {
    let (context, dtype) = (trial.context, trial.context.dtype());
    for shape @ [rows, width] in [[1, 1], [3, 85], [257, 263]] {
        let (whole, repeating) = (trial.operand(Dtype::F32, &shape, 0)?, trial.operand(Dtype::F32, &[width], 0)?);
        let out = trial.output(dtype, &shape, 0)?;
        combine(context, &[(0.5, &whole.tensor), (-3.0, &repeating.tensor)], &out.tensor)?;
        let expected: Vec<f64> =
            (0..rows * width).map(|index| 0.5 * whole.values[index] - 3.0 * repeating.values[index % width]).collect();
        trial.compare((shape, "combine"), &out, &expected, roundings(dtype))?;

        let (before, factors) = (trial.download(&out.tensor)?, trial.operand(dtype, &shape, 0)?);
        multiply(context, &out.tensor, &factors.tensor)?;
        let expected: Vec<f64> = before.iter().zip(&factors.values).map(|(value, factor)| value * factor).collect();
        trial.compare((shape, "multiply"), &out, &expected, roundings(dtype))?;

        context.copy(&whole.tensor, &out.tensor)?;
        exact_gelu(context, &out.tensor)?;
        let expected: Vec<f64> = whole.values.iter().map(|x| x * normal_below(*x)).collect();
        trial.compare((shape, "gelu"), &out, &expected, roundings(dtype))?;

        let (other, means) = (trial.operand(Dtype::F32, &shape, 0)?, trial.output(Dtype::F32, &[2], 0)?);
        context.copy(
            &Tensor::from_f32(distance(context, &whole.tensor, &other.tensor)?.map(|mean| mean as f32).into(), &[2]),
            &means.tensor,
        )?;
        let mean = |share: f64| {
            whole.values.iter().zip(&other.values).map(|(x, from)| (share * x - from).abs()).sum::<f64>()
                / (rows * width) as f64
        };
        trial.compare((shape, "distance"), &means, &[mean(1.0), mean(0.0)], 0)?;
    }
    Ok(())
}

/// Norms that write FP8: with a scale for each row, and with one for all.
pub fn check_fp8(trial: &mut Trial) -> Result<()> {
    let (context, dtype) = (trial.context, trial.context.dtype());
    for shape @ [groups, places, width, _] in ROWS {
        let (rows, norm) = (groups * places, Norm { kind: NormKind::Rms(EPSILON), ..Norm::default() });
        let x = trial.operand(dtype, &[rows, width], 0)?;
        let length = |row: &[f64]| row.iter().map(|value| value * value).sum::<f64>().sqrt();
        let normed = |row: &[f64]| {
            let deviation = (length(row).powi(2) / width as f64 + f64::from(EPSILON)).sqrt();
            row.iter().map(|value| value / deviation).collect()
        };
        let normed: Vec<Vec<f64>> = x.values.chunks(width).map(normed).collect();
        let scales: Vec<f64> =
            normed.iter().map(|row| row.iter().fold(0.0, |largest, value| value.abs().max(largest)) / 448.0).collect();

        let [out, fixed] = [(); 2].map(|()| trial.output(Dtype::Fp8, &[rows, width], 0));
        let [own_scales, l2_norms] = [(); 2].map(|()| trial.output(Dtype::F32, &[rows], 0));
        let (out, fixed, own_scales, l2_norms) = (out?, fixed?, own_scales?, l2_norms?);
        let mut operand = GemmInput {
            values: out.tensor.clone(),
            scales: Some(own_scales.tensor.clone()),
            l2_norms: None,
            rotated: false,
        };
        Residual::new(x.tensor.clone()).normalize_to_gemm_input(context, norm, &mut operand)?;
        operand.l2_norms.iter().try_for_each(|made| context.copy(made, &l2_norms.tensor))?;
        Norm { out_scale: Some(0.25), ..norm }.apply(context, &x.tensor, &fixed.tensor)?;

        let scaled = |scale: &dyn Fn(usize) -> f64| {
            (0..rows * width).map(|i| normed[i / width][i % width] / scale(i / width)).collect::<Vec<_>>()
        };
        trial.compare((shape, "values"), &out, &scaled(&|row| scales[row]), 0)?;
        trial.compare((shape, "scales"), &own_scales, &scales, 0)?;
        trial.compare((shape, "lengths"), &l2_norms, &normed.iter().map(|row| length(row)).collect::<Vec<_>>(), 0)?;
        trial.compare((shape, "one scale"), &fixed, &scaled(&|_| 0.25), 0)?;
    }
    Ok(())
}
