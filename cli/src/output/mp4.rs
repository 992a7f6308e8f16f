//! H.264 in MP4, which browsers play. One encoder cannot keep up with the GPU, so each second of video starts afresh, on
//! a thread of its own.

use super::{Encoder, Format};
use anyhow::{Context, Result, ensure};
use mp4::{AvcConfig, Mp4Config, Mp4Sample, Mp4Writer, TrackConfig};
use openh264::OpenH264API;
use openh264::encoder::{
    self, BitRate, EncoderConfig, FrameRate, FrameType, MatrixCoefficients, QpRange, RateControlMode, VuiConfig,
};
use openh264::formats::{RgbSliceU8, YUVBuffer, YUVSource};
use rillet_rs::Tensor;
use std::collections::VecDeque;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::sync::mpsc::{Sender, channel};
use std::thread::JoinHandle;

const LARGEST: [usize; 2] = [3840, 2160];
const SMALLEST_SIDE: usize = 16;
/// Each picture lasts this many ticks.
const TICKS: u32 = 1000;
const TRACK: u32 = 1;
const SEQUENCE_PARAMETERS: u8 = 7;
const PICTURE_PARAMETERS: u8 = 8;

const MOST_THREADS: usize = 6;

/// A picture's NAL units, and whether it depends on no other.
type Encoded = (Vec<u8>, bool);

pub struct Mp4 {
    writer: Mp4Writer<BufWriter<File>>,
    format: Format,
    /// Oldest first. The last one takes the pictures that go into `open`.
    groups: VecDeque<JoinHandle<Result<Vec<Encoded>>>>,
    open: Option<Sender<YUVBuffer>>,
    threads: usize,
    added: usize,
    written: u64,
}

/// OpenH264 fails on a picture that comes out larger than it went in, as noise does. The group is then done again,
/// more coarsely.
fn encode(format: Format, mut pictures: impl Iterator<Item = YUVBuffer>) -> Result<Vec<Encoded>> {
    let mut seen = Vec::new();
    let mut attempt = |quantiser| {
        let (mut encoder, mut encoded) = (start(format, quantiser)?, Vec::new());
        loop {
            seen.extend((encoded.len() == seen.len()).then(|| pictures.next()).flatten());
            let Some(picture) = seen.get(encoded.len()) else { return Ok(encoded) };
            let units = encoder.encode(picture)?;
            encoded.push((units.to_vec(), units.frame_type() == FrameType::IDR));
        }
    };
    attempt(20).or_else(|_: anyhow::Error| attempt(30)).or_else(|_| attempt(42))
}

fn start(Format { width, height, fps }: Format, quantiser: u8) -> Result<encoder::Encoder> {
    // The quantiser decides the quality; the rate only sets the stream's level.
    let config = EncoderConfig::new()
        .rate_control_mode(RateControlMode::Bufferbased)
        .bitrate(BitRate::from_bps((width * height * fps).clamp(1 << 20, 50 << 20) as u32))
        .qp(QpRange::new(quantiser - 4, quantiser))
        .skip_frames(false)
        .max_frame_rate(FrameRate::from_hz(fps as f32))
        .vui(VuiConfig::srgb().full_range(false).matrix_coefficients(MatrixCoefficients::Smpte170M));
    Ok(encoder::Encoder::with_api_config(OpenH264API::from_source(), config)?)
}

impl Mp4 {
    pub fn new(file: File, format @ Format { width, height, fps }: Format) -> Result<Self> {
        let fits = width.max(height) <= LARGEST[0] && (SMALLEST_SIDE..=LARGEST[1]).contains(&width.min(height));
        ensure!(fits, "MP4 holds sizes from 16x16 to {}x{}, not {width}x{height}; write .y4m", LARGEST[0], LARGEST[1]);
        let compatible_brands = vec!["isom".parse()?, "avc1".parse()?, "mp41".parse()?];
        let container = Mp4Config {
            major_brand: "isom".parse()?,
            minor_version: 512,
            compatible_brands,
            timescale: fps as u32 * TICKS,
        };
        Ok(Self {
            writer: Mp4Writer::write_start(BufWriter::new(file), &container)?,
            format,
            groups: VecDeque::new(),
            open: None,
            threads: std::thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS),
            added: 0,
            written: 0,
        })
    }

    /// Writes the oldest groups, until this many are left.
    fn drain_to(&mut self, left: usize) -> Result<()> {
        while self.groups.len() > left {
            let group = self.groups.pop_front().and_then(|thread| thread.join().ok()).context("the encoder stopped")?;
            group?.into_iter().try_for_each(|picture| self.write(picture))?;
        }
        Ok(())
    }

    fn write(&mut self, (stream, is_sync): Encoded) -> Result<()> {
        // MP4 has a length before each unit, in place of the start code and its padding.
        let units = || {
            openh264::nal_units(&stream)
                .map(|unit| &unit[3..unit.iter().rposition(|byte| *byte != 0).map_or(3, |last| last + 1)])
        };
        let kind = |unit: &[u8]| unit.first().map_or(0, |header| header & 0x1f);
        if self.written == 0 {
            let find = |wanted| {
                units().find(|unit| kind(unit) == wanted).map(<[u8]>::to_vec).context("the encoder gave no parameters")
            };
            let (width, height) = (self.format.width as u16, self.format.height as u16);
            let avc = AvcConfig {
                width,
                height,
                seq_param_set: find(SEQUENCE_PARAMETERS)?,
                pic_param_set: find(PICTURE_PARAMETERS)?,
            };
            self.writer.add_track(&TrackConfig { timescale: self.format.fps as u32 * TICKS, ..avc.into() })?;
        }
        let slices = units().filter(|unit| ![SEQUENCE_PARAMETERS, PICTURE_PARAMETERS].contains(&kind(unit)));
        let bytes: Vec<u8> = slices.flat_map(|unit| [&(unit.len() as u32).to_be_bytes(), unit].concat()).collect();
        let sample = Mp4Sample {
            start_time: self.written * u64::from(TICKS),
            duration: TICKS,
            rendering_offset: 0,
            is_sync,
            bytes: bytes.into(),
        };
        self.written += 1;
        Ok(self.writer.write_sample(TRACK, &sample)?)
    }
}

impl Encoder for Mp4 {
    fn add(&mut self, picture: &[u8]) -> Result<()> {
        let format = self.format;
        if self.added.is_multiple_of(format.fps) {
            let (sender, receiver) = channel();
            self.open = Some(sender);
            self.drain_to(self.threads - 1)?;
            self.groups.push_back(std::thread::spawn(move || encode(format, receiver.into_iter())));
        }
        self.added += 1;
        let mut planes = YUVBuffer::new(format.width, format.height);
        planes.read_rgb8(RgbSliceU8::new(picture, planes.dimensions()));
        // A group that takes no more has failed, and tells why when it is joined.
        match self.open.as_ref().map(|open| open.send(planes)) {
            Some(Ok(())) => Ok(()),
            _ => self.drain_to(0),
        }
    }

    fn finish(mut self: Box<Self>, _latents: &[Tensor]) -> Result<()> {
        self.open = None;
        self.drain_to(0)?;
        self.writer.write_end()?;
        Ok(self.writer.into_writer().flush()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pure_noise_is_encoded() {
        let (format, mut state) = (Format { width: 640, height: 352, fps: 24 }, 1u64);
        let mut byte = || {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            if state >> 63 == 0 { 0 } else { 255 }
        };
        let mut noise = || YUVBuffer::from_vec((0..640 * 352 * 3 / 2).map(|_| byte()).collect(), 640, 352);
        assert!(start(format, 20).unwrap().encode(&noise()).is_err());
        let group = encode(format, [YUVBuffer::new(640, 352), noise(), noise()].into_iter()).unwrap();
        assert_eq!((group.len(), group[0].1), (3, true));
    }
}
