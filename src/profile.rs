//! The time and the peak memory of each stage. A stage is a plugin's trace range, and includes those within it.

use crate::device::Queue;
use crate::lock;
use rillet_base::Map;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

#[derive(Default)]
pub struct Profile(Mutex<BTreeMap<String, Totals>>);

#[derive(Default)]
struct Totals {
    count: usize,
    seconds: f64,
    peak_bytes: usize,
}

pub struct OpenStage {
    name: String,
    start: Instant,
    peak: Arc<AtomicUsize>,
}

/// A fault of the device is left for the next call that can report it.
fn drain(queue: &Queue) {
    let _ = queue.cuda.as_ref().map(|cuda| cuda.stream.wait());
}

impl OpenStage {
    pub fn begin(queue: &Queue, name: String) -> Self {
        drain(queue);
        Self { name, start: Instant::now(), peak: queue.device.ledger.watch() }
    }
}

impl Profile {
    pub fn end(&self, queue: &Queue, OpenStage { name, start, peak }: OpenStage) {
        drain(queue);
        let mut stages = lock(&self.0);
        let totals = stages.entry(name).or_default();
        totals.count += 1;
        totals.seconds += start.elapsed().as_secs_f64();
        totals.peak_bytes = totals.peak_bytes.max(peak.load(Ordering::Relaxed));
    }

    pub fn describe(&self) -> Map {
        lock(&self.0).iter().fold(Map::new(), |all, (name, Totals { count, seconds, peak_bytes })| {
            all.with(name, Map::new().with("count", *count).with("seconds", *seconds).with("peak_bytes", *peak_bytes))
        })
    }
}
