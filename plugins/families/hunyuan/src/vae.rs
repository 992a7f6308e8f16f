//! The VAE, which sees an image as four frames. Activations are `[T, H, W, C]`.

use crate::config::VaeConfig;
use rillet_nn::autoencoder::{Middle, NormedConv, Res, Time, sample_latent};
use rillet_nn::{Conv, Loader, combine};
use rillet_sdk::{Context, Dtype, Matmul, Result, Tensor, ensure};

const FRAMES: usize = 4;

/// A shortcut with no weights, as a matrix: it averages runs of channels, or repeats each in place.
struct Regrouping(Tensor);

/// A convolution that changes the size, and its shortcut.
struct Resampler {
    conv: Conv,
    shortcut: Regrouping,
    /// The frames to a cell, which is 2 × 2 points.
    frames: usize,
}

impl Regrouping {
    fn load(loader: &Loader, from: usize, to: usize) -> Result<Self> {
        ensure!(
            from.max(to).is_multiple_of(from.min(to)),
            Unsupported,
            "config.json: the VAE cannot make {to} channels of {from}"
        );
        let (averaged, repeated) = ((from / to).max(1), (to / from).max(1));
        loader
            .constant([to, from], |output, input| f32::from(output / repeated == input / averaged) / averaged as f32)
            .map(Self)
    }

    fn add_into(&self, context: &Context, x: &Tensor, out: &Tensor) -> Result<()> {
        context.matmul(Matmul {
            accumulate: true,
            constant_b: true,
            ..Matmul::new(&x.as_rows(), &self.0, &out.as_rows())
        })
    }
}

impl Resampler {
    /// `[T, H, W, C]` as `[cell in time, down, across, frame, y, x, C]`, which is the order of its folded form.
    fn cells(&self, x: &Tensor) -> Tensor {
        x.split(2, 2).split(1, 2).split(0, self.frames).permute(&[0, 2, 4, 1, 3, 5, 6])
    }

    fn fold(&self, context: &Context, x: &Tensor) -> Result<Tensor> {
        let [frames, height, width, channels] = x.dims();
        Ok(context.stage(&self.cells(x), x.dtype())?.reshape(&[
            frames / self.frames,
            height / 2,
            width / 2,
            4 * self.frames * channels,
        ]))
    }

    fn halve(&self, context: &Context, x: Tensor) -> Result<Tensor> {
        let out = self.fold(context, &self.conv.apply_adding(context, &x, None)?)?;
        self.shortcut.add_into(context, &self.fold(context, &x)?, &out).map(|()| out)
    }

    fn double(&self, context: &Context, x: Tensor) -> Result<Tensor> {
        let folded = self.conv.apply_adding(context, &x, None)?;
        self.shortcut.add_into(context, &x, &folded)?;
        drop(x);
        let [frames, height, width, channels] = folded.dims();
        let out = context.activations(&[frames * self.frames, 2 * height, 2 * width, channels / (4 * self.frames)])?;
        context.copy(&folded.reshape(self.cells(&out).shape()), &self.cells(&out)).map(|()| out)
    }
}

type Level = (Vec<Res>, Option<Resampler>);

fn run_levels(
    context: &Context,
    levels: &[Level],
    x: Tensor,
    resample: fn(&Resampler, &Context, Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    levels.iter().try_fold(x, |x, (blocks, resampler)| {
        let x = blocks.iter().try_fold(x, |x, block| block.apply(context, x))?;
        if let Some(resampler) = resampler { resample(resampler, context, x) } else { Ok(x) }
    })
}

pub struct Encoder {
    conv_in: Conv,
    levels: Vec<Level>,
    middle: Middle,
    head: (NormedConv, Regrouping),
    scaling: f32,
}

impl Encoder {
    pub fn load(loader: &Loader, VaeConfig { space, widths, blocks, scaling, .. }: &VaeConfig) -> Result<Self> {
        let (loader, last, moments) = (loader.at("vae.encoder"), widths.len() - 1, 2 * space.channels);
        let level = |index: usize| {
            let (loader, width, time) =
                (loader.at("down").at(index), widths[index], if index == last { Time::Still } else { Time::Padded });
            let frames = if index + 2 >= last { 2 } else { 1 };
            let halving = |next: &usize| {
                let conv = time.conv(&loader.at("downsample.conv"), width, next / (4 * frames))?;
                Result::Ok(Resampler { conv, shortcut: Regrouping::load(&loader, 4 * frames * width, *next)?, frames })
            };
            Ok((Res::chain(&loader, *blocks, time, width, width)?, widths.get(index + 1).map(halving).transpose()?))
        };
        Ok(Self {
            conv_in: Time::Padded.conv(&loader.at("conv_in"), 3, widths[0])?,
            levels: (0..=last).map(level).collect::<Result<_>>()?,
            middle: Middle::load(&loader.at("mid"), Time::Still, widths[last])?,
            head: (
                NormedConv::load(&loader, "_out", Time::Still, widths[last], moments)?,
                Regrouping::load(&loader, widths[last], moments)?,
            ),
            scaling: *scaling as f32,
        })
    }

    /// Encodes pixels `[H, W, 3]`, and samples a scaled latent on the host with standard normal `noise` of its shape.
    pub fn encode(&self, context: &Context, pixels: &Tensor, noise: &Tensor) -> Result<Tensor> {
        let (_range, [height, width, _]) = (context.trace(c"encode"), pixels.dims());
        let still = context.stage(&pixels.split(0, height), context.dtype())?;
        let x = self.conv_in.apply_adding(
            context,
            &context.stage(&still.broadcast(&[FRAMES, height, width, 3]), still.dtype())?,
            None,
        )?;
        let x = self.middle.apply(context, run_levels(context, &self.levels, x, Resampler::halve)?)?;
        let moments = self.head.0.apply(context, x.clone(), None)?;
        self.head.1.add_into(context, &x, &moments)?;
        sample_latent(context, &moments, noise, |mean, log_variance, noise| {
            (mean + (log_variance.clamp(-30.0, 20.0) / 2.0).exp() * noise) * self.scaling
        })
    }
}

pub struct Decoder {
    conv_in: (Conv, Regrouping),
    middle: Middle,
    levels: Vec<Level>,
    head: NormedConv,
    scaling: f64,
}

impl Decoder {
    pub fn load(loader: &Loader, VaeConfig { space, widths, blocks, scaling, .. }: &VaeConfig) -> Result<Self> {
        let (loader, widths): (_, Vec<usize>) = (loader.at("vae.decoder"), widths.iter().rev().copied().collect());
        let level = |index: usize| {
            let (loader, width, time) =
                (loader.at("up").at(index), widths[index], if index == 0 { Time::Still } else { Time::Padded });
            let frames = if index < 2 { 2 } else { 1 };
            let doubling = |next: &usize| {
                let conv = time.conv(&loader.at("upsample.conv"), width, 4 * frames * next)?;
                Result::Ok(Resampler { conv, shortcut: Regrouping::load(&loader, width, 4 * frames * next)?, frames })
            };
            Ok((Res::chain(&loader, blocks + 1, time, width, width)?, widths.get(index + 1).map(doubling).transpose()?))
        };
        Ok(Self {
            conv_in: (
                Time::Still.conv(&loader.at("conv_in"), space.channels, widths[0])?,
                Regrouping::load(&loader, space.channels, widths[0])?,
            ),
            middle: Middle::load(&loader.at("mid"), Time::Still, widths[0])?,
            levels: (0..widths.len()).map(level).collect::<Result<_>>()?,
            head: NormedConv::load(&loader, "_out", Time::Padded, widths[widths.len() - 1], 3)?,
            scaling: *scaling,
        })
    }

    /// Decodes a scaled latent `[Z, H, W]`, and gives the last frame as pixels `[f H, f W, 3]` in scratch memory.
    pub fn decode(&self, context: &Context, latent: &Tensor) -> Result<Tensor> {
        let (_range, scaled) = (
            context.trace(c"decode"),
            context.stage(&latent.split(0, latent.shape()[0]).permute(&[0, 2, 3, 1]), Dtype::F32)?,
        );
        let z = context.activations(scaled.shape())?;
        combine(context, &[(self.scaling.recip(), &scaled)], &z)?;
        let x = self.conv_in.0.apply_adding(context, &z, None)?;
        self.conv_in.1.add_into(context, &z, &x)?;
        let x = run_levels(context, &self.levels, self.middle.apply(context, x)?, Resampler::double)?;
        Ok(self
            .head
            .1
            .apply_to_frames(context, &self.head.0.apply(context, &x, true)?, FRAMES - 1..FRAMES, None)?
            .at(0, 0))
    }
}
