//! Measuring a quantised layer against the same layer unquantised, for the option `compare_layers`.

use super::Linear;
use crate::{GemmInput, Loader};
use rillet_sdk::{Context, Dtype, Result, Tensor};
use std::sync::Arc;

/// At least this many rows of each output, evenly spaced, are compared. All of them would take long to reach the host.
const COMPARED_ROWS: usize = 128;

pub struct Reference {
    module: String,
    unquantized: Linear,
}

fn sampled_rows(context: &Context, output: &Tensor) -> Result<Tensor> {
    let [rows, width] = output.as_rows().dims();
    let step = (rows / COMPARED_ROWS).max(1);
    context.to_host(&output.strided(0, &[rows.div_ceil(step), width], &[(step * width) as isize, 1]), Dtype::F32)
}

impl Reference {
    /// `None` unless the user compares layers. `build` reads the submodule `module` unquantised.
    pub fn load(
        loader: &Loader,
        module: &str,
        build: impl FnOnce(&Loader) -> Result<Linear>,
    ) -> Result<Option<Arc<Self>>> {
        let unquantized =
            loader.context.compares_layers().then(|| loader.uncached(|loader| build(loader))).transpose()?;
        Ok(unquantized.map(|unquantized| Arc::new(Self { module: loader.module_name(module), unquantized })))
    }

    /// Reports how far `quantized` is from the unquantised layer on `x`, and returns the latter. The caller runs that one, so
    /// every layer is measured on the inputs that it would have without quantisation.
    pub fn compare(&self, context: &Context, quantized: &Linear, x: &GemmInput, gelu: bool) -> Result<&Linear> {
        let output = |layer: &Linear| sampled_rows(context, &layer.produce(context, x.clone(), gelu)?);
        let (found, exact) = (output(&Linear { reference: None, ..quantized.clone() })?, output(&self.unquantized)?);
        let pairs = found.as_slice::<f32>().iter().zip(exact.as_slice::<f32>());
        let squares = pairs.map(|(found, exact)| [found - exact, *exact].map(|value| f64::from(value).powi(2)));
        context.add_layer_error(
            &self.module,
            squares.fold([0.0; 2], |sums, terms| [sums[0] + terms[0], sums[1] + terms[1]]),
        );
        Ok(&self.unquantized)
    }
}
