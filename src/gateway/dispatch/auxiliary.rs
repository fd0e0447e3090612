//! Gets a worker for a call that generates nothing, such as one that counts tokens or fetches a
//! stored response.
//!
//! Such a call takes no slot and does not queue behind other requests. It counts toward its key's
//! `requests_per_minute`, but not toward `max_concurrent`: a key at that limit must still be able
//! to cancel its own background response. These calls have a limit of their own instead.

use super::{
    Dispatcher, ProxyRequest, over_limit, queue,
    tracker::{Tracker, Wait},
};
use crate::{
    engine::Reply,
    gateway::endpoints::Endpoint,
    limits::OpenCall,
    protocol::{
        backend::Backend, error::ApiError, error_class::ErrorClass, ids::WorkerId,
        status::EngineInfo,
    },
};

impl Dispatcher {
    /// Makes an auxiliary call on a ready worker. If that worker fails, others are tried, within
    /// the endpoint's `retries`.
    pub(super) async fn call_auxiliary(
        &self,
        tracker: Tracker,
        mut request: ProxyRequest,
    ) -> Result<Reply, ApiError> {
        let endpoint = tracker.endpoint();
        let wait = Wait::begin(&tracker);
        let admitted = self.admit_auxiliary(endpoint, &request).await;
        wait.end();
        let (open_call, mut worker) =
            admitted.inspect_err(|error| tracker.record_refusal(error))?;
        loop {
            let mut answer = request
                .send_to(&worker, &self.registry, &self.tickets)
                .await;
            tracker.record_auxiliary(&worker, &answer);
            let class = Reply::error_class_of(&answer);
            if let Ok(reply) = &mut answer {
                reply.error_class = None;
            }
            request.slot.tried.push(worker);
            let may_retry = class.is_some_and(|class| class != ErrorClass::Client)
                && request.slot.tried.len() <= endpoint.settings().retries as usize;
            match may_retry.then(|| choose_worker(endpoint, &request)) {
                Some(Some(other)) => worker = other,
                Some(None) | None => return answer.map(|reply| reply.holding(open_call)),
            }
        }
    }

    /// Counts the call against its key's limits, and finds its first worker.
    async fn admit_auxiliary(
        &self,
        endpoint: &Endpoint,
        request: &ProxyRequest,
    ) -> Result<(OpenCall, WorkerId), ApiError> {
        self.check_serving()?;
        let key = &request.slot.info.key;
        let open_call = self.auxiliary_calls.lock().open(key)?;
        let charged = self.api_keys.charge_request_only(key);
        charged.map_err(|exceeded| over_limit(key, &exceeded))?;
        let worker = match choose_worker(endpoint, request) {
            Some(worker) => worker,
            None => wait_for_worker(endpoint, request).await?,
        };
        Ok((open_call, worker))
    }
}

/// Chooses a ready worker that the call has not tried, and if possible one that has its route.
fn choose_worker(endpoint: &Endpoint, request: &ProxyRequest) -> Option<WorkerId> {
    let slot = &request.slot;
    if let Some(required) = &slot.required_worker {
        return slot.tried.is_empty().then(|| required.clone());
    }
    let has_route = |engine: &EngineInfo| {
        let backend = engine.backend.parse::<Backend>();
        backend.is_ok_and(|backend| backend.has_auxiliary_route(&slot.info.route))
    };
    endpoint.read_pool(|pool, _| {
        // A worker that lacks the route answers with the routes that it has.
        let any_worker = || pool.best_ready_worker(slot, |_| slot.tried.is_empty());
        pool.best_ready_worker(slot, has_route).or_else(any_worker)
    })
}

/// Waits in the queue until a worker is ready, which also makes the scaler start one.
async fn wait_for_worker(
    endpoint: &Endpoint,
    request: &ProxyRequest,
) -> Result<WorkerId, ApiError> {
    let assignment = queue::reserve_slot(endpoint, &request.slot).await?;
    endpoint.release(&assignment.worker.id, request.slot.info.ticket);
    Ok(assignment.worker.id)
}
