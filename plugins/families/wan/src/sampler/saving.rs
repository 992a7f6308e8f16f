//! Saves and restores a sampler. The entries' names are part of the format of saved state. The first release had no live controls or
//! inputs, so their entries may be absent.

use super::{Branch, Course, Sampler};
use crate::Wan;
use crate::kv_cache::RollingKvCache;
use crate::live_input::{Feed, Input};
use crate::prompts::{Blend, SavedPrompts, Steering};
use crate::request::{Controls, Request};
use crate::text::TextConditioning;
use rillet_nn::diffusion::StateKeys;
use rillet_nn::parallel::runs_branch;
use rillet_sdk::{Context, Dtype, Map, Result, Saved, Tensor, Value, plain};
use std::sync::Arc;

const DENOISING_KEYS: StateKeys = StateKeys { latent: "sample", velocity: None, mid_step: false };

impl Course {
    fn save(&self, prompts: &mut SavedPrompts) -> Map {
        let blend = self.blend.as_ref().map(|blend| blend.save(prompts));
        self.steering.save(prompts).with("blend", blend).with("strength", self.strength)
    }

    /// `script` is the state that has that entry, and `state` has the others.
    fn restore(script: Saved, state: Saved, prompts: &SavedPrompts) -> Result<Self> {
        let strength: Option<f64> = state.plain("strength")?;
        state.check("strength", strength.is_none_or(|strength| (0.0..=1.0).contains(&strength)))?;
        let blend = state.optional("blend").map(|blend| Blend::restore(blend, prompts)).transpose()?;
        Ok(Self { steering: Steering::restore(script, state, prompts)?, blend, strength })
    }
}

pub fn save(sampler: &Sampler) -> Result<Map> {
    let mut prompts = SavedPrompts::default();
    let branch = |Branch { text, kv_cache, .. }: &Branch| {
        Map::new()
            .with("text", text.save(&mut prompts))
            .with("memory", kv_cache.as_ref().map(|kv_cache| kv_cache.save(&mut prompts)))
    };
    let branches: Vec<Map> = sampler.branches.iter().map(branch).collect();
    let between_blocks =
        || Map::new().with("sample", Value::Null).with("solver", Value::Null).with("step", Value::Null);
    let mut state = if sampler.mid_block { sampler.denoising.save_as(DENOISING_KEYS) } else { between_blocks() };
    state.0.extend(sampler.course.save(&mut prompts).0);
    let request = sampler.request.save(&sampler.model, &mut prompts).with("script", state.0.remove("script"));
    for input in Input::ALL {
        state.set(input.name(), sampler.feed(input).map(Feed::save).transpose()?);
    }
    if let Some(cache) = &sampler.step_cache {
        state.set("step_cache", cache.save().with("reused", plain(&sampler.reused)));
    }
    Ok(state
        .with("branches", branches)
        .with("request", request)
        .with("before_block", sampler.before_block.as_ref().map(|course| course.save(&mut prompts)))
        .with("prompts", prompts.save())
        .with("controls", plain(&sampler.controls))
        .with("next_controls", plain(&sampler.next.controls))
        .with("start", sampler.start())
        .with("result", sampler.result.clone())
        .with("preview", sampler.preview.clone().filter(|_| sampler.mid_block))
        .with("source", sampler.source.clone())
        .with("block_control", sampler.runner.control().cloned())
        .with("finished", plain(&sampler.finished))
        .with("blocks_begun", sampler.blocks_begun))
}

pub fn restore(context: &Context, model: &Arc<Wan>, streaming: bool, options: &Map, state: Saved) -> Result<Sampler> {
    let (config, start, saved_request) = (model.network_config()?, state.plain("start")?, state.part("request")?);
    let prompts = SavedPrompts::restore(context, config, &state.parts("prompts"))?;
    let request = Request::restore(context, model, (streaming, options, start), saved_request, &prompts)?;
    state.tensor("result")?.check_floats("result", &request.grid.shape(request.block, config.out_channels))?;
    let [controls, next] = ["controls", "next_controls"].map(|name| {
        let controls = Controls::restore(state, name)?.unwrap_or(request.controls.clone());
        request.check_controls(&controls, &Map::new()).map(|()| controls)
    });
    let (controls, course) = (controls?, Course::restore(saved_request, state, &prompts)?);
    let (saved_branches, running) = (state.parts("branches"), controls.guidance().branches());
    state.check("branches", (running..=2).contains(&saved_branches.len()))?;

    let mut sampler = Sampler::new(context, model, request, course.steering.clone(), controls, start)?;
    sampler.next = sampler.prepare_setting(context, next?)?;
    for (index, saved) in saved_branches.into_iter().enumerate() {
        let restore =
            |kv_cache| RollingKvCache::restore(context, config, kv_cache, &prompts, runs_branch(context, index));
        let kv_cache = saved.optional("memory").map(restore).transpose()?;
        saved.check("memory", kv_cache.as_ref().map(|kv_cache| &kv_cache.layout) == sampler.request.layout.as_ref())?;
        let text = TextConditioning::restore(context, model, &sampler.runner, saved.part("text")?, &prompts)?;
        sampler.branches.push(Branch { text, kv_cache });
    }
    let latest_prompt = sampler.branches[0].text.prompt().map(|(prompt, _)| Blend::of(prompt.clone()));
    sampler.course = Course { blend: course.blend.or(latest_prompt), ..course };
    sampler.before_block =
        state.optional("before_block").map(|saved| Course::restore(saved, saved, &prompts)).transpose()?;
    restore_progress(context, &mut sampler, state)?;
    let upcoming = sampler.course.steering.prompts_for(sampler.blocks_begun);
    sampler.branches[0].text.embeddings.prepare(context, model, upcoming).map(|()| sampler)
}

/// Restores the inputs, the latest finished block, and any block under way.
fn restore_progress(context: &Context, sampler: &mut Sampler, state: Saved) -> Result<()> {
    (sampler.finished, sampler.blocks_begun) = (state.plain("finished")?, state.plain("blocks_begun")?);
    state.check("finished", sampler.finished.len() <= sampler.request.block)?;
    state.check("finished", sampler.finished.is_empty() || sampler.finished.len() > sampler.request.clip.references)?;
    state.fill(context, "result", &sampler.result)?;
    let like_result = |name: &str| -> Result<Option<Tensor>> {
        let Some(saved) = state.0.tensor(name) else { return Ok(None) };
        saved.check_floats(name, sampler.result.shape()).and_then(|()| context.keep(saved, Dtype::F32)).map(Some)
    };
    (sampler.preview, sampler.source) = (like_result("preview")?, like_result("source")?);
    for input in Input::ALL {
        let restore = |saved| Feed::restore(context, &sampler.model, input, sampler.request.work, saved);
        sampler.feeds[input as usize] = state.optional(input.name()).map(restore).transpose()?;
    }
    sampler.runner.set_control_scale(context, state.0.get("block_control").map(|_| sampler.controls.control_scale))?;
    sampler.runner.control().map_or(Ok(()), |control| state.fill(context, "block_control", control))?;

    if let Some(cache) = &mut sampler.step_cache {
        let saved = state.part("step_cache")?;
        cache.restore(context, saved)?;
        sampler.reused = saved.plain("reused")?;
    }

    let Some(step) = state.plain::<Option<usize>>("step")? else { return Ok(()) };
    state.check("blocks_begun", sampler.blocks_begun > 0 || sampler.before_block.is_none())?;
    sampler.steps =
        sampler.request.step_rules.of_block(&sampler.controls, sampler.blocks_begun <= 1, sampler.course.strength);
    state.check("step", step < sampler.steps.schedule.steps())?;
    sampler.denoising.reschedule(sampler.steps.schedule.clone(), sampler.controls.guidance());
    sampler.denoising.use_frames(sampler.request.block_at(sampler.finished.end));
    sampler.mid_block = true;
    sampler.denoising.restore_as(context, state, DENOISING_KEYS)
}
