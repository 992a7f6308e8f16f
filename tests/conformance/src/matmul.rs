use crate::trial::{Trial, indices, roundings};
use rillet_sdk::{Dtype, Matmul, Result};

/// Rows, columns, depth, and the padding of each row.
const SHAPES: [[usize; 4]; 9] = [
    [1, 1, 1, 0],
    [1, 257, 64, 0],
    [3, 5, 7, 0],
    [113, 203, 65, 3],
    [64, 48, 1031, 0],
    [769, 9, 16, 8],
    [130, 520, 136, 8],
    [17, 1, 33, 1],
    [256, 256, 520, 0],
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
}

pub fn check(trial: &mut Trial) -> Result<()> {
    use Variant::*;
    let (context, dtype) = (trial.context, trial.context.dtype());
    for shape @ [m, n, k, padding] in SHAPES {
        for variant in [Plain, Bias, BiasGelu, Gelu, BiasAccumulate, TransposedB, BiasToF32] {
            let out_dtype = if variant == BiasToF32 { Dtype::F32 } else { dtype };
            let (a, flipped) = (trial.operand(dtype, &[m, k], padding)?, variant == TransposedB);
            let b = trial.operand(dtype, &if flipped { [k, n] } else { [n, k] }, padding)?;
            let (bias, before) = (trial.operand(out_dtype, &[n], 0)?, trial.operand(out_dtype, &[m, n], 0)?);
            let (biased, gelu, accumulate) = (
                !matches!(variant, Plain | Gelu | TransposedB),
                matches!(variant, BiasGelu | Gelu),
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
            })?;

            let element = |[row, column]: [usize; 2]| {
                let dot: f64 = (0..k)
                    .map(|i| a.values[row * k + i] * b.values[if flipped { i * n + column } else { column * k + i }])
                    .sum();
                let x = dot + if biased { bias.values[column] } else { 0.0 };
                let x = if gelu {
                    x / 2.0 * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())
                } else {
                    x
                };
                x + if accumulate { before.at(&[row, column]) } else { 0.0 }
            };
            // A library may round the product before its epilogue.
            let allowed = roundings(out_dtype) * (1 + usize::from(biased || gelu));
            trial.compare((shape, variant), &out, &indices([m, n]).map(element).collect::<Vec<_>>(), allowed)?;
        }
    }
    Ok(())
}
