//! The SDK names a request by the index that it was given, each time that it polls or tries again.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use hashlink::LinkedHashMap;

use crate::protocol::ids::{TicketId, WorkerId};

const MAX_REMEMBERED: usize = 100_000;
const LONGEST_MEMORY: Duration = Duration::from_secs(600);
/// A caller whose worker refuses connections asks again with no pause. Its answers are this far apart, and then doubly.
const FIRST_GAP: Duration = Duration::from_millis(200);
const LONGEST_GAP: Duration = Duration::from_millis(1600);
const MAX_TRIED: usize = 4;

#[derive(Debug)]
pub struct Indexes {
    last: u64,
    /// The least recently asked for comes first.
    requests: LinkedHashMap<u64, Request>,
}

#[derive(Debug)]
struct Request {
    key: Arc<str>,
    endpoint: Arc<str>,
    forget_at: Instant,
    not_before: Instant,
    gap: Duration,
    /// One of these two: what its last call waited under, or what it got.
    waited_as: Option<TicketId>,
    ticket: Option<(WorkerId, TicketId)>,
    tried: Vec<WorkerId>,
}

/// What is known of a request when it asks.
#[derive(Debug, Default, PartialEq)]
pub struct Turn {
    pub index: u64,
    pub pause: Duration,
    pub waited_as: Option<TicketId>,
    pub old_ticket: Option<(WorkerId, TicketId)>,
    pub tried: Vec<WorkerId>,
}

impl Indexes {
    pub fn new(start: u64) -> Self {
        Self {
            last: start,
            requests: LinkedHashMap::new(),
        }
    }

    /// An index that is unknown, forgotten or another key's starts a new request.
    pub fn ask(
        &mut self,
        index: u64,
        key: &Arc<str>,
        endpoint: &Arc<str>,
        memory: Duration,
        now: Instant,
    ) -> Turn {
        while self
            .requests
            .front()
            .is_some_and(|(_, old)| old.forget_at <= now || self.requests.len() > MAX_REMEMBERED)
        {
            self.requests.pop_front();
        }
        let forget_at = now + memory.min(LONGEST_MEMORY);
        let is_own = |known: &Request| {
            known.key == *key && known.endpoint == *endpoint && now < known.forget_at
        };
        if self.requests.get(&index).is_some_and(is_own)
            && let Some(request) = self.requests.to_back(&index)
        {
            let (pause, old_ticket) = (
                request
                    .not_before
                    .saturating_duration_since(now)
                    .min(LONGEST_GAP),
                request.ticket.take(),
            );
            if let Some((worker, _)) = &old_ticket {
                request.tried.retain(|tried| tried != worker);
                request.tried.insert(0, worker.clone());
                request.tried.truncate(MAX_TRIED);
                request.gap = (2 * request.gap).min(LONGEST_GAP);
            }
            (request.forget_at, request.not_before) = (forget_at, now + pause + request.gap);
            return Turn {
                index,
                pause,
                waited_as: request.waited_as.take(),
                old_ticket,
                tried: request.tried.clone(),
            };
        }
        self.last += 1;
        let (key, endpoint, not_before, tried) =
            (key.clone(), endpoint.clone(), now + FIRST_GAP, Vec::new());
        let request = Request {
            key,
            endpoint,
            forget_at,
            not_before,
            gap: FIRST_GAP,
            waited_as: None,
            ticket: None,
            tried,
        };
        self.requests.insert(self.last, request);
        Turn {
            index: self.last,
            ..Turn::default()
        }
    }

    /// Without a worker, it was told to wait.
    pub fn answered(&mut self, index: u64, ticket: TicketId, worker: Option<WorkerId>) {
        if let Some(request) = self.requests.get_mut(&index) {
            (request.waited_as, request.ticket) = (
                worker.is_none().then_some(ticket),
                worker.map(|worker| (worker, ticket)),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    #[test]
    fn an_index_is_its_keys_until_it_is_forgotten() {
        let (mut indexes, now, worker) = (Indexes::new(40), Instant::now(), WorkerId::lossy("w"));
        let mut ask = |index, key: &str, endpoint: &str, at| {
            let turn = indexes.ask(index, &key.into(), &endpoint.into(), MINUTE, at);
            indexes.answered(
                turn.index,
                TicketId(turn.index.into()),
                Some(worker.clone()),
            );
            (turn.index, turn.old_ticket.is_some())
        };
        assert_eq!(ask(0, "a", "e", now), (41, false));
        assert_eq!(ask(41, "b", "e", now), (42, false));
        assert_eq!(ask(41, "a", "other", now), (43, false));
        assert_eq!(ask(41, "a", "e", now + MINUTE / 2), (41, true));
        assert_eq!(ask(41, "a", "e", now + 2 * MINUTE), (44, false));
    }

    #[test]
    fn a_caller_that_spins_is_slowed_and_one_that_backs_off_is_not() {
        let (mut indexes, mut now, name) = (Indexes::new(0), Instant::now(), Arc::from("a"));
        let pauses = [0, 0, 0, 0, 0, 0, 2000].map(|own_pause| {
            now += Duration::from_millis(own_pause);
            let Turn { pause, .. } = indexes.ask(1, &name, &name, MINUTE, now);
            indexes.answered(1, TicketId(0), Some(WorkerId::lossy("w")));
            now += pause;
            pause.as_millis()
        });
        assert_eq!(pauses, [0, 200, 400, 800, 1600, 1600, 0]);
    }
}
