//! Reading an image from a file, as the sRGB image that a viewer shows.

use crate::input;
use anyhow::{Context, Result, bail, ensure};
use image::metadata::Orientation;
use image::{DynamicImage, GrayImage, ImageDecoder, ImageFormat, ImageReader, RgbImage, RgbaImage};
use moxcms::{ColorProfile, DataColorSpace, Layout, TransformOptions};
use rillet_base::{MOST_PIXELS, check_host_memory};
use rillet_rs::{Data, Tensor};
use std::io::{BufRead, Cursor, Seek};
use std::path::{Path, PathBuf};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::{colorspace::ColorSpace, options::DecoderOptions};

/// The memory for a pixel at the peak of decoding: a 16-bit RGBA image, and its 8-bit copy.
const MOST_BYTES_A_PIXEL: usize = 12;

/// An image as its file stores it.
struct Stored {
    /// CMYK takes the four channels of RGBA, with 255 for full ink.
    pixels: DynamicImage,
    profile: Option<ColorProfile>,
    orientation: Option<Orientation>,
}

/// Reads an image as bytes `[height, width, 4]` in sRGB, turned as the camera was held.
pub fn read(path: &Path) -> Result<Tensor> {
    let source = input::file(path)?;
    let read = || decode(ImageReader::open(&source)?, MOST_PIXELS);
    read().with_context(|| format!("cannot read {} as a PNG, JPEG or WebP image", path.display()))
}

/// As [`read`], for a file in memory, which is refused before it is decoded if it has more than `most_pixels`.
pub fn from_bytes(file: &[u8], most_pixels: usize) -> Result<Tensor> {
    decode(ImageReader::new(Cursor::new(file)), most_pixels)
}

/// Reads images of one size as bytes `[images, height, width, 4]`. `paths` is not empty.
pub fn read_all(paths: &[PathBuf]) -> Result<Tensor> {
    let images: Vec<Tensor> = paths.iter().map(|path| read(path)).collect::<Result<_>>()?;
    if let Some(odd) = images.iter().position(|image| image.shape() != images[0].shape()) {
        bail!("{} and {} differ in size; pad them to one size", paths[0].display(), paths[odd].display());
    }
    let bytes: Vec<&[u8]> = images.iter().map(Tensor::bytes).collect();
    check_host_memory(bytes.len() * bytes[0].len())?;
    Ok(Tensor::new(&[&[images.len()], images[0].shape()].concat(), Data::U8(bytes.concat())))
}

fn decode(reader: ImageReader<impl BufRead + Seek>, most_pixels: usize) -> Result<Tensor> {
    let reader = reader.with_guessed_format()?;
    let Stored { pixels, profile, orientation } = match reader.format() {
        Some(ImageFormat::Jpeg) => decode_jpeg(reader.into_inner(), most_pixels)?,
        _ => decode_other(reader.into_decoder()?, most_pixels)?,
    };
    let mut image = match profile {
        Some(profile) => to_srgb(pixels, &profile).context("its ICC profile cannot be applied")?.into(),
        None => pixels,
    };
    image.apply_orientation(orientation.unwrap_or(Orientation::NoTransforms));
    Ok(Tensor::new(&[image.height() as usize, image.width() as usize, 4], Data::U8(image.into_rgba8().into_raw())))
}

fn check_size(width: usize, height: usize, most_pixels: usize) -> Result<()> {
    let pixels = width.saturating_mul(height);
    ensure!(pixels <= most_pixels, "it is {width}x{height}, and the most is {most_pixels} pixels");
    Ok(check_host_memory(pixels * MOST_BYTES_A_PIXEL)?)
}

/// Viewers pass over a profile for other channels than the image has, which an editor leaves behind when it converts one.
fn profile_for(bytes: Option<Vec<u8>>, channels: DataColorSpace) -> Result<Option<ColorProfile>> {
    let profile = bytes.map(|bytes| ColorProfile::new_from_slice(&bytes)).transpose();
    Ok(profile.context("its ICC profile is damaged")?.filter(|profile| profile.color_space == channels))
}

fn decode_other(mut decoder: impl ImageDecoder, most_pixels: usize) -> Result<Stored> {
    let (width, height) = decoder.dimensions();
    check_size(width as usize, height as usize, most_pixels)?;
    let channels = if decoder.color_type().has_color() { DataColorSpace::Rgb } else { DataColorSpace::Gray };
    let (profile, orientation) = (profile_for(decoder.icc_profile()?, channels)?, Some(decoder.orientation()?));
    Ok(Stored { pixels: DynamicImage::from_decoder(decoder)?, profile, orientation })
}

/// The `image` crate runs this decoder leniently, which fills a truncated image with grey, and gives no CMYK for a profile to work on.
fn decode_jpeg(file: impl BufRead + Seek, most_pixels: usize) -> Result<Stored> {
    let any_size = DecoderOptions::default().set_max_width(usize::MAX).set_max_height(usize::MAX);
    let mut decoder = JpegDecoder::new_with_options(file, any_size.set_strict_mode(false));
    // Stray bytes between headers are common and harmless, so only the pixels are read strictly.
    decoder.decode_headers()?;
    let (width, height) = decoder.dimensions().context("it has no size")?;
    check_size(width, height, most_pixels)?;
    let channels = match decoder.input_colorspace() {
        Some(ColorSpace::Luma) => DataColorSpace::Gray,
        Some(ColorSpace::CMYK | ColorSpace::YCCK) => DataColorSpace::Cmyk,
        _ => DataColorSpace::Rgb,
    };
    let profile = profile_for(decoder.icc_profile(), channels)?;
    let output = match profile.as_ref().map(|profile| profile.color_space) {
        Some(DataColorSpace::Gray) => ColorSpace::Luma,
        Some(DataColorSpace::Cmyk) => ColorSpace::CMYK,
        _ => ColorSpace::RGB,
    };
    decoder.set_options(any_size.set_strict_mode(true).jpeg_set_out_colorspace(output));
    let (samples, width, height) = (decoder.decode().context("it is damaged")?, width as u32, height as u32);
    let pixels = match output {
        ColorSpace::Luma => GrayImage::from_raw(width, height, samples).map(DynamicImage::from),
        // JPEG stores 0 for full ink.
        ColorSpace::CMYK => {
            RgbaImage::from_raw(width, height, samples.into_iter().map(|ink| !ink).collect()).map(DynamicImage::from)
        }
        _ => RgbImage::from_raw(width, height, samples).map(DynamicImage::from),
    };
    let orientation = decoder.exif().and_then(|exif| Orientation::from_exif_chunk(exif));
    Ok(Stored { pixels: pixels.context("it has too few pixels")?, profile, orientation })
}

fn to_srgb(pixels: DynamicImage, profile: &ColorProfile) -> Result<RgbaImage> {
    let (width, height) = (pixels.width(), pixels.height());
    let (layout, samples) = match profile.color_space {
        DataColorSpace::Gray => (Layout::GrayAlpha, pixels.into_luma_alpha8().into_raw()),
        DataColorSpace::Rgb | DataColorSpace::Cmyk => (Layout::Rgba, pixels.into_rgba8().into_raw()),
        other => bail!("it is for {other:?}"),
    };
    let mut image = RgbaImage::new(width, height);
    profile
        .create_transform_8bit(layout, &ColorProfile::new_srgb(), Layout::Rgba, TransformOptions::default())?
        .transform(&samples, &mut image)?;
    Ok(image)
}

#[cfg(test)]
mod tests {
    use image::codecs::{jpeg::JpegEncoder, png::PngEncoder};
    use image::{ExtendedColorType, ImageBuffer, ImageEncoder, Luma};
    use moxcms::ColorProfile;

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

    /// Writes one flat colour as a JPEG or a PNG with a profile, and reads it back.
    fn seen(name: &str, colour: &[u8], profile: ColorProfile) -> Vec<u8> {
        fn write(mut encoder: impl ImageEncoder, colour: &[u8], profile: ColorProfile) {
            let kind = [ExtendedColorType::L8, ExtendedColorType::Rgb8, ExtendedColorType::Rgba8][colour.len() / 2];
            encoder.set_icc_profile(profile.encode().unwrap()).unwrap();
            encoder.write_image(&colour.repeat(64), 8, 8, kind).unwrap();
        }
        let folder = tempfile::tempdir().unwrap();
        let file = std::fs::File::create(folder.path().join(name)).unwrap();
        match name {
            "a.png" => write(PngEncoder::new(file), colour, profile),
            _ => write(JpegEncoder::new_with_quality(file, 100), colour, profile),
        }
        super::read(&folder.path().join(name)).unwrap().bytes()[..4].to_vec()
    }

    /// The values follow from Adobe RGB's primaries and gamma, and from sRGB's curve.
    #[test]
    fn a_profile_is_converted_to_srgb() {
        let (adobe, linear_grey) = (ColorProfile::new_adobe_rgb, || ColorProfile::new_gray_with_gamma(1.0));
        for (found, expected) in [
            (seen("a.jpg", &[200, 60, 60], adobe()), [231, 57, 57, 255]),
            (seen("a.png", &[200, 60, 60, 99], adobe()), [231, 57, 57, 99]),
            (seen("a.png", &[200, 60, 60], ColorProfile::new_srgb()), [200, 60, 60, 255]),
            (seen("a.jpg", &[128], linear_grey()), [188, 188, 188, 255]),
        ] {
            assert!(found.iter().zip(expected).all(|(found, expected)| found.abs_diff(expected) <= 2), "{found:?}");
        }
    }
}
