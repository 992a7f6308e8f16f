//! Who may read or write a tensor's memory, and until when.
//!
//! Views share memory, and operations write through shared references, as kernels do. So Rust's borrow checker cannot keep a
//! reader from a writer, and a lock does it at run time. The lock never waits: a conflict is an error.

use crate::{Device, Error, Result, Tensor, ensure, error};
use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicU64, AtomicUsize};

/// The bits of a lock's state. The lower ones count readers.
const WRITER: usize = 1 << (usize::BITS - 1);
const FROZEN: usize = WRITER >> 1;

/// What the holder of a tensor may do with its elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Permission {
    /// Nothing: the tensor only gives a shape.
    ShapeOnly,
    Read,
    Write,
}

/// Allows many readers or one writer of some memory, and can end the loans of that memory.
#[derive(Debug, Default)]
pub struct AccessLock {
    state: AtomicUsize,
    /// A borrowed tensor is valid while this has the value that it had when the tensor was lent.
    generation: AtomicU64,
}

/// Holds an [`AccessLock`] until it drops.
#[must_use]
pub struct AccessGuard {
    lock: Arc<AccessLock>,
    /// What this guard added to the lock's state.
    share: usize,
}

impl Drop for AccessGuard {
    fn drop(&mut self) {
        self.lock.state.fetch_sub(self.share, Release);
    }
}

impl AccessLock {
    /// Keeps writers out, this thread's too.
    pub fn shared(self: &Arc<Self>) -> Result<AccessGuard> {
        let joined = self.state.fetch_update(Acquire, Acquire, |state| (state & WRITER == 0).then_some(state + 1));
        joined.map(|_| AccessGuard { lock: self.clone(), share: 1 }).map_err(|_| error!(State, "it is being written"))
    }

    /// Keeps readers and writers out, this thread's too.
    pub fn exclusive(self: &Arc<Self>) -> Result<AccessGuard> {
        match self.state.compare_exchange(0, WRITER, Acquire, Acquire) {
            Ok(_) => Ok(AccessGuard { lock: self.clone(), share: WRITER }),
            Err(state) if state & FROZEN != 0 => Err(error!(State, "`as_slice` has made it read-only")),
            Err(_) => Err(error!(State, "it is in use elsewhere")),
        }
    }

    /// Keeps writers out for ever.
    pub(crate) fn freeze(self: &Arc<Self>) -> Result<()> {
        let _reading = self.shared()?;
        self.state.fetch_or(FROZEN, AcqRel);
        Ok(())
    }

    pub(crate) fn is_frozen(&self) -> bool {
        self.state.load(Acquire) & FROZEN != 0
    }

    pub(crate) fn generation(&self) -> u64 {
        self.generation.load(Acquire)
    }
}

impl AccessGuard {
    /// Makes every tensor that was lent under this lock invalid. Under an exclusive guard, none of them is still being read.
    pub fn end_loans(&self) {
        self.lock.generation.fetch_add(1, AcqRel);
    }
}

/// The locks that a thread holds through [`Access::run`], innermost first, so that an operation can call others.
struct Frame<'a> {
    /// Sorted by the lock's address.
    claims: &'a [(&'a Arc<AccessLock>, Permission)],
    outer: *const Frame<'a>,
}

thread_local! {
    static INNERMOST: Cell<*const Frame<'static>> = const { Cell::new(std::ptr::null()) };
}

/// How this thread holds a lock, if it does.
pub(crate) fn held(lock: &Arc<AccessLock>) -> Option<Permission> {
    // SAFETY: `HeldAccess::enter` keeps a frame, and those outside it, alive for as long as it is the innermost.
    let frame = |pointer: *const Frame<'static>| unsafe { pointer.as_ref() };
    std::iter::successors(frame(INNERMOST.get()), |inner| frame(inner.outer)).find_map(|frame| {
        let index = frame.claims.binary_search_by_key(&Arc::as_ptr(lock), |(lock, _)| Arc::as_ptr(lock)).ok()?;
        Some(frame.claims[index].1)
    })
}

/// The access that a thread holds, for the workers that do its work.
#[derive(Clone, Copy)]
pub struct HeldAccess(*const Frame<'static>);

// SAFETY: frames are never changed, and `enter` is what makes following the pointer sound.
unsafe impl Sync for HeldAccess {}

impl HeldAccess {
    pub fn of_this_thread() -> Self {
        Self(INNERMOST.get())
    }

    /// Runs `body` with this access in place of the thread's own.
    ///
    /// # Safety
    /// The thread that holds the access waits for `body`, and meanwhile makes no write that safe code could race with.
    pub unsafe fn enter<T>(self, body: impl FnOnce() -> T) -> T {
        struct Restore(*const Frame<'static>);
        impl Drop for Restore {
            fn drop(&mut self) {
                INNERMOST.set(self.0);
            }
        }
        let _restore = Restore(INNERMOST.replace(self.0));
        body()
    }
}

/// The tensors that one operation reads and writes. [`Access::run`] checks them, and keeps other threads out meanwhile.
///
/// ```
/// # use rillet_base::{Access, HOST, Tensor};
/// let (x, out) = (Tensor::from_f32(vec![1.0], &[1]), Tensor::from_f32(vec![0.0], &[1]));
/// Access::on(HOST).reads([&x]).writes([&out]).run(|| {
///     // SAFETY: this access may write `out`, and has no other thread.
///     unsafe { out.write(&[0], &x.to_vec::<f32>()) };
///     Ok(())
/// })?;
/// # Ok::<(), rillet_base::Error>(())
/// ```
#[derive(Default)]
#[must_use]
pub struct Access<'a> {
    device: Option<Device>,
    claims: Vec<(&'a Arc<AccessLock>, Permission)>,
    borrowed: Vec<&'a Tensor>,
    refusal: Option<Error>,
}

impl<'a> Access<'a> {
    /// For an operation that takes tensors of any device, such as a copy.
    pub fn new() -> Self {
        Self::default()
    }

    /// For an operation whose tensors must all be on `device`.
    pub fn on(device: Device) -> Self {
        Self { device: Some(device), ..Self::default() }
    }

    /// `tensors` may be an array, or an `Option` for an optional input.
    pub fn reads(self, tensors: impl IntoIterator<Item = &'a Tensor>) -> Self {
        tensors.into_iter().fold(self, |access, tensor| access.with(tensor, Permission::Read))
    }

    /// The operation may read these too.
    pub fn writes(self, tensors: impl IntoIterator<Item = &'a Tensor>) -> Self {
        tensors.into_iter().fold(self, |access, tensor| access.with(tensor, Permission::Write))
    }

    /// Holds the lock of something that is no tensor, such as a KV store.
    pub fn holds(mut self, lock: &'a Arc<AccessLock>, permission: Permission) -> Self {
        self.claims.push((lock, permission));
        self
    }

    fn with(mut self, tensor: &'a Tensor, wanted: Permission) -> Self {
        if self.device.is_some_and(|device| device != tensor.device()) {
            let place = if tensor.on_host() { "the host" } else { "another device" };
            self.refusal = Some(error!(InvalidArgument, "{tensor:?} is on {place}; copy it to this device first"));
        } else if tensor.permission() < wanted {
            let state =
                if tensor.permission() == Permission::Read { "is read-only" } else { "has no elements to read" };
            self.refusal = Some(error!(InvalidArgument, "{tensor:?} {state}"));
        }
        self.claims.extend(tensor.lock().map(|lock| (lock, wanted)));
        self.borrowed.extend(Some(tensor).filter(|tensor| tensor.is_borrowed()));
        self
    }

    pub fn run<T>(mut self, body: impl FnOnce() -> Result<T>) -> Result<T> {
        self.refusal.map_or(Ok(()), Err)?;
        if self.claims.is_empty() {
            return body();
        }
        // Each lock is taken once, for the most that any of its tensors needs.
        self.claims.sort_unstable_by_key(|(lock, wanted)| (Arc::as_ptr(lock), std::cmp::Reverse(*wanted)));
        self.claims.dedup_by_key(|(lock, _)| Arc::as_ptr(lock));
        self.claims.retain(|(lock, wanted)| held(lock).is_none_or(|held| held < *wanted));
        let take = |(lock, wanted): &(&Arc<AccessLock>, Permission)| match wanted {
            Permission::Write => lock.exclusive().map_err(|error| error.within("an output cannot be written")),
            _ => lock.shared().map_err(|error| error.within("an input cannot be read")),
        };
        let _guards = self.claims.iter().map(take).collect::<Result<Vec<_>>>()?;
        for tensor in self.borrowed {
            ensure!(tensor.is_valid(), State, "{}", tensor.ended_loan());
        }
        let frame = Frame { claims: &self.claims, outer: INNERMOST.get() };
        // SAFETY: the frame is this thread's own, and outlives `body`.
        unsafe { HeldAccess(std::ptr::from_ref(&frame).cast()).enter(body) }
    }
}

#[cfg(test)]
mod tests {
    #![forbid(unsafe_code)]

    use super::*;
    use crate::HOST;

    fn write(tensor: &Tensor) -> Result<()> {
        Access::new().writes([tensor]).run(|| Ok(()))
    }

    fn pair() -> Tensor {
        Tensor::from_f32(vec![1.0, 2.0], &[2])
    }

    #[test]
    fn no_view_is_written_while_a_slice_lives() {
        let tensor = pair();
        let view = tensor.slice(0, 1..2);
        assert!(tensor.with_slice(|_: &[f32]| write(&view)).unwrap().is_err() && write(&view).is_ok());
        assert_eq!(tensor.as_slice::<f32>(), [1.0, 2.0]);
        assert!(write(&view).unwrap_err().message.contains("read-only"));
    }

    #[test]
    fn a_writer_keeps_out_other_threads_and_not_its_own_operations() {
        let tensor = pair();
        let read = || Access::new().reads([&tensor]).run(|| Ok(()));
        let elsewhere = || std::thread::scope(|scope| scope.spawn(|| (read().is_ok(), write(&tensor).is_ok())).join());
        let writing = Access::new().reads([&tensor]).writes([&tensor]).run(|| {
            read().and(write(&tensor))?;
            assert!(tensor.with_slice(|_: &[f32]| ()).is_err());
            Ok(elsewhere().unwrap())
        });
        assert_eq!(writing.unwrap(), (false, false));
        assert_eq!(Access::new().reads([&tensor]).run(|| Ok(elsewhere().unwrap())).unwrap(), (true, false));
        assert_eq!(elsewhere().unwrap(), (true, true));
    }

    #[test]
    fn a_view_that_repeats_elements_is_read_only() {
        let tensor = Tensor::from_f32(vec![0.0; 6], &[1, 6]);
        assert!(write(&tensor.broadcast(&[2, 6])).is_err() && write(&tensor.strided(0, &[3, 3], &[1, 1])).is_err());
        assert!(write(&tensor.broadcast(&[1, 6])).is_ok() && write(&tensor.strided(2, &[2, 3], &[3, -1])).is_ok());
    }

    #[test]
    fn a_tensor_of_another_device_is_refused() {
        let (tensor, gpu) = (pair(), Device { kind: rillet_abi::DEVICE_CUDA, index: 0 });
        assert!(Access::on(HOST).reads([&tensor]).run(|| Ok(())).is_ok());
        assert!(Access::on(gpu).reads([&tensor]).run(|| Ok(())).unwrap_err().message.contains("on the host"));
    }
}
