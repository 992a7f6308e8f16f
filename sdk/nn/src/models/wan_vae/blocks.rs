//! The blocks that the encoder and the decoder share.

use crate::{Conv, ConvCache, Linear, Loader, Norm, Residual, SpatialAttention, abs_max};
use rillet_sdk::{Context, Result, Tensor, fp8_scale};

/// Frames before the present one that a causal convolution sees.
pub const PAST_FRAMES: usize = 2;

/// `gamma · sqrt(C) · x / max(‖x‖, 1e-12)`, which is RMS norm with next to no epsilon.
pub struct ChannelNorm(Tensor);

impl ChannelNorm {
    fn load(loader: &Loader, shape: &[usize]) -> Result<Self> {
        loader.prepare(loader.floats("gamma", shape)?, |gamma| Ok(gamma.reshape(&shape[..1]))).map(Self)
    }

    fn norm(&self) -> Norm<'_> {
        Norm::rms(1e-24 / self.0.elements() as f32, &self.0)
    }
}

/// Norm, SiLU and a causal 3×3×3 convolution.
pub struct NormedConv {
    norm: ChannelNorm,
    conv: Conv,
    /// The FP8 scale of the input. A normed channel is at most `gamma · sqrt(C)`, so one scale serves every frame.
    input_scale: Option<f32>,
}

impl NormedConv {
    /// With `quantizable`, the convolution runs in FP8 if the precision asks for that.
    pub fn load(
        loader: &Loader,
        [norm, conv]: [usize; 2],
        [inputs, outputs]: [usize; 2],
        quantizable: bool,
    ) -> Result<Self> {
        let (norm, shape) = (ChannelNorm::load(&loader.at(norm), &[inputs, 1, 1, 1])?, [outputs, inputs, 3, 3, 3]);
        if !quantizable || !Conv::suits_fp8(loader.context, inputs) {
            return Ok(Self { norm, conv: Conv::load(&loader.at(conv), &shape)?, input_scale: None });
        }
        let scale = fp8_scale(abs_max(loader.context, &norm.0)? * (inputs as f32).sqrt());
        Ok(Self { norm, conv: Conv::load_fp8(&loader.at(conv), &shape, scale)?, input_scale: Some(scale) })
    }

    fn convolve(
        &self,
        context: &Context,
        history: &mut ConvCache,
        shape: Vec<usize>,
        fill: impl FnOnce(Norm, &[Tensor]) -> Result<()>,
    ) -> Result<Residual> {
        context.check_cancelled()?;
        let norm = Norm { out_scale: self.input_scale, ..self.norm.norm().then_silu() };
        self.conv.apply(
            context,
            &history.extend(context, PAST_FRAMES, self.conv.input_dtype(context), &shape, |runs| fill(norm, runs))?,
        )
    }

    /// As `apply`, but also completes the pending adds of `x`, which a shortcut will read.
    fn apply_keeping(&self, context: &Context, history: &mut ConvCache, x: &mut Residual) -> Result<Residual> {
        self.convolve(context, history, x.shape().to_vec(), |norm, runs| x.normalize_into_runs(context, norm, runs))
    }

    pub fn apply(&self, context: &Context, history: &mut ConvCache, x: Residual) -> Result<Residual> {
        self.convolve(context, history, x.shape().to_vec(), |norm, runs| x.finish_into_runs(context, norm, runs))
    }
}

/// Two normed convolutions and a shortcut.
pub struct ResidualBlock {
    first: NormedConv,
    second: NormedConv,
    shortcut: Option<Linear>,
}

impl ResidualBlock {
    pub fn load(loader: &Loader, inputs: usize, outputs: usize, quantizable: bool) -> Result<Self> {
        Ok(Self {
            first: NormedConv::load(&loader.at("residual"), [0, 2], [inputs, outputs], quantizable)?,
            second: NormedConv::load(&loader.at("residual"), [3, 6], [outputs, outputs], quantizable)?,
            shortcut: (inputs != outputs)
                .then(|| Linear::load(&loader.at("shortcut"), &[outputs, inputs, 1, 1, 1]))
                .transpose()?,
        })
    }

    /// Returns the result, and the input `x` with its pending adds completed.
    pub fn apply(&self, context: &Context, history: &mut ConvCache, mut x: Residual) -> Result<(Residual, Tensor)> {
        let h = self.first.apply_keeping(context, history, &mut x)?;
        let (mut y, x) = (self.second.apply(context, history, h)?, x.value(context)?);
        y.add(context, self.shortcut.as_ref().map_or(Ok(x.clone()), |shortcut| shortcut.apply(context, &x))?, None)?;
        Ok((y, x))
    }

    pub fn all(blocks: &[Self], context: &Context, history: &mut ConvCache, x: Residual) -> Result<Residual> {
        blocks.iter().try_fold(x, |x, block| block.apply(context, history, x).map(|(y, _)| y))
    }

    /// Runs blocks in turn, and gives the result and the first one's input.
    pub fn chain(
        blocks: &[Self],
        context: &Context,
        history: &mut ConvCache,
        x: Residual,
    ) -> Result<(Residual, Tensor)> {
        let (y, input) = blocks[0].apply(context, history, x)?;
        Ok((Self::all(&blocks[1..], context, history, y)?, input))
    }
}

/// A residual block, attention within each frame, and another residual block.
pub struct MiddleBlock {
    before: ResidualBlock,
    norm: ChannelNorm,
    attention: SpatialAttention,
    after: ResidualBlock,
}

impl MiddleBlock {
    pub fn load(loader: &Loader, width: usize, quantizable: bool) -> Result<Self> {
        Ok(Self {
            before: ResidualBlock::load(&loader.at(0), width, width, quantizable)?,
            norm: ChannelNorm::load(&loader.at("1.norm"), &[width, 1, 1])?,
            attention: SpatialAttention {
                qkv: Linear::load(&loader.at("1.to_qkv"), &[3 * width, width, 1, 1])?,
                out: Linear::load(&loader.at("1.proj"), &[width, width, 1, 1])?,
            },
            after: ResidualBlock::load(&loader.at(2), width, width, quantizable)?,
        })
    }

    pub fn apply(&self, context: &Context, history: &mut ConvCache, x: Residual) -> Result<Residual> {
        let (mut x, _) = self.before.apply(context, history, x)?;
        let h = x.normalize(context, self.norm.norm())?;
        self.attention.add_into(context, &h, &x.value(context)?)?;
        Ok(self.after.apply(context, history, x)?.0)
    }
}
