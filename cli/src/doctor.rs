//! `rillet doctor`

use crate::check::{conformance_plugin, judge};
use crate::console::{self, gigabytes, items, plain};
use anyhow::{Result, anyhow, ensure};
use rayon::prelude::*;
use rillet_rs::Runtime;
use serde_json::{Value as Json, json};

/// The conformance plugin's operations that have long lists of cases, each with the number of shares that run side by side.
const LONG_OPERATIONS: [(&str, usize); 6] =
    [("matmul", 7), ("attention", 4), ("convolution", 2), ("add_norm", 2), ("experts", 2), ("int8_groups", 2)];
/// The others that every device has, slowest first.
const SHORT_OPERATIONS: [&str; 14] = [
    "winograd",
    "upsample",
    "attention_accuracy",
    "store",
    "copy",
    "int8_rotation",
    "fp8_layers",
    "fp8_weights",
    "int4_weights",
    "qk_norm_rope",
    "group_norm",
    "sampling",
    "gather",
    "arithmetic",
];

#[derive(clap::Args)]
pub struct Arguments {
    /// Print the whole report as JSON
    #[arg(long)]
    json: bool,
    /// Also check each operation against a plain version in f64, on this device; a GPU if one works unless given
    #[arg(long, value_name = "DEVICE", num_args = 0..=1, default_missing_value = "auto")]
    check: Option<String>,
}

/// Runs one of the conformance plugin's checks in bf16. Each has a runtime of its own, so that they compile side by side.
fn check(device: &Json, operation: &str, share: [usize; 2]) -> Result<()> {
    let runtime = Runtime::new(&json!({"device": device, "plugins": [conformance_plugin()?]}))?;
    let empty = tempfile::tempdir()?;
    judge(&runtime.load(empty.path(), &json!({"family": "conformance", "precision": "bf16"}))?, operation, share)
}

fn problem(outcome: Result<()>) -> Json {
    outcome.err().map(|error| format!("{error:#}")).into()
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let mut probe = rillet_rs::probe()?;
    for gpu in probe["gpus"].as_array_mut().into_iter().flatten() {
        // The shortest check shows that a kernel compiles, and gives the right result.
        gpu["problem"] = problem(match conformance_plugin() {
            Ok(_) => check(&gpu["device"], "arithmetic", [0, 1]),
            Err(_) => Runtime::new(&json!({"device": gpu["device"]})).map(drop).map_err(|error| anyhow!(error)),
        });
    }
    if let Some(device) = &arguments.check {
        let device = Runtime::new(&json!({"device": device}))?.describe()?["options"]["device"].take();
        let outcome = |(name, shares): (&str, usize)| {
            let all =
                (0..shares).into_par_iter().with_max_len(1).try_for_each(|share| check(&device, name, [share, shares]));
            json!({"name": name, "problem": problem(all)})
        };
        let operations = LONG_OPERATIONS.into_par_iter().chain(SHORT_OPERATIONS.map(|name| (name, 1)));
        probe["checks"] = operations.with_max_len(1).map(outcome).collect::<Vec<_>>().into();
        probe["checked_device"] = device;
    }
    console::print(&if arguments.json { vec![format!("{probe:#}")] } else { report(&probe) })?;
    let failed = items(&probe["checks"]).filter(|check| !check["problem"].is_null()).count();
    ensure!(
        failed == 0,
        "{failed} of the {} checks failed; please send this report to rillet's bug tracker",
        items(&probe["checks"]).count()
    );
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
    let found =
        |library: &Json| format!("{:8} {}", library["version"].as_str().unwrap_or("?"), plain(&library["path"]));
    lines.extend(items(&probe["libraries"]).map(|library| line(&library["name"], library, found(library))));

    lines.push("\nPlugins".into());
    for plugin in items(&probe["plugins"]) {
        let families = items(&plugin["families"]).map(|name| format!("family {}", plain(name)));
        let offers: Vec<_> = families
            .chain(items(&plugin["attention_backends"]).map(|name| format!("attention {}", plain(name))))
            .collect();
        lines.push(line(&plugin["path"], plugin, offers.join(", ")));
    }

    lines.extend(probe["checked_device"].as_str().map(|device| format!("\nOperations on {device}, in bf16")));
    lines.extend(items(&probe["checks"]).map(|check| match check["problem"].as_str() {
        None => format!("  ok       {}", plain(&check["name"])),
        Some(problem) => format!("  FAILED   {}: {problem}", plain(&check["name"])),
    }));
    lines
}
