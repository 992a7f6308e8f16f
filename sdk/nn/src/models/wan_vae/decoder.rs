//! The decoder, from latents to video frames: the publisher's `Decoder3d`.

use super::blocks::{MiddleBlock, NormedConv, PAST_FRAMES, ResidualBlock};
use super::{LatentFormat, StreamState, TIME_STRIDE, VaeFile};
use crate::{Conv, ConvCache, Duplicate, Linear, Loader, Norm, Residual, RowFormat, Upsample, WinogradConv};
use rillet_sdk::{Context, Dtype, Result, Tensor, share};

/// The widths after `conv1` and after each stage, as multiples of the last.
const WIDTHS: [usize; 5] = [4, 4, 4, 2, 1];
const STAGES: usize = 4;
const TEMPORAL_STAGES: usize = 2;
const MOST_STRIPS: usize = 4;
/// The rows before the last upsampling that a strip needs beyond its own: eight 3×3 convolutions follow, at twice the height.
const HALO: usize = 4;

/// The decoder's weights. Each video that it decodes has a [`StreamState`] of its own.
pub struct Decoder {
    /// The form of the latents that it takes.
    pub shape: LatentFormat,
    std: Tensor,
    mean: Tensor,
    post_quant: Linear,
    conv_in: Conv,
    middle: MiddleBlock,
    stages: Vec<Stage>,
    head: NormedConv,
}

struct Stage {
    blocks: Vec<ResidualBlock>,
    time_conv: Option<Conv>,
    upsample: Option<Upsample>,
}

impl Stage {
    fn load(loader: &Loader, shape: LatentFormat, index: usize, base: usize) -> Result<Self> {
        let part = |part: usize| match shape.patchified {
            true => loader.at(format!("upsamples.{index}.upsamples.{part}")),
            false => loader.at(format!("upsamples.{}", 4 * index + part)),
        };
        // In 2.1 each upsampling halves the width.
        let narrowing = if shape.patchified { 1 } else { 2 };
        let (inputs, width) = (base * WIDTHS[index] / if index == 0 { 1 } else { narrowing }, base * WIDTHS[index + 1]);
        let stage = Self {
            blocks: (0..3)
                .map(|block| ResidualBlock::load(&part(block), if block == 0 { inputs } else { width }, width, true))
                .collect::<Result<_>>()?,
            time_conv: (index < TEMPORAL_STAGES)
                .then(|| Conv::load(&part(3).at("time_conv"), &[2 * width, width, 3, 1, 1]))
                .transpose()?,
            upsample: (index + 1 < STAGES)
                .then(|| Upsample::load(&part(3).at("resample.1"), width / narrowing, width))
                .transpose()?,
        };
        loader.progress("loading the decoder", index + 1, STAGES).map(|()| stage)
    }

    /// The stage's residual blocks and temporal upsampling. Returns their result, and the stage's input for its
    /// shortcut.
    fn refine(&self, context: &Context, stream: &mut StreamState, first: bool, x: Residual) -> Result<[Tensor; 2]> {
        let (mut x, input) = ResidualBlock::chain(&self.blocks, context, &mut stream.history, x)?;
        let doubled = match &self.time_conv {
            Some(time_conv) if !first => {
                let (size, fill) =
                    (x.shape().to_vec(), |runs: &[Tensor]| x.finish_into_runs(context, Norm::default(), runs));
                time_conv.apply_unfolding(
                    context,
                    &stream.time_conv_history.extend(context, PAST_FRAMES, context.dtype(), &size, fill)?,
                    2,
                )?
            }
            _ => x.value(context)?,
        };
        Ok([doubled, input])
    }

    /// The stage's spatial upsampling. `x` is what `refine` returned, from its frame `start` on.
    fn upsample(
        &self,
        context: &Context,
        shape: LatentFormat,
        first: bool,
        start: usize,
        [x, input]: [Tensor; 2],
    ) -> Result<Residual> {
        let upsample = self.upsample.as_ref().expect("every stage but the last has one");
        let time_factor = if self.time_conv.is_some() { 2 } else { 1 };
        let dropped_frames = start + if first { time_factor - 1 } else { 0 };
        let shortcut = Duplicate { source: &input, time_factor, dropped_frames };
        upsample.apply(context, &x, shape.patchified.then_some(shortcut)).map(Residual::new)
    }
}

impl Decoder {
    /// Reads the weights through a loader of `file.checkpoint`.
    pub fn load(loader: &Loader, file: &VaeFile) -> Result<Self> {
        let (shape @ LatentFormat { channels, .. }, decoder) = (file.shape, loader.at("decoder"));
        let [_, base, ..] = file.checkpoint.shape::<5>("decoder.head.2.weight")?;
        let [std, mean] = file.statistics.denormalization(loader)?;
        Ok(Self {
            shape,
            std,
            mean,
            post_quant: Linear::load(&loader.at("conv2"), &[channels, channels, 1, 1, 1])?,
            conv_in: Conv::load(&decoder.at("conv1"), &[base * WIDTHS[0], channels, 3, 3, 3])?,
            middle: MiddleBlock::load(&decoder.at("middle"), base * WIDTHS[0], true)?,
            stages: (0..STAGES).map(|index| Stage::load(&decoder, shape, index, base)).collect::<Result<_>>()?,
            head: NormedConv::load(&decoder.at("head"), [0, 2], [base, 3 * shape.patch().pow(2)], false)?,
        })
    }

    /// Decodes the next `latents`, `[latent frames, Z, H, W]`, into `pixels`, which is [`Self::output_shape`] by 3
    /// colours, from −1 to 1. After an error, `stream` is no longer usable.
    pub fn decode(&self, context: &Context, stream: &mut StreamState, latents: &Tensor, pixels: &Tensor) -> Result<()> {
        let mut done = 0;
        for frame in 0..latents.shape()[0] {
            let count = if stream.latent_frames == 0 { 1 } else { TIME_STRIDE };
            self.decode_frame(
                context,
                stream,
                &latents.slice(0, frame..frame + 1),
                &pixels.slice(0, done..done + count),
            )?;
            done += count;
        }
        Ok(())
    }

    /// The number, the height and the width of the video frames that `latents` will give next in this stream.
    pub fn output_shape(&self, stream: &StreamState, latents: &Tensor) -> [usize; 3] {
        let ([frames, _, height, width], stride) = (latents.dims(), self.shape.stride());
        let skipped = if stream.latent_frames == 0 { TIME_STRIDE - 1 } else { 0 };
        [(frames * TIME_STRIDE).saturating_sub(skipped), height * stride, width * stride]
    }

    /// Decodes one latent frame, `[1, Z, H, W]`.
    fn decode_frame(
        &self,
        context: &Context,
        stream: &mut StreamState,
        latent: &Tensor,
        pixels: &Tensor,
    ) -> Result<()> {
        let first = stream.advance();
        let unscale = Norm { scale: Some(&self.std), shift: Some(&self.mean), ..Norm::default() };
        let z =
            Residual::new(context.stage(&latent.permute(&[0, 2, 3, 1]), Dtype::F32)?).normalize(context, unscale)?;
        let joined = stream.history.extend(context, PAST_FRAMES, context.dtype(), z.shape(), |runs| {
            self.post_quant.apply_into(context, &z, &runs[0])
        })?;
        let x = self.middle.apply(context, &mut stream.history, self.conv_in.apply(context, &joined)?)?;
        let [earliest, early, late, last] = &self.stages[..] else { unreachable!("there are four stages") };
        let x = earliest.upsample(context, self.shape, first, 0, earliest.refine(context, stream, first, x)?)?;
        let ([doubled, input], count) = (early.refine(context, stream, first, x)?, pixels.shape()[0]);
        // The last stage is by far the largest in memory, so it takes as few frames at a time as are fast.
        let takes_pairs = last.blocks[0].favours_pairs() && count > 1 && !stream.tiled;
        let (run, step) = if takes_pairs { (2, 2) } else { (if stream.tiled { 1 } else { count }, 1) };
        // Only `runs` holds the scratch of `doubled` and `input`, so upsampling the last run frees it.
        let runs: Vec<_> = (0..count)
            .step_by(run)
            .map(move |start| (start, [doubled.slice(0, start..start + run), input.clone()]))
            .collect();
        for (start, refined) in runs {
            let x = early.upsample(context, self.shape, first, start, refined)?;
            stream.late_history.rewind(stream.tiled);
            let (mut x, input) = ResidualBlock::chain(&late.blocks, context, &mut stream.late_history, x)?;
            let refined = [x.value(context)?, input];
            let part =
                move |frame: usize| (start + frame, refined.each_ref().map(|all| all.slice(0, frame..frame + step)));
            // As with `runs`, upsampling the last of these frees the scratch that they share.
            let parts: Vec<_> = (0..run).step_by(step).map(part).collect();
            drop(x);
            for (frame, refined) in parts {
                self.finish(context, stream, first, refined, &pixels.slice(0, frame..frame + step))?;
            }
        }
        Ok(())
    }

    /// The last upsampling and all that follows it, for one or two video frames.
    fn finish(
        &self,
        context: &Context,
        stream: &mut StreamState,
        first: bool,
        refined: [Tensor; 2],
        frames: &Tensor,
    ) -> Result<()> {
        let ([.., late, last], rows) = (&self.stages[..], refined[0].shape()[1]) else {
            unreachable!("there are four stages")
        };
        let strips = if stream.tiled { (rows / (4 * HALO)).clamp(1, MOST_STRIPS) } else { 1 };
        stream.strip_histories.resize_with(strips, ConvCache::default);
        // Each strip holds the input until it has been upsampled.
        for ((strip, history), refined) in stream.strip_histories.iter_mut().enumerate().zip(vec![refined; strips]) {
            let own = share(rows, strips, strip);
            let seen = own.start.saturating_sub(HALO)..rows.min(own.end + HALO);
            history.rewind(stream.tiled);
            history.take_spares(&mut stream.late_history);
            let x = late.upsample(context, self.shape, first, 0, refined.map(|all| all.slice(1, seen.clone())))?;
            let x = ResidualBlock::all(&last.blocks, context, history, x)?;
            let points = self.head.apply(context, history, x)?.value(context)?;
            stream.late_history.take_spares(history);
            let pixels = self.shape.patches_of(frames).slice(1, 2 * own.start..2 * own.end);
            let kept = points.slice(1, 2 * (own.start - seen.start)..2 * (own.end - seen.start));
            context.copy(&kept.reshape(pixels.shape()), &pixels)?;
        }
        Ok(())
    }

    /// About how much device memory a stream's cached frames and activations take, for each pixel of a latent frame.
    pub fn bytes_per_latent_pixel(context: &Context, file: &VaeFile, tiled: bool) -> usize {
        let (base, size) =
            (file.checkpoint.shape::<5>("decoder.head.2.weight").map_or(0, |shape| shape[1]), context.dtype().size());
        let stage = |index: usize| {
            let width = base * WIDTHS[index + 1];
            let inputs = base * WIDTHS[index] / if index == 0 || file.shape.patchified { 1 } else { 2 };
            let winograd = WinogradConv::format_for(context, [width; 2]);
            let last_frames = 1 + usize::from(winograd.is_some() && !tiled);
            let (is_last, frames) = (index + 1 == STAGES, [1, 2, TIME_STRIDE, last_frames][index]);
            let at_once =
                if tiled && index >= TEMPORAL_STAGES { 1 } else { frames.min(winograd.map_or(frames, |_| 2)) };
            let narrow = if winograd == Some(RowFormat::Int8) || Conv::suits_fp8(context, width) { 1 } else { size };
            let spare = if tiled { 0 } else { at_once.min(PAST_FRAMES) * (inputs + width) * narrow + width * size };
            let past = PAST_FRAMES * ((inputs + 5 * width) * narrow + width * size) + spare;
            // In tiles, the stage before keeps its input and its result at a quarter of the pixels.
            let waiting = if at_once < frames { frames * inputs * 3 / 8 } else { 0 };
            let passing = match winograd {
                Some(_) => (waiting + at_once * (inputs + 2 * width)) * size + 4 * width * narrow,
                None => (waiting + at_once * (inputs + 4 * width)) * size,
            };
            let (past, passing) = if tiled && is_last { (past * 9 / 8, passing / 3) } else { (past, passing) };
            // The early stages' scratch is used again by the later ones.
            (past + if index >= TEMPORAL_STAGES { passing } else { 0 }) << (2 * index)
        };
        (0..STAGES).map(stage).sum()
    }
}
