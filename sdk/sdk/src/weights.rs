//! An open weight file, and the reading of its tensors.

use crate::Context;
use crate::context::{Held, Host, host_call};
use rillet_abi as abi;
use rillet_base::ffi::{self, c_string};
use rillet_base::{Access, Dtype, Permission, Result, Tensor, part_shape};
use std::collections::BTreeMap;
use std::ptr::{null, null_mut};

pub struct WeightFile {
    pub(crate) file: Held<abi::Weights>,
    pub(crate) host: Host,
    pub path: String,
    /// Each tensor's shape, and its type if the core can read that.
    pub tensors: BTreeMap<String, (Vec<usize>, Option<Dtype>)>,
    /// Of the names, the shapes and a sample of every tensor. Files that differ may share it.
    pub digest: u64,
}

/// `weight += scale * up · down`, or with no `up`, `weight += scale * down`.
pub struct Adapter<'a> {
    pub file: &'a WeightFile,
    pub down: &'a str,
    pub up: Option<&'a str>,
    pub scale: f32,
}

/// `rillet_weight_request` documents the fields.
#[derive(Clone, Copy, Default)]
pub struct WeightRequest<'a> {
    pub name: &'a str,
    pub shape: &'a [usize],
    pub dtype: Option<Dtype>,
    pub axes: Option<&'a [usize]>,
    pub rows: Option<&'a [usize]>,
    pub adapters: &'a [Adapter<'a>],
    pub part: abi::WeightPart,
}

impl WeightFile {
    /// An entry of a safetensors header's `__metadata__`.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        let find = self.host.extension::<abi::FilesExtension>().ok()?.weights_metadata;
        // SAFETY: our file and a string; the result is null, or a string that the file keeps.
        unsafe { ffi::text(find(self.file.raw, c_string(key).as_ptr()), "metadata") }.ok()
    }

    /// The type that [`Self::read`] gives a tensor when the request names none, which decides the memory that it takes.
    pub fn loaded_dtype(&self, context: &Context, name: &str, has_adapters: bool) -> Result<Dtype> {
        let (name, mut dtype) = (c_string(name), abi::Dtype::default());
        // SAFETY: our file, a string and a place for the type.
        unsafe {
            host_call!(
                self.host,
                MemoryExtension::weights_loaded_dtype(
                    context.raw,
                    self.file.raw,
                    name.as_ptr(),
                    has_adapters.into(),
                    &mut dtype
                )
            )
        }?;
        Dtype::from_abi(dtype)
    }

    /// Whether it is a packed model's own.
    pub fn is_packed(&self) -> bool {
        self.metadata("rillet_packed").is_some()
    }

    /// The names under which `keep` was called when the file was packed.
    pub fn packed_tensors(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().filter_map(|name| Some(name.strip_prefix("packed/")?.split_once('/')?.1))
    }

    /// If the model is being packed, stores `tensor` in place of `name`.
    pub fn keep(&self, context: &Context, name: &str, form: &str, tensor: &Tensor) -> Result<()> {
        let [name, form] = [name, form].map(c_string);
        // SAFETY: our file, two strings, and a tensor that the access has checked.
        Access::new().reads([tensor]).run(|| unsafe {
            host_call!(
                context.host,
                weights_keep(context.raw, self.file.raw, name.as_ptr(), form.as_ptr(), &tensor.to_abi())
            )
        })
    }

    /// Reads a tensor to the device. The result is read-only.
    pub fn read(&self, context: &Context, request: &WeightRequest) -> Result<Tensor> {
        assert!(request.axes.is_none_or(|axes| axes.len() == request.shape.len()), "one axis for each side");
        let name = c_string(request.name);
        let axes: Option<Vec<i32>> = request.axes.map(|axes| axes.iter().map(|axis| *axis as i32).collect());
        let names: Vec<_> =
            request.adapters.iter().map(|adapter| (c_string(adapter.down), adapter.up.map(c_string))).collect();
        let adapters = request.adapters.iter().zip(&names).map(|(adapter, (down, up))| abi::Adapter {
            weights: adapter.file.file.raw,
            down: down.as_ptr(),
            up: up.as_ref().map_or(null(), |up| up.as_ptr()),
            scale: adapter.scale,
        });
        let adapters: Vec<_> = adapters.collect();
        let raw = abi::WeightRequest {
            size: size_of::<abi::WeightRequest>(),
            name: name.as_ptr(),
            shape: request.shape.as_ptr().cast(),
            ndim: request.shape.len() as i32,
            dtype: request.dtype.map(Dtype::to_abi).unwrap_or_default(),
            axes: axes.as_ref().map_or(null(), Vec::as_ptr),
            rows: request.rows.map_or(null(), |rows| rows.as_ptr().cast()),
            row_count: request.rows.map_or(0, <[_]>::len),
            adapters: adapters.as_ptr(),
            adapter_count: adapters.len(),
            part: request.part,
        };
        let (mut buffer, mut data, mut dtype) = (null_mut(), null_mut(), abi::Dtype::default());
        // SAFETY: all that the request points to lives until the call returns, which gives memory of this shape.
        unsafe {
            host_call!(
                context.host,
                weights_read(context.raw, self.file.raw, &raw, &mut buffer, &mut data, &mut dtype)
            )?;
            let read = part_shape(request.shape, request.part);
            let side = |axis: usize| request.rows.filter(|_| axis == 0).map_or(read[axis], <[_]>::len);
            let shape: Vec<_> =
                (0..request.shape.len()).map(|i| side(request.axes.map_or(i, |axes| axes[i]))).collect();
            Ok(context.tensor(buffer, data, Dtype::from_abi(dtype)?, &shape).restricted(Permission::Read))
        }
    }
}
