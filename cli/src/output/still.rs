//! Files of one image.

use super::destination::ending;
use super::{Destination, metadata};
use anyhow::{Context, Result, bail};
use image::codecs::jpeg::JpegEncoder;
use image::{ExtendedColorType::Rgb8, ImageEncoder};
use rillet_rs::{Frames, Tensor, abi};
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

/// One decoded frame, in the file's pixel format.
pub struct Image {
    bytes: Vec<u8>,
    pub width: usize,
    pub height: usize,
}

impl Image {
    pub fn first_of(&Frames { bytes, width, height, count, .. }: &Frames) -> Self {
        Self { bytes: bytes[..bytes.len() / count].to_vec(), width, height }
    }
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

    /// Only safetensors keeps `latents`.
    pub fn encode(self, image: Option<&Image>, latents: Option<Tensor>, record: Option<&str>) -> Result<Vec<u8>> {
        if self == Self::Safetensors {
            let planar = image.map(|Image { bytes, width, height }| {
                let values = bytes.as_chunks().0;
                let planes = (0..3).flat_map(|colour| values.iter().skip(colour).step_by(3));
                Tensor::floats(&[3, *height, *width], planes.copied().map(f32::from_ne_bytes).collect())
            });
            let named = [("image", planar), ("latents", latents)];
            let tensors = named.into_iter().filter_map(|(name, tensor)| Some((name.to_owned(), tensor?))).collect();
            return Ok(rillet_rs::serialize_tensors(&tensors, record.map(|record| (metadata::KEY, record)))?);
        }
        let (Image { bytes, width, height }, mut file) = (image.context("the decoder gave no image")?, Vec::new());
        let (width, height) = (*width as u32, *height as u32);
        if self == Self::Jpeg {
            JpegEncoder::new_with_quality(&mut file, JPEG_QUALITY).write_image(bytes, width, height, Rgb8)?;
            record.inspect(|record| metadata::add_to_jpeg(&mut file, record));
            return Ok(file);
        }
        let mut encoder = png::Encoder::new(&mut file, width, height);
        encoder.set_color(png::ColorType::Rgb);
        encoder.set_compression(png::Compression::Fast);
        record.map_or(Ok(()), |record| encoder.add_itxt_chunk(metadata::KEY.into(), record.into()))?;
        let mut writer = encoder.write_header()?;
        writer.write_image_data(bytes).and_then(|()| writer.finish())?;
        Ok(file)
    }

    pub fn write(
        self,
        destination: Destination,
        image: Option<&Image>,
        latents: Option<Tensor>,
        record: Option<&str>,
    ) -> Result<()> {
        destination.finish(|mut file| Ok(file.write_all(&self.encode(image, latents, record)?)?))
    }
}
