//! The host table: the functions that the core offers to plugins.

use crate::{
    Attention, Convolution, Device, Divisible, Dtype, Error, Group, KvAttention, KvLayout, Launch, Matmul, RanksLayout,
    Span, Splitting, Tensor, Value, WeightInfo, WeightRequest,
};
use core::ffi::{c_char, c_void};

/// Memory that lasts until it is released.
pub const MEMORY_OWNED: u32 = 0;
/// Memory from the context's arena, to be released before the call into the plugin returns. Once a step has run, the
/// same step takes no new memory from the device.
pub const MEMORY_SCRATCH: u32 = 1;

/// The large linear layers.
pub const FP8_LINEARS: u32 = 1;
/// Attention over long contexts, and the KV cache.
pub const FP8_ATTENTION: u32 = 2;
/// The wide convolutions of decoders.
pub const FP8_CONVOLUTIONS: u32 = 4;

/// The bit of a token's label that says that it attended to the next token, so that no cached prefix can end at it.
pub const LABEL_TIED: u64 = 0x8000_0000_0000_0000;

/// Offloaded weights, whose home is off the device. Any thread may fetch them.
pub struct Parked {
    _opaque: [u8; 0],
}

/// Keeps memory alive.
pub struct Buffer {
    _opaque: [u8; 0],
}

/// A CUDA graph: recorded device work.
pub struct Graph {
    _opaque: [u8; 0],
}

/// A KV cache, or *store*: keys and values for every layer, in numbered rows, one for each token.
pub struct Kv {
    _opaque: [u8; 0],
}

/// Work on a thread of its own.
pub struct Job {
    _opaque: [u8; 0],
}

/// A model's folder. It stays valid, on any thread, until the model is released.
pub struct Source {
    _opaque: [u8; 0],
}

/// An open weight file, or a set of shards. Any thread may read it.
pub struct Weights {
    _opaque: [u8; 0],
}

/// A `tokenizer.json`. Any thread may use it.
pub struct Tokenizer {
    _opaque: [u8; 0],
}

/// The stream and the arena of one call. Each sampler, decoder and cache keeps the same context for its whole life.
/// Use it only during a call, on the calling thread; the CUDA context is current there.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Context {
    pub size: usize,
    pub host: *const Host,
    pub device: Device,
    /// The type of activations: f32 or bf16.
    pub dtype: Dtype,
    /// The `RILLET_FP8_*` bits of the parts that the user wants in FP8.
    pub fp8_parts: u32,
    /// `10 * major + minor` on CUDA, else 0.
    pub compute_capability: u32,
    /// On CUDA, else 0.
    pub multiprocessors: u32,
}

/// The host table. It lasts until the process ends. Entries that return an error return NULL on success, and write
/// their outputs only then. Device work is queued on the context's stream and not waited for, unless stated.
#[repr(C)]
pub struct Host {
    /// Call no entry that lies beyond this size.
    pub size: usize,

    /// Makes the error that a plugin returns. The message is copied.
    pub error_create: unsafe extern "C" fn(code: i32, message: *const c_char) -> *mut Error,
    pub error_code: unsafe extern "C" fn(error: *const Error) -> i32,
    pub error_message: unsafe extern "C" fn(error: *const Error) -> *const c_char,
    pub error_release: unsafe extern "C" fn(error: *mut Error),

    /// Gives the map that the current call returns. It is copied; tensors go to the host, which waits for them.
    pub set_result: unsafe extern "C" fn(context: *mut Context, map: *const Value) -> *mut Error,
    pub log: unsafe extern "C" fn(context: *mut Context, level: i32, message: *const c_char),
    /// Reports slow work. It fails when the caller has cancelled.
    pub progress:
        unsafe extern "C" fn(context: *mut Context, stage: *const c_char, done: u64, total: u64) -> *mut Error,
    /// Fails when the caller has cancelled. Call it where the work can stop and be done again.
    pub check_cancelled: unsafe extern "C" fn(context: *mut Context) -> *mut Error,
    /// Opens a named range, for profilers and as a stage of the runtime's profile.
    pub trace_push: unsafe extern "C" fn(context: *mut Context, name: *const c_char),
    pub trace_pop: unsafe extern "C" fn(context: *mut Context),

    /// Gives device memory with no set content, aligned to 256 bytes and counted against the budget. `lifetime` is a
    /// `RILLET_MEMORY_*` value. Call `wait` before another context reads it.
    pub allocate: unsafe extern "C" fn(
        context: *mut Context,
        bytes: usize,
        lifetime: u32,
        buffer: *mut *mut Buffer,
        data: *mut *mut c_void,
    ) -> *mut Error,
    /// Frees memory once the work queued on the context that made it is done. Any thread may call it.
    pub buffer_release: unsafe extern "C" fn(buffer: *mut Buffer),
    /// The bytes that can still be allocated, by the device and by the budget.
    pub memory_available: unsafe extern "C" fn(context: *mut Context, bytes: *mut usize) -> *mut Error,
    /// Offloads a dense tensor from the device: to pinned host memory, or for the CPU to a temporary file.
    pub parked_create:
        unsafe extern "C" fn(context: *mut Context, tensor: *const Tensor, parked: *mut *mut Parked) -> *mut Error,
    /// Prefetches offloaded bytes, beside the context's later work. Release `buffer` before the call into the plugin
    /// returns. `kept` is 1 if the device has room to keep them for later fetches. A graph cannot hold this.
    pub parked_fetch: unsafe extern "C" fn(
        context: *mut Context,
        parked: *const Parked,
        buffer: *mut *mut Buffer,
        data: *mut *mut c_void,
        kept: *mut u32,
    ) -> *mut Error,
    /// Puts the context's later work behind a fetch.
    pub parked_wait: unsafe extern "C" fn(context: *mut Context, buffer: *const Buffer) -> *mut Error,
    pub parked_release: unsafe extern "C" fn(parked: *mut Parked),
    /// Copies between tensors of one shape that do not overlap, with any strides, converting between float types. A host
    /// source is free to change on return. A copy to the host waits.
    pub copy: unsafe extern "C" fn(context: *mut Context, from: *const Tensor, to: *const Tensor) -> *mut Error,
    /// Clears a dense tensor.
    pub zero: unsafe extern "C" fn(context: *mut Context, tensor: *const Tensor) -> *mut Error,
    /// Raises `RILLET_ERROR_NOT_FINITE`, naming `stage`, unless a dense tensor is finite: at once on the CPU, and on CUDA
    /// from the first call or wait after the device has looked.
    pub check_finite:
        unsafe extern "C" fn(context: *mut Context, tensor: *const Tensor, stage: *const c_char) -> *mut Error,
    /// Waits for the context's stream.
    pub wait: unsafe extern "C" fn(context: *mut Context) -> *mut Error,

    /// Calls `body` once for each index below `count` on the runtime's threads, and returns when all are done. `body`
    /// must not use the context.
    pub parallel_for: unsafe extern "C" fn(
        context: *mut Context,
        count: usize,
        body: unsafe extern "C" fn(user: *mut c_void, index: usize),
        user: *mut c_void,
    ),
    /// Calls `body` on a new thread, with a context of its own, and returns. The job may outlast the current call.
    pub job_start: unsafe extern "C" fn(
        context: *mut Context,
        body: unsafe extern "C" fn(user: *mut c_void, context: *mut Context) -> *mut Error,
        user: *mut c_void,
        job: *mut *mut Job,
    ) -> *mut Error,
    /// Waits for `body` and its device work, and gives its error, once. Meanwhile it passes on the job's log messages and
    /// progress, which reach the caller only so. If the caller cancels, the job goes on.
    pub job_wait: unsafe extern "C" fn(context: *mut Context, job: *mut Job) -> *mut Error,
    /// Cancels the job, and waits for it to stop.
    pub job_release: unsafe extern "C" fn(job: *mut Job),
    pub launch: unsafe extern "C" fn(context: *mut Context, launch: *const Launch) -> *mut Error,
    /// Finds a function in the process's one copy of `cuda`, `cublasLt`, `cudnn`, `nvrtc` or `nccl`.
    pub library_symbol: unsafe extern "C" fn(
        context: *mut Context,
        library: *const c_char,
        name: *const c_char,
        symbol: *mut *mut c_void,
    ) -> *mut Error,
    /// Lends this context's handle until the current call returns: for `cuda` its `CUstream`, on which all device work must
    /// go; for `cublasLt`; or for `cudnn`, with the stream set. While a graph is recorded it gives
    /// `RILLET_ERROR_UNSUPPORTED`.
    pub library_handle:
        unsafe extern "C" fn(context: *mut Context, library: *const c_char, handle: *mut *mut c_void) -> *mut Error,

    /// Calls `body` and records its device work without running it. No scratch memory may be held when a graph is
    /// recorded or launched, and `body` may not wait, copy to or from the host, or take owned memory.
    /// `RILLET_ERROR_UNSUPPORTED` means that this work cannot be recorded: run it directly.
    pub graph_record: unsafe extern "C" fn(
        context: *mut Context,
        body: unsafe extern "C" fn(user: *mut c_void, context: *mut Context) -> *mut Error,
        user: *mut c_void,
        graph: *mut *mut Graph,
    ) -> *mut Error,
    /// Runs a graph on the context that recorded it.
    pub graph_launch: unsafe extern "C" fn(context: *mut Context, graph: *mut Graph) -> *mut Error,
    pub graph_release: unsafe extern "C" fn(graph: *mut Graph),

    pub matmul: unsafe extern "C" fn(context: *mut Context, request: *const Matmul) -> *mut Error,
    pub convolve: unsafe extern "C" fn(context: *mut Context, request: *const Convolution) -> *mut Error,
    /// Runs the request on the backend that the user named, else on the one that scores it highest.
    pub attend: unsafe extern "C" fn(context: *mut Context, request: *const Attention) -> *mut Error,

    /// While a model loads, lets the core choose its layout or check the user's. With several ranks, a family that never
    /// calls it is refused.
    pub ranks_arrange: unsafe extern "C" fn(context: *mut Context, divisible: *const Divisible) -> *mut Error,
    pub ranks_layout: unsafe extern "C" fn(context: *mut Context, layout: *mut RanksLayout) -> *mut Error,
    /// Starts an all-gather of a dense tensor. Each member has filled a run of its first axis, and `runs` has their
    /// lengths. Call `ranks_finish` before the tensor is used or released.
    ///
    /// All the members make this call, `ranks_sum`, `ranks_lend`, `attend_split` and `kv_broadcast` in the same order, and a
    /// graph can hold them. They are not for loading, a job's thread, `read`, `describe`, or a decoder without `across_ranks`.
    pub ranks_gather: unsafe extern "C" fn(
        context: *mut Context,
        group: *const Group,
        whole: *const Tensor,
        runs: *const usize,
    ) -> *mut Error,
    /// Puts later work behind every all-gather that has been started.
    pub ranks_finish: unsafe extern "C" fn(context: *mut Context) -> *mut Error,
    /// An all-reduce: adds the members' dense `parts` to dense `out`, in f32 and in the members' order. `out` has their
    /// shape,
    /// and must be the same on all. With `runs` it is a reduce-scatter, and `out` is this member's run of their first axis.
    pub ranks_sum: unsafe extern "C" fn(
        context: *mut Context,
        group: *const Group,
        parts: *const Tensor,
        runs: *const usize,
        out: *const Tensor,
    ) -> *mut Error,
    /// On CUDA, calls `body` with the `ncclComm_t` of all the ranks and the `CUstream` that its work must go on, in order
    /// with the context's. The communicator does not block, so `body` makes one call or one group, and may leave it in
    /// progress. It must not use the context.
    pub ranks_lend: unsafe extern "C" fn(
        context: *mut Context,
        body: unsafe extern "C" fn(user: *mut c_void, communicator: *mut c_void, stream: *mut c_void) -> *mut Error,
        user: *mut c_void,
    ) -> *mut Error,
    /// As `attend`, with sequence parallelism: Ulysses and ring attention over sharded tokens.
    pub attend_split: unsafe extern "C" fn(
        context: *mut Context,
        request: *const Attention,
        splitting: *const Splitting,
    ) -> *mut Error,

    /// Makes an empty KV cache.
    pub kv_create: unsafe extern "C" fn(context: *mut Context, layout: *const KvLayout, kv: *mut *mut Kv) -> *mut Error,
    /// Makes a copy-on-write fork, which shares each row with `kv` until either reserves it. It waits for earlier writes.
    pub kv_fork: unsafe extern "C" fn(context: *mut Context, kv: *mut Kv, fork: *mut *mut Kv) -> *mut Error,
    /// Gives `kv` the rows of `saved`, a store among an object's state, and their number. The two must have one shape.
    pub kv_restore:
        unsafe extern "C" fn(context: *mut Context, kv: *mut Kv, saved: *const Kv, rows: *mut usize) -> *mut Error,
    /// Makes rows writable: missing ones are added as one extent of zeros, and shared ones are copied. Small extents
    /// may be joined. `generation` changes whenever rows move, which outdates graphs.
    pub kv_reserve:
        unsafe extern "C" fn(context: *mut Context, kv: *mut Kv, rows: Span, generation: *mut u64) -> *mut Error,
    /// Gives the places where reserved rows of a layer are kept, as dense `[rows, heads, head size]` memory of the
    /// context's type, so that kernels can write there directly. Both are NULL when the rows are not kept that way.
    pub kv_target: unsafe extern "C" fn(
        context: *mut Context,
        kv: *mut Kv,
        layer: usize,
        rows: Span,
        keys: *mut *mut c_void,
        values: *mut *mut c_void,
    ) -> *mut Error,
    pub kv_attend: unsafe extern "C" fn(context: *mut Context, request: *const KvAttention) -> *mut Error,
    /// Forgets the rows from this one on. It copies nothing, so rows reserved next are an extent of their own.
    pub kv_truncate: unsafe extern "C" fn(context: *mut Context, kv: *mut Kv, rows: usize) -> *mut Error,
    /// Copies rows of a layer to two `[rows, heads, head size]` tensors of floats. An approximate store may refuse.
    pub kv_read: unsafe extern "C" fn(
        context: *mut Context,
        kv: *mut Kv,
        layer: usize,
        rows: Span,
        keys: *const Tensor,
        values: *const Tensor,
    ) -> *mut Error,
    /// Copies the store of member `from` over those of the others, which have reserved the same rows in the same way.
    pub kv_broadcast:
        unsafe extern "C" fn(context: *mut Context, kv: *mut Kv, group: *const Group, from: usize) -> *mut Error,
    pub kv_release: unsafe extern "C" fn(kv: *mut Kv),
    /// Gives a fork of the longest prefix of these rows that the context's model has stored, and its length. The fork is
    /// NULL unless that is worth taking over the `held` rows, which the caller has already. With several ranks, all call it.
    pub prefix_find: unsafe extern "C" fn(
        context: *mut Context,
        labels: *const u64,
        count: usize,
        held: usize,
        fork: *mut *mut Kv,
        rows: *mut usize,
    ) -> *mut Error,
    /// Offers the first `count` rows of a store to the runtime's prefix cache. Each has a label, and the labels up to a row
    /// that is not `RILLET_LABEL_TIED` must decide the content of all those rows. It waits for earlier writes.
    pub prefix_store:
        unsafe extern "C" fn(context: *mut Context, labels: *const u64, count: usize, kv: *mut Kv) -> *mut Error,

    /// The path of a file in the folder, relative to it; NULL past the last one. They are sorted.
    pub source_file: unsafe extern "C" fn(source: *const Source, index: usize) -> *const c_char,
    /// Reads a small file. The bytes last as long as the source. `path` is looked up in the folder, and then taken as it
    /// stands; but a bare name is sought in the working directory only if an option has named a file there.
    pub source_read: unsafe extern "C" fn(
        source: *const Source,
        path: *const c_char,
        bytes: *mut *const u8,
        count: *mut usize,
    ) -> *mut Error,
    /// Opens safetensors, shards or their index, GGUF, or a `torch.save` archive, found as by `source_read`. Nothing in the
    /// file is run.
    pub weights_open:
        unsafe extern "C" fn(source: *const Source, path: *const c_char, weights: *mut *mut Weights) -> *mut Error,
    /// Describes a tensor until the file is released; NULL past the last one.
    pub weights_info: unsafe extern "C" fn(weights: *const Weights, index: usize) -> *const WeightInfo,
    /// A hash of every name and shape, and of a sample of every tensor. It is the same in every version. Files that differ may
    /// share it, so `weights_hash` decides whether two are the same.
    pub weights_digest: unsafe extern "C" fn(weights: *const Weights) -> u64,
    /// Gives read-only dense memory, its type, and the buffer that keeps it alive.
    pub weights_read: unsafe extern "C" fn(
        context: *mut Context,
        weights: *const Weights,
        request: *const WeightRequest,
        buffer: *mut *mut Buffer,
        data: *mut *mut c_void,
        dtype: *mut Dtype,
    ) -> *mut Error,
    /// While the model is being packed, stores `tensor` in place of the file's `name`; else it does nothing. The packed file
    /// lists it as `packed/FORM/NAME`, and still lists `name`, which can then not be read. A name may have several forms.
    pub weights_keep: unsafe extern "C" fn(
        context: *mut Context,
        weights: *const Weights,
        name: *const c_char,
        form: *const c_char,
        tensor: *const Tensor,
    ) -> *mut Error,
    pub weights_release: unsafe extern "C" fn(weights: *mut Weights),

    /// Reads the text of a `tokenizer.json`.
    pub tokenizer_create:
        unsafe extern "C" fn(json: *const u8, bytes: usize, tokenizer: *mut *mut Tokenizer) -> *mut Error,
    /// Writes up to `capacity` ids of UTF-8 text, adding no special token. `count` is how many there are in all.
    pub tokenizer_encode: unsafe extern "C" fn(
        tokenizer: *const Tokenizer,
        text: *const u8,
        text_bytes: usize,
        ids: *mut u32,
        capacity: usize,
        count: *mut usize,
    ) -> *mut Error,
    /// Writes up to `capacity` bytes of one token, which may be part of a character. An id with no token has none.
    pub tokenizer_decode: unsafe extern "C" fn(
        tokenizer: *const Tokenizer,
        id: u32,
        bytes: *mut u8,
        capacity: usize,
        count: *mut usize,
    ) -> *mut Error,
    pub tokenizer_release: unsafe extern "C" fn(tokenizer: *mut Tokenizer),

    /// Finds a table of later functions by its name, such as `rillet.memory/1`; NULL if this core lacks it. The table lasts until
    /// the process ends.
    pub extension: unsafe extern "C" fn(name: *const c_char) -> *const c_void,
}
