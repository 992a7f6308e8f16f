//! The file of `--save-state` and `--resume`, which Python's `Video` shares. `docs/state.md` describes it.

use super::shots::Shots;
use crate::input;
use crate::output::Destination;
use anyhow::{Context, Result, ensure};
use rillet_rs::{Decoder, Frames, Model, Sampler};
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

const FORMAT: u32 = 1;
const HEADER: &str = "video.json";

/// What a video's state has beside its sampler and its decoder.
#[derive(Deserialize, Serialize)]
pub struct Header {
    format: u32,
    /// The frames that the video was still to get, if it had a length.
    pub frames_left: Option<u64>,
    /// Whether the sampler has taken its last step.
    #[serde(default)]
    pub is_sampled: bool,
    #[serde(default)]
    pub shots: Shots,
    /// Frames that were decoded and not yet given to the caller, whose bytes are the entry `waiting`.
    waiting: Option<Waiting>,
}

#[derive(Deserialize, Serialize)]
struct Waiting {
    format: String,
    shape: [usize; 4],
}

pub struct Resumed {
    pub header: Header,
    pub sampler: Sampler,
    pub decoder: Decoder,
    waiting: Vec<u8>,
}

pub fn save(
    destination: Destination,
    sampler: &Sampler,
    decoder: &Decoder,
    frames_left: Option<u64>,
    shots: Shots,
) -> Result<()> {
    destination.finish(|file| {
        let header = Header { format: FORMAT, frames_left, is_sampled: false, shots, waiting: None };
        let mut archive = ZipWriter::new(file);
        let mut add = |name: &str, bytes: Vec<u8>| {
            archive.start_file(
                name,
                SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true),
            )?;
            anyhow::Ok(archive.write_all(&bytes)?)
        };
        add(HEADER, serde_json::to_vec(&header)?)?;
        add("sampler", sampler.to_bytes()?)?;
        add("decoder", decoder.to_bytes()?)?;
        Ok(archive.finish().map(drop)?)
    })
}

impl Resumed {
    pub fn load(path: &Path, model: &Model, decoder_model: &Model) -> Result<Self> {
        let load = || {
            let file = File::open(input::file(path)?)?;
            let length = file.metadata()?.len();
            let mut archive = ZipArchive::new(file).context("it is not a video's state, or it is cut short")?;
            let mut read = |name: &str| {
                let mut entry = archive.by_name(name).with_context(|| format!("it has no usable `{name}`"))?;
                ensure!(entry.size() <= length, "`{name}` is larger than the file");
                let mut bytes = rillet_base::try_filled(0, entry.size() as usize)?;
                // The checksum is compared once the end has been read.
                entry.read_exact(&mut bytes).and_then(|()| entry.read(&mut [0])).context("it is damaged")?;
                Ok(bytes)
            };
            let header: serde_json::Value = serde_json::from_slice(&read(HEADER)?)?;
            ensure!(header["format"] == FORMAT, "it has the format {}, which needs a later rillet", header["format"]);
            let header: Header = serde_json::from_value(header)?;
            let waiting = header.waiting.as_ref().map_or(Ok(Vec::new()), |_| read("waiting"))?;
            let sampler = Sampler::from_bytes(model, &read("sampler")?)?;
            Ok(Self { header, sampler, decoder: Decoder::from_bytes(decoder_model, &read("decoder")?)?, waiting })
        };
        load().with_context(|| format!("cannot resume from {}", path.display()))
    }

    /// The frames that were waiting, which must be in the output's `abi::FORMAT_*`.
    pub fn waiting_frames(&self, pixel_format: u32) -> Result<Option<Frames<'_>>> {
        let Some(Waiting { format, shape: shape @ [count, height, width, 3] }) = &self.header.waiting else {
            ensure!(self.header.waiting.is_none(), "the state has frames with alpha, which only Python can resume");
            return Ok(None);
        };
        let (wanted, value_bytes) =
            if pixel_format == rillet_rs::abi::FORMAT_RGB8 { ("rgb8", 1) } else { ("rgb32f", 4) };
        ensure!(format == wanted, "the state has frames in {format}, and this output takes {wanted}");
        let bytes = shape.iter().try_fold(value_bytes, |product: usize, side| product.checked_mul(*side));
        ensure!(
            bytes == Some(self.waiting.len()) && !self.waiting.is_empty(),
            "the state's waiting frames are damaged"
        );
        Ok(Some(Frames { bytes: &self.waiting, width: *width, height: *height, first: 0, count: *count }))
    }
}
