//! The parts that the encoder and the decoder share.

use rillet_nn::{Conv, ConvCache, Linear, Loader, Norm, Residual, SpatialAttention, largest};
use rillet_sdk::{Context, Result, Tensor, fp8_scale};

/// Frames before the present one that a causal convolution sees.
pub const PAST: usize = 2;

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
    /// For FP8. A normed channel is at most `gamma · sqrt(C)`, so one scale serves every frame.
    input_scale: Option<f32>,
}

impl NormedConv {
    /// With `heavy`, it is one that the precision fp8 applies to.
    pub fn load(loader: &Loader, [norm, conv]: [usize; 2], [inputs, outputs]: [usize; 2], heavy: bool) -> Result<Self> {
        let (norm, shape) = (ChannelNorm::load(&loader.at(norm), &[inputs, 1, 1, 1])?, [outputs, inputs, 3, 3, 3]);
        if !heavy || !Conv::suits_fp8(loader.context, inputs) {
            return Ok(Self { norm, conv: Conv::load(&loader.at(conv), &shape)?, input_scale: None });
        }
        let scale = fp8_scale(largest(loader.context, &norm.0)? * (inputs as f32).sqrt());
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
            &history.extend(context, PAST, self.conv.input_dtype(context), &shape, |runs| fill(norm, runs))?,
        )
    }

    /// Leaves the sum `x` done, for a shortcut to use.
    fn apply_keeping(&self, context: &Context, history: &mut ConvCache, x: &mut Residual) -> Result<Residual> {
        self.convolve(context, history, x.shape().to_vec(), |norm, runs| x.normalize_into_runs(context, norm, runs))
    }

    pub fn apply(&self, context: &Context, history: &mut ConvCache, x: Residual) -> Result<Residual> {
        self.convolve(context, history, x.shape().to_vec(), |norm, runs| x.finish_into_runs(context, norm, runs))
    }
}

pub struct Res {
    first: NormedConv,
    second: NormedConv,
    shortcut: Option<Linear>,
}

impl Res {
    pub fn load(loader: &Loader, inputs: usize, outputs: usize, heavy: bool) -> Result<Self> {
        Ok(Self {
            first: NormedConv::load(&loader.at("residual"), [0, 2], [inputs, outputs], heavy)?,
            second: NormedConv::load(&loader.at("residual"), [3, 6], [outputs, outputs], heavy)?,
            shortcut: (inputs != outputs)
                .then(|| Linear::load(&loader.at("shortcut"), &[outputs, inputs, 1, 1, 1]))
                .transpose()?,
        })
    }

    /// Gives the result, and `x` with its sum done.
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

/// Res, attention within each frame, Res.
pub struct Middle {
    before: Res,
    norm: ChannelNorm,
    attention: SpatialAttention,
    after: Res,
}

impl Middle {
    pub fn load(loader: &Loader, width: usize, heavy: bool) -> Result<Self> {
        Ok(Self {
            before: Res::load(&loader.at(0), width, width, heavy)?,
            norm: ChannelNorm::load(&loader.at("1.norm"), &[width, 1, 1])?,
            attention: SpatialAttention {
                qkv: Linear::load(&loader.at("1.to_qkv"), &[3 * width, width, 1, 1])?,
                out: Linear::load(&loader.at("1.proj"), &[width, width, 1, 1])?,
            },
            after: Res::load(&loader.at(2), width, width, heavy)?,
        })
    }

    pub fn apply(&self, context: &Context, history: &mut ConvCache, x: Residual) -> Result<Residual> {
        let (mut x, _) = self.before.apply(context, history, x)?;
        let h = x.normalize(context, self.norm.norm())?;
        self.attention.add_into(context, &h, &x.value(context)?)?;
        Ok(self.after.apply(context, history, x)?.0)
    }
}
