//! The mixture of experts and its quantised weights, against weights that are first turned back into plain numbers.

use crate::trial::{Operand, Trial, indices, limit, rounded_to_fp8, roundings};
use rillet_nn::{Experts, MoeConfig, MoeInputs, Quantized, WeightBits};
use rillet_sdk::{Dtype, Result, Span, Tensor, fp8_scale, fp8_to_f32};

/// Tokens, experts, chosen, width and hidden width. They reach every tile size, partial tiles, and more tiles than a band.
const SHAPES: [[usize; 5]; 7] = [
    [1, 64, 8, 128, 128],
    [16, 40, 8, 256, 128],
    [37, 5, 3, 128, 1152],
    [19, 2, 1, 48, 16],
    [333, 3, 2, 384, 128],
    [130, 1, 1, 896, 384],
    [901, 7, 2, 128, 128],
];

/// By the definition in `docs/packing.md`.
fn plain_weights(
    trial: &Trial,
    Quantized { values, group_scales, scales }: &Quantized,
    shape @ [rows, depth]: [usize; 2],
) -> Result<Vec<f64>> {
    let bytes = |tensor: &Tensor| trial.context.to_host(tensor, Dtype::U8).map(|host| host.to_vec::<u8>());
    let mut weights = if group_scales.is_some() { vec![0.0; rows * depth] } else { trial.download(values)? };
    if let Some(group_scales) = group_scales {
        let (codes, group_scales) = (bytes(values)?, bytes(group_scales)?);
        for [group, row, word, weight] in indices([depth / 128, rows, 16, 8]) {
            let bits = u32::from_le_bytes(codes.as_chunks().0[(group * rows + row) * 16 + word]);
            let size = fp8_to_f32(
                group_scales[group * rows + row] - [35, 22, 16, 12, 9, 6, 3, 0][(bits >> (4 * weight) & 7) as usize],
            );
            let (column, negative) = (
                word % 4 * 32 + weight / 4 * 16 + word / 4 * 4 + weight % 4,
                bits >> (weight % 4 * 8 + weight / 4 * 4 + 3) & 1 == 1,
            );
            weights[row * depth + group * 128 + column] = if negative { -size } else { size }.into();
        }
    }
    let scales = scales.as_ref().map_or(Ok(vec![1.0; rows]), |scales| trial.download(scales))?;
    Ok(indices(shape).map(|[row, column]| weights[row * depth + column] * scales[row]).collect())
}

fn product(weights: &[f64], x: &[f64]) -> Vec<f64> {
    weights.chunks(x.len()).map(|row| row.iter().zip(x).map(|(weight, x)| weight * x).sum()).collect()
}

fn through_fp8(row: &[f64]) -> Vec<f64> {
    let scale = fp8_scale(row.iter().fold(0.0, |largest, value| (value.abs() as f32).max(largest)));
    rounded_to_fp8(&row.iter().map(|value| *value as f32 / scale).collect::<Vec<_>>())
        .iter()
        .map(|value| f64::from(value * scale))
        .collect()
}

fn mixture_of(
    weights: &[[Vec<f64>; 2]],
    MoeConfig { top_k, local_experts, .. }: MoeConfig,
    x: &[f64],
    logits: &[f64],
    rounds: bool,
) -> Vec<f64> {
    let mut order: Vec<usize> = (0..logits.len()).collect();
    order.sort_by(|a, b| logits[*b].total_cmp(&logits[*a]));
    let (total, mut sum) = (order[..top_k].iter().map(|expert| logits[*expert].exp()).sum::<f64>(), vec![0.0; x.len()]);
    for expert in order[..top_k]
        .iter()
        .filter(|expert| (local_experts.start..local_experts.start + local_experts.count).contains(expert))
    {
        let both = product(&weights[*expert][0], x);
        let (values, gates) = both.split_at(both.len() / 2);
        let intermediate: Vec<f64> =
            values.iter().zip(gates).map(|(value, gate)| value * gate / (1.0 + (-gate).exp())).collect();
        let result = product(&weights[*expert][1], &if rounds { through_fp8(&intermediate) } else { intermediate });
        sum.iter_mut().zip(result).for_each(|(sum, value)| *sum += logits[*expert].exp() / total * value);
    }
    sum
}

fn check_mixture(trial: &mut Trial, mixture: MoeConfig, tokens: usize) -> Result<()> {
    let (context, dtype, MoeConfig { experts, width, bits, .. }) = (trial.context, trial.context.dtype(), mixture);
    let (mut matrices, mut weights) = (Vec::new(), Vec::new());
    for _ in 0..experts {
        let [gated, down] = mixture.shapes().map(|shape @ [rows, depth]| {
            let values = trial.normal(rows * depth, (depth as f32).sqrt().recip());
            let quantized = Quantized::new(context, &trial.upload(dtype, &shape, 0, values)?.tensor, bits)?;
            let form = (quantized.values.dtype() == Dtype::Fp8, quantized.group_scales.is_some());
            assert_eq!(
                form,
                (bits == WeightBits::Eight, bits == WeightBits::Four),
                "the weights are not in the form of {bits:?}"
            );
            Result::Ok((plain_weights(trial, &quantized, shape)?, quantized))
        });
        let (gated, down) = (gated?, down?);
        weights.push([gated.0, down.0]);
        matrices.push([gated.1, down.1]);
    }
    let layer = Experts::new(context, mixture, |expert, which| Ok(matrices[expert][which].clone()))?;
    // Where it can be, the second expert is never chosen. Eight bits of logit make many ties.
    let logits = trial
        .normal(tokens * experts, 1.0)
        .into_iter()
        .enumerate()
        .map(|(index, logit)| if index % experts == 1 { logit - 30.0 } else { logit });
    let (logits, rows) = (
        trial.upload(Dtype::F32, &[tokens, experts], 0, logits.collect())?,
        trial.operand(dtype, &[tokens, width], 0)?,
    );
    let narrow = rillet_nn::GemmInput::convert(context, &rows.tensor, rillet_nn::RowFormat::Fp8, |dtype, shape| {
        context.owned(dtype, shape)
    })?;
    let scales = narrow.scales.as_ref().map_or(Ok(Vec::new()), |scales| trial.download(scales))?;
    let rounded_rows: Vec<f64> = trial
        .download(&narrow.values)?
        .iter()
        .enumerate()
        .map(|(index, value)| value * scales[index / width])
        .collect();
    // The reference follows the layer's own choice to round, so that choice is pinned where it is known.
    let is_large = [width, mixture.intermediate].iter().all(|side| side.is_multiple_of(128)) && tokens > 128;
    let is_hopper = context.capabilities().wgmma && dtype == Dtype::Bf16;
    let must_round = bits != WeightBits::Whole && (context.capabilities().host_memory || is_hopper && is_large);
    assert!(layer.uses_fp8_rows(context, tokens) || !must_round, "{mixture:?} does not round {tokens} tokens to FP8");
    let is_other_gpu = context.is_cuda() && !context.capabilities().wgmma;
    let takes_int8 = is_other_gpu && is_large && bits == WeightBits::Four && context.linear_quantization().is_some();
    for offered in [false, true] {
        let (before, out, rounds) = (
            trial.normal(tokens * width, 0.1),
            trial.output(dtype, &[tokens, width], 0)?,
            offered && layer.uses_fp8_rows(context, tokens),
        );
        context.copy(&Tensor::from_f32(before.clone(), &[tokens, width]), &out.tensor)?;
        layer.add_into(
            context,
            MoeInputs {
                rows: rows.tensor.clone(),
                fp8_rows: offered.then(|| narrow.clone()),
                logits: logits.tensor.clone(),
            },
            &out.tensor,
        )?;
        let inputs = if rounds { &rounded_rows } else { &rows.values }.chunks(width).zip(logits.values.chunks(experts));
        let added = inputs.flat_map(|(x, logits)| mixture_of(&weights, mixture, x, logits, rounds));
        let expected: Vec<f64> = added.zip(before).map(|(added, before)| added + f64::from(before)).collect();
        if takes_int8 {
            // Normal values lose 0.0065 in INT8, once in each GEMM's input, and the gate's error counts twice.
            trial.compare_between((tokens, mixture, "INT8"), &out, &expected, [0.007, 0.02])?;
            continue;
        }
        // A hidden value that is near a tie may round to either side in FP8.
        let flips = if !rounds {
            0.0
        } else if dtype == Dtype::F32 {
            2e-3
        } else {
            1.5e-2
        };
        trial.compare_within((tokens, mixture, rounds), &out, &expected, limit(&out, 3 * roundings(dtype)) + flips)?;
    }
    Ok(())
}

pub fn check(trial: &mut Trial) -> Result<()> {
    for ([tokens, experts, top_k, width, intermediate], bits) in trial
        .own(SHAPES)
        .into_iter()
        .flat_map(|shape| [WeightBits::Whole, WeightBits::Eight, WeightBits::Four].map(|bits| (shape, bits)))
    {
        let mixture =
            MoeConfig { experts, top_k, width, intermediate, bits, local_experts: Span { start: 0, count: experts } };
        // Four bits come in groups of 128.
        if bits == WeightBits::Four && !width.is_multiple_of(128) {
            continue;
        }
        check_mixture(trial, mixture, tokens)?;
        // As on one of several ranks, with the expert that is never chosen among its own.
        if bits == WeightBits::Four && experts > 2 {
            check_mixture(
                trial,
                MoeConfig { local_experts: Span { start: 1, count: experts.div_ceil(2) }, ..mixture },
                tokens,
            )?;
        }
    }
    Ok(())
}

/// Groups of very different sizes, a row of zeros and a lone outlier must each be kept about as well as normal values.
pub fn check_int4_weights(trial: &mut Trial) -> Result<()> {
    for shape @ [rows, depth] in [[2, 128], [5, 384], [33, 1024]] {
        let size = |index: usize| if index / depth == 1 { 0.0 } else { 0.5f32.powi((index / 128 % 7) as i32) };
        let mut values: Vec<f32> =
            trial.normal(rows * depth, 1.0).iter().enumerate().map(|(index, value)| value * size(index)).collect();
        values[3] = 6.0;
        let Operand { tensor, values } = trial.upload(trial.context.dtype(), &shape, 0, values)?;
        let kept = plain_weights(trial, &Quantized::new(trial.context, &tensor, WeightBits::Four)?, shape)?;
        let levelled = |all: &[f64]| {
            all.iter().enumerate().map(|(index, value)| value / f64::from(size(index).max(1e-9))).collect::<Vec<_>>()
        };
        let out = trial.output(Dtype::F32, &shape, 0)?;
        trial.context.copy(
            &Tensor::from_f32(levelled(&kept).iter().map(|value| *value as f32).collect(), &shape),
            &out.tensor,
        )?;
        // The best sixteen fixed levels for normal values give 0.097.
        trial.compare_between(shape, &out, &levelled(&values), [0.05, if rows > 2 { 0.105 } else { 0.16 }])?;
    }
    Ok(())
}

/// The three bits of FP8's fraction keep normal values to 0.026.
pub fn check_fp8_weights(trial: &mut Trial) -> Result<()> {
    for shape in [[5, 384], [33, 1024]] {
        let Operand { tensor, values } = trial.operand(trial.context.dtype(), &shape, 0)?;
        let kept = plain_weights(trial, &Quantized::new(trial.context, &tensor, WeightBits::Eight)?, shape)?;
        let out = trial.output(Dtype::F32, &shape, 0)?;
        trial.context.copy(&Tensor::from_f32(kept.iter().map(|value| *value as f32).collect(), &shape), &out.tensor)?;
        trial.compare_between(shape, &out, &values, [0.02, 0.03])?;
    }
    Ok(())
}
