//! Watches the tester itself, and says when it, and not the server, is what was measured.

use std::{sync::Arc, time::Duration};

use nix::sys::{
    resource::{UsageWho, getrusage},
    time::TimeValLike,
};
use parking_lot::Mutex;
use tokio::time::{Instant, interval};
use tokio_util::task::AbortOnDropHandle;

use super::{Stats, summary::Summary};

const PROBE_INTERVAL: Duration = Duration::from_millis(20);
/// The tester may add this much to nine requests in ten: a share of the latency, or a floor for timer slack.
const TOLERATED_SHARE: f64 = 0.03;
const TOLERATED_MS: f64 = 3.0;
/// For the worst in a hundred, this many times as much.
const TAIL_FACTOR: f64 = 20.0;
const MAX_CPU_SHARE: f64 = 0.9;

pub struct Watchdog {
    start: Instant,
    cpu_at_start: Duration,
    read_lag: Arc<Mutex<Summary>>,
    _probe: AbortOnDropHandle<()>,
}

#[derive(Debug, Default)]
pub struct Strain {
    /// How long a task that is ready waits for its turn, as the bytes of a reply do.
    pub read_lag: Summary,
    pub cpu: Duration,
    /// The share of its threads' time that it used.
    pub cpu_share: f64,
}

impl Watchdog {
    pub fn start() -> Self {
        let read_lag = Arc::new(Mutex::new(Summary::default()));
        let lag = read_lag.clone();
        let probe = tokio::spawn(async move {
            // Missed ticks all fire afterwards, so a long stall counts as many samples and not as one.
            let mut ticks = interval(PROBE_INTERVAL);
            loop {
                let due = ticks.tick().await;
                lag.lock().add(due.elapsed());
            }
        });
        Self {
            start: Instant::now(),
            cpu_at_start: cpu_time(),
            read_lag,
            _probe: AbortOnDropHandle::new(probe),
        }
    }

    pub fn stop(self) -> Strain {
        let (cpu, threads) = (
            cpu_time().saturating_sub(self.cpu_at_start),
            tokio::runtime::Handle::current().metrics().num_workers(),
        );
        // Over less than a second, the share says more about starting up than about the load.
        let cpu_share =
            cpu.div_duration_f64(self.start.elapsed().max(Duration::from_secs(1))) / threads as f64;
        Strain {
            read_lag: std::mem::take(&mut self.read_lag.lock()),
            cpu,
            cpu_share,
        }
    }
}

impl Strain {
    /// Why the tester was the bottleneck, if it was.
    pub fn verdict(&self, stats: &Stats) -> Option<String> {
        let too_late = |what: &str, lag: &Summary, percent: f64, against: f64, factor: f64| {
            let latency = stats
                .service_ttft
                .percentile_ms(against)
                .or(stats.service.percentile_ms(against));
            let limit = (latency.unwrap_or(0.0) * TOLERATED_SHARE).max(TOLERATED_MS) * factor;
            let late = lag.percentile_ms(percent).filter(|&late| late > limit)?;
            Some(format!(
                "it {what} {late:.2} ms late at p{percent}, and {limit:.2} ms is tolerated"
            ))
        };
        // A stage's opening burst is both sent latest and answered slowest, so sends are held against their own
        // percentile. Slow reading touches every reply, so it is held against the median.
        let sent =
            |percent, factor| too_late("sent requests", &stats.send_lag, percent, percent, factor);
        let read =
            |percent, factor| too_late("read replies", &self.read_lag, percent, 50.0, factor);
        let lags = [
            sent(50.0, 1.0),
            sent(90.0, 1.0),
            sent(99.0, TAIL_FACTOR),
            read(90.0, 1.0),
            read(99.0, TAIL_FACTOR),
        ];
        let cpu = (self.cpu_share > MAX_CPU_SHARE).then(|| {
            format!(
                "it used {:.0}% of its threads' time (see --threads)",
                self.cpu_share * 100.0
            )
        });
        let ports = stats
            .failures
            .contains_key(super::failure::OUT_OF_SOCKETS)
            .then(|| "it ran out of sockets".into());
        let stalled = (stats.overslept && stats.unsent > 0)
            .then(|| format!("it stalled, and never sent {} requests", stats.unsent));
        let reason = lags
            .into_iter()
            .chain([cpu, ports, stalled])
            .flatten()
            .next()?;
        Some(format!(
            "limited by the tester, not the server: {reason}. Give it a machine of its own, or less load"
        ))
    }
}

fn cpu_time() -> Duration {
    let micros = getrusage(UsageWho::RUSAGE_SELF).map_or(0, |used| {
        (used.user_time() + used.system_time()).num_microseconds()
    });
    Duration::from_micros(micros as u64)
}
