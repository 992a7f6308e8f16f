//! Checked readings of what C hands over.

use crate::{Result, ensure, error};
use std::ffi::{CStr, CString, c_char};
use std::mem::MaybeUninit;

/// # Safety
/// `pointer` is null, or a NUL-terminated string that lasts for `'a`.
pub unsafe fn text<'a>(pointer: *const c_char, what: &str) -> Result<&'a str> {
    ensure!(!pointer.is_null(), InvalidArgument, "{what} is NULL");
    // SAFETY: not null, so a string by the caller's promise.
    unsafe { CStr::from_ptr(pointer) }.to_str().map_err(|_| error!(InvalidArgument, "{what} is not UTF-8"))
}

/// # Safety
/// `pointer` is null, or points to `count` values that last for `'a`.
pub unsafe fn slice<'a, T>(pointer: *const T, count: usize, what: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    ensure!(!pointer.is_null(), InvalidArgument, "{what} is NULL");
    // SAFETY: not null, so `count` values by the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(pointer, count) })
}

/// # Safety
/// `pointer` is null, or valid for `'a`.
pub unsafe fn reference<'a, T>(pointer: *const T, what: &str) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_ref() }.ok_or_else(|| error!(InvalidArgument, "{what} is NULL"))
}

/// The place of an output, checked before any work is done.
///
/// # Safety
/// `pointer` is null, or writable for `'a`.
pub unsafe fn output<'a, T>(pointer: *mut T, what: &str) -> Result<&'a mut MaybeUninit<T>> {
    // SAFETY: the caller's promise; `MaybeUninit` has the layout of `T`.
    unsafe { pointer.cast::<MaybeUninit<T>>().as_mut() }.ok_or_else(|| error!(InvalidArgument, "{what} is NULL"))
}

/// Reads a struct that starts with its size. A longer one comes from a later header, and its tail is left unused: right
/// for tables of optional entries, and for outputs.
///
/// # Safety
/// `T` starts with a `usize`, and `pointer` is null or points to as many bytes as that field says.
pub unsafe fn growable<T: Copy>(pointer: *const T, what: &str) -> Result<T> {
    const IMPLAUSIBLE: usize = 4096;
    // SAFETY: the caller's promise.
    let (size, known) = (*unsafe { reference(pointer.cast::<usize>(), what) }?, size_of::<T>());
    ensure!((known..IMPLAUSIBLE).contains(&size), InvalidArgument, "the size of {what} is {size}; set it to {known}");
    // SAFETY: it holds a whole `T`.
    Ok(unsafe { pointer.read() })
}

/// As [`growable`], for a request: a tail that asks for anything is refused.
///
/// # Safety
/// As for [`growable`].
pub unsafe fn sized<T: Copy>(pointer: *const T, what: &str) -> Result<T> {
    // SAFETY: the caller's promise, and `growable` has checked that the size covers a `T`.
    let (known, tail) = unsafe {
        let known = growable(pointer, what)?;
        (known, std::slice::from_raw_parts(pointer.add(1).cast::<u8>(), *pointer.cast::<usize>() - size_of::<T>()))
    };
    ensure!(tail.iter().all(|byte| *byte == 0), Unsupported, "{what} sets fields that this version does not know");
    Ok(known)
}

/// Text for C. A NUL within it is spelled out, so that nothing after it is lost.
pub fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).unwrap_or_default()
}

/// Declares a struct of a C library's functions, with `resolve` to fill it from a symbol lookup.
#[macro_export]
macro_rules! function_table {
    ($visibility:vis struct $table:ident { $(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)* }) => {
        #[allow(non_snake_case)]
        #[derive(Clone, Copy)]
        $visibility struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl $table {
            /// # Safety
            /// `find` gives the address of the function of that name, in a library that is never unloaded.
            pub unsafe fn resolve(find: impl Fn(&str) -> $crate::Result<*mut std::ffi::c_void>) -> $crate::Result<Self> {
                Ok(Self {$(
                    // SAFETY: the caller's promise, and the declaration matches the library's header.
                    $name: unsafe {
                        std::mem::transmute::<*mut std::ffi::c_void, unsafe extern "C" fn($($argument),*) $(-> $result)?>(
                            find(stringify!($name))?,
                        )
                    },
                )*})
            }
        }
    };
}
