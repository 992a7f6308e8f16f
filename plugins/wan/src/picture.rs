//! Preparing a first picture as the publishers do.

use rillet_nn::{Filter, Picture};
use rillet_sdk::{Context, Dtype, Result, Tensor, bail, ensure};

/// How a picture is brought to the video's size.
#[derive(Clone, Copy, PartialEq)]
pub enum Fit {
    /// LongLive: stretched, bilinear and antialiased.
    Stretch,
    /// Wan: scaled with Lanczos until it covers, and cropped to the centre.
    Cover,
}

/// The height and width of bytes `[H, W, C]` or floats `[3, H, W]`.
pub fn size_of(image: &Tensor) -> Result<[usize; 2]> {
    match (image.dtype(), image.shape()) {
        (Dtype::U8, _) => Picture::size_of(image),
        (dtype, [3, height @ 1..=65535, width @ 1..=65535]) if dtype.is_float() => Ok([*height, *width]),
        _ => bail!(
            InvalidArgument,
            "`image` is {image:?}; it must be bytes of [height, width, 1 to 4], or floats of [3, height, width]"
        ),
    }
}

/// The size in multiples of `unit` that has about this `area` and is closest to the picture's shape.
pub fn size_like([height, width]: [usize; 2], area: usize, unit: usize) -> [usize; 2] {
    let (ratio, area) = (width as f64 / height as f64, area as f64);
    let snap = |side: f64| (side as usize / unit).max(1) * unit;
    let (wide, tall) = (snap((area * ratio).sqrt()), snap((area / ratio).sqrt()));
    let (width_first, height_first) = ([snap(area / wide as f64), wide], [tall, snap(area / tall as f64)]);
    let distortion = |[height, width]: [usize; 2]| (ratio * height as f64 / width as f64).ln().abs();
    if distortion(width_first) < distortion(height_first) { width_first } else { height_first }
}

/// Gives floats `[1, 3, height, width]` from -1 to 1. Floats are taken as they are; bytes are put over white and fitted.
pub fn prepare(context: &Context, image: &Tensor, size: [usize; 2], fit: Fit) -> Result<Tensor> {
    let [height, width] = size_of(image)?;
    if image.dtype() != Dtype::U8 {
        ensure!(
            [height, width] == size,
            InvalidArgument,
            "`image` is {image:?}; as floats it must be {}x{}",
            size[1],
            size[0]
        );
        return Ok(image.split(0, 3));
    }
    Ok(fitted(Picture::read(context, image)?, size, fit).floats().permute(&[2, 0, 1]).split(0, 3))
}

fn fitted(picture: Picture, size: [usize; 2], fit: Fit) -> Picture {
    if fit == Fit::Stretch {
        return picture.resized(size, Filter::Triangle);
    }
    // Cropping first bounds the work for a picture of an extreme shape.
    let (axes, whole) = ([0, 1], picture.size);
    let scale = axes.map(|axis| size[axis] as f64 / whole[axis] as f64).into_iter().fold(0.0, f64::max);
    let kept = axes.map(|axis| ((size[axis] as f64 / scale).round() as usize).clamp(1, whole[axis]));
    picture.cropped(axes.map(|axis| (whole[axis] - kept[axis]) / 2), kept).resized(size, Filter::Lanczos)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn picks_a_size_of_the_pictures_shape() {
        let pick = |size| size_like(size, 704 * 1280, 32);
        assert_eq!([pick([704, 1280]), pick([1280, 704]), pick([1104, 832])], [[704, 1280], [1280, 704], [1088, 800]]);
    }

    #[test]
    fn covering_crops_the_sides_and_stretching_keeps_them() {
        let bytes = (0..100 * 300).flat_map(|pixel| [if (100..200).contains(&(pixel % 300)) { 200 } else { 0 }; 3]);
        let picture = Picture { bytes: bytes.collect(), size: [100, 300] };
        assert_eq!(fitted(picture.clone(), [32, 32], Fit::Cover).bytes[..3], [200; 3]);
        let stretched = fitted(picture, [32, 32], Fit::Stretch).bytes;
        assert_eq!([stretched[0], stretched[3 * 16]], [0, 200]);
    }
}
