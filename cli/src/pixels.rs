//! `rillet pixels`, through which the Python package reads and writes media as the other commands do. Both directions are a
//! line of JSON, and then bytes of `[frames, height, width, channels]`.

use crate::image_file;
use crate::metadata::Recorder;
use crate::output::{Container, Destination, Image, Still, Writer, ending};
use crate::video_input::WholeVideo;
use anyhow::{Context, Result, ensure};
use rillet_rs::Frames;
use serde::Deserialize;
use serde_json::{Value as Json, json};
use std::io::{self, BufRead, Read, Write};
use std::path::{Path, PathBuf};

#[derive(clap::Subcommand)]
pub enum Command {
    ReadImage { file: PathBuf },
    ReadVideo { file: PathBuf },
    Write { file: PathBuf },
}

/// What comes before the RGB frames to write.
#[derive(Deserialize)]
struct Heading {
    width: usize,
    height: usize,
    /// None for an image.
    fps: Option<usize>,
    origin: Option<Origin>,
}

/// The arguments of [`Recorder::new`] and [`Recorder::record`].
#[derive(Deserialize)]
struct Origin {
    model: PathBuf,
    load: Json,
    description: Json,
    command: String,
    sampler: Json,
    given: Json,
    flags: Vec<String>,
}

/// Each frame follows this byte, and the last is followed by `END`. Without that, the writer has died or been interrupted.
const FRAME: u8 = b'f';
const END: u8 = b'.';

pub fn run(command: &Command) -> Result<()> {
    let (pixels, fps) = match command {
        Command::ReadImage { file } => (image_file::read(file)?, None),
        Command::ReadVideo { file } => WholeVideo::read(file).map(|video| (video.frames, video.fps))?,
        Command::Write { file } => return write(file, io::stdin().lock()),
    };
    let mut out = io::stdout().lock();
    writeln!(out, "{}", json!({"shape": pixels.shape(), "fps": fps}))?;
    Ok(out.write_all(pixels.bytes()).and_then(|()| out.flush())?)
}

/// The package generates nothing until the file has been opened.
fn ask_for_frames() -> io::Result<()> {
    writeln!(io::stdout())
}

fn write(path: &Path, mut input: impl BufRead) -> Result<()> {
    let mut line = String::new();
    input.read_line(&mut line)?;
    let Heading { width, height, fps, origin } = serde_json::from_str(&line).context("the heading is not valid")?;
    let endings = if fps.is_some() { &["mp4", "y4m"][..] } else { &["png", "jpg", "jpeg"] };
    ensure!(endings.contains(&ending(path).as_str()), "{} must end in .{}", path.display(), endings.join(" or ."));
    ensure!(
        (1..=rillet_base::MOST_PIXELS).contains(&width.saturating_mul(height)),
        "a frame cannot be {width}x{height}"
    );
    let metadata = origin.and_then(|Origin { model, load, description, command, sampler, given, flags }| {
        Recorder::new(&model, &load, &description, json!({})).record(&command, &sampler, &given, flags)
    });
    let (destination, mut bytes) = (Destination::create(path)?, rillet_base::try_filled(0, 3 * width * height)?);
    let mut next_frame = |bytes: &mut [u8]| -> Result<bool> {
        let mark = input.by_ref().bytes().next().transpose()?.filter(|mark| [FRAME, END].contains(mark));
        let has_frame = mark.context("the frames were cut short")? == FRAME;
        input.read_exact(if has_frame { bytes } else { &mut [] }).context("the frames were cut short")?;
        Ok(has_frame)
    };
    let Some(fps) = fps else {
        ask_for_frames()?;
        ensure!(next_frame(&mut bytes)?, "there is no image");
        let image = Image::first_of(&Frames { bytes: &bytes, width, height, first: 0, count: 1 });
        return Still::of(path)?.write(destination, Some(&image), None, metadata.as_deref());
    };
    ensure!((1..=1000).contains(&fps), "`fps` is {fps}, and must be from 1 to 1000");
    let mut writer = Writer::new(Container::of(path)?, destination, fps, None, metadata);
    writer.start([width, height])?;
    ask_for_frames()?;
    let mut copy = || {
        while next_frame(&mut bytes)? {
            writer.add_frames(&Frames { bytes: &bytes, width, height, first: 0, count: 1 })?;
        }
        Ok(())
    };
    let work = copy();
    writer.finish_after(work).map(drop)
}
