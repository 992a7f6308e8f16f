//! The tables that plugins offer to the core.

use crate::{Attention, Context, Error, Extent, Host, Source, Step, Tensor};
use core::ffi::{c_char, c_void};

/// The revision of this ABI. Growth does not change it.
pub const PLUGIN_ABI: u32 = 1;

pub const VALUE_NULL: u32 = 0;
/// `integer` is 0 or 1.
pub const VALUE_BOOL: u32 = 1;
pub const VALUE_INT: u32 = 2;
pub const VALUE_FLOAT: u32 = 3;
/// `data` is `count` bytes of UTF-8, followed by a NUL.
pub const VALUE_STRING: u32 = 4;
/// `data` is `count` bytes.
pub const VALUE_BYTES: u32 = 5;
/// `data` is `count` values.
pub const VALUE_LIST: u32 = 6;
/// `data` is `count` values with names.
pub const VALUE_MAP: u32 = 7;
/// `data` is a `rillet_tensor`, on the host or on the context's device.
pub const VALUE_TENSOR: u32 = 8;
/// `data` is a cache that this family made for this model.
pub const VALUE_CACHE: u32 = 9;
/// `data` is a `rillet_kv`. Only an object's state has these.
pub const VALUE_KV: u32 = 10;

/// A typed value. All that it points to is borrowed for one call.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Value {
    /// The value's name within a map; else NULL.
    pub name: *const c_char,
    /// A `RILLET_VALUE_*` value.
    pub kind: u32,
    pub integer: i64,
    pub number: f64,
    pub data: *const c_void,
    pub count: usize,
}

/// A model family. Options arrive as a map that the core has checked against the schema and filled with defaults.
/// A model is used by many threads at once; any other object by one at a time, and it is released before its model.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Family {
    pub size: usize,
    pub name: *const c_char,
    /// JSON: the family's load options and tasks. `docs/plugins.md` gives the format.
    pub schema: *const c_char,
    /// Optional: how sure the family is that a folder is its own, from 0 (it is not) to 100. The options are the caller's
    /// and those that the folder implies, unchecked.
    pub claim: Option<unsafe extern "C" fn(context: *mut Context, source: *const Source, options: *const Value) -> u32>,
    /// Loads a model. The result describes it. There, `default_task` names the sampler task that suits it, `defaults` maps a task
    /// to values that replace the schema's defaults, and the string `identity` goes into the model's `fingerprint`.
    ///
    /// Saved state suits a model if all the files that this call read have the same content, and the family's options are the
    /// same. A family may say more exactly: `contents` maps the name of each part to any value that decides it. In there, the
    /// map `{rillet_weights: NUMBER, tensors: NAMES}` stands for every byte of those tensors of the file with that
    /// `weights_number`. Only the state of decoders and encoders depends on the part `decoder`.
    pub load: Option<
        unsafe extern "C" fn(
            context: *mut Context,
            source: *const Source,
            options: *const Value,
            model: *mut *mut c_void,
        ) -> *mut Error,
    >,
    pub model_release: Option<unsafe extern "C" fn(context: *mut Context, model: *mut c_void)>,
    /// Optional: runs a task of the kind `run`, whose outputs are its result.
    pub run: Option<
        unsafe extern "C" fn(
            context: *mut Context,
            model: *const c_void,
            task: *const c_char,
            options: *const Value,
        ) -> *mut Error,
    >,
    /// Optional: makes a model that differs from `parent` by the schema's `derive` options, and shares the rest. Either may
    /// be released first. Its result replaces entries of the description, and of its `contents`. Without `contents`, the options
    /// and the files that this call read tell it from its parent. The options' tensors always do.
    pub derive: Option<
        unsafe extern "C" fn(
            context: *mut Context,
            parent: *const c_void,
            options: *const Value,
            model: *mut *mut c_void,
        ) -> *mut Error,
    >,
    /// Optional: gives the table for a name such as `rillet.sampler/1`, or NULL.
    pub extension: Option<unsafe extern "C" fn(name: *const c_char) -> *const c_void>,
}

/// The entries that every stateful object of a family has.
///
/// An entry that fails with `RILLET_ERROR_INVALID_ARGUMENT`, `NOT_FOUND`, `BAD_FILE`, `UNSUPPORTED`, `OUT_OF_MEMORY`,
/// `CANCELLED`, `STATE`, `BUSY`, `FULL` or `IO` must leave the object fit for the same call again. After any other error the
/// core calls only `describe`, `reset` and `release`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Lifecycle {
    pub size: usize,
    pub create: Option<
        unsafe extern "C" fn(
            context: *mut Context,
            model: *const c_void,
            task: *const c_char,
            options: *const Value,
            object: *mut *mut c_void,
        ) -> *mut Error,
    >,
    pub release: Option<unsafe extern "C" fn(context: *mut Context, object: *mut c_void)>,
    /// Optional: its result is the object's present state.
    pub describe: Option<unsafe extern "C" fn(context: *mut Context, object: *mut c_void) -> *mut Error>,
    /// Optional: goes back to the start. If it runs out of memory halfway, the object counts as failed.
    pub reset: Option<unsafe extern "C" fn(context: *mut Context, object: *mut c_void) -> *mut Error>,
    /// Optional: its result is the object's whole state. With it and `restore`, the core saves, loads and forks the object.
    pub save: Option<unsafe extern "C" fn(context: *mut Context, object: *mut c_void) -> *mut Error>,
    /// Makes an object from what `save` gave, perhaps in another process, version or precision. The options are those that
    /// the first was made with, less their tensors, caches and bytes. The state's tensors are on the host. It may come from
    /// a file, so check it.
    pub restore: Option<
        unsafe extern "C" fn(
            context: *mut Context,
            model: *const c_void,
            task: *const c_char,
            options: *const Value,
            state: *const Value,
            object: *mut *mut c_void,
        ) -> *mut Error,
    >,
}

/// The extension `rillet.sampler/1`, for tasks of the kind `sampler`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct SamplerTable {
    pub size: usize,
    pub lifecycle: *const Lifecycle,
    /// Fills `step`, which comes zeroed. A step after the last fails with `RILLET_ERROR_STATE`.
    pub step: Option<unsafe extern "C" fn(context: *mut Context, sampler: *mut c_void, step: *mut Step) -> *mut Error>,
    /// Lends an output, on the host or the device, until the next call on the sampler.
    pub read: Option<
        unsafe extern "C" fn(
            context: *mut Context,
            sampler: *mut c_void,
            name: *const c_char,
            tensor: *mut Tensor,
        ) -> *mut Error,
    >,
    /// Optional: applies the task's `updates`. Only those that the caller gave are present.
    pub update:
        Option<unsafe extern "C" fn(context: *mut Context, sampler: *mut c_void, options: *const Value) -> *mut Error>,
    /// Optional: forks the sampler's cache of this name, as an object of `rillet.cache/1`.
    pub fork_cache: Option<
        unsafe extern "C" fn(
            context: *mut Context,
            sampler: *mut c_void,
            name: *const c_char,
            cache: *mut *mut c_void,
        ) -> *mut Error,
    >,
    /// Optional: does the part of these samplers' next steps that they can share, on the first one's context. They are of
    /// one model, and it may pass over any. Each keeps its result for `step`, which follows on its own context. If this
    /// fails, `step` does the work alone.
    pub prepare_batch:
        Option<unsafe extern "C" fn(context: *mut Context, samplers: *const *mut c_void, count: usize) -> *mut Error>,
}

/// The extension `rillet.decoder/1`, for the task `decoder`. The core queues the frames and converts them.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DecoderTable {
    pub size: usize,
    pub lifecycle: *const Lifecycle,
    /// 1 rounds pixels to the nearest byte, and 0 rounds them down.
    pub rounds_pixels: u32,
    /// Checks the latents' shape, and writes three numbers: the frames that they will give, the height and the width. The
    /// latents are the caller's, of any float type and strides, and their elements are not to be read.
    pub measure: Option<
        unsafe extern "C" fn(
            context: *mut Context,
            decoder: *mut c_void,
            latents: *const Tensor,
            shape: *mut usize,
        ) -> *mut Error,
    >,
    /// Decodes dense f32 latents on the device into `pictures`: dense `[count, height, width, 3]` of the context's type,
    /// RGB from -1 to 1. The core clamps them.
    pub decode: Option<
        unsafe extern "C" fn(
            context: *mut Context,
            decoder: *mut c_void,
            latents: *const Tensor,
            pictures: *const Tensor,
        ) -> *mut Error,
    >,
}

/// Where an encoder's tensors go during one call.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Outputs {
    pub user: *mut c_void,
    /// Appends a tensor, on the host or the device, to one of the task's `outputs` along its first axis. It is copied in the
    /// order of the context's stream, so it may be scratch memory. An output keeps its type and its other axes.
    pub emit: unsafe extern "C" fn(user: *mut c_void, name: *const c_char, tensor: *const Tensor) -> *mut Error,
}

/// The extension `rillet.encoder/1`, for the task `encoder`. The core converts the caller's frames, and resizes them to the
/// `width` and `height` that the object must describe. Each of the task's `outputs` is named like an update of the task `stream`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct EncoderTable {
    pub size: usize,
    pub lifecycle: *const Lifecycle,
    /// Encodes the next `frames`: dense f32 `[count, height, width, 3]` on the device, RGB from -1 to 1. It emits whatever they
    /// complete, which must not depend on how the video is cut into calls.
    pub encode: Option<
        unsafe extern "C" fn(
            context: *mut Context,
            encoder: *mut c_void,
            frames: *const Tensor,
            outputs: *const Outputs,
        ) -> *mut Error,
    >,
    /// Optional: the video has ended, so it emits what was waiting for later frames.
    pub finish: Option<
        unsafe extern "C" fn(context: *mut Context, encoder: *mut c_void, outputs: *const Outputs) -> *mut Error,
    >,
}

/// The extension `rillet.cache/1`, for the task `cache`. A fork goes on under another context, so it holds no scratch
/// memory and no graph.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct CacheTable {
    pub size: usize,
    pub lifecycle: *const Lifecycle,
    /// Adds what the task's `updates` describe.
    pub append:
        Option<unsafe extern "C" fn(context: *mut Context, cache: *mut c_void, options: *const Value) -> *mut Error>,
    pub fork:
        Option<unsafe extern "C" fn(context: *mut Context, cache: *mut c_void, fork: *mut *mut c_void) -> *mut Error>,
    /// Optional: keeps the first `length` items.
    pub truncate: Option<unsafe extern "C" fn(context: *mut Context, cache: *mut c_void, length: usize) -> *mut Error>,
    /// Optional: its result is the options with which `create` makes an equal cache.
    pub export_contents: Option<unsafe extern "C" fn(context: *mut Context, cache: *mut c_void) -> *mut Error>,
}

/// How a backend will run requests of one form: the same shapes, strides, types, sequences and 16-byte alignment,
/// on contexts of one precision.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct AttentionPlan {
    /// Set by the core.
    pub size: usize,
    pub state: *mut c_void,
    pub workspace_bytes: usize,
}

/// An attention backend. The core has checked every request that it passes. A field that is added to `rillet_attention`
/// reaches only the backends that accept it, by a field that is added here.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct AttentionBackend {
    pub size: usize,
    pub name: *const c_char,
    /// 0 when it cannot run the request on this context's device. The general backends score 10; the highest wins.
    pub score: Option<unsafe extern "C" fn(context: *mut Context, request: *const Attention) -> u32>,
    /// `RILLET_ERROR_UNSUPPORTED` passes the request to the next backend.
    pub plan: Option<
        unsafe extern "C" fn(context: *mut Context, request: *const Attention, plan: *mut AttentionPlan) -> *mut Error,
    >,
    /// Any context of the runtime may run a plan, one at a time.
    pub run: Option<
        unsafe extern "C" fn(
            context: *mut Context,
            state: *mut c_void,
            request: *const Attention,
            workspace: *mut c_void,
        ) -> *mut Error,
    >,
    /// Optional.
    pub plan_release: Option<unsafe extern "C" fn(state: *mut c_void)>,
    /// 1 when it can write an FP8 `out`. Else it is asked for the context's type, and the core converts.
    pub writes_fp8: u32,
    /// Optional: the bytes that this many rows take in the backend's own 8-bit form, or 0 if it has none for these heads on
    /// this device. Zero bytes must stand for rows of zeros. Saved state holds the form, so it must never change.
    /// A store is packed by the backend that the user named, else by the first loaded that has a form.
    pub packed_bytes:
        Option<unsafe extern "C" fn(context: *mut Context, rows: usize, heads: usize, head_size: usize) -> usize>,
    /// Writes the extent's keys and values to its `packed`, from `packed_row` on. Here they are real tensors. Other rows may
    /// change by rounding.
    pub pack: Option<unsafe extern "C" fn(context: *mut Context, extent: *const Extent) -> *mut Error>,
    /// If not 0, the packed form is a sequence of tiles of this many rows, all of one size, and `pack` changes only the tiles of
    /// its rows. A fork of a rolling cache then copies only those tiles.
    pub packed_tile_rows: usize,
    /// As `writes_fp8`, for an `out` of INT8 groups.
    pub writes_int8: u64,
}

/// The families and backends of a shared library. This struct and all that it points to last until the process ends.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Plugin {
    pub size: usize,
    /// `RILLET_PLUGIN_ABI`.
    pub abi: u32,
    /// How much of the host table it calls, as `sizeof(rillet_host)`; a core with less skips it. With 0 it looks at the
    /// table's `size` itself.
    pub host_size: usize,
    pub families: *const *const Family,
    pub family_count: usize,
    pub attention_backends: *const *const AttentionBackend,
    pub attention_backend_count: usize,
}

/// The type of `rillet_plugin_entry`, a plugin's one export. It must be cheap, and may be called many times.
pub type PluginEntryFn = unsafe extern "C" fn(host: *const Host) -> *const Plugin;
