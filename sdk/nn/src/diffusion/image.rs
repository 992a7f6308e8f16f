//! Images that callers give, as bytes on the host, and resizing that matches Pillow's.

use crate::llm::Fingerprint;
use rillet_sdk::{Context, Dtype, MOST_PIXELS, Result, Tensor, bail, try_collect, try_to_vec, try_with_capacity};
use std::borrow::Cow;
use std::f64::consts::PI;

/// Fixed-point weights have this many bits after the point.
const WEIGHT_BITS: u32 = 22;

/// An RGB image on the host. The caller decides its size, so running out of memory for a copy is an error, not an abort.
pub struct RgbImage {
    /// `[height, width, 3]`, dense.
    pub bytes: Vec<u8>,
    /// The height and the width.
    pub size: [usize; 2],
}

/// Pillow's resampling filters.
#[derive(Clone, Copy)]
pub enum Filter {
    /// Pillow's `BILINEAR`.
    Triangle,
    /// Pillow's `BICUBIC`.
    Bicubic,
    /// Pillow's `LANCZOS`.
    Lanczos,
}

impl Filter {
    fn support(self) -> f64 {
        match self {
            Self::Triangle => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn at(self, x: f64) -> f64 {
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (x * PI).sin() / (x * PI) };
        match (self, x.abs()) {
            (_, x) if x >= self.support() => 0.0,
            (Self::Triangle, x) => 1.0 - x,
            (Self::Bicubic, x) if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            (Self::Bicubic, x) => (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5,
            (Self::Lanczos, x) => sinc(x) * sinc(x / 3.0),
        }
    }

    /// For resizing an axis of length `from` to `to`: the first input that pixel `output` reads, and the weights of its
    /// inputs.
    pub fn taps(self, from: usize, to: usize, output: usize) -> (usize, Vec<f64>) {
        let ratio = from as f64 / to as f64;
        let (centre, filter_scale) = ((output as f64 + 0.5) * ratio, ratio.max(1.0));
        let taps = (centre - self.support() * filter_scale + 0.5) as usize
            ..from.min((centre + self.support() * filter_scale + 0.5) as usize);
        let weights: Vec<f64> =
            taps.clone().map(|tap| self.at((tap as f64 - centre + 0.5) * filter_scale.recip())).collect();
        let total: f64 = weights.iter().sum();
        (taps.start, weights.iter().map(|weight| weight / total).collect())
    }
}

/// Resizes the middle axis of `[any, from, inner]`.
fn resample(bytes: Cow<[u8]>, filter: Filter, from: usize, to: usize, inner: usize) -> Result<Cow<[u8]>> {
    if from == to {
        return Ok(bytes);
    }
    let mut resized = try_with_capacity((bytes.len() / from).saturating_mul(to))?;
    let fixed = |weights: Vec<f64>| {
        weights.iter().map(|weight| (weight * f64::from(1 << WEIGHT_BITS)).round() as i32).collect()
    };
    let outputs: Vec<(usize, Vec<i32>)> =
        (0..to).map(|output| filter.taps(from, to, output)).map(|(first, weights)| (first, fixed(weights))).collect();
    let mut sums = vec![0; inner];
    for (line, (first, weights)) in
        bytes.chunks(from * inner).flat_map(|line| outputs.iter().map(move |taps| (line, taps)))
    {
        sums.fill(1 << (WEIGHT_BITS - 1));
        for (tap, weight) in line[first * inner..].chunks(inner).zip(weights) {
            sums.iter_mut().zip(tap).for_each(|(sum, byte)| *sum += weight * i32::from(*byte));
        }
        resized.extend(sums.iter().map(|sum| (sum >> WEIGHT_BITS).clamp(0, 255) as u8));
    }
    Ok(resized.into())
}

impl RgbImage {
    /// Checks a caller's image, which is bytes `[H, W, C]`: grey or RGB, each with or without alpha. Returns its height
    /// and width.
    pub fn size_of(image: &Tensor) -> Result<[usize; 2]> {
        match (image.dtype(), image.shape()) {
            (Dtype::U8, [height @ 1..=65535, width @ 1..=65535, 1..=4]) if height * width <= MOST_PIXELS => {
                Ok([*height, *width])
            }
            _ => bail!(
                InvalidArgument,
                "`image` is {image:?}; it must be bytes of [height, width, 1 to 4], with sides up to 65535 and up to 2^28 pixels"
            ),
        }
    }

    /// Copies an image that [`Self::size_of`] accepts, with any strides, and composites it over white.
    pub fn read(context: &Context, image: &Tensor) -> Result<Self> {
        let (size, channels) = (Self::size_of(image)?, image.shape()[2]);
        let opaque = |pixel: &[u8]| {
            let alpha = if channels.is_multiple_of(2) { u32::from(pixel[channels - 1]) } else { 255 };
            let colour = if channels < 3 { [pixel[0]; 3] } else { [pixel[0], pixel[1], pixel[2]] };
            colour.map(|value| ((u32::from(value) * alpha + 255 * (255 - alpha) + 127) / 255) as u8)
        };
        let dense =
            if image.on_host() && image.is_dense() { image.clone() } else { context.to_host(image, Dtype::U8)? };
        let bytes = dense.with_slice(|bytes: &[u8]| {
            let pixels = bytes.chunks(channels);
            try_collect(3 * pixels.len(), pixels.flat_map(opaque))
        })??;
        Ok(Self { bytes, size })
    }

    /// Resizes to a height and width, with exactly the bytes that Pillow gives.
    pub fn resized(&self, size @ [height, width]: [usize; 2], filter: Filter) -> Result<Self> {
        let across = resample(Cow::Borrowed(&self.bytes), filter, self.size[1], width, 3)?;
        let bytes = match resample(across, filter, self.size[0], height, 3 * width)? {
            Cow::Borrowed(unchanged) => try_to_vec(unchanged)?,
            Cow::Owned(resized) => resized,
        };
        Ok(Self { bytes, size })
    }

    /// The part of this height and width whose corner is at `[top, left]`. It must lie within the image.
    pub fn cropped(&self, [top, left]: [usize; 2], size @ [height, width]: [usize; 2]) -> Result<Self> {
        let lines = self.bytes.chunks(3 * self.size[1]).skip(top).take(height);
        let kept = lines.flat_map(|line| &line[3 * left..3 * (left + width)]).copied();
        Ok(Self { bytes: try_collect(3 * height * width, kept)?, size })
    }

    /// A hash of the image, the noise that samples its latent, and any `settings` that decide how it is encoded. A
    /// prefix cache uses it as a key.
    pub fn fingerprint(&self, noise: &[f32], settings: &[usize]) -> Fingerprint {
        let numbers: Vec<u8> = self.size.iter().chain(settings).flat_map(|number| number.to_le_bytes()).collect();
        Fingerprint::of(&[
            &self.bytes,
            &noise.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>(),
            &numbers,
        ])
    }

    /// The image as u8 `[height, width, 3]`, which [`Self::read`] takes.
    pub fn to_tensor(&self) -> Result<Tensor> {
        Ok(Tensor::from_vec(try_to_vec(&self.bytes)?, Dtype::U8, &[self.size[0], self.size[1], 3]))
    }

    /// The image as f32 `[height, width, 3]`, from -1 to 1.
    pub fn floats(&self) -> Result<Tensor> {
        let values = self.bytes.iter().map(|byte| (f32::from(*byte) / 255.0 - 0.5) / 0.5);
        Ok(Tensor::from_f32(try_collect(self.bytes.len(), values)?, &[self.size[0], self.size[1], 3]))
    }
}
