//! A caller's tensors, checked and on the host.

use rillet_sdk::{Context, Dtype, Map, Result, Tensor, bail, ensure};

/// Far beyond any real input. Within this limit nothing overflows, so no stream can spoil the others in its batch.
const MAX_VALUE: f32 = 1e6;

/// The tensor as dense f32 on the host, once its values are checked. The result may be the caller's own memory.
pub fn checked_floats(context: &Context, name: &str, tensor: &Tensor) -> Result<Tensor> {
    ensure!(tensor.dtype().is_float(), InvalidArgument, "`{name}` is {tensor:?}; it must be floats");
    let plain = tensor.on_host() && tensor.is_dense() && tensor.dtype() == Dtype::F32;
    let floats = if plain { tensor.clone() } else { context.to_host(tensor, Dtype::F32)? };
    floats.with_slice(|values| check_values(name, values))?.map(|()| floats)
}

fn check_values(name: &str, values: &[f32]) -> Result<()> {
    let in_range = |value: &f32| value.abs() <= MAX_VALUE;
    // A fold does not stop early, so the compiler can vectorise it.
    if !values.iter().fold(true, |all, value| all & in_range(value)) {
        let index = values.iter().take_while(|value| in_range(value)).count();
        bail!(
            InvalidArgument,
            "element {index} of `{name}` is {:e}; it must be finite, and within ±{MAX_VALUE:e}",
            values[index]
        );
    }
    Ok(())
}

/// An option of one row, `[width]`, or of more, as dense f32 `[rows, width]` on the host. It may be the caller's own
/// memory.
pub fn rows_of(context: &Context, options: &Map, name: &str, width: usize) -> Result<Option<Tensor>> {
    let Some(tensor) = options.tensor(name) else { return Ok(None) };
    let fits = matches!(*tensor.shape(), [last] | [(1..), last] if last == width);
    ensure!(fits, InvalidArgument, "`{name}` is {tensor:?}; it must be one or more rows of {width} values");
    checked_floats(context, name, tensor).map(|floats| Some(floats.reshape(&[floats.elements() / width, width])))
}

/// As `rows_of`, but always a copy.
pub fn kept_rows_of(context: &Context, options: &Map, name: &str, width: usize) -> Result<Option<Tensor>> {
    rows_of(context, options, name, width)?.map(|rows| context.to_host(&rows, Dtype::F32)).transpose()
}
