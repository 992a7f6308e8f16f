//! Weights that come to the device as they are needed.

use crate::Context;
use crate::context::{Held, host_call};
use rillet_abi as abi;
use rillet_base::{Dtype, Permission, Result, Tensor};
use std::ptr::null_mut;

/// Weights whose home is off the device.
pub struct Offloaded {
    held: Held<abi::Parked>,
    bytes: usize,
}

/// Offloaded weights that may still be on their way to the device.
pub struct Prefetch {
    bytes: Tensor,
    /// `bytes` owns it.
    buffer: *mut abi::Buffer,
    /// Whether they take scratch, so that fetching further ahead would take more.
    pub is_passing: bool,
}

impl Offloaded {
    /// From a dense tensor on the device, which can then go. `is_reloadable` promises that the caller can read the weights again from
    /// the model's files. Unless the host has memory to spare, they are then stored nowhere.
    pub fn new(context: &Context, tensor: &Tensor, is_reloadable: bool) -> Result<Self> {
        let (mut raw, host, from) = (null_mut(), context.host, tensor.to_abi());
        // SAFETY: a tensor that the access has checked, and a place for the result.
        context.access().reads([tensor]).run(|| unsafe {
            match is_reloadable {
                true => host_call!(host, OffloadExtension::parked_create_reloadable(context.raw, &from, &mut raw)),
                false => host_call!(host, parked_create(context.raw, &from, &mut raw)),
            }
        })?;
        Ok(Self { held: Held { raw, release: host.0.parked_release }, bytes: tensor.bytes() })
    }

    /// Lets any copy on the device give way to other weights, until the next fetch.
    pub fn mark_idle(&self, context: &Context) -> Result<()> {
        // SAFETY: live offloaded weights.
        unsafe { host_call!(context.host, OffloadExtension::parked_mark_idle(self.held.raw)) }
    }

    /// Starts to bring the weights to the device. `None` means that reloadable weights must be read again, and then
    /// [offered](Self::offer).
    pub fn fetch(&self, context: &Context) -> Result<Option<Prefetch>> {
        let (mut buffer, mut data, mut kept) = (null_mut(), null_mut(), 0);
        // SAFETY: places for the results.
        unsafe {
            host_call!(context.host, parked_fetch(context.raw, self.held.raw, &mut buffer, &mut data, &mut kept))
        }?;
        Ok((!buffer.is_null()).then(|| {
            // SAFETY: the fetch gave that many bytes, and their owner.
            let bytes = unsafe { context.tensor(buffer, data, Dtype::U8, &[self.bytes]) };
            Prefetch { bytes: bytes.restricted(Permission::Read), buffer, is_passing: kept == 0 }
        }))
    }

    /// Lets the device keep a copy of weights that were read again. Each dense part comes with its offset in the bytes.
    pub fn offer(&self, context: &Context, parts: &[(&Tensor, usize)]) -> Result<()> {
        let (raw, offsets): (Vec<_>, Vec<_>) = parts.iter().map(|(part, offset)| (part.to_abi(), *offset)).unzip();
        // SAFETY: live offloaded weights, and two arrays of one length, whose tensors the access has checked.
        context.access().reads(parts.iter().map(|(part, _)| *part)).run(|| unsafe {
            host_call!(
                context.host,
                OffloadExtension::parked_offer(context.raw, self.held.raw, raw.as_ptr(), offsets.as_ptr(), raw.len())
            )
        })
    }
}

impl Prefetch {
    /// The bytes, for this call's later work.
    pub fn finish(self, context: &Context) -> Result<Tensor> {
        // SAFETY: the buffer of a fetch, which `bytes` keeps.
        unsafe { host_call!(context.host, parked_wait(context.raw, self.buffer)) }.map(|()| self.bytes)
    }
}
