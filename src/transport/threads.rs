//! Ranks that are threads of one process, on the CPU.

use super::{Transfer, timed_out};
use crate::lock;
use rillet_base::{Dtype, Error, Result, bail, ensure};
use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::Duration;

#[derive(Clone, Copy, PartialEq)]
enum Presence {
    Expected,
    Here,
    Gone,
}

struct Post {
    ranks: Vec<Presence>,
    /// The messages that are waiting, by sender and receiver.
    messages: BTreeMap<[usize; 2], VecDeque<Vec<u8>>>,
    failure: Option<Error>,
}

type Mailbox = (Mutex<Post>, Condvar);

/// The groups that still wait for a rank, by their id.
static OPEN: Mutex<BTreeMap<String, Weak<Mailbox>>> = Mutex::new(BTreeMap::new());

pub struct Threads {
    mailbox: Arc<Mailbox>,
    rank: usize,
    timeout: Duration,
}

impl Threads {
    pub fn join(id: &str, [rank, count]: [usize; 2], timeout: Duration) -> Result<Self> {
        let mut open = lock(&OPEN);
        open.retain(|_, mailbox| mailbox.strong_count() > 0);
        let empty = || Post { ranks: vec![Presence::Expected; count], messages: BTreeMap::new(), failure: None };
        let mailbox =
            open.get(id).and_then(Weak::upgrade).unwrap_or_else(|| Arc::new((Mutex::new(empty()), Condvar::new())));
        {
            let ranks = &mut lock(&mailbox.0).ranks;
            ensure!(
                ranks.len() == count,
                InvalidArgument,
                "`ranks` is {count}, and another rank of this `ranks_id` has {}",
                ranks.len()
            );
            ensure!(ranks[rank] == Presence::Expected, InvalidArgument, "this `ranks_id` has a rank {rank} already");
            ranks[rank] = Presence::Here;
            if ranks.contains(&Presence::Expected) {
                open.insert(id.to_owned(), Arc::downgrade(&mailbox))
            } else {
                open.remove(id)
            };
        }
        Ok(Self { mailbox, rank, timeout })
    }

    fn change(&self, change: impl FnOnce(&mut Post)) {
        change(&mut lock(&self.mailbox.0));
        self.mailbox.1.notify_all();
    }

    pub fn fail(&self, failure: &Error) {
        self.change(|post| post.failure = post.failure.take().or_else(|| Some(failure.clone())));
    }

    fn receive(&self, from: usize) -> Result<Vec<u8>> {
        let address = [from, self.rank];
        let waiting = |post: &mut Post| {
            post.messages.get(&address).is_none_or(VecDeque::is_empty)
                && post.failure.is_none()
                && post.ranks[from] != Presence::Gone
        };
        let waited = self.mailbox.1.wait_timeout_while(lock(&self.mailbox.0), self.timeout, waiting);
        let mut post = waited.unwrap_or_else(PoisonError::into_inner).0;
        match (post.messages.get_mut(&address).and_then(VecDeque::pop_front), &post.failure, post.ranks[from]) {
            (Some(message), ..) => Ok(message),
            (_, Some(failure), _) => Err(failure.clone()),
            (_, _, Presence::Gone) => bail!(Ranks, "rank {from} has released its runtime"),
            (_, _, Presence::Here) => Err(timed_out(self.timeout, &format!("rank {from} did not answer"))),
            _ => Err(timed_out(self.timeout, &format!("no thread of this process joined as rank {from}"))),
        }
    }

    pub fn exchange(&self, sends: &[Transfer], receives: &[Transfer]) -> Result<()> {
        for (to, tensor) in sends {
            let message = tensor.reinterpret(Dtype::U8, &[tensor.bytes()]).to_vec();
            self.change(|post| post.messages.entry([self.rank, *to]).or_default().push_back(message));
        }
        for (from, tensor) in receives {
            let (message, due) = (self.receive(*from)?, tensor.bytes());
            ensure!(
                message.len() == due,
                Ranks,
                "rank {from} sent {} bytes where {due} were due; the ranks made different calls",
                message.len()
            );
            // SAFETY: dense host memory of that many bytes, which only this call is using.
            unsafe { tensor.data().copy_from_nonoverlapping(message.as_ptr(), due) };
        }
        Ok(())
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.change(|post| post.ranks[self.rank] = Presence::Gone);
    }
}
