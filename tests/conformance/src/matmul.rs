use crate::trial::{Trial, indices, roundings, scale_at, tensor_of};
use rillet_sdk::{Dtype, Matmul, Result};

/// Rows, columns, depth, and the padding of each row.
const SHAPES: [[usize; 4]; 11] = [
    [1, 1, 1, 0],
    [1, 257, 64, 0],
    [3, 5, 7, 0],
    [113, 203, 65, 3],
    [64, 48, 1031, 0],
    [769, 9, 16, 8],
    [130, 520, 136, 8],
    [17, 1, 33, 1],
    [256, 256, 520, 0],
    [513, 400, 144, 16],
    [1100, 48, 272, 0],
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Variant {
    Plain,
    Bias,
    BiasGelu,
    Gelu,
    BiasAccumulate,
    TransposedB,
    BiasToF32,
    BiasGeluToFp8,
}

pub fn check(trial: &mut Trial) -> Result<()> {
    use Variant::*;
    let context = trial.context;
    for (shape @ [m, n, k, padding], dtype) in
        SHAPES.into_iter().flat_map(|shape| [(shape, context.dtype()), (shape, Dtype::Fp8)])
    {
        let narrow = dtype == Dtype::Fp8;
        for variant in [Plain, Bias, BiasGelu, Gelu, BiasAccumulate, TransposedB, BiasToF32]
            .into_iter()
            .chain(narrow.then_some(BiasGeluToFp8))
        {
            let out_dtype = match variant {
                BiasToF32 => Dtype::F32,
                BiasGeluToFp8 => Dtype::Fp8,
                _ => context.dtype(),
            };
            let (a_scales, b_scales) = (trial.scales(narrow, m)?, trial.scales(narrow, n)?);
            let wide_enough = (0..m).map(|row| 4.0 * scale_at(&a_scales, row) as f32).collect();
            let out_scales =
                (variant == BiasGeluToFp8).then(|| trial.upload(Dtype::F32, &[m], 0, wide_enough)).transpose()?;
            let (a, flipped) = (trial.operand(dtype, &[m, k], padding)?, variant == TransposedB);
            let b = trial.operand(dtype, &if flipped { [k, n] } else { [n, k] }, padding)?;
            let (bias, before) = (
                trial.operand(if narrow { Dtype::F32 } else { out_dtype }, &[n], 0)?,
                trial.operand(out_dtype, &[m, n], 0)?,
            );
            let (biased, gelu, accumulate) = (
                !matches!(variant, Plain | Gelu | TransposedB),
                matches!(variant, BiasGelu | Gelu | BiasGeluToFp8),
                variant == BiasAccumulate,
            );
            let out = trial.output(out_dtype, &[m, n], padding)?;
            if accumulate {
                context.copy(&before.tensor, &out.tensor)?;
            }
            let right = if flipped { b.tensor.permute(&[1, 0]) } else { b.tensor.clone() };
            context.matmul(Matmul {
                a: &a.tensor,
                b: &right,
                out: &out.tensor,
                bias: biased.then_some(&bias.tensor),
                gelu,
                accumulate,
                a_scales: tensor_of(&a_scales),
                b_scales: tensor_of(&b_scales),
                out_scales: tensor_of(&out_scales),
            })?;

            let element = |[row, column]: [usize; 2]| {
                let dot: f64 = (0..k)
                    .map(|i| a.values[row * k + i] * b.values[if flipped { i * n + column } else { column * k + i }])
                    .sum();
                let x = dot * scale_at(&a_scales, row) * scale_at(&b_scales, column)
                    + if biased { bias.values[column] } else { 0.0 };
                let x = if gelu {
                    x / 2.0 * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())
                } else {
                    x
                };
                x / scale_at(&out_scales, row) + if accumulate { before.at(&[row, column]) } else { 0.0 }
            };
            // A library may round the product before its epilogue, and FP8 tensor cores drop bits of it.
            let allowed = roundings(out_dtype) * (1 + usize::from(biased || gelu)) + usize::from(narrow);
            trial.compare((shape, dtype, variant), &out, &indices([m, n]).map(element).collect::<Vec<_>>(), allowed)?;
        }
    }
    Ok(())
}
