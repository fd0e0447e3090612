//! Adds up the samples of one stage.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::{
    Slo,
    sample::{CountedBy, Ending, Sample},
    summary::Summary,
};

/// Causes and workers are named by the other side, so there has to be an end to them. The rest count as `other`.
const MAX_CAUSES: usize = 32;
const MAX_WORKERS: usize = 20_000;
/// The JSON lists this many requests one by one, and the timeline covers a week.
const MAX_LISTED: u64 = 2_000_000;
const MAX_SECONDS: usize = 7 * 24 * 3600;

/// Failed requests are in none of the latencies and token counts. Cut ones are, as far as they got.
#[derive(Debug, Default)]
pub struct Stats {
    slo: Option<Slo>,
    pub sent: u64,
    pub open: u64,
    pub peak_open: u64,
    pub completed: u64,
    pub failed: u64,
    pub cut: u64,
    /// Cut before their first token, and cut when they had already missed the SLO.
    pub starved: u64,
    cut_too_late: u64,
    /// Completed without any output.
    pub empty: u64,
    pub last_sent: Duration,
    /// Due before the deadline, but not sent by then.
    pub unsent: u64,
    /// Completed within the SLO.
    pub good: u64,
    pub route: Summary,
    pub ttft: Summary,
    pub tpot: Summary,
    pub itl: Summary,
    pub end_to_end: Summary,
    pub service_ttft: Summary,
    pub service: Summary,
    /// Of all requests.
    pub send_lag: Summary,
    /// The tester got no time until well after the stage was over. No lag shows that, since nothing more was sent.
    pub overslept: bool,
    pub input_tokens: u64,
    pub output_tokens: u64,
    /// The least trustworthy source that any request needed.
    pub input_source: CountedBy,
    pub output_source: CountedBy,
    /// Cached tokens and all prompt tokens, of the requests for which the engine told.
    pub cached: Option<(u64, u64)>,
    pub failures: BTreeMap<String, Failures>,
    pub workers: BTreeMap<Arc<str>, WorkerStats>,
    pub timeline: Vec<Second>,
    /// In seconds, in the order of sending, failures included.
    pub latencies: Vec<f32>,
    pub queue_times: Vec<f32>,
    /// By client and request: the send time and then each frame's, in seconds from the stage's start.
    pub raw_ticks: Option<BTreeMap<u32, Vec<Vec<f64>>>>,
}

#[derive(Debug, serde::Serialize)]
pub struct Failures {
    pub count: u64,
    pub example: String,
}

#[derive(Debug, Default)]
pub struct WorkerStats {
    pub price: Option<f64>,
    pub completed: u64,
    pub failed: u64,
    pub output_tokens: u64,
    /// Over its completed requests.
    pub service_time: Duration,
    pub completed_tokens: u64,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Second {
    pub output_tokens: f32,
    pub failed: f32,
    /// The time that requests were open in it, which is also their mean number.
    pub open: f32,
    /// Over the requests that were due in it: the summed wait for their first output, and their number.
    pub wait: f32,
    pub waits: f32,
}

impl Stats {
    pub fn new(slo: Option<Slo>, keep_ticks: bool) -> Self {
        Self {
            slo,
            raw_ticks: keep_ticks.then(BTreeMap::new),
            ..Self::default()
        }
    }

    /// Returns the request's number.
    pub fn open(&mut self, at: Duration) -> u64 {
        self.second(at);
        self.last_sent = at;
        self.open += 1;
        self.peak_open = self.peak_open.max(self.open);
        self.sent += 1;
        self.sent - 1
    }

    /// Returns how many are still open.
    pub fn close(&mut self, sample: &Sample) -> u64 {
        self.open -= 1;
        self.send_lag.add(sample.send_lag());
        self.list(sample);
        self.add_to_worker(sample);
        self.add_to_timeline(sample);
        match &sample.ending {
            Ending::Failed(failure) => {
                self.failed += 1;
                let (cause, example) = (
                    bounded(&self.failures, failure.cause.clone(), MAX_CAUSES),
                    &failure.detail,
                );
                self.failures
                    .entry(cause)
                    .or_insert_with(|| Failures {
                        count: 0,
                        example: example.clone(),
                    })
                    .count += 1;
                return self.open;
            }
            Ending::Cut => {
                self.cut += 1;
                self.starved += u64::from(sample.ticks.is_empty());
                self.cut_too_late += u64::from(self.slo.is_some_and(|slo| !slo.is_met_by(sample)));
            }
            Ending::Completed => {
                self.completed += 1;
                self.empty += u64::from(sample.output.tokens == 0);
                self.good += u64::from(self.slo.is_some_and(|slo| slo.is_met_by(sample)));
                self.end_to_end.add(sample.end_to_end());
                self.service.add(sample.service_time());
            }
        }
        if sample.ending == Ending::Completed || !sample.ticks.is_empty() {
            self.add_output(sample);
        }
        self.open
    }

    /// The share of requests that met the SLO. A failed or unsent one did not.
    pub fn attainment(&self) -> f64 {
        self.good as f64
            / (self.completed + self.failed + self.unsent + self.cut_too_late).max(1) as f64
    }

    pub fn has_slo(&self) -> bool {
        self.slo.is_some()
    }

    pub fn is_hopeless(&self, failures: u64) -> bool {
        self.completed == 0 && self.failed >= failures
    }

    fn add_output(&mut self, sample: &Sample) {
        self.route.extend(sample.route_time());
        self.ttft.extend(sample.ttft());
        self.service_ttft.extend(sample.service_ttft());
        self.tpot.extend(sample.tpot());
        self.itl.extend(sample.gaps());
        self.input_tokens += u64::from(sample.input.tokens);
        self.output_tokens += u64::from(sample.output.tokens);
        self.input_source = self.input_source.max(sample.input.source);
        self.output_source = self.output_source.max(sample.output.source);
        if let Some(cached) = sample.cached {
            let (hits, all) = self.cached.get_or_insert_default();
            *hits += u64::from(cached);
            *all += u64::from(sample.input.tokens);
        }
    }

    fn list(&mut self, sample: &Sample) {
        for (list, value) in [
            (&mut self.latencies, sample.end_to_end()),
            (&mut self.queue_times, sample.sent - sample.due),
        ] {
            if sample.number < MAX_LISTED {
                list.resize(list.len().max(sample.number as usize + 1), 0.0);
                list[sample.number as usize] = value.as_secs_f32();
            }
        }
        if let Some(clients) = &mut self.raw_ticks {
            let sent = (sample.sent - sample.stage_start).as_micros() as u64;
            let ticks = [0]
                .iter()
                .chain(&sample.ticks)
                .map(|tick| (sent + tick) as f64 / 1e6);
            clients
                .entry(sample.client)
                .or_default()
                .push(ticks.collect());
        }
    }

    fn add_to_worker(&mut self, sample: &Sample) {
        let Some(name) = sample.worker.clone() else {
            return;
        };
        let worker = self
            .workers
            .entry(bounded(&self.workers, name, MAX_WORKERS))
            .or_default();
        worker.price = sample.price;
        match sample.ending {
            Ending::Failed(_) => return worker.failed += 1,
            Ending::Cut => {}
            Ending::Completed => {
                worker.completed += 1;
                worker.service_time += sample.service_time();
                worker.completed_tokens += u64::from(sample.output.tokens);
            }
        }
        worker.output_tokens += u64::from(sample.output.tokens);
    }

    fn add_to_timeline(&mut self, sample: &Sample) {
        let [due, sent, ended] =
            [sample.due, sample.sent, sample.ended].map(|time| time - sample.stage_start);
        let failed = matches!(sample.ending, Ending::Failed(_));
        self.second(ended).failed += f32::from(failed);
        // A plain reply's tokens were made at some time while it was open.
        let plain_rate = if failed || !sample.ticks.is_empty() {
            0.0
        } else {
            sample.output.tokens as f32 / (ended - sent).as_secs_f32().max(1e-6)
        };
        for start in (sent.as_secs()..=ended.as_secs()).map(Duration::from_secs) {
            let overlap =
                (ended.min(start + Duration::from_secs(1)) - sent.max(start)).as_secs_f32();
            let second = self.second(start);
            second.open += overlap;
            second.output_tokens += plain_rate * overlap;
        }
        if failed {
            return;
        }
        // A frame is not a token, so each frame gets an equal share of the request's count.
        let share = sample.output.tokens as f32 / sample.ticks.len() as f32;
        sample.ticks.iter().for_each(|&tick| {
            self.second(sent + Duration::from_micros(tick))
                .output_tokens += share
        });
        if let Some(wait) = sample
            .ttft()
            .or((sample.ending == Ending::Completed).then(|| sample.end_to_end()))
        {
            let second = self.second(due);
            second.wait += wait.as_secs_f32();
            second.waits += 1.0;
        }
    }

    fn second(&mut self, at: Duration) -> &mut Second {
        let index = (at.as_secs() as usize).min(MAX_SECONDS);
        if self.timeline.len() <= index {
            self.timeline.resize(index + 1, Second::default());
        }
        &mut self.timeline[index]
    }
}

fn bounded<K: Ord + From<&'static str>, V>(map: &BTreeMap<K, V>, key: K, limit: usize) -> K {
    if map.len() < limit || map.contains_key(&key) {
        key
    } else {
        "other".into()
    }
}
