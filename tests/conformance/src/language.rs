//! The kernels of `nn` that language models need.

use crate::trial::{Trial, indices, roundings};
use rillet_nn::{Draw, QkNormRope, TokenSampler, add_gathered, gather, rope_table};
use rillet_sdk::math::split_mix;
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

fn group_of(token: usize) -> u8 {
    (token % 3) as u8
}

fn choose(trial: &Trial, logits: &Tensor, draws: &[Draw]) -> Result<Vec<rillet_nn::Choice>> {
    let groups: Vec<u8> = (0..logits.shape()[1]).map(group_of).collect();
    let chooser = TokenSampler::new(trial.context, draws.len(), groups.len(), &groups)?;
    chooser.sample(
        trial.context,
        logits,
        &on_device(trial, draws.iter().flat_map(Draw::words), &[draws.len(), Draw::WORDS])?,
    )?;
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
            ..Draw::default()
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
        .map(|index| Draw { temperature: 0.5, seed: index as i64 % 90, number: index / 90, ..Draw::default() })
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

/// The tokens that a draw may give, likeliest first, by a full sort.
fn kept_tokens(logits: &[f64], draw: &Draw) -> Vec<usize> {
    let mut tokens: Vec<_> =
        (0..logits.len()).filter(|token| draw.banned_groups >> group_of(*token) & 1 == 0).collect();
    tokens.sort_by(|a, b| logits[*b].total_cmp(&logits[*a]));
    tokens.truncate(if draw.top_k == 0 { usize::MAX } else { draw.top_k as usize });
    let weight = |token: &usize| (logits[*token] / f64::from(draw.temperature)).exp();
    let (wanted, mut taken) = (f64::from(draw.top_p) * tokens.iter().map(weight).sum::<f64>(), 0.0);
    let is_needed = |token: &usize| {
        let before = taken;
        taken += weight(token);
        before == 0.0 || before < wanted
    };
    tokens.into_iter().take_while(is_needed).collect()
}

/// The one of `tokens` that the Gumbel-max trick picks with a draw's noise.
fn gumbel_max(logits: &[f64], tokens: &[usize], draw: &Draw) -> usize {
    let key = split_mix(split_mix(draw.seed as u64, 0), draw.number as u64);
    let score = |token: &usize| {
        let uniform = ((split_mix(key, *token as u64) >> 32) as f64 + 0.5) / 2f64.powi(32);
        logits[*token] / f64::from(draw.temperature) - (-(-uniform).ln_1p()).ln()
    };
    tokens.iter().copied().max_by(|a, b| score(a).total_cmp(&score(b))).expect("a token is kept")
}

/// Each draw must give the very token that a sort in f64 gives. The high temperatures and the many draws from few
/// tokens make a cutoff that is wrong by one token show.
pub fn check_top_k_top_p(trial: &mut Trial) -> Result<()> {
    const DRAWS: usize = 16;
    let filters = [
        (1.0, 1, 1.0, 0),
        (50.0, 3, 1.0, 0),
        (50.0, 4, 1.0, 0b101),
        (50.0, 9, 0.3, 0b010),
        (50.0, 1024, 0.003, 0),
        (0.6, 1024, 0.95, 0b001),
        (3.0, 0, 0.47, 0),
        (50.0, 0, 0.0001, 0),
        (1.0, 0, 0.0, 0b011),
        (3.0, u32::MAX, 1.0, 0b110),
    ];
    // Rounding to a step gives many equal logits, and an offset gives logits that differ only in their last bits.
    for case @ (tokens, step, offset) in [(5, 0.0, 0.0), (1025, 100.0, 1.0), (9001, 2.0, -30.0), (133_120, 0.0, 20.0)] {
        let round = |logit: f32| offset + if step > 0.0 { (logit / step).round() * step } else { logit };
        let row: Vec<f32> = trial.normal(tokens, 2.0).into_iter().map(round).collect();
        let logits = trial.upload(Dtype::F32, &[DRAWS, tokens], 0, row.repeat(DRAWS))?;
        for (number, filter @ (temperature, top_k, top_p, banned_groups)) in filters.into_iter().enumerate() {
            let draw = |seed| Draw { temperature, top_k, top_p, banned_groups, forced: None, seed, number };
            let (draws, row): (Vec<_>, _) = ((0..DRAWS as i64).map(draw).collect(), &logits.values[..tokens]);
            let kept = kept_tokens(row, &draws[0]);
            let expected: Vec<_> = draws.iter().map(|draw| gumbel_max(row, &kept, draw) as f64).collect();
            let chosen = choose(trial, &logits.tensor, &draws)?.iter().map(|choice| choice.token as f32).collect();
            compare(trial, (case, filter), chosen, &expected, 0.0)?;
        }
    }
    Ok(())
}
