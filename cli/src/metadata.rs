//! The record of how an output was made, which the output holds as JSON, and the command that makes it again.

use crate::console::{items, members, plain};
use crate::hub;
use crate::setup::{Session, names_a_file, strings_in};
use anyhow::{Context, Result};
use serde_json::{Value as Json, json};
use std::path::Path;

#[derive(clap::Args)]
pub struct Switch {
    /// Keep the prompt, the seed and the settings out of the output
    #[arg(long)]
    no_metadata: bool,
}

/// What the outputs of one loaded model have in common. None if they are to hold no metadata.
pub struct Recorder(Option<Json>);

impl Switch {
    pub fn recorder(&self, session: &Session, model: &Path, description: &Json) -> Recorder {
        match self.no_metadata {
            true => Recorder(None),
            false => Recorder::new(model, session.load_options(), description, session.decoder_options(description)),
        }
    }
}

/// A path's last part, which tells nothing of the machine or its user.
fn file_name(path: &Path) -> String {
    let whole = path.file_name().is_none().then(|| path.canonicalize().ok()).flatten();
    whole.as_deref().unwrap_or(path).file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// A model's name on the hub, or else the name of its folder or file.
pub fn model_name(model: &Path) -> String {
    if hub::names_a_model(model) { model.to_string_lossy().into_owned() } else { file_name(model) }
}

/// A flag with the name of the file that it was given.
pub fn file_flag(flag: &str, path: &Path) -> String {
    format!("--{flag}={}", file_name(path))
}

/// The flags that stand for a request's images, which have no names.
pub fn uploaded_images(count: usize) -> Vec<String> {
    (1..=count).map(|number| format!("--image=image-{number}")).collect()
}

/// Whether a described value is or has a tensor, which a description gives only by its shape.
fn has_tensor(value: &Json) -> bool {
    value.get("dtype").is_some() || items(value).chain(members(value).map(|(_, field)| field)).any(has_tensor)
}

impl Recorder {
    /// `load` has the options of loading that the user gave.
    pub fn new(model: &Path, load: &Json, description: &Json, decoder_options: Json) -> Self {
        let mut kept = json!({"precision": description["options"]["precision"]});
        let affects_result = |name: &str| name != "parts" && !name.ends_with("_ranks") && !name.starts_with("split_");
        for (name, value) in members(load).filter(|(name, value)| !value.is_null() && affects_result(name)) {
            kept[name] = value.clone();
            for path in strings_in(&mut kept[name]).into_iter().filter(|_| names_a_file(name)) {
                *path = if hub::names_a_file(path) { path.clone() } else { file_name(Path::new(path)) };
            }
        }
        Self(Some(json!({
            "rillet": env!("CARGO_PKG_VERSION"), "model": model_name(model), "family": description["family"],
            "release": description["release"], "fingerprint": description["fingerprint"], "load": kept, "decoder": decoder_options,
        })))
    }

    /// The record of one output. `sampler` is its sampler's description, `given` the options that were not left to their
    /// defaults, and `flags` whatever else `command` needs. An output that no command can make has an empty `command`.
    pub fn record(&self, command: &str, sampler: &Json, given: &Json, flags: Vec<String>) -> Option<String> {
        let (mut record, mut options) = (self.0.clone()?, sampler["options"].clone());
        // The salt is a secret, and changes no result.
        options.as_object_mut()?.retain(|name, value| name != "cache_salt" && !value.is_null());
        let given: Vec<_> = members(given).filter(|(name, value)| *name != "cache_salt" && !value.is_null()).collect();
        let is_repeatable = given.iter().all(|(name, _)| options.get(name).is_some_and(|value| !has_tensor(value)));
        record["command"] = Some(command).filter(|command| is_repeatable && !command.is_empty()).into();
        record["given"] = given.iter().map(|(name, _)| name.as_str()).collect();
        (record["task"], record["options"], record["flags"]) = (sampler["task"].clone(), options, flags.into());
        Some(record.to_string())
    }
}

/// The arguments of the command that makes a recorded output again, all but its `-o`.
pub fn arguments(record: &Json) -> Option<Vec<String>> {
    let command = record["command"].as_str().filter(|name| ["image", "video", "motion"].contains(name))?;
    let mut words = vec![command.to_owned(), format!("--model={}", plain(&record["model"]))];
    words.extend((command == "video").then(|| format!("--task={}", plain(&record["task"]))));
    let given = items(&record["given"]).filter_map(|name| record["options"].as_object()?.get_key_value(name.as_str()?));
    for (name, value) in given.chain(members(&record["decoder"])).chain(members(&record["load"])) {
        words.push(match name.as_str() {
            "prompt" | "seed" | "precision" => format!("--{name}={}", plain(value)),
            _ => format!("--set={name}={value}"),
        });
    }
    Some(words.into_iter().chain(items(&record["flags"]).map(plain)).collect())
}

/// A text with its control characters escaped, since a file from a stranger could drive the terminal with them.
fn printable(text: &str) -> String {
    text.chars()
        .map(|letter| if letter.is_control() { letter.escape_default().to_string() } else { letter.into() })
        .collect()
}

/// What `rillet info` prints of a record.
pub fn report(record: &Json, file: &Path) -> Result<Vec<String>> {
    let line = |name: &str, value: &Json| printable(&format!("{name:28} {}", plain(value)));
    let facts = ["model", "family", "release", "fingerprint", "task", "rillet"].map(|name| (name, &record[name]));
    let request = ["prompt", "seed"].map(|name| (name, &record["options"][name]));
    let mut lines: Vec<_> = request
        .into_iter()
        .chain(facts)
        .filter(|(_, value)| !value.is_null())
        .map(|(name, value)| line(name, value))
        .collect();
    lines.push("\nSettings".into());
    let settings = ["load", "options", "decoder"].into_iter().flat_map(|group| members(&record[group]));
    let others = settings.filter(|(name, _)| !["prompt", "seed"].contains(&name.as_str()));
    lines.extend(others.map(|(name, value)| line(&format!("  {name}"), value)));
    if let Some(words) = arguments(record) {
        let quote = |word: &str| match word.contains(char::is_control) {
            // Bash and zsh read these escapes, which keep the command on one line.
            true => Ok(format!("$'{}'", word.as_bytes().escape_ascii())),
            false => shlex::try_quote(word).map(Into::into).context("the metadata is damaged"),
        };
        let output = format!("--output=again.{}", crate::output::ending(file));
        // Only the value of a flag is quoted.
        let quote_value = |word: &String| {
            let pieces = word.splitn(if word.starts_with("--set=") { 3 } else { 2 }, '=');
            Ok(pieces.map(quote).collect::<Result<Vec<String>>>()?.join("="))
        };
        let words: Vec<String> = words.iter().chain([&output]).map(quote_value).collect::<Result<_>>()?;
        lines.push(format!(
            "\nTo make it again, with your paths for the model and any files\n  rillet {}",
            words.join(" ")
        ));
    }
    Ok(lines)
}
