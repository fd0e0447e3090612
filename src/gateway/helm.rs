//! What stands between an endpoint and whoever scales it: a fleet of this gateway's, or the leader.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{endpoint::Endpoint, fleet::Fleet};
use crate::{
    protocol::{
        cluster::{EndpointHeartbeat, LeaderStatus},
        ids::TicketId,
        scaling::{LaunchStatus, ScalingStatus},
        status::WorkerStatus,
    },
    scaling::PoolSnapshot,
};

const MAX_RETURNING: usize = 10_000;
/// A request stays in the news for this long, so that a leader that reads late does not miss it.
const NEWS_FOR: Duration = Duration::from_secs(3);
/// About how long a follower's first request takes to become the leader's order.
const WORD_DELAY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Helm {
    pub fleet: Option<Arc<Fleet>>,
    leaders_word: Option<LeaderStatus>,
    /// When each caller who was sent away is expected back. Until then it counts as waiting.
    returning: HashMap<TicketId, Instant>,
    /// The pool's count of requests, and when it last rose.
    last_asked: Option<(u64, Instant)>,
    /// From the other gateways.
    waiting_elsewhere: u32,
    asked_elsewhere: u64,
}

impl Helm {
    fn returning(&mut self, now: Instant) -> u32 {
        self.returning.retain(|_, due| now < *due);
        self.returning.len() as u32
    }
}

impl Endpoint {
    /// Has a caller who was sent away count as waiting for so long.
    pub fn expect_back(&self, caller: TicketId, within: Duration) {
        let mut helm = self.helm.lock();
        let has_room = helm.returning.len() < MAX_RETURNING || helm.returning.contains_key(&caller);
        if has_room && !self.settings().scaling.groups.is_empty() {
            helm.returning.insert(caller, Instant::now() + within);
        }
    }

    /// For a caller who has found no ready worker: when to come back, if one is on its way.
    pub fn ready_in(&self) -> Option<Duration> {
        let helm = self.helm.lock();
        match (&helm.fleet, &helm.leaders_word) {
            (Some(fleet), _) => fleet.scaler.lock().ready_in(),
            (None, Some(word)) => word
                .ready_in
                .or((word.scaling.wanted == 0).then_some(WORD_DELAY)),
            (None, None) => None,
        }
    }

    /// With the demand at every gateway.
    pub fn census(&self) -> PoolSnapshot {
        let (mut census, mut helm) = (self.read_pool(|pool, _| pool.census()), self.helm.lock());
        census.waiting = census
            .waiting
            .saturating_add(helm.returning(Instant::now()))
            .saturating_add(helm.waiting_elsewhere);
        census.traffic.asked += helm.asked_elsewhere;
        census
    }

    pub fn scaling_status(&self, workers: &[WorkerStatus]) -> Option<ScalingStatus> {
        let helm = self.helm.lock();
        if let Some(fleet) = &helm.fleet {
            return Some(fleet.scaler.lock().status(Instant::now()));
        }
        let mut scaling = helm.leaders_word.clone()?.scaling;
        let launched = workers
            .iter()
            .filter_map(|worker| Some((worker.launch.as_ref()?, worker.price)));
        let untold = launched.filter(|(id, _)| {
            scaling
                .launches
                .binary_search_by(|told| told.id.cmp(id))
                .is_err()
        });
        let ready: Vec<_> = untold
            .map(|(id, price)| LaunchStatus::ready(id, price))
            .collect();
        scaling.launches.extend(ready);
        Some(scaling)
    }

    pub fn news(&self) -> EndpointHeartbeat {
        let ((queued, asked), now) = (
            self.read_pool(|pool, _| (pool.queue_depth(), pool.asked())),
            Instant::now(),
        );
        let mut helm = self.helm.lock();
        if asked != helm.last_asked.map_or(0, |(count, _)| count) {
            helm.last_asked = Some((asked, now));
        }
        let word = helm
            .fleet
            .as_ref()
            .map(|fleet| fleet.scaler.lock().word(now));
        let was_asked = helm.last_asked.is_some_and(|(_, at)| now - at < NEWS_FOR);
        EndpointHeartbeat {
            waiting: queued as u32 + helm.returning(now),
            was_asked,
            word,
        }
    }

    /// Takes in what each of the other gateways says of this endpoint.
    pub fn hear_news(&self, news: &[&EndpointHeartbeat]) {
        let mut helm = self.helm.lock();
        helm.waiting_elsewhere = news
            .iter()
            .fold(0, |sum, news| sum.saturating_add(news.waiting));
        helm.asked_elsewhere += u64::from(news.iter().any(|news| news.was_asked));
        helm.leaders_word = news.iter().find_map(|news| news.word.clone());
    }
}
