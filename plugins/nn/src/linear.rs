//! `y = W x + b`, over the last axis.

use crate::Loader;
use rillet_sdk::{Context, Dtype, Matmul, Result, Tensor, WeightRequest};

pub struct Linear {
    /// `[outputs, inputs]`
    weight: Tensor,
    /// Of the output's type.
    bias: Option<Tensor>,
    output: Dtype,
}

impl Linear {
    /// `shape` is the stored one: the outputs, then any axes that together are the inputs.
    pub fn load(loader: &Loader, shape: &[usize]) -> Result<Self> {
        Self::load_giving(loader, shape, loader.context.dtype())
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
        Ok(Self {
            weight: loader.prepare(loader.matrix("weight", shape)?, flatten)?,
            bias: None,
            output: loader.context.dtype(),
        })
    }

    fn run(&self, context: &Context, x: &Tensor, out: &Tensor, gelu: bool, accumulate: bool) -> Result<()> {
        let (a, out) = (&x.as_rows(), &out.as_rows());
        context.matmul(Matmul { a, b: &self.weight, out, bias: self.bias.as_ref(), gelu, accumulate })
    }

    fn output_for(&self, context: &Context, x: &Tensor) -> Result<Tensor> {
        context.scratch(self.output, &[&x.shape()[..x.rank() - 1], &self.weight.shape()[..1]].concat())
    }

    pub fn apply(&self, context: &Context, x: &Tensor) -> Result<Tensor> {
        let out = self.output_for(context, x)?;
        self.run(context, x, &out, false, false).map(|()| out)
    }

    pub fn apply_with_gelu(&self, context: &Context, x: &Tensor) -> Result<Tensor> {
        let out = self.output_for(context, x)?;
        self.run(context, x, &out, true, false).map(|()| out)
    }

    pub fn apply_into(&self, context: &Context, x: &Tensor, out: &Tensor) -> Result<()> {
        self.run(context, x, out, false, false)
    }

    pub fn add_into(&self, context: &Context, x: &Tensor, out: &Tensor) -> Result<()> {
        self.run(context, x, out, false, true)
    }
}
