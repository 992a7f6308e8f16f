//! `rillet info`

use crate::console::{self, gigabytes, items, members, plain};
use crate::hub::{Plan, RemoteFile};
use crate::setup::{Flags, ModelWithOptionalFlag, Session};
use crate::{metadata, output};
use anyhow::{Context, Result, bail};
use indicatif::DecimalBytes;
use rillet_rs::Rank;
use serde_json::{Value as Json, json};

const LONGEST_DEFAULT: usize = 28;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelWithOptionalFlag,
    /// Print the whole description as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: Flags,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let path = arguments.model.path();
    let record = path.is_file().then(|| output::metadata::read(path)).transpose();
    if let Some(mut record) = record.with_context(|| format!("cannot tell how {} was made", path.display()))?.flatten()
    {
        if !arguments.json {
            return console::print(&metadata::report(&record, path)?);
        }
        record["arguments"] = metadata::arguments(&record).into();
        return console::print(&[format!("{record:#}")]);
    }
    arguments.flags.on_ranks(|rank| run_as(arguments, rank))
}

fn run_as(arguments: &Arguments, rank: &Rank) -> Result<()> {
    let session = Session::start(&arguments.flags, rank)?;
    session.refuse_other_settings()?;
    let located = session.locate(arguments.model.path())?;
    if !located.has_its_weights() {
        return console::print(&preview(&located, arguments.json, &session.runtime_schema)?);
    }
    let description = session.open_at(&located)?.describe()?;
    if arguments.json {
        console::print(&[format!("{description:#}")])?;
    } else {
        console::print(&report(&description, &session.device_name()?, &session.runtime_schema))?;
    }
    description["parts"]["network"]["problem"].as_str().map_or(Ok(()), |problem| bail!("{problem}"))
}

/// Describes a model on the hub without fetching its weights.
fn preview(located: &Plan, as_json: bool, runtime: &Json) -> Result<Vec<String>> {
    let ((family, schema), files) = (located.family.clone().unzip(), located.remote_files()?);
    let description = json!({"family": family, "release": located.release, "files": files, "schema": schema});
    if as_json {
        return Ok(vec![format!("{description:#}")]);
    }
    let missing: u64 = files.iter().filter(|file| !file.cached).map(|file| file.bytes).sum();
    let mut lines = facts(&description);
    lines.push(format!("\nFiles, of which the first command that runs the model fetches {}", DecimalBytes(missing)));
    lines.extend(files.iter().map(|RemoteFile { repository, file, bytes, cached }| {
        format!(
            "  {:>10}  {repository}/{file}{}",
            DecimalBytes(*bytes).to_string(),
            if *cached { "  (cached)" } else { "" }
        )
    }));
    Ok([lines, all_options(&description, runtime)].concat())
}

fn facts(description: &Json) -> Vec<String> {
    let facts = members(description).filter(|(_, value)| value.is_string() || value.is_number());
    facts.map(|(name, value)| format!("{name:18}{}", plain(value))).collect()
}

fn report(description: &Json, device: &str, runtime: &Json) -> Vec<String> {
    let mut lines = facts(description);
    lines.push(format!("\nMemory in {} on {device}", plain(&description["options"]["precision"])));
    for (name, part) in members(&description["parts"]) {
        let found = || format!("{:7.2} GB  {}", gigabytes(&part["bytes"]), plain(&part["file"]));
        lines.push(format!(
            "  {name:14}{}",
            part["problem"].as_str().map_or_else(found, |problem| format!("unusable: {problem}"))
        ));
    }
    if !description["cache_bytes"].is_null() {
        lines.push(format!(
            "  {:14}{:7.2} GB  for each stream of the usual size; twice that with guidance",
            "cache",
            gigabytes(&description["cache_bytes"])
        ));
    }

    lines.extend(description.get("plan").map(plan).unwrap_or_default());
    [lines, all_options(description, runtime)].concat()
}

fn all_options(description: &Json, runtime: &Json) -> Vec<String> {
    let mut lines = Vec::new();
    let (schema, none) = (&supported(&description["schema"]), &Json::Null);
    for (title, own) in [("the runtime", runtime), ("loading", &schema["load"]), ("deriving", &schema["derive"])] {
        lines.extend(members(own).next().map(|_| format!("\nOptions of {title}")));
        lines.extend(options(own, none, ""));
    }
    for (name, task) in members(&schema["tasks"]) {
        lines.push(format!("\n{name} ({}): {}", plain(&task["kind"]), plain(&task["help"])));
        lines.extend(options(&task["options"], &description["defaults"][name], ""));
        lines.extend(members(&task["updates"]).next().map(|_| " its updates".into()));
        lines.extend(options(&task["updates"], none, ""));
    }
    lines
}

/// A family's schema, less the options and choices that it lists as `unsupported`.
fn supported(schema: &Json) -> Json {
    let mut kept = schema.clone();
    for entry in items(&schema["unsupported"]).filter_map(Json::as_str) {
        for place in ["/load", "/tasks/decoder/options"] {
            match entry.split_once('=') {
                Some((name, choice)) => {
                    let choices = kept.pointer_mut(&format!("{place}/{name}/choices")).and_then(Json::as_array_mut);
                    choices.into_iter().for_each(|choices| choices.retain(|known| known != choice));
                }
                None => drop(kept.pointer_mut(place).and_then(Json::as_object_mut).map(|all| all.remove(entry))),
            }
        }
    }
    kept
}

fn plan(plan: &Json) -> Vec<String> {
    let strategies = [
        ("release_encoders", "encoders are read for each use, and released"),
        ("tile_decoder", "the decoder works in tiles"),
        ("stream_layers", "layers are offloaded, and as many stay on the device as there is room for"),
    ];
    let taken: Vec<_> =
        strategies.iter().filter(|(name, _)| plan[name] == true).map(|(_, text)| format!("  {text}")).collect();
    let [peak, room] = ["peak_bytes", "available_bytes"].map(|name| gigabytes(&plan[name]));
    let verdict = if plan["fits"] == true { "" } else { ", so only a smaller request can fit" };
    let summary = format!(
        "\nPlan for a request of the usual size\n  it needs about {peak:.2} GB, of {room:.2} GB available{verdict}"
    );
    [vec![summary], if taken.is_empty() { vec!["  every part stays in memory".into()] } else { taken }].concat()
}

fn kind(spec: &Json) -> String {
    let choices: Vec<String> = items(&spec["choices"]).map(plain).collect();
    let [least, most] = ["min", "max"].map(|bound| spec.get(bound).map(plain).unwrap_or_default());
    match (choices.is_empty(), least.is_empty() && most.is_empty()) {
        (false, _) => choices.join("|"),
        (true, true) => plain(&spec["type"]),
        (true, false) => format!("{} {least}..{most}", plain(&spec["type"])),
    }
}

/// A line for each option. The fields of a map follow its line, indented.
fn options(schema: &Json, defaults: &Json, indent: &str) -> Vec<String> {
    let lines = |(name, spec): (&String, &Json)| {
        let default = [&defaults[name.as_str()], &spec["default"]]
            .into_iter()
            .find(|value| !value.is_null())
            .map(Json::to_string);
        let default = default
            .map(|text| if text.len() > LONGEST_DEFAULT { " = (see --json)".into() } else { format!(" = {text}") });
        let heading = format!("{indent}{name}: {}{}  ", kind(spec), default.unwrap_or_default());
        let role = spec["role"].as_str().map_or(String::new(), |role| format!(" (role: {role})"));
        let fields = options(&spec.get("items").unwrap_or(spec)["fields"], &Json::Null, &format!("{indent}  "));
        [vec![format!("  {heading:52}{}", plain(&spec["help"]) + &role)], fields].concat()
    };
    members(schema).flat_map(lines).collect()
}
