//! The linear layer, `y = W x + b` over the last axis.

mod comparison;

use self::comparison::Reference;
use crate::load::weight_cache::Stack;
use crate::ops::gemm_input::INT8_BLOCK;
use crate::{GEMV_ROWS, GemmInput, Loader, Norm, Residual, RowFormat, abs_max, combine, exact_gelu, hadamard_size};
use rillet_sdk::abi::{self, WeightPart};
use rillet_sdk::{Context, Dtype, FP8_MAX, Matmul, Result, Span, Tensor, WeightRequest, ensure, part_shape};
use std::ops::Range;
use std::sync::Arc;

/// A linear layer, whose weights may be quantised, fused from several modules, or one tensor rank's shard.
#[derive(Clone)]
pub struct Linear {
    /// `[outputs, inputs]`
    weight: GemmInput,
    /// The bias has the output's type, or is f32 beside quantised weights.
    bias: Option<Tensor>,
    output: Dtype,
    /// Whether the GEMM ends in SwiGLU.
    gated: bool,
    /// Inputs of up to this many rows are not quantised.
    unquantized_rows: usize,
    /// What bounds an FP8 layer's outputs: the largest norm of a weight row, and the largest bias as f32 `[1]`.
    output_bound: Option<(f32, Tensor)>,
    /// Under the option `compare_layers`, a quantised layer's unquantised twin.
    reference: Option<Arc<Reference>>,
}

/// Describes linear modules that take the same input and are loaded as one layer, such as a fused QKV projection.
#[derive(Clone, Copy, Default)]
pub struct FusedLinear<'a> {
    /// Each module's name and number of outputs.
    pub parts: &'a [(&'a str, usize)],
    /// The stored shape of a weight, after its first axis.
    pub inputs: &'a [usize],
    /// Whether the modules have biases.
    pub biased: bool,
    /// Whether the layer is quantised when the precision is fp8 or int8.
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

/// The type that the precision asks for, if the user does not keep any of these modules in bf16 and their `[outputs, inputs]`
/// suit that type's kernels.
fn quantization<'a>(loader: &Loader, modules: impl Iterator<Item = (&'a str, [usize; 2])>) -> Option<Dtype> {
    let dtype = loader.context.linear_quantization()?;
    let is_refused = |(module, [outputs, inputs]): &(&str, [usize; 2])| {
        let suits = if dtype == Dtype::I8 { hadamard_size(*inputs).is_some() } else { inputs.is_multiple_of(16) };
        !suits || !outputs.is_multiple_of(16) || loader.context.keeps_layer(&loader.module_name(module))
    };
    // Every module is asked about, so that the core learns which of the user's patterns have matched.
    (modules.filter(is_refused).count() == 0).then_some(dtype)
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
        Ok(Self::of_weight(loader.context, (&weight).into()))
    }

    fn of_weight(context: &Context, weight: GemmInput) -> Self {
        let output = context.dtype();
        Self { weight, bias: None, output, gated: false, unquantized_rows: 0, output_bound: None, reference: None }
    }

    /// As [`Self::load_unbiased`], with INT8 weights if their width allows, and inputs that are never quantised. That halves the
    /// layer's memory, and saves no time.
    pub fn load_int8_weights(loader: &Loader, shape: [usize; 2]) -> Result<Self> {
        if hadamard_size(shape[1]).is_none() {
            return Self::load_unbiased(loader, &shape);
        }
        let request = WeightRequest { name: "weight", shape: &shape, ..Default::default() };
        let weight = loader.cached(&["weight"], |_| loader.int8(request))?;
        Ok(Self::of_weight(loader.context, weight).with_unquantized_inputs())
    }

    /// As [`Self::load`], but the layer is quantised when the precision is fp8 or int8. For that its sides must be multiples of
    /// 16, and for int8 its inputs a multiple of 64.
    pub fn load_quantizable(loader: &Loader, shape: &[usize]) -> Result<Self> {
        let (context, sides) = (loader.context, [shape[0], shape[1..].iter().product()]);
        let Some(dtype) = quantization(loader, [("", sides)].into_iter()) else { return Self::load(loader, shape) };
        let request = WeightRequest { name: "weight", shape, ..Default::default() };
        let quantize = |_| if dtype == Dtype::I8 { loader.int8(request) } else { loader.fp8(request) };
        let (mut weight, bias) = (loader.cached(&["weight"], quantize)?, loader.floats("bias", &shape[..1])?);
        let output_bound = |l2_norms: Tensor| {
            let max_bias = Tensor::from_f32(vec![abs_max(context, &bias)?], &[1]);
            Result::Ok((abs_max(context, &l2_norms)?, context.keep(&max_bias, Dtype::F32)?))
        };
        let output_bound = weight.l2_norms.take().map(output_bound).transpose()?;
        let reference = Reference::load(loader, "", |loader| Self::load(loader, shape))?;
        Ok(Self { bias: Some(bias), output_bound, reference, ..Self::of_weight(context, weight) })
    }

    /// Reads several modules as one layer, so that they run as one GEMM.
    pub fn load_fused(loader: &Loader, fused: FusedLinear) -> Result<Self> {
        let FusedLinear { parts, inputs, biased, large, unquantized_few_rows, gated, output, dtype, share } = fused;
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
        let width = sides(0)[1];
        let modules = parts.iter().enumerate().map(|(index, (module, _))| (*module, [sides(index)[0], width]));
        let quantized = large.then(|| quantization(loader, modules)).flatten();
        let stack = |tensor: &str, tail: &[usize], dtype| {
            let named = |(index, (module, outputs)): (usize, &(&str, usize))| {
                (format!("{module}.{tensor}"), *outputs, read(index))
            };
            loader.stack(&Stack { parts: parts.iter().enumerate().map(named).collect(), tail, dtype, gated })
        };
        let mut weight = stack("weight", inputs, quantized.or(dtype))?;
        weight.values = loader.prepare(weight.values, |values| Ok(values.reshape(&[values.shape()[0], width])))?;
        let bias = biased.then(|| stack("bias", &[], Some(quantized.map_or(output, |_| Dtype::F32)))).transpose()?;
        let unquantized = |loader: &Loader| Self::load_fused(loader, FusedLinear { large: false, ..fused });
        let reference = quantized.map(|_| Reference::load(loader, parts[0].0, unquantized)).transpose()?.flatten();
        Ok(Self {
            weight,
            reference,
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

    /// The same layer, but its inputs are never quantised. This suits work that is seldom done.
    #[must_use]
    pub fn with_unquantized_inputs(self) -> Self {
        Self { unquantized_rows: usize::MAX, ..self }
    }

    /// A view of the layer that computes only these outputs. The layer must be neither gated nor quantised.
    #[must_use]
    pub fn outputs(&self, outputs: Range<usize>) -> Self {
        let bias = self.bias.as_ref().map(|bias| bias.slice(0, outputs.clone()));
        Self { weight: self.weight.rows(outputs), bias, output_bound: None, reference: None, ..*self }
    }

    /// The layer with its inputs padded to this many by zero weights. The layer must not be quantised.
    pub fn padded(mut self, loader: &Loader, inputs: usize) -> Result<Self> {
        self.weight.values = loader.prepare(self.weight.values, |weight| {
            let wider = loader.context.owned(weight.dtype(), &[weight.shape()[0], inputs])?;
            loader.context.zero(&wider)?;
            loader.context.copy(&weight, &wider.slice(1, 0..weight.shape()[1])).map(|()| wider)
        })?;
        Ok(self)
    }

    /// The format in which the layer takes an input of this shape.
    fn input_format(&self, shape: &[usize]) -> RowFormat {
        let has_few_rows = shape[..shape.len() - 1].iter().product::<usize>() <= self.unquantized_rows;
        match self.weight.format() {
            _ if self.reference.is_some() => RowFormat::Floats,
            RowFormat::Fp8 if has_few_rows => RowFormat::Floats,
            RowFormat::Int8 if has_few_rows => RowFormat::RotatedFloats,
            format => format,
        }
    }

    /// Scratch memory for an input of this shape, in the format that this layer takes.
    pub fn input(&self, context: &Context, shape: &[usize]) -> Result<GemmInput> {
        GemmInput::new(context, self.input_format(shape), shape, |dtype, shape| context.scratch(dtype, shape))
    }

    /// Completes the pending add of `x`, and returns `norm(x)` as this layer's input, rotated and quantised if need be, all in
    /// one kernel.
    pub fn normalized_input(&self, context: &Context, x: &mut Residual, norm: Norm) -> Result<GemmInput> {
        let mut input = self.input(context, x.shape())?;
        x.normalize_to_gemm_input(context, norm, &mut input).map(|()| input)
    }

    /// As [`Self::normalized_input`], for an input that `others` take too. If they want another format, it stays as floats.
    pub fn normalized_shared_input(
        &self,
        others: &[&Self],
        context: &Context,
        x: &mut Residual,
        norm: Norm,
    ) -> Result<GemmInput> {
        if others.iter().all(|other| other.input_format(x.shape()) == self.input_format(x.shape())) {
            self.normalized_input(context, x, norm)
        } else {
            Ok((&x.normalize(context, norm)?).into())
        }
    }

    /// Whether a GEMM or attention that produces this layer's input should write it as [`RowFormat::Int8Groups`].
    pub(crate) fn takes_groups(&self, context: &Context, shape: &[usize]) -> bool {
        self.input_format(shape) == RowFormat::Int8
            && shape[shape.len() - 1].is_multiple_of(INT8_BLOCK)
            && context.capabilities().int8_groups
    }

    /// A place for attention's output, which is this layer's input. It reuses `spent`, an input of the same shape that nothing
    /// reads any more, if that has a suitable type.
    pub(super) fn attention_output(&self, context: &Context, spent: &GemmInput) -> Result<GemmInput> {
        let shape = spent.values.shape();
        if self.takes_groups(context, shape) {
            let reused = |dtype, shape: &[usize]| match dtype {
                Dtype::I8 if spent.values.dtype() == dtype => Ok(spent.values.clone()),
                _ => context.scratch(dtype, shape),
            };
            return GemmInput::new(context, RowFormat::Int8Groups(INT8_BLOCK), shape, reused);
        }
        Ok(match (spent.format(), self.input_format(shape)) {
            (RowFormat::Fp8, RowFormat::Fp8) => GemmInput { l2_norms: None, ..spent.clone() },
            (RowFormat::Floats | RowFormat::RotatedFloats, _) => (&spent.values).into(),
            _ => (&context.activations(shape)?).into(),
        })
    }

    /// `x` in the format that this layer takes, if it is still plain floats.
    pub fn rounded(&self, context: &Context, x: impl Into<GemmInput>) -> Result<GemmInput> {
        match x.into() {
            x if x.format() == RowFormat::Floats => {
                GemmInput::staged(context, &x.values, self.input_format(x.values.shape()))
            }
            x => Ok(x),
        }
    }

    fn run(&self, context: &Context, x: GemmInput, out: GemmInput, gelu: bool, accumulate: bool) -> Result<()> {
        if let Some(reference) = &self.reference {
            return reference.compare(context, self, &x, gelu)?.run(context, x, out, gelu, accumulate);
        }
        let x = self.rounded(context, x)?;
        let formats = (x.format(), self.weight.format());
        ensure!(
            x.rotated == self.weight.rotated,
            InvalidArgument,
            "an input and a weight of {formats:?} do not go together"
        );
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

    /// The output as the input of `next`: INT8 groups if both layers can do with them, and else floats.
    fn produce_for(&self, context: &Context, x: GemmInput, gelu: bool, next: &Self) -> Result<GemmInput> {
        let shape = self.output_shape(&x);
        let is_int8 = self.input_format(x.values.shape()) == RowFormat::Int8 && x.format() != RowFormat::RotatedFloats;
        if !is_int8 || !next.takes_groups(context, &shape) {
            return Ok((&self.produce(context, x, gelu)?).into());
        }
        // The next GEMM takes time for each group, so they are as wide as they can be.
        let group = if shape[shape.len() - 1].is_multiple_of(2 * INT8_BLOCK) { 2 * INT8_BLOCK } else { INT8_BLOCK };
        let out = GemmInput::new(context, RowFormat::Int8Groups(group), &shape, |dtype, shape| {
            context.scratch(dtype, shape)
        })?;
        self.run(context, x, out.clone(), gelu, false).map(|()| out)
    }

    /// As [`Self::apply`], but the GEMM writes rotated INT8 directly if `next` takes that.
    pub fn apply_for(&self, context: &Context, x: impl Into<GemmInput>, next: &Self) -> Result<GemmInput> {
        self.produce_for(context, x.into(), false, next)
    }

    /// As [`Self::apply_with_gelu`], but the GEMM writes FP8 or rotated INT8 directly if `next` takes that.
    ///
    /// No tile of the GEMM sees a whole output row. So in FP8, a row's scale comes from a bound: `|w · x + b| ≤ ‖w‖ ‖x‖ + |b|`.
    /// That is some tens of times the largest value, which a floating-point format has range to spare for. INT8 has none, so
    /// it gets a true scale for each group of columns.
    pub fn apply_with_gelu_for(&self, context: &Context, x: GemmInput, next: &Self) -> Result<GemmInput> {
        let (true, Some(l2_norms), Some((max_norm, max_bias))) =
            (next.input_format(x.values.shape()) == RowFormat::Fp8, &x.l2_norms, &self.output_bound)
        else {
            return self.produce_for(context, x, true, next);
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
