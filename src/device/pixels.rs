//! Frames in a caller's pixel format, and their conversion to and from RGB floats.

use super::{PixelFormat, Queue, cpu};
use rillet_abi as abi;
use rillet_base::{Dtype, HOST, Result, Tensor, ensure};
use rillet_kernels::elementwise;

const LONGEST_SIDE: i32 = 16384;
/// Frames reach the host in pieces of about this size, so that a long take needs no copy of all its frames on the device.
const STAGED_PIXEL_BYTES: usize = 24 << 20;

/// Frames on the host or on the device.
#[derive(Clone)]
pub struct Pixels {
    /// Bytes, `[frames * height, row bytes]`, with any row pitch.
    pub rows: Tensor,
    pub format: PixelFormat,
    pub height: usize,
}

impl Pixels {
    /// A view of the caller's frames. `device` is the runtime's.
    ///
    /// # Safety
    /// `raw` truly describes memory that lasts as long as the view is used.
    pub unsafe fn from_abi(raw: &abi::Pixels, device: abi::Device) -> Result<Self> {
        let (format, on_host) = (PixelFormat::from_abi(raw.format)?, matches!(raw.device, 0 | abi::DEVICE_CPU));
        ensure!(
            on_host || raw.device == device.kind,
            InvalidArgument,
            "the runtime has no device of kind {}",
            raw.device
        );
        for (name, side) in [("width", raw.width), ("height", raw.height)] {
            let fits = (1..=LONGEST_SIDE).contains(&side);
            ensure!(fits, InvalidArgument, "the frames' `{name}` is {side}; it must be from 1 to {LONGEST_SIDE}");
        }
        ensure!(raw.count > 0, InvalidArgument, "the frames' `count` is {}; it must be at least 1", raw.count);
        ensure!(!raw.data.is_null(), InvalidArgument, "the frames' `data` is NULL");
        let (height, row_bytes) = (raw.height as usize, raw.width as usize * format.pixel_bytes());
        let pitch = if raw.row_pitch == 0 { row_bytes } else { raw.row_pitch };
        ensure!(pitch >= row_bytes, InvalidArgument, "`row_pitch` is {pitch}, and a row takes {row_bytes} bytes");
        let aligned = format != PixelFormat::Rgb32f || (raw.data.addr() | pitch).is_multiple_of(4);
        ensure!(aligned, InvalidArgument, "frames of floats and their pitch must be at multiples of 4 bytes");
        let padded = Tensor::bytes_for(Dtype::U8, &[raw.count as usize, height, pitch]);
        ensure!(padded.is_ok(), InvalidArgument, "{} frames with a `row_pitch` of {pitch} are too large", raw.count);
        // The last row needs no padding after it.
        let (size, place) = (padded? - (pitch - row_bytes), if on_host { HOST } else { device });
        // SAFETY: the caller's promise, and nothing writes through the view.
        let bytes = unsafe { Tensor::from_raw(raw.data.cast_mut().cast(), place, Dtype::U8, &[size], None) };
        let rows = bytes.strided(0, &[raw.count as usize * height, row_bytes], &[pitch as isize, 1]);
        Ok(Self { rows, format, height })
    }

    pub fn count(&self) -> usize {
        self.rows.shape()[0] / self.height
    }

    pub fn width(&self) -> usize {
        self.rows.shape()[1] / self.format.pixel_bytes()
    }

    pub fn frames(&self, range: std::ops::Range<usize>) -> Self {
        Self { rows: self.rows.slice(0, range.start * self.height..range.end * self.height), ..*self }
    }

    /// One row of frames on the host.
    pub fn row(&self, index: usize) -> &[u8] {
        assert!(self.rows.on_host());
        // SAFETY: each row of `rows` is dense host memory, which is not written while the frames are read.
        unsafe { std::slice::from_raw_parts(self.rows.address(&[index]), self.rows.shape()[1]) }
    }

    /// Refuses floats on the host that are not finite. The device's are not read, since that would wait for it.
    pub fn check_finite(&self) -> Result<()> {
        if self.format == PixelFormat::Rgb32f && self.rows.on_host() {
            for row in 0..self.rows.shape()[0] {
                let is_finite = bytemuck::cast_slice(self.row(row)).iter().all(|value: &f32| value.is_finite());
                let (frame, row) = (row / self.height, row % self.height);
                ensure!(is_finite, InvalidArgument, "row {row} of frame {frame} holds a NaN or an infinity");
            }
        }
        Ok(())
    }

    fn pixel(&self, row: &[u8], x: usize) -> [f32; 3] {
        let bytes = &row[x * self.format.pixel_bytes()..];
        let scaled = |order: [usize; 3]| order.map(|channel| f32::from(bytes[channel]) / 127.5 - 1.0);
        match self.format {
            PixelFormat::Rgb8 | PixelFormat::Rgba8 => scaled([0, 1, 2]),
            PixelFormat::Bgra8 => scaled([2, 1, 0]),
            PixelFormat::Rgb32f => {
                bytemuck::pod_read_unaligned::<[f32; 3]>(&bytes[..12]).map(|value| value.clamp(-1.0, 1.0))
            }
        }
    }
}

/// The first source pixel of an output pixel along one axis, and the triangle filter's weights from there on.
fn filter_taps(index: usize, scale: f32, offset: f32, source_length: usize) -> (usize, Vec<f32>) {
    let (center, radius) = (offset + (index as f32 + 0.5) * scale, scale.max(1.0));
    let (first, end) = ((center - radius + 0.5) as usize, source_length.min((center + radius + 0.5) as usize));
    (first, (first..end).map(|at| (1.0 - (at as f32 + 0.5 - center).abs() / radius).max(0.0)).collect())
}

impl Queue {
    /// Converts dense `[frames, height, width, 3]` floats into `rows`, which is `[frames * height, row bytes]`.
    pub fn write_pixels(&self, frames: &Tensor, format: PixelFormat, rounds: bool, rows: &Tensor) -> Result<()> {
        let lift = if rounds { 0.5 } else { 0.0 };
        match &self.cuda {
            Some(cuda) if rows.on_host() => {
                let ([count, height, ..], row_bytes) = (frames.dims::<4>(), rows.shape()[1]);
                let at_once = (STAGED_PIXEL_BYTES / (height * row_bytes).max(1)).max(1);
                for piece in (0..count).step_by(at_once).map(|first| first..count.min(first + at_once)) {
                    let rows = rows.slice(0, piece.start * height..piece.end * height);
                    let on_device = self.scratch(Dtype::U8, rows.shape())?;
                    cuda.write_pixels(&frames.slice(0, piece), format, lift, &on_device)?;
                    self.copy(&on_device, &rows)?;
                }
            }
            Some(cuda) => cuda.write_pixels(frames, format, lift, rows)?,
            None => cpu::write_pixels(&self.device.threads, frames, format, lift, rows),
        }
        Ok(())
    }

    /// Fills `frames`, dense f32 `[count, height, width, 3]`, with RGB in [-1, 1]. The source is scaled to cover that size,
    /// and cropped around its centre.
    pub fn read_pixels(&self, pixels: &Pixels, frames: &Tensor) -> Result<()> {
        let ([count, height, width, _], source) = (frames.dims(), [pixels.height, pixels.width()]);
        assert!(count == pixels.count() && frames.is_dense() && frames.dtype() == Dtype::F32);
        let scale = f32::min(source[0] as f32 / height as f32, source[1] as f32 / width as f32);
        // Whole pixels, so that a crop without scaling does not blur.
        let margin = |source: usize, side: usize| ((source as f32 - side as f32 * scale) / 2.0).floor().max(0.0);
        let (top, left) = (margin(source[0], height), margin(source[1], width));
        let Some(cuda) = &self.cuda else {
            let columns: Vec<_> = (0..width).map(|x| filter_taps(x, scale, left, source[1])).collect();
            self.device.threads.for_each_run(count * height, 16, |run| {
                let mut values = vec![[0.0f32; 3]; width];
                for line in run {
                    let (frame, y) = (line / height, line % height);
                    let (first_row, row_weights) = filter_taps(y, scale, top, source[0]);
                    values.fill([0.0; 3]);
                    for (row, row_weight) in (frame * source[0] + first_row..).zip(&row_weights) {
                        let row = pixels.row(row);
                        for (sums, (first, weights)) in values.iter_mut().zip(&columns) {
                            for (x, weight) in (*first..).zip(weights) {
                                let pixel = pixels.pixel(row, x);
                                (0..3).for_each(|channel| sums[channel] += row_weight * weight * pixel[channel]);
                            }
                        }
                    }
                    let row_total: f32 = row_weights.iter().sum();
                    for (sums, (_, weights)) in values.iter_mut().zip(&columns) {
                        *sums = sums.map(|sum| sum / (row_total * weights.iter().sum::<f32>()));
                    }
                    // SAFETY: the frames are ours to fill, and each thread has its own rows.
                    unsafe { frames.reshape(&[count * height, 3 * width]).write(&[line], values.as_flattened()) };
                }
            });
            return Ok(());
        };
        let mut rows = pixels.rows.clone();
        if rows.on_host() {
            rows = self.scratch(Dtype::U8, rows.shape())?;
            self.copy(&pixels.rows, &rows)?;
        }
        let outputs = count * height * width;
        let kernel = elementwise::read_pixels().define("FORMAT", pixels.format as u32).threads(outputs);
        let kernel = kernel.arg(&rows).arg(rows.strides()[0]).arg(source[0] as u32).arg(source[1] as u32);
        let kernel = kernel.arg(frames).arg(outputs).arg(height as u32).arg(width as u32);
        // SAFETY: the kernel reads within the source's sides, and writes each pixel of the dense frames.
        unsafe { cuda.launch(kernel.arg(scale).arg(top).arg(left)) }
    }
}
