//! `rillet check-plugin`

mod backend;
mod cache;
mod decoder;
mod encoder;
mod family;
mod interface;
mod sampler;

use crate::console::{self, items, plain};
pub use backend::{CHOICES, judge};

use anyhow::{Context, Result, bail, ensure};
use rillet_rs::{Runtime, Settings, abi};
use serde_json::{Value as Json, json};
use std::path::{Path, PathBuf};

/// Where a build and an installed tree have the plugin that makes attention requests.
const CONFORMANCE_FOLDERS: [&str; 2] = ["", "rillet/tools"];

#[derive(clap::Args)]
pub struct Arguments {
    /// The plugin's shared library
    file: PathBuf,
    /// For a family: one of its models, the smaller the better
    #[arg(short, long)]
    model: Option<PathBuf>,
    /// cpu or cuda[:N]; a GPU if one works unless given
    #[arg(long)]
    device: Option<String>,
    /// An option for loading, and for each task or cache append that has it; the value is JSON or a bare string
    #[arg(long, value_name = "NAME=VALUE")]
    set: Vec<String>,
}

#[derive(Default)]
struct Report {
    passed: usize,
    failed: usize,
    /// Whether any of the plugin's code was checked, and not just its schema.
    has_run: bool,
}

impl Report {
    fn record(&mut self, check: &str, outcome: Result<()>) -> Result<()> {
        *if outcome.is_ok() { &mut self.passed } else { &mut self.failed } += 1;
        console::print(&[
            outcome.map_or_else(|fault| format!("FAILED   {check}: {fault:#}"), |()| format!("ok       {check}"))
        ])
    }

    /// Records a check of an optional entry, which is skipped if the plugin does not support it.
    fn record_optional(&mut self, check: &str, outcome: Result<()>) -> Result<()> {
        match outcome.as_ref().err().and_then(|error| error.downcast_ref::<rillet_rs::Error>()) {
            Some(error) if error.code == abi::ERROR_UNSUPPORTED => self.skip(check, &error.message),
            _ => self.record(check, outcome),
        }
    }

    fn count(&self) -> usize {
        self.passed + self.failed
    }

    fn skip(&self, check: &str, reason: &str) -> Result<()> {
        console::print(&[format!("skipped  {check}: {reason}")])
    }
}

pub fn conformance_plugin() -> Result<PathBuf> {
    let folder = plain(&rillet_rs::probe_plugins()?["folder"]);
    let places = CONFORMANCE_FOLDERS.map(|place| Path::new(place).join(libloading::library_filename("conformance")));
    let found = places.iter().map(|path| Path::new(&folder).join(path)).find(|path| path.exists());
    found.with_context(|| format!("{folder} has no {}", places[1].display()))
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let file = arguments.file.to_str().context("the plugin's path is not UTF-8")?;
    let description = Runtime::new(&json!({"device": arguments.device, "plugins": [file]}))?.describe()?;
    let (offers, device) = (&description["plugins"][0], plain(&description["options"]["device"]));
    let (settings, mut report) = (Settings::parse(&arguments.set)?, Report::default());
    console::print(&[format!("{file} on {device}")])?;

    let families: Vec<&Json> = items(&offers["families"]).collect();
    match (&arguments.model, families.first()) {
        (Some(model), Some(_)) => family::check(file, &device, model, &families, &settings, &mut report)?,
        (Some(_), None) => bail!("the plugin has no family, so it takes no model"),
        (None, Some(name)) => bail!("the family {} needs a model to be checked with; give one with -m", plain(name)),
        (None, None) => {}
    }
    if let Some(name) = settings.unused().next() {
        bail!("`{name}` is not an option of loading, or of any task");
    }
    let before = report.count();
    for name in items(&offers["attention_backends"]) {
        backend::check(file, &device, &plain(name), &mut report)?;
    }
    let Report { passed, failed, has_run } = report;
    ensure!(failed == 0, "{failed} of {} checks failed", passed + failed);
    ensure!(has_run || passed > before, "nothing could be checked on {device}");
    console::print(&[format!("all {passed} checks passed")])
}
