//! A family's caches: those that a caller fills, and those that a sampler forks.

use super::family::PROMPT;
use super::sampler::{Case, distance};
use super::{Report, interface};
use crate::console::members;
use crate::task::{Request, Task};
use anyhow::{Context, Result, ensure};
use rillet_rs::{Cache, Model, Options, Settings, Tensor, abi};
use serde_json::{Value as Json, json};

/// The entries that the core adds to a description. They say nothing of what a cache holds.
const CORE_ENTRIES: [&str; 5] = ["task", "options", "attention_backends", "failure", "warnings"];
/// For each interface, the option that continues a request from a fork of its cache.
const CONTINUED_BY: [(&str, &str); 2] = [("stream", "cache"), ("motion", "snapshot")];

/// All that a caller can see of what a cache holds.
#[derive(PartialEq)]
struct Contents {
    description: Json,
    export: Option<(Json, Vec<Tensor>)>,
}

impl Contents {
    fn of(cache: &Cache) -> Result<Self> {
        let mut description = cache.describe()?;
        description
            .as_object_mut()
            .into_iter()
            .for_each(|all| all.retain(|name, _| !CORE_ENTRIES.contains(&name.as_str())));
        let export = match cache.export() {
            Err(error) if error.code == abi::ERROR_UNSUPPORTED => None,
            export => {
                let export = export?;
                let listed = export.json()?;
                let tensors = members(&listed).filter_map(|(name, _)| export.tensor(name).ok()).collect();
                Some((listed, tensors))
            }
        };
        Ok(Self { description, export })
    }

    fn length(&self) -> Option<usize> {
        self.description["length"].as_u64().map(|length| length as usize)
    }
}

/// What to append: the `--set` updates, and for those of the interface a prompt and a stream's first block.
fn context(task: Task, settings: &Settings, block: Option<&Tensor>) -> Result<Options> {
    let mut updates = json!({});
    ["text", "prompt"].into_iter().filter(|name| task.has_update(name)).for_each(|name| updates[name] = PROMPT.into());
    settings.apply(&task.schema["updates"], &mut updates);
    let options = Options::new(&updates)?;
    Ok(match block.filter(|_| task.has_update("latents")) {
        Some(block) => options.with_tensor("latents", block.clone())?,
        None => options,
    })
}

pub fn check(
    model: &Model,
    request: &Request,
    settings: &Settings,
    block: Option<&Tensor>,
    samplers: &[(Task, Case)],
    title: &str,
    report: &mut Report,
) -> Result<()> {
    for (task, case) in samplers {
        if let Some((_, name)) = CONTINUED_BY.iter().find(|(known, option)| *known == task.name && task.has(option)) {
            let title = format!("{title} continues {}", task.name);
            match continues(*task, case, name) {
                Ok(false) => report.skip(&title, "the request ends with its first output")?,
                outcome => report.record(&title, outcome.map(drop))?,
            }
        }
    }
    let context = context(request.task, settings, block)?;
    let empty = || model.cache(&Options::new(&request.options)?);
    let filled = || empty().and_then(|mut cache| cache.append(&context).map(|()| cache));
    let cache = match filled() {
        Err(error) if error.code == abi::ERROR_UNSUPPORTED => return report.skip(title, &error.message),
        Err(error) if error.code == abi::ERROR_INVALID_ARGUMENT => {
            return report.skip(title, &format!("{error}; give options and updates with --set"));
        }
        Err(error) => return report.record(&format!("{title} appends"), Err(error.into())),
        Ok(cache) => cache,
    };
    let expected = Contents::of(&cache)?;
    let is_unchanged = |cache: &Cache, fault: &str| {
        ensure!(Contents::of(cache)? == expected, "{fault}");
        Ok(())
    };

    let appends = || {
        interface::check_description(request.task, &expected.description)?;
        let before = Contents::of(&empty()?)?.length();
        ensure!(expected.length().is_none() || expected.length() > before, "its `length` did not grow");
        is_unchanged(&filled()?, "two caches with the same appends differ")
    };
    report.record(&format!("{title} appends"), appends())?;

    let forks = || {
        let (source, mut twice) = (filled()?, filled()?);
        let mut fork = source.fork()?;
        is_unchanged(&fork, "the fork differs from its source")?;
        fork.append(&context)?;
        is_unchanged(&source, "an append to the fork changed its source")?;
        twice.append(&context)?;
        ensure!(Contents::of(&fork)? == Contents::of(&twice)?, "the fork goes on otherwise than its source would");
        Ok(())
    };
    report.record(&format!("{title} forks"), forks())?;

    if let Some(length) = expected.length() {
        let truncates = || {
            let mut cache = filled()?;
            cache.append(&context)?;
            cache.truncate(length)?;
            is_unchanged(&cache, "truncating to an earlier `length` does not undo the later appends")
        };
        report.record_optional(&format!("{title} truncates"), truncates())?;
    }
    let imports = || is_unchanged(&model.cache(&cache.export()?)?, "the cache that is made from an export differs");
    report.record_optional(&format!("{title} exports"), imports())?;
    let loads = || is_unchanged(&Cache::from_bytes(model, &cache.to_bytes()?)?, "the loaded cache differs");
    report.record_optional(&format!("{title} saves and loads"), loads())
}

/// A sampler that starts from a fork of another's cache must give that one's next output. False if there is none.
fn continues(task: Task, case: &Case, name: &str) -> Result<bool> {
    let mut options = case.options.clone();
    // The request must outlast its first block.
    options.as_object_mut().map(|all| all.remove("pixel_frames"));
    let mut first = case.model.sampler(case.name, &Options::new(&options)?)?;
    if first.advance()?.done {
        return Ok(false);
    }
    let names = if task.name == "stream" { task.stream_caches(&first.describe()?["options"]) } else { vec![name] };
    let mut request = Options::new(&options)?;
    for name in names {
        request = request.with_cache(name, &first.fork_cache(name)?)?;
    }
    let mut second = case.model.sampler(case.name, &request)?;
    let [expected, found] = [&mut first, &mut second].map(|sampler| -> Result<Tensor> {
        let output = sampler.advance()?.ready.context("it ended with no output")?;
        Ok(sampler.read(output)?)
    });
    let error = distance(&found?, &expected?);
    ensure!(error == 0.0, "the next output differs by {error:.1e}");
    Ok(true)
}
