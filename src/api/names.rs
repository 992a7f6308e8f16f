//! Paths, and the names of tasks and outputs. They are copied into errors, so their length has a limit.

use rillet_base::{Result, ensure, ffi};
use std::ffi::c_char;

/// Linux opens no longer path.
const MOST_BYTES: usize = 4096;

/// # Safety
/// As for [`ffi::text`].
pub unsafe fn short_text<'a>(pointer: *const c_char, what: &str) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    let text = unsafe { ffi::text(pointer, what) }?;
    ensure!(text.len() <= MOST_BYTES, InvalidArgument, "{what} has {} bytes; the most is {MOST_BYTES}", text.len());
    Ok(text)
}
