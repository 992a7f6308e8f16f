//! Which calls are running, so that a callback cannot pull an object from under one.

use crate::lock;
use rillet_base::{Result, ensure};
use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

static RUNNING: AtomicUsize = AtomicUsize::new(0);
/// What callbacks have released. A garbage collector may do so at any time.
static POSTPONED: Mutex<Vec<Box<dyn Send>>> = Mutex::new(Vec::new());

thread_local! {
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

pub fn in_callback<T>(callback: impl FnOnce() -> T) -> T {
    let outer = IN_CALLBACK.replace(true);
    let result = callback();
    IN_CALLBACK.set(outer);
    result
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
    RUNNING.fetch_add(1, Ordering::SeqCst);
    let _running = Running;
    call()
}

pub fn dispose(object: Box<dyn Send>) {
    if IN_CALLBACK.get() { lock(&POSTPONED).push(object) } else { counted(|| drop(object)) }
}
