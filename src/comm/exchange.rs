//! Transfers that go together, while the context computes.

use super::{Transfer, World};
use crate::context::Context;
use crate::device::Queue;
use rillet_base::{Group, Result, Tensor, ensure};

/// It keeps its tensors until it is finished, and finishes when it drops.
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

/// Puts the context's later work behind every exchange that has started.
pub fn finish(context: &Context) -> Result<()> {
    context.runtime.world.as_ref().map_or(Ok(()), |world| world.finish(&context.queue))
}

impl<'a> Exchange<'a> {
    pub fn new(context: &'a Context) -> Result<Self> {
        Ok(Self::on(context.world()?, &context.queue))
    }

    pub fn on(world: &'a World, queue: &'a Queue) -> Self {
        Self { world, queue, sends: Vec::new(), receives: Vec::new(), started: Vec::new() }
    }

    pub fn send(&mut self, rank: usize, tensor: Tensor) {
        self.sends.extend((tensor.elements() > 0).then_some((rank, tensor)));
    }

    pub fn receive(&mut self, rank: usize, tensor: Tensor) {
        self.receives.extend((tensor.elements() > 0).then_some((rank, tensor)));
    }

    /// Starts those that were added since the last start.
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

    /// Starts them, and leaves the tensors and the finishing to the caller.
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
