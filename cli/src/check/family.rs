//! A family against the promises of `rillet.h` and the task interfaces. Whether its maths is right is for its author's own tests.

use super::sampler::{self, Case};
use super::{Report, cache, decoder, encoder, interface};
use crate::console::{CONSOLE, members, plain};
use crate::hub;
use crate::setup::locate_files;
use crate::task::Task;
use anyhow::{Context, Result, ensure};
use rillet_rs::{Model, Runtime, Settings, abi};
use serde_json::{Value as Json, json};
use std::path::Path;

/// The prompt of a task with an interface, unless `--set` gives one.
pub const PROMPT: &str = "A red fox.";

pub fn check(
    file: &str,
    device: &str,
    folder: &Path,
    families: &[&Json],
    settings: &Settings,
    report: &mut Report,
) -> Result<()> {
    // A hit in the prefix cache rounds differently, and its entries stay allocated.
    let start = |device: &str| {
        Runtime::observed(&json!({"device": device, "plugins": [file], "prefix_cache_bytes": 0}), &*CONSOLE)
    };
    let (runtime, mut load) = (start(device)?, json!({"precision": "f32"}));
    let probe = rillet_rs::probe_with(&json!({"cuda": false, "plugins": [file]}))?;
    families.iter().for_each(|family| settings.apply(&probe["families"][plain(family)]["load"], &mut load));
    locate_files(&mut load)?;
    let plan = hub::Plan::new(folder, &load)?;
    plan.fetch()?;
    let (folder, load) = (&plan.path, plan.load);
    let model = runtime.load(folder, &load)?;
    let description = model.describe()?;
    let family = plain(&description["family"]);
    ensure!(
        families.contains(&&description["family"]),
        "{} is a model of the family {family}, which is not this plugin's",
        folder.display()
    );
    let on_cpu = (device != "cpu").then(|| start("cpu")?.load(folder, &load)).and_then(Result::ok);
    let tasks: Vec<Task> =
        members(&description["schema"]["tasks"]).filter_map(|(name, _)| Task::find(&description, name)).collect();
    for task in &tasks {
        interface::check_schema(*task, &format!("{family}: {}", task.name), report)?;
    }
    let before = report.count();
    run_tasks(&model, on_cpu.as_ref(), &tasks, settings, report)?;
    drop(model);
    let held = runtime.describe()?["memory"]["used_bytes"].take();
    // Unless a task has run, that no memory is held shows too little to pass a plugin on.
    if report.count() > before {
        report.has_run = true;
        report.record(
            &format!("{family}: frees its memory"),
            (held == 0).then_some(()).with_context(|| format!("{held} bytes are still allocated")),
        )?;
    }
    Ok(())
}

fn run_tasks(
    model: &Model,
    on_cpu: Option<&Model>,
    tasks: &[Task],
    settings: &Settings,
    report: &mut Report,
) -> Result<()> {
    let title = |task: &Task| format!("{}: {}", plain(&task.model["family"]), task.name);
    // The samplers go first, since their requests and latents are the inputs of the decoder and the cache.
    let (mut clips, mut samplers) = (Vec::new(), Vec::new());
    for task in tasks.iter().filter(|task| task.schema["kind"] == "sampler" || task.schema["kind"] == "run") {
        let (title, is_sampler, mut request) = (title(task), task.schema["kind"] == "sampler", task.request());
        request.add_settings(settings);
        let has_prompt =
            request.options.as_object().is_some_and(|given| given.keys().any(|name| name.starts_with("prompt")));
        if interface::exists(task.name) && task.has("prompt") && !has_prompt {
            request.options["prompt"] = PROMPT.into();
        }
        let case = Case { model, name: task.name, options: request.options };
        match if is_sampler { case.sampler().map(drop) } else { case.outputs().map(drop) } {
            Err(error) if error.code == abi::ERROR_INVALID_ARGUMENT => {
                report.skip(&title, &format!("{error}; give options with --set"))?
            }
            Err(error) => report.record(&format!("{title} starts"), Err(error.into()))?,
            Ok(()) if !is_sampler => report.record(&format!("{title} repeats itself"), case.runs_alike())?,
            Ok(()) => match case.trace() {
                Err(fault) => report.record(&format!("{title} steps, and lends its outputs"), Err(fault))?,
                Ok(trace) => {
                    sampler::check(&case, &trace, on_cpu, &title, report)?;
                    if interface::exists(task.name) {
                        report.record(
                            &format!("{title} behaves as its interface says"),
                            interface::check_run(*task, &case),
                        )?;
                        clips.extend(decoder::Clip::of(*task, &case)?);
                    }
                    samplers.push((*task, case));
                }
            },
        }
    }
    for task in tasks {
        let mut request = task.request();
        if task.schema["kind"] == "decoder" {
            request.add_settings(settings);
            decoder::check(model, on_cpu, &request.options, &clips, &title(task), report)?;
        } else if task.schema["kind"] == "encoder" {
            request.add_settings(settings);
            let stream = samplers.iter().find(|(task, _)| task.name == "stream").map(|(_, case)| case);
            encoder::check((model, on_cpu), *task, &request.options, stream, &title(task), report)?;
        } else if task.schema["kind"] == "cache" {
            request.add_settings(settings);
            let block = clips.iter().find(|clip| clip.task == "stream").and_then(|clip| clip.blocks.first());
            cache::check(model, &request, settings, block, &samplers, &title(task), report)?;
        }
    }
    Ok(())
}
