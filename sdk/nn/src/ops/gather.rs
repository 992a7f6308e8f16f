//! Rows of a table, by indices that are on the device.

use crate::{FEW_ROWS, TASK_ELEMENTS};
use rillet_kernels::elementwise as kernels;
use rillet_sdk::{Context, Dtype, Result, Tensor};

/// Host i32 of this shape.
pub fn indices(values: impl IntoIterator<Item = i32>, shape: &[usize]) -> Tensor {
    Tensor::from_vec(values.into_iter().collect(), Dtype::I32, shape)
}

/// i32 on the device, for this call: `[values]`, or rows of a `width`.
pub fn staged(context: &Context, values: impl IntoIterator<Item = usize>, width: Option<usize>) -> Result<Tensor> {
    let values: Vec<i32> = values.into_iter().map(|value| value as i32).collect();
    let shape = width.map_or(vec![values.len()], |width| vec![values.len() / width, width]);
    context.stage(&indices(values, &shape), Dtype::I32)
}

/// One of a host tensor of i32. A negative one is beyond every table.
pub(crate) fn index_at(indices: &Tensor, place: &[usize]) -> usize {
    assert!(indices.on_host() && indices.dtype() == Dtype::I32);
    // SAFETY: `address` checks the place, and the tensor is host i32.
    unsafe { indices.address(place).cast::<u32>().read() as usize }
}

/// `out[row] = from[indices[row]]`. A row whose index is negative is left as it is.
pub fn gather(context: &Context, from: &Tensor, indices: &Tensor, out: &Tensor) -> Result<()> {
    run(context, from, indices, out, false)
}

/// As `gather`, adding.
pub fn add_gathered(context: &Context, from: &Tensor, indices: &Tensor, out: &Tensor) -> Result<()> {
    run(context, from, indices, out, true)
}

fn run(context: &Context, from: &Tensor, indices: &Tensor, out: &Tensor, add: bool) -> Result<()> {
    let ([choices, width], [rows]) = (from.dims(), indices.dims());
    let resident = [from, indices, out].iter().all(|x| x.on_host() != context.is_cuda());
    let fits = out.shape() == [rows, width] && from.is_dense() && out.is_dense() && indices.dtype() == Dtype::I32;
    assert!(resident && fits, "cannot gather {from:?} by {indices:?} into {out:?}");
    if context.is_cuda() {
        let vector = if width.is_multiple_of(8) && from.is_aligned(16) && out.is_aligned(16) { 8 } else { 1 };
        let kernel = kernels::gather().define("FROM", from.dtype()).define("OUT", out.dtype());
        let kernel = kernel
            .define("VECTOR", vector)
            .define("ADD", u8::from(add))
            .threads(rows * width / vector)
            .early(rows <= FEW_ROWS);
        let kernel = kernel.arg(from).arg(choices as u32).arg(indices).arg(indices.strides()[0]);
        // SAFETY: the shapes agree, and the kernel checks each index.
        return unsafe { context.launch(kernel.arg(out).arg(rows).arg(width as u32)) };
    }
    context.parallel_runs(rows, TASK_ELEMENTS / width, |run| {
        let (mut values, mut before) = (vec![0.0; width], vec![0.0; width]);
        for (row, index) in run.map(|row| (row, index_at(indices, &[row]))).filter(|(_, index)| *index < choices) {
            from.read(&[index], &mut values);
            if add {
                out.read(&[row], &mut before);
                values.iter_mut().zip(&before).for_each(|(value, before)| *value += before);
            }
            // SAFETY: each row belongs to one thread.
            unsafe { out.write(&[row], &values) };
        }
    })
}
