use crate::trial::{Trial, indices, roundings, scale_at, tensor_of};
use rillet_sdk::{Dtype, Matmul, Result, abi};

/// Rows, columns, depth, and the padding of each row.
const SHAPES: [[usize; 4]; 18] = [
    [2, 48, 4240, 0],
    [16, 4256, 80, 16],
    [9, 35, 336, 16],
    [150, 1296, 48, 0],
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
    [300, 2050, 1096, 8],
    [300, 3072, 64, 0],
    [450, 3072, 72, 0],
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
    SwiGlu,
    BiasSwiGlu,
}

/// Many running sums let it use vectors.
pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    let ((a_runs, a_rest), (b_runs, b_rest), mut sums) = (a.as_chunks::<16>(), b.as_chunks::<16>(), [0.0; 16]);
    for (a, b) in a_runs.iter().zip(b_runs) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}

pub fn gelu(x: f64) -> f64 {
    x / 2.0 * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh())
}

/// One output of SwiGLU, from the `product` whose columns are runs of gates and of values.
pub fn swiglu(product: impl Fn([usize; 2]) -> f64, [row, column]: [usize; 2]) -> f64 {
    let [gate, value] = [0, 8].map(|offset| product([row, column / 8 * 16 + column % 8 + offset]));
    gate / (1.0 + (-gate).exp()) * value
}

pub fn check(trial: &mut Trial) -> Result<()> {
    use Variant::*;
    let context = trial.context;
    let types = [
        [context.dtype(); 2],
        [Dtype::Fp8; 2],
        [context.dtype(), Dtype::Fp8],
        [Dtype::I8; 2],
        [context.dtype(), Dtype::I8],
    ];
    for (shape @ [m, n, k, padding], dtypes) in
        trial.own(SHAPES.into_iter().flat_map(|shape| types.map(|dtypes| (shape, dtypes))))
    {
        let [narrow_a, narrow] = dtypes.map(Dtype::is_quantized);
        if (narrow && !narrow_a && m > 64) || (trial.light && m * n * k > 1 << 27) {
            continue;
        }
        for variant in [Plain, Bias, BiasGelu, Gelu, BiasAccumulate, TransposedB, BiasToF32]
            .into_iter()
            .chain((dtypes[0] == Dtype::Fp8).then_some(BiasGeluToFp8))
            .chain([SwiGlu, BiasSwiGlu].into_iter().filter(|_| n.is_multiple_of(16)))
        {
            let gated = matches!(variant, SwiGlu | BiasSwiGlu);
            let out_shape = [m, if gated { n / 2 } else { n }];
            let out_dtype = match variant {
                BiasToF32 => Dtype::F32,
                BiasGeluToFp8 => Dtype::Fp8,
                _ => context.dtype(),
            };
            let (a_scales, b_scales) = (trial.scales_of(dtypes[0], m)?, trial.scales_of(dtypes[1], n)?);
            let wide_enough = (0..m).map(|row| 4.0 * scale_at(&a_scales, row) as f32).collect();
            let out_scales =
                (variant == BiasGeluToFp8).then(|| trial.upload(Dtype::F32, &[m], 0, wide_enough)).transpose()?;
            let (a, flipped) = (trial.operand(dtypes[0], &[m, k], padding)?, variant == TransposedB);
            let b = trial.operand(dtypes[1], &if flipped { [k, n] } else { [n, k] }, padding)?;
            let (bias, before) = (
                trial.operand(if narrow { Dtype::F32 } else { out_dtype }, &[n], 0)?,
                trial.operand(out_dtype, &[m, n], 0)?,
            );
            let (biased, gelu, accumulate) = (
                !matches!(variant, Plain | Gelu | TransposedB | SwiGlu),
                matches!(variant, BiasGelu | Gelu | BiasGeluToFp8),
                variant == BiasAccumulate,
            );
            let out = trial.output(out_dtype, &out_shape, padding)?;
            if accumulate {
                context.copy(&before.tensor, &out.tensor)?;
            }
            let right = if flipped { b.tensor.permute(&[1, 0]) } else { b.tensor.clone() };
            context.matmul(Matmul {
                a: &a.tensor,
                b: &right,
                out: &out.tensor,
                bias: biased.then_some(&bias.tensor),
                activation: if gated {
                    abi::ACTIVATION_SWIGLU
                } else if gelu {
                    abi::ACTIVATION_GELU_TANH
                } else {
                    abi::ACTIVATION_NONE
                },
                accumulate,
                constant_b: false,
                a_scales: tensor_of(&a_scales),
                b_scales: tensor_of(&b_scales),
                out_scales: tensor_of(&out_scales),
            })?;

            let columns = if flipped {
                indices([n, k]).map(|[column, i]| b.values[i * n + column]).collect()
            } else {
                b.values.clone()
            };
            let element = |[row, column]: [usize; 2]| {
                let x = dot(&a.values[row * k..][..k], &columns[column * k..][..k])
                    * scale_at(&a_scales, row)
                    * scale_at(&b_scales, column)
                    + if biased { bias.values[column] } else { 0.0 };
                let x = if gelu { self::gelu(x) } else { x };
                x / scale_at(&out_scales, row) + if accumulate { before.at(&[row, column]) } else { 0.0 }
            };
            let expected: Vec<f64> =
                indices(out_shape).map(|index| if gated { swiglu(element, index) } else { element(index) }).collect();
            // A library may round the product before its epilogue, and FP8 tensor cores drop bits of it.
            let before_epilogue = usize::from(biased || gelu || gated || narrow != narrow_a) + usize::from(gated);
            let allowed =
                roundings(out_dtype) * (1 + before_epilogue) + usize::from(narrow_a) * (1 + usize::from(gated));
            trial.compare((shape, dtypes, variant), &out, &expected, allowed)?;
        }
    }
    Ok(())
}
