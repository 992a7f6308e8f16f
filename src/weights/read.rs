//! From a stored tensor to one that a model can use: checked, merged, reordered, converted and on the device.

use super::Weights;
use super::entry::{Selection, select};
use crate::device::{Epilogue, Matmul, Queue};
use rillet_abi::WeightPart;
use rillet_base::{Dtype, Error, Result, Tensor, bail, ensure, error, same_shape, try_collect};

/// A LoRA's update of one weight. `rillet_adapter` documents the fields.
pub struct Lora<'a> {
    pub weights: &'a Weights,
    pub down: &'a str,
    pub up: Option<&'a str>,
    pub scale: f32,
}

/// `rillet_weight_request` documents the fields.
pub struct ReadRequest<'a> {
    pub name: &'a str,
    pub shape: &'a [usize],
    pub dtype: Option<Dtype>,
    pub axes: Option<Vec<usize>>,
    pub rows: Option<&'a [usize]>,
    pub loras: Vec<Lora<'a>>,
    pub part: Option<WeightPart>,
}

impl Weights {
    fn stored_dtype(&self, name: &str) -> Result<Dtype> {
        self.entry(name)?.dtype.clone().map_err(|dtype| {
            error!(
                Unsupported,
                "{}: `{name}` is stored as {dtype}; use a file in BF16, F16, F32, FP8 or GGUF", self.path
            )
        })
    }

    /// The type that a tensor is loaded in, unless the request names one. The CPU multiplies any float type, so it keeps the stored one.
    pub fn loaded_dtype(&self, queue: &Queue, compute: Dtype, name: &str, has_loras: bool) -> Result<Dtype> {
        let stored = if has_loras { Dtype::F32 } else { self.stored_dtype(name)? };
        let keeps_width = queue.cuda.is_none() && !self.entry(name)?.is_decoded();
        Ok(if keeps_width || !stored.is_float() { stored } else { compute })
    }

    pub(super) fn stored(&self, queue: &Queue, name: &str, shape: &[usize], selection: Selection) -> Result<Tensor> {
        let (entry, path) = (self.entry(name)?, &self.path);
        ensure!(
            same_shape(&entry.shape, shape),
            BadFile,
            "{path}: `{name}` has the shape {:?}, not {shape:?}",
            entry.shape
        );
        let dtype = self.stored_dtype(name)?;
        if let Selection::Rows(rows) = selection {
            let within = shape.first().is_some_and(|count| rows.iter().all(|row| row < count));
            ensure!(within, InvalidArgument, "{path}: a row was asked for that `{name}` {shape:?} does not have");
        }
        entry.read(queue, dtype, shape, selection).map_err(|error| error.within(format!("{path}: `{name}`")))
    }

    /// `compute` is the context's type.
    pub fn read(&self, queue: &Queue, compute: Dtype, request: &ReadRequest) -> Result<Tensor> {
        let selection = match (request.rows, request.part) {
            (None, None) => Selection::All,
            (Some(rows), None) => Selection::Rows(rows),
            (None, Some(part)) => Selection::Part(part),
            _ => bail!(InvalidArgument, "a weight is read by rows or in part, and not both"),
        };
        let merges = !request.loras.is_empty();
        let (entry, wanted) = (self.entry(request.name)?, request.dtype.unwrap_or(compute));
        let is_plain = matches!(selection, Selection::All) && request.axes.is_none() && wanted.is_float();
        let mut decoded = None;
        if (is_plain || merges) && same_shape(&entry.shape, request.shape) {
            let within = |error: Error| error.within(format!("{}: `{}`", self.path, request.name));
            let dtype = if merges { Dtype::F32 } else { wanted };
            decoded = entry.read_decoded(queue, dtype, request.shape).map_err(within)?;
        }
        let is_own_f32 = decoded.is_some();
        let mut tensor = match decoded {
            Some(decoded) if !merges => return Ok(decoded),
            Some(decoded) => decoded,
            None => self.stored(queue, request.name, request.shape, if merges { Selection::All } else { selection })?,
        };
        let floats = tensor.dtype().is_float() && request.dtype.is_none_or(Dtype::is_float);
        let fits = floats || (request.dtype.is_none_or(|wanted| wanted == tensor.dtype()) && !merges);
        ensure!(fits, Unsupported, "{}: `{}` is stored as {}", self.path, request.name, tensor.dtype());
        if merges {
            if !is_own_f32 {
                tensor = converted(queue, &tensor, Dtype::F32)?;
            }
            request.loras.iter().try_for_each(|lora| lora.merge_into(queue, &tensor))?;
            tensor = select(queue, tensor, selection)?;
        }
        let dtype = request.dtype.map_or_else(|| self.loaded_dtype(queue, compute, request.name, merges), Ok)?;
        if let Some(axes) = &request.axes {
            tensor = tensor.permute(axes);
        }
        // A tensor that was dequantised on the host is not yet counted against the budget.
        let counted = (is_own_f32 || !entry.is_decoded()) && tensor.device() == queue.device.id();
        if counted && tensor.dtype() == dtype && tensor.is_dense() {
            Ok(tensor)
        } else {
            converted(queue, &tensor, dtype)
        }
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

impl Lora<'_> {
    /// Reads one factor of the LoRA as dense f32 of this shape, to which the stored one must flatten.
    fn factor(&self, queue: &Queue, name: &str, shape: [usize; 2]) -> Result<Tensor> {
        let (stored, path) = (&self.weights.entry(name)?.shape, &self.weights.path);
        let whole = self.weights.stored(queue, name, stored, Selection::All)?;
        let fits = whole.dtype().is_float() && Some(whole.elements()) == shape[0].checked_mul(shape[1]);
        ensure!(fits, BadFile, "{path}: `{name}` is {whole:?}, which does not make a matrix of floats {shape:?}");
        Ok(converted(queue, &whole, Dtype::F32)?.reshape(&shape))
    }

    fn merge_into(&self, queue: &Queue, weight: &Tensor) -> Result<()> {
        // A whole difference is the product of the number 1 and a row.
        let (up, down) = match self.up {
            Some(up) => {
                let outputs = weight.shape().first().copied().unwrap_or(1);
                let rank = self.weights.entry(self.down)?.shape.first().copied().unwrap_or(0);
                let down = self.factor(queue, self.down, [rank, weight.elements() / outputs.max(1)])?;
                (queue.to_host(&self.factor(queue, up, [outputs, rank])?)?, down)
            }
            None => (Tensor::from_f32(vec![1.0], &[1, 1]), self.factor(queue, self.down, [1, weight.elements()])?),
        };
        let scaled = try_collect(up.elements(), up.as_slice::<f32>().iter().map(|value| value * self.scale))?;
        let scaled = Tensor::from_f32(scaled, up.shape());
        queue.matmul(&Matmul {
            a: converted(queue, &scaled, Dtype::F32)?,
            b: down.permute(&[1, 0]),
            out: weight.reshape(&[up.shape()[0], down.shape()[1]]),
            constant_b: false,
            epilogue: Epilogue { accumulate: true, ..Epilogue::default() },
        })
    }
}
