//! Ranks on NCCL. The communicator never blocks, and a thread aborts it when its work stands still, so nothing hangs.

use super::{Transfer, timed_out};
use crate::device::Queue;
use crate::device::cuda::libraries::NCCL;
use crate::device::cuda::{self, Event, Gpu, Shared, Stream};
use crate::lock;
use rillet_base::{Error, Result, Tensor, ensure, error, function_table};

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

type Comm = *mut c_void;

const IN_PROGRESS: i32 = 7;
const BYTES: i32 = 1;
const SILENCE: &str = "another rank did not answer";
const ABSENCE: &str = "not every rank came";
const WATCH_INTERVAL: Duration = Duration::from_millis(50);
/// A call that is not done by then is connecting, and is not worth a core.
const SPIN: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; 128]);

/// The start of `ncclConfig_t`. Its version tells NCCL that nothing follows `blocking`.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: i32,
    unset: i32,
}

const NOT_BLOCKING: Config =
    Config { size: size_of::<Config>(), magic: 0xcafe_beef, version: 21400, blocking: 0, unset: i32::MIN };

function_table! {
    struct Api {
        fn ncclGetUniqueId(*mut UniqueId) -> i32;
        fn ncclGetErrorString(i32) -> *const c_char;
        fn ncclGetLastError(Comm) -> *const c_char;
        fn ncclCommInitRankConfig(*mut Comm, i32, UniqueId, i32, *const Config) -> i32;
        fn ncclCommSplit(Comm, i32, i32, *mut Comm, *const Config) -> i32;
        fn ncclCommCount(Comm, *mut i32) -> i32;
        fn ncclCommUserRank(Comm, *mut i32) -> i32;
        fn ncclCommCuDevice(Comm, *mut i32) -> i32;
        fn ncclCommGetAsyncError(Comm, *mut i32) -> i32;
        fn ncclCommFinalize(Comm) -> i32;
        fn ncclCommDestroy(Comm) -> i32;
        fn ncclCommAbort(Comm) -> i32;
        fn ncclGroupStart() -> i32;
        fn ncclGroupEnd() -> i32;
        fn ncclSend(*const u8, usize, i32, i32, Comm, *mut c_void) -> i32;
        fn ncclRecv(*mut u8, usize, i32, i32, Comm, *mut c_void) -> i32;
    }
}

impl Api {
    fn open() -> Result<Self> {
        // SAFETY: the symbols are NCCL's.
        unsafe { Self::resolve(|name| NCCL.symbol(name)) }
    }

    /// Gives whether the call is still in progress.
    fn check(&self, status: i32) -> Result<bool> {
        // SAFETY: both give a string, for any status and with no communicator.
        let text = || unsafe {
            [(self.ncclGetErrorString)(status), (self.ncclGetLastError)(null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
                .join(". ")
        };
        ensure!(status == 0 || status == IN_PROGRESS, Ranks, "NCCL: {}", text().trim_end());
        Ok(status == IN_PROGRESS)
    }

    /// # Safety
    /// `comm` is live.
    unsafe fn is_busy(&self, comm: Comm) -> Result<bool> {
        let mut state = 0;
        // SAFETY: the caller's promise.
        self.check(unsafe { (self.ncclCommGetAsyncError)(comm, &mut state) }).and_then(|_| self.check(state))
    }

    /// # Safety
    /// `comm` is live.
    unsafe fn settle(&self, comm: Comm, timeout: Duration, lateness: &str) -> Result<()> {
        let start = Instant::now();
        // SAFETY: the caller's promise.
        while unsafe { self.is_busy(comm) }? {
            match start.elapsed() {
                waited if waited > timeout => return Err(timed_out(timeout, lateness)),
                waited if waited > SPIN => std::thread::sleep(SPIN / 10),
                _ => std::thread::yield_now(),
            }
        }
        Ok(())
    }
}

/// In hexadecimal.
pub fn unique_id() -> Result<String> {
    let (api, mut id) = (Api::open()?, UniqueId([0; 128]));
    // SAFETY: a place for the id.
    api.check(unsafe { (api.ncclGetUniqueId)(&mut id) })?;
    Ok(id.0.iter().map(|byte| format!("{byte:02x}")).collect())
}

impl UniqueId {
    fn parse(text: &str) -> Result<Self> {
        let byte = |pair: &[u8]| u8::from_str_radix(str::from_utf8(pair).ok().filter(|_| pair.len() == 2)?, 16).ok();
        let bytes: Option<Vec<u8>> = text.trim().as_bytes().chunks(2).map(byte).collect();
        let bad = || {
            error!(InvalidArgument, "on CUDA, `ranks_id` is the 256 hexadecimal digits that `rillet_ranks_id` gives")
        };
        bytes.and_then(|bytes| bytes.try_into().ok()).map(Self).ok_or_else(bad)
    }
}

/// The state that is shared with the watchdog thread.
struct Link {
    api: Api,
    /// None once it is aborted.
    comm: Mutex<Option<Shared<Comm>>>,
    stream: Stream,
    /// A pinned word that the stream counts up as each exchange begins and as it ends. The watcher reads it and makes no CUDA
    /// call, since those can block behind the very kernel that waits.
    marks: Tensor,
    queued_marks: AtomicU32,
    timeout: Duration,
}

pub struct Nccl {
    link: Arc<Link>,
    /// The thread stops when the sender drops.
    watcher: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Link {
    /// Runs `body` on the communicator, and aborts that if it fails. Kernels that wait for other ranks then end.
    fn with(&self, body: impl FnOnce(Comm) -> Result<()>) -> Result<()> {
        let (mut comm, broken) = (lock(&self.comm), &self.stream.gpu.broken);
        let Err(cause) = comm.map_or_else(|| Err(error!(Ranks, "the ranks have stopped")), |comm| body(comm.0)) else {
            return Ok(());
        };
        let failure = broken.get_or_init(|| cause).clone();
        if let Some(comm) = comm.take() {
            // SAFETY: it is live, no other thread is using it, and none will.
            unsafe { (self.api.ncclCommAbort)(comm.0) };
        }
        Err(failure)
    }

    fn mark(&self) -> Result<()> {
        self.stream.write_word(&self.marks, self.queued_marks.fetch_add(1, Ordering::Relaxed).wrapping_add(1))
    }

    /// Queues what `body` does to the communicator behind the work of `source`.
    fn submit(&self, source: &Stream, body: impl FnOnce(Comm, *mut c_void) -> Result<()>) -> Result<()> {
        let ready = Event::new(&source.gpu)?;
        ready.record(source.raw).and_then(|()| ready.hold(self.stream.raw))?;
        self.mark()?;
        self.with(|comm| {
            body(comm, self.stream.raw.0.cast())?;
            // SAFETY: it is live.
            unsafe { self.api.settle(comm, self.timeout, SILENCE) }
        })?;
        self.mark()
    }

    fn watch(&self, stop: &Receiver<()>) -> Result<()> {
        let (_bound, mut seen, mut since) = (self.stream.gpu.bind()?, 0, Instant::now());
        while stop.recv_timeout(WATCH_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            // SAFETY: a pinned word of ours; the device may write it at any time.
            let marks = unsafe { self.marks.data().cast::<u32>().read_volatile() };
            if std::mem::replace(&mut seen, marks) != marks || marks.is_multiple_of(2) {
                since = Instant::now();
                continue;
            }
            let late = if since.elapsed() > self.timeout { Err(timed_out(self.timeout, SILENCE)) } else { Ok(()) };
            // SAFETY: it is live.
            self.with(|comm| unsafe { self.api.is_busy(comm) }.and(late))?;
        }
        Ok(())
    }
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    let thread = std::thread::Builder::new().name("rillet-ranks".into()).spawn(work);
    thread.map_err(|error| error!(OutOfMemory, "cannot start a thread: {error}"))
}

fn cuda_of(queue: &Queue) -> &cuda::Queue {
    queue.cuda.as_ref().expect("NCCL's ranks are on CUDA")
}

impl Nccl {
    pub fn join(gpu: &Arc<Gpu>, id: &str, [rank, count]: [usize; 2], timeout: Duration) -> Result<Arc<Self>> {
        let (id, api, stream, mut comm) = (UniqueId::parse(id)?, Api::open()?, Stream::new(gpu)?, null_mut());
        // SAFETY: a place for the communicator, which is written before the call returns.
        api.check(unsafe { (api.ncclCommInitRankConfig)(&mut comm, count as i32, id, rank as i32, &NOT_BLOCKING) })?;
        Self::adopt(api, comm, stream, timeout)
    }

    /// One of our own over the same ranks, so that an abort never touches the caller's. It also gives the rank and the count.
    pub fn split_from(gpu: &Arc<Gpu>, lent: usize, timeout: Duration) -> Result<(Arc<Self>, [usize; 2])> {
        let (api, stream, lent, [mut rank, mut count, mut device]) =
            (Api::open()?, Stream::new(gpu)?, lent as Comm, [0; 3]);
        // SAFETY: the caller vouches for its communicator, and each call has a place for its result.
        unsafe {
            api.check((api.ncclCommUserRank)(lent, &mut rank))?;
            api.check((api.ncclCommCount)(lent, &mut count))?;
            api.check((api.ncclCommCuDevice)(lent, &mut device))?;
            ensure!(
                device == gpu.index,
                InvalidArgument,
                "`nccl_comm` is on cuda:{device}, and the runtime on cuda:{}",
                gpu.index
            );
        }
        // The caller's communicator may block, so a thread that can be left behind does the splitting.
        let (own, lent, (sender, outcome)) = (gpu.clone(), lent as usize, channel());
        let split = move || {
            // If that does not block, NCCL's own thread fills this in, perhaps after we have given up.
            let (_bound, comm): (_, &AtomicPtr<c_void>) = (own.bind()?, Box::leak(Box::default()));
            // SAFETY: as above.
            unsafe {
                api.check((api.ncclCommSplit)(lent as Comm, 0, rank, comm.as_ptr(), &NOT_BLOCKING))?;
                api.settle(lent as Comm, timeout, ABSENCE).map(|()| Shared(comm.load(Ordering::Acquire)))
            }
        };
        spawn(move || drop(sender.send(split())))?;
        let comm = outcome.recv_timeout(timeout).map_err(|_| timed_out(timeout, ABSENCE))??;
        Ok((Self::adopt(api, comm.0, stream, timeout)?, [rank as usize, count as usize]))
    }

    fn adopt(api: Api, comm: Comm, stream: Stream, timeout: Duration) -> Result<Arc<Self>> {
        let (comm, marks) = (Mutex::new(Some(Shared(comm))), stream.gpu.pinned(size_of::<u32>())?);
        // SAFETY: a pinned word of ours, which the device does not know yet.
        unsafe { marks.data().cast::<u32>().write(0) };
        let mut nccl =
            Self { link: Arc::new(Link { api, comm, stream, marks, queued_marks: 0.into(), timeout }), watcher: None };
        // SAFETY: it is live.
        nccl.link.with(|comm| unsafe { api.settle(comm, timeout, ABSENCE) })?;
        let (link, (sender, stop)) = (nccl.link.clone(), channel());
        nccl.watcher = Some((sender, spawn(move || drop(link.watch(&stop)))?));
        Ok(Arc::new(nccl))
    }

    pub fn abort(&self, failure: Error) {
        let _ = self.link.with(|_| Err(failure));
    }

    pub fn start(&self, queue: &Queue, sends: &[Transfer], receives: &[Transfer]) -> Result<()> {
        // A graph must not keep the tensors, or their scratch would never be free.
        let [sends, receives] = [sends, receives].map(|all| {
            all.iter().map(|(rank, tensor)| (*rank as i32, Shared(tensor.data()), tensor.bytes())).collect::<Vec<_>>()
        });
        let link = self.link.clone();
        cuda_of(queue).call(move |source| {
            let api = &link.api;
            // SAFETY: dense device memory of these sizes, which stays until the exchange is finished. The group always ends.
            link.submit(source, |comm, stream| unsafe {
                api.check((api.ncclGroupStart)())?;
                let sent =
                    sends.iter().map(|(to, data, bytes)| (api.ncclSend)(data.0, *bytes, BYTES, *to, comm, stream));
                let received = receives
                    .iter()
                    .map(|(from, data, bytes)| (api.ncclRecv)(data.0, *bytes, BYTES, *from, comm, stream));
                let queued = sent.chain(received).try_for_each(|status| api.check(status).map(drop));
                queued.and(api.check((api.ncclGroupEnd)()).map(drop))
            })
        })
    }

    pub fn finish(&self, queue: &Queue) -> Result<()> {
        let (link, done) = (self.link.clone(), Event::new(&self.link.stream.gpu)?);
        cuda_of(queue).call(move |stream| done.record(link.stream.raw).and_then(|()| done.hold(stream.raw)))
    }

    pub fn lend(&self, queue: &Queue, body: impl FnOnce(Comm, *mut c_void) -> Result<()>) -> Result<()> {
        cuda_of(queue).decline_recording("NCCL")?;
        self.link.submit(&cuda_of(queue).stream, body).and_then(|()| self.finish(queue))
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        let (Link { api, stream, timeout, .. }, _bound) = (&*self.link, self.link.stream.gpu.bind());
        // The watcher ends this wait if it would not end by itself.
        let _ = stream.wait();
        if let Some((sender, thread)) = self.watcher.take() {
            drop(sender);
            let _ = thread.join();
        }
        // An abort could lose what was sent last.
        // SAFETY: it is live, and is destroyed once.
        unsafe {
            let _ = self
                .link
                .with(|comm| api.check((api.ncclCommFinalize)(comm)).and_then(|_| api.settle(comm, *timeout, SILENCE)));
            lock(&self.link.comm).take().map(|comm| (api.ncclCommDestroy)(comm.0));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::UniqueId;

    #[test]
    fn an_id_is_256_digits() {
        assert_eq!(UniqueId::parse(&format!("{}\n", "0A".repeat(128))).unwrap().0, [10; 128]);
        assert!(
            ["0".repeat(255), "0".repeat(258), "é".repeat(128), "g".repeat(256)]
                .iter()
                .all(|text| UniqueId::parse(text).is_err())
        );
    }
}
