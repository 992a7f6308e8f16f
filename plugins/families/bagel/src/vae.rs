//! FLUX's VAE. Activations are `[1, H, W, C]`.

use rillet_nn::autoencoder::{Middle, NormedConv, Res, Time, sample_latent};
use rillet_nn::{Conv, Loader, Upsample, combine};
use rillet_sdk::{Context, Dtype, Geometry, Result, Tensor};

const LEVELS: usize = 4;
pub const DOWNSAMPLE: usize = 1 << (LEVELS - 1);
const SCALE: f64 = 0.3611;
const SHIFT: f64 = 0.1159;
const TIME: Time = Time::Absent;

/// No config gives the widths.
fn level_widths(loader: &Loader, levels: &str) -> Result<Vec<usize>> {
    (0..LEVELS)
        .map(|level| Ok(loader.checkpoint.shape::<4>(&format!("{levels}.{level}.block.0.conv1.weight"))?[0]))
        .collect()
}

pub struct Encoder {
    conv_in: Conv,
    levels: Vec<(Vec<Res>, Option<Conv>)>,
    middle: Middle,
    head: NormedConv,
}

impl Encoder {
    pub fn load(loader: &Loader, channels: usize) -> Result<Self> {
        let (widths, loader) = (level_widths(loader, "encoder.down")?, loader.at("encoder"));
        let level = |index: usize| {
            let (loader, width) = (loader.at("down").at(index), widths[index]);
            let mut halving =
                (index + 1 < LEVELS).then(|| TIME.conv(&loader.at("downsample.conv"), width, width)).transpose()?;
            halving.iter_mut().for_each(|conv| {
                conv.geometry = Geometry { stride: [1, 2, 2], pad_before: [0; 3], pad_after: [0, 1, 1] }
            });
            Ok((Res::chain(&loader, 2, TIME, widths[index.saturating_sub(1)], width)?, halving))
        };
        Ok(Self {
            conv_in: TIME.conv(&loader.at("conv_in"), 3, widths[0])?,
            levels: (0..LEVELS).map(level).collect::<Result<_>>()?,
            middle: Middle::load(&loader.at("mid"), TIME, widths[LEVELS - 1])?,
            head: NormedConv::load(&loader, "_out", TIME, widths[LEVELS - 1], 2 * channels)?,
        })
    }

    /// Encodes pixels `[H, W, 3]`, and samples a latent on the host with standard normal `noise`, both `[Z, H / 8, W /
    /// 8]`.
    pub fn encode(&self, context: &Context, pixels: &Tensor, noise: &Tensor) -> Result<Tensor> {
        let _range = context.trace(c"encode");
        let mut x = self.conv_in.apply_adding(
            context,
            &context.stage(&pixels.split(0, pixels.shape()[0]), context.dtype())?,
            None,
        )?;
        for (blocks, halving) in &self.levels {
            x = blocks.iter().try_fold(x, |x, block| block.apply(context, x))?;
            if let Some(conv) = halving {
                x = conv.apply_adding(context, &x, None)?;
            }
        }
        let moments = self.head.apply(context, self.middle.apply(context, x)?, None)?;
        sample_latent(context, &moments, noise, |mean, log_variance, noise| {
            SCALE as f32 * (mean + (log_variance / 2.0).exp() * noise - SHIFT as f32)
        })
    }
}

pub struct Decoder {
    conv_in: Conv,
    middle: Middle,
    /// The widest first.
    levels: Vec<(Vec<Res>, Option<Upsample>)>,
    head: NormedConv,
}

impl Decoder {
    pub fn load(loader: &Loader, channels: usize) -> Result<Self> {
        let (widths, loader) = (level_widths(loader, "decoder.up")?, loader.at("decoder"));
        let level = |index: usize| {
            let (loader, width) = (loader.at("up").at(index), widths[index]);
            let doubling =
                (index > 0).then(|| Upsample::load(&loader.at("upsample.conv"), width, width)).transpose()?;
            Ok((Res::chain(&loader, 3, TIME, widths[(index + 1).min(LEVELS - 1)], width)?, doubling))
        };
        Ok(Self {
            conv_in: TIME.conv(&loader.at("conv_in"), channels, widths[LEVELS - 1])?,
            middle: Middle::load(&loader.at("mid"), TIME, widths[LEVELS - 1])?,
            levels: (0..LEVELS).rev().map(level).collect::<Result<_>>()?,
            head: NormedConv::load(&loader, "_out", TIME, widths[0], 3)?,
        })
    }

    /// Decodes a latent `[Z, H, W]` to pixels `[8 H, 8 W, 3]` in scratch memory.
    pub fn decode(&self, context: &Context, latent: &Tensor) -> Result<Tensor> {
        let (_range, z) = (
            context.trace(c"decode"),
            context.stage(&latent.split(0, latent.shape()[0]).permute(&[0, 2, 3, 1]), Dtype::F32)?,
        );
        let (one, unscaled) =
            (context.stage(&Tensor::from_f32(vec![1.0], &[1]), Dtype::F32)?, context.activations(z.shape())?);
        combine(context, &[(SCALE.recip(), &z), (SHIFT, &one)], &unscaled)?;
        let mut x = self.middle.apply(context, self.conv_in.apply_adding(context, &unscaled, None)?)?;
        for (blocks, doubling) in &self.levels {
            x = blocks.iter().try_fold(x, |x, block| block.apply(context, x))?;
            if let Some(upsample) = doubling {
                x = upsample.apply(context, &x, None)?;
            }
        }
        Ok(self.head.apply(context, x, None)?.at(0, 0))
    }
}
