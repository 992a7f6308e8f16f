//! A model's files: settings and weights.

use super::{give, release, tensor, with_context};
use crate::api::error::report;
use crate::lock;
use crate::weights::{Adapter, Packer, ReadRequest, Source, Weights};
use rillet_abi as abi;
use rillet_base::ffi::{self, c_string};
use rillet_base::{Dtype, Owner, Result, ensure};
use std::ffi::{CString, c_char, c_void};
use std::sync::{Arc, Mutex};

/// A weight file, with its listing in C form.
struct OpenWeights {
    weights: Weights,
    digest: u64,
    /// The path that it was opened by, and who takes its tensors while the model is packed.
    packing: Option<(String, Arc<Mutex<Packer>>)>,
    infos: Vec<abi::WeightInfo>,
    _names: Vec<CString>,
}

unsafe fn source<'a>(source: *const abi::Source) -> Result<&'a Source> {
    // SAFETY: the only sources that plugins have are ours.
    unsafe { ffi::reference(source.cast(), "the source") }
}

unsafe fn open_weights<'a>(weights: *const abi::Weights) -> Result<&'a OpenWeights> {
    // SAFETY: `weights_open` made it.
    unsafe { ffi::reference(weights.cast(), "the weights") }
}

pub unsafe extern "C" fn source_file(folder: *const abi::Source, index: usize) -> *const c_char {
    // SAFETY: the plugin keeps to the header.
    unsafe { source(folder) }
        .ok()
        .and_then(|source| source.files.get(index))
        .map_or(std::ptr::null(), |path| path.as_ptr())
}

pub unsafe extern "C" fn source_read(
    folder: *const abi::Source,
    path: *const c_char,
    bytes: *mut *const u8,
    count: *mut usize,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header; the source keeps the bytes.
    report(|| unsafe {
        let (bytes, count) = (ffi::output(bytes, "bytes")?, ffi::output(count, "count")?);
        let content = source(folder)?.lend(ffi::text(path, "the path")?)?;
        bytes.write(content.as_ptr());
        count.write(content.len());
        Ok(())
    })
}

pub unsafe extern "C" fn weights_open(
    folder: *const abi::Source,
    path: *const c_char,
    opened: *mut *mut abi::Weights,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header. The listing points into heap memory that moves with neither map nor vector.
    report(|| unsafe {
        let opened = ffi::output(opened, "weights")?;
        let (source, path) = (source(folder)?, ffi::text(path, "the path")?);
        let ((weights, digest), packing) =
            (source.weights(path)?, source.packer.clone().map(|packer| (path.to_owned(), packer)));
        packing.iter().for_each(|(path, packer)| lock(packer).note_opened(path));
        let names: Vec<_> = weights.entries.keys().map(|name| c_string(name)).collect();
        let infos = weights.entries.values().zip(&names).map(|(entry, name)| abi::WeightInfo {
            size: size_of::<abi::WeightInfo>(),
            name: name.as_ptr(),
            dtype: entry.dtype.as_ref().map(|dtype| dtype.to_abi()).unwrap_or_default(),
            ndim: entry.shape.len() as i32,
            shape: entry.shape.as_ptr().cast(),
        });
        opened.write(give(OpenWeights { infos: infos.collect(), weights, digest, packing, _names: names }));
        Ok(())
    })
}

pub unsafe extern "C" fn weights_info(weights: *const abi::Weights, index: usize) -> *const abi::WeightInfo {
    // SAFETY: the plugin keeps to the header.
    unsafe { open_weights(weights) }
        .ok()
        .and_then(|open| open.infos.get(index))
        .map_or(std::ptr::null(), std::ptr::from_ref)
}

pub unsafe extern "C" fn weights_digest(weights: *const abi::Weights) -> u64 {
    // SAFETY: the plugin keeps to the header.
    unsafe { open_weights(weights) }.map_or(0, |open| open.digest)
}

unsafe fn read_request<'a>(raw: *const abi::WeightRequest) -> Result<ReadRequest<'a>> {
    // SAFETY: the plugin keeps to the header. A negative side or row reads as a huge one, which no tensor has.
    unsafe {
        let raw = ffi::sized(raw, "the weight request")?;
        let rank = raw.ndim as usize;
        ensure!(rank <= rillet_base::MAX_RANK, InvalidArgument, "a weight cannot have {} dimensions", raw.ndim);
        let axes = (!raw.axes.is_null()).then(|| ffi::slice(raw.axes, rank, "the axes")).transpose()?;
        let is_order = |axes: &[i32]| (0..raw.ndim).all(|axis| axes.contains(&axis));
        ensure!(axes.is_none_or(is_order), InvalidArgument, "{axes:?} is not an order of {rank} axes");
        let adapter = |raw: &abi::Adapter| {
            let down = ffi::text(raw.down, "an adapter's name")?;
            let up = (!raw.up.is_null()).then(|| ffi::text(raw.up, "an adapter's name")).transpose()?;
            Ok(Adapter { weights: &open_weights(raw.weights)?.weights, down, up, scale: raw.scale })
        };
        Ok(ReadRequest {
            part: Some(raw.part).filter(|part| part.blocks > 0),
            name: ffi::text(raw.name, "the name")?,
            shape: ffi::slice(raw.shape.cast(), rank, "the shape")?,
            dtype: (raw.dtype != abi::Dtype::default()).then(|| Dtype::from_abi(raw.dtype)).transpose()?,
            axes: axes.map(|axes| axes.iter().map(|axis| *axis as usize).collect()),
            rows: (!raw.rows.is_null()).then(|| ffi::slice(raw.rows.cast(), raw.row_count, "the rows")).transpose()?,
            adapters: ffi::slice(raw.adapters, raw.adapter_count, "the adapters")?
                .iter()
                .map(adapter)
                .collect::<Result<_>>()?,
        })
    }
}

pub unsafe extern "C" fn weights_read(
    context: *mut abi::Context,
    weights: *const abi::Weights,
    request: *const abi::WeightRequest,
    buffer: *mut *mut abi::Buffer,
    data: *mut *mut c_void,
    dtype: *mut abi::Dtype,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |context| {
            let (buffer, data, dtype) =
                (ffi::output(buffer, "buffer")?, ffi::output(data, "data")?, ffi::output(dtype, "dtype")?);
            context.forbid_recording("reading weights")?;
            let tensor = open_weights(weights)?.weights.read(
                &context.queue,
                context.precision.dtype,
                &read_request(request)?,
            )?;
            data.write(tensor.data().cast());
            dtype.write(tensor.dtype().to_abi());
            buffer.write(give::<Owner, _>(Arc::new(tensor)));
            Ok(())
        })
    }
}

pub unsafe extern "C" fn weights_keep(
    context: *mut abi::Context,
    weights: *const abi::Weights,
    name: *const c_char,
    form: *const c_char,
    kept: *const abi::Tensor,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |context| {
            let OpenWeights { weights, packing: Some((path, packer)), .. } = open_weights(weights)? else {
                return Ok(());
            };
            let (name, kept) = (ffi::text(name, "the name")?, context.queue.to_host(&tensor(kept)?)?);
            lock(packer).keep(path, (name, &weights.entry(name)?.shape), ffi::text(form, "the form")?, kept)
        })
    }
}

pub unsafe extern "C" fn weights_release(weights: *mut abi::Weights) {
    // SAFETY: `weights_open` made it.
    unsafe { release::<OpenWeights, _>(weights) }
}
