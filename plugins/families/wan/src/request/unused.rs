//! Finds options that the caller gave but that the other options leave without effect.
//!
//! An option that asks for a different result than the request would give is refused. An option whose feature is merely
//! switched off, as in the publishers' own code, gets a warning.

use crate::Wan;
use crate::live_input::Input;
use rillet_nn::{Guidance, Schedule, Solver};
use rillet_sdk::{Context, Map, Result, ensure};

fn warn_if_given(context: &Context, options: &Map, names: &[&str], reason: &str) {
    for name in names.iter().filter(|name| options.was_given(name)) {
        context.warn(&format!("`{name}` has no effect {reason}"));
    }
}

/// `schedule` is that of a usual block, and `most_steps` the length of the longest.
pub fn check(
    context: &Context,
    options: &Map,
    schedule: &Schedule,
    most_steps: usize,
    guidance: Guidance,
) -> Result<()> {
    let (renoises, warps) = (schedule.solver() == Solver::Renoise, options.flag("warp_denoising_step"));
    let steps = options.need("sampling_steps", Map::count)?;
    ensure!(
        !options.was_given("sampling_steps") || steps == schedule.steps(),
        InvalidArgument,
        "`sampling_steps` is {steps}, but `denoising_step_list` has {}; give an empty list for even steps",
        schedule.steps()
    );
    ensure!(
        renoises || warps || !options.was_given("warp_denoising_step"),
        InvalidArgument,
        "`warp_denoising_step` can be false only with the `sample_solver` renoise"
    );
    ensure!(
        !renoises || warps || !options.was_given("timestep_shift"),
        InvalidArgument,
        "`timestep_shift` needs `warp_denoising_step`, which is false"
    );

    if guidance == Guidance::None {
        let names = ["negative_prompt", "negative_embeds", "negative_cache"];
        warn_if_given(context, options, &names, "at a `guidance_scale` of 1");
    }
    let draws_noise = renoises && most_steps > 1 && options.get("renoise").is_none();
    if options.get("noise").is_some() && !draws_noise {
        warn_if_given(context, options, &["seed"], "beside `noise`");
    }
    for (input, names) in [(Input::Video, &["strength", "adaptive_strength"][..]), (Input::Control, &["control_scale"])]
    {
        let is_given = [input.frames_name(), input.latents_name()].iter().any(|name| options.get(name).is_some());
        if options.get("inputs").is_some() && !is_given && !input.is_listed(options) {
            warn_if_given(context, options, names, &format!("until the stream has a `{}`", input.frames_name()));
        }
    }
    // A continued cache needs the `context_noise` that it was made with.
    let uses_context_noise = ["initial_latents", "cache"].iter().any(|name| options.get(name).is_some())
        || options.text("recache") != Some("none")
        || options.flag("shot_clean_recache");
    if options.flag("skip_clean_pass") && !uses_context_noise {
        warn_if_given(context, options, &["context_noise"], "with `skip_clean_pass`");
    }
    warn_of_window_options(context, options);
    Ok(())
}

/// The options of a whole clip that need an input or a part of the model.
pub fn warn_of_clip_options(context: &Context, model: &Wan, options: &Map, has_video: bool) {
    if !has_video {
        warn_if_given(context, options, &["strength"], "without a `video`");
    }
    if model.vace_config().is_err() {
        warn_if_given(context, options, &["control_scale"], "without VACE");
    }
    if !model.has_experts() {
        warn_if_given(context, options, &["boundary_ratio", "guidance_scale_2"], "on a model with one network");
    }
}

/// The part of [`check`] that a cache shares with a stream.
pub fn warn_of_window_options(context: &Context, options: &Map) {
    let has_sink = options.count("sink_size").is_some_and(|frames| frames > 0);
    if options.flag("multi_shot_sink") && !has_sink {
        warn_if_given(context, options, &["multi_shot_sink"], "with a `sink_size` of 0");
    }
    if options.flag("shot_clean_recache") && !(has_sink && options.flag("multi_shot_sink")) {
        warn_if_given(context, options, &["shot_clean_recache"], "without `multi_shot_sink` and a `sink_size`");
    }
    for name in ["temporal_offset", "multi_shot_rope_offset"] {
        if options.flag("use_relative_rope") && options.float(name) != Some(0.0) {
            warn_if_given(context, options, &[name], "with `use_relative_rope`");
        }
    }
}
