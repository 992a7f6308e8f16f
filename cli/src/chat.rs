//! `rillet chat`

use crate::console::CONSOLE;
use crate::conversation::{Part, SamplerArguments};
use crate::lockstep::{self, Leader};
use crate::seed::Seed;
use crate::setup::{Flags, Session};
use crate::task::{Request, Task};
use crate::{image_file, input};
use anyhow::{Context, Result, bail};
use rillet_rs::{Rank, Tensor};
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

const HELP: &str =
    "Type a message, or /image FILE, /undo, /reset or /quit. A \\ at the end of a line continues the message.";

#[derive(clap::Args)]
pub struct Arguments {
    /// The model's folder, a weight file in it, or OWNER/NAME on the Hugging Face hub
    #[arg(short, long)]
    model: PathBuf,
    /// The system prompt; the model's own unless given
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// A PNG, JPEG or WebP image that comes before the first message; may be repeated
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    /// The most tokens in each reply; the model's usual limit unless given
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Decides the sampled tokens: a number, or random
    #[arg(long, allow_negative_numbers = true)]
    seed: Option<Seed>,
    #[command(flatten)]
    flags: Flags,
}

/// Each reply is a request with the whole conversation, of which the prefix cache has the earlier turns.
struct Chat<'a> {
    leader: Leader,
    request: Request<'a>,
    parts: Vec<Part>,
    images: Vec<Tensor>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    anyhow::ensure!(
        !arguments.image.iter().any(|path| input::is_standard_input(path)),
        "standard input is for the messages, so give --image a file"
    );
    arguments.flags.on_ranks_reading(None, arguments.image.clone(), |rank| run_as(arguments, rank))
}

fn run_as(Arguments { model, system, image, max_tokens, seed, flags }: &Arguments, rank: &Rank) -> Result<()> {
    let images: Vec<Tensor> = image.iter().map(|path| image_file::read(path)).collect::<Result<_>>()?;
    let (links, session) = (rank.connect()?, Session::start(flags, rank)?);
    let model = session.open(model)?;
    let description = model.describe()?;
    let mut request = Task::need(&description, "text")?.request();
    request.set_role("--system", "system_prompt", system.as_deref())?;
    request.set_role("--max-tokens", "max_tokens", *max_tokens)?;
    request.set("--seed", "seed", seed.map(Seed::value).transpose()?)?;
    request.add_remaining_settings(&session.settings);
    for name in ["prompt", "items"] {
        session.refuse_setting(name, "type the messages")?;
    }
    if !rank.leads() {
        return lockstep::follow(&model, &links[0]);
    }
    session.announce_device(flags)?;
    let parts = (0..images.len()).map(Part::Image).collect();
    Chat { leader: Leader::new(model, links), request, parts, images }.converse()
}

/// The next message without its last line end, or none at the end of the input.
fn read_message(lines: &mut impl Iterator<Item = io::Result<String>>, is_interactive: bool) -> Result<Option<String>> {
    let mut message = String::new();
    loop {
        if is_interactive {
            write!(io::stderr(), "{} ", if message.is_empty() { ">" } else { "." })?;
        }
        let Some(line) = lines.next() else { return Ok(Some(message).filter(|text| !text.is_empty())) };
        let line = line.context("cannot read a message from standard input")?;
        let line = line.trim_start_matches('\u{feff}');
        match line.strip_suffix('\\') {
            Some(start) => message += &format!("{start}\n"),
            None => return Ok(Some(message + line)),
        }
    }
}

impl Chat<'_> {
    /// At a terminal a message that fails is dropped, and the conversation goes on. In a script it ends the program.
    fn converse(mut self) -> Result<()> {
        let is_interactive = io::stdin().is_terminal();
        if is_interactive {
            CONSOLE.say(HELP);
        }
        // A carriage return alone ends a line too.
        let mut lines = io::stdin().lines().flat_map(|line| match line {
            Ok(line) => line.split('\r').map(|line| Ok(line.to_owned())).collect(),
            Err(error) => vec![Err(error)],
        });
        while let Some(message) = read_message(&mut lines, is_interactive)?.filter(|message| message.trim() != "/quit")
        {
            match self.obey(message.trim()) {
                Err(error) if is_interactive && !lockstep::ends_the_ranks(&error) => {
                    CONSOLE.say(&format!("error: {error:#}"));
                }
                outcome => outcome?,
            }
        }
        Ok(())
    }

    fn obey(&mut self, message: &str) -> Result<()> {
        match message.split_once(char::is_whitespace).unwrap_or((message, "")) {
            ("", _) => {}
            ("/image", file @ ("" | "-")) => bail!("/image takes the name of a file, not `{file}`"),
            ("/image", file) => {
                // A terminal puts quotes around a file that is dropped on it.
                self.images.push(image_file::read(Path::new(file.trim().trim_matches(['"', '\''])))?);
                self.parts.push(Part::Image(self.images.len() - 1));
            }
            ("/reset", "") => self.truncate(0),
            ("/undo", "") => {
                let earlier = &self.parts[..self.parts.len().saturating_sub(1)];
                self.truncate(
                    earlier.iter().rposition(|part| matches!(part, Part::Assistant(_))).map_or(0, |last| last + 1),
                );
            }
            (word, _) if word.strip_prefix('/').is_some_and(|name| name.chars().all(char::is_alphabetic)) => {
                bail!("`{message}` is no command. {HELP}")
            }
            _ => self.reply_to(message)?,
        }
        Ok(())
    }

    fn truncate(&mut self, parts: usize) {
        self.parts.truncate(parts);
        self.images.truncate(self.parts.iter().filter(|part| matches!(part, Part::Image(_))).count());
    }

    fn reply_to(&mut self, message: &str) -> Result<()> {
        let parts = [&self.parts[..], &[Part::User(message.into())]].concat();
        let mut shared = self.leader.create(&SamplerArguments::new(&self.request, &parts, self.images[..].into())?)?;
        let (mut reply, mut is_done, mut out) = (String::new(), false, io::stdout());
        CONSOLE.clear();
        while !is_done {
            is_done = self.leader.step(vec![&mut shared])?.remove(0)?.done;
            let piece = String::from_utf8_lossy(shared.sampler.read("text")?.bytes()).into_owned();
            write!(out, "{piece}{}", if is_done { "\n" } else { "" }).and_then(|()| out.flush())?;
            reply += &piece;
        }
        if shared.sampler.describe()?["finish_reason"] == "length" {
            CONSOLE.say("warning: the reply was cut at its limit of tokens; raise --max-tokens");
        }
        self.parts = [parts, vec![Part::Assistant(reply)]].concat();
        Ok(())
    }
}
