//! Safetensors with f32 `video`, `[frames, 3, height, width]`, and `latents`. The video can outgrow memory, so it is
//! written as it comes, and the header afterwards.

use super::{Encoder, Format};
use anyhow::Result;
use rillet_rs::Tensor;
use serde_json::json;
use std::fs::File;
use std::io::{Seek, Write};

const HEADER_BYTES: usize = 504;

pub struct Tensors {
    file: File,
    format: Format,
    frames: usize,
}

impl Tensors {
    pub fn new(mut file: File, format: Format) -> Result<Self> {
        file.write_all(&[0; 8 + HEADER_BYTES])?;
        Ok(Self { file, format, frames: 0 })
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
            "__metadata__": {"fps": self.format.fps.to_string()},
            "video": {"dtype": "F32", "shape": shape, "data_offsets": [0, middle]},
            "latents": {"dtype": "F32", "shape": latents.shape(), "data_offsets": [middle, middle + latents.bytes().len()]},
        });
        self.file.write_all(latents.bytes())?;
        self.file.rewind()?;
        self.file.write_all(&(HEADER_BYTES as u64).to_le_bytes())?;
        Ok(self.file.write_all(format!("{:HEADER_BYTES$}", header.to_string()).as_bytes())?)
    }
}
