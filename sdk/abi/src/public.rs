//! Types that callers of `rillet.h` see.

use core::ffi::{c_char, c_void};

/// An argument, option or input is wrong. Nothing was changed.
pub const ERROR_INVALID_ARGUMENT: i32 = 1;
/// A file, library, device or plugin does not exist, or a getter's name is not among the options. An unknown option,
/// task or output is an invalid argument.
pub const ERROR_NOT_FOUND: i32 = 2;
/// A file is damaged, or does not hold what the model needs.
pub const ERROR_BAD_FILE: i32 = 3;
/// The request is valid, but this family, device or version cannot do it.
pub const ERROR_UNSUPPORTED: i32 = 4;
/// The device, the host or the runtime's budget has too little memory.
pub const ERROR_OUT_OF_MEMORY: i32 = 5;
/// The CUDA driver or one of its libraries failed.
pub const ERROR_DEVICE: i32 = 6;
/// A result held NaN or an infinity.
pub const ERROR_NOT_FINITE: i32 = 7;
/// The call was cancelled. It can be made again, unless its function says otherwise.
pub const ERROR_CANCELLED: i32 = 8;
/// The object cannot do this now: it has finished or failed, or has not come so far.
pub const ERROR_STATE: i32 = 9;
/// A fault in rillet or in a plugin.
pub const ERROR_INTERNAL: i32 = 10;
/// A rank has failed, left or not answered in time. The runtime can only be released.
pub const ERROR_RANKS: i32 = 11;
/// Another thread is using the object. The call can be made again.
pub const ERROR_BUSY: i32 = 12;
/// The object's queue is full, or with `strict_memory_plan` the memory is. The call can be made again once there is room.
pub const ERROR_FULL: i32 = 13;
/// The system could not read or write a file: a permission is missing, say, or the disk is full.
pub const ERROR_IO: i32 = 14;

/// The room for the text that `rillet_ranks_id` writes, with its NUL.
pub const RANKS_ID_BYTES: usize = 257;

/// Something was ignored or changed, and the user should know.
pub const LOG_WARNING: i32 = 1;
/// A choice that the library made.
pub const LOG_INFO: i32 = 2;
/// Detail for diagnosis.
pub const LOG_DEBUG: i32 = 3;

/// For `rillet_sampler_read`: wherever the output is.
pub const DEVICE_ANY: i32 = -1;
/// Host memory (DLPack's `kDLCPU`).
pub const DEVICE_CPU: i32 = 1;
/// CUDA device memory (`kDLCUDA`).
pub const DEVICE_CUDA: i32 = 2;

/// Signed integers of 32 or 64 bits (`kDLInt`).
pub const DTYPE_INT: u8 = 0;
/// Unsigned integers of 8 bits (`kDLUInt`).
pub const DTYPE_UINT: u8 = 1;
/// IEEE floats of 16, 32 or 64 bits (`kDLFloat`).
pub const DTYPE_FLOAT: u8 = 2;
/// bfloat16 (`kDLBfloat`).
pub const DTYPE_BFLOAT: u8 = 4;
/// FP8 with four exponent bits (`kDLFloat8_e4m3fn`).
pub const DTYPE_FLOAT8_E4M3: u8 = 10;

/// Three bytes a pixel: red, green, blue.
pub const FORMAT_RGB8: u32 = 0;
/// Four bytes a pixel: red, green, blue, 255.
pub const FORMAT_RGBA8: u32 = 1;
/// Four bytes a pixel: blue, green, red, 255.
pub const FORMAT_BGRA8: u32 = 2;
/// Three floats a pixel, in [-1, 1]: red, green, blue.
pub const FORMAT_RGB32F: u32 = 3;

/// A code and a message. Whoever receives one releases it.
pub struct Error {
    _opaque: [u8; 0],
}

/// Where memory lives. Same layout as `DLDevice`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Device {
    /// A `RILLET_DEVICE_*` value.
    pub kind: i32,
    /// The CUDA device's index; 0 for the host.
    pub index: i32,
}

/// An element type. Same layout as `DLDataType`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Dtype {
    /// A `RILLET_DTYPE_*` value.
    pub code: u8,
    pub bits: u8,
    /// Always 1.
    pub lanes: u16,
}

/// A view of memory that it does not own. Same layout as `DLTensor`, with at most 8 dimensions.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Tensor {
    pub data: *mut c_void,
    pub device: Device,
    pub ndim: i32,
    pub dtype: Dtype,
    pub shape: *const i64,
    /// In elements. NULL means dense and row-major.
    pub strides: *const i64,
    pub byte_offset: u64,
}

/// The outcome of one step.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Step {
    /// The caller sets this to `sizeof(rillet_step)`.
    pub size: usize,
    /// The name of the output that became ready, or NULL. It stays valid until the process ends.
    pub ready: *const c_char,
    /// The index of the first ready item (a latent frame, a token), counted from the start of the request.
    pub first: i64,
    /// How many items became ready.
    pub count: i64,
    /// Steps still to take before the next output is ready; 0 only when the request has finished.
    pub steps_left: i32,
    /// 1 when the request has finished.
    pub done: i32,
}

/// Frames taken from a decoder. Zero it, set `size` and any of the fields up to `capacity`; the decoder fills the
/// rest, and leaves those as they are.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Frames {
    /// `sizeof(rillet_frames)`.
    pub size: usize,
    /// A `RILLET_FORMAT_*` value.
    pub format: u32,
    /// `RILLET_DEVICE_CUDA` for device memory; 0 or `RILLET_DEVICE_CPU` for host memory.
    pub device: i32,
    /// The caller's buffer. With NULL the decoder lends its own, densely packed, until the next take.
    pub buffer: *mut c_void,
    /// Bytes in `buffer`.
    pub buffer_size: usize,
    /// Bytes from one row of `buffer` to the next; 0 means dense.
    pub buffer_row_pitch: usize,
    /// The most frames to take; 0 means no limit. No more are taken than fit in `buffer`.
    pub capacity: i64,
    /// The first frame.
    pub data: *mut c_void,
    /// Bytes from one row to the next. Frames are `height * row_pitch` bytes apart.
    pub row_pitch: usize,
    pub width: i32,
    pub height: i32,
    /// The index of the first frame, counted from the start of the video.
    pub first: i64,
    /// Frames taken; 0 when none was waiting.
    pub count: i64,
}

/// Frames given to an encoder or a player.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Pixels {
    /// `sizeof(rillet_pixels)`.
    pub size: usize,
    /// A `RILLET_FORMAT_*` value. A fourth byte is ignored, and floats are clamped to [-1, 1].
    pub format: u32,
    /// `RILLET_DEVICE_CUDA` for device memory; 0 or `RILLET_DEVICE_CPU` for host memory.
    pub device: i32,
    /// The first frame.
    pub data: *const c_void,
    /// Bytes from one row to the next; 0 means dense. Frames are `height * row_pitch` bytes apart.
    pub row_pitch: usize,
    /// From 1 to 16,384.
    pub width: i32,
    /// From 1 to 16,384.
    pub height: i32,
    /// The number of frames, at least 1.
    pub count: i64,
}

/// The frame that a player has on show, and its counters. Times are in seconds since the player was made.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct PlayerFrame {
    /// The caller sets this to `sizeof(rillet_player_frame)`.
    pub size: usize,
    /// 1 when this take gave a new frame. With 0, the frame is that of the last take.
    pub is_new: i32,
    /// 1 when the video has ended, and this is its last frame.
    pub done: i32,
    /// The pixels in the player's `format`, lent until a take gives a new frame; NULL before the first. With the option
    /// `frames_on_device` they are device memory, for work that is queued on the caller's stream until then.
    pub data: *const c_void,
    /// Bytes from one row to the next.
    pub row_pitch: usize,
    pub width: i32,
    pub height: i32,
    /// The frame's number in the video; -1 before the first.
    pub index: i64,
    /// The number of the latest `rillet_player_steer` that the frame was made after; 0 for none.
    pub change: i64,
    /// The number of the input frame that it was made from, counting the dropped ones; -1 for none.
    pub input_index: i64,
    /// When that input frame was given.
    pub input_time: f64,
    /// When the frame had been decoded.
    pub ready_time: f64,
    /// When it was due.
    pub time: f64,
    /// The time of this take.
    pub now: f64,
    /// When the next frame is due; -1 while it is not ready.
    pub next_time: f64,
    /// Frames that were not ready when they were due. Each has delayed all later ones.
    pub late_frames: i64,
    /// Frames that were never taken, since a later one was due.
    pub dropped_frames: i64,
    /// Input frames that were never used, since they came faster than the stream took them.
    pub dropped_inputs: i64,
}

/// Where saved state goes, or comes from: a file, or else the caller's buffer.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Storage {
    /// `sizeof(rillet_storage)`.
    pub size: usize,
    /// A save replaces this file whole, or not at all.
    pub path: *const c_char,
    /// Host memory. A save with neither this nor a path only sets `used`.
    pub buffer: *mut c_void,
    /// Bytes in `buffer`. A load ignores any that follow the state.
    pub buffer_size: usize,
    /// A save sets it to the bytes that the state takes.
    pub used: usize,
}

/// A runtime's callbacks. Either may be NULL. They run only during a call on the runtime or one of its objects, on the
/// thread that made that call, so several may run at once if several threads call. What the library's own threads report
/// is passed on by the call that waits for their work.
///
/// Callbacks may use options and errors, cancel, and release a handle, which then goes once
/// no call is running. Any other call from them gets `RILLET_ERROR_STATE`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Callbacks {
    /// `sizeof(rillet_callbacks)`.
    pub size: usize,
    pub user: *mut c_void,
    /// `level` is a `RILLET_LOG_*` value. The runtime's option `log_level` leaves out the more detailed ones.
    pub log: Option<unsafe extern "C" fn(user: *mut c_void, level: i32, message: *const c_char)>,
    /// Reports slow work such as loading. A result other than 0 cancels the call.
    pub progress: Option<unsafe extern "C" fn(user: *mut c_void, stage: *const c_char, done: u64, total: u64) -> i32>,
}
