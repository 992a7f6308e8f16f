//! H.264 in MP4, which browsers play. One encoder cannot keep up with the GPU, so each second of video is a group of pictures
//! with a thread of its own. Another thread writes each frame as soon as those before it are written.

use super::fragments::Fragments;
use super::h264::{Group, Sample};
use super::{Appender, Encoder, Format, yuv};
use anyhow::{Result, anyhow, ensure};
use rillet_rs::Tensor;
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};
use std::thread::{self, JoinHandle};

const LARGEST: [usize; 2] = [3840, 2160];
const SMALLEST_SIDE: usize = 16;
const MOST_THREADS: usize = 6;

/// The frames of one group, as they are encoded.
type Samples = Receiver<Result<Sample>>;

pub struct Mp4 {
    format: Format,
    /// Sends frames to the encoder of the latest group.
    frames: Option<Sender<Vec<u8>>>,
    /// Sends each group to the writer. The channel's capacity bounds the groups in progress.
    groups: Option<SyncSender<Samples>>,
    writer: Option<JoinHandle<Result<()>>>,
    added: usize,
}

fn start_group(format: Format) -> (Sender<Vec<u8>>, Samples) {
    let ((frames, waiting), (encoded, samples)) = (channel(), channel());
    thread::spawn(move || match Group::new(format) {
        // Sending fails once the writer has, and the writer tells why.
        Ok(mut group) => _ = waiting.iter().try_for_each(|planes| encoded.send(group.encode(planes)).map_err(drop)),
        Err(error) => _ = encoded.send(Err(error)),
    });
    (frames, samples)
}

impl Mp4 {
    pub fn new(file: Appender, format @ Format { width, height, .. }: Format, metadata: Option<&str>) -> Result<Self> {
        let fits = width.max(height) <= LARGEST[0] && (SMALLEST_SIDE..=LARGEST[1]).contains(&width.min(height));
        ensure!(fits, "MP4 holds sizes from 16x16 to {}x{}, not {width}x{height}; write .y4m", LARGEST[0], LARGEST[1]);
        ensure!(width.is_multiple_of(2) && height.is_multiple_of(2), "MP4 needs even sides, not {width}x{height}");
        let threads = thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
        let (groups, waiting) = sync_channel::<Samples>(threads - 1);
        let mut fragments = Fragments::new(file, format, metadata);
        let writer = thread::spawn(move || {
            waiting.iter().flatten().try_for_each(|sample| fragments.add(sample?))?;
            fragments.finish()
        });
        Ok(Self { format, frames: None, groups: Some(groups), writer: Some(writer), added: 0 })
    }

    /// Waits until every frame so far is written.
    fn close(&mut self) -> Result<()> {
        (self.frames, self.groups) = (None, None);
        self.writer.take().and_then(|writer| writer.join().ok()).unwrap_or(Err(anyhow!("the encoder stopped")))
    }
}

impl Encoder for Mp4 {
    fn add(&mut self, frame: &[u8]) -> Result<()> {
        if self.added.is_multiple_of(self.format.fps) {
            // The writer goes on to the next group only once this one is closed.
            self.frames = None;
            let (frames, samples) = start_group(self.format);
            self.frames = self.groups.as_ref().and_then(|groups| groups.send(samples).ok()).map(|()| frames);
        }
        self.added += 1;
        let planes = yuv::from_rgb(frame, self.format)?;
        match self.frames.as_ref().map(|frames| frames.send(planes)) {
            Some(Ok(())) => Ok(()),
            _ => self.close().and(Err(anyhow!("the encoder stopped"))),
        }
    }

    fn finish(mut self: Box<Self>, _latents: &[Tensor]) -> Result<()> {
        self.close()
    }
}
