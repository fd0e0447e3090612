//! Adds up the samples of one stage.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{sample::Sample, summary::Summary};

/// Causes and workers are named by the other side, so there has to be an end to them. The rest count as `other`.
const MAX_CAUSES: usize = 32;
const MAX_WORKERS: usize = 20_000;

/// Latencies and tokens are those of the requests that succeeded.
#[derive(Debug, Default)]
pub struct Stats {
    start: Option<Instant>,
    pub open: u64,
    pub peak_open: u64,
    pub completed: u64,
    pub failed: u64,
    pub route: Summary,
    pub ttft: Summary,
    pub tpot: Summary,
    pub itl: Summary,
    pub end_to_end: Summary,
    pub input_tokens: u64,
    pub output_tokens: u64,
    /// Requests for which the engine gave no count.
    pub input_estimated: u64,
    pub output_estimated: u64,
    pub failures: BTreeMap<String, Failures>,
    pub workers: BTreeMap<Arc<str>, WorkerStats>,
    /// Output tokens in each second of the stage.
    pub tokens_by_second: Vec<f64>,
}

#[derive(Debug, serde::Serialize)]
pub struct Failures {
    pub count: u64,
    pub example: String,
}

#[derive(Debug, Default)]
pub struct WorkerStats {
    pub completed: u64,
    pub failed: u64,
    pub output_tokens: u64,
}

impl Stats {
    pub fn new(start: Instant) -> Self {
        Self { start: Some(start), ..Self::default() }
    }

    pub fn open(&mut self) {
        self.open += 1;
        self.peak_open = self.peak_open.max(self.open);
    }

    /// `None` is a request that the user interrupted, which is neither a success nor a failure.
    pub fn close(&mut self, sample: Option<&Sample>) {
        self.open -= 1;
        let Some(sample) = sample else { return };
        let worker = sample.worker.clone().map(|name| bounded(&self.workers, name, MAX_WORKERS));
        let worker = worker.map(|name| self.workers.entry(name).or_default());
        if let Some(failure) = &sample.failure {
            worker.into_iter().for_each(|worker| worker.failed += 1);
            self.failed += 1;
            let first = || Failures { count: 0, example: failure.detail.clone() };
            self.failures
                .entry(bounded(&self.failures, failure.cause.clone(), MAX_CAUSES))
                .or_insert_with(first)
                .count += 1;
            return;
        }
        if let Some(worker) = worker {
            worker.completed += 1;
            worker.output_tokens += u64::from(sample.output.count);
        }
        self.completed += 1;
        self.route.extend(sample.route_time());
        self.ttft.extend(sample.ttft());
        self.tpot.extend(sample.tpot());
        self.itl.extend(sample.gaps());
        self.end_to_end.add(sample.end_to_end());
        self.input_tokens += u64::from(sample.prompt.count);
        self.output_tokens += u64::from(sample.output.count);
        self.input_estimated += u64::from(sample.prompt.estimated);
        self.output_estimated += u64::from(sample.output.estimated);
        self.spread_tokens(sample);
    }

    pub fn is_hopeless(&self, failures: u64) -> bool {
        self.completed == 0 && self.failed >= failures
    }

    /// A frame is not a token, so each frame gets an equal share of the request's count.
    fn spread_tokens(&mut self, sample: &Sample) {
        let sent = sample.sent - self.start.unwrap_or(sample.sent);
        let share = f64::from(sample.output.count) / sample.ticks.len() as f64;
        for &tick in &sample.ticks {
            let second = (sent + Duration::from_micros(tick)).as_secs() as usize;
            if self.tokens_by_second.len() <= second {
                self.tokens_by_second.resize(second + 1, 0.0);
            }
            self.tokens_by_second[second] += share;
        }
    }
}

fn bounded<K: Ord + From<&'static str>, V>(map: &BTreeMap<K, V>, key: K, limit: usize) -> K {
    if map.len() < limit || map.contains_key(&key) { key } else { "other".into() }
}
