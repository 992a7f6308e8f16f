//! Where log messages and progress go: to the caller's callbacks, on the caller's thread, and for warnings also into
//! descriptions.

use crate::ffi::calls::in_callback;
use crate::lock;
use rillet_abi as abi;
use rillet_base::ffi::c_string;
use rillet_base::{Result, ensure};
use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};

const MOST_WARNINGS: usize = 64;
const MOST_WARNING_CHARACTERS: usize = 2000;
/// A job that nothing waits for drops its later reports. Its warnings are still described.
const MOST_UNDELIVERED_REPORTS: usize = 1024;

pub enum Report {
    Log { level: i32, message: String },
    Progress { stage: String, done: u64, total: u64 },
}

/// The latest distinct warnings, oldest first.
#[derive(Clone, Default)]
struct Warnings(Arc<Mutex<VecDeque<String>>>);

impl Warnings {
    fn add(&self, message: &str) {
        let message: String = message.chars().take(MOST_WARNING_CHARACTERS).collect();
        let mut messages = lock(&self.0);
        messages.retain(|earlier| *earlier != message);
        if messages.len() == MOST_WARNINGS {
            messages.pop_front();
        }
        messages.push_back(message);
    }
}

#[derive(Clone)]
pub struct Reporter {
    callbacks: abi::Callbacks,
    /// The most detailed `abi::LOG_*` level that the log callback is given.
    level: i32,
    runtime_warnings: Warnings,
    /// The warnings of the object that this reports for.
    own_warnings: Warnings,
    /// A job's thread is not the caller's, so its reports wait here for the call that waits for the job.
    outbox: Option<SyncSender<Report>>,
}

// SAFETY: `rillet.h` tells the caller that callbacks run on any thread that calls in.
unsafe impl Send for Reporter {}
// SAFETY: as above.
unsafe impl Sync for Reporter {}

impl Reporter {
    /// A runtime's reporter. `level` is the value of its option `log_level`.
    pub fn new(callbacks: abi::Callbacks, level: &str) -> Self {
        let level = match level {
            "warning" => abi::LOG_WARNING,
            "info" => abi::LOG_INFO,
            _ => abi::LOG_DEBUG,
        };
        let warnings = Warnings::default();
        Self { callbacks, level, runtime_warnings: warnings.clone(), own_warnings: warnings, outbox: None }
    }

    /// A reporter for an object of the runtime, which lists its own warnings.
    pub fn for_object(&self) -> Self {
        Self { own_warnings: Warnings::default(), ..self.clone() }
    }

    /// A reporter for a job of this object. Pass the receiver's reports to [`Self::deliver`].
    pub fn for_job(&self) -> (Self, Receiver<Report>) {
        let (outbox, reports) = sync_channel(MOST_UNDELIVERED_REPORTS);
        (Self { outbox: Some(outbox), ..self.clone() }, reports)
    }

    pub fn warnings(&self) -> Vec<String> {
        lock(&self.own_warnings.0).iter().cloned().collect()
    }

    pub fn log(&self, level: i32, message: &str) {
        if level <= abi::LOG_WARNING {
            self.runtime_warnings.add(message);
            self.own_warnings.add(message);
        }
        if level <= self.level && self.callbacks.log.is_some() {
            // Only progress can cancel.
            let _ = self.deliver(Report::Log { level, message: message.to_owned() });
        }
    }

    pub fn progress(&self, stage: &str, done: u64, total: u64) -> Result<()> {
        self.callbacks
            .progress
            .map_or(Ok(()), |_| self.deliver(Report::Progress { stage: stage.to_owned(), done, total }))
    }

    /// Calls the caller's callback. It fails when the progress callback cancels.
    pub fn deliver(&self, report: Report) -> Result<()> {
        if let Some(outbox) = &self.outbox {
            let _ = outbox.try_send(report);
            return Ok(());
        }
        match (report, self.callbacks) {
            (Report::Log { level, message }, abi::Callbacks { log: Some(log), user, .. }) => {
                let message = c_string(&message);
                // SAFETY: the caller's function, with its own pointer and a string.
                in_callback(&mut || unsafe { log(user, level, message.as_ptr()) });
            }
            (Report::Progress { stage, done, total }, abi::Callbacks { progress: Some(progress), user, .. }) => {
                let (name, mut answer) = (c_string(&stage), 0);
                // SAFETY: the caller's function, with its own pointer and a string.
                in_callback(&mut || answer = unsafe { progress(user, name.as_ptr(), done, total) });
                ensure!(answer == 0, Cancelled, "cancelled while {stage}");
            }
            _ => {}
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_distinct_warnings_are_kept_by_the_object_and_its_runtime() {
        let runtime = Reporter::new(abi::Callbacks::default(), "debug");
        let (object, other) = (runtime.for_object(), runtime.for_object());
        (0..100).chain([98]).for_each(|number| object.for_job().0.log(abi::LOG_WARNING, &number.to_string()));
        object.log(abi::LOG_INFO, "a choice");
        let expected: Vec<String> = (36..98).chain([99, 98]).map(|number| number.to_string()).collect();
        assert_eq!([object.warnings(), runtime.warnings()], [expected.clone(), expected]);
        assert!(other.warnings().is_empty());
    }
}
