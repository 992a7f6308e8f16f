//! `rillet text`

use crate::console::CONSOLE;
use crate::setup::Session;
use crate::task::Task;
use crate::video_input::WholeVideo;
use crate::{input, prompt, summary};
use anyhow::Result;
use rillet_rs::Rank;
use std::io::Write;
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    shared: prompt::Arguments,
    /// A video to ask about: Y4M, or any format if ffmpeg is installed; - reads standard input
    #[arg(long, value_name = "FILE")]
    video: Option<PathBuf>,
    /// The most tokens in the reply; the model's usual limit unless given
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    arguments.shared.on_ranks(arguments.video.as_ref(), |rank| run_as(arguments, rank))
}

fn run_as(Arguments { shared, video, max_tokens }: &Arguments, rank: &Rank) -> Result<()> {
    let (images, session) = (shared.read_images()?, Session::start(&shared.flags, rank)?);
    let model = session.open(&shared.model)?;
    let description = model.describe()?;
    let mut request = shared.request(Task::need(&description, "text")?)?;
    request.set_role("--max-tokens", "max_tokens", *max_tokens)?;
    request.add_remaining_settings(&session.settings);
    video.iter().try_for_each(|_| request.task.need_option("--video", "video"))?;
    let video = video.as_ref().map(|path| WholeVideo::read(&input::file(path)?)).transpose()?;
    video.iter().for_each(|video| video.set_fps(&mut request.options));
    let options =
        video.into_iter().try_fold(prompt::with_images(&request, &images)?, |all, video| video.add_to(all))?;
    session.announce_device(&shared.flags)?;
    let (mut sampler, mut out) = (model.sampler("text", &options)?, std::io::stdout());
    drop(options);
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
