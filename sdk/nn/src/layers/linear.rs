//! `y = W x + b`, over the last axis.

use crate::load::weight_cache::Stack;
use crate::{FEW_ROWS, GemmInput, Loader, Norm, Residual, combine, exact_gelu, largest};
use rillet_sdk::abi::{self, WeightPart};
use rillet_sdk::{Context, Dtype, FP8_MAX, Matmul, Result, Span, Tensor, WeightRequest, part_shape};
use std::ops::Range;

#[derive(Clone)]
pub struct Linear {
    /// `[outputs, inputs]`
    weight: GemmInput,
    /// Of the output's type, or f32 beside FP8 weights.
    bias: Option<Tensor>,
    output: Dtype,
    /// Whether it ends in SwiGLU.
    gated: bool,
    /// Up to this many rows of input are not rounded to FP8.
    wide_rows: usize,
    /// For FP8: the length of the longest row, and the largest bias as f32 `[1]`.
    reach: Option<(f32, Tensor)>,
}

/// Layers of one input that are loaded as one.
#[derive(Default)]
pub struct Joined<'a> {
    /// Each one's module and outputs.
    pub parts: &'a [(&'a str, usize)],
    pub inputs: &'a [usize],
    pub biased: bool,
    /// Whether the precision fp8 applies to it.
    pub large: bool,
    /// Whether up to [`FEW_ROWS`] rows of input then stay as they are, which is both faster and closer.
    pub spares_few_rows: bool,
    /// Whether it gives `silu(first part) · second part`, or of a lone part, `first half · silu(second half)`.
    pub gated: bool,
    /// The activations' type unless given.
    pub output: Option<Dtype>,
    /// The weights' type; what suits the device unless given.
    pub dtype: Option<Dtype>,
    pub share: Share<'a>,
}

/// What a tensor rank has of a layer.
#[derive(Clone, Copy, Default)]
pub enum Share<'a> {
    #[default]
    All,
    /// A run of each part; of a lone gated part, of each half.
    Outputs(&'a [Range<usize>]),
    /// The ranks' results are then to be summed. Such a layer has no bias.
    Inputs(&'a Range<usize>),
}

/// A run of each of `blocks` along an axis of this length; the default for all of it.
pub(crate) fn weight_part(axis: usize, side: usize, blocks: usize, run: &Range<usize>) -> WeightPart {
    let part = WeightPart { axis, blocks, run: Span { start: run.start, count: run.len() } };
    if blocks * run.len() == side { WeightPart::default() } else { part }
}

fn suits_fp8(context: &Context, mut sides: impl Iterator<Item = usize>) -> bool {
    context.wants_fp8(abi::FP8_LINEARS) && sides.all(|side| side.is_multiple_of(16))
}

impl Linear {
    /// `shape` is the stored one: the outputs, then any axes that together are the inputs.
    pub fn load(loader: &Loader, shape: &[usize]) -> Result<Self> {
        Self::load_giving(loader, shape, loader.context.dtype())
    }

    /// Two modules, the second of which takes what the first gives.
    pub fn load_pair(loader: &Loader, names: [&str; 2], [inputs, hidden, outputs]: [usize; 3]) -> Result<[Self; 2]> {
        Ok([
            Self::load(&loader.at(names[0]), &[hidden, inputs])?,
            Self::load(&loader.at(names[1]), &[outputs, hidden])?,
        ])
    }

    /// As `load`, for a layer whose output is not of the activations' type.
    pub fn load_giving(loader: &Loader, shape: &[usize], output: Dtype) -> Result<Self> {
        let plain = Self::load_unbiased(loader, shape)?;
        let bias = loader.read(WeightRequest {
            name: "bias",
            shape: &shape[..1],
            dtype: Some(output),
            ..Default::default()
        })?;
        Ok(Self { bias: Some(bias), output, ..plain })
    }

    pub fn load_unbiased(loader: &Loader, shape: &[usize]) -> Result<Self> {
        let flatten = |weight: Tensor| Ok(weight.reshape(&[shape[0], shape[1..].iter().product()]));
        let weight = loader.prepare(loader.matrix("weight", shape)?, flatten)?;
        Ok(Self {
            weight: (&weight).into(),
            bias: None,
            output: loader.context.dtype(),
            gated: false,
            wide_rows: 0,
            reach: None,
        })
    }

    /// As `load`, for one of the large layers that the precision fp8 applies to.
    pub fn load_large(loader: &Loader, shape: &[usize]) -> Result<Self> {
        let context = loader.context;
        if !suits_fp8(context, shape.iter().copied()) {
            return Self::load(loader, shape);
        }
        let (mut weight, bias) = (
            loader
                .shelved(&["weight"], |_| loader.fp8(WeightRequest { name: "weight", shape, ..Default::default() }))?,
            loader.floats("bias", &shape[..1])?,
        );
        let reach = |lengths: Tensor| {
            let most_bias = Tensor::from_f32(vec![largest(context, &bias)?], &[1]);
            Result::Ok((largest(context, &lengths)?, context.keep(&most_bias, Dtype::F32)?))
        };
        let reach = weight.lengths.take().map(reach).transpose()?;
        Ok(Self { weight, bias: Some(bias), output: context.dtype(), gated: false, wide_rows: 0, reach })
    }

    pub fn load_joined(
        loader: &Loader,
        Joined { parts, inputs, biased, large, spares_few_rows, gated, output, dtype, share }: Joined,
    ) -> Result<Self> {
        let output = output.unwrap_or(loader.context.dtype());
        let read = |index: usize| match share {
            Share::All => WeightPart::default(),
            Share::Outputs(runs) => {
                weight_part(0, parts[index].1, if gated && parts.len() == 1 { 2 } else { 1 }, &runs[index])
            }
            Share::Inputs(run) => weight_part(1, inputs[0], 1, run),
        };
        assert!(!biased || !matches!(share, Share::Inputs(_)), "every rank would add the bias");
        let sides = |index: usize| part_shape(&[parts[index].1, inputs.iter().product()], read(index));
        let (narrow, width) = (large && suits_fp8(loader.context, (0..parts.len()).flat_map(sides)), sides(0)[1]);
        let stack = |tensor: &str, tail: &[usize], dtype| {
            let named = |(index, (module, outputs)): (usize, &(&str, usize))| {
                (format!("{module}.{tensor}"), *outputs, read(index))
            };
            loader.stack(&Stack { parts: parts.iter().enumerate().map(named).collect(), tail, dtype, gated })
        };
        let mut weight = stack("weight", inputs, narrow.then_some(Dtype::Fp8).or(dtype))?;
        weight.values = loader.prepare(weight.values, |values| Ok(values.reshape(&[values.shape()[0], width])))?;
        let bias = biased.then(|| stack("bias", &[], Some(if narrow { Dtype::F32 } else { output }))).transpose()?;
        Ok(Self {
            weight,
            bias: bias.map(|bias| bias.values),
            output,
            gated,
            wide_rows: if spares_few_rows { FEW_ROWS } else { 0 },
            reach: None,
        })
    }

    /// Its weights, without their scales.
    pub fn matrix(&mut self) -> &mut Tensor {
        &mut self.weight.values
    }

    /// The layer with no input rounded to FP8, for work that is seldom done.
    #[must_use]
    pub fn unrounded(self) -> Self {
        Self { wide_rows: usize::MAX, ..self }
    }

    /// The layer that gives only some of the outputs. It is neither gated nor FP8.
    #[must_use]
    pub fn outputs(&self, outputs: Range<usize>) -> Self {
        let bias = self.bias.as_ref().map(|bias| bias.slice(0, outputs.clone()));
        Self { weight: self.weight.rows(outputs), bias, reach: None, ..*self }
    }

    /// The layer with more inputs, which it ignores. It is not FP8.
    pub fn padded(mut self, loader: &Loader, inputs: usize) -> Result<Self> {
        self.weight.values = loader.prepare(self.weight.values, |weight| {
            let wider = loader.context.owned(weight.dtype(), &[weight.shape()[0], inputs])?;
            loader.context.zero(&wider)?;
            loader.context.copy(&weight, &wider.slice(1, 0..weight.shape()[1])).map(|()| wider)
        })?;
        Ok(self)
    }

    fn takes_fp8(&self, shape: &[usize]) -> bool {
        self.weight.scales.is_some() && shape[..shape.len() - 1].iter().product::<usize>() > self.wide_rows
    }

    /// Scratch for an input of this shape, in the form that this layer takes.
    pub fn input(&self, context: &Context, shape: &[usize]) -> Result<GemmInput> {
        if self.takes_fp8(shape) {
            GemmInput::fp8(shape, |dtype, shape| context.scratch(dtype, shape))
        } else {
            Ok((&context.activations(shape)?).into())
        }
    }

    /// Does the sum, and gives its norm in the form that this layer takes.
    pub fn normalized_input(&self, context: &Context, x: &mut Residual, norm: Norm) -> Result<GemmInput> {
        let mut input = self.input(context, x.shape())?;
        x.normalize_to_operand(context, norm, &mut input).map(|()| input)
    }

    /// `x` in the form that this layer takes.
    pub fn rounded(&self, context: &Context, x: impl Into<GemmInput>) -> Result<GemmInput> {
        match x.into() {
            GemmInput { values, scales: None, .. } if self.takes_fp8(values.shape()) => {
                GemmInput::quantize(context, &values, |dtype, shape| context.scratch(dtype, shape))
            }
            x => Ok(x),
        }
    }

    fn run(&self, context: &Context, x: GemmInput, out: GemmInput, gelu: bool, accumulate: bool) -> Result<()> {
        let x = self.rounded(context, x)?;
        context.matmul(Matmul {
            a: &x.values.as_rows(),
            b: &self.weight.values,
            out: &out.values.as_rows(),
            bias: self.bias.as_ref(),
            activation: match gelu {
                _ if self.gated => abi::ACTIVATION_SWIGLU,
                true => abi::ACTIVATION_GELU_TANH,
                false => abi::ACTIVATION_NONE,
            },
            accumulate,
            constant_b: true,
            a_scales: x.scales.as_ref(),
            b_scales: self.weight.scales.as_ref(),
            out_scales: out.scales.as_ref(),
        })
    }

    fn output_shape(&self, x: &GemmInput) -> Vec<usize> {
        [&x.values.shape()[..x.values.rank() - 1], &[self.weight.values.shape()[0] >> u8::from(self.gated)]].concat()
    }

    fn produce(&self, context: &Context, x: GemmInput, gelu: bool) -> Result<Tensor> {
        let out = context.scratch(self.output, &self.output_shape(&x))?;
        self.run(context, x, (&out).into(), gelu, false).map(|()| out)
    }

    pub fn apply(&self, context: &Context, x: impl Into<GemmInput>) -> Result<Tensor> {
        self.produce(context, x.into(), false)
    }

    pub fn apply_with_gelu(&self, context: &Context, x: impl Into<GemmInput>) -> Result<Tensor> {
        self.produce(context, x.into(), true)
    }

    /// As `apply_with_gelu`, in GELU's erf form.
    pub fn apply_with_exact_gelu(&self, context: &Context, x: impl Into<GemmInput>) -> Result<Tensor> {
        self.apply(context, x).and_then(|out| exact_gelu(context, &out).map(|()| out))
    }

    /// As `apply_with_gelu`, in the form that `next` takes.
    ///
    /// No block of the product sees a whole row, so an FP8 row is scaled by a bound: `|w · x + b| ≤ ‖w‖ ‖x‖ + |b|`. That
    /// is some tens of times the largest value, which a floating-point format has range to spare for.
    pub fn apply_with_gelu_for(&self, context: &Context, x: GemmInput, next: &Self) -> Result<GemmInput> {
        let (true, Some(lengths), Some((longest, most_bias))) =
            (next.takes_fp8(x.values.shape()), &x.lengths, &self.reach)
        else {
            return Ok((&self.apply_with_gelu(context, x)?).into());
        };
        let (out, unit) = (next.input(context, &self.output_shape(&x))?, f64::from(FP8_MAX).recip());
        combine(
            context,
            &[(f64::from(*longest) * unit, lengths), (unit, most_bias)],
            out.scales.as_ref().expect("it is FP8"),
        )?;
        self.run(context, x, out.clone(), true, false).map(|()| out)
    }

    pub fn apply_into(&self, context: &Context, x: impl Into<GemmInput>, out: &Tensor) -> Result<()> {
        self.run(context, x.into(), out.into(), false, false)
    }

    pub fn apply_with_gelu_into(&self, context: &Context, x: impl Into<GemmInput>, out: &Tensor) -> Result<()> {
        self.run(context, x.into(), out.into(), true, false)
    }

    pub fn add_into(&self, context: &Context, x: impl Into<GemmInput>, out: &Tensor) -> Result<()> {
        self.run(context, x.into(), out.into(), false, true)
    }
}
