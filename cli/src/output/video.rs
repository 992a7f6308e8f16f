//! Video files. They are encoded on a thread of their own.

use super::destination::ending;
use super::{Appender, Destination, mp4, tensors, y4m};
use crate::console::CONSOLE;
use crate::interrupt;
use anyhow::{Context, Result, anyhow, bail, ensure};
use rillet_rs::{Frames, Tensor, abi};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;

/// The encoder's queue holds about two blocks of a stream.
const QUEUED_FRAMES: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Container {
    Mp4,
    Y4m,
    Safetensors,
    StandardOutput,
}

#[derive(Clone, Copy)]
pub struct Format {
    pub width: usize,
    pub height: usize,
    pub fps: usize,
}

pub trait Encoder: Send {
    /// Adds one dense frame in the writer's pixel format.
    fn add(&mut self, frame: &[u8]) -> Result<()>;
    fn finish(self: Box<Self>, latents: &[Tensor]) -> Result<()>;
}

impl Container {
    pub fn of(path: &Path) -> Result<Self> {
        match ending(path).as_str() {
            _ if path == Path::new("-") => Ok(Self::StandardOutput),
            "mp4" => Ok(Self::Mp4),
            "y4m" => Ok(Self::Y4m),
            "safetensors" => Ok(Self::Safetensors),
            _ => bail!("the output {} must end in .mp4, .y4m or .safetensors, or be -", path.display()),
        }
    }
}

pub struct Writer {
    container: Container,
    destination: Destination,
    fps: usize,
    /// The frames' width and height. The encoder starts once they are known.
    size: Option<[usize; 2]>,
    sender: Option<SyncSender<Vec<u8>>>,
    thread: Option<JoinHandle<Result<Box<dyn Encoder>>>>,
    latents: Vec<Tensor>,
    queued: u64,
    /// The frames that are in an MP4 or a Y4M file, which plays however it ends.
    playable: Arc<AtomicU64>,
    wanted: u64,
    metadata: Option<String>,
}

impl Writer {
    /// Frames beyond `wanted` are dropped. Y4M has no place for `metadata`.
    pub fn new(
        container: Container,
        destination: Destination,
        fps: usize,
        wanted: Option<u64>,
        metadata: Option<String>,
    ) -> Self {
        Self {
            container,
            destination,
            fps,
            size: None,
            sender: None,
            thread: None,
            latents: Vec::new(),
            queued: 0,
            playable: Arc::default(),
            wanted: wanted.unwrap_or(u64::MAX),
            metadata,
        }
    }

    /// Starts the encoder. The first frames do this too, but a size that the format cannot hold is then refused late.
    pub fn start(&mut self, [width, height]: [usize; 2]) -> Result<()> {
        let (file, format) = (self.destination.file.try_clone()?, Format { width, height, fps: self.fps });
        let appender = |file| Appender::new(file, self.destination.is_own_file(), self.playable.clone());
        let mut encoder: Box<dyn Encoder> = match self.container {
            Container::Mp4 => Box::new(mp4::Mp4::new(appender(file), format, self.metadata.as_deref())?),
            Container::Safetensors => Box::new(tensors::Tensors::new(file, format, self.metadata.as_deref())?),
            Container::Y4m | Container::StandardOutput => Box::new(y4m::Y4m::new(appender(file), format)),
        };
        let (sender, receiver) = sync_channel::<Vec<u8>>(QUEUED_FRAMES);
        let thread =
            std::thread::spawn(move || receiver.iter().try_for_each(|frame| encoder.add(&frame)).map(|()| encoder));
        (self.size, self.sender, self.thread) = (Some([width, height]), Some(sender), Some(thread));
        Ok(())
    }

    pub fn size(&self) -> Option<[usize; 2]> {
        self.size
    }

    /// The frames that have been added, less those that were dropped.
    pub fn frames(&self) -> u64 {
        self.queued
    }

    pub fn pixel_format(&self) -> u32 {
        if self.container == Container::Safetensors { abi::FORMAT_RGB32F } else { abi::FORMAT_RGB8 }
    }

    /// Calls `read` only for a container that keeps latents.
    pub fn add_latents(&mut self, read: impl FnOnce() -> Result<Tensor>) -> Result<()> {
        self.latents.extend((self.container == Container::Safetensors).then(read).transpose()?);
        Ok(())
    }

    pub fn add_frames(&mut self, &Frames { bytes, width, height, count, .. }: &Frames) -> Result<()> {
        match self.size {
            None => self.start([width, height])?,
            Some([w, h]) => {
                ensure!([w, h] == [width, height], "the decoder gave frames of {width}x{height} for a video of {w}x{h}")
            }
        }
        if self.queued == 0 && self.container != Container::Safetensors {
            self.destination.expose()?;
        }
        for frame in bytes.chunks_exact(bytes.len() / count).take((self.wanted - self.queued) as usize) {
            if self.sender.as_ref().is_none_or(|sender| sender.send(frame.to_vec()).is_err()) {
                return self.join().map(drop);
            }
            self.queued += 1;
        }
        Ok(())
    }

    fn join(&mut self) -> Result<Box<dyn Encoder>> {
        self.sender = None;
        let outcome =
            self.thread.take().and_then(|thread| thread.join().ok()).unwrap_or(Err(anyhow!("the encoder stopped")));
        outcome.with_context(|| self.cannot_write())
    }

    fn cannot_write(&self) -> String {
        format!("cannot write {}", self.destination.path.display())
    }

    /// Writes the frames that are queued, and the file's end.
    fn close(&mut self) -> Result<()> {
        self.join()?.finish(&self.latents).with_context(|| self.cannot_write())
    }

    /// Gives how many frames the file has. If `work` failed or was interrupted, the frames so far still make a video.
    pub fn finish_after(mut self, work: Result<()>) -> Result<u64> {
        let is_playable = self.container != Container::Safetensors;
        let (error, frames) = match work {
            Ok(()) => match self.close() {
                Ok(()) => return self.destination.finish(|_| Ok(())).map(|()| self.queued),
                Err(error) => (error, self.playable.load(Ordering::SeqCst)),
            },
            Err(error) if is_playable => {
                // The work's error is the cause of any here.
                _ = self.close();
                (error, self.playable.load(Ordering::SeqCst))
            }
            Err(error) if interrupt::exit_code().is_some() && self.queued > 0 => {
                self.close()?;
                self.destination.expose()?;
                (error, self.queued)
            }
            Err(error) => (error, 0),
        };
        if frames > 0
            && let Some(path) = self.destination.keep_unfinished()
        {
            CONSOLE.say(&format!("{}: the first {frames} frames", path.display()));
        }
        Err(error)
    }
}
