//! H.264 in MP4, which browsers play.

use super::{Encoder, Format};
use anyhow::{Context, Result, ensure};
use mp4::{AvcConfig, Mp4Config, Mp4Sample, Mp4Writer, TrackConfig};
use openh264::OpenH264API;
use openh264::encoder::{
    self, BitRate, EncoderConfig, FrameRate, FrameType, IntraFramePeriod, MatrixCoefficients, QpRange, VuiConfig,
};
use openh264::formats::{RgbSliceU8, YUVBuffer, YUVSource};
use rillet_rs::Tensor;
use std::fs::File;
use std::io::{BufWriter, Write};

const LARGEST: [usize; 2] = [3840, 2160];
const SMALLEST_SIDE: usize = 16;
/// Each picture lasts this many ticks.
const TICKS: u32 = 1000;
const TRACK: u32 = 1;
const SEQUENCE_PARAMETERS: u8 = 7;
const PICTURE_PARAMETERS: u8 = 8;

pub struct Mp4 {
    writer: Mp4Writer<BufWriter<File>>,
    encoder: encoder::Encoder,
    planes: YUVBuffer,
    format: Format,
    pictures: u64,
}

impl Mp4 {
    pub fn new(file: File, format @ Format { width, height, fps }: Format) -> Result<Self> {
        let fits = width.max(height) <= LARGEST[0] && (SMALLEST_SIDE..=LARGEST[1]).contains(&width.min(height));
        ensure!(fits, "MP4 holds sizes from 16x16 to {}x{}, not {width}x{height}; write .y4m", LARGEST[0], LARGEST[1]);
        // The quantiser's range decides the quality; the rate is only a loose bound.
        let config = EncoderConfig::new()
            .bitrate(BitRate::from_bps((width * height * fps).clamp(1 << 20, 50 << 20) as u32))
            .qp(QpRange::new(16, 22))
            .skip_frames(false)
            .max_frame_rate(FrameRate::from_hz(fps as f32))
            .intra_frame_period(IntraFramePeriod::from_num_frames(2 * fps as u32))
            .vui(VuiConfig::srgb().full_range(false).matrix_coefficients(MatrixCoefficients::Smpte170M));
        let compatible_brands = vec!["isom".parse()?, "avc1".parse()?, "mp41".parse()?];
        let container = Mp4Config {
            major_brand: "isom".parse()?,
            minor_version: 512,
            compatible_brands,
            timescale: fps as u32 * TICKS,
        };
        Ok(Self {
            writer: Mp4Writer::write_start(BufWriter::new(file), &container)?,
            encoder: encoder::Encoder::with_api_config(OpenH264API::from_source(), config)?,
            planes: YUVBuffer::new(width, height),
            format,
            pictures: 0,
        })
    }
}

impl Encoder for Mp4 {
    fn add(&mut self, picture: &[u8]) -> Result<()> {
        self.planes.read_rgb8(RgbSliceU8::new(picture, self.planes.dimensions()));
        let encoded = self.encoder.encode(&self.planes)?;
        let (is_sync, stream) = (encoded.frame_type() == FrameType::IDR, encoded.to_vec());
        // MP4 has a length before each unit, in place of the start code and its padding.
        let units = || {
            openh264::nal_units(&stream)
                .map(|unit| &unit[3..unit.iter().rposition(|byte| *byte != 0).map_or(3, |last| last + 1)])
        };
        let kind = |unit: &[u8]| unit.first().map_or(0, |header| header & 0x1f);
        if self.pictures == 0 {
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
            start_time: self.pictures * u64::from(TICKS),
            duration: TICKS,
            rendering_offset: 0,
            is_sync,
            bytes: bytes.into(),
        };
        self.pictures += 1;
        Ok(self.writer.write_sample(TRACK, &sample)?)
    }

    fn finish(mut self: Box<Self>, _latents: &[Tensor]) -> Result<()> {
        self.writer.write_end()?;
        Ok(self.writer.into_writer().flush()?)
    }
}
