//! The causal 3D VAEs of Wan 2.1 and Wan 2.2 (arXiv:2503.20314), and the narrower "light" VAEs distilled from them.
//!
//! Open a [`VaeFile`], and load a [`Decoder`] or an [`Encoder`] from it. Both work on one latent frame at a time. The
//! first latent frame stands for one video frame, and each later one for [`TIME_STRIDE`]. Activations are `[T, H, W,
//! C]`.

mod blocks;
mod decoder;
mod encoder;
mod names;
mod statistics;

pub use decoder::Decoder;
pub use encoder::Encoder;
pub use statistics::Statistics;

use crate::{CheckedFile, Checkpoint, ConvCache};
use rillet_sdk::{Context, Map, Result, Saved, Source, Tensor, WeightFile, bail, ensure};

/// The video frames of each latent frame but the first.
pub const TIME_STRIDE: usize = 4;

/// The fewest latent frames that decode to at least this many video frames.
pub fn latent_frames(pixel_frames: usize) -> usize {
    1 + pixel_frames.saturating_sub(1).div_ceil(TIME_STRIDE)
}

/// The video frames that the first `latent_frames` of a video decode to.
pub fn pixel_frames(latent_frames: usize) -> usize {
    (latent_frames * TIME_STRIDE).saturating_sub(TIME_STRIDE - 1)
}

/// Which generation of the VAE a file holds, and so the form of its latents.
#[derive(Clone, Copy)]
pub struct LatentFormat {
    /// The latents' channels: 16 for Wan 2.1, and 48 for Wan 2.2.
    pub channels: usize,
    /// True for Wan 2.2, which folds 2×2 pixels into channels first, and has shortcuts around its stages.
    pub patchified: bool,
}

impl LatentFormat {
    /// The side of the square of pixels that is folded into channels.
    pub(crate) fn patch(self) -> usize {
        if self.patchified { 2 } else { 1 }
    }

    /// The spatial compression: video pixels to a latent pixel, along each side.
    pub fn stride(self) -> usize {
        8 * self.patch()
    }

    /// The latents' height and width for frames of this size, which must be on the grid of [`Self::stride`].
    pub fn latent_size(self, [height, width]: [usize; 2]) -> Result<[usize; 2]> {
        let stride = self.stride();
        let [rows, columns] = [height, width].map(|side| (side / stride).max(1));
        ensure!(
            [rows * stride, columns * stride] == [height, width],
            InvalidArgument,
            "the size {width}x{height} is off the VAE's grid of {stride} pixels; try {}x{}",
            columns * stride,
            rows * stride
        );
        Ok([rows, columns])
    }

    /// A view of `[T, height, width, 3]` as `[T, H, W, colour, dx, dy]`, whose last three axes become channels.
    fn patches_of(self, pixels: &Tensor) -> Tensor {
        pixels.split(2, self.patch()).split(1, self.patch()).permute(&[0, 1, 3, 5, 4, 2])
    }
}

/// How far through a video a decoder or an encoder is, with the past frames that its causal convolutions need (the
/// publisher's `feat_cache`). A new video starts from the default.
#[derive(Default)]
pub struct StreamState {
    /// The latent frames done so far.
    pub latent_frames: usize,
    /// The cache of the convolutions that see every latent frame.
    history: ConvCache,
    /// The cache of the temporal upsampling, which starts at the second latent frame.
    time_conv_history: ConvCache,
    /// The cache of the convolutions after the last temporal upsampling.
    late_history: ConvCache,
    /// The caches after the last spatial upsampling: one for each horizontal strip.
    strip_histories: Vec<ConvCache>,
    /// Whether the decoder runs its largest stages in tiles, to save memory. Set it only before the first frame.
    pub tiled: bool,
    /// The encoder's: how many chunks before the next one are known to equal it, and the result that they have settled at.
    repeats: usize,
    settled: Option<encoder::Settled>,
}

impl StreamState {
    /// The state, for a decoder's `save`.
    pub fn save(&self) -> Map {
        Map::new()
            .with("latent_frames", self.latent_frames)
            .with("history", self.history.save())
            .with("later_history", self.time_conv_history.save())
            .with("late_history", self.late_history.save())
            .with(
                "strips",
                self.strip_histories.iter().map(|strip| Map::new().with("history", strip.save())).collect::<Vec<_>>(),
            )
            .with("tiled", self.tiled)
    }

    /// Reads what [`Self::save`] gave.
    pub fn restore(context: &Context, state: Saved) -> Result<Self> {
        let history = |name| ConvCache::restore(context, &state.parts(name));
        let strip = |strip: Saved| ConvCache::restore(context, &strip.parts("history"));
        Ok(Self {
            latent_frames: state.plain("latent_frames")?,
            history: history("history")?,
            time_conv_history: history("later_history")?,
            late_history: history("late_history")?,
            strip_histories: state.parts("strips").into_iter().map(strip).collect::<Result<_>>()?,
            tiled: state.plain("tiled")?,
            ..Self::default()
        })
    }

    /// Tells the encoder how many chunks just before the next one have the same pixels as it. The early stages of a long run of equal
    /// chunks, such as image-to-video's grey frames, are then computed once. This holds for the next chunk alone.
    pub fn set_repeats(&mut self, repeats: usize) {
        self.repeats = repeats;
    }

    /// Starts the next chunk, and gives whether it is the video's first frame.
    fn advance(&mut self) -> bool {
        self.history.rewind(self.tiled);
        self.time_conv_history.rewind(self.tiled);
        self.latent_frames += 1;
        self.latent_frames == 1
    }
}

/// An opened VAE checkpoint. No weights are read until a [`Decoder`] or an [`Encoder`] is loaded from it.
pub struct VaeFile {
    /// The tensors, under Wan's names.
    pub checkpoint: Checkpoint,
    /// The form of the latents.
    pub shape: LatentFormat,
    /// The mean and the standard deviation that normalise the latents.
    pub statistics: Statistics,
}

impl VaeFile {
    /// Opens the file at `path`, whose tensor names may be those of Wan or of diffusers. The latents' statistics come
    /// from a `config.json` beside the file, or else are the released ones.
    pub fn open(source: &Source, path: &str) -> Result<Self> {
        let statistics = Statistics::beside(source, path)?;
        Self::new(source.weights(path)?, statistics)
    }

    /// As [`Self::open`], for a file that is already open. Without `statistics`, the released ones apply.
    pub fn new(file: WeightFile, statistics: Option<Statistics>) -> Result<Self> {
        let mut checkpoint = Checkpoint::new(file, &[&["state_dict"], &["gen_model"], &["generator"]], &[])?;
        let diffusers = checkpoint.names().any(|name| name.starts_with("decoder.conv_"));
        let [colours, ..] =
            checkpoint.shape::<5>(if diffusers { "decoder.conv_out.weight" } else { "decoder.head.2.weight" })?;
        let patchified = colours == 12;
        if diffusers {
            checkpoint.set_alias(move |name| names::diffusers_name(name, patchified));
        }
        let [channels, ..] = checkpoint.shape::<5>("conv2.weight")?;
        match statistics.or_else(|| Statistics::released(channels)) {
            Some(statistics) if [statistics.mean.len(), statistics.std.len()] == [channels; 2] => {
                Ok(Self { checkpoint, shape: LatentFormat { channels, patchified }, statistics })
            }
            _ => bail!(
                BadFile,
                "{}: no mean and deviation are known for its {channels} latent channels",
                checkpoint.file.path
            ),
        }
    }

    /// Checks every tensor of the decoder without reading any, and reports tensors that nothing uses.
    pub fn check_decoder(self, context: &Context, path: &str) -> Result<CheckedFile<Self>> {
        let dry_run = self.checkpoint.dry_run(context, |loader| Decoder::load(loader, &self))?;
        let others = ["encoder.", "conv1.", "quant_conv.", "dynamic_feature_projection_heads."];
        let for_encoding_or_training = |name: &str| others.iter().any(|prefix| name.starts_with(prefix));
        self.checkpoint.report_unused(context, &dry_run.names, for_encoding_or_training)?;
        Ok(CheckedFile { bytes: dry_run.bytes, file: self, path: path.to_owned() })
    }

    /// Checks every tensor of the encoder without reading any.
    pub fn check_encoder(self, context: &Context, path: &str) -> Result<CheckedFile<Self>> {
        let dry_run = self.checkpoint.dry_run(context, |loader| Encoder::load(loader, &self))?;
        Ok(CheckedFile { bytes: dry_run.bytes, file: self, path: path.to_owned() })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn video_frames_round_up_to_latent_frames() {
        assert_eq!([1, 2, 5, 6, 121, 147].map(super::latent_frames), [1, 2, 2, 3, 31, 38]);
        assert_eq!([0, 1, 2, 31].map(super::pixel_frames), [0, 1, 5, 121]);
    }
}
