//! Sharing one device among models. Each model has an account, which counts what it has allocated and what its requests have
//! reserved. Memory that can be given back counts as free.

use super::Device;
use crate::lock;
use rillet_abi::{MemoryDemand, MemoryRoom};
use rillet_base::{Result, ensure};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, Weak};

/// No budget counts CUDA's own memory or the gaps in its pools, which together reach 1 GB at the released sizes.
const MOST_HEADROOM: usize = 1_100_000_000;

/// Memory that gives way to an allocation that would otherwise fail: the prefix cache, the device's copies of offloaded layers,
/// and idle parts of models.
pub trait Reclaimable: Send + Sync {
    /// The bytes that could be given back: those that are charged to `account`, or with `None`, all of them.
    fn reclaimable_bytes(&self, account: Option<&Arc<Account>>) -> usize;

    /// Gives some memory back. False means that there was none.
    fn reclaim(&self) -> bool;
}

/// The memory of one model, and of those derived from it.
#[derive(Default)]
pub struct Account {
    pub(super) used: AtomicUsize,
    reservations: Mutex<Vec<Weak<MemoryDemand>>>,
}

/// A demand that counts in every plan until this drops.
pub struct Reservation {
    _demand: Arc<MemoryDemand>,
}

#[derive(Default)]
pub struct Accounts {
    /// Locked while a room is worked out and reserved, so that two plans cannot take the same bytes.
    open: Mutex<Vec<Weak<Account>>>,
    /// In the order in which they are asked.
    reclaimable: Mutex<Vec<Weak<dyn Reclaimable>>>,
}

fn live<T: ?Sized>(list: &mut Vec<Weak<T>>) -> Vec<Arc<T>> {
    list.retain(|item| item.strong_count() > 0);
    list.iter().filter_map(Weak::upgrade).collect()
}

fn total(demand: MemoryDemand) -> usize {
    demand.shared_bytes.saturating_add(demand.request_bytes)
}

impl Account {
    /// Whether this account is `filter`, where `None` stands for all.
    pub fn matches(self: &Arc<Self>, filter: Option<&Arc<Self>>) -> bool {
        filter.is_none_or(|wanted| Arc::ptr_eq(self, wanted))
    }

    fn reserved(&self) -> MemoryDemand {
        live(&mut lock(&self.reservations)).iter().fold(MemoryDemand::default(), |all, one| MemoryDemand {
            shared_bytes: all.shared_bytes.max(one.shared_bytes),
            request_bytes: all.request_bytes.saturating_add(one.request_bytes),
        })
    }
}

impl Accounts {
    pub fn open(&self) -> Arc<Account> {
        let (account, mut open) = (Arc::default(), lock(&self.open));
        open.retain(|other| other.strong_count() > 0);
        open.push(Arc::downgrade(&account));
        account
    }

    /// Memory that is registered earlier gives way first.
    pub fn register(&self, memory: &Arc<impl Reclaimable + 'static>) {
        lock(&self.reclaimable).push(Arc::downgrade(memory) as _);
    }

    /// A copy of the list, since reclaiming may wait for the device.
    fn reclaimable(&self) -> Vec<Arc<dyn Reclaimable>> {
        live(&mut lock(&self.reclaimable))
    }

    pub(super) fn reclaim(&self) -> bool {
        self.reclaimable().iter().any(|memory| memory.reclaim())
    }

    pub(super) fn reclaimable_bytes(&self, account: Option<&Arc<Account>>) -> usize {
        self.reclaimable().iter().map(|memory| memory.reclaimable_bytes(account)).sum()
    }

    /// The bytes that an account holds and cannot give back.
    fn pinned_bytes(&self, account: &Arc<Account>) -> usize {
        account.used.load(Relaxed).saturating_sub(self.reclaimable_bytes(Some(account)))
    }
}

impl Device {
    fn room_among(&self, own: &Arc<Account>, all: &[Arc<Account>]) -> Result<MemoryRoom> {
        let limit_bytes = self.available_bytes()?.saturating_add(self.accounts.pinned_bytes(own));
        // Another model's allocations are missing from the limit already.
        let promised = |account: &Arc<Account>| match Arc::ptr_eq(account, own) {
            true => own.reserved().request_bytes,
            false => total(account.reserved()).saturating_sub(self.accounts.pinned_bytes(account)),
        };
        let unreserved_bytes = all.iter().map(promised).fold(limit_bytes, usize::saturating_sub);
        let headroom_bytes = self.gpu.as_ref().map_or(0, |_| MOST_HEADROOM.min(limit_bytes / 8).min(unreserved_bytes));
        Ok(MemoryRoom { limit_bytes, unreserved_bytes, headroom_bytes })
    }

    /// The memory that a model may plan for.
    pub fn room(&self, account: &Arc<Account>) -> Result<MemoryRoom> {
        self.room_among(account, &live(&mut lock(&self.accounts.open)))
    }

    /// Reserves the first demand that fits, or else the last. It also gives that demand's index, and the room before.
    pub fn reserve(
        &self,
        account: &Arc<Account>,
        demands: &[MemoryDemand],
    ) -> Result<(Reservation, usize, MemoryRoom)> {
        ensure!(!demands.is_empty(), InvalidArgument, "a reservation needs at least one demand");
        let mut open = lock(&self.accounts.open);
        let room = self.room_among(account, &live(&mut open))?;
        let chosen = demands
            .iter()
            .position(|demand| total(*demand) <= room.unreserved_bytes - room.headroom_bytes)
            .unwrap_or(demands.len() - 1);
        let demand = Arc::new(demands[chosen]);
        lock(&account.reservations).push(Arc::downgrade(&demand));
        Ok((Reservation { _demand: demand }, chosen, room))
    }
}
