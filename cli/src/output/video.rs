//! Video files. They are encoded on a thread of their own.

use super::destination::ending;
use super::{Destination, mp4, tensors, y4m};
use crate::console::CONSOLE;
use crate::interrupt;
use anyhow::{Context, Result, anyhow, bail};
use rillet_rs::{Pictures, Tensor, abi};
use std::path::Path;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;

/// About two blocks.
const QUEUED_PICTURES: usize = 64;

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
    /// One dense picture in the writer's pixel format.
    fn add(&mut self, picture: &[u8]) -> Result<()>;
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
    pictures: Option<SyncSender<Vec<u8>>>,
    thread: Option<JoinHandle<Result<Box<dyn Encoder>>>>,
    latents: Vec<Tensor>,
    written: u64,
    wanted: u64,
}

impl Writer {
    /// Pictures beyond `wanted` are dropped.
    pub fn start(container: Container, destination: Destination, format: Format, wanted: Option<u64>) -> Result<Self> {
        let file = destination.file.try_clone()?;
        let mut encoder: Box<dyn Encoder> = match container {
            Container::Mp4 => Box::new(mp4::Mp4::new(file, format)?),
            Container::Safetensors => Box::new(tensors::Tensors::new(file, format)?),
            Container::Y4m | Container::StandardOutput => Box::new(y4m::Y4m::new(file, format)?),
        };
        let (sender, receiver) = sync_channel::<Vec<u8>>(QUEUED_PICTURES);
        let thread =
            std::thread::spawn(move || receiver.iter().try_for_each(|picture| encoder.add(&picture)).map(|()| encoder));
        let wanted = wanted.unwrap_or(u64::MAX);
        Ok(Self {
            container,
            destination,
            pictures: Some(sender),
            thread: Some(thread),
            latents: Vec::new(),
            written: 0,
            wanted,
        })
    }

    pub fn pixel_format(&self) -> u32 {
        if self.container == Container::Safetensors { abi::FORMAT_RGB32F } else { abi::FORMAT_RGB8 }
    }

    /// They are read only for a container that keeps them.
    pub fn add_latents(&mut self, read: impl FnOnce() -> Result<Tensor>) -> Result<()> {
        self.latents.extend((self.container == Container::Safetensors).then(read).transpose()?);
        Ok(())
    }

    pub fn add_pictures(&mut self, pictures: &Pictures) -> Result<()> {
        for picture in pictures
            .bytes
            .chunks_exact(pictures.bytes.len() / pictures.count)
            .take((self.wanted - self.written) as usize)
        {
            if self.pictures.as_ref().is_none_or(|sender| sender.send(picture.to_vec()).is_err()) {
                return self.join().map(drop);
            }
            self.written += 1;
        }
        Ok(())
    }

    fn join(&mut self) -> Result<Box<dyn Encoder>> {
        self.pictures = None;
        let outcome =
            self.thread.take().and_then(|thread| thread.join().ok()).unwrap_or(Err(anyhow!("the encoder stopped")));
        outcome.with_context(|| format!("cannot write {}", self.destination.path.display()))
    }

    /// Gives how many pictures the file has. If `work` was interrupted, the pictures so far still make a video.
    pub fn finish_after(mut self, work: Result<()>) -> Result<u64> {
        let Err(error) = work else { return self.finish() };
        if interrupt::exit_code().is_some() && self.written > 0 {
            self.destination.spare_existing();
            let path = self.destination.path.clone();
            CONSOLE.say(&format!("{}: the first {} pictures", path.display(), self.finish()?));
        }
        Err(error)
    }

    fn finish(mut self) -> Result<u64> {
        let encoder = self.join()?;
        self.destination.finish(|_| encoder.finish(&self.latents)).map(|()| self.written)
    }
}
