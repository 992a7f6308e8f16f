//! What a matrix product takes, so that whatever makes it can write FP8 directly.

use rillet_sdk::{Context, Dtype, Result, Tensor};
use std::ops::Range;

/// Rows of activations, or FP8 rows with a scale each.
#[derive(Clone)]
pub struct GemmInput {
    pub values: Tensor,
    /// f32 `[rows]`, there when the values are FP8.
    pub scales: Option<Tensor>,
    /// f32 `[rows]`: each row's Euclidean length, if a norm made it.
    pub lengths: Option<Tensor>,
}

impl GemmInput {
    /// FP8 rows with no set content, in memory that `allocate` gives.
    pub fn fp8(shape: &[usize], allocate: impl Fn(Dtype, &[usize]) -> Result<Tensor>) -> Result<Self> {
        let rows = [shape[..shape.len() - 1].iter().product()];
        Ok(Self { values: allocate(Dtype::Fp8, shape)?, scales: Some(allocate(Dtype::F32, &rows)?), lengths: None })
    }

    /// `x` in FP8, with the largest value of each row at the top of the range.
    pub fn quantize(
        context: &Context,
        x: &Tensor,
        allocate: impl Fn(Dtype, &[usize]) -> Result<Tensor>,
    ) -> Result<Self> {
        let mut operand = Self::fp8(x.shape(), allocate)?;
        crate::Residual::new(x.clone())
            .normalize_to_operand(context, crate::Norm::default(), &mut operand)
            .map(|()| operand)
    }

    /// `x`, in scratch FP8 if this is FP8.
    pub(crate) fn like(&self, context: &Context, x: &Tensor) -> Result<Self> {
        if self.scales.is_some() {
            Self::quantize(context, x, |dtype, shape| context.scratch(dtype, shape))
        } else {
            Ok(x.into())
        }
    }

    /// Part of a matrix.
    #[must_use]
    pub fn rows(&self, rows: Range<usize>) -> Self {
        let [scales, lengths] =
            [&self.scales, &self.lengths].map(|all| all.as_ref().map(|all| all.slice(0, rows.clone())));
        Self { values: self.values.slice(0, rows), scales, lengths }
    }
}

impl From<&Tensor> for GemmInput {
    fn from(values: &Tensor) -> Self {
        Self { values: values.clone(), scales: None, lengths: None }
    }
}

impl From<&GemmInput> for GemmInput {
    fn from(operand: &GemmInput) -> Self {
        operand.clone()
    }
}
