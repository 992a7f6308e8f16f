//! From a stored tensor to one that a model can use: checked, merged, reordered, converted and on the device.

use super::{Data, Entry, Weights, elements_of};
use crate::device::{Epilogue, Matmul, Queue};
use rillet_abi::WeightPart;
use rillet_base::{Dtype, Result, Tensor, bail, ensure, error, part_of, part_shape};

pub struct Adapter<'a> {
    pub weights: &'a Weights,
    pub down: &'a str,
    pub up: &'a str,
    pub scale: f32,
}

/// `rillet_weight_request` documents the fields.
pub struct ReadRequest<'a> {
    pub name: &'a str,
    pub shape: &'a [usize],
    pub dtype: Option<Dtype>,
    pub axes: Option<Vec<usize>>,
    pub rows: Option<&'a [usize]>,
    pub adapters: Vec<Adapter<'a>>,
    pub part: Option<WeightPart>,
}

impl Entry {
    /// The tensor as stored, or some rows of it: a view of the file, or else new memory.
    fn stored(&self, queue: &Queue, dtype: Dtype, rows: Option<&[usize]>) -> Result<Tensor> {
        let whole = match &self.data {
            Data::Mapped { file, bytes, strides } => {
                let elements = elements_of(file, bytes.clone(), dtype)?;
                match strides {
                    Some(strides) => elements.strided(0, &self.shape, bytemuck::cast_slice(strides)),
                    None => elements.reshape(&self.shape),
                }
            }
            Data::Replaced => bail!(
                InvalidArgument,
                "it was packed with another precision, quantisation or adapter; pack the original model again"
            ),
            Data::Recipe(recipe) if rows.is_none() => {
                let made = queue.owned(dtype, &self.shape)?;
                queue.synthesize(*recipe, 0, &made)?;
                made
            }
            Data::Recipe(recipe) => {
                let width: usize = self.shape[1..].iter().product();
                return self.gather(dtype, rows, |row, to| queue.synthesize(*recipe, row * width, to));
            }
        };
        if rows.is_none() { Ok(whole) } else { self.gather(dtype, rows, |row, to| queue.copy(&whole.at(0, row), to)) }
    }

    fn gather(
        &self,
        dtype: Dtype,
        rows: Option<&[usize]>,
        fill: impl Fn(usize, &Tensor) -> Result<()>,
    ) -> Result<Tensor> {
        let rows = rows.unwrap_or_default();
        let gathered = Tensor::host_zeros(dtype, &[&[rows.len()], &self.shape[1..]].concat())?;
        rows.iter().enumerate().try_for_each(|(index, row)| fill(*row, &gathered.at(0, index)))?;
        Ok(gathered)
    }
}

impl Weights {
    pub(super) fn stored(&self, queue: &Queue, name: &str, shape: &[usize], rows: Option<&[usize]>) -> Result<Tensor> {
        let (entry, path) = (self.entry(name)?, &self.path);
        ensure!(entry.shape == shape, BadFile, "{path}: `{name}` has the shape {:?}, not {shape:?}", entry.shape);
        let dtype = entry.dtype.clone().map_err(|dtype| {
            error!(Unsupported, "{path}: `{name}` is stored as {dtype}; use a file in BF16, F16 or F32")
        })?;
        let exists = |row: &usize| shape.first().is_some_and(|count| row < count);
        let within = rows.is_none_or(|rows| !shape.is_empty() && rows.iter().all(exists));
        ensure!(within, InvalidArgument, "{path}: a row was asked for that `{name}` {shape:?} does not have");
        entry.stored(queue, dtype, rows).map_err(|error| error.within(format!("{path}: `{name}`")))
    }

    /// `compute` is the context's type.
    pub fn read(&self, queue: &Queue, compute: Dtype, request: &ReadRequest) -> Result<Tensor> {
        let mut tensor = self.stored(queue, request.name, request.shape, request.rows)?;
        let floats = tensor.dtype().is_float();
        let wanted = request.dtype.is_none_or(Dtype::is_float);
        let fits = (floats && wanted) || request.dtype == Some(tensor.dtype());
        ensure!(fits, Unsupported, "{}: `{}` is stored as {}", self.path, request.name, tensor.dtype());
        if !request.adapters.is_empty() {
            ensure!(
                request.rows.is_none() && tensor.rank() >= 2,
                InvalidArgument,
                "only a whole matrix takes adapters"
            );
            tensor = converted(queue, &tensor, Dtype::F32)?;
            request.adapters.iter().try_for_each(|adapter| adapter.merge_into(queue, &tensor))?;
        }
        let dtype = request.dtype.unwrap_or(if queue.cuda.is_some() { compute } else { tensor.dtype() });
        if let Some(part) = request.part {
            ensure!(request.rows.is_none(), InvalidArgument, "a weight is read by rows or in part, and not both");
            // A copy, since a view would keep the whole.
            tensor = converted(queue, &part_of(&tensor, part)?, dtype)?.reshape(&part_shape(tensor.shape(), part));
        }
        if let Some(axes) = &request.axes {
            tensor = tensor.permute(axes);
        }
        let ready = tensor.dtype() == dtype && tensor.is_dense() && tensor.device() == queue.device.id();
        if ready { Ok(tensor) } else { converted(queue, &tensor, dtype) }
    }
}

/// A dense copy on the device.
fn converted(queue: &Queue, tensor: &Tensor, dtype: Dtype) -> Result<Tensor> {
    let copy = queue.owned(dtype, tensor.shape())?;
    // The memory of the stored form goes back at once; in the arena it would stay for the life of the context.
    if tensor.device() != copy.device() && (tensor.dtype() != dtype || !tensor.is_dense()) {
        let order = storage_order(tensor);
        let as_stored = tensor.permute(&order);
        let source = queue.owned(tensor.dtype(), as_stored.shape())?;
        queue.copy(&as_stored, &source)?;
        queue.copy(&source, &copy.permute(&order))?;
    } else {
        queue.copy(tensor, &copy)?;
    }
    Ok(copy)
}

/// The axes from the longest stride to the shortest. In that order an upload needs no shuffling on the host.
fn storage_order(tensor: &Tensor) -> Vec<usize> {
    let mut axes: Vec<usize> = (0..tensor.rank()).collect();
    axes.sort_by_key(|axis| std::cmp::Reverse(tensor.strides()[*axis]));
    axes
}

impl Adapter<'_> {
    fn merge_into(&self, queue: &Queue, weight: &Tensor) -> Result<()> {
        let outputs = weight.shape()[0];
        let inputs = weight.elements() / outputs.max(1);
        let rank = self.weights.entry(self.down)?.shape.first().copied().unwrap_or(0);
        let down = converted(queue, &self.weights.stored(queue, self.down, &[rank, inputs], None)?, Dtype::F32)?;
        let up = Tensor::host_zeros(Dtype::F32, &[outputs, rank])?;
        queue.copy(&self.weights.stored(queue, self.up, &[outputs, rank], None)?, &up)?;
        let scaled = Tensor::from_f32(up.to_vec::<f32>().iter().map(|value| value * self.scale).collect(), up.shape());
        let (a, out) = (converted(queue, &scaled, Dtype::F32)?, weight.reshape(&[outputs, inputs]));
        queue.matmul(&Matmul {
            a,
            b: down.permute(&[1, 0]),
            out,
            constant_b: false,
            epilogue: Epilogue { accumulate: true, ..Epilogue::default() },
        })
    }
}
