//! `/metrics`, in Prometheus's text format.

use super::queue::LANES;
use rillet_base::lock;
use serde_json::Value as Json;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

/// The upper bounds of a histogram's buckets, in seconds.
const BOUNDS: [f64; 11] = [0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, f64::INFINITY];

/// Each bucket's cumulative count, and the sum of all observations.
#[derive(Default)]
pub struct Histogram(Mutex<([u64; BOUNDS.len()], f64)>);

#[derive(Default)]
pub struct Metrics {
    /// By route and status.
    responses: Mutex<BTreeMap<(String, u16), u64>>,
    pub running: [AtomicUsize; 2],
    pub tokens: AtomicU64,
    pub denoising_steps: AtomicU64,
    pub cancelled: AtomicU64,
    pub queue_time: Histogram,
    pub first_token: Histogram,
}

/// A metric's samples, each as what follows the metric's name on its line.
type Samples = Vec<String>;

impl Histogram {
    pub fn observe(&self, time: Duration) {
        let ((counts, sum), seconds) = (&mut *lock(&self.0), time.as_secs_f64());
        counts.iter_mut().zip(BOUNDS).for_each(|(count, bound)| *count += u64::from(seconds <= bound));
        *sum += seconds;
    }

    fn samples(&self) -> Samples {
        let (counts @ [.., all], sum) = *lock(&self.0);
        let bucket = |(count, bound): (u64, f64)| {
            format!("_bucket{{le=\"{}\"}} {count}", bound.to_string().replace("inf", "+Inf"))
        };
        counts.into_iter().zip(BOUNDS).map(bucket).chain([format!("_sum {sum}"), format!("_count {all}")]).collect()
    }
}

impl Metrics {
    /// `route` is a pattern of the router's, so that clients cannot add labels.
    pub fn count_response(&self, route: &str, status: u16) {
        *lock(&self.responses).entry((route.to_owned(), status)).or_default() += 1;
    }

    /// `accepted` is each lane's requests that run or wait, and `runtime` is the runtime's description.
    pub fn to_text(&self, accepted: [usize; 2], runtime: &Json) -> String {
        let response = |((route, status), count): (&(String, u16), &u64)| {
            format!("{{route=\"{route}\",status=\"{status}\"}} {count}")
        };
        let running = self.running.each_ref().map(|count| count.load(Relaxed));
        let waiting = [0, 1].map(|lane| accepted[lane].saturating_sub(running[lane]));
        let by_lane = |counts: [usize; 2]| {
            LANES.iter().zip(counts).map(|(lane, count)| format!("{{kind=\"{lane}\"}} {count}")).collect()
        };
        let counter = |count: &AtomicU64| vec![format!(" {}", count.load(Relaxed))];
        let number = |value: &Json| value.as_u64().iter().map(|value| format!(" {value}")).collect();
        let metrics: [(&str, &str, &str, Samples); 11] = [
            ("responses_total", "counter", "HTTP responses", lock(&self.responses).iter().map(response).collect()),
            ("requests_running", "gauge", "Requests in the batch", by_lane(running)),
            ("requests_waiting", "gauge", "Requests in the queue", by_lane(waiting)),
            (
                "requests_cancelled_total",
                "counter",
                "Requests that were dropped before their end",
                counter(&self.cancelled),
            ),
            ("generated_tokens_total", "counter", "Tokens of replies", counter(&self.tokens)),
            ("denoising_steps_total", "counter", "Denoising steps of all requests", counter(&self.denoising_steps)),
            ("queue_seconds", "histogram", "From a request's arrival to its start", self.queue_time.samples()),
            (
                "time_to_first_token_seconds",
                "histogram",
                "From a request's arrival to its first token",
                self.first_token.samples(),
            ),
            (
                "memory_bytes",
                "gauge",
                "Memory that is allocated on the device",
                number(&runtime["memory"]["used_bytes"]),
            ),
            (
                "prefix_cache_bytes",
                "gauge",
                "The prefix cache's part of that",
                number(&runtime["prefix_cache"]["bytes"]),
            ),
            (
                "prefix_cache_hits_total",
                "counter",
                "Prompts that the prefix cache shortened",
                number(&runtime["prefix_cache"]["hits"]),
            ),
        ];
        let lines = |(name, kind, help, samples): (&str, &str, &str, Samples)| {
            let samples: String = samples.iter().map(|sample| format!("rillet_{name}{sample}\n")).collect();
            format!("# HELP rillet_{name} {help}.\n# TYPE rillet_{name} {kind}\n{samples}")
        };
        metrics.into_iter().map(lines).collect()
    }
}
