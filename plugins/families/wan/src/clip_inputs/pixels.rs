//! A whole clip's images and videos as floats on the host, and the publisher's resizing of them.

use crate::first_frame;
use crate::inputs::check_pixels;
use rillet_nn::RgbImage;
use rillet_sdk::{Context, Dtype, Map, Result, Tensor, bail, ensure, try_collect};

/// PyTorch's `interpolate` without antialiasing. Its bicubic filter is not Pillow's.
#[derive(Clone, Copy)]
pub enum Filter {
    Bilinear,
    Bicubic,
}

impl Filter {
    /// The inputs that `output` reads when an axis goes from `from` points to `to`, and their weights.
    fn taps(self, from: usize, to: usize, output: usize) -> [(usize, f32); 4] {
        let centre = (output as f64 + 0.5) * from as f64 / to as f64 - 0.5;
        [-1.0, 0.0, 1.0, 2.0].map(|offset| {
            let input = centre.floor() + offset;
            let weight = match (self, (centre - input).abs()) {
                (Self::Bilinear, d) => (1.0 - d).max(0.0),
                (Self::Bicubic, d) if d <= 1.0 => (1.25 * d - 2.25) * d * d + 1.0,
                (Self::Bicubic, d) => -0.75 * (((d - 5.0) * d + 8.0) * d - 4.0),
            };
            ((input as usize).min(from - 1), weight as f32)
        })
    }
}

/// An image as floats `[3, height, width]`, from −1 to 1.
pub struct Image {
    pub values: Vec<f32>,
    size: [usize; 2],
}

/// Bytes `[pixels, channels]` as floats `[channels, pixels]`. One channel is a mask, from 0 to 1.
fn planar(bytes: &[u8], channels: usize) -> Result<Vec<f32>> {
    let (divisor, offset) = if channels == 1 { (255.0, 0.0) } else { (127.5, -1.0) };
    let planes = (0..channels).flat_map(|channel| bytes[channel..].iter().step_by(channels));
    try_collect(bytes.len(), planes.map(|byte| f32::from(*byte) / divisor + offset))
}

impl Image {
    /// The height and width of the option `name`.
    pub fn size_of(name: &str, image: &Tensor) -> Result<[usize; 2]> {
        first_frame::size_of(image)
            .map_err(|error| if name == "image" { error } else { error.within(format!("`{name}`")) })
    }

    pub fn read(context: &Context, name: &str, image: &Tensor) -> Result<Self> {
        let size = Self::size_of(name, image)?;
        if image.dtype() == Dtype::U8 {
            return Ok(Self { values: planar(&RgbImage::read(context, image)?.bytes, 3)?, size });
        }
        check_pixels(context, name, &image.split(0, 3))?;
        Ok(Self { values: context.to_host(image, Dtype::F32)?.try_to_vec()?, size })
    }

    pub fn stretched(&self, size @ [height, width]: [usize; 2], filter: Filter) -> Result<Self> {
        let [rows, columns] = [0, 1].map(|axis| {
            (0..size[axis]).map(|output| filter.taps(self.size[axis], size[axis], output)).collect::<Vec<_>>()
        });
        let sample = |plane: &[f32], row: &[(usize, f32); 4], column: &[(usize, f32); 4]| -> f32 {
            let across = |y: usize| column.iter().map(|(x, weight)| weight * plane[y * self.size[1] + x]).sum::<f32>();
            row.iter().map(|(y, weight)| weight * across(*y)).sum()
        };
        let lines =
            self.values.chunks(self.values.len() / 3).flat_map(|plane| rows.iter().map(move |row| (plane, row)));
        let values = lines.flat_map(|(plane, row)| columns.iter().map(move |column| sample(plane, row, column)));
        Ok(Self { values: try_collect(3 * height * width, values)?, size })
    }

    /// Scaled to fit within `size`, and centred on white.
    pub fn letterboxed(&self, size @ [height, width]: [usize; 2]) -> Result<Self> {
        let scale = (height as f64 / self.size[0] as f64).min(width as f64 / self.size[1] as f64);
        let inner = [0, 1].map(|axis| ((self.size[axis] as f64 * scale) as usize).clamp(1, size[axis]));
        let [top, left] = [0, 1].map(|axis| (size[axis] - inner[axis]) / 2);
        let mut values = try_collect(3 * height * width, std::iter::repeat_n(1.0, 3 * height * width))?;
        for (index, line) in self.stretched(inner, Filter::Bilinear)?.values.chunks(inner[1]).enumerate() {
            let start = (index / inner[0] * height + top + index % inner[0]) * width + left;
            values[start..start + inner[1]].copy_from_slice(line);
        }
        Ok(Self { values, size })
    }
}

/// A caller's video or mask: bytes `[frames, height, width, channels]`, or floats `[frames, channels, height, width]`.
#[derive(Clone, Copy)]
pub struct Video<'a> {
    pub name: &'static str,
    tensor: &'a Tensor,
    channels: usize,
    pub frames: usize,
    pub size: [usize; 2],
}

impl<'a> Video<'a> {
    pub fn find(options: &'a Map, name: &'static str, channels: usize) -> Result<Option<Self>> {
        let Some(tensor) = options.tensor(name) else { return Ok(None) };
        let (frames, size) = match (tensor.dtype(), tensor.shape()) {
            (Dtype::U8, &[frames @ (1..), height @ (1..), width @ (1..), own]) if own == channels => {
                (frames, [height, width])
            }
            (dtype, &[frames @ (1..), own, height @ (1..), width @ (1..)]) if dtype.is_float() && own == channels => {
                (frames, [height, width])
            }
            _ => bail!(
                InvalidArgument,
                "`{name}` is {tensor:?}; it must be bytes of [frames, height, width, {channels}], or floats of [frames, {channels}, height, width]"
            ),
        };
        Ok(Some(Self { name, tensor, channels, frames, size }))
    }

    /// Refuses a video that has not the clip's length and size, or whose floats are out of range.
    pub fn check(&self, context: &Context, frames: usize, size @ [height, width]: [usize; 2]) -> Result<()> {
        ensure!(
            (self.frames, self.size) == (frames, size),
            InvalidArgument,
            "`{}` has {} frames of {}x{}, and the clip has {frames} of {width}x{height}; a clip's frames are 1 + 4k",
            self.name,
            self.frames,
            self.size[1],
            self.size[0]
        );
        let (floats, least) = (self.tensor.dtype().is_float(), if self.channels == 1 { 0.0 } else { -1.0 });
        (0..frames).filter(|_| floats).try_for_each(|frame| {
            context.to_host(&self.tensor.at(0, frame), Dtype::F32)?.check_range(self.name, least..=1.0)
        })
    }

    /// All the frames, as floats `[frames, channels, height, width]`.
    pub fn floats(&self, context: &Context) -> Result<Tensor> {
        if self.tensor.dtype().is_float() {
            return Ok(self.tensor.clone());
        }
        let shape = [self.channels, self.size[0], self.size[1]];
        let all = Tensor::host_zeros(Dtype::F32, &[&[self.frames], &shape[..]].concat())?;
        let convert = |index| context.copy(&Tensor::from_f32(self.frame(context, index)?, &shape), &all.at(0, index));
        (0..self.frames).try_for_each(convert).map(|()| all)
    }

    /// One frame, as `[channels, height, width]`.
    pub fn frame(&self, context: &Context, index: usize) -> Result<Vec<f32>> {
        let frame = self.tensor.at(0, index);
        if frame.dtype() == Dtype::U8 {
            return planar(&context.to_host(&frame, Dtype::U8)?.try_to_vec()?, self.channels);
        }
        context.to_host(&frame, Dtype::F32)?.try_to_vec()
    }
}
