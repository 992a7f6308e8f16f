//! `rillet text`

use crate::console::CONSOLE;
use crate::setup::Session;
use crate::task::Task;
use crate::{prompt, summary};
use anyhow::Result;
use rillet_rs::Rank;
use std::io::Write;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    shared: prompt::Arguments,
    /// The most tokens in the reply; the model's usual limit unless given
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    arguments.shared.on_ranks(|rank| run_as(arguments, rank))
}

fn run_as(Arguments { shared, max_tokens }: &Arguments, rank: &Rank) -> Result<()> {
    let (images, session) = (shared.read_images()?, Session::start(&shared.flags, rank)?);
    let model = session.open(&shared.model)?;
    let description = model.describe()?;
    let mut request = shared.request(Task::need(&description, "text")?)?;
    request.set_role("--max-tokens", "max_tokens", *max_tokens)?;
    request.add_remaining_settings(&session.settings);
    session.announce_device(&shared.flags)?;
    let (mut sampler, mut out) = (model.sampler("text", &prompt::with_images(&request, &images)?)?, std::io::stdout());
    summary::announce(&description, &sampler.describe()?);
    CONSOLE.clear();
    loop {
        let done = sampler.step()?.done;
        if rank.leads() {
            out.write_all(&[sampler.read("text")?.bytes(), if done { b"\n" } else { b"" }].concat())?;
            out.flush()?;
        }
        if done {
            break;
        }
    }
    if sampler.describe()?["finish_reason"] == "length" {
        CONSOLE.say("warning: the reply was cut at its limit of tokens; raise --max-tokens");
    }
    Ok(())
}
