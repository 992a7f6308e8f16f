//! The input of a GEMM, which may be quantised, so that the norm or the GEMM before it can write FP8 directly.

use rillet_sdk::{Context, Dtype, Result, Tensor, ensure};
use std::ops::Range;

/// Rows of activations or weights: floats, or FP8 with a scale for each row.
#[derive(Clone)]
pub struct GemmInput {
    /// `[.., width]`
    pub values: Tensor,
    /// f32 `[rows]`, present exactly when the values are FP8. A row stands for its values times its scale.
    pub scales: Option<Tensor>,
    /// f32 `[rows]`: each row's L2 norm, if a [`Norm`](crate::Norm) quantised it. It bounds the GEMM's outputs, which
    /// lets those be FP8 too.
    pub l2_norms: Option<Tensor>,
}

impl GemmInput {
    /// Uninitialised FP8 rows and their scales, in memory from `allocate`.
    pub fn fp8(shape: &[usize], allocate: impl Fn(Dtype, &[usize]) -> Result<Tensor>) -> Result<Self> {
        ensure!(!shape.is_empty(), InvalidArgument, "the input of a GEMM must have a dimension");
        let rows = [Tensor::bytes_for(Dtype::Fp8, &shape[..shape.len() - 1])?];
        Ok(Self { values: allocate(Dtype::Fp8, shape)?, scales: Some(allocate(Dtype::F32, &rows)?), l2_norms: None })
    }

    /// Quantises `x` to FP8, scaling each row so that its largest absolute value is FP8's largest.
    pub fn quantize(
        context: &Context,
        x: &Tensor,
        allocate: impl Fn(Dtype, &[usize]) -> Result<Tensor>,
    ) -> Result<Self> {
        let mut input = Self::fp8(x.shape(), allocate)?;
        crate::Residual::new(x.clone())
            .normalize_to_gemm_input(context, crate::Norm::default(), &mut input)
            .map(|()| input)
    }

    /// `x`, quantised into scratch memory if this input is FP8.
    pub(crate) fn like(&self, context: &Context, x: &Tensor) -> Result<Self> {
        if self.scales.is_some() {
            Self::quantize(context, x, |dtype, shape| context.scratch(dtype, shape))
        } else {
            Ok(x.into())
        }
    }

    /// A view of some rows of a matrix.
    #[must_use]
    pub fn rows(&self, rows: Range<usize>) -> Self {
        let [scales, l2_norms] =
            [&self.scales, &self.l2_norms].map(|all| all.as_ref().map(|all| all.slice(0, rows.clone())));
        Self { values: self.values.slice(0, rows), scales, l2_norms }
    }
}

impl From<&Tensor> for GemmInput {
    fn from(values: &Tensor) -> Self {
        Self { values: values.clone(), scales: None, l2_norms: None }
    }
}

impl From<&GemmInput> for GemmInput {
    fn from(input: &GemmInput) -> Self {
        input.clone()
    }
}
