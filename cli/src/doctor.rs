//! `rillet doctor`

use crate::console::{self, gigabytes, items, plain};
use anyhow::{Result, ensure};
use rillet_rs::Runtime;
use serde_json::{Value as Json, json};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print the whole report as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let mut probe = rillet_rs::probe()?;
    for gpu in probe["gpus"].as_array_mut().into_iter().flatten() {
        gpu["problem"] = Runtime::new(&json!({"device": gpu["device"]})).err().map(|error| error.message).into();
    }
    console::print(&if arguments.json { vec![format!("{probe:#}")] } else { report(&probe) })?;
    ensure!(
        console::members(&probe["families"]).next().is_some(),
        "no family was found; put the plugins in {}/rillet",
        plain(&probe["folder"])
    );
    Ok(())
}

fn line(name: &Json, entry: &Json, detail: String) -> String {
    format!(
        "  {:10} {}",
        plain(name),
        entry["problem"].as_str().map_or(detail, |problem| format!("unusable: {problem}"))
    )
}

fn report(probe: &Json) -> Vec<String> {
    let mut lines = vec![format!("rillet {} in {}", plain(&probe["version"]), plain(&probe["folder"]))];
    lines.push(format!(
        "Compiled kernels are kept under {}",
        probe["cache_folder"].as_str().unwrap_or("no folder; set RILLET_CACHE_DIR")
    ));

    lines.push("\nDevices".into());
    lines.push(line(
        &json!("cpu"),
        &Json::Null,
        format!("{} threads", std::thread::available_parallelism().map_or(1, usize::from)),
    ));
    let card = |gpu: &Json| {
        format!(
            "{}, sm_{}, {:.0} GB, {}",
            plain(&gpu["name"]),
            gpu["compute_capability"],
            gigabytes(&gpu["memory_bytes"]),
            plain(&gpu["uuid"])
        )
    };
    lines.extend(items(&probe["gpus"]).map(|gpu| line(&gpu["device"], gpu, card(gpu))));
    lines.extend(
        probe["cuda_problem"].as_str().map(|problem| line(&json!("cuda"), &json!({"problem": problem}), String::new())),
    );

    lines.push("\nCUDA libraries".into());
    lines.extend(items(&probe["libraries"]).map(|library| line(&library["name"], library, plain(&library["path"]))));

    lines.push("\nPlugins".into());
    for plugin in items(&probe["plugins"]) {
        let families = items(&plugin["families"]).map(|name| format!("family {}", plain(name)));
        let offers: Vec<_> = families
            .chain(items(&plugin["attention_backends"]).map(|name| format!("attention {}", plain(name))))
            .collect();
        lines.push(line(&plugin["path"], plugin, offers.join(", ")));
    }
    lines
}
