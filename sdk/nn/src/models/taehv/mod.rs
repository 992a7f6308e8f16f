//! TAEHV (<https://github.com/madebyollin/taehv>), the tiny autoencoder that stands in for Wan's VAEs, and LightTAE, which has
//! the same layers.
//!
//! Open a [`TaehvFile`], and load a [`Decoder`] or an [`Encoder`] from it. Both work on one latent frame at a time, which stands
//! for [`TIME_STRIDE`](super::wan_vae::TIME_STRIDE) video frames. Activations are `[T, H, W, C]`. Every convolution has a stride
//! of 1, so that it runs on rillet's own kernels and a CUDA graph can record it.

mod decoder;
mod encoder;
mod layers;

pub use decoder::Decoder;
pub use encoder::Encoder;

use super::wan_vae::{LatentFormat, Statistics};
use crate::{CheckedFile, Checkpoint};
use rillet_sdk::{Context, Graphs, Map, Result, Saved, Tensor, WeightFile, ensure, error};

/// The last layer's weight, which no other kind of file has.
const MARK: &str = "decoder.22.weight";
/// The stages of either half, and the memory blocks of each stage.
const STAGES: usize = 3;
const BLOCKS: usize = 3;
/// The convolution kernels read and write channels in runs of 16 bytes.
const CHANNEL_RUN: usize = 8;

/// An opened TAEHV checkpoint. No weights are read until a [`Decoder`] or an [`Encoder`] is loaded from it.
pub struct TaehvFile {
    /// The tensors of both halves.
    pub checkpoint: Checkpoint,
    /// The form of the latents.
    pub shape: LatentFormat,
    /// LightTAE works on the VAE's own latents, and so needs their statistics. TAEHV works on the normalised ones.
    pub statistics: Option<Statistics>,
}

impl TaehvFile {
    /// Whether a file holds a TAEHV, or one of its variants.
    pub fn is_in(file: &WeightFile) -> bool {
        file.tensors.contains_key(MARK) || file.tensors.contains_key("encoder.4.conv.0.weight")
    }

    /// Only `lighttae` in the file's name tells LightTAE from TAEHV.
    pub fn new(file: WeightFile) -> Result<Self> {
        let checkpoint = Checkpoint::new(file, &[], &[])?;
        let path = &checkpoint.file.path;
        ensure!(
            !checkpoint.has("decoder.0.weight"),
            Unsupported,
            "{path} is taew2_2_super, whose decoder is not implemented; use taew2_2"
        );
        let ([_, channels, ..], [colours, ..]) =
            (checkpoint.shape::<4>("decoder.1.weight")?, checkpoint.shape::<4>(MARK)?);
        let is_light =
            path.rsplit(std::path::is_separator).next().is_some_and(|name| name.to_lowercase().contains("lighttae"));
        let unknown = || error!(BadFile, "{path}: no mean and deviation are known for its {channels} latent channels");
        let statistics = is_light.then(|| Statistics::released(channels).ok_or_else(unknown)).transpose()?;
        Ok(Self { shape: LatentFormat { channels, patchified: colours == 12 }, statistics, checkpoint })
    }

    /// Checks every tensor of the decoder without reading any, and reports tensors that nothing uses.
    pub fn check_decoder(self, context: &Context, path: &str) -> Result<CheckedFile<Self>> {
        let dry_run = self.checkpoint.dry_run(context, |loader| Decoder::load(loader, &self))?;
        self.checkpoint.report_unused(context, &dry_run.names, |name| name.starts_with("encoder."))?;
        Ok(CheckedFile { bytes: dry_run.bytes, file: self, path: path.to_owned() })
    }

    /// Checks every tensor of the encoder without reading any, and reports tensors that nothing uses.
    pub fn check_encoder(self, context: &Context, path: &str) -> Result<CheckedFile<Self>> {
        let dry_run = self.checkpoint.dry_run(context, |loader| Encoder::load(loader, &self))?;
        self.checkpoint.report_unused(context, &dry_run.names, |name| name.starts_with("decoder."))?;
        Ok(CheckedFile { bytes: dry_run.bytes, file: self, path: path.to_owned() })
    }
}

/// A view of `[T, height, width, 3]` as `[T, H, W, colour, dy, dx]`, whose last three axes are TAEHV's channels. Wan 2.2's VAE has
/// `dx` before `dy`.
fn patches_of(shape: LatentFormat, pixels: &Tensor) -> Tensor {
    pixels.split(2, shape.patch()).split(1, shape.patch()).permute(&[0, 1, 3, 5, 2, 4])
}

/// The first channels of `points`, `[T, H, W, C]`, in the shape that [`patches_of`] gives.
fn colours_of(shape: LatentFormat, points: &Tensor) -> Tensor {
    let patch = shape.patch();
    points.slice(3, 0..3 * patch * patch).split(3, patch * patch).split(4, patch)
}

/// What one half remembers of a video. A new video starts from the default. A state belongs to one [`Decoder`] or [`Encoder`] and
/// to one object, and its frames have one size.
#[derive(Default)]
pub struct StreamState {
    /// Each memory block's last input, `[1, H, W, C]`; none before the first frame.
    past: Vec<Tensor>,
    /// The network's input and output, at addresses that a graph can keep.
    ends: Option<[Tensor; 2]>,
    /// By the address of the network's first weight.
    graphs: Graphs<usize>,
}

impl StreamState {
    /// The state, for an object's `save`.
    pub fn save(&self) -> Map {
        Map::new().with("past", self.past.clone())
    }

    /// Reads what [`Self::save`] gave.
    pub fn restore(context: &Context, state: Saved) -> Result<Self> {
        let past = state.tensors("past").map(|frame| context.keep(frame, context.dtype())).collect::<Result<_>>()?;
        Ok(Self { past, ..Self::default() })
    }

    /// The input and the output, which have the shapes `ends`. `stages` has the shape of a frame in each stage. The first call makes
    /// them, and `prepare` then gets the input.
    fn buffers(
        &mut self,
        context: &Context,
        ends: [[usize; 4]; 2],
        stages: [[usize; 4]; STAGES],
        prepare: impl FnOnce(&Tensor) -> Result<()>,
    ) -> Result<[Tensor; 2]> {
        let shapes = || stages.iter().flat_map(|shape| [shape.as_slice(); BLOCKS]);
        if self.past.is_empty() {
            self.past = shapes().map(|shape| context.zeros(context.dtype(), shape)).collect::<Result<_>>()?;
        }
        ensure!(
            self.past.iter().map(Tensor::shape).eq(shapes()),
            State,
            "the frames that came before are of another size or another network"
        );
        if self.ends.is_none() {
            let [input, output] = ends.map(|shape| context.zeros(context.dtype(), &shape));
            let ends = [input?, output?];
            prepare(&ends[0])?;
            self.ends = Some(ends);
        }
        Ok(self.ends.clone().expect("just made"))
    }
}
