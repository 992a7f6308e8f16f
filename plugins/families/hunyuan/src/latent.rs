//! A latent's way into the transformer and out of it: `UNetDown`, `UNetUp`, and the embedders of the timestep and
//! guidance.

use crate::config::Config;
use rillet_nn::autoencoder::{NormedConv, Time};
use rillet_nn::{Conv, GroupNorm, Linear, Loader, Norm, Residual, combine, multiply, timestep_features};
use rillet_sdk::{Context, Dtype, Result, Tensor};

const FEATURES: usize = 256;
const EPSILON: f32 = 1e-5;

pub struct TimestepEmbedder([Linear; 2]);

struct ResBlock {
    first: NormedConv,
    modulation: Linear,
    second: NormedConv,
    skip: Option<Linear>,
}

pub struct Generation {
    /// One for each of the vocabulary's `scalars`.
    scalars: Vec<TimestepEmbedder>,
    /// The timestep embedders of `UNetDown` and of `UNetUp`.
    pub time_in: TimestepEmbedder,
    time_out: TimestepEmbedder,
    down: (Conv, ResBlock),
    up: (ResBlock, NormedConv),
}

impl TimestepEmbedder {
    fn load(loader: &Loader, width: usize) -> Result<Self> {
        Linear::load_pair(loader, ["mlp.0", "mlp.2"], [FEATURES, width, width]).map(Self)
    }

    /// Gives an embedding for each value.
    pub fn apply(&self, context: &Context, values: &[f64]) -> Result<Tensor> {
        let features = context.stage(&timestep_features(values, FEATURES), context.dtype())?;
        self.0[1].apply(context, &self.0[0].apply_with_exact_gelu(context, &features)?)
    }
}

fn normed_conv(loader: &Loader, [norm, conv]: [&str; 2], inputs: usize, outputs: usize) -> Result<NormedConv> {
    Ok(NormedConv(
        GroupNorm::load(&loader.at(norm), inputs, EPSILON)?,
        Time::Absent.conv(&loader.at(conv), inputs, outputs)?,
    ))
}

impl ResBlock {
    fn load(loader: &Loader, time_width: usize, inputs: usize, outputs: usize) -> Result<Self> {
        Ok(Self {
            first: normed_conv(loader, ["in_layers.0", "in_layers.2"], inputs, outputs)?,
            modulation: Linear::load_with_output_type(
                &loader.at("emb_layers.1"),
                &[2 * outputs, time_width],
                Dtype::F32,
            )?,
            second: normed_conv(loader, ["out_layers.0", "out_layers.3"], outputs, outputs)?,
            skip: (inputs != outputs)
                .then(|| Linear::load(&loader.at("skip_connection"), &[outputs, inputs, 1, 1]))
                .transpose()?,
        })
    }

    /// The second norm, with `· (1 + scale) + shift` folded into its weight and its bias.
    fn modulated_norm(&self, context: &Context, time: Tensor) -> Result<GroupNorm> {
        let (plain, time) = (&self.second.0, Residual::new(time).normalize(context, Norm::default().then_silu())?);
        let both = self.modulation.apply(context, &time)?.reshape(&[2, plain.weight.elements()]);
        let scaled = |vector: &Tensor, shifted: f64| {
            let out = context.stage(vector, Dtype::F32)?;
            multiply(context, &out, &both.at(0, 0))?;
            combine(context, &[(1.0, &out), (1.0, vector), (shifted, &both.at(0, 1))], &out).map(|()| out)
        };
        Ok(GroupNorm { weight: scaled(&plain.weight, 0.0)?, bias: scaled(&plain.bias, 1.0)?, epsilon: EPSILON })
    }

    fn apply(&self, context: &Context, x: Tensor, time: Tensor) -> Result<Tensor> {
        let h =
            self.modulated_norm(context, time)?.apply(context, &self.first.apply(context, x.clone(), None)?, true)?;
        let x = if let Some(skip) = &self.skip { skip.apply(context, &x)? } else { x };
        self.second.1.apply_adding(context, &h, Some(&x))
    }
}

impl Generation {
    pub fn load(loader: &Loader, config: &Config) -> Result<Self> {
        let (width, inner, channels) = (config.width, config.patch_width, config.vae.space.channels);
        let (embedder, down, up) = (
            |name: &str| TimestepEmbedder::load(&loader.at(name), width),
            loader.at("patch_embed.model"),
            loader.at("final_layer.model"),
        );
        let scalars =
            [("timestep_emb", true), ("guidance_emb", config.distilled), ("timestep_r_emb", config.mean_flow)];
        Ok(Self {
            scalars: scalars
                .iter()
                .filter(|(_, taken)| *taken)
                .map(|(name, _)| embedder(name))
                .collect::<Result<_>>()?,
            time_in: embedder("time_embed")?,
            time_out: embedder("time_embed_2")?,
            down: (Time::Absent.conv(&down.at(0), channels, inner)?, ResBlock::load(&down.at(1), width, inner, width)?),
            up: (ResBlock::load(&up.at(0), width, width, inner)?, normed_conv(&up, ["1.0", "1.2"], inner, channels)?),
        })
    }

    /// Writes a token for each scalar, the first of which is the time, and then one for each point of floats `[Z, H,
    /// W]`.
    pub fn embed(&self, context: &Context, scalars: &[f64], latent: &Tensor, out: &Tensor) -> Result<()> {
        for (index, (value, embedder)) in scalars.iter().zip(&self.scalars).enumerate() {
            context.copy(&embedder.apply(context, &[*value])?, &out.slice(0, index..index + 1))?;
        }
        let x = context.stage(&latent.split(0, latent.shape()[0]).permute(&[0, 2, 3, 1]), context.dtype())?;
        let x = self.down.1.apply(
            context,
            self.down.0.apply_adding(context, &x, None)?,
            self.time_in.apply(context, &scalars[..1])?,
        )?;
        context.copy(&x.as_rows(), &out.slice(0, scalars.len()..out.shape()[0]))
    }

    /// `UNetUp`: from the hidden states of a latent's tokens, writes its velocity `[Z, H, W]`.
    pub fn velocity_into(&self, context: &Context, tokens: &Tensor, time: f64, out: &Tensor) -> Result<()> {
        let x = tokens.reshape(&[1, out.shape()[1], out.shape()[2], tokens.shape()[1]]);
        let x = self.up.1.apply(context, self.up.0.apply(context, x, self.time_out.apply(context, &[time])?)?, None)?;
        context.copy(&x.at(0, 0).permute(&[2, 0, 1]), out)
    }
}
