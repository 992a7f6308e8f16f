//! The Wan 2.1 and 2.2 VAEs, and the light ones, which are narrower. Activations are `[T, H, W, C]`.
//!
//! Both directions go a latent frame at a time, the video's first frame being a chunk of its own.

mod decoder;
mod encoder;
mod names;
mod parts;
mod statistics;

pub use decoder::Decoder;
pub use encoder::Encoder;
pub use statistics::Statistics;

use rillet_nn::{Checkpoint, ConvCache};
use rillet_sdk::{Context, Map, Result, Saved, Tensor, WeightFile, bail};

/// Pictures to each latent frame but the first.
pub const TIME_STRIDE: usize = 4;

#[derive(Clone, Copy)]
pub struct Shape {
    /// The latents' channels.
    pub channels: usize,
    /// 2.2 packs 2×2 pixels into a point, and has shortcuts around its stages.
    pub packed: bool,
}

impl Shape {
    /// Pixels to a point, on each side.
    fn pack(self) -> usize {
        if self.packed { 2 } else { 1 }
    }

    /// Pixels to a latent point, on each side.
    pub fn stride(self) -> usize {
        8 * self.pack()
    }

    /// `[T, height, width, 3]` as `[T, H, W, colour, dx, dy]`, whose last three axes are a point's channels.
    fn points_of(self, pixels: &Tensor) -> Tensor {
        pixels.split(2, self.pack()).split(1, self.pack()).permute(&[0, 1, 3, 5, 4, 2])
    }
}

/// How far through a video one direction is.
#[derive(Default)]
pub struct Stream {
    pub latent_frames: usize,
    /// For the convolutions that see every frame.
    history: ConvCache,
    /// For those of the upsampling in time, which begin with the second.
    later_history: ConvCache,
    /// For those after the last upsampling in time.
    late_history: ConvCache,
    /// For those after the last upsampling, which take one picture at a time: one for each strip.
    final_histories: Vec<ConvCache>,
    /// Whether the decoder takes its largest stages in parts. It is settled at the first frame.
    pub tiled: bool,
}

impl Stream {
    pub fn save(&self) -> Map {
        Map::new()
            .with("latent_frames", self.latent_frames)
            .with("history", self.history.save())
            .with("later_history", self.later_history.save())
            .with("late_history", self.late_history.save())
            .with(
                "strips",
                self.final_histories.iter().map(|strip| Map::new().with("history", strip.save())).collect::<Vec<_>>(),
            )
            .with("tiled", self.tiled)
    }

    pub fn restore(context: &Context, state: Saved) -> Result<Self> {
        let history = |name| ConvCache::restore(context, &state.parts(name));
        let strip = |strip: Saved| ConvCache::restore(context, &strip.parts("history"));
        Ok(Self {
            latent_frames: state.plain("latent_frames")?,
            history: history("history")?,
            later_history: history("later_history")?,
            late_history: history("late_history")?,
            final_histories: state.parts("strips").into_iter().map(strip).collect::<Result<_>>()?,
            tiled: state.plain("tiled")?,
        })
    }

    /// Starts the next chunk, and gives whether it is the video's first frame.
    fn advance(&mut self) -> bool {
        self.history.rewind(self.tiled);
        self.later_history.rewind(self.tiled);
        self.latent_frames += 1;
        self.latent_frames == 1
    }
}

pub struct VaeFile {
    pub checkpoint: Checkpoint,
    pub shape: Shape,
    pub statistics: Statistics,
}

impl VaeFile {
    /// Takes the tensor names of Wan or of diffusers. Without `statistics`, the released ones apply.
    pub fn open(file: WeightFile, statistics: Option<Statistics>) -> Result<Self> {
        let mut checkpoint = Checkpoint::new(file, &[&["state_dict"], &["gen_model"], &["generator"]], &[])?;
        let diffusers = checkpoint.names().any(|name| name.starts_with("decoder.conv_"));
        let [colours, ..] =
            checkpoint.shape::<5>(if diffusers { "decoder.conv_out.weight" } else { "decoder.head.2.weight" })?;
        let packed = colours == 12;
        if diffusers {
            checkpoint.set_alias(move |name| names::diffusers_name(name, packed));
        }
        let [channels, ..] = checkpoint.shape::<5>("conv2.weight")?;
        match statistics.or_else(|| Statistics::released(channels)) {
            Some(statistics) if [statistics.mean.len(), statistics.std.len()] == [channels; 2] => {
                Ok(Self { checkpoint, shape: Shape { channels, packed }, statistics })
            }
            _ => bail!(
                BadFile,
                "{}: no mean and deviation are known for its {channels} latent channels",
                checkpoint.file.path
            ),
        }
    }

    /// Whether a stored name is one that only the encoder, or only training, would use.
    pub fn is_not_for_decoding(name: &str) -> bool {
        ["encoder.", "conv1.", "quant_conv.", "dynamic_feature_projection_heads."]
            .iter()
            .any(|prefix| name.starts_with(prefix))
    }
}
