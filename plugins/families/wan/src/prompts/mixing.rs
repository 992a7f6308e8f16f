//! Mixes the text encoder's outputs, as Scope (<https://github.com/daydreamlive/scope>) does, and moves from one mix to the next over
//! several blocks.

use super::{Prompt, SavedPrompts};
use rillet_sdk::{Context, Dtype, Map, Result, Saved, Tensor, plain};
use serde::{Deserialize, Serialize};

/// Rows whose cosine is beyond this are as good as parallel, and their angle is mostly rounding error.
const PARALLEL: f64 = 0.9995;

#[derive(Clone, Copy, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Interpolation {
    #[default]
    Linear,
    Slerp,
}

/// Prompts with weights that are above 0, and sum to 1.
pub type Weighted = Vec<(Prompt, f64)>;

/// Gives a prompt's embeddings on the host.
pub type Embed<'a> = &'a mut dyn FnMut(&Prompt) -> Result<Tensor>;

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(a, b)| f64::from(*a) * f64::from(*b)).sum()
}

/// The weighted sum, scaled so that its norm is the weighted sum of the norms. Each norm is over the whole matrix.
fn linear(terms: &[(Vec<f32>, f64)]) -> Vec<f32> {
    let mut sum = vec![0.0; terms[0].0.len()];
    for (values, weight) in terms {
        sum.iter_mut().zip(values).for_each(|(sum, value)| *sum += *weight as f32 * value);
    }
    let (wanted, norm) =
        (terms.iter().map(|(x, weight)| weight * dot(x, x).sqrt()).sum::<f64>(), dot(&sum, &sum).sqrt());
    let scale = if norm > 0.0 { (wanted / norm) as f32 } else { 1.0 };
    sum.into_iter().map(|value| value * scale).collect()
}

/// Spherical interpolation, row by row.
fn slerp([(a, weight_a), (b, weight_b)]: &[(Vec<f32>, f64); 2], width: usize) -> Vec<f32> {
    let mut mixed = Vec::with_capacity(a.len());
    for (a, b) in a.chunks(width).zip(b.chunks(width)) {
        let norms = (dot(a, a) * dot(b, b)).sqrt();
        let cosine = if norms > 0.0 { dot(a, b) / norms } else { 0.0 };
        let along = |weight: f64| {
            if cosine.abs() > PARALLEL { weight } else { (weight * cosine.acos()).sin() / cosine.acos().sin() }
        };
        let [of_a, of_b] = [*weight_a, *weight_b].map(|weight| along(weight) as f32);
        mixed.extend(a.iter().zip(b).map(|(a, b)| of_a * a + of_b * b));
    }
    mixed
}

/// One prompt is returned as it is. Shorter embeddings are padded with rows of zeros, as the network pads them.
fn mix(context: &Context, weighted: &[(Prompt, f64)], interpolation: Interpolation, embed: Embed) -> Result<Prompt> {
    if let [(only, _)] = weighted {
        return Ok(only.clone());
    }
    let embeddings = weighted.iter().map(|(prompt, _)| embed(prompt)).collect::<Result<Vec<_>>>()?;
    let (rows, width) = (embeddings.iter().map(|rows| rows.shape()[0]).max().unwrap_or(0), embeddings[0].shape()[1]);
    let padded = |(embeddings, (_, weight)): (&Tensor, &(Prompt, f64))| {
        let mut values = context.to_host(embeddings, Dtype::F32)?.to_vec::<f32>();
        values.resize(rows * width, 0.0);
        Ok((values, *weight))
    };
    let terms = embeddings.iter().zip(weighted).map(padded).collect::<Result<Vec<_>>>()?;
    let mixed = match terms.as_slice().try_into() {
        Ok(pair) if interpolation == Interpolation::Slerp => slerp(pair, width),
        _ => linear(&terms),
    };
    // Saved state holds embeddings in the context's type, so they are rounded to it from the start.
    context.to_host(&Tensor::from_f32(mixed, &[rows, width]), context.dtype()).map(Prompt::Embeddings)
}

/// The prompt that a block uses, and where that is heading.
#[derive(Clone)]
pub struct Blend {
    pub used: Prompt,
    /// The mix of `target` by `interpolation`.
    goal: Prompt,
    target: Weighted,
    interpolation: Interpolation,
    /// Where the transition to the goal began, and how many blocks it has had.
    transition: Option<(Prompt, usize)>,
}

impl Blend {
    /// A block that has one prompt.
    pub fn of(prompt: Prompt) -> Self {
        let target = vec![(prompt.clone(), 1.0)];
        Self { used: prompt.clone(), goal: prompt, target, interpolation: Interpolation::default(), transition: None }
    }

    /// A block that uses its target at once.
    pub fn at(context: &Context, target: Weighted, interpolation: Interpolation, embed: Embed) -> Result<Self> {
        let goal = mix(context, &target, interpolation, embed)?;
        Ok(Self { used: goal.clone(), goal, target, interpolation, transition: None })
    }

    /// The blend of the next block. A new target is reached after `blocks` blocks in between.
    pub fn towards(
        &self,
        context: &Context,
        target: Weighted,
        (interpolation, blocks): (Interpolation, usize),
        embed: Embed,
    ) -> Result<Self> {
        let is_same = self.target == target && (self.interpolation == interpolation || target.len() != 2);
        let (mut next, transition) = match is_same {
            true => (self.clone(), self.transition.clone().map(|(from, done)| (from, done + 1))),
            false => (Self::at(context, target, interpolation, embed)?, Some((self.used.clone(), 1))),
        };
        next.transition = transition.filter(|(_, number)| *number <= blocks);
        next.used = match &next.transition {
            Some((from, number)) => {
                let share = *number as f64 / (blocks + 1) as f64;
                mix(context, &[(from.clone(), 1.0 - share), (next.goal.clone(), share)], interpolation, embed)?
            }
            None => next.goal.clone(),
        };
        Ok(next)
    }

    /// Whether a later block may need this prompt's embeddings.
    pub fn needs(&self, prompt: &Prompt) -> bool {
        [&self.used, &self.goal]
            .into_iter()
            .chain(self.transition.iter().map(|(from, _)| from))
            .any(|own| own == prompt)
    }

    pub fn save(&self, prompts: &mut SavedPrompts) -> Map {
        // A weight that came back a little off would count as a new target, so its bits are saved.
        let target: Vec<_> =
            self.target.iter().map(|(prompt, weight)| (prompts.number_of(prompt), weight.to_bits() as i64)).collect();
        let transition = self.transition.as_ref().map(|(from, done)| (prompts.number_of(from), done));
        Map::new()
            .with("used", prompts.number_of(&self.used))
            .with("goal", prompts.number_of(&self.goal))
            .with("target", plain(&target))
            .with("interpolation", plain(&self.interpolation))
            .with("transition", plain(&transition))
    }

    pub fn restore(state: Saved, prompts: &SavedPrompts) -> Result<Self> {
        let target: Vec<(usize, i64)> = state.plain("target")?;
        let transition: Option<(usize, u32)> = state.plain("transition")?;
        let weighted = |(number, bits)| Ok((prompts.at(number)?, f64::from_bits(bits as u64)));
        Ok(Self {
            used: prompts.at(state.plain("used")?)?,
            goal: prompts.at(state.plain("goal")?)?,
            target: target.into_iter().map(weighted).collect::<Result<_>>()?,
            interpolation: state.plain("interpolation")?,
            transition: transition.map(|(from, done)| Result::Ok((prompts.at(from)?, done as usize))).transpose()?,
        })
    }
}
