//! Moving bytes between the ranks that share a model, over NCCL or between threads. A transport only sends and receives between
//! pairs of ranks. Every collective is built on that, so the CPU's tests cover the code that GPUs run.

mod agreement;
mod exchange;
mod layout;
mod nccl;
mod threads;

pub use exchange::{Exchange, members};
pub use layout::{Layout, ParallelConfig};
pub use nccl::unique_id;

use crate::device::{Device, Queue};
use crate::lock;
use nccl::Nccl;
use rillet_base::{Dtype, Error, ErrorKind, Map, Result, Tensor, bail, ensure, error};
use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, TryLockError};
use std::time::Duration;
use threads::Threads;

/// The other rank, and dense memory.
type Transfer = (usize, Tensor);

enum Transport {
    Threads(Threads),
    Nccl(Arc<Nccl>),
    /// The other ranks are simulated.
    Alone,
}

pub struct World {
    pub rank: usize,
    pub count: usize,
    transport: Transport,
    /// The queue for the messages by which the ranks compare their calls.
    queue: Mutex<Queue>,
    turn: Mutex<()>,
    broken: Arc<OnceLock<Error>>,
    sent_bytes: Arc<AtomicUsize>,
}

fn timed_out(timeout: Duration, what: &str) -> Error {
    error!(Ranks, "{what} within {} s (`ranks_timeout`)", timeout.as_secs_f64())
}

impl World {
    /// From a runtime's options; none for one rank. It waits for the others.
    pub fn join(device: &Arc<Device>, options: &Map) -> Result<Option<Self>> {
        let (rank, count) = (options.need("rank", Map::count)?, options.need("ranks", Map::count)?);
        let (id, lent) = (options.text("ranks_id"), options.int("nccl_comm").filter(|address| *address != 0));
        let (timeout, _bound) = (Duration::from_secs_f64(options.need("ranks_timeout", Map::float)?), device.bind()?);
        ensure!(
            rank < count || lent.is_some(),
            InvalidArgument,
            "`rank` is {rank}, and must be below `ranks`, which is {count}"
        );
        let (transport, [rank, count]) = match (&device.gpu, id, lent) {
            (_, Some(_), Some(_)) => bail!(InvalidArgument, "give `ranks_id` or `nccl_comm`, and not both"),
            (None, _, Some(_)) => bail!(InvalidArgument, "`nccl_comm` needs a CUDA device"),
            (Some(gpu), _, Some(lent)) => {
                Nccl::split_from(gpu, lent as usize, timeout).map(|(nccl, place)| (Transport::Nccl(nccl), place))?
            }
            _ if count == 1 => return Ok(None),
            _ if options.flag("alone") => (Transport::Alone, [rank, count]),
            (_, None, _) => bail!(InvalidArgument, "with {count} `ranks`, give them all one `ranks_id`"),
            (Some(gpu), Some(id), _) => (Transport::Nccl(Nccl::join(gpu, id, [rank, count], timeout)?), [rank, count]),
            (None, Some(id), _) => (Transport::Threads(Threads::join(id, [rank, count], timeout)?), [rank, count]),
        };
        let (queue, broken) =
            (Mutex::new(Queue::new(device)?), device.gpu.as_ref().map(|gpu| gpu.broken.clone()).unwrap_or_default());
        let world = Self { rank, count, transport, queue, turn: Mutex::default(), broken, sent_bytes: Arc::default() };
        let settings = Map::new().with("version", env!("CARGO_PKG_VERSION")).with("ranks", count);
        world.agree("creating a runtime", &settings).map(|()| Some(world))
    }

    pub fn sent_bytes(&self) -> usize {
        self.sent_bytes.load(Relaxed)
    }

    pub fn check(&self) -> Result<()> {
        self.broken.get().cloned().map_or(Ok(()), Err)
    }

    /// Held through each call that the ranks make together. Those of two threads would mix their exchanges.
    pub fn take_turn(&self) -> Result<MutexGuard<'_, ()>> {
        self.check()?;
        match self.turn.try_lock() {
            Ok(turn) => Ok(turn),
            Err(TryLockError::Poisoned(poisoned)) => Ok(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => bail!(Busy, "another thread is in a call that the ranks make together"),
        }
    }

    /// Ends the group, unless it is a refusal: those follow from the request, so every rank makes them at the same point.
    pub fn note_failure(&self, cause: &Error) {
        if cause.kind.is_refusal() {
            return;
        }
        let own = || error!(Ranks, "rank {} stopped: {cause}", self.rank);
        let failure = self.broken.get_or_init(|| if cause.kind == ErrorKind::Ranks { cause.clone() } else { own() });
        match &self.transport {
            Transport::Threads(threads) => threads.fail(failure),
            Transport::Nccl(nccl) => nccl.abort(failure.clone()),
            Transport::Alone => {}
        }
    }

    /// Starts the transfers behind the queue's work. Those between two ranks are matched in order.
    fn start(&self, queue: &Queue, sends: &[Transfer], receives: &[Transfer]) -> Result<()> {
        let (counter, bytes) = (self.sent_bytes.clone(), sends.iter().map(|(_, tensor)| tensor.bytes()).sum());
        self.check()?;
        match &self.transport {
            Transport::Threads(threads) => {
                threads.exchange(sends, receives).inspect_err(|error| self.note_failure(error))?
            }
            Transport::Nccl(nccl) => nccl.start(queue, sends, receives)?,
            Transport::Alone => receives.iter().try_for_each(|(_, to)| simulate_receive(queue, sends, to))?,
        }
        // A graph counts each time that it runs.
        let count = move || {
            counter.fetch_add(bytes, Relaxed);
            Ok(())
        };
        match &queue.cuda {
            Some(cuda) => cuda.call(move |_| count()),
            None => count(),
        }
    }

    /// Puts the queue's later work behind every exchange that has started.
    pub fn finish(&self, queue: &Queue) -> Result<()> {
        if let Transport::Nccl(nccl) = &self.transport { nccl.finish(queue) } else { Ok(()) }
    }

    /// `body` takes the communicator and its stream.
    pub fn lend(&self, queue: &Queue, body: impl FnOnce(*mut c_void, *mut c_void) -> Result<()>) -> Result<()> {
        let Transport::Nccl(nccl) = &self.transport else { bail!(Unsupported, "these ranks do not use NCCL") };
        nccl.lend(queue, body)
    }

    fn own_queue(&self) -> MutexGuard<'_, Queue> {
        lock(&self.queue)
    }
}

/// With no real peers, fills a receive buffer with values that were sent, since zeros would be multiplied faster than real
/// data.
fn simulate_receive(queue: &Queue, sends: &[Transfer], to: &Tensor) -> Result<()> {
    let bytes = |tensor: &Tensor| tensor.reinterpret(Dtype::U8, &[tensor.bytes()]);
    match sends.iter().find(|(_, sent)| sent.dtype() == to.dtype() && sent.bytes() >= to.bytes()) {
        Some((_, sent)) => queue.copy(&bytes(sent).slice(0, 0..to.bytes()), &bytes(to)),
        None => queue.zero(to),
    }
}
