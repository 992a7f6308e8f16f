//! A video file or pipe: Y4M, or anything that FFmpeg reads.

use super::ffmpeg::Ffmpeg;
use super::y4m::{MAGIC, Y4m};
use crate::{input, platform};
use anyhow::{Context, Result, anyhow, ensure};
use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::Path;

pub struct VideoFile {
    /// How an error begins.
    failure: String,
    y4m: Y4m,
    ffmpeg: Option<Ffmpeg>,
    /// Whether the current frame is the first, which was read to check the file.
    is_ahead: bool,
}

impl VideoFile {
    /// Whether `path` can be read only once.
    pub fn is_pipe(path: &Path) -> bool {
        path == Path::new("-")
            || platform::is_named_pipe(path)
            || path.metadata().is_ok_and(|file| !file.is_file() && !file.is_dir())
    }

    /// `-` is standard input.
    pub fn open(path: &Path) -> Result<Self> {
        let is_standard_input = path == Path::new("-");
        let name = if is_standard_input { "on standard input".into() } else { path.display().to_string() };
        let failure = format!("cannot read the video {name}");
        let open = || {
            let mut bytes: Box<dyn Read + Send> =
                if is_standard_input { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
            let mut start = Vec::new();
            bytes.by_ref().take(MAGIC.len() as u64).read_to_end(&mut start)?;
            ensure!(!start.is_empty(), "it is empty");
            let (is_y4m, bytes) = (start == MAGIC, Cursor::new(start).chain(bytes));
            if is_y4m {
                return Ok((Y4m::start(bytes, false)?, None));
            }
            let is_piped = Self::is_pipe(path) || input::is_private_copy(path);
            let (mut ffmpeg, converted) = if is_piped { Ffmpeg::on_pipe(bytes) } else { Ffmpeg::on_file(path) }?;
            let y4m = Y4m::start(converted, true).map_err(|error| match ffmpeg.finish() {
                Ok(()) => error,
                Err(failure) if is_piped => {
                    anyhow!("{error}; {failure}; an MP4 may need to be a file, and not a pipe")
                }
                Err(failure) => anyhow!("{error}; {failure}"),
            })?;
            Ok((y4m, Some(ffmpeg)))
        };
        let (y4m, ffmpeg) = open().with_context(|| failure.clone())?;
        Ok(Self { failure, y4m, ffmpeg, is_ahead: true })
    }

    /// Goes to the next frame. At the video's end it returns false, and the last frame stays.
    pub fn advance(&mut self) -> Result<bool> {
        if std::mem::take(&mut self.is_ahead) {
            return Ok(true);
        }
        let outcome = match (self.y4m.advance(), &mut self.ffmpeg) {
            (ended @ (Ok(false) | Err(_)), Some(ffmpeg)) => ffmpeg.finish().and(ended),
            (outcome, _) => outcome,
        };
        outcome.with_context(|| self.failure.clone())
    }

    /// The current frame, as RGB bytes.
    pub fn frame(&self) -> &[u8] {
        &self.y4m.frame
    }

    /// The frames' width and height, in square pixels.
    pub fn size(&self) -> [usize; 2] {
        [self.y4m.frame.width(), self.y4m.frame.height()].map(|side| side as usize)
    }

    /// Frames a second, to the nearest whole number, if the file states them.
    pub fn frame_rate(&self) -> Option<usize> {
        self.y4m.frame_rate()
    }
}
