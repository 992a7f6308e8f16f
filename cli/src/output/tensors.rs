//! Safetensors with f32 `video`, `[frames, 3, height, width]`, and `latents`. The video can outgrow memory, so it is
//! written as it comes, and the header afterwards.

use super::{Encoder, Format, metadata};
use anyhow::Result;
use rillet_rs::Tensor;
use serde_json::{Value as Json, json};
use std::fs::File;
use std::io::{Seek, Write};

/// The room for all of the header but its metadata.
const TENSOR_HEADER_BYTES: usize = 504;

pub struct Tensors {
    file: File,
    format: Format,
    frames: usize,
    metadata: Json,
    header_bytes: usize,
}

impl Tensors {
    pub fn new(mut file: File, format: Format, record: Option<&str>) -> Result<Self> {
        let mut metadata = json!({"fps": format.fps.to_string()});
        record.inspect(|record| metadata[metadata::KEY] = (*record).into());
        let header_bytes = TENSOR_HEADER_BYTES + metadata.to_string().len().next_multiple_of(8);
        file.write_all(&vec![0; 8 + header_bytes])?;
        Ok(Self { file, format, frames: 0, metadata, header_bytes })
    }
}

impl Encoder for Tensors {
    fn add(&mut self, frame: &[u8]) -> Result<()> {
        let values = frame.as_chunks::<4>().0;
        let planes: Vec<[u8; 4]> = (0..3).flat_map(|colour| values.iter().skip(colour).step_by(3).copied()).collect();
        self.frames += 1;
        Ok(self.file.write_all(planes.as_flattened())?)
    }

    fn finish(mut self: Box<Self>, latents: &[Tensor]) -> Result<()> {
        let (shape, latents) = ([self.frames, 3, self.format.height, self.format.width], Tensor::try_join(latents)?);
        let middle = size_of::<f32>() * shape.iter().product::<usize>();
        let header = json!({
            "__metadata__": self.metadata,
            "video": {"dtype": "F32", "shape": shape, "data_offsets": [0, middle]},
            "latents": {"dtype": "F32", "shape": latents.shape(), "data_offsets": [middle, middle + latents.bytes().len()]},
        });
        self.file.write_all(latents.bytes())?;
        self.file.rewind()?;
        let mut header = header.to_string().into_bytes();
        header.resize(self.header_bytes, b' ');
        self.file.write_all(&(self.header_bytes as u64).to_le_bytes())?;
        Ok(self.file.write_all(&header)?)
    }
}
