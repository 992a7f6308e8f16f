//! Pictures that callers give, as bytes on the host.

use rillet_sdk::{Context, Dtype, Result, Tensor, bail};

/// Fixed-point weights have this many bits after the point.
const WEIGHT_BITS: u32 = 22;

/// Dense RGB.
#[derive(Clone)]
pub struct Picture {
    pub bytes: Vec<u8>,
    /// The height and the width.
    pub size: [usize; 2],
}

fn cubic(x: f64) -> f64 {
    match x.abs() {
        x if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
        x if x < 2.0 => (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5,
        _ => 0.0,
    }
}

/// The first tap of one output, and the taps' weights.
fn taps(from: usize, to: usize, output: usize) -> (usize, Vec<i32>) {
    let ratio = from as f64 / to as f64;
    let (centre, spread) = ((output as f64 + 0.5) * ratio, ratio.max(1.0));
    let taps = (centre - 2.0 * spread + 0.5) as usize..from.min((centre + 2.0 * spread + 0.5) as usize);
    let weights: Vec<f64> = taps.clone().map(|tap| cubic((tap as f64 - centre + 0.5) * spread.recip())).collect();
    let total: f64 = weights.iter().sum();
    (taps.start, weights.iter().map(|weight| (weight / total * f64::from(1 << WEIGHT_BITS)).round() as i32).collect())
}

/// Resizes the middle axis of `[any, from, inner]`.
fn resample(bytes: Vec<u8>, from: usize, to: usize, inner: usize) -> Vec<u8> {
    if from == to {
        return bytes;
    }
    let outputs: Vec<_> = (0..to).map(|output| taps(from, to, output)).collect();
    let (mut resized, mut sums) = (Vec::with_capacity(bytes.len() / from * to), vec![0; inner]);
    for (line, (first, weights)) in
        bytes.chunks(from * inner).flat_map(|line| outputs.iter().map(move |taps| (line, taps)))
    {
        sums.fill(1 << (WEIGHT_BITS - 1));
        for (tap, weight) in line[first * inner..].chunks(inner).zip(weights) {
            sums.iter_mut().zip(tap).for_each(|(sum, byte)| *sum += weight * i32::from(*byte));
        }
        resized.extend(sums.iter().map(|sum| (sum >> WEIGHT_BITS).clamp(0, 255) as u8));
    }
    resized
}

impl Picture {
    /// The height and width of bytes `[H, W, C]`: grey or RGB, each with or without alpha.
    pub fn size_of(image: &Tensor) -> Result<[usize; 2]> {
        match (image.dtype(), image.shape()) {
            (Dtype::U8, [height @ 1..=65535, width @ 1..=65535, 1..=4]) => Ok([*height, *width]),
            _ => bail!(
                InvalidArgument,
                "`image` is {image:?}; it must be bytes of [height, width, 1 to 4], with sides up to 65535"
            ),
        }
    }

    /// From such bytes with any strides, put over white.
    pub fn read(context: &Context, image: &Tensor) -> Result<Self> {
        let (size, channels) = (Self::size_of(image)?, image.shape()[2]);
        let opaque = |pixel: &[u8]| {
            let alpha = if channels.is_multiple_of(2) { u32::from(pixel[channels - 1]) } else { 255 };
            let colour = if channels < 3 { [pixel[0]; 3] } else { [pixel[0], pixel[1], pixel[2]] };
            colour.map(|value| ((u32::from(value) * alpha + 255 * (255 - alpha) + 127) / 255) as u8)
        };
        Ok(Self {
            bytes: context.to_host(image, Dtype::U8)?.to_vec().chunks(channels).flat_map(opaque).collect(),
            size,
        })
    }

    /// Bicubic, with exactly the bytes that Pillow gives.
    #[must_use]
    pub fn resized(self, size @ [height, width]: [usize; 2]) -> Self {
        let bytes = resample(self.bytes, self.size[1], width, 3);
        Self { bytes: resample(bytes, self.size[0], height, 3 * width), size }
    }

    /// f32 `[height, width, 3]`, from -1 to 1.
    pub fn floats(&self) -> Tensor {
        Tensor::from_f32(
            self.bytes.iter().map(|byte| (f32::from(*byte) / 255.0 - 0.5) / 0.5).collect(),
            &[self.size[0], self.size[1], 3],
        )
    }
}
