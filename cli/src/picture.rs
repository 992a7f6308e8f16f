//! Reading a picture from a file.

use anyhow::{Context, Result, ensure};
use image::{DynamicImage, ImageDecoder, ImageReader};
use rillet_base::MOST_PIXELS;
use rillet_rs::{Data, Tensor};
use std::path::Path;

/// Bytes `[height, width, 4]`, turned as the camera was held.
pub fn read(path: &Path) -> Result<Tensor> {
    let decode = || -> Result<DynamicImage> {
        let mut decoder = ImageReader::open(path)?.with_guessed_format()?.into_decoder()?;
        let (width, height) = decoder.dimensions();
        ensure!(
            u64::from(width) * u64::from(height) <= MOST_PIXELS as u64,
            "it is {width}x{height}, and the most is {MOST_PIXELS} pixels"
        );
        let orientation = decoder.orientation()?;
        let mut picture = DynamicImage::from_decoder(decoder)?;
        picture.apply_orientation(orientation);
        Ok(picture)
    };
    let picture = decode()
        .with_context(|| format!("cannot read {} as a PNG, JPEG or WebP picture", path.display()))?
        .into_rgba8();
    Ok(Tensor::new(&[picture.height() as usize, picture.width() as usize, 4], Data::U8(picture.into_raw())))
}

#[cfg(test)]
mod tests {
    use image::codecs::jpeg::JpegEncoder;
    use image::{ExtendedColorType, ImageBuffer, ImageEncoder, Luma};

    #[test]
    fn turns_photos_and_scales_deep_greys() {
        let folder = tempfile::tempdir().unwrap();
        let [photo, deep] = ["photo.jpg", "deep.png"].map(|name| folder.path().join(name));
        let mut encoder = JpegEncoder::new(std::fs::File::create(&photo).unwrap());
        let orientation_6 = b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0";
        encoder.set_exif_metadata(orientation_6.to_vec()).unwrap();
        encoder.write_image(&[0; 24 * 16], 24, 16, ExtendedColorType::L8).unwrap();
        assert_eq!(super::read(&photo).unwrap().shape(), [24, 16, 4]);
        ImageBuffer::from_pixel(1, 1, Luma([0x8080u16])).save(&deep).unwrap();
        assert_eq!(super::read(&deep).unwrap().bytes(), [128, 128, 128, 255]);
    }
}
