//! The kernels of `nn` that language models need.

use crate::trial::{Trial, indices, roundings};
use rillet_nn::{Draw, QkNormRope, TokenSampler, add_gathered, gather, rope_table};
use rillet_sdk::{Dtype, Extent, Result, Tensor};

fn on_device(trial: &Trial, values: impl Iterator<Item = i32>, shape: &[usize]) -> Result<Tensor> {
    trial.context.keep(&rillet_nn::indices(values, shape), Dtype::I32)
}

pub fn check_gather(trial: &mut Trial) -> Result<()> {
    let (context, dtype) = (trial.context, trial.context.dtype());
    for (shape @ [choices, rows, width], add) in
        [[1, 1, 1], [5, 19, 7], [300, 67, 520]].into_iter().flat_map(|shape| [(shape, false), (shape, true)])
    {
        let (from, before) =
            (trial.operand(dtype, &[choices, width], 0)?, trial.operand(Dtype::F32, &[rows, width], 0)?);
        let pick = |row: usize| (row % 4 != 3).then_some(row * 7 % choices);
        let picks =
            on_device(trial, (0..rows).flat_map(|row| [pick(row).map_or(-1, |index| index as i32), 0]), &[rows, 2])?;
        let out = trial.output(Dtype::F32, &[rows, width], 0)?;
        context.copy(&before.tensor, &out.tensor)?;
        (if add { add_gathered } else { gather })(context, &from.tensor, &picks.at(1, 0), &out.tensor)?;
        let element = |[row, column]: [usize; 2]| {
            pick(row).map_or(0.0, |index| from.at(&[index, column]))
                + if add || pick(row).is_none() { before.at(&[row, column]) } else { 0.0 }
        };
        trial.compare((shape, add), &out, &indices([rows, width]).map(element).collect::<Vec<_>>(), 0)?;
    }
    Ok(())
}

pub fn check_qk_norm_rope(trial: &mut Trial) -> Result<()> {
    const EPSILON: f64 = 1e-2;
    let (context, dtype) = (trial.context, trial.context.dtype());
    let shapes = [[1, 1, 1, 1, 16], [1, 37, 14, 2, 128], [5, 3, 3, 3, 64], [64, 1, 2, 1, 512]];
    for shape @ ([targets, each, query_heads, key_heads, size], grouped, rope_first) in
        shapes.into_iter().flat_map(|shape| [(shape, false, false), (shape, true, true)])
    {
        let (rows, angle) = (targets * each, |row: usize, pair: usize| (row * (pair + 1)) as f64 * 0.7);
        let qkv = trial.operand(dtype, &[rows, (query_heads + 2 * key_heads) * size], 0)?;
        let norms = [trial.operand(Dtype::F32, &[size], 0)?, trial.operand(Dtype::F32, &[size], 0)?];
        let (queries, stored) =
            (trial.output(dtype, &[rows, query_heads, size], 0)?, trial.output(dtype, &[2, rows, key_heads, size], 0)?);
        // Queries go in reverse order.
        let places = on_device(
            trial,
            (0..rows).flat_map(|row| [rows - 1 - row, row / each, row % each, row % 3]).map(|place| place as i32),
            &[rows, 4],
        )?;
        let part = |which: usize, target: usize| stored.tensor.at(0, which).split(0, each).at(0, target);
        let split = QkNormRope {
            qkv: &qkv.tensor,
            positions: &places,
            angles: &context.keep(&rope_table(3, size, angle), Dtype::F32)?,
            norms: [&norms[0].tensor, &norms[1].tensor],
            epsilon: EPSILON as f32,
            grouped,
            rope_first,
            queries: &queries.tensor,
            targets: &(0..targets).map(|target| Extent::new(part(0, target), part(1, target))).collect::<Vec<_>>(),
        };
        split.run(context)?;
        // Where each head lies: the queries, then the keys, then the values.
        let mut order: Vec<usize> = (0..query_heads + 2 * key_heads).collect();
        if grouped {
            order.sort_by_key(|head| {
                head.checked_sub(query_heads).map_or(head * key_heads / query_heads, |rest| rest % key_heads)
            });
        }
        let given = |row: usize, head: usize, channel: usize| {
            qkv.at(&[row, order.iter().position(|other| *other == head).expect("a head") * size + channel])
        };
        let turned = |norm: usize, row: usize, head: usize, channel: usize| {
            let (x, weights) = (|channel: usize| given(row, head, channel), &norms[norm].values);
            let deviation = ((0..size).map(|channel| x(channel).powi(2)).sum::<f64>() / size as f64 + EPSILON).sqrt();
            let (pair, normed) =
                (channel % (size / 2), |own| x(own) / deviation * weights[if rope_first { channel } else { own }]);
            let (a, b, (sine, cosine)) = (normed(pair), normed(pair + size / 2), angle(row % 3, pair).sin_cos());
            if channel == pair { a * cosine - b * sine } else { b * cosine + a * sine }
        };
        let expected: Vec<f64> = indices([rows, query_heads, size])
            .map(|[row, head, channel]| turned(0, rows - 1 - row, head, channel))
            .collect();
        trial.compare((shape, "queries"), &queries, &expected, roundings(dtype))?;
        let element = |[which, row, head, channel]: [usize; 4]| match which {
            0 => turned(1, row, query_heads + head, channel),
            _ => given(row, query_heads + key_heads + head, channel),
        };
        trial.compare(
            (shape, "keys and values"),
            &stored,
            &indices([2, rows, key_heads, size]).map(element).collect::<Vec<_>>(),
            roundings(dtype),
        )?;
    }
    Ok(())
}

fn choose(trial: &Trial, logits: &Tensor, draws: &[Draw]) -> Result<Vec<rillet_nn::Choice>> {
    let chooser = TokenSampler::new(trial.context, draws.len(), logits.shape()[1])?;
    chooser.sample(trial.context, logits, &on_device(trial, draws.iter().flat_map(Draw::words), &[draws.len(), 4])?)?;
    chooser.choices(trial.context, draws.len())
}

fn compare(
    trial: &mut Trial,
    case: impl std::fmt::Debug,
    values: Vec<f32>,
    expected: &[f64],
    limit: f64,
) -> Result<()> {
    let out = trial.output(Dtype::F32, &[values.len()], 0)?;
    trial.context.copy(&Tensor::from_f32(values, out.tensor.shape()), &out.tensor)?;
    trial.compare_within(case, &out, expected, limit)
}

pub fn check_sampling(trial: &mut Trial) -> Result<()> {
    let log_prob = |logits: &[f64], temperature: f64, token: usize| {
        logits[token] / temperature - logits.iter().map(|logit| (logit / temperature).exp()).sum::<f64>().ln()
    };
    for tokens in [2, 63, 40_001] {
        // The largest comes twice.
        let mut row = trial.normal(tokens, 2.0);
        (row[tokens / 2], row[tokens - 1]) = (11.0, 11.0);
        let logits = trial.upload(Dtype::F32, &[3, tokens], 0, row.repeat(3))?;
        let draws = [(0.0, None), (0.7, Some(0)), (3.0, None)].map(|(temperature, forced)| Draw {
            temperature,
            forced,
            seed: 5,
            number: 1,
        });
        let choices = choose(trial, &logits.tensor, &draws)?;
        compare(
            trial,
            (tokens, "tokens"),
            vec![choices[0].token as f32, choices[1].token as f32],
            &[(tokens / 2) as f64, 0.0],
            0.0,
        )?;
        let expected = [(1.0, tokens / 2), (0.7f32.into(), 0), (3.0, choices[2].token as usize)]
            .map(|(temperature, token)| log_prob(&logits.values[..tokens], temperature, token));
        compare(
            trial,
            (tokens, "log-probabilities"),
            choices.iter().map(|choice| choice.log_prob).collect(),
            &expected,
            1e-5,
        )?;
    }
    const DRAWS: usize = 8000;
    let logits = trial.upload(Dtype::F32, &[DRAWS, 4], 0, [0.5, -0.5, 0.0, 0.25].repeat(DRAWS))?;
    let draws: Vec<Draw> = (0..DRAWS)
        .map(|index| Draw { temperature: 0.5, forced: None, seed: index as i64 % 90, number: index / 90 })
        .collect();
    let mut shares = vec![0.0; 4];
    choose(trial, &logits.tensor, &draws)?
        .iter()
        .for_each(|choice| shares[choice.token as usize] += 1.0 / DRAWS as f32);
    // Chance alone gives about 0.015.
    compare(
        trial,
        "frequencies",
        shares,
        &[0, 1, 2, 3].map(|token| log_prob(&logits.values[..4], 0.5, token).exp()),
        0.04,
    )
}
