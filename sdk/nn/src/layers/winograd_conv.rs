//! A causal 3×3×3 convolution with two thirds of the products, in rotated INT8 or in floats. `ops/winograd.rs` has the maths.

use crate::ops::winograd::{transform_frames, transform_taps};
use crate::{ConvCache, GemmInput, Loader, Norm, Residual, RowFormat, hadamard_size};
use rillet_sdk::{Context, Convolution, Dtype, Geometry, Result, Tensor, WeightRequest, abi, ensure, share};

const PAST_FRAMES: usize = 2;
/// With fewer input channels, transforming the frames takes longer than it saves.
const FEWEST_CHANNELS: usize = 128;
/// A layer that narrows its input has the largest transformed frames. From this height on it takes them in two bands of rows, each of
/// which still fills a GPU, to halve that memory.
const FEWEST_BANDED_ROWS: usize = 176;

/// A causal 3×3×3 convolution with a bias, and the norm before it, over `[T, H, W, C]`.
pub struct WinogradConv {
    /// `[O, 4, 3, 3, C]`
    weight: GemmInput,
    bias: Tensor,
}

impl WinogradConv {
    /// The format in which a decoder's convolution of these widths should run as this layer, if it should: the precision asks for
    /// INT8, or the device is faster so in bf16.
    pub fn format_for(context: &Context, [inputs, outputs]: [usize; 2]) -> Option<RowFormat> {
        let capabilities = context.capabilities();
        if !capabilities.winograd
            || inputs < FEWEST_CHANNELS
            || hadamard_size(inputs).is_none()
            || !outputs.is_multiple_of(16)
        {
            return None;
        }
        let is_bf16 = context.dtype() == Dtype::Bf16 && !context.wants_fp8(abi::FP8_CONVOLUTIONS);
        let floats = (is_bf16 && capabilities.wgmma && inputs >= 2 * FEWEST_CHANNELS).then_some(RowFormat::Floats);
        context.wants_int8(abi::INT8_CONVOLUTIONS).then_some(RowFormat::Int8).or(floats)
    }

    /// Reads `weight`, `[outputs, inputs, 3, 3, 3]`, and `bias`. `format` is [`RowFormat::Int8`] or [`RowFormat::Floats`].
    pub fn load(loader: &Loader, [inputs, outputs]: [usize; 2], format: RowFormat) -> Result<Self> {
        let (context, shape, axes) = (loader.context, [outputs, inputs, 3, 3, 3], [2, 0, 3, 4, 1]);
        let dtype = if format == RowFormat::Int8 { Dtype::I8 } else { context.dtype() };
        let request = WeightRequest {
            name: "weight",
            shape: &shape,
            axes: Some(&axes),
            dtype: Some(Dtype::F32),
            ..Default::default()
        };
        let taps = loader.fetch(request, Some(Tensor::bytes_for(dtype, &[outputs, 4, 3, 3, inputs])?))?;
        let bias = loader.floats("bias", &[outputs])?;
        if loader.is_dry_run() {
            Ok(Self { weight: (&taps).into(), bias })
        } else {
            Self::new(context, &taps, bias, format)
        }
    }

    /// Takes dense f32 `taps`, `[3, O, 3, 3, C]` with time first, and the f32 bias, both on the device.
    pub fn new(context: &Context, taps: &Tensor, bias: Tensor, format: RowFormat) -> Result<Self> {
        let (&[3, outputs, 3, 3, inputs], RowFormat::Floats | RowFormat::Int8) = (taps.shape(), format) else {
            rillet_sdk::bail!(InvalidArgument, "Winograd's convolution cannot take {taps:?} in {format:?}");
        };
        let shape = [outputs, 4, 3, 3, inputs];
        if format == RowFormat::Floats {
            let values = context.owned(context.dtype(), &shape)?;
            return transform_taps(context, taps, &values).map(|()| Self { weight: (&values).into(), bias });
        }
        ensure!(hadamard_size(inputs).is_some(), InvalidArgument, "{inputs} channels cannot be rotated");
        // A row's width decides its rotation, which must be that of a pixel. So the row is padded to a width of the same kind.
        let (depth, padding) = (36 * inputs, inputs % 128);
        let rows = context.zeros(Dtype::F32, &[outputs, depth + padding])?;
        let unpadded = |rows: &Tensor| rows.slice(1, 0..depth).split(1, inputs).split(1, 3).split(1, 3);
        transform_taps(context, taps, &unpadded(&rows))?;
        let padded = GemmInput::convert(context, &rows, format, |dtype, shape| context.owned(dtype, shape))?;
        let values = context.keep(&unpadded(&padded.values), Dtype::I8)?;
        Ok(Self { weight: GemmInput { values, l2_norms: None, ..padded }, bias })
    }

    /// The shape of the result for an input of this shape.
    pub fn output_shape(&self, input: &[usize]) -> Vec<usize> {
        [&input[..input.len() - 1], &[self.bias.elements()]].concat()
    }

    /// Completes the pending add of `x`, and convolves `norm(x)`, which follows the frames in `history`. The result replaces `out`, or
    /// with `accumulate` is added to it.
    pub fn apply_into(
        &self,
        context: &Context,
        history: &mut ConvCache,
        x: &mut Residual,
        norm: Norm,
        out: &Tensor,
        accumulate: bool,
    ) -> Result<()> {
        let is_video = x.shape().len() == 4 && out.shape() == self.output_shape(x.shape());
        ensure!(is_video, InvalidArgument, "this convolution cannot take {:?} to {out:?}", x.shape());
        let (frames, count) = (self.normalized_frames(context, history, x, norm)?, out.shape()[0]);
        let [_, height, width, outputs] = out.dims();
        let bands = if height >= FEWEST_BANDED_ROWS && x.shape()[3] > outputs { 2 } else { 1 };
        for pair in (0..count).step_by(2).map(|first| first..count.min(first + 2)) {
            for rows in (0..bands).map(|band| share(height, bands, band)) {
                let seen = rows.start.saturating_sub(1)..height.min(rows.end + 1);
                let band_of = |frame: &GemmInput| {
                    let pixels = |all: &Option<Tensor>| {
                        all.as_ref().map(|all| all.slice(0, seen.start * width..seen.end * width))
                    };
                    let (scales, l2_norms) = (pixels(&frame.scales), pixels(&frame.l2_norms));
                    GemmInput { values: frame.values.slice(1, seen.clone()), scales, l2_norms, ..*frame }
                };
                let band: Vec<GemmInput> = frames[pair.start..pair.end + PAST_FRAMES].iter().map(band_of).collect();
                let (inputs, scales) = transform_frames(context, &band, self.weight.scales.as_ref())?;
                let [pad_before, pad_after] =
                    [rows.start == 0, rows.end == height].map(|is_edge| [0, is_edge.into(), 1]);
                let (geometry, out) =
                    (Geometry { stride: [1; 3], pad_before, pad_after }, out.slice(0, pair.clone()).slice(1, rows));
                context.convolve(Convolution {
                    weight_scales: scales.as_ref(),
                    bias: Some(&self.bias),
                    accumulate,
                    winograd: true,
                    ..Convolution::new(&[inputs], &self.weight.values, geometry, &out)
                })?;
            }
        }
        Ok(())
    }

    /// The cached frames, and then those of `norm(x)`, each `[1, H, W, C]`.
    fn normalized_frames(
        &self,
        context: &Context,
        history: &mut ConvCache,
        x: &mut Residual,
        norm: Norm,
    ) -> Result<Vec<GemmInput>> {
        let shape = x.shape().to_vec();
        let pixels = shape[1] * shape[2];
        let frames_of = |runs: &[Tensor]| -> Vec<Tensor> {
            runs.iter().flat_map(|run| (0..run.shape()[0]).map(|frame| run.slice(0, frame..frame + 1))).collect()
        };
        // In INT8, each pixel's scale and L2 norm are cached beside its values, and the same norm writes them.
        let statistics = match self.weight.scales {
            Some(_) => {
                frames_of(&history.extend(context, PAST_FRAMES, Dtype::F32, &[shape[0], 2, pixels], |_| Ok(()))?)
            }
            None => Vec::new(),
        };
        let inputs = |runs: &[Tensor], first: usize| -> Vec<GemmInput> {
            let input = |(values, frame): (Tensor, usize)| {
                let [scales, l2_norms] =
                    [0, 1].map(|which| statistics.get(frame).map(|both| both.at(0, 0).at(0, which)));
                GemmInput { values, scales, l2_norms, rotated: self.weight.rotated }
            };
            frames_of(runs).into_iter().zip(first..).map(input).collect()
        };
        let fill = |runs: &[Tensor]| x.normalize_into_inputs(context, norm, &inputs(runs, PAST_FRAMES));
        Ok(inputs(&history.extend(context, PAST_FRAMES, self.weight.values.dtype(), &shape, fill)?, 0))
    }
}
