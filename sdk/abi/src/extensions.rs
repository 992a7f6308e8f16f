//! The host functions that came after the first release. Each group is a table with a name, which `Host::extension` finds. A table
//! is frozen: later functions get a new name, so a plugin needs only a core that has the tables that it uses.

use crate::{Context, Dtype, Error, KvLayout, Parked, Source, Tensor, Tokenizer, Weights};
use core::ffi::{c_char, c_void};

/// Work is queued on a stream and runs later, as on CUDA. Without this bit, a call's work is done when it returns.
pub const CAPABILITY_ASYNC_QUEUE: u64 = 1;
/// Device memory is host memory, which a plugin may read and write directly.
pub const CAPABILITY_HOST_MEMORY: u64 = 2;
/// `graph_record` can record CUDA graphs, unless the user has turned them off.
pub const CAPABILITY_GRAPHS: u64 = 4;
/// Kernels may use warpgroup matrix instructions (`wgmma`) and the tensor memory accelerator (TMA), as on Hopper.
pub const CAPABILITY_WGMMA: u64 = 8;
/// `convolve` takes FP8 inputs. The CPU emulates them.
pub const CAPABILITY_FP8_CONVOLUTION: u64 = 16;
/// `matmul` runs FP8 inputs on tensor cores. Without this bit it still takes them, and is no faster for it.
pub const CAPABILITY_FP8_TENSOR_CORES: u64 = 32;
/// `convolve` takes `winograd` and `accumulate`.
pub const CAPABILITY_WINOGRAD: u64 = 64;
/// `matmul` reads and writes INT8 groups within its own kernel. Without this bit it still takes them, slowly.
pub const CAPABILITY_INT8_GROUPS: u64 = 128;

/// The host extension `rillet.device/1`.
#[repr(C)]
pub struct DeviceExtension {
    /// The `RILLET_CAPABILITY_*` bits of the context's device.
    pub capabilities: unsafe extern "C" fn(context: *mut Context) -> u64,
}

/// The large linear layers run on rotated INT8 weights and inputs.
pub const INT8_LINEARS: u32 = 1;
/// A text encoder's weights are rotated INT8, and its activations stay as they are.
pub const INT8_TEXT_ENCODER: u32 = 2;
/// A decoder's large convolutions run on rotated INT8 weights and inputs.
pub const INT8_CONVOLUTIONS: u32 = 4;
/// Attention may run in 8 bits. `RILLET_FP8_ATTENTION` is then set too, since both precisions have the same 8-bit attention.
pub const INT8_ATTENTION: u32 = 8;

/// The host extension `rillet.precision/1`: what the user asks of quantisation, beyond the context's `fp8_parts`.
#[repr(C)]
pub struct PrecisionExtension {
    /// The `RILLET_INT8_*` bits of the parts that the user wants in INT8.
    pub int8_parts: unsafe extern "C" fn(context: *mut Context) -> u32,
    /// 1 if the option `bf16_layers` names this module, such as `blocks.0.ffn.2`. Ask for every layer that you could quantise while
    /// the model loads, since a pattern that matches none gets a warning.
    pub keeps_layer: unsafe extern "C" fn(context: *mut Context, module: *const c_char) -> u32,
    /// 1 under the option `compare_layers`. Each quantised layer should then also run unquantised, report the difference, and pass
    /// on the unquantised result.
    pub compares_layers: unsafe extern "C" fn(context: *mut Context) -> u32,
    /// Adds to a module's sums of squares: of its error, and of its unquantised output.
    pub layer_error_add: unsafe extern "C" fn(context: *mut Context, module: *const c_char, error: f64, output: f64),
}

/// The host extension `rillet.files/1`.
#[repr(C)]
pub struct FilesExtension {
    /// Keeps a source valid, even after its model is released, until a matching `source_release`.
    pub source_retain: unsafe extern "C" fn(source: *const Source),
    pub source_release: unsafe extern "C" fn(source: *mut Source),
    /// The absolute path at which `source_read` seeks `path`; for an empty `path`, the folder's. A link to a file is not
    /// followed. The string lasts as long as the source.
    pub source_full_path: unsafe extern "C" fn(source: *const Source, path: *const c_char) -> *const c_char,
    /// 1 for a packed model.
    pub source_is_packed: unsafe extern "C" fn(source: *const Source) -> u32,
    /// An entry of a safetensors header's `__metadata__`, until the file is released; NULL if there is none. The core adds
    /// `rillet_packed` to a packed model's files: `with header`, or `without header` if the pack did not keep that. To a file
    /// of the caller's that a packed model has a copy of, it adds `rillet_packed_as`: the path of that copy.
    pub weights_metadata: unsafe extern "C" fn(weights: *const Weights, key: *const c_char) -> *const c_char,
}

/// The host extension `rillet.identity/1`: hashes that tell one model from another.
#[repr(C)]
pub struct IdentityExtension {
    /// The number that stands for this open file in a description's `contents`.
    pub weights_number: unsafe extern "C" fn(weights: *const Weights) -> u64,
    /// Writes 16 bytes: a hash of a tensor's type, shape and every byte; or with a NULL `name`, of all the tensors and their
    /// names. It reads what has not been read, and fails if the file has been written to since it was opened.
    pub weights_hash: unsafe extern "C" fn(
        context: *mut Context,
        weights: *const Weights,
        name: *const c_char,
        hash: *mut u8,
    ) -> *mut Error,
    /// Writes 16 bytes that tell the context's model from any other, on every machine and in every version. The first call may
    /// read weight files. Do not call it from `load` or `derive`.
    pub model_identity: unsafe extern "C" fn(context: *mut Context, hash: *mut u8) -> *mut Error,
}

/// The host extension `rillet.tokenizer/1`.
#[repr(C)]
pub struct TokenizerExtension {
    /// As `tokenizer_encode`, for a user's text: the name of a special or added token, such as `</s>`, is ordinary characters.
    pub tokenizer_encode_plain: unsafe extern "C" fn(
        tokenizer: *const Tokenizer,
        text: *const u8,
        text_bytes: usize,
        ids: *mut u32,
        capacity: usize,
        count: *mut usize,
    ) -> *mut Error,
}

/// The host extension `rillet.kv/1`.
#[repr(C)]
pub struct KvExtension {
    /// The bytes that a KV cache of this layout takes on this rank, once it has reserved `rows` tokens. It allocates nothing.
    pub kv_bytes: unsafe extern "C" fn(
        context: *mut Context,
        layout: *const KvLayout,
        rows: usize,
        bytes: *mut usize,
    ) -> *mut Error,
}

/// The host extension `rillet.offload/1`.
#[repr(C)]
pub struct OffloadExtension {
    /// Says that these offloaded weights will not be fetched soon. Until they are, their copy on the device gives way to others.
    pub parked_mark_idle: unsafe extern "C" fn(parked: *const Parked) -> *mut Error,
    /// As `parked_create`, for weights that the plugin can read again from the model's files. Unless the host has memory to spare
    /// for them, the core stores them nowhere. `parked_fetch` then gives a null `buffer` whenever the device has no copy.
    pub parked_create_reloadable:
        unsafe extern "C" fn(context: *mut Context, tensor: *const Tensor, parked: *mut *mut Parked) -> *mut Error,
    /// After such a fetch, offers the weights that the plugin has read again: `count` dense tensors, each with its offset in the
    /// offloaded bytes. The device keeps a copy if it has room.
    pub parked_offer: unsafe extern "C" fn(
        context: *mut Context,
        parked: *const Parked,
        parts: *const Tensor,
        offsets: *const usize,
        count: usize,
    ) -> *mut Error,
}

/// The device memory that one way of running a request takes at its peak.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct MemoryDemand {
    /// Bytes that the model's requests share, such as weights. The largest among its live reservations counts.
    pub shared_bytes: usize,
    /// Bytes that are this request's alone, such as its KV cache and activations. These add up.
    pub request_bytes: usize,
}

/// The device memory that a model may plan for. It includes what the model holds already, and what the core can reclaim.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct MemoryRoom {
    /// The bytes that the device and the budget leave, after the allocations of other models.
    pub limit_bytes: usize,
    /// The part of that which neither another model nor another request of this one has reserved.
    pub unreserved_bytes: usize,
    /// The bytes of that which a plan should leave to the driver, its libraries and the gaps in its memory pools.
    pub headroom_bytes: usize,
}

/// Memory that plans leave to one request. It allocates nothing, and makes no allocation fail.
pub struct Reservation {
    _opaque: [u8; 0],
}

/// Weights that a plugin can load again, so that the core may unload them when an allocation would fail. The core calls these
/// entries on any thread, from within any call that allocates or plans. They must not block, and may only release buffers.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Reclaimable {
    pub user: *mut c_void,
    /// The bytes that `detach` would now give up.
    pub idle_bytes: unsafe extern "C" fn(user: *mut c_void) -> usize,
    /// Takes the weights away from their model and returns them, or returns NULL if they are in use or not loaded.
    pub detach: unsafe extern "C" fn(user: *mut c_void) -> *mut c_void,
    /// Frees what `detach` returned. The core has waited for the work that was queued on the device.
    pub dispose: unsafe extern "C" fn(detached: *mut c_void),
}

/// A `rillet_reclaimable` that the core knows of.
pub struct Registration {
    _opaque: [u8; 0],
}

/// The host extension `rillet.memory/1`: planning device memory together with the runtime's other models. A derived model counts
/// as its parent.
#[repr(C)]
pub struct MemoryExtension {
    pub memory_room: unsafe extern "C" fn(context: *mut Context, room: *mut MemoryRoom) -> *mut Error,
    /// Reserves the first of `count` demands that fits in the unreserved room less the headroom, or else the last, in one
    /// atomic step. It gives that demand's index, and the room as it was before. With the runtime option
    /// `strict_memory_plan`, it gives `RILLET_ERROR_FULL` on every rank if no demand fits on one of them.
    pub memory_reserve: unsafe extern "C" fn(
        context: *mut Context,
        demands: *const MemoryDemand,
        count: usize,
        chosen: *mut usize,
        room: *mut MemoryRoom,
        reservation: *mut *mut Reservation,
    ) -> *mut Error,
    pub reservation_release: unsafe extern "C" fn(reservation: *mut Reservation),
    /// Registers weights of the context's model. The struct is copied.
    pub reclaimable_register: unsafe extern "C" fn(
        context: *mut Context,
        reclaimable: *const Reclaimable,
        registration: *mut *mut Registration,
    ) -> *mut Error,
    /// Waits for any of the entries that is running. None is called afterwards.
    pub registration_release: unsafe extern "C" fn(registration: *mut Registration),
    /// The type that `weights_read` gives a tensor when the request names none, which decides the memory that it takes.
    /// `has_adapters` is 1 if LoRAs will be merged into it. It reads nothing.
    pub weights_loaded_dtype: unsafe extern "C" fn(
        context: *mut Context,
        weights: *const Weights,
        name: *const c_char,
        has_adapters: u32,
        dtype: *mut Dtype,
    ) -> *mut Error,
}
