//! The load tester: sends requests on a schedule, through tickets or straight at engines, and measures the replies.

mod arrivals;
pub mod checks;
pub mod dataset;
mod failure;
mod listen;
pub mod report;
mod sample;
mod search;
mod slo;
mod stage;
mod stats;
mod summary;
pub mod target;
mod watchdog;
pub mod workload;

use std::{sync::Arc, time::Duration};

use tokio_util::sync::CancellationToken;

pub use self::{
    arrivals::{Arrivals, Pace},
    sample::Sample,
    search::Finding,
    slo::Slo,
    stats::Stats,
};
use self::{
    failure::Failure,
    search::Search,
    watchdog::Strain,
    workload::{Source, Template, Tokenizer, Workload},
};
use crate::dialect::{Generation, Options};

/// What to send, and how to judge it. The same for every stage.
pub struct Plan {
    pub workload: Workload,
    /// Turns a conversation into one prompt. `None` for an API that takes messages.
    pub template: Option<Template>,
    pub tokenizer: Option<Tokenizer>,
    pub options: Options,
    pub stream: bool,
    /// The pause between a reply and the conversation's next turn.
    pub think_time: Duration,
    /// Requests that are sent before each stage and kept out of its figures.
    pub warmup: u64,
    /// The pause between stages.
    pub rest: Duration,
    /// The longest that one request may take.
    pub timeout: Duration,
    /// Drops the requests that are open when a stage's time is up, where otherwise they would finish.
    pub cut_at_deadline: bool,
    pub slo: Option<Slo>,
    pub keep_text: bool,
    pub keep_ticks: bool,
    pub seed: u64,
}

impl Plan {
    pub fn new(workload: Workload, seed: u64) -> Self {
        Self {
            workload,
            template: Some(Template::Plain),
            tokenizer: None,
            options: Options::default(),
            stream: true,
            think_time: Duration::ZERO,
            warmup: 0,
            rest: Duration::ZERO,
            timeout: Duration::from_secs(600),
            cut_at_deadline: false,
            slo: None,
            keep_text: false,
            keep_ticks: false,
            seed,
        }
    }
}

/// Gets a request to a server and its reply back.
pub trait Sender: Send + Sync + 'static {
    /// Fills in `sample` as things happen, so that it holds what there was even if this is cut short.
    fn send(
        &self,
        request: &Generation,
        sample: &mut Sample,
    ) -> impl Future<Output = Result<(), Failure>> + Send;
}

/// Is told of a run as it goes. It hears nothing of warm-ups but their progress.
pub trait Observer: Send + Sync {
    /// `done` goes from 0 to 1.
    fn progress(&self, _stage: &str, _done: f64, _elapsed: Duration, _stats: &Stats) {}
    fn request(&self, _stage: &str, _sample: &Sample, _still_open: u64) {}
    fn stage(&self, _stage: &Stage) {}
}

/// One stage, as it was asked for and as it went.
pub struct Stage {
    pub name: String,
    pub pace: Pace,
    pub stats: Stats,
    pub strain: Strain,
    pub began: jiff::Timestamp,
    pub duration: Duration,
    /// The time from its start to its last send, or to its deadline.
    pub sending: Duration,
    pub interrupted: bool,
}

pub struct Run<S> {
    pub plan: Arc<Plan>,
    pub sender: Arc<S>,
    pub observer: Arc<dyn Observer>,
    /// Stands before each stage's name, where several runs go on at once.
    pub label: String,
    /// After this, a run returns what it has measured so far.
    pub stop: CancellationToken,
}

impl<S: Sender> Run<S> {
    /// Runs these stages in order. Runs with different `lane`s get different prompts.
    pub async fn stages(&self, paces: &[Pace], lane: u64) -> Vec<Stage> {
        let (mut source, mut stages) =
            (self.plan.workload.source(self.plan.seed, lane), Vec::new());
        for &pace in paces {
            if !self.next_stage(pace, &mut source, &mut stages).await {
                break;
            }
        }
        stages
    }

    /// Looks for the highest rate at which `target` of the requests meet the SLO, starting with `pace`.
    pub async fn find_max(&self, mut pace: Pace, target: f64) -> (Vec<Stage>, Finding) {
        let (mut source, mut stages) = (self.plan.workload.source(self.plan.seed, 0), Vec::new());
        let mut search = Search::new(pace.arrivals.rate().unwrap_or(1.0));
        while let (Some(next), Arrivals::Open { rate, .. }) =
            (search.next_rate(), &mut pace.arrivals)
        {
            *rate = next;
            if !self.next_stage(pace, &mut source, &mut stages).await {
                break;
            }
            match stages
                .last()
                .map(|stage| (stage, stage.stats.attainment() >= target))
            {
                Some((stage, _)) if stage.stats.completed == 0 && !search.has_passed() => break,
                Some((stage, false)) if stage.tester_fault().is_some() => {
                    search.tester_gave_out(next)
                }
                Some((_, passed)) => search.record(next, passed),
                None => break,
            }
        }
        (stages, search.finding(target))
    }

    /// Rests, warms up and measures. Returns whether to go on.
    async fn next_stage(
        &self,
        pace: Pace,
        source: &mut Source<'_>,
        stages: &mut Vec<Stage>,
    ) -> bool {
        if !stages.is_empty()
            && self
                .stop
                .run_until_cancelled(tokio::time::sleep(self.plan.rest))
                .await
                .is_none()
        {
            return false;
        }
        if self.plan.warmup > 0 {
            let concurrency = pace.concurrency.or(Some(Pace::DEFAULT_CONCURRENCY));
            let warmup = Pace {
                arrivals: Arrivals::CLOSED,
                concurrency,
                requests: Some(self.plan.warmup),
                duration: None,
            };
            self.stage(warmup, source, true).await;
        }
        let stage = self.stage(pace, source, false).await;
        self.observer.stage(&stage);
        stages.push(stage);
        !self.stop.is_cancelled()
    }
}

impl Stage {
    /// Why the figures cannot be trusted, if they cannot.
    pub fn invalid_because(&self) -> Option<String> {
        let nothing = self.stats.completed == 0 && self.stats.output_tokens == 0;
        nothing
            .then(|| "no request succeeded".into())
            .or_else(|| self.tester_fault())
    }

    fn tester_fault(&self) -> Option<String> {
        self.strain.verdict(&self.stats)
    }
}

#[cfg(test)]
mod tests;
