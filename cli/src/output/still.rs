//! Files of one picture.

use super::Destination;
use super::destination::ending;
use anyhow::{Context, Result, bail};
use image::codecs::{jpeg::JpegEncoder, png::PngEncoder};
use image::{ExtendedColorType::Rgb8, ImageEncoder};
use rillet_rs::{Pictures, Tensor, abi};
use std::io::Write;
use std::path::Path;

const JPEG_QUALITY: u8 = 95;

#[derive(Clone, Copy, PartialEq)]
pub enum Still {
    Png,
    Jpeg,
    /// f32 `image`, `[3, height, width]`, and `latents`.
    Safetensors,
}

impl Still {
    pub fn of(path: &Path) -> Result<Self> {
        match ending(path).as_str() {
            "png" => Ok(Self::Png),
            "jpg" | "jpeg" => Ok(Self::Jpeg),
            "safetensors" => Ok(Self::Safetensors),
            _ => bail!("the output {} must end in .png, .jpg or .safetensors", path.display()),
        }
    }

    pub fn pixel_format(self) -> u32 {
        if self == Self::Safetensors { abi::FORMAT_RGB32F } else { abi::FORMAT_RGB8 }
    }

    fn encode(self, picture: Option<&Pictures>, latents: Tensor) -> Result<Vec<u8>> {
        if self == Self::Safetensors {
            let image = picture.map(|picture| {
                Tensor::floats(&[3, picture.height, picture.width], picture.planar().rows(0..1).values().to_vec())
            });
            let tensors =
                image.map(|image| ("image".to_owned(), image)).into_iter().chain([("latents".to_owned(), latents)]);
            return Ok(rillet_rs::serialize_tensors(&tensors.collect())?);
        }
        let (Pictures { bytes, width, height, .. }, mut file) =
            (picture.context("the decoder gave no picture")?, Vec::new());
        let (bytes, width, height) = (&bytes[..3 * width * height], *width as u32, *height as u32);
        match self {
            Self::Png => PngEncoder::new(&mut file).write_image(bytes, width, height, Rgb8)?,
            _ => JpegEncoder::new_with_quality(&mut file, JPEG_QUALITY).write_image(bytes, width, height, Rgb8)?,
        }
        Ok(file)
    }

    pub fn write(self, destination: Destination, picture: Option<&Pictures>, latents: Tensor) -> Result<()> {
        destination.finish(|mut file| Ok(file.write_all(&self.encode(picture, latents)?)?))
    }
}
