//! `rillet live`

mod address;
mod audience;
mod compress;
mod playback;
mod server;
mod studio;

use crate::console::{CONSOLE, plain};
use crate::setup::{Flags, Session};
use crate::task::Task;
use crate::video::Sampling;
use crate::{image_file, summary};
use anyhow::{Context, Result, ensure};
use rillet_rs::Rank;
use serde_json::json;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};

pub use address::Address;
pub use server::serve;
pub use studio::Studio;

#[derive(clap::Args)]
pub struct Arguments {
    /// The model's folder, a weight file in it, or OWNER/NAME on the Hugging Face hub
    #[arg(short, long)]
    model: PathBuf,
    /// What to show first; - reads standard input; the page asks unless given
    #[arg(short, long, allow_hyphen_values = true)]
    prompt: Option<String>,
    /// A PNG, JPEG or WebP image to start from
    #[arg(long, value_name = "FILE")]
    image: Option<PathBuf>,
    #[command(flatten)]
    sampling: Sampling,
    /// Frames a second, for the video and its camera; the model's unless given
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=240))]
    fps: Option<u16>,
    /// The port on 127.0.0.1; 0 takes any that is free
    #[arg(long, default_value_t = 8470)]
    port: u16,
    #[command(flatten)]
    flags: Flags,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    ensure!(
        arguments.flags.ranks.is_none_or(|count| count == 1),
        "`rillet live` runs on one device, so it takes no --ranks"
    );
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, arguments.port))
        .with_context(|| format!("cannot listen on port {}; choose another with --port", arguments.port))?;
    arguments.flags.read_pipes(arguments.prompt.as_deref(), arguments.image.clone())?;
    let session = Session::start(&arguments.flags, &Rank::default())?;
    let studio = open(arguments, &session)?;
    CONSOLE.clear();
    CONSOLE.say(&format!("device: {}", session.device_name()?));
    let (socket, probe) = (listener.local_addr()?, rillet_rs::probe_plugins()?);
    let address = Address::new(socket.port(), probe["cache_folder"].as_str().map(Path::new))?;
    CONSOLE.say(&format!("open http://{socket}/{}/", address.secret));
    serve(listener, address, studio, std::future::pending())
}

fn open(arguments: &Arguments, session: &Session) -> Result<Studio> {
    let model = session.open(&arguments.model)?;
    let description = model.describe()?;
    let task = Task::video(&description).filter(|task| task.name == "stream").with_context(|| {
        format!("this {} model does not stream video; `rillet info` lists its tasks", plain(&description["family"]))
    })?;
    let mut request = arguments.sampling.request(task, arguments.prompt.as_deref())?;
    let player_options = json!({"fps": arguments.fps, "decoder": session.decoder_options(&description)});
    request.add_remaining_settings(&session.settings);
    if arguments.image.is_some() {
        task.need_option("--image", "image")?;
    }
    for name in ["pixel_frames", "prompts", "inputs"] {
        ensure!(
            request.options[name].is_null(),
            "`{name}` is for `rillet video`; this stream is endless, and steered from the page"
        );
    }
    let image = arguments.image.as_deref().map(image_file::read).transpose()?;
    let studio = Studio::new(model, request, image, player_options)?;
    summary::announce(&description, &studio.stream);
    Ok(studio)
}
