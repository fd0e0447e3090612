//! Runs the stages of a load test in order, each after its warm-up, with a pause between them. A
//! stage is a period of the test at one level of load. A conversation is one or more requests that
//! are sent in order. A request is cut when the tester drops it: on Ctrl-C, or at the stage's
//! deadline if the plan has `cut_at_deadline`.

use std::{convert::Infallible, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    Observer, Sender,
    arrivals::{ArrivalPattern, StageSpec},
    conversation::StageContext,
    dispatch::dispatch,
    plan::LoadPlan,
    rate_search::{RateSearch, SearchResult},
    self_monitor::SelfMonitor,
    stage::StageResult,
    stats::StageStats,
    workload::ConversationSource,
};

/// How often the observer is told of a stage's progress.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

/// Runs a load test's stages against one target.
pub struct Runner<S> {
    pub plan: Arc<LoadPlan>,
    pub sender: Arc<S>,
    pub observer: Arc<dyn Observer>,
    /// A prefix for each stage's name, which tells apart runs that go on at the same time.
    pub label: String,
    /// Ends the run early when cancelled. The run then returns what it has measured so far.
    pub stop: CancellationToken,
}

#[derive(Clone, Copy)]
enum StageKind {
    /// Readies the server for the next stage. Its result is thrown away.
    WarmUp,
    Measured,
}

/// The time from a stage's start until it stopped starting conversations (`sending`), and until,
/// after that, they had all ended or were cut (`total`).
struct StageDurations {
    sending: Duration,
    total: Duration,
}

impl<S: Sender> Runner<S> {
    /// Runs a stage for each of `specs`, in order, and returns their results. `run_index` tells
    /// apart runners that go on at the same time, and is 0 for a lone one. Each index gets
    /// different generated text and random gaps from the same seed.
    pub async fn run_stages(&self, specs: &[StageSpec], run_index: u64) -> Vec<StageResult> {
        let mut source = self.plan.workload.source(self.plan.seed, run_index);
        let mut stages = Vec::new();
        for &spec in specs {
            if !stages.is_empty() && !self.pause_between_stages().await {
                break;
            }
            stages.push(self.warm_up_and_measure(spec, &mut source).await);
            if self.stop.is_cancelled() {
                break;
            }
        }
        stages
    }

    /// Searches for the highest rate at which the share `slo_target` of requests meet the SLO (the
    /// plan's latency limits), starting at the rate of `spec`, which must be an open loop. Gives up
    /// if a stage completes nothing before any rate has passed. Returns every stage that it ran,
    /// and what it found.
    pub async fn find_max_rate(
        &self,
        mut spec: StageSpec,
        slo_target: f64,
    ) -> (Vec<StageResult>, SearchResult) {
        let run_index = 0;
        let mut source = self.plan.workload.source(self.plan.seed, run_index);
        let mut stages = Vec::new();
        let mut search = RateSearch::new(spec.arrivals.rate().unwrap_or(1.0));
        while let Some(next_rate) = search.next_rate()
            && let ArrivalPattern::Open { rate, .. } = &mut spec.arrivals
        {
            *rate = next_rate;
            if !stages.is_empty() && !self.pause_between_stages().await {
                break;
            }
            let stage = self.warm_up_and_measure(spec, &mut source).await;
            // A server that completes nothing, and has passed no rate, is taken to be broken and
            // not overloaded.
            let is_broken = stage.stats.completed == 0 && !search.has_passed();
            if self.stop.is_cancelled() || is_broken {
                stages.push(stage);
                break;
            }
            if stage.stats.slo_attainment() >= slo_target {
                search.record_pass(next_rate);
            } else if stage.tester_bottleneck().is_some() {
                search.record_tester_limit(next_rate);
            } else {
                search.record_failure(next_rate);
            }
            stages.push(stage);
        }
        (stages, search.result(slo_target))
    }

    /// Waits for the plan's pause. Returns `false` if the run was stopped meanwhile.
    async fn pause_between_stages(&self) -> bool {
        let pause = sleep(self.plan.rest);
        self.stop.run_until_cancelled(pause).await.is_some()
    }

    /// Runs the plan's warm-up, if it has one, and then the stage itself.
    async fn warm_up_and_measure(
        &self,
        spec: StageSpec,
        source: &mut ConversationSource<'_>,
    ) -> StageResult {
        if self.plan.warmup > 0 {
            let warmup = StageSpec {
                arrivals: ArrivalPattern::CLOSED,
                concurrency: Some(spec.concurrency.unwrap_or(StageSpec::DEFAULT_CONCURRENCY)),
                requests: Some(self.plan.warmup),
                duration: None,
            };
            self.run_stage(warmup, source, StageKind::WarmUp).await;
        }
        let stage = self.run_stage(spec, source, StageKind::Measured).await;
        self.observer.stage(&stage);
        stage
    }

    async fn run_stage(
        &self,
        spec: StageSpec,
        source: &mut ConversationSource<'_>,
        kind: StageKind,
    ) -> StageResult {
        let is_replay = matches!(spec.arrivals, ArrivalPattern::Replay { .. });
        source.begin_stage(is_replay);
        let monitor = SelfMonitor::start();
        let started_at = jiff::Timestamp::now();
        let context = Arc::new(self.new_context(spec, kind));

        let durations = tokio::select! {
            durations = self.send_and_wait(&context, spec, source) => durations,
            never = self.report_progress(&context, spec) => match never {},
        };

        let stats = std::mem::take(&mut *context.stats.lock());
        StageResult {
            name: context.name.clone(),
            spec,
            // A conversation's later turns are sent after the dispatcher has finished.
            send_duration: durations.sending.max(stats.last_send_time),
            stats,
            tester_load: monitor.stop(),
            started_at,
            duration: durations.total,
            interrupted: self.stop.is_cancelled(),
        }
    }

    /// Returns the shared state of a stage that starts at this moment.
    fn new_context(&self, spec: StageSpec, kind: StageKind) -> StageContext<S> {
        let start = Instant::now();
        let (name, observer) = match kind {
            StageKind::WarmUp => (format!("{}warm-up", self.label), None),
            StageKind::Measured => (format!("{}{spec}", self.label), Some(self.observer.clone())),
        };
        StageContext {
            plan: self.plan.clone(),
            sender: self.sender.clone(),
            observer,
            name,
            start,
            deadline: spec.duration.map(|duration| start + duration),
            stats: Mutex::new(StageStats::new(&self.plan)),
            cut: self.stop.child_token(),
        }
    }

    /// Starts all of a stage's conversations, and waits until they have ended or been cut.
    async fn send_and_wait(
        &self,
        context: &Arc<StageContext<S>>,
        spec: StageSpec,
        source: &mut ConversationSource<'_>,
    ) -> StageDurations {
        let conversations = TaskTracker::new();
        self.stop
            .run_until_cancelled(dispatch(context, spec, source, &conversations))
            .await;
        let sending = context.start.elapsed();
        conversations.close();

        if self.plan.cut_at_deadline
            && let Some(deadline) = context.deadline
        {
            let _ = timeout_at(deadline, conversations.wait()).await;
            context.cut.cancel();
        }
        let total = if context.cut.is_cancelled() {
            // Dropping a thousand streams takes time, which must not count as the stage's.
            let cut_after = context.start.elapsed();
            conversations.wait().await;
            cut_after
        } else {
            conversations.wait().await;
            context.start.elapsed()
        };
        StageDurations { sending, total }
    }

    /// Tells the observer how far the stage has come, until this future is dropped.
    async fn report_progress(&self, context: &StageContext<S>, spec: StageSpec) -> Infallible {
        loop {
            sleep(PROGRESS_INTERVAL).await;
            let stats = context.stats.lock();
            let elapsed = context.start.elapsed();
            let ended = stats.completed + stats.failed;
            let done_by_count = spec.requests.map_or(0.0, |all| ended as f64 / all as f64);
            let done_by_time = spec
                .duration
                .map_or(0.0, |limit| elapsed.div_duration_f64(limit));
            let fraction_done = done_by_count.max(done_by_time).min(1.0);
            self.observer
                .progress(&context.name, fraction_done, elapsed, &stats);
        }
    }
}
