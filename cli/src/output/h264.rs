//! H.264 encoding of one group of pictures (GOP).

use super::{Format, yuv};
use anyhow::{Context, Result};
use openh264::OpenH264API;
use openh264::encoder::{
    BitRate, Encoder, EncoderConfig, FrameRate, FrameType, MatrixCoefficients, QpRange, RateControlMode, VuiConfig,
};
use openh264::formats::YUVBuffer;

/// OpenH264 fails on a frame that comes out larger than it went in, as noise does. The group then goes on with the next of these.
const QUANTISERS: [u8; 3] = [20, 30, 42];
const SEQUENCE_PARAMETERS: u8 = 7;
const PICTURE_PARAMETERS: u8 = 8;

/// An encoded frame, in the form that MP4 stores.
#[derive(Default)]
pub struct Sample {
    /// NAL units, each after its length.
    pub slices: Vec<u8>,
    pub is_keyframe: bool,
    /// A keyframe's SPS and PPS, which are the same for the whole video.
    pub sequence_parameters: Vec<u8>,
    pub picture_parameters: Vec<u8>,
}

pub struct Group {
    format: Format,
    encoder: Encoder,
    coarser: std::slice::Iter<'static, u8>,
}

impl Sample {
    fn from_annex_b(stream: &[u8], is_keyframe: bool) -> Self {
        let mut sample = Self { is_keyframe, ..Self::default() };
        for unit in openh264::nal_units(stream) {
            // Without the start code, and the padding before the next.
            let unit = &unit[3..unit.iter().rposition(|byte| *byte != 0).map_or(3, |last| last + 1)];
            match unit.first().map_or(0, |header| header & 0x1f) {
                SEQUENCE_PARAMETERS => sample.sequence_parameters = unit.into(),
                PICTURE_PARAMETERS => sample.picture_parameters = unit.into(),
                _ => sample.slices.extend((unit.len() as u32).to_be_bytes().iter().chain(unit)),
            }
        }
        sample
    }
}

fn encoder(format @ Format { width, height, fps }: Format, quantiser: u8) -> Result<Encoder> {
    let matrix = if yuv::is_bt709(format) { MatrixCoefficients::Bt709 } else { MatrixCoefficients::Smpte170M };
    // The quantiser decides the quality; the rate only sets the stream's level.
    let config = EncoderConfig::new()
        .rate_control_mode(RateControlMode::Bufferbased)
        .bitrate(BitRate::from_bps((width * height * fps).clamp(1 << 20, 50 << 20) as u32))
        .qp(QpRange::new(quantiser - 4, quantiser))
        .skip_frames(false)
        .max_frame_rate(FrameRate::from_hz(fps as f32))
        .vui(VuiConfig::srgb().full_range(false).matrix_coefficients(matrix));
    Ok(Encoder::with_api_config(OpenH264API::from_source(), config)?)
}

impl Group {
    pub fn new(format: Format) -> Result<Self> {
        Ok(Self { format, encoder: encoder(format, QUANTISERS[0])?, coarser: QUANTISERS[1..].iter() })
    }

    pub fn encode(&mut self, planes: Vec<u8>) -> Result<Sample> {
        let frame = YUVBuffer::from_vec(planes, self.format.width, self.format.height);
        loop {
            let fault = match self.encoder.encode(&frame) {
                Ok(units) => return Ok(Sample::from_annex_b(&units.to_vec(), units.frame_type() == FrameType::IDR)),
                Err(fault) => fault,
            };
            self.encoder = encoder(self.format, *self.coarser.next().context(fault)?)?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pure_noise_is_encoded_with_the_same_parameters() {
        let (format, mut state) = (Format { width: 640, height: 352, fps: 24 }, 1u64);
        let mut byte = || {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            if state >> 63 == 0 { 0 } else { 255 }
        };
        let (mut group, bytes) = (Group::new(format).unwrap(), 640 * 352 * 3 / 2);
        let plain = group.encode(vec![0; bytes]).unwrap();
        let noisy = group.encode((0..bytes).map(|_| byte()).collect()).unwrap();
        assert!(group.coarser.len() < QUANTISERS.len() - 1 && plain.is_keyframe && noisy.is_keyframe);
        assert_eq!(
            (plain.sequence_parameters, plain.picture_parameters),
            (noisy.sequence_parameters, noisy.picture_parameters)
        );
    }
}
