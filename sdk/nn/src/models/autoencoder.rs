//! The blocks of VAEs for still pictures, under the names that they have had since latent diffusion. Activations are
//! `[T, H, W, C]`.

use crate::{Conv, GroupNorm, Joined, Linear, Loader, SpatialAttention};
use rillet_sdk::{Context, Dtype, Result, Tensor};

const EPSILON: f32 = 1e-6;

/// What a 3×3 convolution does along time.
#[derive(Clone, Copy, PartialEq)]
pub enum Time {
    /// It is stored with no such axis.
    RemoteLayer,
    /// It has three taps, but there is one frame, so only the middle one is kept.
    Still,
    /// It has three taps, and zeros on both sides.
    Padded,
}

impl Time {
    pub fn conv(self, loader: &Loader, inputs: usize, outputs: usize) -> Result<Conv> {
        match self {
            Self::RemoteLayer => Conv::load(loader, &[outputs, inputs, 3, 3]),
            Self::Still => Conv::load_middle(loader, [outputs, inputs, 3, 3, 3]),
            Self::Padded => Conv::load(loader, &[outputs, inputs, 3, 3, 3]),
        }
    }

    /// The stored shape of a convolution's inputs, when it has one tap.
    fn point(self, inputs: usize) -> Vec<usize> {
        if self == Self::RemoteLayer { vec![inputs, 1, 1] } else { vec![inputs, 1, 1, 1] }
    }
}

/// `conv(silu(norm(x)))`
pub struct NormedConv(pub GroupNorm, pub Conv);

impl NormedConv {
    /// From the modules `norm` and `conv` with this suffix.
    pub fn load(loader: &Loader, suffix: &str, time: Time, inputs: usize, outputs: usize) -> Result<Self> {
        Ok(Self(
            GroupNorm::load(&loader.at(format!("norm{suffix}")), inputs, EPSILON)?,
            time.conv(&loader.at(format!("conv{suffix}")), inputs, outputs)?,
        ))
    }

    pub fn apply(&self, context: &Context, x: Tensor, addend: Option<&Tensor>) -> Result<Tensor> {
        let h = self.0.apply(context, &x, true)?;
        drop(x);
        self.1.apply_adding(context, &h, addend)
    }
}

pub struct Res {
    convs: [NormedConv; 2],
    shortcut: Option<Linear>,
}

impl Res {
    fn load(loader: &Loader, time: Time, inputs: usize, outputs: usize) -> Result<Self> {
        let shortcut = || Linear::load(&loader.at("nin_shortcut"), &[vec![outputs], time.point(inputs)].concat());
        Ok(Self {
            convs: [
                NormedConv::load(loader, "1", time, inputs, outputs)?,
                NormedConv::load(loader, "2", time, outputs, outputs)?,
            ],
            shortcut: (inputs != outputs).then(shortcut).transpose()?,
        })
    }

    /// The modules `block.N`.
    pub fn chain(loader: &Loader, count: usize, time: Time, inputs: usize, outputs: usize) -> Result<Vec<Self>> {
        (0..count)
            .map(|index| {
                Self::load(&loader.at("block").at(index), time, if index == 0 { inputs } else { outputs }, outputs)
            })
            .collect()
    }

    pub fn apply(&self, context: &Context, x: Tensor) -> Result<Tensor> {
        context.check_cancelled()?;
        let h = self.convs[0].apply(context, x.clone(), None)?;
        let x = if let Some(shortcut) = &self.shortcut { shortcut.apply(context, &x)? } else { x };
        self.convs[1].apply(context, h, Some(&x))
    }
}

/// For one frame.
pub struct Middle {
    blocks: [Res; 2],
    norm: GroupNorm,
    attention: SpatialAttention,
}

impl Middle {
    pub fn load(loader: &Loader, time: Time, width: usize) -> Result<Self> {
        let (attention, res) = (loader.at("attn_1"), |name| Res::load(&loader.at(name), time, width, width));
        let qkv = Joined {
            parts: &["q", "k", "v"].map(|name| (name, width)),
            inputs: &time.point(width),
            biased: true,
            ..Joined::default()
        };
        Ok(Self {
            blocks: [res("block_1")?, res("block_2")?],
            norm: GroupNorm::load(&attention.at("norm"), width, EPSILON)?,
            attention: SpatialAttention {
                qkv: Linear::load_joined(&attention, qkv)?,
                out: Linear::load(&attention.at("proj_out"), &[vec![width], time.point(width)].concat())?,
            },
        })
    }

    pub fn apply(&self, context: &Context, x: Tensor) -> Result<Tensor> {
        let x = self.blocks[0].apply(context, x)?;
        self.attention.add_into(context, &self.norm.apply(context, &x, false)?, &x)?;
        self.blocks[1].apply(context, x)
    }
}

/// From `[1, H, W, 2 Z]` of means and log-variances, and standard normal `[Z, H, W]`: `latent(mean, log-variance, noise)` in
/// that shape, on the host.
pub fn sample_latent(
    context: &Context,
    moments: &Tensor,
    noise: &Tensor,
    latent: impl Fn(f32, f32, f32) -> f32,
) -> Result<Tensor> {
    context.check_finite(moments, c"the encoded picture")?;
    let moments = context.to_host(&moments.at(0, 0).permute(&[2, 0, 1]), Dtype::F32)?.to_vec::<f32>();
    let (means, log_variances) = moments.split_at(noise.elements());
    let draws = means.iter().zip(log_variances).zip(context.to_host(noise, Dtype::F32)?.to_vec::<f32>());
    Ok(Tensor::from_f32(
        draws.map(|((mean, log_variance), noise)| latent(*mean, *log_variance, noise)).collect(),
        noise.shape(),
    ))
}
