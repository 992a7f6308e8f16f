//! `rillet info`

use crate::console::{self, gigabytes, items, members, plain};
use crate::setup::{Flags, ModelWithOptionalFlag, Session};
use anyhow::{Result, bail};
use rillet_rs::Rank;
use serde_json::Value as Json;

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
    arguments.flags.on_ranks(|rank| run_as(arguments, rank))
}

fn run_as(arguments: &Arguments, rank: &Rank) -> Result<()> {
    let session = Session::start(&arguments.flags, rank)?;
    session.refuse_other_settings()?;
    let description = session.open(arguments.model.path())?.describe()?;
    if arguments.json {
        console::print(&[format!("{description:#}")])?;
    } else {
        console::print(&report(&description, &session.device_name()?, &session.runtime_schema))?;
    }
    description["parts"]["network"]["problem"].as_str().map_or(Ok(()), |problem| bail!("{problem}"))
}

fn report(description: &Json, device: &str, runtime: &Json) -> Vec<String> {
    let facts = members(description).filter(|(_, value)| value.is_string() || value.is_number());
    let mut lines: Vec<String> = facts.map(|(name, value)| format!("{name:18}{}", plain(value))).collect();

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

    let (schema, none) = (&description["schema"], &Json::Null);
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

fn plan(plan: &Json) -> Vec<String> {
    let measures = [
        ("release_encoders", "encoders are read for each use, and released"),
        ("tile_decoder", "the decoder works in tiles"),
        ("stream_layers", "layers are streamed, and as many stay on the device as there is room for"),
    ];
    let taken: Vec<_> =
        measures.iter().filter(|(name, _)| plan[name] == true).map(|(_, text)| format!("  {text}")).collect();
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

/// The fields of a map follow it, further in.
fn options(schema: &Json, defaults: &Json, indent: &str) -> Vec<String> {
    let lines = |(name, spec): (&String, &Json)| {
        let default = [&defaults[name.as_str()], &spec["default"]]
            .into_iter()
            .find(|value| !value.is_null())
            .map(Json::to_string);
        let default = default
            .map(|text| if text.len() > LONGEST_DEFAULT { " = (see --json)".into() } else { format!(" = {text}") });
        let heading = format!("{indent}{name}: {}{}  ", kind(spec), default.unwrap_or_default());
        let fields = options(&spec.get("items").unwrap_or(spec)["fields"], &Json::Null, &format!("{indent}  "));
        [vec![format!("  {heading:52}{}", plain(&spec["help"]))], fields].concat()
    };
    members(schema).flat_map(lines).collect()
}
