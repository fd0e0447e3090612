//! Does a sidecar's work for a bare engine: runs its engine driver, and gives the driver's reports
//! to the pool.
//!
//! A driver's settings, such as the slots or the engine's key, are fixed. When a reload changes
//! them, the worker stays in the pool and only its driver is replaced. So it keeps its id, its
//! tickets and all that the pool has learned of it:
//!
//! 1. The new driver identifies the engine, while the old one goes on serving.
//! 2. New requests go to the new driver, in which the old one's requests hold slots.
//! 3. Until those have ended, the reports of both drivers are merged into one.

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use futures_util::future::select_all;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::held_slots::{PLACEHOLDER_KEY, PreviousDriver};
use crate::{
    engine::{EngineDriver, Reporter},
    gateway::endpoints::Endpoint,
    protocol::control::Report,
    routing::WorkerSpec,
};

/// A new driver takes over after this long even if it cannot use the engine, so that a wrong
/// setting shows in the worker's state.
const MAX_TIME_TO_IDENTIFY: Duration = Duration::from_secs(5);
/// A replaced driver is kept at least this long, for a request that had just chosen it.
const MIN_TIME_KEPT: Duration = Duration::from_secs(1);

/// The driver of a bare engine, and the changes to it that a reload has asked for.
pub(super) struct LocalDriver {
    /// The driver that gets new requests.
    current: ArcSwap<EngineDriver>,
    changes: Mutex<Changes>,
    changed: Notify,
}

#[derive(Default)]
struct Changes {
    driver: Option<Arc<EngineDriver>>,
    /// The worker's price in dollars per hour.
    price: Option<f64>,
}

impl LocalDriver {
    pub fn new(driver: Arc<EngineDriver>) -> Self {
        Self {
            current: ArcSwap::new(driver),
            changes: Mutex::default(),
            changed: Notify::new(),
        }
    }

    pub fn current(&self) -> Arc<EngineDriver> {
        self.current.load_full()
    }

    /// Has `driver` take over as soon as it has identified the engine.
    pub fn replace(&self, driver: Arc<EngineDriver>) {
        self.changes.lock().driver = Some(driver);
        self.changed.notify_one();
    }

    /// Changes the price by which the worker is ranked, and its requests are charged as they end.
    pub fn set_price(&self, price: f64) {
        self.changes.lock().price = Some(price);
        self.changed.notify_one();
    }

    /// Runs the drivers of the worker `spec`, until it has left its pool or the future is dropped.
    pub async fn run(&self, endpoint: &Endpoint, mut spec: WorkerSpec) {
        let mut drivers = Drivers::new(self.current());
        loop {
            self.apply_changes(endpoint, &mut spec, &mut drivers);
            if drivers.is_next_due() {
                drivers.switch_to_next(endpoint, &self.current);
            }
            let Some(feedback) = endpoint.apply_report(&spec, &drivers.report()) else {
                return;
            };
            // Each driver has had its acknowledgement already, by its own numbers.
            let acknowledged = 0;
            let reporter = &drivers.current.reporter;
            reporter.apply_response(acknowledged, feedback.wants_trial);
            tokio::select! {
                () = drivers.wait_until_report_is_due() => {}
                () = self.changed.notified() => {}
            }
        }
    }

    fn apply_changes(&self, endpoint: &Endpoint, spec: &mut WorkerSpec, drivers: &mut Drivers) {
        let changes = std::mem::take(&mut *self.changes.lock());
        if let Some(price) = changes.price {
            spec.price = price;
            endpoint.update_pool(|pool, _| pool.set_price(&spec.id, price));
        }
        if let Some(driver) = changes.driver {
            drivers.next = Some(RunningDriver::start(driver));
        }
    }
}

/// A driver that probes its engine until this is dropped.
struct RunningDriver {
    driver: Arc<EngineDriver>,
    reporter: Reporter,
    /// When the driver was started or, once it has been replaced, when that was.
    since: Instant,
    _stop_monitor: DropGuard,
}

impl RunningDriver {
    fn start(driver: Arc<EngineDriver>) -> Self {
        let reporter = Reporter::new(driver.clone());
        let stop = CancellationToken::new();
        let monitored = driver.clone();
        let monitor = async move { monitored.monitor().await };
        tokio::spawn(stop.clone().run_until_cancelled_owned(monitor));
        Self {
            driver,
            reporter,
            since: Instant::now(),
            _stop_monitor: stop.drop_guard(),
        }
    }

    /// Makes a report. It cannot get lost within one process, so it is acknowledged at once.
    fn take_report(&mut self) -> Report {
        let report = self.reporter.report();
        if let Some(last) = report.finished.last() {
            self.reporter.acknowledge(last.number);
        }
        report
    }
}

/// All drivers of one worker.
struct Drivers {
    current: RunningDriver,
    /// The driver that will take over.
    next: Option<RunningDriver>,
    /// The earlier drivers that may still have requests open, newest first.
    replaced: Vec<RunningDriver>,
    /// The numbers of the last merged report, and of the last finished request in any of them.
    last_report: u64,
    last_finished: u64,
}

impl Drivers {
    fn new(first: Arc<EngineDriver>) -> Self {
        Self {
            current: RunningDriver::start(first),
            next: None,
            replaced: Vec::new(),
            last_report: 0,
            last_finished: 0,
        }
    }

    fn is_next_due(&self) -> bool {
        self.next.as_ref().is_some_and(|next| {
            next.driver.condition().is_ready()
                || !self.current.driver.condition().is_ready()
                || next.since.elapsed() >= MAX_TIME_TO_IDENTIFY
        })
    }

    fn switch_to_next(&mut self, endpoint: &Endpoint, for_requests: &ArcSwap<EngineDriver>) {
        let Some(next) = self.next.take() else {
            return;
        };
        // A later reload may have changed the limits since the driver was made.
        next.driver.set_limits(endpoint.settings().limits.clone());
        next.driver.set_share(self.current.driver.share());
        let predecessor = PreviousDriver {
            driver: self.current.driver.clone(),
            worker: None,
        };
        predecessor.hold_slots_of(next.driver.clone());
        for_requests.store(next.driver.clone());
        let mut old = std::mem::replace(&mut self.current, next);
        old.since = Instant::now();
        self.replaced.insert(0, old);
    }

    /// Makes one report of all the drivers' requests, and drops the drivers that are done.
    fn report(&mut self) -> Report {
        let mut report = self.current.take_report();
        if let Some(next) = &mut self.next {
            // The report is not needed, but making it starts the wait for the driver's next change.
            next.take_report();
        }
        self.replaced.retain_mut(|old| {
            let old_report = old.take_report();
            let is_kept = !old_report.open.is_empty() || old.since.elapsed() < MIN_TIME_KEPT;
            // The requests take the place of their placeholders. Only the oldest driver's
            // placeholders are left, which stand for the requests of another worker.
            report.open.retain(|open| &*open.key != PLACEHOLDER_KEY);
            report.open.extend(old_report.open);
            report.finished.extend(old_report.finished);
            is_kept
        });
        report
            .finished
            .retain(|finished| &*finished.key != PLACEHOLDER_KEY);
        for finished in &mut report.finished {
            self.last_finished += 1;
            finished.number = self.last_finished;
        }
        self.last_report += 1;
        report.number = self.last_report;
        report
    }

    async fn wait_until_report_is_due(&mut self) {
        if self.next.is_none() && self.replaced.is_empty() {
            return self.current.reporter.wait_until_due().await;
        }
        let others = self.next.iter_mut().chain(&mut self.replaced);
        let all = others.chain([&mut self.current]);
        select_all(all.map(|running| Box::pin(running.reporter.wait_until_due()))).await;
    }
}
