//! Runs one stage: starts each conversation when it is due, and collects what comes back.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    Arrivals, Observer, Pace, Plan, Run, Sender, Stage, Stats,
    arrivals::Schedule,
    failure::Failure,
    sample::{Count, CountedBy, Ending, Sample},
    watchdog::Watchdog,
    workload::{Source, Turn},
};
use crate::dialect::Generation;

/// The cap on open requests when none is given: about the ports that one address has.
const MAX_OPEN: u32 = 60_000;
/// With this many failures and no success, the rest of the stage would only say the same again.
const HOPELESS_AFTER: u64 = 1000;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);
/// Counting the requests that a stage never got to stops here.
const MAX_UNSENT: u64 = 10_000_000;

/// What a stage's conversations share.
struct Shared<S> {
    plan: Arc<Plan>,
    sender: Arc<S>,
    /// `None` in a warm-up.
    observer: Option<Arc<dyn Observer>>,
    name: String,
    start: Instant,
    deadline: Option<Instant>,
    stats: Mutex<Stats>,
    /// Drops every open request.
    cut: CancellationToken,
}

/// One of the stage's concurrent clients, and since when it has been free.
type FreeClient = (u32, Instant);

impl<S: Sender> Run<S> {
    pub(super) async fn stage(
        &self,
        pace: Pace,
        source: &mut Source<'_>,
        is_warmup: bool,
    ) -> Stage {
        source.begin_stage(matches!(pace.arrivals, Arrivals::Replay { .. }));
        let (watchdog, began, start) = (Watchdog::start(), jiff::Timestamp::now(), Instant::now());
        let shared = Arc::new(Shared {
            plan: self.plan.clone(),
            sender: self.sender.clone(),
            observer: (!is_warmup).then(|| self.observer.clone()),
            name: format!(
                "{}{}",
                self.label,
                if is_warmup {
                    "warm-up".into()
                } else {
                    pace.to_string()
                }
            ),
            start,
            deadline: pace.duration.map(|duration| start + duration),
            stats: Mutex::new(Stats::new(self.plan.slo, self.plan.keep_ticks)),
            cut: self.stop.child_token(),
        });
        let conversations = TaskTracker::new();
        let working = async {
            self.stop
                .run_until_cancelled(shared.dispatch(pace, source, &conversations))
                .await;
            let sending = start.elapsed();
            conversations.close();
            if let Some(deadline) = shared.deadline.filter(|_| self.plan.cut_at_deadline) {
                let _ = timeout_at(deadline, conversations.wait()).await;
                shared.cut.cancel();
            }
            let ended = conversations.wait();
            // Dropping a thousand streams takes time that is not the stage's.
            let cut_at = shared.cut.is_cancelled().then(|| start.elapsed());
            ended.await;
            (sending, cut_at.unwrap_or_else(|| start.elapsed()))
        };
        let (sending, duration) = tokio::select! {
            times = working => times,
            never = self.show_progress(&shared, pace) => match never {},
        };
        let (name, stats) = (
            shared.name.clone(),
            std::mem::take(&mut *shared.stats.lock()),
        );
        let sending = sending.max(stats.last_sent);
        Stage {
            name,
            pace,
            stats,
            strain: watchdog.stop(),
            began,
            duration,
            sending,
            interrupted: self.stop.is_cancelled(),
        }
    }

    async fn show_progress(&self, shared: &Shared<S>, pace: Pace) -> std::convert::Infallible {
        loop {
            sleep(PROGRESS_INTERVAL).await;
            let (stats, elapsed) = (shared.stats.lock(), shared.start.elapsed());
            let by_count = pace.requests.map_or(0.0, |all| {
                (stats.completed + stats.failed) as f64 / all as f64
            });
            let by_time = pace
                .duration
                .map_or(0.0, |limit| elapsed.div_duration_f64(limit));
            self.observer.progress(
                &shared.name,
                by_count.max(by_time).min(1.0),
                elapsed,
                &stats,
            );
        }
    }
}

impl<S: Sender> Shared<S> {
    async fn dispatch(
        self: &Arc<Self>,
        pace: Pace,
        source: &mut Source<'_>,
        conversations: &TaskTracker,
    ) {
        let mut schedule = Schedule::new(pace, source.seed_for_arrivals());
        let (free, mut freed) = mpsc::unbounded_channel::<FreeClient>();
        let mut unused =
            (0..pace.concurrency.unwrap_or(MAX_OPEN)).map(|client| (client, self.start));
        let (mut left, mut earliest) = (pace.requests.unwrap_or(u64::MAX), self.start);

        // Each conversation is made before its time comes, so that making it does not delay it.
        while left > 0
            && let Some(mut conversation) = source.next()
        {
            conversation
                .turns
                .truncate(left.try_into().unwrap_or(usize::MAX));
            let scheduled = schedule
                .next(conversation.at, conversation.turns.len())
                .map(|at| self.start + at);
            if self.is_past_deadline(scheduled.unwrap_or(earliest))
                || self.stats.lock().is_hopeless(HOPELESS_AFTER)
            {
                // A rate is spread over the whole stage, however early its last request was.
                if let Some(deadline) = self
                    .deadline
                    .filter(|_| !self.stats.lock().is_hopeless(HOPELESS_AFTER))
                {
                    sleep_until(deadline).await;
                }
                return;
            }
            let turn_comes = async {
                wait_until(scheduled.unwrap_or(earliest)).await;
                if let Some(client) = unused.next() {
                    Some(client)
                } else {
                    freed.recv().await
                }
            };
            let client = match self.deadline {
                Some(deadline) => timeout_at(deadline, turn_comes).await.ok().flatten(),
                None => turn_comes.await,
            };
            // One that is only a moment late is still sent, or an even rate would lose its last request to timer slack.
            let in_time = !self.is_past_deadline(Instant::now() - PROGRESS_INTERVAL);
            let Some((client, free_since)) = client.filter(|_| in_time) else {
                self.stats.lock().overslept = !in_time;
                return self.count_unsent(scheduled, schedule, source, left);
            };
            let due = scheduled.unwrap_or(earliest.max(free_since));
            if let Arrivals::Closed { stagger } = pace.arrivals {
                earliest = due + stagger;
            }
            if self.is_past_deadline(due) {
                return;
            }
            left -= conversation.turns.len() as u64;
            let (shared, free) = (self.clone(), free.clone());
            conversations.spawn(async move {
                shared
                    .converse(conversation.turns, client, due, due.max(free_since))
                    .await;
                let _ = free.send((client, Instant::now()));
            });
            tokio::task::consume_budget().await;
        }
    }

    fn is_past_deadline(&self, time: Instant) -> bool {
        self.deadline.is_some_and(|deadline| time >= deadline)
    }

    /// Requests that were due but never sent would have been the slowest, so they must not just vanish.
    fn count_unsent(
        &self,
        mut next: Option<Instant>,
        mut schedule: Schedule,
        source: &mut Source<'_>,
        left: u64,
    ) {
        let mut unsent = 0;
        while unsent < left.min(MAX_UNSENT) && next.is_some_and(|due| !self.is_past_deadline(due)) {
            unsent += 1;
            next = source
                .skip()
                .and_then(|at| schedule.next(at, 1))
                .map(|at| self.start + at);
        }
        self.stats.lock().unsent = unsent;
    }

    async fn converse(
        &self,
        turns: Vec<Turn>,
        client: u32,
        mut due: Instant,
        mut allowed: Instant,
    ) {
        let (plan, cut, last) = (&*self.plan, self.cut.child_token(), turns.len() - 1);
        let (mut history, mut history_tokens) = (Vec::new(), 0u32);
        for (
            index,
            Turn {
                text,
                tokens,
                max_tokens,
            },
        ) in turns.into_iter().enumerate()
        {
            let goes_on = index < last;
            let said = goes_on.then(|| text.clone());
            let mut request = Generation {
                history: history.clone(),
                prompt: text,
                max_tokens,
                stream: plan.stream,
                options: plan.options.clone(),
            };
            plan.template
                .iter()
                .for_each(|template| template.flatten(&mut request));

            let sent = Instant::now();
            let number = self.stats.lock().open(sent - self.start);
            let input = Count {
                tokens: history_tokens.saturating_add(tokens),
                source: CountedBy::Estimate,
            };
            let text = (goes_on || plan.keep_text || plan.tokenizer.is_some()).then(String::new);
            let mut sample = Sample {
                number,
                client,
                stage_start: self.start,
                due,
                allowed,
                sent,
                routed: None,
                worker: None,
                price: None,
                ticks: Vec::new(),
                ended: sent,
                input,
                cached: None,
                output: Count::default(),
                text,
                ending: Ending::Cut,
            };
            let result = cut
                .run_until_cancelled(timeout(
                    plan.timeout,
                    self.sender.send(&request, &mut sample),
                ))
                .await;
            sample.ending = match result {
                Some(Ok(Ok(()))) => Ending::Completed,
                Some(Ok(Err(failure))) => Ending::Failed(failure),
                Some(Err(_)) => Ending::Failed(Failure::new(
                    "timeout",
                    format!("no end after {:?}; see --timeout", plan.timeout),
                )),
                None => Ending::Cut,
            };
            if sample.ending != Ending::Completed {
                sample.ended = Instant::now();
            }
            if let Some(tokenizer) = &plan.tokenizer {
                tokenizer.improve(request, &mut sample).await;
            }
            let still_open = self.stats.lock().close(&sample);
            self.observer
                .iter()
                .for_each(|observer| observer.request(&self.name, &sample, still_open));

            due = sample.ended + plan.think_time;
            allowed = due;
            let Some(said) =
                said.filter(|_| sample.ending == Ending::Completed && !self.is_past_deadline(due))
            else {
                return;
            };
            history.push((said, sample.text.unwrap_or_default()));
            history_tokens = sample.input.tokens.saturating_add(sample.output.tokens);
            if cut.run_until_cancelled(wait_until(due)).await.is_none() {
                return;
            }
        }
    }
}

/// A timer costs up to a millisecond even for a time that has passed.
async fn wait_until(time: Instant) {
    if time > Instant::now() {
        sleep_until(time).await;
    }
}
