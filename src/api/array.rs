use super::handle::{self, Array, Runtime};
use crate::ffi::error::guard;
use crate::objects;
use rillet_abi as abi;
use rillet_base::{Tensor, ffi};
use std::ffi::c_void;

/// Makes a dense copy of a tensor, such as one that a sampler or decoder has lent, for the caller to keep. A host tensor is
/// copied on the host. One on the runtime's device is copied there, in the order of the caller's stream and with no wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_array_create(
    runtime: *const Runtime,
    tensor: *const abi::Tensor,
    array: *mut *mut Array,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    unsafe {
        handle::create(array, || {
            objects::Array::copy_of(handle::object(runtime)?, &Tensor::from_abi(ffi::reference(tensor, "the tensor")?)?)
        })
    }
}

/// Gives the tensor, which lasts until the array is released. On a GPU, work that is then queued on `cuda_stream` waits for
/// the copy. That is any `CUstream` of the runtime's context, and NULL is the default stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_array_read(
    array: *const Array,
    cuda_stream: *mut c_void,
    tensor: *mut abi::Tensor,
) -> *mut abi::Error {
    // SAFETY: the caller keeps to the header.
    guard(|| unsafe {
        ffi::output(tensor, "the tensor")?.write(handle::object(array)?.read(cuda_stream as usize)?);
        Ok(())
    })
}

/// Device memory is freed behind the work of the caller's stream. If the array was read on any other stream, this waits
/// for the whole device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_array_release(array: *mut Array) {
    // SAFETY: the caller keeps to the header.
    unsafe { handle::release(array) }
}
