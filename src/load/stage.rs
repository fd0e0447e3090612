//! Runs one stage: starts each request when it is due, and collects what comes back.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{
    sync::Semaphore,
    time::{sleep, sleep_until, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    Plan, Stage, Stats,
    failure::Failure,
    prompts::{Prompt, Source},
    sample::Sample,
};
use crate::dialect::Generation;

/// The cap on open requests when none is given: about the ports that one address has.
const MAX_OPEN: u32 = 60_000;
/// With this many failures and no success, the rest of the stage would only say the same again.
const HOPELESS_AFTER: u64 = 1000;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Pace {
    /// Requests per second. Without one, a request is due whenever there is room under `concurrency`.
    pub rate: Option<f64>,
    pub concurrency: Option<u32>,
    /// The stage sends until it reaches either of these.
    pub requests: Option<u64>,
    pub duration: Option<Duration>,
}

impl fmt::Display for Pace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.rate, self.concurrency) {
            (Some(rate), Some(cap)) => write!(f, "{rate} requests/s, at most {cap} at once"),
            (Some(rate), None) => write!(f, "{rate} requests/s"),
            (None, cap) => write!(f, "concurrency {}", cap.unwrap_or(MAX_OPEN)),
        }
    }
}

/// Shows a stage while it runs.
pub trait Progress: Sync {
    /// `done` goes from 0 to 1.
    fn update(&self, stage: &str, done: f64, elapsed: Duration, stats: &Stats);
    fn finish(&self);
}

pub async fn run(
    plan: &Arc<Plan>,
    pace: Pace,
    name: &str,
    source: &mut Source<'_>,
    progress: &dyn Progress,
    stop: &CancellationToken,
) -> Stage {
    let (began, start) = (jiff::Timestamp::now(), Instant::now());
    let stats = Arc::new(Mutex::new(Stats::new(start)));
    let requests = TaskTracker::new();
    let sending = async {
        let room = Arc::new(Semaphore::new(pace.concurrency.unwrap_or(MAX_OPEN) as usize));
        for number in 0..pace.requests.unwrap_or(u64::MAX) {
            let prompt = source.next();
            let scheduled = pace.rate.map(|rate| start + Duration::from_secs_f64(number as f64 / rate));
            if let Some(due) = scheduled.filter(|due| *due > Instant::now()) {
                sleep_until(due.into()).await;
            }
            let Ok(permit) = room.clone().acquire_owned().await else { break };
            let due = scheduled.unwrap_or_else(Instant::now);
            let (plan, stats, stop) = (plan.clone(), stats.clone(), stop.child_token());
            if pace.duration.is_some_and(|limit| due >= start + limit) || stats.lock().is_hopeless(HOPELESS_AFTER) {
                break;
            }
            requests.spawn(async move {
                stats.lock().open();
                let sample = stop.run_until_cancelled(measure(&plan, number, prompt, due)).await;
                stats.lock().close(sample.as_ref());
                drop(permit);
            });
        }
    };
    let working = async {
        let _ = stop.run_until_cancelled(timeout(pace.duration.unwrap_or(Duration::MAX), sending)).await;
        requests.close();
        requests.wait().await;
    };
    let showing = async {
        loop {
            sleep(PROGRESS_INTERVAL).await;
            let (stats, elapsed) = (stats.lock(), start.elapsed());
            let by_count = pace.requests.map_or(0.0, |all| (stats.completed + stats.failed) as f64 / all as f64);
            let by_time = pace.duration.map_or(0.0, |limit| elapsed.div_duration_f64(limit));
            progress.update(name, by_count.max(by_time).min(1.0), elapsed, &stats);
        }
    };
    tokio::select! {
        () = working => progress.finish(),
        () = showing => {}
    }
    let stats = std::mem::replace(&mut *stats.lock(), Stats::new(start));
    Stage { pace, stats, began, duration: start.elapsed(), interrupted: stop.is_cancelled() }
}

async fn measure(plan: &Plan, number: u64, prompt: Prompt, due: Instant) -> Sample {
    let request = Generation {
        prompt: prompt.text,
        max_tokens: plan.max_tokens,
        stream: plan.stream,
        options: plan.options.clone(),
    };
    let mut sample = Sample::new(due, Instant::now());
    let result = timeout(plan.timeout, plan.target.send(number, &request, prompt.estimate, &mut sample)).await;
    let too_slow = |_| Err(Failure::new("timeout", format!("no end after {:?}; see --timeout", plan.timeout)));
    (sample.failure, sample.ended) = (result.unwrap_or_else(too_slow).err(), Instant::now());
    sample
}
