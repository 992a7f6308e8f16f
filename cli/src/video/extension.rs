//! `--extend`: a stream that goes on from the last frames of a video file.

use crate::console::items;
use crate::input;
use crate::output::Writer;
use crate::task::Task;
use crate::video_input::VideoFile;
use anyhow::{Context, Result, ensure};
use image::imageops::FilterType;
use image::{DynamicImage, RgbImage};
use rillet_rs::{Data, Frames, Model, Options, Tensor, abi};
use serde_json::{Value as Json, json};
use std::collections::VecDeque;
use std::path::{Path, PathBuf};

pub struct Extension {
    path: PathBuf,
    size: [usize; 2],
    pub fps: Option<usize>,
    /// The file's length, and how many of its last frames the stream starts from.
    pub frames: u64,
    pub context_frames: u64,
    /// The option `initial_latents`.
    pub latents: Tensor,
}

/// The file's current frame, scaled to cover `size` and cropped.
fn frame_of(file: &VideoFile, size @ [width, height]: [usize; 2]) -> Vec<u8> {
    let ([own_width, own_height], bytes) = (file.size(), file.frame().to_vec());
    if file.size() == size {
        return bytes;
    }
    let frame = RgbImage::from_raw(own_width as u32, own_height as u32, bytes).expect("a frame has its size");
    DynamicImage::from(frame).resize_to_fill(width as u32, height as u32, FilterType::CatmullRom).into_bytes()
}

impl Extension {
    /// Encodes the end of the file, for a stream with these options. If they have no size, they get the file's.
    pub fn read(path: &Path, model: &Model, task: Task, options: &mut Json) -> Result<Self> {
        task.need_option("--extend", "initial_latents")?;
        Task::need(task.model, "encode_video").context("--extend cannot be used")?;
        let source = input::file(path)?;
        let mut file = VideoFile::open(&source)?;
        if options["width"].is_null() && options["height"].is_null() {
            [options["width"], options["height"]] = file.size().map(Json::from);
        }
        let stream = model.sampler(task.name, &Options::new(options)?);
        let stream = stream.context("the video's size, or else --size, must suit the model")?.describe()?;
        let size = ["width", "height"].map(|side| stream[side].as_u64().unwrap_or(0) as usize);
        let lengths: Vec<u64> = items(&stream["initial_frames"]).filter_map(Json::as_u64).collect();
        let (&least, &most) =
            lengths.first().zip(lengths.last()).context("the stream does not describe its `initial_frames`")?;

        let (mut last, mut frames) = (VecDeque::new(), 0);
        while file.advance()? {
            if last.len() as u64 == most {
                last.pop_front();
            }
            rillet_base::check_host_memory(3 * size[0] * size[1])?;
            last.push_back(frame_of(&file, size));
            frames += 1;
        }
        ensure!(frames >= least, "{} has {frames} frames, and this model needs {least} to go on from", path.display());
        let context_frames = lengths.into_iter().rfind(|length| *length <= frames).unwrap_or(least);
        let bytes = last.split_off(last.len() - context_frames as usize).into_iter().flatten().collect();
        let video = Tensor::new(&[context_frames as usize, size[1], size[0], 3], Data::U8(bytes));
        let latents =
            model.run("encode_video", &Options::new(&json!({}))?.with_tensor("video", video)?)?.tensor("latents")?;
        Ok(Self { path: source, size, fps: file.frame_rate(), frames, context_frames, latents })
    }

    /// Writes the file's own frames, which have not been through the VAE.
    pub fn copy_to(&self, writer: &mut Writer) -> Result<()> {
        let (mut file, [width, height]) = (VideoFile::open(&self.path)?, self.size);
        while file.advance()? {
            let mut bytes = frame_of(&file, self.size);
            if writer.pixel_format() == abi::FORMAT_RGB32F {
                bytes = bytes.iter().flat_map(|byte| (f32::from(*byte) / 127.5 - 1.0).to_ne_bytes()).collect();
            }
            writer.add_frames(&Frames { bytes: &bytes, width, height, first: 0, count: 1 })?;
        }
        Ok(())
    }
}
