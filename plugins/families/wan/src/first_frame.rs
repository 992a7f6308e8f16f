//! Image-to-video: sizes, crops and scales the first frame's image as the publishers do.

use crate::inputs::check_pixels;
use rillet_nn::{Filter, RgbImage};
use rillet_sdk::{Context, Dtype, Result, Tensor, bail, ensure};

/// The longest side that a request may ask for.
const LONGEST_SIDE: f64 = 16384.0;

/// Which publisher's filter scales the image. With either, the image covers the video's size and is cropped to its
/// centre.
#[derive(Clone, Copy)]
pub enum ResizeFilter {
    /// Bilinear and antialiased.
    LongLive,
    /// Lanczos.
    Wan,
}

/// The height and width of bytes `[H, W, C]` or floats `[3, H, W]`.
pub fn size_of(image: &Tensor) -> Result<[usize; 2]> {
    match (image.dtype(), image.shape()) {
        (Dtype::U8, _) => RgbImage::size_of(image),
        (dtype, [3, height @ 1..=65535, width @ 1..=65535]) if dtype.is_float() => Ok([*height, *width]),
        _ => bail!(
            InvalidArgument,
            "`image` is {image:?}; it must be bytes of [height, width, 1 to 4], or floats of [3, height, width]"
        ),
    }
}

/// The size in multiples of `unit` that has about this `area` and is closest to the image's shape.
pub fn size_like([height, width]: [usize; 2], area: usize, unit: usize) -> [usize; 2] {
    let area = area as f64;
    // Beyond this ratio the short side would be under one unit, or the long one too long.
    let widest = (area / (unit * unit) as f64).min(LONGEST_SIDE * LONGEST_SIDE / area).max(1.0);
    let ratio = (width as f64 / height as f64).clamp(widest.recip(), widest);
    let snap = |side: f64| (side as usize / unit).max(1) * unit;
    let (wide, tall) = (snap((area * ratio).sqrt()), snap((area / ratio).sqrt()));
    let (width_first, height_first) = ([snap(area / wide as f64), wide], [tall, snap(area / tall as f64)]);
    let distortion = |[height, width]: [usize; 2]| (ratio * height as f64 / width as f64).ln().abs();
    let closer = if distortion(width_first) < distortion(height_first) { width_first } else { height_first };
    closer.map(|side| side.min(LONGEST_SIDE as usize))
}

/// The 14B image-to-video models' rule: each side of the image's shape at this `area` is rounded down to a multiple of `unit`.
pub fn size_within([height, width]: [usize; 2], area: usize, unit: usize) -> [usize; 2] {
    let ratio = height as f64 / width as f64;
    // Without the small term, rounding would turn 480 into 464.
    [ratio, ratio.recip()]
        .map(|ratio| (((area as f64 * ratio).sqrt().min(LONGEST_SIDE) + 1e-6) as usize / unit).max(1) * unit)
}

/// The size in multiples of `unit` that is closest to the image's shape, with `side` along `axis`.
pub fn size_with_side(image: [usize; 2], axis: usize, side: usize, unit: usize) -> [usize; 2] {
    let other = (side as f64 * image[1 - axis] as f64 / image[axis] as f64).min(LONGEST_SIDE);
    let other = ((other / unit as f64).round() as usize).max(1) * unit;
    if axis == 0 { [side, other] } else { [other, side] }
}

/// Returns floats `[1, 3, height, width]` from -1 to 1. Floats are taken as they are. Bytes are composited over white,
/// cropped and scaled.
pub fn prepare(context: &Context, image: &Tensor, size: [usize; 2], style: ResizeFilter) -> Result<Tensor> {
    let [height, width] = size_of(image)?;
    if image.dtype() != Dtype::U8 {
        ensure!(
            [height, width] == size,
            InvalidArgument,
            "`image` is {image:?}; as floats it must be {}x{}",
            size[1],
            size[0]
        );
        let video = image.split(0, 3);
        return check_pixels(context, "image", &video).map(|()| video);
    }
    Ok(fitted(RgbImage::read(context, image)?, size, style)?.floats()?.permute(&[2, 0, 1]).split(0, 3))
}

fn fitted(image: RgbImage, size: [usize; 2], style: ResizeFilter) -> Result<RgbImage> {
    let filter = match style {
        ResizeFilter::LongLive => Filter::Triangle,
        ResizeFilter::Wan => Filter::Lanczos,
    };
    // Cropping first bounds the work for an image of an extreme shape.
    let (axes, whole) = ([0, 1], image.size);
    let scale = axes.map(|axis| size[axis] as f64 / whole[axis] as f64).into_iter().fold(0.0, f64::max);
    let kept = axes.map(|axis| ((size[axis] as f64 / scale).round() as usize).clamp(1, whole[axis]));
    image.cropped(axes.map(|axis| (whole[axis] - kept[axis]) / 2), kept)?.resized(size, filter)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn picks_a_size_of_the_images_shape() {
        let pick = |size| size_like(size, 704 * 1280, 32);
        assert_eq!([pick([704, 1280]), pick([1280, 704]), pick([1104, 832])], [[704, 1280], [1280, 704], [1088, 800]]);
        assert_eq!([pick([1, 65535]), pick([65535, 1])], [[32, 16384], [16384, 32]]);
        let within = [[1080, 1920], [50, 50], [480, 832]].map(|size| size_within(size, 480 * 832, 16));
        assert_eq!(within, [[464, 832], [624, 624], [480, 832]]);
        assert_eq!([0, 1].map(|axis| size_with_side([300, 200], axis, 96, 32)), [[96, 64], [160, 96]]);
    }
}
