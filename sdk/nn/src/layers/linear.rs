//! The linear layer, `y = W x + b` over the last axis.

use crate::load::weight_cache::Stack;
use crate::{GEMV_ROWS, GemmInput, Loader, Norm, Residual, abs_max, combine, exact_gelu};
use rillet_sdk::abi::{self, WeightPart};
use rillet_sdk::{Context, Dtype, FP8_MAX, Matmul, Result, Span, Tensor, WeightRequest, part_shape};
use std::ops::Range;

/// A linear layer, whose weights may be quantised, fused from several modules, or one tensor rank's shard.
#[derive(Clone)]
pub struct Linear {
    /// `[outputs, inputs]`
    weight: GemmInput,
    /// The bias has the output's type, or is f32 beside FP8 weights.
    bias: Option<Tensor>,
    output: Dtype,
    /// Whether the GEMM ends in SwiGLU.
    gated: bool,
    /// Inputs of up to this many rows are not quantised to FP8.
    unquantized_rows: usize,
    /// What bounds an FP8 layer's outputs: the largest norm of a weight row, and the largest bias as f32 `[1]`.
    output_bound: Option<(f32, Tensor)>,
}

/// Describes linear modules that take the same input and are loaded as one layer, such as a fused QKV projection.
#[derive(Default)]
pub struct FusedLinear<'a> {
    /// Each module's name and number of outputs.
    pub parts: &'a [(&'a str, usize)],
    /// The stored shape of a weight, after its first axis.
    pub inputs: &'a [usize],
    /// Whether the modules have biases.
    pub biased: bool,
    /// Whether the layer is quantised when the precision is fp8.
    pub large: bool,
    /// Whether inputs of up to [`GEMV_ROWS`] rows then stay unquantised, which is both faster and more accurate.
    pub unquantized_few_rows: bool,
    /// Whether the layer ends in SwiGLU: `silu(first part) · second part`, or with a single part, `first half ·
    /// silu(second half)`.
    pub gated: bool,
    /// The output's type; by default that of activations.
    pub output: Option<Dtype>,
    /// The weights' type; by default the one that suits the device.
    pub dtype: Option<Dtype>,
    /// This rank's shard of the layer, under tensor parallelism.
    pub share: Share<'a>,
}

/// The shard of a linear layer that one tensor-parallel rank holds.
#[derive(Clone, Copy, Default)]
pub enum Share<'a> {
    /// The whole layer.
    #[default]
    All,
    /// Column-parallel: a range of the outputs of each part, or with a single gated part, of each half.
    Outputs(&'a [Range<usize>]),
    /// Row-parallel: a range of the inputs. The ranks' results need an all-reduce, and the layer cannot have a bias.
    Inputs(&'a Range<usize>),
}

/// Selects `run` of each of `blocks` equal blocks along an axis of length `side`. Selecting all of it gives the
/// default.
pub(crate) fn weight_part(axis: usize, side: usize, blocks: usize, run: &Range<usize>) -> WeightPart {
    let part = WeightPart { axis, blocks, run: Span { start: run.start, count: run.len() } };
    if blocks * run.len() == side { WeightPart::default() } else { part }
}

fn suits_fp8(context: &Context, mut sides: impl Iterator<Item = usize>) -> bool {
    context.wants_fp8(abi::FP8_LINEARS) && sides.all(|side| side.is_multiple_of(16))
}

impl Linear {
    /// Reads `weight` and `bias`. `shape` is the stored one: the outputs, and then any axes that together are the
    /// inputs.
    pub fn load(loader: &Loader, shape: &[usize]) -> Result<Self> {
        Self::load_with_output_type(loader, shape, loader.context.dtype())
    }

    /// Reads two modules, `inputs → hidden` and `hidden → outputs`.
    pub fn load_pair(loader: &Loader, names: [&str; 2], [inputs, hidden, outputs]: [usize; 3]) -> Result<[Self; 2]> {
        Ok([
            Self::load(&loader.at(names[0]), &[hidden, inputs])?,
            Self::load(&loader.at(names[1]), &[outputs, hidden])?,
        ])
    }

    /// As [`Self::load`], for a layer whose output has the type `output`.
    pub fn load_with_output_type(loader: &Loader, shape: &[usize], output: Dtype) -> Result<Self> {
        let plain = Self::load_unbiased(loader, shape)?;
        let bias = loader.read(WeightRequest {
            name: "bias",
            shape: &shape[..1],
            dtype: Some(output),
            ..Default::default()
        })?;
        Ok(Self { bias: Some(bias), output, ..plain })
    }

    /// As [`Self::load`], for a module with no bias.
    pub fn load_unbiased(loader: &Loader, shape: &[usize]) -> Result<Self> {
        let flatten = |weight: Tensor| Ok(weight.reshape(&[shape[0], shape[1..].iter().product()]));
        let weight = loader.prepare(loader.matrix("weight", shape)?, flatten)?;
        Ok(Self {
            weight: (&weight).into(),
            bias: None,
            output: loader.context.dtype(),
            gated: false,
            unquantized_rows: 0,
            output_bound: None,
        })
    }

    /// As [`Self::load`], but the layer is quantised when the precision is fp8 and its sides are multiples of 16.
    pub fn load_quantizable(loader: &Loader, shape: &[usize]) -> Result<Self> {
        let context = loader.context;
        if !suits_fp8(context, shape.iter().copied()) {
            return Self::load(loader, shape);
        }
        let (mut weight, bias) = (
            loader
                .cached(&["weight"], |_| loader.fp8(WeightRequest { name: "weight", shape, ..Default::default() }))?,
            loader.floats("bias", &shape[..1])?,
        );
        let output_bound = |l2_norms: Tensor| {
            let max_bias = Tensor::from_f32(vec![abs_max(context, &bias)?], &[1]);
            Result::Ok((abs_max(context, &l2_norms)?, context.keep(&max_bias, Dtype::F32)?))
        };
        let output_bound = weight.l2_norms.take().map(output_bound).transpose()?;
        Ok(Self { weight, bias: Some(bias), output: context.dtype(), gated: false, unquantized_rows: 0, output_bound })
    }

    /// Reads several modules as one layer, so that they run as one GEMM.
    pub fn load_fused(
        loader: &Loader,
        FusedLinear { parts, inputs, biased, large, unquantized_few_rows, gated, output, dtype, share }: FusedLinear,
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
        let (fp8, width) = (large && suits_fp8(loader.context, (0..parts.len()).flat_map(sides)), sides(0)[1]);
        let stack = |tensor: &str, tail: &[usize], dtype| {
            let named = |(index, (module, outputs)): (usize, &(&str, usize))| {
                (format!("{module}.{tensor}"), *outputs, read(index))
            };
            loader.stack(&Stack { parts: parts.iter().enumerate().map(named).collect(), tail, dtype, gated })
        };
        let mut weight = stack("weight", inputs, fp8.then_some(Dtype::Fp8).or(dtype))?;
        weight.values = loader.prepare(weight.values, |values| Ok(values.reshape(&[values.shape()[0], width])))?;
        let bias = biased.then(|| stack("bias", &[], Some(if fp8 { Dtype::F32 } else { output }))).transpose()?;
        Ok(Self {
            weight,
            bias: bias.map(|bias| bias.values),
            output,
            gated,
            unquantized_rows: if unquantized_few_rows { GEMV_ROWS } else { 0 },
            output_bound: None,
        })
    }

    /// The weight matrix without its scales, for [`Matrices`](crate::Matrices).
    pub fn matrix(&mut self) -> &mut Tensor {
        &mut self.weight.values
    }

    /// The same layer, but its inputs are never quantised to FP8. This suits work that is seldom done.
    #[must_use]
    pub fn with_unquantized_inputs(self) -> Self {
        Self { unquantized_rows: usize::MAX, ..self }
    }

    /// A view of the layer that computes only these outputs. The layer must be neither gated nor FP8.
    #[must_use]
    pub fn outputs(&self, outputs: Range<usize>) -> Self {
        let bias = self.bias.as_ref().map(|bias| bias.slice(0, outputs.clone()));
        Self { weight: self.weight.rows(outputs), bias, output_bound: None, ..*self }
    }

    /// The layer with its inputs padded to this many by zero weights. The layer must not be FP8.
    pub fn padded(mut self, loader: &Loader, inputs: usize) -> Result<Self> {
        self.weight.values = loader.prepare(self.weight.values, |weight| {
            let wider = loader.context.owned(weight.dtype(), &[weight.shape()[0], inputs])?;
            loader.context.zero(&wider)?;
            loader.context.copy(&weight, &wider.slice(1, 0..weight.shape()[1])).map(|()| wider)
        })?;
        Ok(self)
    }

    fn takes_fp8(&self, shape: &[usize]) -> bool {
        self.weight.scales.is_some() && shape[..shape.len() - 1].iter().product::<usize>() > self.unquantized_rows
    }

    /// Scratch memory for an input of this shape, in FP8 if this layer takes that.
    pub fn input(&self, context: &Context, shape: &[usize]) -> Result<GemmInput> {
        if self.takes_fp8(shape) {
            GemmInput::fp8(shape, |dtype, shape| context.scratch(dtype, shape))
        } else {
            Ok((&context.activations(shape)?).into())
        }
    }

    /// Completes the pending add of `x`, and returns `norm(x)` as this layer's input, quantised if need be, all in one
    /// kernel.
    pub fn normalized_input(&self, context: &Context, x: &mut Residual, norm: Norm) -> Result<GemmInput> {
        let mut input = self.input(context, x.shape())?;
        x.normalize_to_gemm_input(context, norm, &mut input).map(|()| input)
    }

    /// `x`, quantised to FP8 if this layer takes that.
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

    /// `W x + b`, in scratch memory.
    pub fn apply(&self, context: &Context, x: impl Into<GemmInput>) -> Result<Tensor> {
        self.produce(context, x.into(), false)
    }

    /// `GELU(W x + b)` in scratch memory, with GELU in its tanh form and fused into the GEMM.
    pub fn apply_with_gelu(&self, context: &Context, x: impl Into<GemmInput>) -> Result<Tensor> {
        self.produce(context, x.into(), true)
    }

    /// As [`Self::apply_with_gelu`], with GELU in its erf form.
    pub fn apply_with_exact_gelu(&self, context: &Context, x: impl Into<GemmInput>) -> Result<Tensor> {
        self.apply(context, x).and_then(|out| exact_gelu(context, &out).map(|()| out))
    }

    /// As [`Self::apply_with_gelu`], but the GEMM writes FP8 directly if `next` takes that.
    ///
    /// No tile of the GEMM sees a whole output row, so a row's scale comes from a bound: `|w · x + b| ≤ ‖w‖ ‖x‖ + |b|`.
    /// That is some tens of times the largest value, which a floating-point format has range to spare for.
    pub fn apply_with_gelu_for(&self, context: &Context, x: GemmInput, next: &Self) -> Result<GemmInput> {
        let (true, Some(l2_norms), Some((max_norm, max_bias))) =
            (next.takes_fp8(x.values.shape()), &x.l2_norms, &self.output_bound)
        else {
            return Ok((&self.apply_with_gelu(context, x)?).into());
        };
        let (out, unit) = (next.input(context, &self.output_shape(&x))?, f64::from(FP8_MAX).recip());
        combine(
            context,
            &[(f64::from(*max_norm) * unit, l2_norms), (unit, max_bias)],
            out.scales.as_ref().expect("it is FP8"),
        )?;
        self.run(context, x, out.clone(), true, false).map(|()| out)
    }

    /// `out = W x + b`
    pub fn apply_into(&self, context: &Context, x: impl Into<GemmInput>, out: &Tensor) -> Result<()> {
        self.run(context, x.into(), out.into(), false, false)
    }

    /// `out = GELU(W x + b)`, with GELU in its tanh form.
    pub fn apply_with_gelu_into(&self, context: &Context, x: impl Into<GemmInput>, out: &Tensor) -> Result<()> {
        self.run(context, x.into(), out.into(), true, false)
    }

    /// `out += W x + b`: a residual add that the GEMM does itself.
    pub fn add_into(&self, context: &Context, x: impl Into<GemmInput>, out: &Tensor) -> Result<()> {
        self.run(context, x.into(), out.into(), false, true)
    }
}
