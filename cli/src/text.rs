//! `rillet text`

use crate::console::CONSOLE;
use crate::request::{self, Request};
use crate::summary;
use anyhow::Result;
use rillet_rs::Rank;
use std::io::Write;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    request: request::Arguments,
    /// The most tokens in the reply; the model's usual limit unless given
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    arguments.request.on_ranks(|rank| run_as(arguments, rank))
}

fn run_as(arguments: &Arguments, rank: &Rank) -> Result<()> {
    let mut request = Request::open(&arguments.request, rank, "text")?;
    request.set(["max_tokens", "max_new_tokens"], arguments.max_tokens);
    let (mut sampler, mut out) = (request.sampler(0)?, std::io::stdout());
    summary::announce(&request.description, &sampler.describe()?);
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
