//! Saves and restores a sampler. The entries' names are part of the format of saved state.

use super::{Branch, Sampler};
use crate::Wan;
use crate::kv_cache::RollingKvCache;
use crate::prompt_schedule::{PromptSchedule, SavedPrompts};
use crate::request::{self, Request};
use crate::text::TextConditioning;
use rillet_nn::diffusion::StateKeys;
use rillet_nn::parallel::runs_branch;
use rillet_sdk::{Context, Map, Result, Saved, Value, plain};
use std::sync::Arc;

const DENOISING_KEYS: StateKeys = StateKeys { latent: "sample", velocity: None, mid_step: false };

pub fn save(sampler: &Sampler) -> Map {
    let mut prompts = SavedPrompts::default();
    let branch = |Branch { text, kv_cache, .. }: &Branch| {
        Map::new()
            .with("text", text.save(&mut prompts))
            .with("memory", kv_cache.as_ref().map(|kv_cache| kv_cache.save(&mut prompts)))
    };
    let between_blocks =
        || Map::new().with("sample", Value::Null).with("solver", Value::Null).with("step", Value::Null);
    let denoising = if sampler.mid_block { sampler.denoising.save_as(DENOISING_KEYS) } else { between_blocks() };
    denoising
        .with("branches", sampler.branches.iter().map(branch).collect::<Vec<_>>())
        .with("request", sampler.request.save(&sampler.model, &mut prompts))
        .with(
            "script_after_reset",
            sampler.prompts_after_reset.as_ref().map(|prompt_schedule| prompt_schedule.save(&mut prompts)),
        )
        .with("prompts", prompts.save())
        .with("start", sampler.start())
        .with("result", sampler.result.clone())
        .with("finished", plain(&sampler.finished))
        .with("blocks_begun", sampler.blocks_begun)
}

pub fn restore(context: &Context, model: &Arc<Wan>, streaming: bool, options: &Map, state: Saved) -> Result<Sampler> {
    let (config, schedule, start) = (model.network_config()?, request::schedule(options)?, state.plain("start")?);
    let prompts = SavedPrompts::restore(context, config, &state.parts("prompts"))?;
    let request =
        Request::restore(context, model, (streaming, options, &schedule, start), state.part("request")?, &prompts)?;
    state.tensor("result")?.check_floats("result", &request.grid.shape(request.block, config.out_channels))?;
    let (network, saved_branches) = (model.network(context)?, state.parts("branches"));
    state.check("branches", saved_branches.len() == 1 + usize::from(request.guidance.is_some()))?;
    let branch = |(index, saved): (usize, Saved)| {
        let restore =
            |kv_cache| RollingKvCache::restore(context, config, kv_cache, &prompts, runs_branch(context, index));
        let kv_cache = saved.optional("memory").map(restore).transpose()?;
        saved.check("memory", kv_cache.as_ref().map(|kv_cache| &kv_cache.layout) == request.layout.as_ref())?;
        Ok((TextConditioning::restore(context, &network, saved.part("text")?, &prompts)?, kv_cache))
    };
    let branches = saved_branches.into_iter().enumerate().map(branch).collect::<Result<_>>()?;

    let mut sampler = Sampler::new(context, model, request, schedule, branches, start)?;
    (sampler.finished, sampler.blocks_begun) = (state.plain("finished")?, state.plain("blocks_begun")?);
    let step: Option<usize> = state.plain("step")?;
    sampler.mid_block = step.is_some();
    sampler.prompts_after_reset = match state.optional("script_after_reset") {
        Some(prompt_schedule) => Some(PromptSchedule::restore(prompt_schedule, &prompts)?),
        // State of format 1 says only that there was an update.
        None => state
            .0
            .flag("steered")
            .then(|| PromptSchedule::constant(sampler.request.prompt_schedule.last_prompt().clone())),
    };
    state.check("finished", sampler.finished.len() <= sampler.request.block)?;
    state.check("step", step < Some(sampler.denoising.schedule().steps()))?;
    state.fill(context, "result", &sampler.result)?;
    if sampler.mid_block {
        sampler.denoising.use_frames(sampler.request.block_at(sampler.finished.end));
        sampler.denoising.restore_as(context, state, DENOISING_KEYS)?;
    }
    let next = &sampler.request.prompt_schedule.at_block(sampler.blocks_begun).prompt;
    sampler.branches[0].text.prepare(context, model, next).map(|()| sampler)
}
