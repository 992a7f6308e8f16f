//! `rillet fetch`

use crate::console;
use crate::setup::{Flags, ModelWithOptionalFlag};
use anyhow::Result;
use serde_json::json;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelWithOptionalFlag,
    /// Print the model's path and the options of loading, with a path for each file, as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    flags: Flags,
}

pub fn run(Arguments { model, json, flags }: &Arguments) -> Result<()> {
    let plan = flags.locate(model.path())?;
    plan.fetch()?;
    let path = plan.path.to_string_lossy();
    console::print(&[if *json { format!("{:#}", json!({"path": path, "load": plan.load})) } else { path.into() }])
}
