//! The blocks of image VAEs of the Stable Diffusion and FLUX kind, under the tensor names of latent diffusion
//! (arXiv:2112.10752). Activations are `[T, H, W, C]`.

use crate::{Conv, FusedLinear, GroupNorm, Linear, Loader, SpatialAttention};
use rillet_sdk::{Context, Dtype, Result, Tensor};

const EPSILON: f32 = 1e-6;

/// What a 3×3 convolution does along the time axis.
#[derive(Clone, Copy, PartialEq)]
pub enum Time {
    /// The weight is 2D, with no time axis.
    Absent,
    /// The weight has three taps in time, but the input is one frame, so only the middle tap is loaded.
    Still,
    /// The weight has three taps in time, and the input is padded with zeros on both sides.
    Padded,
}

impl Time {
    /// Reads a 3×3 convolution of this kind.
    pub fn conv(self, loader: &Loader, inputs: usize, outputs: usize) -> Result<Conv> {
        match self {
            Self::Absent => Conv::load(loader, &[outputs, inputs, 3, 3]),
            Self::Still => Conv::load_middle(loader, [outputs, inputs, 3, 3, 3]),
            Self::Padded => Conv::load(loader, &[outputs, inputs, 3, 3, 3]),
        }
    }

    /// The stored shape of a convolution's inputs, when it has one tap.
    fn pointwise_shape(self, inputs: usize) -> Vec<usize> {
        if self == Self::Absent { vec![inputs, 1, 1] } else { vec![inputs, 1, 1, 1] }
    }
}

/// `conv(silu(group_norm(x)))`
pub struct NormedConv(pub GroupNorm, pub Conv);

impl NormedConv {
    /// Reads the modules `norm{suffix}` and `conv{suffix}`.
    pub fn load(loader: &Loader, suffix: &str, time: Time, inputs: usize, outputs: usize) -> Result<Self> {
        Ok(Self(
            GroupNorm::load(&loader.at(format!("norm{suffix}")), inputs, EPSILON)?,
            time.conv(&loader.at(format!("conv{suffix}")), inputs, outputs)?,
        ))
    }

    /// Returns the result plus `addend`. Taking `x` by value frees its memory before the convolution.
    pub fn apply(&self, context: &Context, x: Tensor, addend: Option<&Tensor>) -> Result<Tensor> {
        let h = self.0.apply(context, &x, true)?;
        drop(x);
        self.1.apply_adding(context, &h, addend)
    }
}

/// A `ResnetBlock`: two normed convolutions and a shortcut.
pub struct Res {
    convs: [NormedConv; 2],
    shortcut: Option<Linear>,
}

impl Res {
    fn load(loader: &Loader, time: Time, inputs: usize, outputs: usize) -> Result<Self> {
        let shortcut =
            || Linear::load(&loader.at("nin_shortcut"), &[vec![outputs], time.pointwise_shape(inputs)].concat());
        Ok(Self {
            convs: [
                NormedConv::load(loader, "1", time, inputs, outputs)?,
                NormedConv::load(loader, "2", time, outputs, outputs)?,
            ],
            shortcut: (inputs != outputs).then(shortcut).transpose()?,
        })
    }

    /// Reads `count` blocks, the modules `block.N`. The first changes the channels from `inputs` to `outputs`.
    pub fn chain(loader: &Loader, count: usize, time: Time, inputs: usize, outputs: usize) -> Result<Vec<Self>> {
        (0..count)
            .map(|index| {
                Self::load(&loader.at("block").at(index), time, if index == 0 { inputs } else { outputs }, outputs)
            })
            .collect()
    }

    /// `shortcut(x) + conv2(conv1(x))`
    pub fn apply(&self, context: &Context, x: Tensor) -> Result<Tensor> {
        context.check_cancelled()?;
        let h = self.convs[0].apply(context, x.clone(), None)?;
        let x = if let Some(shortcut) = &self.shortcut { shortcut.apply(context, &x)? } else { x };
        self.convs[1].apply(context, h, Some(&x))
    }
}

/// A VAE's `mid` module: a residual block, spatial attention, and another residual block.
pub struct Middle {
    blocks: [Res; 2],
    norm: GroupNorm,
    attention: SpatialAttention,
}

impl Middle {
    /// Reads the modules `block_1`, `attn_1` and `block_2`.
    pub fn load(loader: &Loader, time: Time, width: usize) -> Result<Self> {
        let (attention, res) = (loader.at("attn_1"), |name| Res::load(&loader.at(name), time, width, width));
        let qkv = FusedLinear {
            parts: &["q", "k", "v"].map(|name| (name, width)),
            inputs: &time.pointwise_shape(width),
            biased: true,
            ..FusedLinear::default()
        };
        Ok(Self {
            blocks: [res("block_1")?, res("block_2")?],
            norm: GroupNorm::load(&attention.at("norm"), width, EPSILON)?,
            attention: SpatialAttention {
                qkv: Linear::load_fused(&attention, qkv)?,
                out: Linear::load(&attention.at("proj_out"), &[vec![width], time.pointwise_shape(width)].concat())?,
            },
        })
    }

    /// Runs the three on one frame, `[1, H, W, C]`.
    pub fn apply(&self, context: &Context, x: Tensor) -> Result<Tensor> {
        let x = self.blocks[0].apply(context, x)?;
        self.attention.add_into(context, &self.norm.apply(context, &x, false)?, &x)?;
        self.blocks[1].apply(context, x)
    }
}

/// Samples the VAE's posterior. `moments` is `[1, H, W, 2 Z]`, the means and then the log-variances, and `noise` is
/// standard normal `[Z, H, W]`. Returns `latent(mean, log_variance, noise)` for each element, as host f32 `[Z, H, W]`.
pub fn sample_latent(
    context: &Context,
    moments: &Tensor,
    noise: &Tensor,
    latent: impl Fn(f32, f32, f32) -> f32,
) -> Result<Tensor> {
    context.check_finite(moments, c"the encoded image")?;
    let moments = context.to_host(&moments.at(0, 0).permute(&[2, 0, 1]), Dtype::F32)?.to_vec::<f32>();
    let (means, log_variances) = moments.split_at(noise.elements());
    let draws = means.iter().zip(log_variances).zip(context.to_host(noise, Dtype::F32)?.to_vec::<f32>());
    Ok(Tensor::from_f32(
        draws.map(|((mean, log_variance), noise)| latent(*mean, *log_variance, noise)).collect(),
        noise.shape(),
    ))
}
