//! Ctrl-C, SIGTERM and a closed terminal, for commands that write files. The first stops the work in good order, and the second ends
//! the program.

use crate::platform;
use rillet_base::lock;
use rillet_rs::{Canceller, Sampler};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::sync::{Arc, Mutex, Once, Weak};

static EXIT_CODE: AtomicU8 = AtomicU8::new(0);
static LETS_CALLS_FINISH: AtomicBool = AtomicBool::new(false);
static SAMPLERS: Mutex<Vec<Weak<Canceller>>> = Mutex::new(Vec::new());
static PARTIAL_FILES: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn on_signal(signal: i32) {
    if EXIT_CODE.swap(128 + signal as u8, Ordering::SeqCst) != 0 {
        lock(&PARTIAL_FILES).iter().for_each(|path| _ = std::fs::remove_file(path));
        platform::exit_at_once(128 + signal);
    }
    lock(&SAMPLERS).iter().filter_map(Weak::upgrade).for_each(|sampler| sampler.cancel());
}

/// Until this is called, a signal simply ends the program.
pub fn watch() {
    static START: Once = Once::new();
    START.call_once(|| platform::watch_signals(on_signal));
}

/// Names a partial file that a second signal must remove.
pub fn removes(partial: PathBuf) {
    lock(&PARTIAL_FILES).push(partial);
}

/// An interrupt cancels the sampler's step, for as long as the result is kept.
#[must_use]
pub fn cancels(sampler: &Sampler) -> Arc<Canceller> {
    let canceller = Arc::new(sampler.canceller());
    lock(&SAMPLERS).push(Arc::downgrade(&canceller));
    exit_code().inspect(|_| canceller.cancel());
    canceller
}

/// Sets whether the library's calls go on after a signal, for a command that stops by itself and then has more to do.
pub fn let_calls_finish(lets: bool) {
    LETS_CALLS_FINISH.store(lets, Ordering::SeqCst);
}

pub fn cancels_calls() -> bool {
    exit_code().is_some() && !LETS_CALLS_FINISH.load(Ordering::SeqCst)
}

/// The conventional exit code of the signal, once one has come.
pub fn exit_code() -> Option<u8> {
    Some(EXIT_CODE.load(Ordering::SeqCst)).filter(|code| *code != 0)
}
