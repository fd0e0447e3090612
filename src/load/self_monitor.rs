//! Detects when the load tester, and not the server, limited a stage. A stage is a period of the
//! test at one level of load.
//!
//! A tester that is short of CPU sends late and reads late, and both look like a slow server. So
//! the tester measures two lags of its own. *Send lag* is how late it sent each request. *Read lag*
//! is how long a task that is ready waits to run, as the task that reads a reply must.
//!
//! A stage is invalid if either lag is large beside the server's latency. Up to p90, the lag may be
//! 3% of the time to first token, or 3 ms if that is more. At p99, it may be 20 times as much. So
//! with first tokens after 200 ms, the limits are 6 ms at p90 and 120 ms at p99. With first tokens
//! after 10 ms, they are 3 ms at p90 and 60 ms at p99. A stage is also invalid if the tester used
//! nearly all of its CPU, ran out of sockets, or got no CPU around the stage's deadline and so left
//! requests unsent.
//!
//! Tighter limits would refuse runs on an ordinary, busy machine. Looser limits would let more of
//! the tester's delay pass as the server's.

use std::{sync::Arc, time::Duration};

use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike,
};
use parking_lot::Mutex;
use tokio::time::{Instant, interval};
use tokio_util::task::AbortOnDropHandle;

use super::{failure::OUT_OF_SOCKETS, histogram::DurationHistogram, stats::StageStats};

/// How often read lag is measured.
const READ_LAG_INTERVAL: Duration = Duration::from_millis(20);
/// The lag that is tolerated up to p90, as a share of the server's latency.
const TOLERATED_LAG_SHARE: f64 = 0.03;
/// The lag that is tolerated however fast the server is, because timers are not exact.
const TOLERATED_LAG_FLOOR_MS: f64 = 3.0;
/// At p99, this many times the usual lag is tolerated.
const P99_TOLERANCE_FACTOR: f64 = 20.0;
/// The highest [`TesterLoad::cpu_share`] of a valid stage.
const MAX_CPU_SHARE: f64 = 0.9;

/// Measures the tester's CPU use and read lag during one stage.
pub struct SelfMonitor {
    start: Instant,
    cpu_time_at_start: Duration,
    read_lag: Arc<Mutex<DurationHistogram>>,
    _read_lag_task: AbortOnDropHandle<()>,
}

/// How busy the tester was during one stage.
#[derive(Debug, Default)]
pub struct TesterLoad {
    /// How long a task that was ready waited to run. The bytes of a reply wait just as long.
    pub read_lag: DurationHistogram,
    /// The process's user and system CPU time.
    pub cpu_time: Duration,
    /// `cpu_time` as a share of the time that the runtime's threads had.
    pub cpu_share: f64,
}

impl SelfMonitor {
    pub fn start() -> Self {
        let read_lag = Arc::new(Mutex::new(DurationHistogram::default()));
        let task = tokio::spawn(measure_read_lag(read_lag.clone()));
        Self {
            start: Instant::now(),
            cpu_time_at_start: process_cpu_time(),
            read_lag,
            _read_lag_task: AbortOnDropHandle::new(task),
        }
    }

    pub fn stop(self) -> TesterLoad {
        let cpu_time = process_cpu_time().saturating_sub(self.cpu_time_at_start);
        let threads = tokio::runtime::Handle::current().metrics().num_workers();
        // Over less than a second, the share would say more about starting up than about the load.
        let elapsed = self.start.elapsed().max(Duration::from_secs(1));
        TesterLoad {
            read_lag: std::mem::take(&mut self.read_lag.lock()),
            cpu_time,
            cpu_share: cpu_time.div_duration_f64(elapsed) / threads as f64,
        }
    }
}

/// Records how late a timer wakes this task, until the task is aborted.
async fn measure_read_lag(read_lag: Arc<Mutex<DurationHistogram>>) {
    // Missed ticks all fire afterwards, so a long pause counts as many values and not as one.
    let mut timer = interval(READ_LAG_INTERVAL);
    loop {
        let due_at = timer.tick().await;
        read_lag.lock().record(due_at.elapsed());
    }
}

impl TesterLoad {
    /// Explains to the user how the tester limited the stage. `None` if it did not.
    pub fn bottleneck(&self, stats: &StageStats) -> Option<String> {
        let reason = self
            .excessive_lag(stats)
            .or_else(|| self.exhausted_resource(stats))?;
        Some(format!(
            "limited by the tester, not the server: {reason}. Give it a machine of its own, or \
             less load"
        ))
    }

    /// Describes send lag or read lag at the lowest percentile that is over its limit, if any is.
    /// Send lag is checked first.
    fn excessive_lag(&self, stats: &StageStats) -> Option<String> {
        // A stage's opening burst is both sent latest and answered slowest, so send lag is compared
        // with the same percentile of the latency.
        for (percent, factor) in [(50.0, 1.0), (90.0, 1.0), (99.0, P99_TOLERANCE_FACTOR)] {
            let limit_ms = tolerated_lag_ms(stats, percent) * factor;
            if let Some(excess) = describe_excess(&stats.send_lag, percent, limit_ms) {
                return Some(format!("it sent requests {excess}"));
            }
        }
        // Slow reading delays every reply, so read lag is compared with the median latency.
        for (percent, factor) in [(90.0, 1.0), (99.0, P99_TOLERANCE_FACTOR)] {
            let limit_ms = tolerated_lag_ms(stats, 50.0) * factor;
            if let Some(excess) = describe_excess(&self.read_lag, percent, limit_ms) {
                return Some(format!("it read replies {excess}"));
            }
        }
        None
    }

    /// Describes how the tester ran short of CPU or sockets, or missed the deadline, if it did.
    fn exhausted_resource(&self, stats: &StageStats) -> Option<String> {
        if self.cpu_share > MAX_CPU_SHARE {
            let percent = self.cpu_share * 100.0;
            return Some(format!(
                "it used {percent:.0}% of its threads' time (see --threads)"
            ));
        }
        if stats.failures.contains_key(OUT_OF_SOCKETS) {
            return Some("it ran out of sockets".into());
        }
        if stats.tester_missed_deadline && stats.unsent > 0 {
            let unsent = stats.unsent;
            return Some(format!("it stalled, and never sent {unsent} requests"));
        }
        None
    }
}

/// Returns the lag that is tolerated beside this percentile of the server's latency. That latency
/// is the time to first token, or the time of the whole reply if replies were not streamed.
fn tolerated_lag_ms(stats: &StageStats, percent: f64) -> f64 {
    let latency_ms = stats
        .service_ttft
        .percentile_ms(percent)
        .or(stats.service_time.percentile_ms(percent))
        .unwrap_or(0.0);
    (latency_ms * TOLERATED_LAG_SHARE).max(TOLERATED_LAG_FLOOR_MS)
}

/// Describes this percentile of `lag` if it is over `limit_ms`.
fn describe_excess(lag: &DurationHistogram, percent: f64, limit_ms: f64) -> Option<String> {
    let lag_ms = lag.percentile_ms(percent)?;
    (lag_ms > limit_ms)
        .then(|| format!("{lag_ms:.2} ms late at p{percent}, and {limit_ms:.2} ms is tolerated"))
}

/// Returns the user and system CPU time that the whole process has used.
fn process_cpu_time() -> Duration {
    let Ok(usage) = getrusage(UsageWho::RUSAGE_SELF) else {
        return Duration::ZERO;
    };
    let total = usage.user_time() + usage.system_time();
    Duration::from_micros(total.num_microseconds() as u64)
}
