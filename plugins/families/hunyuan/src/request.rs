//! The checks of a new request's options against one another.

use rillet_nn::llm::{check_forced_tokens, refuse_unused, warn_unused};
use rillet_sdk::{Context, Map, Result, ensure};

const SAMPLING: [&str; 3] = ["temperature", "top_k", "top_p"];

/// Refuses options that ask for something that the request would not do, and warns of those that only have no effect.
pub fn check(context: &Context, task: &str, options: &Map) -> Result<()> {
    if options.get("system_prompt").is_some() && !matches!(options.text("use_system_prompt"), Some("custom" | "None")) {
        warn_unused(context, options, &["use_system_prompt"], "beside `system_prompt`");
    }
    if task == "image" { check_image(context, options) } else { check_text(context, options) }
}

fn check_text(context: &Context, options: &Map) -> Result<()> {
    match options.need("bot_task", Map::text)? {
        "auto" => refuse_unused(options, &["auto_size"], "on an answer; choose another `bot_task`"),
        _ => refuse_unused(options, &["stop_tokens"], "on reasoning, which ends at its own tags"),
    }?;
    check_text_generation(context, options)
}

fn check_image(context: &Context, options: &Map) -> Result<()> {
    if let Some(sigmas) = options.list("sigmas") {
        let (steps, levels) = (options.need("steps", Map::count)?, sigmas.len());
        ensure!(
            !options.was_given("steps") || steps + 1 == levels,
            InvalidArgument,
            "`steps` is {steps}, and `sigmas` has {levels} levels; it takes one more than the steps"
        );
        warn_unused(context, options, &["schedule", "flow_shift"], "beside `sigmas`");
    }
    let (reasons, has_reasoning) = (options.text("bot_task") != Some("image"), options.get("cot_text").is_some());
    if reasons && has_reasoning {
        warn_unused(
            context,
            options,
            &["bot_task"],
            "beside `cot_text`, which takes the place of the model's reasoning",
        );
    }
    if (reasons && !has_reasoning) || options.flag("auto_size") {
        return check_text_generation(context, options);
    }
    let reason = "on an image with no text stage; see `bot_task`";
    refuse_unused(options, &["forced_tokens"], reason)?;
    warn_unused(context, options, &SAMPLING, reason);
    warn_unused(context, options, &["do_sample", "max_new_tokens", "keep_logits", "keep_hidden_states"], reason);
    Ok(())
}

fn check_text_generation(context: &Context, options: &Map) -> Result<()> {
    check_forced_tokens(options, "max_new_tokens")?;
    if options.flag("do_sample") || options.float("temperature") == Some(0.0) {
        return Ok(());
    }
    let reason = "while `do_sample` is false";
    if !options.was_given("do_sample") {
        refuse_unused(options, &SAMPLING, reason)?;
    }
    warn_unused(context, options, &SAMPLING, reason);
    Ok(())
}
