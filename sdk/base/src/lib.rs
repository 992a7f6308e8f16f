//! Rust forms of the ABI's errors, tensors, values and attention requests. The core and the SDK each link their own
//! copy; none of these types crosses the boundary.

mod access;
mod attention;
mod conventions;
mod dtype;
mod error;
pub mod ffi;
pub mod hadamard;
mod host_elements;
mod host_memory;
mod kernel;
mod lru;
pub mod math;
mod memory_limits;
mod paths;
mod releases;
mod shares;
mod tensor;
mod tensor_map;
mod text;
mod value;

pub use access::{Access, AccessGuard, AccessLock, HeldAccess, Permission};
pub use attention::{Attention, Extent, Packed};
pub use conventions::{MOST_PIXELS, packed_name, part_of, part_shape, same_shape, whole_rows};
pub use dtype::{Dtype, FP8_MAX, INT8_MAX, f32_to_fp8, fp8_scale, fp8_to_f32, read_floats, write_floats};
pub use error::{Error, ErrorKind, Result, catch_panic};
pub use host_memory::{
    available_host_memory, check_host_memory, try_collect, try_filled, try_to_vec, try_with_capacity,
};
pub use kernel::{Argument, Kernel};
pub use lru::Lru;
pub use paths::{long_path, real_path, with_slashes};
pub use releases::{Evidence, Release};
pub use rillet_abi::{Device, Group, Sequence, Span};
pub use shares::{Cut, Heads, Split, runs_of, share, shares};
pub use tensor::{HOST, MAX_RANK, Owner, Tensor};
pub use tensor_map::{TensorMap, TensorMaps};
pub use text::{MOST_TEXT_BYTES, decode_text, lines, nearest_name, read_text, read_text_from, unknown_name};
pub use value::{Handle, Map, Value};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks shared state that stays consistent through a panic: tables and free lists.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
