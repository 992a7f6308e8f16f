//! Uncompressed YUV 4:2:0, which players and encoders read from a pipe.

use super::{Appender, Encoder, Format, yuv};
use anyhow::Result;
use rillet_rs::Tensor;

pub struct Y4m {
    file: Appender,
    format: Format,
}

impl Y4m {
    pub fn new(file: Appender, format: Format) -> Self {
        Self { file, format }
    }
}

impl Encoder for Y4m {
    fn add(&mut self, frame: &[u8]) -> Result<()> {
        let Format { width, height, fps } = self.format;
        let header = match self.file.length() {
            0 => format!("YUV4MPEG2 W{width} H{height} F{fps}:1 Ip A1:1 C420jpeg XCOLORRANGE=LIMITED\nFRAME\n"),
            _ => "FRAME\n".into(),
        };
        Ok(self.file.add_frame(&[header.as_bytes(), &yuv::from_rgb(frame, self.format)?])?)
    }

    fn finish(self: Box<Self>, _latents: &[Tensor]) -> Result<()> {
        Ok(())
    }
}
