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
    /// Returns the endpoint that serves a request for `endpoint`, or for one of its models.
    /// `conversation` is called only if there is a split. A request that belongs to no conversation
    /// gets a side at random. A target that is not ready for the request is told of the demand.
    pub fn side_of<'a>(
        &'a self,
        endpoint: &'a Arc<Endpoint>,
        model: Option<&str>,
        conversation: impl FnOnce() -> Option<ConversationId>,
    ) -> &'a Arc<Endpoint> {
        if endpoint.settings().split.0.is_empty() {
            return endpoint;
        }
        let conversation = conversation().map_or_else(rand::random, |id| id.0);

        let mut path = vec![endpoint];
        let mut side = endpoint;
        // An adapter must not be answered by another model, so its target has to have it too.
        // A reload changes the endpoints one by one, so their splits may briefly form a loop.
        while path.len() <= self.endpoints.len()
            && let Some(target) = self.next_side(side, conversation)
            && model.is_none_or(|model| target.has_model(model))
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

    fn next_side(&self, endpoint: &Endpoint, conversation: u64) -> Option<&Arc<Endpoint>> {
        let settings = endpoint.settings();
        let target = settings.split.target_of(&endpoint.name, conversation)?;
        self.endpoints.get(target)
    }
}
