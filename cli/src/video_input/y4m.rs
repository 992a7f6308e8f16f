//! Reads Y4M as RGB frames.

use crate::output::MOST_SD_ROWS;
use anyhow::{Result, anyhow, bail, ensure};
use image::RgbImage;
use image::imageops::{self, FilterType};
use std::borrow::Cow;
use std::cell::Cell;
use std::io::{self, BufReader, Read};
use std::rc::Rc;
use y4m::{Colorspace, Decoder, Error, Limits};
use yuv::{YuvPlanarImage, YuvRange, YuvStandardMatrix, yuv420_to_rgb, yuv422_to_rgb, yuv444_to_rgb};

pub const MAGIC: &[u8] = b"YUV4MPEG2 ";
const LONGEST_SIDE: usize = 16384;
/// Enough for 8K in 4:4:4 with more than 8 bits.
const MOST_FRAME_BYTES: usize = 256 << 20;

/// Notes whether any byte has been read, since the decoder reports a frame that is cut short as the end of the file.
struct Watched {
    reader: Box<dyn Read>,
    has_read: Rc<Cell<bool>>,
}

impl Read for Watched {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.reader.read(buffer).inspect(|count| self.has_read.set(self.has_read.get() || *count > 0))
    }
}

pub struct Y4m {
    decoder: Decoder<Watched>,
    has_read: Rc<Cell<bool>>,
    range: YuvRange,
    matrix: YuvStandardMatrix,
    /// The width in square pixels.
    shown_width: usize,
    frames: u64,
    /// The current frame.
    pub frame: RgbImage,
}

impl Y4m {
    /// Reads the header and the first frame. Unless the stream is `full_bt709`, its matrix is the one that players assume for its size.
    pub fn start(reader: impl Read + 'static, full_bt709: bool) -> Result<Self> {
        let has_read = Rc::new(Cell::new(false));
        let watched = Watched { reader: Box::new(BufReader::new(reader)), has_read: has_read.clone() };
        let decoder =
            Decoder::new_with_limits(watched, Limits { bytes: MOST_FRAME_BYTES }).map_err(|error| match error {
                Error::EOF => anyhow!("it ends before its first frame"),
                Error::UnknownColorspace => {
                    anyhow!("its colour space is not 420, 422, 444 or mono in 8, 10 or 12 bits")
                }
                Error::OutOfMemory => anyhow!("a frame has more than {} MiB", MOST_FRAME_BYTES >> 20),
                Error::IoError(error) => error.into(),
                _ => anyhow!("its Y4M header is not valid"),
            })?;
        let (width, height, aspect) = (decoder.get_width(), decoder.get_height(), decoder.get_pixel_aspect());
        // An aspect of 0:0 is unknown.
        let shown_width =
            width.saturating_mul(aspect.num).checked_div(aspect.den).filter(|width| *width > 0).unwrap_or(width);
        ensure!(
            width.max(shown_width).max(height) <= LONGEST_SIDE,
            "its frames are {}x{height}, and the longest side is {LONGEST_SIDE}",
            width.max(shown_width)
        );
        let is_full = decoder.get_raw_params().split(|byte| *byte == b' ').any(|word| word == b"XCOLORRANGE=FULL");
        let mut y4m = Self {
            range: if is_full || full_bt709 { YuvRange::Full } else { YuvRange::Limited },
            matrix: if full_bt709 || height > MOST_SD_ROWS {
                YuvStandardMatrix::Bt709
            } else {
                YuvStandardMatrix::Bt601
            },
            frames: 0,
            frame: RgbImage::default(),
            decoder,
            has_read,
            shown_width,
        };
        ensure!(y4m.advance()?, "it has no frames");
        Ok(y4m)
    }

    pub fn frame_rate(&self) -> Option<usize> {
        let rate = self.decoder.get_framerate();
        (rate.num > 0 && rate.den > 0).then(|| (rate.num as f64 / rate.den as f64).round().clamp(1.0, 1000.0) as usize)
    }

    /// Reads the next frame, if there is one.
    pub fn advance(&mut self) -> Result<bool> {
        let (width, height, space) =
            (self.decoder.get_width(), self.decoder.get_height(), self.decoder.get_colorspace());
        self.has_read.set(false);
        let frame = match self.decoder.read_frame() {
            Ok(frame) => frame,
            Err(Error::EOF) if !self.has_read.get() => return Ok(false),
            Err(Error::EOF) => bail!("it is cut short after {} whole frames", self.frames),
            Err(Error::IoError(error)) => return Err(error.into()),
            Err(_) => bail!("after {} frames it has something other than a frame", self.frames),
        };
        let [y, mut u, mut v] = [frame.get_y_plane(), frame.get_u_plane(), frame.get_v_plane()]
            .map(|plane| in_8_bits(plane, space.get_bit_depth()));
        let (convert, chroma_width): (fn(&_, &mut _, _, _, _) -> _, _) = match space {
            Colorspace::C444 | Colorspace::C444p10 | Colorspace::C444p12 => (yuv444_to_rgb, width),
            Colorspace::C422 | Colorspace::C422p10 | Colorspace::C422p12 => (yuv422_to_rgb, width.div_ceil(2)),
            _ => (yuv420_to_rgb, width.div_ceil(2)),
        };
        if u.is_empty() {
            u = vec![128; chroma_width * height.div_ceil(2)].into();
            v = u.clone();
        }
        let [width, height, chroma_width] = [width, height, chroma_width].map(|side| side as u32);
        let planes = YuvPlanarImage {
            y_plane: &y,
            y_stride: width,
            u_plane: &u,
            u_stride: chroma_width,
            v_plane: &v,
            v_stride: chroma_width,
            width,
            height,
        };
        let mut rgb = RgbImage::new(width, height);
        convert(&planes, &mut rgb, 3 * width, self.range, self.matrix)?;
        let shown_width = self.shown_width as u32;
        self.frame =
            if shown_width == width { rgb } else { imageops::resize(&rgb, shown_width, height, FilterType::Triangle) };
        self.frames += 1;
        Ok(true)
    }
}

fn in_8_bits(plane: &[u8], bits: usize) -> Cow<'_, [u8]> {
    let narrow =
        |sample: &[u8; 2]| ((u32::from(u16::from_le_bytes(*sample)) + (1 << (bits - 9))) >> (bits - 8)).min(255) as u8;
    if bits == 8 { plane.into() } else { plane.as_chunks().0.iter().map(narrow).collect() }
}
