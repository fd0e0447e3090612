//! Follows the endpoints' splits, which send a share of their conversations to other endpoints.
//!
//! A conversation's *side* depends only on its id and the config, so every gateway agrees on it.
//! The exception is a target with no ready worker: its conversations stay at the endpoint that they
//! came from, if that has one. A canary that is down or still starting thus fails no request.

use std::{sync::Arc, time::Duration};

use super::{ConfigSnapshot, Endpoint};
use crate::{protocol::ids::TicketId, request::conversation::ConversationId};

/// A target that was passed over counts one waiting caller for this long, so that its scaler starts
/// a worker. All such requests share one id, since none of them really waits.
const DEMAND_LASTS: Duration = Duration::from_secs(10);
const DEMAND_ID: TicketId = TicketId(0);

impl ConfigSnapshot {
    /// Returns the endpoint that serves a request for `endpoint`, which the client called `name`.
    /// `conversation` is called only if there is a split. A request that belongs to no conversation
    /// gets a side at random.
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
        // One of the endpoint's `models`, such as an adapter, must not be answered by another.
        let required_model = name.filter(|name| *name != &*endpoint.name);

        let mut path = vec![endpoint];
        let mut side = endpoint;
        // A reload changes the endpoints one by one, so their splits may briefly form a loop.
        while path.len() <= self.endpoints.len()
            && let Some(target) = self.next_side(side, conversation)
            && required_model.is_none_or(|model| serves(target, model))
        {
            path.push(target);
            side = target;
        }
        let mut nearest_first = path.into_iter().rev();
        let ready = nearest_first.find(|one| one.read_pool(|pool, _| pool.has_ready_worker()));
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
