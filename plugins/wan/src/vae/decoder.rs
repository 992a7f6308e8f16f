//! From latents to pictures.

use super::parts::{Middle, NormedConv, PAST, Res};
use super::{Shape, Stream, VaeFile};
use rillet_nn::{Conv, Duplicate, Linear, Loader, Norm, Sum, Upsample};
use rillet_sdk::{Context, Dtype, Result, Tensor};

/// The widths after `conv1` and after each stage, as multiples of the last.
const WIDTHS: [usize; 5] = [4, 4, 4, 2, 1];
const STAGES: usize = 4;
const TEMPORAL_STAGES: usize = 2;

pub struct Decoder {
    pub shape: Shape,
    std: Tensor,
    mean: Tensor,
    post_quant: Linear,
    conv_in: Conv,
    middle: Middle,
    stages: Vec<Stage>,
    head: NormedConv,
}

struct Stage {
    blocks: Vec<Res>,
    time_conv: Option<Conv>,
    upsample: Option<Upsample>,
}

impl Stage {
    fn load(loader: &Loader, shape: Shape, index: usize, base: usize) -> Result<Self> {
        let part = |part: usize| match shape.packed {
            true => loader.at(format!("upsamples.{index}.upsamples.{part}")),
            false => loader.at(format!("upsamples.{}", 4 * index + part)),
        };
        // In 2.1 each upsampling halves the width.
        let narrowing = if shape.packed { 1 } else { 2 };
        let (inputs, width) = (base * WIDTHS[index] / if index == 0 { 1 } else { narrowing }, base * WIDTHS[index + 1]);
        let stage = Self {
            blocks: (0..3)
                .map(|block| Res::load(&part(block), if block == 0 { inputs } else { width }, width, true))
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

    /// Gives what is to be upsampled, and the stage's input.
    fn refine(&self, context: &Context, stream: &mut Stream, first: bool, x: Sum) -> Result<[Tensor; 2]> {
        let (mut x, input) = Res::chain(&self.blocks, context, &mut stream.history, x)?;
        let doubled = match &self.time_conv {
            Some(time_conv) if !first => {
                let (size, fill) =
                    (x.shape().to_vec(), |runs: &[Tensor]| x.finish_into_runs(context, Norm::default(), runs));
                time_conv.apply_unfolding(
                    context,
                    &stream.later_history.extend(context, PAST, context.dtype(), &size, fill)?,
                    2,
                )?
            }
            _ => x.value(context)?,
        };
        Ok([doubled, input])
    }

    fn upsample(&self, context: &Context, shape: Shape, first: bool, [x, input]: [Tensor; 2]) -> Result<Sum> {
        let upsample = self.upsample.as_ref().expect("every stage but the last has one");
        let time_factor = if self.time_conv.is_some() { 2 } else { 1 };
        let shortcut =
            Duplicate { source: &input, time_factor, dropped_frames: if first { time_factor - 1 } else { 0 } };
        upsample.apply(context, &x, shape.packed.then_some(shortcut)).map(Sum::new)
    }
}

impl Decoder {
    pub fn load(loader: &Loader, file: &VaeFile) -> Result<Self> {
        let (shape @ Shape { channels, .. }, decoder) = (file.shape, loader.at("decoder"));
        let [_, base, ..] = file.checkpoint.shape::<5>("decoder.head.2.weight")?;
        Ok(Self {
            shape,
            std: file.statistics.table(loader.context, |_, std| std)?,
            mean: file.statistics.table(loader.context, |mean, _| mean)?,
            post_quant: Linear::load(&loader.at("conv2"), &[channels, channels, 1, 1, 1])?,
            conv_in: Conv::load(&decoder.at("conv1"), &[base * WIDTHS[0], channels, 3, 3, 3])?,
            middle: Middle::load(&decoder.at("middle"), base * WIDTHS[0], true)?,
            stages: (0..STAGES).map(|index| Stage::load(&decoder, shape, index, base)).collect::<Result<_>>()?,
            head: NormedConv::load(&decoder.at("head"), [0, 2], [base, 3 * shape.pack().pow(2)], false)?,
        })
    }

    /// Decodes one latent frame, `[1, Z, H, W]`, into `[pictures, height, width, 3]`.
    pub fn decode(&self, context: &Context, stream: &mut Stream, latent: &Tensor, pictures: &Tensor) -> Result<()> {
        let first = stream.advance();
        let unscale = Norm { scale: Some(&self.std), shift: Some(&self.mean), ..Norm::default() };
        let z = Sum::new(context.stage(&latent.permute(&[0, 2, 3, 1]), Dtype::F32)?).normalize(context, unscale)?;
        let joined = stream.history.extend(context, PAST, context.dtype(), z.shape(), |runs| {
            self.post_quant.apply_into(context, &z, &runs[0])
        })?;
        let mut x = self.middle.apply(context, &mut stream.history, self.conv_in.apply(context, &joined)?)?;
        let [early @ .., late, last] = &self.stages[..] else { unreachable!("there are four stages") };
        for stage in early {
            x = stage.upsample(context, self.shape, first, stage.refine(context, stream, first, x)?)?;
        }
        let (refined, history) = (late.refine(context, stream, first, x)?, &mut stream.final_history);
        // The last stage is by far the largest in memory, so it takes one picture at a time.
        for picture in 0..pictures.shape()[0] {
            let part = |all: &Tensor| all.slice(0, picture..picture + 1);
            history.rewind();
            let x = Res::all(
                &last.blocks,
                context,
                history,
                late.upsample(context, self.shape, first, refined.each_ref().map(part))?,
            )?;
            let (points, pixels) =
                (self.head.apply(context, history, x)?.value(context)?, self.shape.points_of(&part(pictures)));
            context.copy(&points.reshape(pixels.shape()), &pixels)?;
        }
        Ok(())
    }
}
