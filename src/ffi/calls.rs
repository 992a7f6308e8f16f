//! The crossings between the host's code and ours. A call gets the stack and the floating-point environment that it needs,
//! and is counted, so that a callback cannot pull an object from under it.

use crate::lock;
use crate::platform::{FloatEnvironment, sleep_if_thread_ends};
use rillet_base::{Result, ensure};
use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

/// A call that finds less stack than this left moves to a stack of its own. The header states both sizes.
const LEAST_STACK: usize = 512 << 10;
const OWN_STACK: usize = 8 << 20;

static RUNNING: AtomicUsize = AtomicUsize::new(0);
/// Handles that callbacks have released, to be freed once no call is running. A garbage collector may release one at any
/// time.
static POSTPONED: Mutex<Vec<Box<dyn Send>>> = Mutex::new(Vec::new());

thread_local! {
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
    /// The host's floating-point environment, while this thread runs our code.
    static HOST_FLOATS: Cell<Option<FloatEnvironment>> = const { Cell::new(None) };
}

/// `callback` calls the host's function, and does nothing else.
pub fn in_callback(callback: &mut dyn FnMut()) {
    let (outer, host_floats) = (IN_CALLBACK.replace(true), HOST_FLOATS.take());
    host_floats.iter().for_each(FloatEnvironment::restore);
    sleep_if_thread_ends(callback);
    HOST_FLOATS.set(host_floats.map(|_| FloatEnvironment::reset()));
    IN_CALLBACK.set(outer);
}

/// Runs our code with no floating-point traps and on enough stack. Threads that it starts inherit the environment.
fn from_host<T>(call: impl FnOnce() -> T) -> T {
    struct Entered(Option<FloatEnvironment>);
    impl Drop for Entered {
        fn drop(&mut self) {
            HOST_FLOATS.replace(self.0).iter().for_each(FloatEnvironment::restore);
        }
    }
    let _entered = Entered(HOST_FLOATS.replace(Some(FloatEnvironment::reset())));
    stacker::maybe_grow(LEAST_STACK, OWN_STACK, call)
}

pub fn forbid_callback() -> Result<()> {
    ensure!(!IN_CALLBACK.get(), State, "a callback cannot make this call; note what is wanted, and do it afterwards");
    Ok(())
}

/// Runs a call of the API. The last to end frees what was postponed.
pub fn counted<T>(call: impl FnOnce() -> T) -> T {
    struct Running;
    impl Drop for Running {
        fn drop(&mut self) {
            if RUNNING.fetch_sub(1, Ordering::SeqCst) == 1 && !IN_CALLBACK.get() && !std::thread::panicking() {
                // Under the lock no more is added, so all that is there was released by calls that have ended.
                let mut postponed = lock(&POSTPONED);
                let idle = RUNNING.load(Ordering::SeqCst) == 0;
                let freed = if idle { std::mem::take(&mut *postponed) } else { Vec::new() };
                drop((postponed, freed));
            }
        }
    }
    from_host(|| {
        RUNNING.fetch_add(1, Ordering::SeqCst);
        let _running = Running;
        call()
    })
}

pub fn dispose(object: Box<dyn Send>) {
    if IN_CALLBACK.get() { lock(&POSTPONED).push(object) } else { counted(|| drop(object)) }
}
