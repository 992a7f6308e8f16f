//! Uncompressed YUV 4:2:0, which players and encoders read from a pipe.

use super::{Encoder, Format};
use anyhow::Result;
use openh264::formats::{RgbSliceU8, YUVBuffer, YUVSource};
use rillet_rs::Tensor;
use std::fs::File;
use std::io::Write;

pub struct Y4m {
    file: File,
    planes: YUVBuffer,
}

impl Y4m {
    pub fn new(mut file: File, Format { width, height, fps }: Format) -> Result<Self> {
        file.write_all(
            format!("YUV4MPEG2 W{width} H{height} F{fps}:1 Ip A1:1 C420jpeg XCOLORRANGE=LIMITED\n").as_bytes(),
        )?;
        Ok(Self { file, planes: YUVBuffer::new(width, height) })
    }
}

impl Encoder for Y4m {
    fn add(&mut self, picture: &[u8]) -> Result<()> {
        self.planes.read_rgb8(RgbSliceU8::new(picture, self.planes.dimensions()));
        Ok([b"FRAME\n", self.planes.y(), self.planes.u(), self.planes.v()]
            .into_iter()
            .try_for_each(|part| self.file.write_all(part))?)
    }

    fn finish(self: Box<Self>, _latents: &[Tensor]) -> Result<()> {
        Ok(())
    }
}
