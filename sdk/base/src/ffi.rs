//! Checked readings of what C hands over.

use crate::{Result, ensure, error};
use rillet_abi::Growable;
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

/// Reads a struct that starts with its size. A shorter one comes from an earlier header, and the fields that it lacks are zero.
/// A longer one comes from a later header, and its tail is left unused: right for tables of optional entries, and for outputs.
///
/// # Safety
/// `pointer` is null, or points to as many bytes as its first field says.
pub unsafe fn growable<T: Growable>(pointer: *const T, what: &str) -> Result<T> {
    const IMPLAUSIBLE: usize = 4096;
    // SAFETY: the caller's promise.
    let (size, known) = (*unsafe { reference(pointer.cast::<usize>(), what) }?, size_of::<T>());
    let plausible = (T::FIRST_SIZE..IMPLAUSIBLE).contains(&size) && size.is_multiple_of(align_of::<T>());
    ensure!(plausible, InvalidArgument, "the size of {what} is {size}; set it to {known}");
    let mut value = MaybeUninit::<T>::zeroed();
    // SAFETY: both have these bytes, and zeros stand for the rest.
    unsafe {
        pointer.cast::<u8>().copy_to_nonoverlapping(value.as_mut_ptr().cast(), size.min(known));
        Ok(value.assume_init())
    }
}

/// As [`growable`], for a request: a tail that asks for anything is refused.
///
/// # Safety
/// As for [`growable`].
pub unsafe fn sized<T: Growable>(pointer: *const T, what: &str) -> Result<T> {
    // SAFETY: the caller's promise, and `growable` has checked the pointer and the size.
    let (known, tail) = unsafe {
        let (known, size) = (growable(pointer, what)?, *pointer.cast::<usize>());
        let start = size.min(size_of::<T>());
        (known, std::slice::from_raw_parts(pointer.cast::<u8>().add(start), size - start))
    };
    ensure!(tail.iter().all(|byte| *byte == 0), Unsupported, "{what} sets fields that this version does not know");
    Ok(known)
}

/// Fills as much of the caller's struct as both sides know, and leaves its size.
///
/// # Safety
/// [`growable`] has accepted `pointer`, and it is writable.
pub unsafe fn write_back<T: Growable>(pointer: *mut T, value: &T) {
    const START: usize = size_of::<usize>();
    // SAFETY: the caller's promise; both have these bytes.
    unsafe {
        let end = size_of::<T>().min(*pointer.cast::<usize>());
        std::ptr::from_ref(value).cast::<u8>().add(START).copy_to(pointer.cast::<u8>().add(START), end - START);
    }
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    /// Its first release ended with `old`.
    #[repr(C)]
    #[derive(Clone, Copy, Debug, PartialEq)]
    struct Grown {
        size: usize,
        old: usize,
        new: usize,
    }

    // SAFETY: it starts with its size, and has only numbers.
    unsafe impl Growable for Grown {
        const FIRST_SIZE: usize = 16;
    }

    #[test]
    fn a_struct_of_any_release_is_read_and_written_within_its_size() {
        let exchange = |mut words: [usize; 4]| {
            let pointer = words.as_mut_ptr().cast::<Grown>();
            // SAFETY: no size below is more than that of `words`.
            unsafe {
                let read = sized(pointer, "it").map_err(|error| error.kind)?;
                write_back(pointer, &Grown { size: 24, old: 8, new: 9 });
                Ok(([read.old, read.new], words))
            }
        };
        assert_eq!(exchange([16, 1, 2, 3]), Ok(([1, 0], [16, 8, 2, 3])));
        assert_eq!(exchange([24, 1, 2, 3]), Ok(([1, 2], [24, 8, 9, 3])));
        assert_eq!(exchange([32, 1, 2, 0]), Ok(([1, 2], [32, 8, 9, 0])));
        assert_eq!(exchange([32, 1, 2, 3]), Err(ErrorKind::Unsupported));
        assert_eq!(exchange([8, 1, 2, 3]), Err(ErrorKind::InvalidArgument));
        assert_eq!(exchange([20, 1, 2, 3]), Err(ErrorKind::InvalidArgument));
    }
}
