//! Planning device memory together with the runtime's other models: reservations, and weights that the runtime may unload.

use crate::Context;
use crate::context::{Held, host_call};
use rillet_abi::{self as abi, MemoryDemand, MemoryExtension, MemoryRoom};
use rillet_base::{Result, catch_panic};
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

/// Memory that other plans leave to one request, until this drops.
pub struct Reservation {
    _held: Held<abi::Reservation>,
    /// The index of the demand that was reserved.
    pub chosen: usize,
    /// The room before this reservation.
    pub room: MemoryRoom,
}

/// Weights that can be loaded again. The runtime calls these methods on any thread, in the middle of an allocation, so they must
/// not block.
pub trait Reclaimable: Send + Sync + 'static {
    /// The bytes that [`Self::detach`] would now give up.
    fn idle_bytes(&self) -> usize;

    /// Takes the weights away from their model, unless they are in use. The runtime drops them once the device is idle.
    fn detach(&self) -> Option<Box<dyn Send>>;
}

/// Lets the runtime unload a [`Reclaimable`], until this drops.
pub struct Registration {
    /// Before `_weights`, so that the core forgets them first.
    _held: Held<abi::Registration>,
    _weights: Arc<dyn Reclaimable>,
}

impl Context {
    /// The device memory that this context's model may plan for.
    pub fn memory_room(&self) -> Result<MemoryRoom> {
        let mut room = MemoryRoom::default();
        // SAFETY: a place for the result.
        unsafe { host_call!(self.host, MemoryExtension::memory_room(self.raw, &mut room)) }.map(|()| room)
    }

    /// Reserves the first of `demands` that fits, or else the last.
    pub fn reserve_memory(&self, demands: &[MemoryDemand]) -> Result<Reservation> {
        let table = self.host.extension::<MemoryExtension>()?;
        let (mut chosen, mut room, mut raw) = (0, MemoryRoom::default(), null_mut());
        // SAFETY: that many demands, and places for the results.
        unsafe {
            self.host.check((table.memory_reserve)(
                self.raw,
                demands.as_ptr(),
                demands.len(),
                &mut chosen,
                &mut room,
                &mut raw,
            ))
        }?;
        Ok(Reservation { _held: Held { raw, release: table.reservation_release }, chosen, room })
    }

    /// Lets the runtime unload these weights when an allocation would otherwise fail.
    pub fn register_reclaimable<R: Reclaimable>(&self, weights: Arc<R>) -> Result<Registration> {
        unsafe extern "C" fn idle_bytes<R: Reclaimable>(user: *mut c_void) -> usize {
            // SAFETY: `user` is the `R` that the registration keeps alive.
            catch_panic(|| Ok(unsafe { &*user.cast::<R>() }.idle_bytes())).unwrap_or(0)
        }
        unsafe extern "C" fn detach<R: Reclaimable>(user: *mut c_void) -> *mut c_void {
            // SAFETY: as above.
            let detached = catch_panic(|| Ok(unsafe { &*user.cast::<R>() }.detach())).ok().flatten();
            detached.map_or(null_mut(), |weights| Box::into_raw(Box::new(weights)).cast())
        }
        unsafe extern "C" fn dispose(detached: *mut c_void) {
            // SAFETY: what `detach` boxed, disposed of once.
            let weights = unsafe { Box::from_raw(detached.cast::<Box<dyn Send>>()) };
            let _ = catch_panic(|| {
                drop(weights);
                Ok(())
            });
        }
        let (table, mut raw) = (self.host.extension::<MemoryExtension>()?, null_mut());
        let user = Arc::as_ptr(&weights).cast_mut().cast();
        let entries = abi::Reclaimable { user, idle_bytes: idle_bytes::<R>, detach: detach::<R>, dispose };
        // SAFETY: a place for the registration, which is released before `weights` can drop.
        unsafe { self.host.check((table.reclaimable_register)(self.raw, &entries, &mut raw)) }?;
        Ok(Registration { _held: Held { raw, release: table.registration_release }, _weights: weights })
    }
}
