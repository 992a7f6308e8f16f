//! The videos that `rillet video` gives a stream as its inputs. They are read a frame at a time, as the stream asks for them.

mod ffmpeg;
mod file;
mod whole;
mod y4m;

pub use file::VideoFile;
pub use whole::WholeVideo;

use anyhow::Result;
use rillet_rs::{Encoder, Model, Options, Pixels, Sampler, abi};
use serde_json::json;

/// Takes a stream's inputs from their files, through an encoder each.
pub struct Feeder {
    inputs: Vec<(VideoFile, Encoder)>,
    /// The frames that each file has given.
    frames: u64,
    /// Whether the shortest file has ended.
    has_ended: bool,
}

impl Feeder {
    /// Each file comes with its name in the stream's option `inputs`.
    pub fn new(model: &Model, sampler: &Sampler, files: Vec<(&str, VideoFile)>) -> Result<Self> {
        let stream = sampler.describe()?;
        let with_encoder = |(input, file)| {
            let options = json!({"inputs": [input], "width": stream["width"], "height": stream["height"]});
            Ok((file, model.encoder(&Options::new(&options)?)?))
        };
        Ok(Self { inputs: files.into_iter().map(with_encoder).collect::<Result<_>>()?, frames: 0, has_ended: false })
    }

    /// The video's length, once the shortest file has ended.
    pub fn length(&self) -> Option<u64> {
        self.has_ended.then_some(self.frames)
    }

    /// Gives the stream what its next block needs. The last frames are repeated to fill the last block. Returns false once the
    /// finished blocks cover the video.
    pub fn feed(&mut self, sampler: &mut Sampler) -> Result<bool> {
        if self.inputs.is_empty() {
            return Ok(true);
        }
        let stream = sampler.describe()?;
        let [needed, finished] = ["frames_needed", "finished_frames"].map(|name| stream[name].as_u64().unwrap_or(0));
        for _ in 0..needed {
            for (file, _) in &mut self.inputs {
                self.has_ended = self.has_ended || !file.advance()?;
            }
            self.frames += u64::from(!self.has_ended);
            if self.has_ended && self.frames <= finished {
                return Ok(false);
            }
            for (file, encoder) in &mut self.inputs {
                let [width, height] = file.size();
                encoder.push(&Pixels { bytes: file.frame(), format: abi::FORMAT_RGB8, width, height })?;
                encoder.feed(sampler)?;
            }
        }
        Ok(true)
    }
}
