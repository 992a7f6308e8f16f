//! Errors, and the guard that keeps panics on our side.

use rillet_abi as abi;
use rillet_base::ffi::c_string;
use rillet_base::{Error, ErrorKind, Result, catch_panic};
use std::ffi::{CStr, CString, c_char};

const TAG: u64 = u64::from_le_bytes(*b"rillet:e");
const NOT_AN_ERROR: &CStr = c"the handle is not a rillet_error";

#[repr(C)]
struct OwnedError {
    /// Every handle starts with a tag that proves its type.
    tag: u64,
    kind: ErrorKind,
    message: CString,
}

pub fn give_error(error: Error) -> *mut abi::Error {
    Box::into_raw(Box::new(OwnedError { tag: TAG, kind: error.kind, message: c_string(&error.message) })).cast()
}

/// # Safety
/// `error` is null or a handle of any kind that lives for `'a`.
unsafe fn read<'a>(error: *const abi::Error) -> Option<(ErrorKind, &'a CStr)> {
    // SAFETY: every handle starts with its tag, which proves the type.
    unsafe {
        if *error.cast::<u64>().as_ref()? != TAG {
            return Some((ErrorKind::InvalidArgument, NOT_AN_ERROR));
        }
        let OwnedError { kind, message, .. } = &*error.cast();
        Some((*kind, message))
    }
}

/// # Safety
/// `error` is null or a live handle. An error is not used again.
pub unsafe fn take_error(error: *mut abi::Error) -> Result<()> {
    // SAFETY: the caller's promise; one with this tag is from `give_error`.
    unsafe {
        let Some(taken) = read(error).map(|(kind, text)| Error::new(kind, text.to_string_lossy())) else {
            return Ok(());
        };
        if *error.cast::<u64>() == TAG {
            drop(Box::from_raw(error.cast::<OwnedError>()));
        }
        Err(taken)
    }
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
    unsafe { read(error) }.map_or(0, |(kind, _)| kind as i32)
}

/// A message for people, which lasts as long as the error. Empty for NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_error_message(error: *const abi::Error) -> *const c_char {
    // SAFETY: null or one of ours.
    unsafe { read(error) }.map_or(c"", |(_, message)| message).as_ptr()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rillet_error_release(error: *mut abi::Error) {
    // SAFETY: null or one of ours, released once.
    let _ = unsafe { take_error(error) };
}
