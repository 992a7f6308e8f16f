//! The signals that drain the server. Until the model is loaded, they simply end the program.

use crate::platform;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

const SIGINT: i32 = 2;

static IS_REQUESTED: AtomicBool = AtomicBool::new(false);
static WAS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

pub fn request() {
    IS_REQUESTED.store(true, Ordering::SeqCst);
}

pub fn is_requested() -> bool {
    IS_REQUESTED.load(Ordering::SeqCst)
}

/// From now on a signal requests the drain, and a second Ctrl-C ends the program. A second SIGTERM does not, since a service
/// manager sends one to every process, and the launcher of the ranks passes its own on.
pub fn watch() {
    static START: Once = Once::new();
    START.call_once(|| {
        platform::watch_signals(|signal| {
            if signal == SIGINT && WAS_INTERRUPTED.swap(true, Ordering::SeqCst) {
                platform::exit_at_once(128 + SIGINT);
            }
            request();
        });
    });
}

/// With ranks on CUDA, the process that the user started only launches them. It must outlive the drain, and tell rank 0 of it.
pub fn pass_signals_to_rank_zero() {
    rillet_rs::while_supervising(|rank_zero| {
        watch();
        if IS_REQUESTED.swap(false, Ordering::SeqCst) {
            platform::terminate(rank_zero);
        }
    });
}
