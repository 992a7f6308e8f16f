//! The blocks that the encoder and the decoder share.

use crate::{Conv, ConvCache, Linear, Loader, Norm, Residual, SpatialAttention, WinogradConv, abs_max};
use rillet_sdk::{Context, Result, Tensor, fp8_scale};
use std::slice::from_ref;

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
    conv: CausalConv,
}

enum CausalConv {
    /// In FP8 it has the input's scale. A normed channel is at most `gamma · sqrt(C)`, so one scale serves every frame.
    Direct(Conv, Option<f32>),
    Winograd(WinogradConv),
}

impl NormedConv {
    /// With `quantizable`, the convolution runs in 8 bits if the precision asks for that, and by Winograd's method where that is faster.
    pub fn load(
        loader: &Loader,
        [norm, conv]: [usize; 2],
        widths @ [inputs, outputs]: [usize; 2],
        quantizable: bool,
    ) -> Result<Self> {
        let (norm, shape) = (ChannelNorm::load(&loader.at(norm), &[inputs, 1, 1, 1])?, [outputs, inputs, 3, 3, 3]);
        let (context, loader) = (loader.context, &loader.at(conv));
        let conv = if let Some(format) = WinogradConv::format_for(context, widths).filter(|_| quantizable) {
            CausalConv::Winograd(WinogradConv::load(loader, widths, format)?)
        } else if quantizable && Conv::suits_fp8(context, inputs) {
            let scale = fp8_scale(abs_max(context, &norm.0)? * (inputs as f32).sqrt());
            CausalConv::Direct(Conv::load_fp8(loader, &shape, scale)?, Some(scale))
        } else {
            CausalConv::Direct(Conv::load(loader, &shape)?, None)
        };
        Ok(Self { norm, conv })
    }

    fn norm(&self) -> Norm<'_> {
        let out_scale = if let CausalConv::Direct(_, scale) = self.conv { scale } else { None };
        Norm { out_scale, ..self.norm.norm().then_silu() }
    }

    /// As `apply`, but also completes the pending adds of `x`, which a shortcut will read.
    fn apply_keeping(&self, context: &Context, history: &mut ConvCache, x: &mut Residual) -> Result<Residual> {
        context.check_cancelled()?;
        let shape = x.shape().to_vec();
        match &self.conv {
            CausalConv::Direct(conv, _) => {
                let fill = |runs: &[Tensor]| x.normalize_into_runs(context, self.norm(), runs);
                conv.apply(context, &history.extend(context, PAST_FRAMES, conv.input_dtype(context), &shape, fill)?)
            }
            CausalConv::Winograd(conv) => {
                let out = context.activations(&conv.output_shape(&shape))?;
                conv.apply_into(context, history, x, self.norm(), &out, false).map(|()| Residual::new(out))
            }
        }
    }

    pub fn apply(&self, context: &Context, history: &mut ConvCache, mut x: Residual) -> Result<Residual> {
        let CausalConv::Direct(conv, _) = &self.conv else { return self.apply_keeping(context, history, &mut x) };
        context.check_cancelled()?;
        let (shape, fill) = (x.shape().to_vec(), |runs: &[Tensor]| x.finish_into_runs(context, self.norm(), runs));
        conv.apply(context, &history.extend(context, PAST_FRAMES, conv.input_dtype(context), &shape, fill)?)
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

    /// The first convolution. Returns its result, and the block's input with its pending adds completed.
    fn begin(&self, context: &Context, history: &mut ConvCache, mut x: Residual) -> Result<(Residual, Tensor)> {
        Ok((self.first.apply_keeping(context, history, &mut x)?, x.value(context)?))
    }

    /// The second convolution and the shortcut. Unless `keeps_input`, the result may overwrite the input, `x`.
    fn finish(
        &self,
        context: &Context,
        history: &mut ConvCache,
        (mut h, x): (Residual, Tensor),
        keeps_input: bool,
    ) -> Result<Residual> {
        // The shortcut consumes `x`, so that a wider input is freed before the convolution takes its scratch.
        let shortcut = move || match &self.shortcut {
            Some(shortcut) => shortcut.apply(context, &x),
            None => Ok(x),
        };
        // Adding in the convolution's epilogue saves the next norm a read and a write of the whole stream.
        if let CausalConv::Winograd(conv) = &self.second.conv
            && (self.shortcut.is_some() || !keeps_input)
        {
            let (sum, norm) = (shortcut()?, self.second.norm());
            return conv.apply_into(context, history, &mut h, norm, &sum, true).map(|()| Residual::new(sum));
        }
        let mut y = self.second.apply(context, history, h)?;
        y.add(context, shortcut()?, None).map(|()| y)
    }

    pub fn all(blocks: &[Self], context: &Context, history: &mut ConvCache, x: Residual) -> Result<Residual> {
        blocks.iter().try_fold(x, |x, block| {
            let begun = block.begin(context, history, x)?;
            block.finish(context, history, begun, false)
        })
    }

    /// Runs blocks in turn, and gives the result and the first one's input.
    pub fn chain(
        blocks: &[Self],
        context: &Context,
        history: &mut ConvCache,
        x: Residual,
    ) -> Result<(Residual, Tensor)> {
        let (h, input) = blocks[0].begin(context, history, x)?;
        let y = blocks[0].finish(context, history, (h, input.clone()), true)?;
        Ok((Self::all(&blocks[1..], context, history, y)?, input))
    }

    /// Whether two frames at a time take less than twice the time of one.
    pub fn favours_pairs(&self) -> bool {
        matches!(self.second.conv, CausalConv::Winograd(_))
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
        let mut x = ResidualBlock::all(from_ref(&self.before), context, history, x)?;
        let h = x.normalize(context, self.norm.norm())?;
        self.attention.add_into(context, &h, &x.value(context)?)?;
        ResidualBlock::all(from_ref(&self.after), context, history, x)
    }
}
