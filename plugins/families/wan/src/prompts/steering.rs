//! The prompts of a stream's coming blocks, and how an update changes them.

use super::mixing::Weighted;
use super::{Prompt, PromptSchedule, SavedPrompts};
use crate::inputs::{self, POSITIVE};
use crate::network::Config;
use rillet_nn::umt5::Umt5;
use rillet_sdk::{Context, Dtype, Map, Result, Saved, Tensor, Value, bail, ensure, numbers};
use std::sync::Arc;

/// Each of these keeps its embeddings on the host, of up to 8 MB.
const MOST_MIXED: usize = 64;

/// Prompts, and a row of their weights for each block from `first_block` on. The last row holds to the end.
#[derive(Clone)]
struct Mixture {
    prompts: Vec<Prompt>,
    rows: Arc<[Vec<f64>]>,
    first_block: usize,
}

impl Mixture {
    fn new(prompts: Vec<Prompt>, rows: Arc<[Vec<f64>]>, first_block: usize) -> Result<Self> {
        let count = prompts.len();
        ensure!(count <= MOST_MIXED, InvalidArgument, "{count} prompts are mixed; the most is {MOST_MIXED}");
        for (index, row) in rows.iter().enumerate() {
            ensure!(
                row.len() == count,
                InvalidArgument,
                "row {index} of `prompt_weights` has {} weights for {count} prompts; it is a list of rows, each with a weight for each of `prompts`",
                row.len()
            );
            let sum: f64 = row.iter().sum();
            ensure!(
                row.iter().all(|weight| *weight >= 0.0) && sum > 0.0 && sum.is_finite(),
                InvalidArgument,
                "row {index} of `prompt_weights` is {row:?}; it needs a weight above 0, none below, and a finite sum"
            );
        }
        Ok(Self { prompts, rows, first_block })
    }

    fn at_block(&self, block: usize) -> Weighted {
        let row = &self.rows[block.saturating_sub(self.first_block).min(self.rows.len() - 1)];
        let (sum, weighted) = (row.iter().sum::<f64>(), self.prompts.iter().zip(row));
        weighted.filter(|(_, weight)| **weight > 0.0).map(|(prompt, weight)| (prompt.clone(), weight / sum)).collect()
    }
}

/// What options or an update say about the prompts.
pub struct PromptChange {
    /// `prompt`, or `prompt_embeds` of one prompt.
    prompt: Option<Prompt>,
    /// `prompts`, or `prompt_embeds` of several.
    prompts: Option<Vec<Prompt>>,
    weights: Option<Arc<[Vec<f64>]>>,
    cut: bool,
}

impl PromptChange {
    pub fn read(context: &Context, options: &Map, config: &Config) -> Result<Self> {
        let given: Vec<&str> =
            ["prompt", "prompts", "prompt_embeds"].into_iter().filter(|name| options.get(name).is_some()).collect();
        ensure!(given.len() < 2, InvalidArgument, "give `{}`, not both", given[..2].join("` or `"));
        let row = |row: &Value| {
            if let Value::List(row) = row { row.iter().filter_map(Value::as_float).collect() } else { Vec::new() }
        };
        let weights =
            options.list("prompt_weights").filter(|rows| !rows.is_empty()).map(|rows| rows.iter().map(row).collect());
        let (prompt, prompts) = match options.tensor(POSITIVE[1]).filter(|all| all.rank() == 3) {
            Some(all) => {
                inputs::check_embeddings(POSITIVE[1], all, 1, config)?;
                let all = context.to_host(all, context.dtype())?;
                (None, (0..all.shape()[0]).map(|index| Prompt::Embeddings(all.at(0, index))).collect())
            }
            None => {
                let texts: Vec<Prompt> = options.texts("prompts").map(|text| Prompt::Text(text.into())).collect();
                (inputs::prompt(context, options, config, POSITIVE)?, texts)
            }
        };
        Ok(Self { prompt, prompts: Some(prompts).filter(|all| !all.is_empty()), weights, cut: options.flag("cut") })
    }

    pub fn is_empty(&self) -> bool {
        self.prompt.is_none() && self.prompts.is_none() && self.weights.is_none() && !self.cut
    }

    fn all_prompts(&self) -> Option<Vec<Prompt>> {
        self.prompts.clone().or(self.prompt.clone().map(|prompt| vec![prompt]))
    }
}

/// One text for each block. `precedes` is as in [`PromptSchedule::from_texts`].
fn script_of(prompts: &[Prompt], prefix: &str, precedes: bool) -> Result<PromptSchedule> {
    let texts: Option<Vec<&str>> = prompts.iter().map(Prompt::text).collect();
    let Some(texts) = texts else {
        bail!(InvalidArgument, "`prompt_embeds` of several prompts needs `prompt_weights`")
    };
    Ok(PromptSchedule::from_texts(texts.into_iter(), prefix, precedes))
}

#[derive(Clone)]
pub struct Steering {
    /// Beside a mixture, it says only which blocks start a shot.
    pub script: PromptSchedule,
    mixture: Option<Mixture>,
    /// The script that a reset starts with, once an update has changed the request's.
    after_reset: Option<PromptSchedule>,
}

impl Steering {
    /// The prompts of a new request. With `continues`, earlier frames come before its first block.
    pub fn new(given: &PromptChange, prefix: &str, continues: bool) -> Result<Self> {
        let Some(prompts) = given.all_prompts() else { bail!(InvalidArgument, "option `prompt` is required") };
        let script = match &given.prompt {
            _ if given.weights.is_some() => PromptSchedule::constant(prompts[0].clone()),
            Some(embeddings @ Prompt::Embeddings(_)) => PromptSchedule::constant(embeddings.clone()),
            _ => script_of(&prompts, prefix, continues)?,
        };
        let mixture = given.weights.clone().map(|rows| Mixture::new(prompts, rows, 0)).transpose()?;
        Ok(Self { script, mixture, after_reset: None })
    }

    /// The prompts after a change that applies from `block` on. No shot starts at a block that `opens` the video.
    pub fn updated(&self, change: &PromptChange, block: usize, opens: bool, prefix: &str) -> Result<Self> {
        // A cut that an earlier update asked for still stands.
        let cut = !opens && (change.cut || (self.after_reset.is_some() && self.script.opens_with_cut(block)));
        let mixture = match (&change.weights, &self.mixture) {
            (Some(rows), mixture) => {
                let own = mixture.as_ref().map(|mixture| mixture.prompts.clone());
                let prompts =
                    change.all_prompts().or(own).unwrap_or_else(|| vec![self.script.at_block(block).prompt.clone()]);
                Some(Mixture::new(prompts, rows.clone(), block)?)
            }
            (None, Some(Mixture { prompts, rows, first_block })) if change.prompt.is_none() => {
                Some(Mixture::new(change.prompts.as_ref().unwrap_or(prompts).clone(), rows.clone(), *first_block)?)
            }
            (None, _) => None,
        };
        let script = match (&mixture, &change.prompt, &change.prompts) {
            (Some(mixture), ..) => PromptSchedule::steered(block, mixture.prompts[0].clone(), cut, ""),
            (None, Some(prompt), _) if opens => PromptSchedule::constant(
                PromptSchedule::steered(0, prompt.clone(), false, prefix).last_prompt().clone(),
            ),
            (None, Some(prompt), _) => PromptSchedule::steered(block, prompt.clone(), cut, prefix),
            (None, None, Some(prompts)) => {
                let script = script_of(prompts, prefix, !opens)?.starting_at(block);
                if cut { script.cut_at(block, prefix) } else { script }
            }
            (None, None, None) if change.cut && !opens => {
                let after_reset = Some(self.after_reset.as_ref().unwrap_or(&self.script).clone());
                return Ok(Self { script: self.script.cut_at(block, prefix), mixture, after_reset });
            }
            (None, None, None) => return Ok(self.clone()),
        };
        Ok(Self { after_reset: Some(PromptSchedule::constant(script.last_prompt().clone())), script, mixture })
    }

    /// After an update, a new video has the latest prompt or weights throughout.
    pub fn reset(&mut self) {
        if let Some(script) = self.after_reset.take() {
            self.script = script;
        }
        if let Some(mixture) = self.mixture.as_mut().filter(|mixture| mixture.first_block > 0) {
            (mixture.rows, mixture.first_block) = (mixture.rows[mixture.rows.len() - 1..].into(), 0);
        }
    }

    pub fn is_weighted(&self) -> bool {
        self.mixture.is_some()
    }

    /// What a block heads for.
    pub fn target(&self, block: usize) -> Weighted {
        let scripted = || vec![(self.script.at_block(block).prompt.clone(), 1.0)];
        self.mixture.as_ref().map_or_else(scripted, |mixture| mixture.at_block(block))
    }

    /// The prompts to have encoded by the time that a block begins.
    pub fn prompts_for(&self, block: usize) -> &[Prompt] {
        let scripted = std::slice::from_ref(&self.script.at_block(block).prompt);
        self.mixture.as_ref().map_or(scripted, |mixture| &mixture.prompts)
    }

    /// Whether any prompt is text. A text that is too long is an error.
    pub fn needs_encoder(&self) -> Result<bool> {
        let mut mixed = self.mixture.iter().flat_map(|mixture| &mixture.prompts).filter_map(Prompt::text);
        mixed.try_for_each(Umt5::check_length)?;
        self.script.needs_encoder()
    }

    /// The entries `script`, `script_after_reset` and `mixture`.
    pub fn save(&self, prompts: &mut SavedPrompts) -> Map {
        let mixture = self.mixture.as_ref().map(|mixture| {
            // A weight that came back a little off would count as a new target.
            let rows: Vec<Tensor> = mixture.rows.iter().map(|row| numbers(row, Dtype::F64)).collect();
            Map::new()
                .with("prompts", mixture.prompts.iter().map(|prompt| prompts.number_of(prompt)).collect::<Vec<_>>())
                .with("rows", rows)
                .with("first_block", mixture.first_block)
        });
        Map::new()
            .with("script", self.script.save(prompts))
            .with("script_after_reset", self.after_reset.as_ref().map(|script| script.save(prompts)))
            .with("mixture", mixture)
    }

    /// `script` is the state that has that entry, and `state` has the others.
    pub fn restore(script: Saved, state: Saved, prompts: &SavedPrompts) -> Result<Self> {
        let script = PromptSchedule::restore(script.part("script")?, prompts)?;
        let mixture = |state: Saved| {
            let rows = state.tensors("rows").filter(|row| row.dtype() == Dtype::F64).map(Tensor::try_to_vec);
            let (numbers, rows): (Vec<usize>, Vec<Vec<f64>>) = (state.plain("prompts")?, rows.collect::<Result<_>>()?);
            state.check("rows", !rows.is_empty())?;
            let mixed = numbers.into_iter().map(|number| prompts.at(number)).collect::<Result<_>>()?;
            Mixture::new(mixed, rows.into(), state.plain("first_block")?)
        };
        let after_reset = match state.optional("script_after_reset") {
            Some(script) => Some(PromptSchedule::restore(script, prompts)?),
            // State of format 1 says only that there was an update.
            None => state.0.flag("steered").then(|| PromptSchedule::constant(script.last_prompt().clone())),
        };
        Ok(Self { mixture: state.optional("mixture").map(mixture).transpose()?, script, after_reset })
    }
}
