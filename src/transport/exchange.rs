//! Transfers that go together, while the context computes.

use super::{Transfer, World};
use crate::device::Queue;
use rillet_base::{Group, Result, Tensor, ensure, runs_of};

/// A group of sends and receives. It keeps their tensors alive until it is finished, and finishes when it drops.
pub struct Exchange<'a> {
    world: &'a World,
    queue: &'a Queue,
    sends: Vec<Transfer>,
    receives: Vec<Transfer>,
    started: Vec<Transfer>,
}

/// The rank of each member.
pub fn members(group: Group) -> impl Iterator<Item = usize> + Clone {
    (0..group.count).map(move |index| group.first + index * group.stride)
}

impl<'a> Exchange<'a> {
    pub fn new(world: &'a World, queue: &'a Queue) -> Self {
        Self { world, queue, sends: Vec::new(), receives: Vec::new(), started: Vec::new() }
    }

    pub fn send(&mut self, rank: usize, tensor: Tensor) {
        self.sends.extend((tensor.elements() > 0).then_some((rank, tensor)));
    }

    pub fn receive(&mut self, rank: usize, tensor: Tensor) {
        self.receives.extend((tensor.elements() > 0).then_some((rank, tensor)));
    }

    /// Adds the transfers of an all-gather: this rank has filled its own run of `whole`, and receives the others.
    pub fn all_gather(&mut self, group: Group, whole: &Tensor, runs: &[usize]) {
        let own = runs_of(runs).nth(group.index).expect("a run for each member");
        for (index, (rank, run)) in members(group).zip(runs_of(runs)).enumerate() {
            if index != group.index {
                self.send(rank, whole.slice(0, own.clone()));
                self.receive(rank, whole.slice(0, run));
            }
        }
    }

    /// Starts the transfers that were added since the last start.
    pub fn start(&mut self) -> Result<()> {
        let [(to_self, sends), (from_self, receives)]: [(Vec<_>, Vec<_>); 2] = [&mut self.sends, &mut self.receives]
            .map(|all| all.drain(..).partition(|(rank, _)| *rank == self.world.rank));
        for (rank, tensor) in sends.iter().chain(&receives) {
            ensure!(
                *rank < self.world.count && tensor.is_dense(),
                InvalidArgument,
                "{tensor:?} cannot be exchanged with rank {rank}"
            );
            self.queue.check_resident([tensor])?;
        }
        if !sends.is_empty() || !receives.is_empty() {
            self.started.extend(sends.iter().chain(&receives).cloned());
            self.world.start(self.queue, &sends, &receives)?;
        }
        to_self.iter().zip(&from_self).try_for_each(|((_, from), (_, to))| self.queue.copy(from, to))
    }

    pub fn finish(&mut self) -> Result<()> {
        self.start()?;
        if std::mem::take(&mut self.started).is_empty() { Ok(()) } else { self.world.finish(self.queue) }
    }

    /// Starts the transfers, and leaves the tensors and the finishing to the caller.
    pub fn detach(mut self) -> Result<()> {
        self.start().map(|()| self.started.clear())
    }
}

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        if !self.started.is_empty() {
            let _ = self.world.finish(self.queue);
        }
    }
}
