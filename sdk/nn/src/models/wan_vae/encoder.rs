//! The encoder, from video frames to latents: the publisher's `Encoder3d`.

use super::blocks::{MiddleBlock, NormedConv, PAST_FRAMES, ResidualBlock};
use super::{LatentFormat, StreamState, TIME_STRIDE, VaeFile, pixel_frames};
use crate::{Conv, ConvCache, Linear, Loader, Norm, Residual, with_frames};
use rillet_sdk::{Context, Dtype, Geometry, Matmul, Result, Tensor, ensure};
use std::ops::Range;

/// The widths after `conv1` and after each stage, as multiples of the first.
const WIDTHS: [usize; 5] = [1, 1, 2, 4, 4];
const STAGES: usize = 4;
/// How many earlier chunks the result of each of the first stages depends on. A stage adds two frames for each of its four causal
/// convolutions, and the first two for `conv1`, the others one for their `time_conv`. A chunk has 4, 4 and 2 frames in these stages.
const CHUNKS_SEEN: [usize; 3] = [3, 3 + 3, 3 + 3 + 5];

/// The result of the first stages, once all the chunks that it depends on are equal. Another such chunk changes neither it nor
/// those stages' cached frames.
pub(super) struct Settled {
    stages: usize,
    /// The place in the cache of the convolution that follows them.
    position: usize,
    output: Tensor,
}

/// The encoder's weights.
pub struct Encoder {
    /// The form of the latents that it gives.
    pub shape: LatentFormat,
    conv_in: Conv,
    stages: Vec<Stage>,
    middle: MiddleBlock,
    head: NormedConv,
    quant: Linear,
    scale: Tensor,
    shift: Tensor,
}

struct Stage {
    blocks: Vec<ResidualBlock>,
    resample: Option<Conv>,
    time_conv: Option<Conv>,
}

impl Stage {
    fn load(loader: &Loader, shape: LatentFormat, index: usize, base: usize) -> Result<Self> {
        let part = |part: usize| match shape.patchified {
            true => loader.at(format!("downsamples.{index}.downsamples.{part}")),
            false => loader.at(format!("downsamples.{}", 3 * index + part)),
        };
        let (inputs, width) = (base * WIDTHS[index], base * WIDTHS[index + 1]);
        let strided = |name: &str, shape: &[usize], stride, pad_after| {
            let mut conv = Conv::load(&part(2).at(name), shape)?;
            conv.geometry = Geometry { stride, pad_before: [0; 3], pad_after };
            Ok(conv)
        };
        Ok(Self {
            blocks: vec![
                ResidualBlock::load(&part(0), inputs, width, false)?,
                ResidualBlock::load(&part(1), width, width, false)?,
            ],
            resample: (index + 1 < STAGES)
                .then(|| strided("resample.1", &[width, width, 3, 3], [1, 2, 2], [0, 1, 1]))
                .transpose()?,
            time_conv: matches!(index, 1 | 2)
                .then(|| strided("time_conv", &[width, width, 3, 1, 1], [2, 1, 1], [0; 3]))
                .transpose()?,
        })
    }

    fn apply(
        &self,
        context: &Context,
        history: &mut ConvCache,
        shape: LatentFormat,
        first: bool,
        x: Residual,
    ) -> Result<Residual> {
        let (mut x, input) = ResidualBlock::chain(&self.blocks, context, history, x)?;
        if let Some(resample) = &self.resample {
            x = resample.apply(context, &[x.value(context)?])?;
        }
        if let Some(time_conv) = &self.time_conv {
            let size = x.shape().to_vec();
            let joined = history.extend(context, 1, context.dtype(), &size, |runs| {
                x.normalize_into_runs(context, Norm::default(), runs)
            })?;
            if !first {
                x = time_conv.apply(context, &joined)?;
            }
        }
        if shape.patchified {
            let shortcut = if self.resample.is_some() {
                average_down(context, &input, self.time_conv.is_some(), x.shape())?
            } else {
                input
            };
            x.add(context, shortcut, None)?;
        }
        Ok(x)
    }
}

/// The shortcut of Wan 2.2's downsampling (`AvgDown3D`): folds each 2×2 cell of `x` into channels, and averages
/// neighbouring channels down to `shape`.
fn average_down(context: &Context, x: &Tensor, temporal: bool, shape: &[usize]) -> Result<Tensor> {
    let ([frames, height, width, channels], factor) = (x.dims(), 1 + usize::from(temporal));
    // The video's first frame has a frame of zeros before it.
    let padded = context.activations(&[shape[0] * factor, height, width, channels])?;
    context.zero(&padded)?;
    context.copy(x, &padded.slice(0, shape[0] * factor - frames..shape[0] * factor))?;
    let cells = context
        .stage(&padded.split(2, 2).split(1, 2).split(0, factor).permute(&[0, 2, 4, 6, 1, 3, 5]), context.dtype())?;
    let (depth, out) = (4 * factor * channels, context.activations(shape)?);
    let group = depth / shape[3];
    let weights = (0..shape[3] * depth)
        .map(|index| if index % depth / group == index / depth { 1.0 / group as f32 } else { 0.0 });
    let averaging = context.stage(&Tensor::from_f32(weights.collect(), &[shape[3], depth]), context.dtype())?;
    context
        .matmul(Matmul::new(&cells.reshape(&[cells.elements() / depth, depth]), &averaging, &out.as_rows()))
        .map(|()| out)
}

impl Encoder {
    /// Reads the weights through a loader of `file.checkpoint`.
    pub fn load(loader: &Loader, file: &VaeFile) -> Result<Self> {
        let (shape @ LatentFormat { channels, .. }, encoder) = (file.shape, loader.at("encoder"));
        let [base, ..] = file.checkpoint.shape::<5>("encoder.conv1.weight")?;
        let [scale, shift] = file.statistics.normalization(loader)?;
        Ok(Self {
            shape,
            conv_in: Conv::load(&encoder.at("conv1"), &[base, 3 * shape.patch().pow(2), 3, 3, 3])?,
            stages: (0..STAGES).map(|index| Stage::load(&encoder, shape, index, base)).collect::<Result<_>>()?,
            middle: MiddleBlock::load(&encoder.at("middle"), base * WIDTHS[STAGES], false)?,
            head: NormedConv::load(&encoder.at("head"), [0, 2], [base * WIDTHS[STAGES], 2 * channels], false)?,
            quant: Linear::load_with_output_type(
                &loader.at("conv1"),
                &[2 * channels, 2 * channels, 1, 1, 1],
                Dtype::F32,
            )?,
            scale,
            shift,
        })
    }

    /// Encodes a whole video, floats `[1 + 4k, 3, height, width]` from −1 to 1. Returns the mean of its latents, f32
    /// `[1 + k, Z, H, W]`, in memory that may be kept.
    pub fn encode(&self, context: &Context, video: &Tensor) -> Result<Tensor> {
        let (_range, [count, _, height, width]) = (context.trace(c"encode video"), video.dims());
        let fewer = count - (count - 1) % TIME_STRIDE;
        ensure!(
            count == fewer,
            InvalidArgument,
            "{count} frames are not 1 + 4k; the nearest counts are {fewer} and {}",
            fewer + TIME_STRIDE
        );
        let [rows, columns] = self.shape.latent_size([height, width])?;
        let (latents, mut stream) = (
            context.owned(Dtype::F32, &[1 + count / TIME_STRIDE, self.shape.channels, rows, columns])?,
            StreamState::default(),
        );
        for frame in 0..latents.shape()[0] {
            let pixels = video.slice(0, Self::chunk_of(frame));
            self.encode_chunk(context, &mut stream, &pixels, &latents.at(0, frame))?;
        }
        context.check_finite(&latents, c"the encoded latents").map(|()| latents)
    }

    /// The video frames that a latent frame is made from.
    pub fn chunk_of(latent_frame: usize) -> Range<usize> {
        pixel_frames(latent_frame)..pixel_frames(latent_frame + 1)
    }

    /// About how much device memory a stream's cached frames and activations take, for each pixel of a latent frame.
    pub fn bytes_per_latent_pixel(context: &Context, file: &VaeFile) -> usize {
        let base = file.checkpoint.shape::<5>("encoder.conv1.weight").map_or(0, |shape| shape[0]);
        let frame = |index: usize| (base * WIDTHS[index + 1]) << (2 * (STAGES - 1 - index));
        // A stage has four causal convolutions, and one set of spare frames.
        let past: usize = (0..STAGES).map(|index| 5 * PAST_FRAMES * frame(index)).sum();
        (past + 4 * TIME_STRIDE * frame(0)) * context.dtype().size()
    }

    /// Encodes the next `pixels`, floats `[T, 3, height, width]`, into `latent`, `[Z, H, W]`. `T` is 1 for a video's first chunk, and 4
    /// for each later one. After an error, `stream` is no longer usable.
    pub fn encode_chunk(
        &self,
        context: &Context,
        stream: &mut StreamState,
        pixels: &Tensor,
        latent: &Tensor,
    ) -> Result<()> {
        let mean = self.moments(context, stream, pixels)?.slice(1, 0..self.shape.channels);
        context.copy(&mean.split(0, latent.shape()[2]).permute(&[2, 0, 1]), latent)
    }

    /// As [`Self::encode_chunk`], but returns f32 `[H · W, 2 Z]` in scratch memory: for each latent pixel the normalised
    /// mean, and then the log-variance as the network gives it.
    pub fn moments(&self, context: &Context, stream: &mut StreamState, pixels: &Tensor) -> Result<Tensor> {
        let (first, history) = (stream.advance(), &mut stream.history);
        let points = self.shape.patches_of(&pixels.permute(&[0, 2, 3, 1]));
        let size = [&points.shape()[..3], &[3 * self.shape.patch().pow(2)]].concat();
        let fill = |runs: &[Tensor]| {
            with_frames(runs).try_for_each(|(frames, run)| {
                let points = points.slice(0, frames);
                context.copy(&points, &run.reshape(points.shape()))
            })
        };
        let repeats = std::mem::take(&mut stream.repeats);
        stream.settled.take_if(|settled| repeats <= CHUNKS_SEEN[settled.stages - 1]);
        let (mut x, skipped) = match &stream.settled {
            Some(Settled { stages, position, output }) => {
                history.skip_to(*position);
                let x = context.activations(output.shape())?;
                context.copy(output, &x).map(|()| (Residual::new(x), *stages))?
            }
            None => (
                self.conv_in.apply(context, &history.extend(context, PAST_FRAMES, context.dtype(), &size, fill)?)?,
                0,
            ),
        };
        for (index, stage) in self.stages.iter().enumerate().skip(skipped) {
            x = stage.apply(context, history, self.shape, first, x)?;
            if CHUNKS_SEEN.get(index) == Some(&repeats) {
                let output = context.keep(&x.value(context)?, context.dtype())?;
                stream.settled = Some(Settled { stages: index + 1, position: history.position(), output });
            }
        }
        let x = self.middle.apply(context, history, x)?;
        let moments = self.quant.apply(context, &self.head.apply(context, history, x)?.value(context)?)?;
        let mean = moments.as_rows().slice(1, 0..self.shape.channels);
        Norm { scale: Some(&self.scale), shift: Some(&self.shift), ..Norm::default() }.apply(context, &mean, &mean)?;
        Ok(moments.as_rows())
    }
}
