//! Opaque handles. Each carries a tag, so that one of the wrong kind is an error.

use super::options::Values;
use crate::ffi::calls;
use crate::ffi::error::{guard, quietly};
use crate::{objects, platform, player};
use rillet_base::{Result, ensure, ffi};
use std::sync::Arc;

/// Named, typed values: the options of a call, or its results. One thread may change it, or any number read it.
pub struct Options {
    _opaque: [u8; 0],
}

/// Plugins and one device. Any thread may use it.
pub struct Runtime {
    _opaque: [u8; 0],
}

/// Weights that never change. Any thread may use it.
pub struct Model {
    _opaque: [u8; 0],
}

/// The keys, values and position of one context. One thread at a time may use it, but any number may give it as an option.
pub struct Cache {
    _opaque: [u8; 0],
}

/// One request in flight. One thread at a time may use it, but any may cancel it.
pub struct Sampler {
    _opaque: [u8; 0],
}

/// A streaming decoder of latents. One thread at a time may use it, but any may cancel it.
pub struct Decoder {
    _opaque: [u8; 0],
}

/// A streaming encoder of frames. One thread at a time may use it, but any may cancel it.
pub struct Encoder {
    _opaque: [u8; 0],
}

/// A stream that plays on a thread of the library's. Any number of threads may use it at once.
pub struct Player {
    _opaque: [u8; 0],
}

/// A tensor that owns its memory, and never changes. Any thread may use it.
pub struct Array {
    _opaque: [u8; 0],
}

pub trait Handle {
    type Object: Send + 'static;
    const NAME: &'static str;
    const TAG: u64;
}

macro_rules! handles {
    ($($handle:ident: $object:ty, $name:literal, $tag:literal;)*) => {$(
        impl Handle for $handle {
            type Object = $object;
            const NAME: &'static str = $name;
            const TAG: u64 = u64::from_le_bytes(*$tag);
        }
    )*};
}

handles! {
    Options: Values, "rillet_options", b"rillet:o";
    Runtime: Arc<objects::Runtime>, "rillet_runtime", b"rillet:r";
    Model: Arc<objects::Model>, "rillet_model", b"rillet:m";
    Cache: Arc<objects::Cache>, "rillet_cache", b"rillet:c";
    Sampler: objects::Sampler, "rillet_sampler", b"rillet:s";
    Decoder: objects::Decoder, "rillet_decoder", b"rillet:d";
    Encoder: objects::Encoder, "rillet_encoder", b"rillet:n";
    Player: player::Player, "rillet_player", b"rillet:p";
    Array: objects::Array, "rillet_array", b"rillet:a";
}

#[repr(C)]
struct Tagged<T> {
    tag: u64,
    /// The process's, when it was made.
    forks: u64,
    object: T,
}

/// # Safety
/// `handle` is null or a live handle of any kind.
unsafe fn checked<H: Handle>(handle: *const H) -> Result<*mut Tagged<H::Object>> {
    // SAFETY: every handle starts with its tag.
    let tag = *unsafe { ffi::reference(handle.cast::<u64>(), H::NAME) }?;
    ensure!(tag == H::TAG, InvalidArgument, "the handle is not a {}", H::NAME);
    Ok(handle.cast_mut().cast())
}

/// # Safety
/// `handle` is null or a handle of any kind that lives for `'a`.
pub unsafe fn object<'a, H: Handle>(handle: *const H) -> Result<&'a H::Object> {
    // SAFETY: the tag proves the type.
    let Tagged { forks, object, .. } = unsafe { &*checked(handle)? };
    if H::TAG != Options::TAG {
        calls::forbid_callback()?;
        ensure!(
            *forks == platform::forks(),
            State,
            "this {} was made before fork(), and its threads and device stayed in the parent; make a new runtime",
            H::NAME
        );
    }
    Ok(object)
}

/// As `object`, for a use that is safe even in a callback or after a fork.
///
/// # Safety
/// As for `object`.
pub unsafe fn object_anywhere<'a, H: Handle>(handle: *const H) -> Result<&'a H::Object> {
    // SAFETY: the tag proves the type.
    Ok(unsafe { &(*checked(handle)?).object })
}

/// # Safety
/// As for `object`, and nothing else uses the handle meanwhile.
pub unsafe fn object_mut<'a, H: Handle>(handle: *mut H) -> Result<&'a mut H::Object> {
    // SAFETY: the tag proves the type.
    Ok(unsafe { &mut (*checked(handle)?).object })
}

/// The body of a function that makes a handle.
///
/// # Safety
/// `out` is null or writable.
pub unsafe fn create<H: Handle>(out: *mut *mut H, make: impl FnOnce() -> Result<H::Object>) -> *mut rillet_abi::Error {
    // SAFETY: the caller's promise.
    unsafe { create_optional(out, || make().map(Some)) }
}

/// As [`create`], with NULL for no object.
///
/// # Safety
/// As for [`create`].
pub unsafe fn create_optional<H: Handle>(
    out: *mut *mut H,
    make: impl FnOnce() -> Result<Option<H::Object>>,
) -> *mut rillet_abi::Error {
    guard(|| {
        // SAFETY: the caller's promise.
        let out = unsafe { ffi::output(out, &format!("the place for the {}", H::NAME)) }?;
        let tagged = make()?.map(|object| Box::new(Tagged { tag: H::TAG, forks: platform::forks(), object }));
        out.write(tagged.map_or(std::ptr::null_mut(), |tagged| Box::into_raw(tagged).cast()));
        Ok(())
    })
}

/// # Safety
/// `handle` is null or a live handle of any kind. If it is of this kind, it is not used again.
pub unsafe fn release<H: Handle>(handle: *mut H) {
    quietly(|| {
        // SAFETY: the tag proves that `create` boxed this type.
        let Ok(tagged) = (unsafe { checked(handle).map(|tagged| Box::from_raw(tagged)) }) else { return };
        // The parent's objects would wait for threads that this process does not have.
        if tagged.forks == platform::forks() { calls::dispose(tagged) } else { std::mem::forget(tagged) }
    });
}
