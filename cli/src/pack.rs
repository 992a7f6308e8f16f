//! `rillet pack`

use crate::console::{CONSOLE, items, plain};
use crate::setup::{Flags, ModelWithOptionalFlag, Session};
use anyhow::{Result, bail};
use rillet_rs::Rank;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelWithOptionalFlag,
    /// A new or empty folder
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    #[command(flatten)]
    flags: Flags,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    arguments.flags.on_ranks(|rank| run_as(arguments, rank))
}

fn run_as(Arguments { model, output, flags }: &Arguments, rank: &Rank) -> Result<()> {
    let session = Session::start(flags, rank)?;
    session.refuse_other_settings()?;
    session.refuse_setting("parts", "every usable part is packed")?;
    session.announce_device(flags)?;
    let plan = session.locate(model.path())?;
    let (description, mut parts) = (session.open_at(&plan)?.describe()?, Vec::new());
    for part in items(&description["schema"]["load"]["parts"]["items"]["choices"]) {
        match description["parts"][plain(part)]["problem"].as_str() {
            Some(problem) if part == "network" => bail!("{problem}"),
            Some(problem) => CONSOLE.say(&format!("warning: the packed model will have no {}: {problem}", plain(part))),
            None => parts.push(part.clone()),
        }
    }
    let mut options = plan.load;
    if !parts.is_empty() {
        options["parts"] = parts.into();
    }
    crate::interrupt::watch();
    session.runtime.pack(&plan.path, &options, output)?;
    CONSOLE.say(&format!("{}: packed", output.display()));
    Ok(())
}
