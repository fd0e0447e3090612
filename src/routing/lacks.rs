//! Finds the routes and models that one worker keeps answering 404 for, while its peers serve them.
//!
//! Such a worker passes its probes and seems to blame the client, so nothing else notices it. It may
//! be an embedding server that has joined a chat endpoint by mistake, or an older engine. It is not
//! ejected, since it may serve other routes well. Only the requests that it *lacks* go elsewhere.
//!
//! A client's own mistake gets 404 from every worker, and so never flags one.

use std::{
    borrow::Cow,
    time::{Duration, Instant},
};

use hashlink::LruCache;

use crate::protocol::{
    control::{FinishedRequest, Outcome},
    ids::WorkerId,
    models::{ModelList, RouteAndModel},
};

/// The number of 404s in a row by which a worker lacks something.
const MISSES_TO_FLAG: u32 = 3;
/// How long a flag lasts. The worker then gets such a request again, and one more 404 renews the flag.
const FLAG_LASTS: Duration = Duration::from_secs(300);
/// The most routes and models whose 404s are counted for one worker.
const MAX_MISSES: usize = 32;
/// The most routes that are remembered as served by one worker.
const MAX_SERVED_ROUTES: usize = 32;
/// The most routes and models that are remembered as served in one pool.
const MAX_SERVED: usize = 4096;

/// What a pool's workers have served, each with the worker that did so last.
#[derive(Debug)]
pub(super) struct ServedByPool(LruCache<RouteAndModel, WorkerId>);

impl Default for ServedByPool {
    fn default() -> Self {
        Self(LruCache::new(MAX_SERVED))
    }
}

impl ServedByPool {
    /// Tells whether the last worker to serve something was another than `worker`.
    pub fn is_served_by_peer(&self, asked: &RouteAndModel, worker: &WorkerId) -> bool {
        self.0.peek(asked).is_some_and(|last| last != worker)
    }
}

/// One worker's 404s, and the routes that it is known to have.
#[derive(Debug, Default)]
pub(super) struct RouteHistory {
    misses: Vec<Miss>,
    served_routes: Vec<Cow<'static, str>>,
}

#[derive(Debug)]
struct Miss {
    asked: RouteAndModel,
    /// The number of 404s since such a request last completed on this worker.
    count: u32,
    flagged_until: Option<Instant>,
}

impl RouteHistory {
    /// Learns from a request that `worker` has finished.
    pub fn record(
        &mut self,
        worker: &WorkerId,
        finished: &FinishedRequest,
        served: &mut ServedByPool,
    ) {
        let Some(asked) = &finished.asked else {
            return;
        };
        if finished.outcome == Outcome::Completed {
            served.0.insert(asked.clone(), worker.clone());
            self.misses.retain(|miss| miss.asked != *asked);
            if !self.has_served(&asked.route) && self.served_routes.len() < MAX_SERVED_ROUTES {
                self.served_routes.push(asked.route.clone());
            }
        } else if finished.is_unsupported {
            self.count_miss(asked);
        }
    }

    pub fn has_served(&self, route: &str) -> bool {
        self.served_routes.iter().any(|served| served == route)
    }

    /// Forgets the 404s for each model that the worker lists `now` and did not list `before`.
    pub fn forget_added_models(&mut self, before: &ModelList, now: &ModelList) {
        let is_added = |model: &str| before.find(model).is_none() && now.find(model).is_some();
        self.misses
            .retain(|miss| !miss.asked.model.as_deref().is_some_and(is_added));
    }

    /// Sets the flags that are due, and ends the old ones.
    pub fn update_flags(&mut self, worker: &WorkerId, served: &ServedByPool, now: Instant) {
        for miss in &mut self.misses {
            if miss.flagged_until.take_if(|until| *until <= now).is_some() {
                miss.count = MISSES_TO_FLAG - 1;
            }
            if miss.flagged_until.is_none()
                && miss.count >= MISSES_TO_FLAG
                && served.is_served_by_peer(&miss.asked, worker)
            {
                miss.flagged_until = Some(now + FLAG_LASTS);
            }
        }
    }

    /// Lists what the worker is flagged as lacking.
    pub fn flagged(&self) -> impl Iterator<Item = &RouteAndModel> {
        let flagged = self
            .misses
            .iter()
            .filter(|miss| miss.flagged_until.is_some());
        flagged.map(|miss| &miss.asked)
    }

    fn count_miss(&mut self, asked: &RouteAndModel) {
        if let Some(miss) = self.misses.iter_mut().find(|miss| miss.asked == *asked) {
            miss.count = miss.count.saturating_add(1);
            return;
        }
        // A client that makes names up must not push a flag out.
        if self.misses.len() == MAX_MISSES {
            match self
                .misses
                .iter()
                .position(|miss| miss.flagged_until.is_none())
            {
                Some(oldest) => drop(self.misses.remove(oldest)),
                None => return,
            }
        }
        self.misses.push(Miss {
            asked: asked.clone(),
            count: 1,
            flagged_until: None,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::models::ModelInfo;

    #[test]
    fn a_flag_ends_when_its_model_is_loaded_again() {
        let asked = RouteAndModel {
            route: "/v1/completions".into(),
            model: Some("sql".into()),
        };
        let mut served = ServedByPool::default();
        served.0.insert(asked.clone(), WorkerId::sanitized("peer"));
        let mut misses = RouteHistory::default();
        for _ in 0..MISSES_TO_FLAG {
            misses.count_miss(&asked);
        }
        misses.update_flags(&WorkerId::sanitized("own"), &served, Instant::now());

        let adapter = ModelInfo {
            name: "sql".into(),
            base: None,
            max_model_len: None,
            loaded: true,
        };
        let list = ModelList::from(vec![adapter]);
        misses.forget_added_models(&list, &list);
        assert_eq!(misses.flagged().count(), 1);
        misses.forget_added_models(&ModelList::default(), &list);
        assert_eq!(misses.flagged().count(), 0);
    }
}
