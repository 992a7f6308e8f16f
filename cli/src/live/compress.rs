//! Frames as H.264 for the browsers that decode it, and as JPEG for the others.

use crate::output::{Format, yuv};
use anyhow::Result;
use image::ExtendedColorType;
use image::codecs::jpeg::JpegEncoder;
use openh264::OpenH264API;
use openh264::encoder::{
    BitRate, Complexity, Encoder, EncoderConfig, FrameRate, FrameType, MatrixCoefficients, QpRange, RateControlMode,
    VuiConfig,
};
use openh264::formats::YUVBuffer;
use openh264_sys2::{ENCODER_OPTION_TRACE_LEVEL, WELS_LOG_QUIET};

const JPEG_QUALITY: u8 = 88;
/// The rate is this many bits a pixel, within these bounds.
const BITS_PER_PIXEL: f64 = 0.6;
const BIT_RATES: [f64; 2] = [2e6, 16e6];
/// OpenH264 fails on a frame that comes out larger than it went in, as noise does at a fine quantiser.
const FINEST_QUANTISERS: [u8; 2] = [18, 36];
/// OpenH264 shares a frame among threads only if its slices have a limit, and has four threads at most.
const SLICE_BYTES: u32 = 60_000;
const MOST_THREADS: usize = 4;
/// A smaller frame is quick enough on one thread.
const PIXELS_PER_THREAD: usize = 1 << 17;

pub fn jpeg(rgb: &[u8], Format { width, height, .. }: Format) -> Result<Vec<u8>> {
    let mut file = Vec::new();
    let mut encoder = JpegEncoder::new_with_quality(&mut file, JPEG_QUALITY);
    encoder.encode(rgb, width as u32, height as u32, ExtendedColorType::Rgb8)?;
    Ok(file)
}

/// A stream with no reordering, so that each frame can be shown as it arrives.
pub struct H264 {
    format: Format,
    encoder: Encoder,
}

fn encoder(format @ Format { width, height, fps }: Format, finest_quantiser: u8) -> Result<Encoder> {
    let matrix = if yuv::is_bt709(format) { MatrixCoefficients::Bt709 } else { MatrixCoefficients::Smpte170M };
    let bit_rate = ((width * height * fps) as f64 * BITS_PER_PIXEL).clamp(BIT_RATES[0], BIT_RATES[1]);
    let config = EncoderConfig::new()
        .rate_control_mode(RateControlMode::Bitrate)
        .bitrate(BitRate::from_bps(bit_rate as u32))
        .qp(QpRange::new(finest_quantiser, 51))
        .skip_frames(false)
        .complexity(Complexity::Low)
        .scene_change_detect(false)
        .adaptive_quantization(false)
        .background_detection(false)
        .max_frame_rate(FrameRate::from_hz(fps as f32))
        .vui(VuiConfig::srgb().full_range(false).matrix_coefficients(matrix));
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let config = match cores.min(MOST_THREADS).min(width * height / PIXELS_PER_THREAD) {
        0 | 1 => config,
        threads => config.max_slice_len(SLICE_BYTES).num_threads(threads as u16),
    };
    let (mut encoder, mut level) = (Encoder::with_api_config(OpenH264API::from_source(), config)?, WELS_LOG_QUIET);
    // The wrapper silences OpenH264 only once that has printed its remarks on these settings.
    // SAFETY: this option takes a pointer to an integer, and changes nothing that the wrapper relies on.
    unsafe { encoder.raw_api().set_option(ENCODER_OPTION_TRACE_LEVEL, (&raw mut level).cast()) };
    Ok(encoder)
}

impl H264 {
    /// None for a size that OpenH264 does not take.
    pub fn new(format @ Format { width, height, .. }: Format) -> Result<Option<Self>> {
        let fits = width.max(height) <= 3840 && (16..=2160).contains(&width.min(height)) && (width | height) % 2 == 0;
        fits.then(|| Ok(Self { format, encoder: encoder(format, FINEST_QUANTISERS[0])? })).transpose()
    }

    /// Gives the frame's NAL units in the form of Annex B, and whether a decoder can start with them.
    pub fn encode(&mut self, rgb: &[u8], needs_keyframe: bool) -> Result<(Vec<u8>, bool)> {
        let frame = YUVBuffer::from_vec(yuv::from_rgb(rgb, self.format)?, self.format.width, self.format.height);
        let attempt = |encoder: &mut Encoder| {
            encoder.encode(&frame).map(|units| (units.to_vec(), units.frame_type() == FrameType::IDR))
        };
        if needs_keyframe {
            self.encoder.force_intra_frame();
        }
        if let Ok(encoded) = attempt(&mut self.encoder) {
            return Ok(encoded);
        }
        self.encoder = encoder(self.format, FINEST_QUANTISERS[1])?;
        Ok(attempt(&mut self.encoder)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn noise_at_the_full_size_stays_under_25_megabits_a_second() {
        let (format, mut state) = (Format { width: 1280, height: 704, fps: 24 }, 1u64);
        let mut byte = || {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (state >> 56) as u8
        };
        let mut stream = H264::new(format).unwrap().unwrap();
        let mut frame = |index| stream.encode(&(0..1280 * 704 * 3).map(|_| byte()).collect::<Vec<_>>(), index == 30);
        let frames: Vec<_> = (0..36).map(|index| frame(index).unwrap()).collect();
        let keyframes: Vec<_> = (0..36).filter(|index| frames[*index].1).collect();
        let bits = 8 * frames[12..].iter().map(|(units, _)| units.len()).sum::<usize>();
        assert!(keyframes == [0, 30] && bits < 25_000_000, "{bits} bits, with keyframes {keyframes:?}");
    }
}
