//! Errors, and the guard that keeps panics on our side.

use rillet_abi as abi;
use rillet_base::ffi::c_string;
use rillet_base::{Error, ErrorKind, Result, catch_panic};
use std::ffi::{CString, c_char};

struct OwnedError {
    kind: ErrorKind,
    message: CString,
}

pub fn give_error(error: Error) -> *mut abi::Error {
    Box::into_raw(Box::new(OwnedError { kind: error.kind, message: c_string(&error.message) })).cast()
}

/// # Safety
/// `error` is null or from `give_error`, and is not used again.
pub unsafe fn take_error(error: *mut abi::Error) -> Result<()> {
    if error.is_null() {
        return Ok(());
    }
    // SAFETY: the caller's promise.
    let error = unsafe { Box::from_raw(error.cast::<OwnedError>()) };
    Err(Error::new(error.kind, error.message.to_string_lossy()))
}

/// The body of a function of `rillet.h`.
pub fn guard(body: impl FnOnce() -> Result<()>) -> *mut abi::Error {
    report(|| super::calls::counted(body))
}

pub fn report(body: impl FnOnce() -> Result<()>) -> *mut abi::Error {
    catch_panic(body).map_or_else(give_error, |()| std::ptr::null_mut())
}

/// The guard of a function that cannot report.
pub fn quietly<T>(body: impl FnOnce() -> T) {
    let _ = catch_panic(|| Ok(body()));
}

/// A `RILLET_ERROR_*` value; 0 for NULL. Later versions may add codes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_error_code(error: *const abi::Error) -> i32 {
    // SAFETY: null or one of ours.
    unsafe { error.cast::<OwnedError>().as_ref() }.map_or(0, |error| error.kind as i32)
}

/// What went wrong, for people. It lasts as long as the error. Empty for NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_error_message(error: *const abi::Error) -> *const c_char {
    // SAFETY: null or one of ours.
    unsafe { error.cast::<OwnedError>().as_ref() }.map_or(c"".as_ptr(), |error| error.message.as_ptr())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_error_release(error: *mut abi::Error) {
    // SAFETY: null or one of ours, released once.
    let _ = unsafe { take_error(error) };
}
