use crate::int8_groups::{self, Groups};
use crate::trial::{Operand, Trial, indices, limit, roundings};
use rillet_sdk::{Attention, Dtype, Extent, Result, Sequence, Span, Tensor, read_floats};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Extra {
    Nothing,
    LogSumExp,
    /// Each query's range of keys, some empty and some beyond the keys.
    Ranges,
    Bias,
    /// One row for all queries and heads.
    KeyBias,
    PaddedHeads,
    F32Output,
    Fp8,
    Fp8Output,
    Int8Output,
}

#[derive(Clone, Copy, Debug)]
struct Case {
    /// The queries of each, and the keys in each of its extents.
    sequences: &'static [(usize, &'static [usize])],
    heads: [usize; 2],
    head_size: usize,
    extra: Extra,
    approximate: bool,
}

/// More than fit in the arguments of one launch.
const CROWD: &[(usize, &[usize])] = &[(5, [3usize, 2, 9].as_slice()); 14];
const TOKENS: &[(usize, &[usize])] = &[(1, [70usize, 0, 5].as_slice()); 20];
const MANY: &[(usize, &[usize])] =
    &[(3, &[5, 1]), (0, &[4]), (70, &[65]), (1, &[1, 2, 3]), (5, &[]), (129, &[7, 0, 64]), (2, &[9])];

fn cases() -> Vec<Case> {
    use Extra::*;
    let case = |sequences, heads, head_size, extra| Case { sequences, heads, head_size, extra, approximate: false };
    let mut cases = vec![
        case(&[(1, &[1])], [1, 1], 128, Nothing),
        case(&[(1, &[777])], [8, 2], 128, LogSumExp),
        case(&[(1023, &[1024])], [1, 1], 64, Nothing),
        case(&[(1025, &[1030])], [1, 1], 128, LogSumExp),
        case(&[(1030, &[1000, 27])], [1, 1], 32, Ranges),
        case(&[(300, &[129])], [2, 2], 128, KeyBias),
        case(CROWD, [1, 1], 128, Ranges),
        case(&[(200, &[900, 1111]), (1, &[1500])], [2, 1], 128, Ranges),
        Case { approximate: true, ..case(&[(1024, &[1200])], [1, 1], 128, Fp8Output) },
        case(&[(1, &[3000, 17])], [14, 2], 128, Ranges),
        // Long tiles for just over half of Hopper's SMs, which its kernels split unevenly.
        case(&[(1, &[2000, 1200])], [70, 1], 128, LogSumExp),
        Case { approximate: true, ..case(&[(1, &[5000, 3200])], [70, 1], 128, Fp8) },
        case(TOKENS, [3, 1], 64, F32Output),
        case(&[(385, &[40])], [48, 2], 128, Nothing),
        case(&[(9, &[11])], [3, 3], 5, Bias),
        case(&[(35, &[35]), (35, &[35])], [1, 1], 384, Nothing),
        case(&[(21, &[43])], [2, 1], 1024, Ranges),
        case(&[(21, &[20, 23])], [1, 1], 640, Bias),
    ];
    cases.extend([
        case(&[(113, &[203])], [2, 2], 128, Int8Output),
        case(&[(200, &[900, 1111]), (1, &[1500])], [2, 1], 128, Int8Output),
        case(MANY, [2, 1], 128, Int8Output),
        case(MANY, [4, 1], 64, Int8Output),
        Case { approximate: true, ..case(&[(1030, &[130, 27]), (3, &[]), (65, &[0, 5])], [2, 1], 128, Int8Output) },
    ]);
    for extra in [Nothing, LogSumExp, Ranges, Bias, KeyBias, PaddedHeads, F32Output, Fp8, Fp8Output] {
        cases.extend([
            case(&[(1, &[130, 27]), (1, &[]), (1, &[1])], [4, 2], 128, extra),
            case(&[(113, &[203])], [2, 2], 128, extra),
            case(&[(65, &[63])], [4, 2], 72, extra),
            case(MANY, [2, 1], 64, extra),
            case(MANY, [2, 1], 128, extra),
            Case { approximate: true, ..case(&[(1030, &[130, 27]), (3, &[]), (65, &[0, 5])], [2, 1], 128, extra) },
        ]);
    }
    cases
}

/// Heads as the backend gets them, with their scales if they are FP8; the values are what they stand for.
fn heads(trial: &mut Trial, case: Case, shape: [usize; 3]) -> Result<(Operand, Option<Tensor>)> {
    if case.extra != Extra::Fp8 {
        return Ok((
            trial.operand(trial.context.dtype(), &shape, if case.extra == Extra::PaddedHeads { 8 } else { 0 })?,
            None,
        ));
    }
    let normal = trial.normal(shape.iter().product(), 1.0);
    let codes: Vec<u8> =
        normal.iter().map(|value| (value.abs() * 40.0).min(64.0) as u8 | if *value < 0.0 { 0x80 } else { 0 }).collect();
    let (mut widened, scales) = (vec![0.0; codes.len()], trial.operand(Dtype::F32, &shape[..2], 0)?);
    // SAFETY: one byte for each float.
    unsafe { read_floats(codes.as_ptr(), Dtype::Fp8, &mut widened) };
    let values =
        widened.iter().enumerate().map(|(index, value)| f64::from(*value) * scales.values[index / shape[2]]).collect();
    Ok((
        Operand { tensor: trial.context.keep(&Tensor::from_vec(codes, Dtype::Fp8, &shape), Dtype::Fp8)?, values },
        Some(scales.tensor),
    ))
}

fn visible(query: usize, longest: usize) -> [i32; 2] {
    let start = (query * 7 % (longest + 2)) as i32 - 1;
    [start, start + (query * 13 % (longest + 1)) as i32]
}

pub fn check(trial: &mut Trial) -> Result<()> {
    trial.own(cases()).into_iter().try_for_each(|case| check_case(trial, case))
}

fn check_case(trial: &mut Trial, case: Case) -> Result<()> {
    let (context, Case { heads: [query_heads, key_heads], head_size, extra, .. }) = (trial.context, case);
    let count: usize = case.sequences.iter().map(|(queries, _)| queries).sum();
    let longest = case.sequences.iter().map(|(_, extents)| extents.iter().sum::<usize>()).max().unwrap_or(0);
    let (queries, query_scales) = heads(trial, case, [count, query_heads, head_size])?;
    let (mut sequences, mut extents, mut joined) = (Vec::new(), Vec::new(), Vec::new());
    for (queries, lengths) in case.sequences {
        let start = sequences.last().map_or(0, |last: &Sequence| last.queries.start + last.queries.count);
        sequences.push(Sequence {
            queries: Span { start, count: *queries },
            extents: Span { start: extents.len(), count: lengths.len() },
        });
        let (mut all_keys, mut all_values) = (Vec::new(), Vec::new());
        for rows in *lengths {
            let (keys, key_scales) = heads(trial, case, [*rows, key_heads, head_size])?;
            let (values, value_scales) = heads(trial, case, [*rows, key_heads, head_size])?;
            extents.push(Extent { key_scales, value_scales, ..Extent::new(keys.tensor, values.tensor) });
            all_keys.extend(keys.values);
            all_values.extend(values.values);
        }
        joined.push((all_keys, all_values));
    }
    let bias_shape = if extra == Extra::Bias { [count, query_heads, longest] } else { [1, 1, longest] };
    let bias = trial.operand(Dtype::F32, &bias_shape, 0)?;
    let biased = matches!(extra, Extra::Bias | Extra::KeyBias);
    let ranges =
        Tensor::from_vec((0..count).flat_map(|query| visible(query, longest)).collect(), Dtype::I32, &[count, 2]);
    let out_dtype = match extra {
        Extra::F32Output => Dtype::F32,
        Extra::Fp8Output => Dtype::Fp8,
        _ => context.dtype(),
    };
    let out = trial.output(out_dtype, queries.tensor.shape(), if extra == Extra::PaddedHeads { 16 } else { 0 })?;
    let statistics = trial.output(Dtype::F32, &[count, query_heads], 0)?;
    let groups = (extra == Extra::Int8Output)
        .then(|| Groups::new(trial, out.tensor.shape(), int8_groups::BLOCK, 0))
        .transpose()?;
    let mut request = Attention {
        query_scales,
        out_scales: (extra == Extra::Fp8Output).then(|| context.owned(Dtype::F32, &[count])).transpose()?,
        approximate: case.approximate,
        log_sum_exp: matches!(extra, Extra::LogSumExp | Extra::Ranges).then(|| statistics.tensor.clone()),
        ranges: (extra == Extra::Ranges).then(|| context.keep(&ranges, Dtype::I32)).transpose()?,
        bias: biased.then(|| bias.tensor.broadcast(&[count, query_heads, longest])),
        sequences,
        ..Attention::new(queries.tensor.clone(), extents, out.tensor.clone())
    };
    if let Some(Groups { codes, scales }) = &groups {
        (request.out, request.out_scales) = (codes.clone(), Some(scales.tensor.clone()));
    }
    context.attend(&request)?;

    let (mut expected, mut logs) = (Vec::new(), Vec::new());
    for (sequence, (keys, values)) in request.sequences.iter().zip(&joined) {
        for [local, head] in indices([sequence.queries.count, query_heads]) {
            let query = sequence.queries.start + local;
            let place = |key: usize| (key * key_heads + head * key_heads / query_heads) * head_size;
            let seen = |key: &usize| {
                extra != Extra::Ranges
                    || (visible(query, longest)[0]..visible(query, longest)[1]).contains(&(*key as i32))
            };
            let own = &queries.values[(query * query_heads + head) * head_size..][..head_size];
            let (mut total, mut sum) = (0.0, vec![0.0; head_size]);
            for key in (0..request.keys_of(sequence)).filter(seen) {
                let dot: f64 = own.iter().zip(&keys[place(key)..]).map(|(a, b)| a * b).sum();
                let shift = if biased { bias.at(&[query % bias_shape[0], head % bias_shape[1], key]) } else { 0.0 };
                let weight = (dot * f64::from(request.scale) + shift).exp();
                total += weight;
                sum.iter_mut().zip(&values[place(key)..]).for_each(|(sum, value)| *sum += weight * value);
            }
            expected.extend(sum.iter().map(|sum| if total > 0.0 { sum / total } else { 0.0 }));
            logs.push(f64::ln(total));
        }
    }
    if let (Some(scales), None) = (&request.out_scales, &groups) {
        let scales = trial.download(scales)?;
        expected.iter_mut().enumerate().for_each(|(index, value)| *value /= scales[index / (query_heads * head_size)]);
    }
    // Tensor cores take the weights in bf16.
    let exact = limit(&out, roundings(context.dtype()) + roundings(out_dtype));
    let (rounding, in_logs) = if case.approximate { (crate::approximate::LIMIT, 0.01) } else { (0.0, 5e-6) };
    match groups {
        Some(groups) => groups.compare(trial, case, &expected, exact.hypot(rounding))?,
        None => trial.compare_within(case, &out, &expected, exact.hypot(rounding))?,
    }
    request.log_sum_exp.map_or(Ok(()), |_| trial.compare_within((case, "log-sum-exp"), &statistics, &logs, in_logs))
}
