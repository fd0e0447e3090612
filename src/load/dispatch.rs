//! Starts each conversation of a load-test stage when it is due. A stage is a period of the test at
//! one level of load. A conversation is one or more requests that are sent in order.
//!
//! A stage has a number of simulated clients (its concurrency), and a conversation occupies one
//! client until it ends. A conversation starts once it is due and a client is free.
//!
//! Three times are kept apart, so that each delay is blamed on its cause. Take a stage of 10
//! requests a second with one client, against a server that needs 500 ms for a reply. The second
//! request is *due* at 100 ms. It is *allowed* at 500 ms, when the client is free, and it is *sent*
//! just after that. Its latency counts from when it was due, so it is 900 ms. Only the time from
//! allowed to sent counts as the tester's own lag.

use std::{ops::Range, sync::Arc, time::Duration};

use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until, timeout_at},
};
use tokio_util::task::TaskTracker;

use super::{
    Sender,
    arrivals::{ArrivalPattern, Schedule, StageSpec},
    conversation::{SendTimes, StageContext, wait_until},
    workload::ConversationSource,
};

/// The number of clients when the stage sets no concurrency: about the ports that one address has.
const MAX_CLIENTS: u32 = 60_000;
/// A stage gives up after this many failures without a success, since the rest of it would only
/// repeat them.
const GIVE_UP_AFTER_FAILURES: u64 = 1000;
/// A request that was due before the deadline is still sent if the tester wakes up to this long
/// after the deadline. Without this, timer slack would cost an evenly spaced stage its last
/// request.
const LATE_SEND_GRACE: Duration = Duration::from_millis(200);
/// The most unsent requests that are counted, which bounds the time that counting them takes.
const MAX_UNSENT: u64 = 10_000_000;

/// Spawns the stage's conversations on `tasks`. Returns when there are no more to start: at the
/// stage's request count or deadline, at the end of replayed traffic, or after
/// [`GIVE_UP_AFTER_FAILURES`] failures without a success. The conversations may still be running
/// then.
pub async fn dispatch<S: Sender>(
    stage: &Arc<StageContext<S>>,
    spec: StageSpec,
    source: &mut ConversationSource<'_>,
    tasks: &TaskTracker,
) {
    let mut schedule = Schedule::new(spec, source.seed_for_arrivals());
    let mut clients = Clients::new(spec.concurrency.unwrap_or(MAX_CLIENTS), stage.start);
    let mut requests_left = spec.requests.unwrap_or(u64::MAX);
    // A closed loop has no schedule, only this earliest time for the next start.
    let mut earliest_start = stage.start;

    // Generating a conversation comes before the wait for it, and delays it only if it is due.
    while requests_left > 0
        && let Some(conversation) = source.next()
    {
        let mut turns = conversation.turns;
        turns.truncate(requests_left.try_into().unwrap_or(usize::MAX));
        let scheduled = schedule
            .next(conversation.trace_time, turns.len())
            .map(|offset| stage.start + offset);
        let not_before = scheduled.unwrap_or(earliest_start);

        if has_only_failures(stage) {
            return;
        }
        if let Some(deadline) = stage.deadline
            && not_before >= deadline
        {
            // Rates are taken over the whole stage, however early its last request was.
            sleep_until(deadline).await;
            return;
        }

        let client = clients.acquire(not_before, stage.deadline).await;
        let missed_deadline = stage.is_past_deadline(Instant::now() - LATE_SEND_GRACE);
        let client = match client {
            Some(client) if !missed_deadline => client,
            _ => {
                let unsent = count_unsent(stage, scheduled, schedule, source, requests_left);
                let mut stats = stage.stats.lock();
                stats.tester_missed_deadline = missed_deadline;
                stats.unsent = unsent;
                return;
            }
        };

        let due_at = scheduled.unwrap_or(earliest_start.max(client.free_since));
        if let ArrivalPattern::Closed { stagger } = spec.arrivals {
            earliest_start = due_at + stagger;
        }
        if stage.is_past_deadline(due_at) {
            return;
        }
        requests_left -= turns.len() as u64;

        let times = SendTimes {
            due_at,
            allowed_at: due_at.max(client.free_since),
        };
        let stage = stage.clone();
        let release = clients.release.clone();
        tasks.spawn(async move {
            stage.run_conversation(turns, client.id, times).await;
            // Sending fails only if the dispatcher has finished, and needs no more clients.
            let _ = release.send(FreeClient {
                id: client.id,
                free_since: Instant::now(),
            });
        });
        // A burst of conversations that are all due at once must not starve the tasks that read.
        tokio::task::consume_budget().await;
    }
}

fn has_only_failures<S>(stage: &StageContext<S>) -> bool {
    let stats = stage.stats.lock();
    stats.completed == 0 && stats.failed >= GIVE_UP_AFTER_FAILURES
}

/// Counts the requests that were due before the deadline but never sent, starting with the one due
/// at `next_due`. Each conversation counts as one request. These requests would have been the
/// slowest, so the result must not just leave them out.
fn count_unsent<S>(
    stage: &StageContext<S>,
    mut next_due: Option<Instant>,
    mut schedule: Schedule,
    source: &mut ConversationSource<'_>,
    requests_left: u64,
) -> u64 {
    let mut unsent = 0;
    while unsent < requests_left.min(MAX_UNSENT)
        && next_due.is_some_and(|due_at| !stage.is_past_deadline(due_at))
    {
        unsent += 1;
        let Some(skipped) = source.skip() else {
            break;
        };
        next_due = schedule
            .next(skipped.trace_time, 1)
            .map(|offset| stage.start + offset);
    }
    unsent
}

/// A simulated client that has no conversation.
struct FreeClient {
    id: u32,
    free_since: Instant,
}

/// Hands out a stage's simulated clients: first the unused ones, then each as it is released.
struct Clients {
    unused_ids: Range<u32>,
    stage_start: Instant,
    release: mpsc::UnboundedSender<FreeClient>,
    released: mpsc::UnboundedReceiver<FreeClient>,
}

impl Clients {
    fn new(count: u32, stage_start: Instant) -> Self {
        let (release, released) = mpsc::unbounded_channel();
        Self {
            unused_ids: 0..count,
            stage_start,
            release,
            released,
        }
    }

    /// Waits until `not_before`, and then for a free client. `None` if `deadline` comes first.
    async fn acquire(
        &mut self,
        not_before: Instant,
        deadline: Option<Instant>,
    ) -> Option<FreeClient> {
        let free_client = async {
            wait_until(not_before).await;
            match self.unused_ids.next() {
                Some(id) => Some(FreeClient {
                    id,
                    free_since: self.stage_start,
                }),
                None => self.released.recv().await,
            }
        };
        match deadline {
            Some(deadline) => timeout_at(deadline, free_client).await.ok().flatten(),
            None => free_client.await,
        }
    }
}
