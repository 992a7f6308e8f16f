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
    /// From a dense tensor on the device, which can then go.
    pub fn new(context: &Context, tensor: &Tensor) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: a tensor that the access has checked, and a place for the result.
        let create = || unsafe { host_call!(context.host, parked_create(context.raw, &tensor.to_abi(), &mut raw)) };
        context.access().reads([tensor]).run(create)?;
        Ok(Self { held: Held { raw, release: context.host.0.parked_release }, bytes: tensor.bytes() })
    }

    /// Lets any copy on the device give way to other weights, until the next fetch.
    pub fn mark_idle(&self, context: &Context) -> Result<()> {
        // SAFETY: live offloaded weights.
        unsafe { host_call!(context.host, OffloadExtension::parked_mark_idle(self.held.raw)) }
    }

    pub fn fetch(&self, context: &Context) -> Result<Prefetch> {
        let (mut buffer, mut data, mut kept) = (null_mut(), null_mut(), 0);
        // SAFETY: places for the results, which are then that many bytes and their owner.
        let bytes = unsafe {
            host_call!(context.host, parked_fetch(context.raw, self.held.raw, &mut buffer, &mut data, &mut kept))?;
            context.tensor(buffer, data, Dtype::U8, &[self.bytes]).restricted(Permission::Read)
        };
        Ok(Prefetch { bytes, buffer, is_passing: kept == 0 })
    }
}

impl Prefetch {
    /// The bytes, for this call's later work.
    pub fn finish(self, context: &Context) -> Result<Tensor> {
        // SAFETY: the buffer of a fetch, which `bytes` keeps.
        unsafe { host_call!(context.host, parked_wait(context.raw, self.buffer)) }.map(|()| self.bytes)
    }
}
