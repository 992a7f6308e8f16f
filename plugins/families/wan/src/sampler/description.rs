//! What a sampler says about itself.

use super::Sampler;
use crate::kv_cache::RollingKvCache;
use crate::live_input::Input;
use rillet_nn::wan_vae::pixel_frames;
use rillet_sdk::Map;

pub fn describe(sampler: &Sampler) -> Map {
    let Sampler { request, course, next, .. } = sampler;
    let [height, width] = request.grid.0.map(|side| side * sampler.model.stride);
    // A mix has no one text, so the weightiest stands for it.
    let target = course.steering.target(sampler.blocks_begun.saturating_sub(1));
    let prompt = target.iter().rev().max_by(|(_, a), (_, b)| a.total_cmp(b)).and_then(|(prompt, _)| prompt.text());
    let stream = sampler.branches[0].kv_cache.as_ref().map(|kv_cache| describe_stream(sampler, kv_cache));
    stream
        .unwrap_or_default()
        .with("width", width)
        .with("height", height)
        .with("latent_frames", sampler.finished.end.saturating_sub(request.clip.references))
        .with("first_pixel_frame", pixel_frames(sampler.start()))
        .with("total_latent_frames", request.length.map(|length| length - request.clip.references))
        .with("timesteps", request.step_rules.of_block(&next.controls, false, None).schedule.timesteps())
        .with("prompt", prompt)
        .with("plan", request.plan.describe())
        .with("graphs", sampler.runner.graphs_recorded())
}

fn describe_stream(sampler: &Sampler, kv_cache: &RollingKvCache) -> Map {
    let Sampler { request, model, feeds, next, .. } = sampler;
    let ((block, wanted), frames) = (sampler.blocks_to_come(), sampler.next_block());
    let missing = feeds.iter().flatten().map(|feed| feed.missing_latent_frames(block)).max();
    let needed = feeds.iter().flatten().map(|feed| feed.missing_frames(model, block, wanted)).max();
    let inputs: Vec<&str> =
        Input::ALL.into_iter().filter(|input| sampler.feed(*input).is_some()).map(Input::name).collect();
    let mut options = next.controls.changes_since(&request.controls).with("inputs", inputs.clone());
    if next.controls.lora_strengths.is_empty() {
        options.set("lora_strengths", model.lora_strengths());
    }
    // Whole blocks, up to the attention window.
    let lengths = (request.block..=kv_cache.layout.rules.window.max(request.block)).step_by(request.block);
    let initial_frames: Vec<usize> = lengths.map(pixel_frames).collect();
    kv_cache
        .describe()
        .with("inputs", inputs)
        .with("missing_latent_frames", missing.unwrap_or(0))
        .with("frames_needed", needed.unwrap_or(0))
        .with("block_frames", pixel_frames(frames.end) - pixel_frames(frames.start))
        .with("finished_frames", pixel_frames(frames.start))
        .with("initial_frames", initial_frames)
        .with("strength", sampler.course.strength)
        .with("controls", controls(sampler))
        .with("options", options)
}

/// The updates that have an effect on this stream now.
fn controls(sampler: &Sampler) -> Vec<&'static str> {
    let (request, has_video) = (&sampler.request, sampler.feed(Input::Video).is_some());
    let can_cut = request.layout.as_ref().is_some_and(|layout| layout.rules.check_cut(usize::MAX).is_ok());
    let always = [
        "prompt",
        "prompts",
        "prompt_weights",
        "prompt_interpolation",
        "transition_blocks",
        "sampling_steps",
        "guidance_scale",
        "restart",
    ];
    let others = [
        ("seed", request.noise.is_none()),
        ("strength", has_video),
        ("adaptive_strength", has_video),
        ("control_scale", sampler.feed(Input::Control).is_some()),
        ("lora_strengths", !sampler.model.lora_strengths().is_empty()),
        ("cut", request.has_shots() && can_cut),
        ("inputs", !request.starts_from_frames()),
    ];
    always.into_iter().chain(others.into_iter().filter_map(|(name, applies)| applies.then_some(name))).collect()
}
