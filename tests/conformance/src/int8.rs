//! Rotated INT8: the norm that writes it, and whole linear layers on a caller's weights.

use crate::matmul::dot;
use crate::trial::{Trial, indices, roundings};
use rillet_nn::{GemmInput, Norm, NormKind, Residual, RowFormat};
use rillet_sdk::{Context, Dtype, Map, Matmul, Result};

const EPSILON: f32 = 1e-6;
/// Rows and widths: blocks of 64 and of 128, rows that share a warp, and rows whose last lanes are idle.
const SHAPES: [[usize; 2]; 8] =
    [[1, 64], [37, 64], [5, 128], [19, 192], [33, 576], [130, 3072], [3, 14336], [2, 18944]];
/// As `docs/packing.md` gives them.
const SIGNS: u128 = 0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c834;

/// The rotation as a plain product with Sylvester's matrix.
pub fn rotated(row: &[f64]) -> Vec<f64> {
    let size = if row.len().is_multiple_of(128) { 128 } else { 64 };
    let entry = |to: usize, from: usize| match ((to & from).count_ones() + (SIGNS >> from & 1) as u32) % 2 {
        0 => (size as f64).sqrt().recip(),
        _ => -(size as f64).sqrt().recip(),
    };
    let matrix: Vec<f64> = indices([size, size]).map(|[to, from]| entry(to, from)).collect();
    row.chunks(size).flat_map(|block| matrix.chunks(size).map(|entries| dot(entries, block))).collect()
}

pub fn check_rotation(trial: &mut Trial) -> Result<()> {
    let (context, dtype) = (trial.context, trial.context.dtype());
    let norm = Norm { kind: NormKind::Rms(EPSILON), ..Norm::default() };
    for shape @ [rows, width] in SHAPES {
        // One channel is far larger than the rest, as in trained networks.
        let mut values = trial.normal(rows * width, 1.0);
        values.iter_mut().skip(7).step_by(width).for_each(|value| *value *= 16.0);
        let x = trial.upload(dtype, &shape, 0, values)?;
        let exact = |row: &[f64]| {
            let deviation =
                (row.iter().map(|value| value * value).sum::<f64>() / width as f64 + f64::from(EPSILON)).sqrt();
            rotated(row).into_iter().map(move |value| value / deviation)
        };
        let expected: Vec<f64> = x.values.chunks(width).flat_map(exact).collect();
        let scales: Vec<f64> = expected
            .chunks(width)
            .map(|row| row.iter().fold(0.0, |largest, value| value.abs().max(largest)) / 127.0)
            .collect();

        let floats = trial.output(dtype, &shape, 0)?;
        let mut input = GemmInput { rotated: true, ..(&floats.tensor).into() };
        Residual::new(x.tensor.clone()).normalize_to_gemm_input(context, norm, &mut input)?;
        trial.compare((shape, "rotated floats"), &floats, &expected, roundings(dtype))?;

        let own_scales = trial.output(Dtype::F32, &[rows], 0)?;
        let values = context.zeros(Dtype::I8, &shape)?;
        let mut input = GemmInput { values, scales: Some(own_scales.tensor.clone()), l2_norms: None, rotated: true };
        Residual::new(x.tensor.clone()).normalize_to_gemm_input(context, norm, &mut input)?;
        trial.compare((shape, "scales"), &own_scales, &scales, 0)?;
        // INT8 has no NaN to mark unwritten elements with, so the codes are judged as floats. A tie may round either way.
        let codes = trial.download(&input.values)?;
        let nearest = codes.iter().enumerate().map(|(index, code)| match expected[index] / scales[index / width] {
            exact if (exact - code).abs() < 0.501 => *code,
            exact => exact.round(),
        });
        let widened = trial.output(Dtype::F32, &shape, 0)?;
        context.copy(
            &rillet_sdk::Tensor::from_f32(codes.iter().map(|code| *code as f32).collect(), &shape),
            &widened.tensor,
        )?;
        trial.compare((shape, "codes"), &widened, &nearest.collect::<Vec<_>>(), 0)?;
    }
    Ok(())
}

/// `x · weightᵀ`, with both operands in the named format.
pub fn linear(context: &Context, options: &Map) -> Result<Map> {
    let format = if options.text("format") == Some("fp8") { RowFormat::Fp8 } else { RowFormat::Int8 };
    let operand =
        |name| GemmInput::staged(context, &context.stage(options.need(name, Map::tensor)?, context.dtype())?, format);
    let (x, weight) = (operand("x")?, operand("weight")?);
    let out = context.activations(&[x.values.shape()[0], weight.values.shape()[0]])?;
    let (a_scales, b_scales) = (x.scales.as_ref(), weight.scales.as_ref());
    context.matmul(Matmul { a_scales, b_scales, ..Matmul::new(&x.values, &weight.values, &out) })?;
    Ok(Map::new().with("out", context.to_host(&out, Dtype::F32)?))
}
