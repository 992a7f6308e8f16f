//! Work that a plugin runs beside its calls, on a thread and a context of its own.

use super::{give, take_error, with_context};
use crate::context::Context;
use crate::ffi::Report;
use rillet_abi as abi;
use rillet_base::{Result, catch_panic, error, ffi};
use std::cell::Cell;
use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::thread::JoinHandle;
use std::time::Duration;

/// How often a wait looks for reports, and for a request to cancel.
const POLL: Duration = Duration::from_millis(5);

struct Job {
    outcome: Receiver<Result<()>>,
    /// The outcome, while the reports that came before it are delivered. One of those may cancel the wait.
    finished: Cell<Option<Result<()>>>,
    reports: Receiver<Report>,
    cancel: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Drop for Job {
    fn drop(&mut self) {
        self.cancel.store(true, Ordering::Relaxed);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

pub unsafe extern "C" fn start(
    context: *mut abi::Context,
    body: unsafe extern "C" fn(*mut c_void, *mut abi::Context) -> *mut abi::Error,
    user: *mut c_void,
    job: *mut *mut abi::Job,
) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header, and has agreed that `body` runs on another thread.
    unsafe {
        with_context(context, |context| {
            let (job, mut own, user) = (
                ffi::output(job, "job")?,
                Context::new(&context.services, context.precision.clone(), context.model, &context.queue.account)?,
                user as usize,
            );
            let (reporter, reports) = context.reporter.for_job();
            own.reporter = reporter;
            own.layout.set(context.layout());
            let (cancel, (sender, outcome)) = (own.cancel.clone(), channel());
            let work = move || {
                let _bound = own.services.device.bind()?;
                take_error(body(user as _, own.as_abi())).and_then(|()| own.queue.wait())
            };
            let thread = std::thread::Builder::new()
                .name("rillet-job".into())
                .spawn(move || drop(sender.send(catch_panic(work))));
            let thread = thread.map_err(|error| error!(OutOfMemory, "cannot start a thread: {error}"))?;
            job.write(give(Job { outcome, finished: Cell::default(), reports, cancel, thread: Some(thread) }));
            Ok(())
        })
    }
}

pub unsafe extern "C" fn wait(context: *mut abi::Context, job: *mut abi::Job) -> *mut abi::Error {
    // SAFETY: the plugin keeps to the header.
    unsafe {
        with_context(context, |context| {
            let job = ffi::reference(job.cast::<Job>(), "the job")?;
            loop {
                let finished = match job.finished.take().map_or_else(|| job.outcome.recv_timeout(POLL), Ok) {
                    Err(RecvTimeoutError::Disconnected) => return Err(error!(State, "the job has been waited for")),
                    received => received.ok(),
                };
                job.finished.set(finished);
                job.reports.try_iter().try_for_each(|report| context.reporter.deliver(report))?;
                match job.finished.take() {
                    Some(outcome) => return outcome,
                    None => context.check_cancelled()?,
                }
            }
        })
    }
}

pub unsafe extern "C" fn release(job: *mut abi::Job) {
    // SAFETY: `start` made it.
    unsafe { super::release::<Job, _>(job) }
}
