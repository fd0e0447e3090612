//! Follows the endpoints' splits, which send a share of their conversations to other endpoints.
//!
//! The other endpoints are the split's *targets*, which the manual calls canaries. The endpoint
//! that serves a conversation is its *side*. That depends only on the conversation's id and the
//! config, so every gateway agrees on it. The exception is a target with no ready worker: new
//! requests then stay at the endpoint that they came from, if that has one.

use std::{sync::Arc, time::Duration};

use super::{ConfigSnapshot, Endpoint};
use crate::{protocol::ids::TicketId, request::conversation::ConversationId};

/// A request that a target misses, for lack of a ready worker, counts there as a waiting caller for
/// this long, so that the target's scaler starts a worker.
const DEMAND_LASTS: Duration = Duration::from_secs(10);
/// All such requests count as this one caller, since none of them really waits.
const DEMAND_ID: TicketId = TicketId(0);

impl ConfigSnapshot {
    /// Returns the endpoint that serves a request for `endpoint`, which the client called `name`.
    /// `conversation` is called only if there is a split. A request that belongs to no conversation
    /// gets a side at random. A target that is not ready for the request is told of the demand.
    pub fn side_of<'a>(
        &'a self,
        endpoint: &'a Arc<Endpoint>,
        name: Option<&str>,
        conversation: impl FnOnce() -> Option<ConversationId>,
    ) -> &'a Arc<Endpoint> {
        if endpoint.settings().split.0.is_empty() {
            return endpoint;
        }
        let conversation = conversation().map_or_else(rand::random, |id| id.0);

        let mut path = vec![endpoint];
        let mut side = endpoint;
        // A reload changes the endpoints one by one, so their splits may briefly form a loop.
        while path.len() <= self.endpoints.len()
            && let Some(target) = self.next_side(side, conversation)
            && self.may_answer(target, name)
        {
            path.push(target);
            side = target;
        }
        let mut last_first = path.into_iter().rev();
        let ready = last_first.find(|one| one.read_pool(|pool, _| pool.has_ready_worker()));
        match ready {
            Some(ready) if !Arc::ptr_eq(ready, side) => {
                side.expect_retry(DEMAND_ID, DEMAND_LASTS);
                ready
            }
            _ => side,
        }
    }

    /// Lists these endpoints, and then all others that their splits lead to.
    pub fn with_split_targets<'a>(
        &'a self,
        mut endpoints: Vec<&'a Arc<Endpoint>>,
    ) -> Vec<&'a Arc<Endpoint>> {
        let mut next = 0;
        while let Some(&endpoint) = endpoints.get(next) {
            for name in endpoint.settings().split.endpoints() {
                if let Some(target) = self.endpoints.get(name)
                    && !endpoints.iter().any(|listed| listed.name == *name)
                {
                    endpoints.push(target);
                }
            }
            next += 1;
        }
        endpoints
    }

    /// Tells whether a target may answer a request that asks for `name`. A name in an endpoint's
    /// `models`, such as an adapter's, must not be answered by another model.
    pub fn may_answer(&self, target: &Endpoint, name: Option<&str>) -> bool {
        name.is_none_or(|name| self.endpoints.contains_key(name) || serves(target, name))
    }

    fn next_side(&self, endpoint: &Endpoint, conversation: u64) -> Option<&Arc<Endpoint>> {
        let settings = endpoint.settings();
        let target = settings.split.target_of(&endpoint.name, conversation)?;
        self.endpoints.get(target)
    }
}

/// Tells whether the endpoint has workers, and all their engines have this name for their model.
fn serves(endpoint: &Endpoint, model: &str) -> bool {
    endpoint.read_pool(|pool, _| {
        let mut engines = pool.engines().peekable();
        engines.peek().is_some() && engines.all(|engine| engine.model.as_deref() == Some(model))
    })
}
