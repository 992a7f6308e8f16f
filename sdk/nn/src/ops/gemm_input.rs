//! The input of a GEMM, which may be quantised, so that the norm or the GEMM before it can write 8 bits directly.

use crate::{Norm, Residual};
use rillet_sdk::{Context, Dtype, Result, Tensor, abi, ensure};
use std::ops::Range;

pub(crate) const INT8_BLOCK: usize = abi::INT8_BLOCK as usize;

/// How the rows of a GEMM's operand are held.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RowFormat {
    /// As they are.
    Floats,
    /// Floats after the [Hadamard rotation](crate::hadamard_size), for a GEMM with INT8 weights.
    RotatedFloats,
    /// FP8, with a scale for each row.
    Fp8,
    /// Rotated, and then INT8 with a scale for each row.
    Int8,
    /// Rotated, and then INT8 with a scale for each group of this many columns: 128, or from a GEMM also 256. GEMMs and
    /// attention write this, and a [`Norm`] does not.
    Int8Groups(usize),
}

/// Rows of activations or weights, in one of the [`RowFormat`]s.
#[derive(Clone)]
pub struct GemmInput {
    /// `[.., width]`
    pub values: Tensor,
    /// f32 `[rows]`, present exactly when the values are quantised. A row stands for its values times its scale.
    /// [`RowFormat::Int8Groups`] has `[rows, groups]`.
    pub scales: Option<Tensor>,
    /// f32 `[rows]`: each row's L2 norm, if a [`Norm`] quantised it. It bounds the GEMM's outputs, which
    /// lets those be FP8 too.
    pub l2_norms: Option<Tensor>,
    /// Whether the rows have had the Hadamard rotation. Both operands of a GEMM must agree in this.
    pub rotated: bool,
}

impl GemmInput {
    /// Rows with no set content, in memory from `allocate`.
    pub fn new(
        context: &Context,
        format: RowFormat,
        shape: &[usize],
        allocate: impl Fn(Dtype, &[usize]) -> Result<Tensor>,
    ) -> Result<Self> {
        ensure!(!shape.is_empty(), InvalidArgument, "the input of a GEMM must have a dimension");
        let dtype = match format {
            RowFormat::Floats | RowFormat::RotatedFloats => context.dtype(),
            RowFormat::Fp8 => Dtype::Fp8,
            RowFormat::Int8 | RowFormat::Int8Groups(_) => Dtype::I8,
        };
        let mut scales_shape = vec![Tensor::bytes_for(Dtype::U8, &shape[..shape.len() - 1])?];
        if let RowFormat::Int8Groups(columns) = format {
            scales_shape.push(shape[shape.len() - 1] / columns.max(1));
        }
        Ok(Self {
            values: allocate(dtype, shape)?,
            scales: dtype.is_quantized().then(|| allocate(Dtype::F32, &scales_shape)).transpose()?,
            l2_norms: None,
            rotated: !matches!(format, RowFormat::Floats | RowFormat::Fp8),
        })
    }

    /// A copy of `x` in this format. Quantising scales each row so that its largest absolute value is the type's largest.
    pub fn convert(
        context: &Context,
        x: &Tensor,
        format: RowFormat,
        allocate: impl Fn(Dtype, &[usize]) -> Result<Tensor>,
    ) -> Result<Self> {
        let mut input = Self::new(context, format, x.shape(), allocate)?;
        Residual::new(x.clone()).normalize_to_gemm_input(context, Norm::default(), &mut input).map(|()| input)
    }

    /// `x` in this format, in scratch memory unless it stays as it is.
    pub fn staged(context: &Context, x: &Tensor, format: RowFormat) -> Result<Self> {
        match format {
            RowFormat::Floats => Ok(x.into()),
            _ => Self::convert(context, x, format, |dtype, shape| context.scratch(dtype, shape)),
        }
    }

    pub fn format(&self) -> RowFormat {
        match (self.scales.as_ref().map(Tensor::shape), self.rotated) {
            (None, false) => RowFormat::Floats,
            (None, true) => RowFormat::RotatedFloats,
            (Some(_), false) => RowFormat::Fp8,
            (Some(&[_, groups]), true) => {
                RowFormat::Int8Groups(self.values.shape().last().map_or(0, |width| width / groups.max(1)))
            }
            (Some(_), true) => RowFormat::Int8,
        }
    }

    /// A view of some rows of a matrix.
    #[must_use]
    pub fn rows(&self, rows: Range<usize>) -> Self {
        let [scales, l2_norms] =
            [&self.scales, &self.l2_norms].map(|all| all.as_ref().map(|all| all.slice(0, rows.clone())));
        Self { values: self.values.slice(0, rows), scales, l2_norms, rotated: self.rotated }
    }
}

impl From<&Tensor> for GemmInput {
    fn from(values: &Tensor) -> Self {
        Self { values: values.clone(), scales: None, l2_norms: None, rotated: false }
    }
}

impl From<&GemmInput> for GemmInput {
    fn from(input: &GemmInput) -> Self {
        input.clone()
    }
}
