//! Memory reservations, and the idle parts of models that the runtime may unload.

use super::{give, release, with_context};
use crate::context::Context;
use crate::device::{Account, Device, Reclaimable, Reservation};
use crate::lock;
use rillet_abi as abi;
use rillet_base::{Result, ensure, ffi};
use std::sync::{Arc, Mutex};

/// A part of a model that its plugin can load again.
struct ModelPart {
    /// Locked while an entry runs, and `None` once the plugin has released the registration.
    entries: Mutex<Option<abi::Reclaimable>>,
    account: Arc<Account>,
    device: Arc<Device>,
}

// SAFETY: the header says that the entries are called on any thread.
unsafe impl Send for ModelPart {}
// SAFETY: as above.
unsafe impl Sync for ModelPart {}

impl Reclaimable for ModelPart {
    fn reclaimable_bytes(&self, account: Option<&Arc<Account>>) -> usize {
        let entries = lock(&self.entries);
        // SAFETY: a plugin's entry, given its own pointer while it is registered.
        entries.filter(|_| self.account.matches(account)).map_or(0, |part| unsafe { (part.idle_bytes)(part.user) })
    }

    fn reclaim(&self) -> bool {
        let entries = lock(&self.entries);
        let Some(part) = *entries else { return false };
        // SAFETY: a plugin's entry, given its own pointer while it is registered.
        let detached = unsafe { (part.detach)(part.user) };
        if detached.is_null() {
            return false;
        }
        // Any stream may still be reading the weights, and their memory returns to the pool only at a later wait.
        let wait = || self.device.gpu.iter().for_each(|gpu| _ = gpu.wait_for_all());
        wait();
        // SAFETY: what `detach` returned, disposed of once.
        unsafe { (part.dispose)(detached) };
        wait();
        true
    }
}

/// The plugin's handle. Another thread may keep the part for a moment longer, so dropping this withdraws the entries.
struct Registration(Arc<ModelPart>);

impl Drop for Registration {
    fn drop(&mut self) {
        *lock(&self.0.entries) = None;
    }
}

pub unsafe extern "C" fn room(context: *mut abi::Context, room: *mut abi::MemoryRoom) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |context| {
            ffi::output(room, "room")?.write(context.queue.device.room(&context.queue.account)?);
            Ok(())
        })
    }
}

/// Running out of memory on one rank ends them all. A refusal does not, provided that every rank makes it.
fn ensure_fit_on_every_rank(context: &Context, demand: abi::MemoryDemand, room: abi::MemoryRoom) -> Result<()> {
    let own = [demand.shared_bytes.saturating_add(demand.request_bytes), room.unreserved_bytes - room.headroom_bytes];
    for [needed, free] in context.world().map_or(Ok(vec![own]), |world| world.all_gather_message(own))? {
        ensure!(needed <= free, Full, "the request needs about {needed} bytes of memory, and {free} are available");
    }
    Ok(())
}

pub unsafe extern "C" fn reserve(
    context: *mut abi::Context,
    demands: *const abi::MemoryDemand,
    count: usize,
    chosen: *mut usize,
    room: *mut abi::MemoryRoom,
    reservation: *mut *mut abi::Reservation,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |context| {
            let (chosen, room) = (ffi::output(chosen, "chosen")?, ffi::output(room, "room")?);
            let (reservation, demands) =
                (ffi::output(reservation, "reservation")?, ffi::slice(demands, count, "the demands")?);
            let (made, index, before) = context.queue.device.reserve(&context.queue.account, demands)?;
            if context.services.strict_memory_plan {
                ensure_fit_on_every_rank(context, demands[index], before)?;
            }
            reservation.write(give(made));
            chosen.write(index);
            room.write(before);
            Ok(())
        })
    }
}

pub unsafe extern "C" fn reservation_release(reservation: *mut abi::Reservation) {
    // SAFETY: `reserve` made it.
    unsafe { release::<Reservation, _>(reservation) }
}

pub unsafe extern "C" fn register(
    context: *mut abi::Context,
    reclaimable: *const abi::Reclaimable,
    registration: *mut *mut abi::Registration,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |context| {
            let (registration, queue) = (ffi::output(registration, "registration")?, &context.queue);
            let entries = Mutex::new(Some(*ffi::reference(reclaimable, "the reclaimable")?));
            let part = Arc::new(ModelPart { entries, account: queue.account.clone(), device: queue.device.clone() });
            queue.device.accounts.register(&part);
            registration.write(give(Registration(part)));
            Ok(())
        })
    }
}

pub unsafe extern "C" fn registration_release(registration: *mut abi::Registration) {
    // SAFETY: `register` made it.
    unsafe { release::<Registration, _>(registration) }
}
