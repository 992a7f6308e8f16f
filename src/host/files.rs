//! A model's files: settings and weights.

use super::{give, release, tensor, with_context};
use crate::ffi::error::{quietly, report};
use crate::lock;
use crate::saved::Identity;
use crate::weights::{Lora, Opened, Packer, ReadRequest, Source, Weights};
use rillet_abi as abi;
use rillet_base::ffi::{self, c_string};
use rillet_base::{Dtype, Owner, Result, ensure};
use std::collections::BTreeMap;
use std::ffi::{CString, c_char, c_void};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

/// A weight file, with its listing in C form.
struct OpenWeights {
    opened: Arc<Opened>,
    /// Who takes its tensors while the model is packed.
    packer: Option<Arc<Mutex<Packer>>>,
    infos: Vec<abi::WeightInfo>,
    metadata: BTreeMap<String, CString>,
    _names: Vec<CString>,
}

impl OpenWeights {
    fn for_reading(&self) -> &Weights {
        self.opened.was_read.store(true, Ordering::Relaxed);
        &self.opened.weights
    }
}

unsafe fn source<'a>(source: *const abi::Source) -> Result<&'a Source> {
    // SAFETY: the only sources that plugins have are ours.
    unsafe { ffi::reference(source.cast(), "the source") }
}

unsafe fn open_weights<'a>(weights: *const abi::Weights) -> Result<&'a OpenWeights> {
    // SAFETY: `weights_open` made it.
    unsafe { ffi::reference(weights.cast(), "the weights") }
}

pub unsafe extern "C" fn source_retain(folder: *const abi::Source) {
    if !folder.is_null() {
        // SAFETY: every source that plugins have is the pointer of a live `Arc`.
        unsafe { Arc::increment_strong_count(folder.cast::<Source>()) }
    }
}

pub unsafe extern "C" fn source_release(folder: *mut abi::Source) {
    if !folder.is_null() {
        // SAFETY: the plugin gives back a count that `source_retain` added.
        quietly(|| unsafe { Arc::decrement_strong_count(folder.cast::<Source>()) });
    }
}

pub unsafe extern "C" fn source_file(folder: *const abi::Source, index: usize) -> *const c_char {
    // SAFETY: the plugin keeps to the header.
    unsafe { source(folder) }
        .ok()
        .and_then(|source| source.files.get(index))
        .map_or(std::ptr::null(), |path| path.as_ptr())
}

pub unsafe extern "C" fn source_full_path(folder: *const abi::Source, path: *const c_char) -> *const c_char {
    // SAFETY: the plugin keeps to the header.
    let (source, path) = unsafe { (source(folder).ok(), ffi::text(path, "the path").ok()) };
    source.zip(path).map_or(std::ptr::null(), |(source, path)| source.lend_full_path(path))
}

pub unsafe extern "C" fn source_is_packed(folder: *const abi::Source) -> u32 {
    // SAFETY: the plugin keeps to the header.
    unsafe { source(folder) }.is_ok_and(|source| source.packed.is_some()).into()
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
    made: *mut *mut abi::Weights,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header. The listing points into heap memory that moves with neither map nor vector.
    report(|| unsafe {
        let (made, source) = (ffi::output(made, "weights")?, source(folder)?);
        let opened = source.weights(ffi::text(path, "the path")?)?;
        let weights = &opened.weights;
        let metadata = weights.metadata.iter().map(|(key, value)| (key.clone(), c_string(value))).collect();
        let names: Vec<_> = weights.entries.keys().map(|name| c_string(name)).collect();
        let infos = weights.entries.values().zip(&names).map(|(entry, name)| abi::WeightInfo {
            size: size_of::<abi::WeightInfo>(),
            name: name.as_ptr(),
            dtype: entry.dtype.as_ref().map(|dtype| dtype.to_abi()).unwrap_or_default(),
            ndim: entry.shape.len() as i32,
            shape: entry.shape.as_ptr().cast(),
        });
        let (infos, packer) = (infos.collect(), source.packer.clone());
        made.write(give(OpenWeights { opened, packer, infos, metadata, _names: names }));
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
    unsafe { open_weights(weights) }.map_or(0, |open| open.opened.sampled_digest)
}

pub unsafe extern "C" fn weights_metadata(weights: *const abi::Weights, key: *const c_char) -> *const c_char {
    // SAFETY: the plugin keeps to the header.
    let (open, key) = unsafe { (open_weights(weights).ok(), ffi::text(key, "the key").ok()) };
    open.zip(key).and_then(|(open, key)| open.metadata.get(key)).map_or(std::ptr::null(), |value| value.as_ptr())
}

pub unsafe extern "C" fn weights_number(weights: *const abi::Weights) -> u64 {
    // SAFETY: the plugin keeps to the header.
    unsafe { open_weights(weights) }.map_or(0, |open| open.opened.number)
}

pub unsafe extern "C" fn weights_loaded_dtype(
    context: *mut abi::Context,
    weights: *const abi::Weights,
    name: *const c_char,
    has_adapters: u32,
    dtype: *mut abi::Dtype,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |context| {
            let (weights, name) = (&open_weights(weights)?.opened.weights, ffi::text(name, "the name")?);
            let loaded = weights.loaded_dtype(&context.queue, context.precision.dtype, name, has_adapters != 0)?;
            ffi::output(dtype, "dtype")?.write(loaded.to_abi());
            Ok(())
        })
    }
}

pub unsafe extern "C" fn weights_hash(
    context: *mut abi::Context,
    weights: *const abi::Weights,
    name: *const c_char,
    hash: *mut u8,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header, so `hash` has room for 16 bytes.
    unsafe {
        with_context(context, |context| {
            let (hash, weights) =
                (ffi::output(hash.cast::<[u8; 16]>(), "hash")?, &open_weights(weights)?.opened.weights);
            let (threads, progress) = (&context.services.device.threads, |_, _| context.check_cancelled());
            let value = if name.is_null() {
                weights.check_unchanged(&weights.entries.keys().collect::<Vec<_>>())?;
                weights.hash_all(threads, &progress)?
            } else {
                let names = [ffi::text(name, "the name")?];
                weights.check_unchanged(&names)?;
                weights.hash(threads, &names, &progress)?
            };
            hash.write(value.to_be_bytes());
            Ok(())
        })
    }
}

pub unsafe extern "C" fn model_identity(context: *mut abi::Context, hash: *mut u8) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header, so `hash` has room for 16 bytes.
    unsafe {
        with_context(context, |context| {
            let hash = ffi::output(hash.cast::<[u8; 16]>(), "hash")?;
            hash.write(Identity::of_model(context.model)?.whole(&context.services)?.to_be_bytes());
            Ok(())
        })
    }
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
        let lora = |raw: &abi::Adapter| {
            let down = ffi::text(raw.down, "an adapter's name")?;
            let up = (!raw.up.is_null()).then(|| ffi::text(raw.up, "an adapter's name")).transpose()?;
            Ok(Lora { weights: open_weights(raw.weights)?.for_reading(), down, up, scale: raw.scale })
        };
        Ok(ReadRequest {
            part: Some(raw.part).filter(|part| part.blocks > 0),
            name: ffi::text(raw.name, "the name")?,
            shape: ffi::slice(raw.shape.cast(), rank, "the shape")?,
            dtype: (raw.dtype != abi::Dtype::default()).then(|| Dtype::from_abi(raw.dtype)).transpose()?,
            axes: axes.map(|axes| axes.iter().map(|axis| *axis as usize).collect()),
            rows: (!raw.rows.is_null()).then(|| ffi::slice(raw.rows.cast(), raw.row_count, "the rows")).transpose()?,
            loras: ffi::slice(raw.adapters, raw.adapter_count, "the adapters")?
                .iter()
                .map(lora)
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
            let tensor = open_weights(weights)?.for_reading().read(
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
            let open @ OpenWeights { packer: Some(packer), .. } = open_weights(weights)? else { return Ok(()) };
            let (weights, path) = (open.for_reading(), &open.opened.path);
            let (name, kept) = (ffi::text(name, "the name")?, context.queue.to_host(&tensor(kept)?)?);
            lock(packer).keep(path, (name, &weights.entry(name)?.shape), ffi::text(form, "the form")?, kept)
        })
    }
}

pub unsafe extern "C" fn weights_release(weights: *mut abi::Weights) {
    // SAFETY: `weights_open` made it.
    unsafe { release::<OpenWeights, _>(weights) }
}
