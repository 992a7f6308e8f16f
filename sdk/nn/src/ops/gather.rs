//! Looking up rows by indices that are on the device, as an embedding does.

use super::check::Op;
use crate::{GEMV_ROWS, TASK_ELEMENTS};
use rillet_kernels::elementwise as kernels;
use rillet_sdk::{Context, Dtype, Result, Tensor, ensure};

/// An i32 tensor on the host. It panics unless the values fill the shape.
pub fn indices(values: impl IntoIterator<Item = i32>, shape: &[usize]) -> Tensor {
    Tensor::from_vec(values.into_iter().collect(), Dtype::I32, shape)
}

/// Uploads indices to scratch memory, as i32 `[values]`, or as `[values / width, width]`.
pub fn stage_indices(
    context: &Context,
    values: impl IntoIterator<Item = usize>,
    width: Option<usize>,
) -> Result<Tensor> {
    let values: Vec<i32> = values.into_iter().map(|value| value as i32).collect();
    let whole_rows = width.is_none_or(|width| width > 0 && values.len().is_multiple_of(width));
    ensure!(whole_rows, InvalidArgument, "{} indices do not make rows of {width:?}", values.len());
    let shape = width.map_or(vec![values.len()], |width| vec![values.len() / width, width]);
    context.stage(&indices(values, &shape), Dtype::I32)
}

/// Reads one index of a host tensor, under the caller's access. A negative index becomes one beyond every table.
pub(crate) fn index_at(indices: &Tensor, place: &[usize]) -> usize {
    assert!(indices.on_host() && indices.dtype() == Dtype::I32);
    // SAFETY: `address` checks the place, the tensor is host i32, and the caller's access keeps writers out.
    unsafe { indices.address(place).cast::<u32>().read() as usize }
}

/// `out[row] = from[indices[row]]`, for dense matrices and i32 `[rows]`. It converts between float types. A row whose
/// index is negative, or beyond `from`, is left unchanged.
pub fn gather(context: &Context, from: &Tensor, indices: &Tensor, out: &Tensor) -> Result<()> {
    checked(context, from, indices, out, false)
}

/// `out[row] += from[indices[row]]`; otherwise as [`gather`].
pub fn add_gathered(context: &Context, from: &Tensor, indices: &Tensor, out: &Tensor) -> Result<()> {
    checked(context, from, indices, out, true)
}

fn checked(context: &Context, from: &Tensor, indices: &Tensor, out: &Tensor, add: bool) -> Result<()> {
    let op = Op("gather");
    let [_, width] = op.arg("from", from).floats_or_fp8()?.dense()?.apart_from(out)?.dims()?;
    let [rows] = op.arg("indices", indices).dtype(Dtype::I32)?.apart_from(out)?.dims()?;
    op.arg("out", out).floats_or_fp8()?.shape(&[rows, width])?.dense()?;
    context.access().reads([from, indices]).writes([out]).run(|| run(context, from, indices, out, add))
}

fn run(context: &Context, from: &Tensor, indices: &Tensor, out: &Tensor, add: bool) -> Result<()> {
    let ([from_rows, width], [rows]) = (from.dims(), indices.dims());
    if context.is_cuda() {
        let vector = if width.is_multiple_of(8) && from.is_aligned(16) && out.is_aligned(16) { 8 } else { 1 };
        let kernel = kernels::gather().define("FROM", from.dtype()).define("OUT", out.dtype());
        let kernel = kernel
            .define("VECTOR", vector)
            .define("ADD", u8::from(add))
            .threads(rows * width / vector)
            .early(rows <= GEMV_ROWS);
        let kernel = kernel.arg(from).arg(from_rows as u32).arg(indices).arg(indices.strides()[0]);
        // SAFETY: the shapes agree, and the kernel checks each index.
        return unsafe { context.launch(kernel.arg(out).arg(rows).arg(width as u32)) };
    }
    context.parallel_runs(rows, TASK_ELEMENTS / width.max(1), |run| {
        let (mut values, mut before) = (vec![0.0; width], vec![0.0; width]);
        for (row, index) in run.map(|row| (row, index_at(indices, &[row]))).filter(|(_, index)| *index < from_rows) {
            from.read(&[index], &mut values);
            if add {
                out.read(&[row], &mut before);
                values.iter_mut().zip(&before).for_each(|(value, before)| *value += before);
            }
            // SAFETY: the caller's access writes `out`, and each row belongs to one thread.
            unsafe { out.write(&[row], &values) };
        }
    })
}
