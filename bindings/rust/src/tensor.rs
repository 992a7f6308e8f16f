//! Tensors on the host, views of any, and files of them.

use crate::{Error, Result};
use rillet_abi as abi;
use rillet_base::check_host_memory;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::ops::Range;
use std::path::Path;

#[derive(Clone, Debug, PartialEq)]
pub enum Data {
    F32(Vec<f32>),
    I64(Vec<i64>),
    U8(Vec<u8>),
}

/// Dense, on the host.
#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    shape: Vec<usize>,
    data: Data,
}

/// Borrowed memory, on the host or the device.
pub struct View<'a> {
    raw: abi::Tensor,
    shape: Vec<i64>,
    strides: Option<Vec<i64>>,
    memory: PhantomData<&'a [u8]>,
}

const TYPES: [(Dtype, u8, u8); 3] =
    [(Dtype::F32, abi::DTYPE_FLOAT, 32), (Dtype::I64, abi::DTYPE_INT, 64), (Dtype::U8, abi::DTYPE_UINT, 8)];

impl Tensor {
    /// Panics unless the data fills the shape.
    pub fn new(shape: &[usize], data: Data) -> Self {
        let tensor = Self { shape: shape.to_vec(), data };
        assert_eq!(
            8 * tensor.bytes().len(),
            shape.iter().product::<usize>() * tensor.dtype().bitsize(),
            "the data does not fill {shape:?}"
        );
        tensor
    }

    pub fn floats(shape: &[usize], values: Vec<f32>) -> Self {
        Self::new(shape, Data::F32(values))
    }

    fn from_bytes(dtype: Dtype, shape: &[usize], bytes: &[u8]) -> Result<Self> {
        check_host_memory(bytes.len())?;
        let data = match dtype {
            Dtype::F32 => Data::F32(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()),
            Dtype::I64 => Data::I64(bytes.as_chunks().0.iter().copied().map(i64::from_le_bytes).collect()),
            Dtype::U8 => Data::U8(bytes.to_vec()),
            other => return Err(Error::invalid(format!("a tensor is {other}; it must be F32, I64 or U8"))),
        };
        Ok(Self::new(shape, data))
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn data(&self) -> &Data {
        &self.data
    }

    /// Empty unless it holds floats.
    pub fn values(&self) -> &[f32] {
        if let Data::F32(values) = &self.data { values } else { &[] }
    }

    /// Empty unless it holds integers.
    pub fn integers(&self) -> &[i64] {
        if let Data::I64(values) = &self.data { values } else { &[] }
    }

    pub fn bytes(&self) -> &[u8] {
        match &self.data {
            Data::F32(values) => bytemuck::cast_slice(values),
            Data::I64(values) => bytemuck::cast_slice(values),
            Data::U8(values) => values,
        }
    }

    fn dtype(&self) -> Dtype {
        match self.data {
            Data::F32(_) => Dtype::F32,
            Data::I64(_) => Dtype::I64,
            Data::U8(_) => Dtype::U8,
        }
    }

    /// Part of the first axis of a tensor of floats.
    pub fn rows(&self, rows: Range<usize>) -> Self {
        let width: usize = self.shape[1..].iter().product();
        Self::floats(
            &[&[rows.len()], &self.shape[1..]].concat(),
            self.values()[rows.start * width..rows.end * width].to_vec(),
        )
    }

    /// Joins tensors of floats, at least one, along their first axis.
    pub fn join(parts: &[Self]) -> Self {
        let rows = parts.iter().map(|part| part.shape[0]).sum();
        Self::floats(&[&[rows], &parts[0].shape[1..]].concat(), parts.iter().flat_map(Self::values).copied().collect())
    }

    /// As [`Self::join`], with an error for tensors that do not fit together.
    pub fn try_join(parts: &[Self]) -> Result<Self> {
        let fits = |part: &Self| {
            part.dtype() == Dtype::F32 && !part.shape.is_empty() && part.shape.get(1..) == parts[0].shape.get(1..)
        };
        if parts.is_empty() || !parts.iter().all(fits) {
            return Err(Error::invalid("only f32 tensors that differ in their first axis alone can be joined"));
        }
        check_host_memory(parts.iter().map(|part| part.bytes().len()).sum())?;
        Ok(Self::join(parts))
    }

    pub fn view(&self) -> View<'_> {
        let (_, code, bits) =
            TYPES.into_iter().find(|(dtype, ..)| *dtype == self.dtype()).expect("every type is listed");
        let raw = abi::Tensor {
            data: self.bytes().as_ptr().cast_mut().cast(),
            device: abi::Device { kind: abi::DEVICE_CPU, index: 0 },
            dtype: abi::Dtype { code, bits, lanes: 1 },
            ..Default::default()
        };
        View { raw, shape: self.shape.iter().map(|side| *side as i64).collect(), strides: None, memory: PhantomData }
    }
}

impl View<'_> {
    /// # Safety
    /// `raw` describes memory that stays valid for the view's lifetime.
    pub unsafe fn from_abi(raw: &abi::Tensor) -> Self {
        let list = |array: *const i64| {
            // SAFETY: both arrays have `ndim` entries unless they are null.
            (!array.is_null()).then(|| unsafe { std::slice::from_raw_parts(array, raw.ndim as usize) }.to_vec())
        };
        Self { raw: *raw, shape: list(raw.shape).unwrap_or_default(), strides: list(raw.strides), memory: PhantomData }
    }

    pub fn on_host(&self) -> bool {
        self.raw.device.kind == abi::DEVICE_CPU
    }

    pub(crate) fn with_abi<T>(&self, body: impl FnOnce(&abi::Tensor) -> T) -> T {
        let strides = self.strides.as_ref().map_or(std::ptr::null(), Vec::as_ptr);
        body(&abi::Tensor { ndim: self.shape.len() as i32, shape: self.shape.as_ptr(), strides, ..self.raw })
    }

    /// A copy of a dense view of host memory.
    pub fn to_tensor(&self) -> Result<Tensor> {
        let abi::Dtype { code, bits, .. } = self.raw.dtype;
        let known = TYPES.into_iter().find(|known| (known.1, known.2) == (code, bits));
        let packed = |(axis, stride): (usize, &i64)| {
            self.shape[axis] == 1 || *stride == self.shape[axis + 1..].iter().product::<i64>()
        };
        let readable = self.on_host() && self.strides.iter().flatten().enumerate().all(packed);
        let (dtype, ..) = known
            .filter(|_| readable)
            .ok_or_else(|| Error::invalid("only dense f32, i64 or bytes on the host can be copied"))?;
        let shape: Vec<usize> = self.shape.iter().map(|side| *side as usize).collect();
        let bytes = match shape.iter().product::<usize>() * usize::from(bits / 8) {
            0 => &[],
            // SAFETY: dense host memory of this size, which the view borrows.
            count => unsafe {
                std::slice::from_raw_parts(self.raw.data.cast::<u8>().add(self.raw.byte_offset as usize), count)
            },
        };
        Tensor::from_bytes(dtype, &shape, bytes)
    }
}

fn file_error(path: &Path, error: impl std::fmt::Display) -> Error {
    Error { code: abi::ERROR_BAD_FILE, message: format!("{}: {error}", path.display()) }
}

/// The tensors of a safetensors file whose names `wanted` accepts.
pub fn read_tensors(path: &Path, wanted: impl Fn(&str) -> bool) -> Result<BTreeMap<String, Tensor>> {
    let bytes = std::fs::read(path).map_err(|error| file_error(path, error))?;
    let file = SafeTensors::deserialize(&bytes).map_err(|error| file_error(path, error))?;
    let copy = |(name, view): (&str, TensorView)| {
        let tensor = Tensor::from_bytes(view.dtype(), view.shape(), view.data());
        Ok((name.to_owned(), tensor.map_err(|error| file_error(path, format!("`{name}`: {error}")))?))
    };
    file.iter().filter(|(name, _)| wanted(name)).map(copy).collect()
}

/// Writes the tensors as a safetensors file, with any one named text as its metadata.
pub fn serialize_tensors(tensors: &BTreeMap<String, Tensor>, metadata: Option<(&str, &str)>) -> Result<Vec<u8>> {
    check_host_memory(tensors.values().map(|tensor| tensor.bytes().len()).sum())?;
    let views = tensors.iter().map(|(name, tensor)| {
        TensorView::new(tensor.dtype(), tensor.shape.clone(), tensor.bytes()).map(|view| (name, view))
    });
    views
        .collect::<std::result::Result<Vec<_>, _>>()
        .and_then(|views| {
            safetensors::serialize(views, metadata.map(|(name, text)| [(name.into(), text.into())].into()))
        })
        .map_err(Error::invalid)
}

pub fn write_tensors(path: &Path, tensors: &BTreeMap<String, Tensor>) -> Result<()> {
    std::fs::write(path, serialize_tensors(tensors, None)?).map_err(|error| file_error(path, error))
}
