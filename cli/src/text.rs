//! `rillet text`

use crate::console::CONSOLE;
use crate::request::{self, Request};
use anyhow::Result;
use rillet_rs::Rank;
use std::io::Write;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    request: request::Arguments,
    /// The most tokens to choose; BAGEL's last only ends the reply
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    arguments.request.flags.on_ranks(|rank| run_as(arguments, rank))
}

fn run_as(arguments: &Arguments, rank: &Rank) -> Result<()> {
    let mut request = Request::open(&arguments.request, rank, "text")?;
    request.set(["max_tokens", "max_new_tokens"], arguments.max_tokens);
    let (mut sampler, mut out) = (request.sampler(0)?, std::io::stdout());
    CONSOLE.clear();
    loop {
        let done = sampler.step()?.done;
        if rank.leads() {
            out.write_all(&[sampler.read("text")?.bytes(), if done { b"\n" } else { b"" }].concat())?;
            out.flush()?;
        }
        if done {
            return Ok(());
        }
    }
}
