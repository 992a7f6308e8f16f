//! Allocating, copying and waiting.

use super::{give, release, tensor, with_context};
use crate::device::{Offloaded, Prefetch};
use crate::ffi::error::guard;
use rillet_abi as abi;
use rillet_base::{Owner, Result, bail, error, ffi};
use std::ffi::{c_char, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

pub unsafe extern "C" fn allocate(
    context: *mut abi::Context,
    bytes: usize,
    lifetime: u32,
    buffer: *mut *mut abi::Buffer,
    data: *mut *mut c_void,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |context| {
            let (buffer, data) = (ffi::output(buffer, "buffer")?, ffi::output(data, "data")?);
            let (address, owner) = match lifetime {
                abi::MEMORY_OWNED => {
                    context.forbid_recording("owned memory").and_then(|()| context.queue.allocate(bytes))?
                }
                abi::MEMORY_SCRATCH => context.queue.allocate_scratch(bytes)?,
                other => bail!(InvalidArgument, "unknown lifetime {other}"),
            };
            buffer.write(give::<Owner, _>(owner));
            data.write(address.cast());
            Ok(())
        })
    }
}

pub unsafe extern "C" fn buffer_release(buffer: *mut abi::Buffer) {
    // SAFETY: every buffer is an `Owner`.
    unsafe { release::<Owner, _>(buffer) }
}

pub unsafe extern "C" fn parked_create<const RELOADABLE: bool>(
    context: *mut abi::Context,
    from: *const abi::Tensor,
    parked: *mut *mut abi::Parked,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |context| {
            ffi::output(parked, "parked")?.write(give(Offloaded::new(&context.queue, &tensor(from)?, RELOADABLE)?));
            Ok(())
        })
    }
}

pub unsafe extern "C" fn parked_fetch(
    context: *mut abi::Context,
    parked: *const abi::Parked,
    buffer: *mut *mut abi::Buffer,
    data: *mut *mut c_void,
    kept: *mut u32,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |context| {
            let (buffer, data, kept) =
                (ffi::output(buffer, "buffer")?, ffi::output(data, "data")?, ffi::output(kept, "kept")?);
            context.queue.cuda.iter().try_for_each(|cuda| cuda.decline_recording("streamed layers"))?;
            let fetched = ffi::reference(parked.cast::<Arc<Offloaded>>(), "parked")?.fetch(&context.queue)?;
            let (address, owner, stays) = match fetched {
                Some((address, owner, passing)) => (address, give::<Owner, _>(owner), !passing),
                None => (null_mut(), null_mut(), false),
            };
            buffer.write(owner);
            data.write(address.cast());
            kept.write(stays.into());
            Ok(())
        })
    }
}

pub unsafe extern "C" fn parked_offer(
    context: *mut abi::Context,
    parked: *const abi::Parked,
    parts: *const abi::Tensor,
    offsets: *const usize,
    count: usize,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |context| {
            context.forbid_recording("offering weights")?;
            let placed = ffi::slice(parts, count, "the parts")?.iter().zip(ffi::slice(offsets, count, "the offsets")?);
            let parts = placed.map(|(part, offset)| Ok((tensor(part)?, *offset))).collect::<Result<Vec<_>>>()?;
            ffi::reference(parked.cast::<Arc<Offloaded>>(), "parked")?.offer(&context.queue, &parts)
        })
    }
}

pub unsafe extern "C" fn parked_wait(context: *mut abi::Context, buffer: *const abi::Buffer) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header, and every buffer is an `Owner`.
    unsafe {
        with_context(context, |_| {
            let loan = ffi::reference(buffer.cast::<Owner>(), "the buffer")?.downcast_ref::<Prefetch>();
            loan.ok_or_else(|| error!(InvalidArgument, "the buffer is not that of a fetch"))?.wait()
        })
    }
}

pub unsafe extern "C" fn parked_mark_idle(parked: *const abi::Parked) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe { guard(|| ffi::reference(parked.cast::<Arc<Offloaded>>(), "parked").map(|layer| layer.mark_idle())) }
}

pub unsafe extern "C" fn parked_release(parked: *mut abi::Parked) {
    // SAFETY: `parked_create` made it.
    unsafe { release::<Arc<Offloaded>, _>(parked) }
}

pub unsafe extern "C" fn copy(
    context: *mut abi::Context,
    from: *const abi::Tensor,
    to: *const abi::Tensor,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe { with_context(context, |context| context.queue.copy(&tensor(from)?, &tensor(to)?)) }
}

pub unsafe extern "C" fn zero(context: *mut abi::Context, target: *const abi::Tensor) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe { with_context(context, |context| context.queue.zero(&tensor(target)?)) }
}

pub unsafe extern "C" fn check_finite(
    context: *mut abi::Context,
    values: *const abi::Tensor,
    stage: *const c_char,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |context| context.queue.check_finite(&tensor(values)?, ffi::text(stage, "the stage")?))
    }
}

pub unsafe extern "C" fn wait(context: *mut abi::Context) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe { with_context(context, |context| context.queue.wait()) }
}

pub unsafe extern "C" fn available(context: *mut abi::Context, bytes: *mut usize) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |context| {
            ffi::output(bytes, "bytes")?.write(context.queue.device.available_bytes()?);
            Ok(())
        })
    }
}
