//! A video that a task takes whole, as an option, and not a frame at a time.

use super::VideoFile;
use crate::task::Task;
use anyhow::{Context, Result, ensure};
use rillet_base::check_host_memory;
use rillet_rs::{Data, Options, Tensor};
use serde_json::Value as Json;
use std::path::Path;

/// About 20 seconds of 1920x1080 at 30 frames a second.
const MOST_BYTES: usize = 4 << 30;

pub struct WholeVideo {
    /// Bytes `[frames, height, width, 3]`.
    pub frames: Tensor,
    pub fps: Option<usize>,
}

impl WholeVideo {
    pub fn suits(task: Task) -> bool {
        task.has("video") && task.has("fps")
    }

    pub fn read(path: &Path) -> Result<Self> {
        let (mut file, mut bytes, mut count) = (VideoFile::open(path)?, Vec::new(), 0);
        while file.advance()? {
            ensure!(
                bytes.len() + file.frame().len() <= MOST_BYTES,
                "the frames of {} take more than {} GiB; cut the video, or scale it down",
                path.display(),
                MOST_BYTES >> 30
            );
            check_host_memory(file.frame().len())?;
            bytes.try_reserve(file.frame().len()).with_context(|| format!("no memory to read {}", path.display()))?;
            bytes.extend(file.frame());
            count += 1;
        }
        let [width, height] = file.size();
        Ok(Self { frames: Tensor::new(&[count, height, width, 3], Data::U8(bytes)), fps: file.frame_rate() })
    }

    /// Gives a request the file's frame rate, unless it has one.
    pub fn set_fps(&self, options: &mut Json) {
        if options["fps"].is_null() {
            options["fps"] = self.fps.into();
        }
    }

    pub fn add_to(self, options: Options) -> Result<Options> {
        self.add_as("video", options)
    }

    pub fn add_as(self, name: &str, options: Options) -> Result<Options> {
        Ok(options.with_tensor(name, self.frames)?)
    }

    /// With one channel: the mean of the three.
    pub fn into_mask(self) -> Self {
        let grey = |pixel: &[u8]| (pixel.iter().map(|byte| u16::from(*byte)).sum::<u16>() / 3) as u8;
        let (shape, bytes) = ([&self.frames.shape()[..3], &[1]].concat(), self.frames.bytes().chunks(3).map(grey));
        Self { frames: Tensor::new(&shape, Data::U8(bytes.collect())), fps: self.fps }
    }
}
