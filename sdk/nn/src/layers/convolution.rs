//! Convolutions over `[T, H, W, C]`.

use crate::{GemmInput, Loader, Residual, combine};
use rillet_sdk::{Context, Convolution, Dtype, Geometry, Result, Tensor, WeightRequest};
use std::ops::Range;

/// A 2D or 3D convolution with a bias, over channels-last activations `[T, H, W, C]`.
pub struct Conv {
    /// `[O, KT, KH, KW, C]`
    weight: GemmInput,
    bias: Tensor,
    /// The stride and the padding, which may be changed after loading.
    pub geometry: Geometry,
}

impl Conv {
    /// Reads `weight` and `bias`. `shape` is the stored `[O, C, (KT,) KH, KW]`. Height and width are padded to keep
    /// their size, and time is not.
    pub fn load(loader: &Loader, shape: &[usize]) -> Result<Self> {
        Self::load_with(loader, shape, |request| Ok((&loader.read(request)?).into()))
    }

    /// As [`Self::load`], but keeps only the middle tap in time, which is all that a single frame needs.
    pub fn load_middle(loader: &Loader, shape: [usize; 5]) -> Result<Self> {
        let (context, taps) = (loader.context, shape[2]);
        let kept_bytes = Tensor::bytes_for(context.dtype(), &shape)? / taps;
        let middle = |all: Tensor| context.keep(&all.slice(1, taps / 2..taps / 2 + 1), all.dtype());
        Self::load_with(loader, &shape, |request| {
            Ok((&loader.prepare(loader.fetch(request, Some(kept_bytes))?, middle)?).into())
        })
    }

    /// As [`Self::load`], with FP8 weights, for FP8 inputs that all have the scale `input_scale`.
    pub fn load_fp8(loader: &Loader, shape: &[usize], input_scale: f32) -> Result<Self> {
        let conv = Self::load_with(loader, shape, |request| Ok(GemmInput { l2_norms: None, ..loader.fp8(request)? }))?;
        conv.weight
            .scales
            .iter()
            .try_for_each(|scales| combine(loader.context, &[(input_scale.into(), scales)], scales))?;
        Ok(conv)
    }

    /// Whether a convolution with this many input channels should run in FP8: the precision asks for it, and the device
    /// supports it.
    pub fn suits_fp8(context: &Context, inputs: usize) -> bool {
        let supported = context.capabilities().fp8_convolution;
        context.wants_fp8(rillet_sdk::abi::FP8_CONVOLUTIONS) && supported && inputs >= 128 && inputs.is_multiple_of(16)
    }

    fn load_with(
        loader: &Loader,
        shape: &[usize],
        read: impl FnOnce(WeightRequest) -> Result<GemmInput>,
    ) -> Result<Self> {
        let axes: Vec<usize> = [0].into_iter().chain(2..shape.len()).chain([1]).collect();
        let mut weight = read(WeightRequest { name: "weight", shape, axes: Some(&axes), ..Default::default() })?;
        if weight.values.rank() == 4 {
            weight.values = weight.values.split(0, 1);
        }
        let padding = [0, shape[shape.len() - 2] / 2, shape[shape.len() - 1] / 2];
        let geometry = Geometry { stride: [1; 3], pad_before: padding, pad_after: padding };
        Ok(Self { weight, bias: loader.floats("bias", &shape[..1])?, geometry })
    }

    /// The type that the inputs must have.
    pub fn input_dtype(&self, context: &Context) -> Dtype {
        if self.weight.scales.is_some() { Dtype::Fp8 } else { context.dtype() }
    }

    /// Convolves `inputs`, which are consecutive runs of frames. The bias is left pending in the result, for the next
    /// norm to add.
    pub fn apply(&self, context: &Context, inputs: &[Tensor]) -> Result<Residual> {
        let GemmInput { values, scales, .. } = &self.weight;
        let out = context.activations(&self.geometry.output_shape(inputs, values))?;
        context.convolve(Convolution {
            weight_scales: scales.as_ref(),
            ..Convolution::new(inputs, values, self.geometry, &out)
        })?;
        Ok(Residual::with_bias(out, &self.bias))
    }

    /// `conv(x) + bias + addend`. Time is padded with zeros to keep its length.
    pub fn apply_adding(&self, context: &Context, x: &Tensor, addend: Option<&Tensor>) -> Result<Tensor> {
        self.apply_to_frames(context, x, 0..x.shape()[0], addend)
    }

    /// As [`Self::apply_adding`], but computes only these frames of the result.
    pub fn apply_to_frames(
        &self,
        context: &Context,
        x: &Tensor,
        frames: Range<usize>,
        addend: Option<&Tensor>,
    ) -> Result<Tensor> {
        let GemmInput { values, scales, .. } = &self.weight;
        // Frames of zeros, in place of padding, keep the convolution on the fastest kernels.
        let radius = values.shape()[1] / 2;
        let missing = [radius.saturating_sub(frames.start), (frames.end + radius).saturating_sub(x.shape()[0])];
        let mut inputs = vec![x.slice(0, frames.start + missing[0] - radius..frames.end + radius - missing[1])];
        if missing != [0; 2] {
            let zeros = context.scratch(x.dtype(), x.slice(0, 0..1).shape())?;
            context.zero(&zeros)?;
            inputs = [vec![zeros.clone(); missing[0]], inputs, vec![zeros; missing[1]]].concat();
        }
        let out = context.activations(&self.geometry.output_shape(&inputs, values))?;
        let plain = Convolution::new(&inputs, values, self.geometry, &out);
        context.convolve(Convolution { weight_scales: scales.as_ref(), bias: Some(&self.bias), addend, ..plain })?;
        Ok(out)
    }

    /// Temporal upsampling: convolves `inputs`, and splits each output frame's channels into `parts` consecutive
    /// frames.
    pub fn apply_unfolding(&self, context: &Context, inputs: &[Tensor], parts: usize) -> Result<Tensor> {
        let [frames, height, width, outputs] = self.geometry.output_shape(inputs, &self.weight.values);
        let out = context.activations(&[frames * parts, height, width, outputs / parts])?;
        for part in 0..parts {
            let channels = part * outputs / parts..(part + 1) * outputs / parts;
            let (weight, bias, out) =
                (self.weight.rows(channels.clone()), self.bias.slice(0, channels), out.split(0, parts).at(1, part));
            let plain = Convolution::new(inputs, &weight.values, self.geometry, &out);
            context.convolve(Convolution { weight_scales: weight.scales.as_ref(), bias: Some(&bias), ..plain })?;
        }
        Ok(out)
    }
}
