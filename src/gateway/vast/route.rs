//! Answers `/route/` for the Python SDK of Vast serverless.
//!
//! The SDK raises an exception on any refusal. So if room or workers are lacking, its key has too
//! many open requests, or a rate limit is about to lift, it gets a 200 that tells it to wait. It
//! then polls again with the request's index, a number from the first answer.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use serde_json::json;
use tokio::time::sleep;

use super::{Vast, indexes::Answer, keys::RouteKeys, pyworker::PyWorker};
use crate::{
    config::KeyConfig,
    gateway::{
        dispatch::{OnRefusal, PlacedSlot, RouteCall},
        endpoints::Endpoint,
    },
    json::Object,
    protocol::{
        error::{ApiError, Cause},
        ids::WorkerId,
        route::Ticket,
        secret::Digest,
    },
    request::RequestInfo,
};

/// The longest time between two polls. The older SDK waits up to 15 s.
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(16);
/// A PyWorker (Vast's own sidecar) reports the end of a request up to this late, and until then the
/// request counts against its key. A limit that lifts within this time must not cost the SDK an
/// exception.
const PYWORKER_REPORT_DELAY: Duration = Duration::from_secs(1);

/// The fields of a call to `/route/` that only the SDK sends.
pub struct SdkFields {
    /// The index that the request was given by an earlier call, or 0.
    request_index: u64,
    /// How long the request has to be remembered for a further call.
    retention: Duration,
}

/// A 200 response for the SDK.
pub struct SdkAnswer {
    pub response: Response,
    /// Why there is no ticket, if the response tells the SDK to wait.
    pub refusal: Option<Cause>,
}

impl SdkFields {
    /// Reads the fields, or returns `None` if the body has no `replay_timeout`, the field by which
    /// the SDK is recognised.
    pub fn read(body: &Object) -> Result<Option<Self>, ApiError> {
        let Some(seconds) = body.get::<f64>("replay_timeout", "a number of seconds")? else {
            return Ok(None);
        };
        let replay_timeout = Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX);
        Ok(Some(Self {
            request_index: body.get("request_idx", "a whole number")?.unwrap_or(0),
            retention: replay_timeout.max(MAX_POLL_INTERVAL),
        }))
    }
}

impl Vast {
    /// Finds the API key that a route key stands for, if the route key is for the named endpoint.
    /// The SDK is given route keys in place of its API key.
    pub fn resolve_route_key(
        &self,
        route_key: &str,
        endpoint_name: &str,
    ) -> Option<Arc<KeyConfig>> {
        let name = RouteKeys::unverified_key_name(route_key)?;
        let snapshot = self.context.endpoints.snapshot();
        let endpoint = snapshot.by_model.get(endpoint_name)?;
        let is_its_key = |key: &Arc<KeyConfig>| {
            Digest::of(&self.route_keys.derive(key, &endpoint.name)).matches(Some(route_key))
        };
        let api_keys = &self.context.api_keys;
        let present = api_keys.active_key(&name).filter(is_its_key);
        present.or_else(|| api_keys.active_previous_key(&name).filter(is_its_key))
    }

    /// Returns the name of the endpoint that handled the request's previous call, if it had one.
    pub fn endpoint_of_earlier_call(&self, sdk: &SdkFields, key: &KeyConfig) -> Option<Arc<str>> {
        self.indexes
            .lock()
            .endpoint_of(sdk.request_index, &key.name)
    }

    /// Answers one call of the SDK with a ticket, or by telling it to wait.
    pub async fn answer_route(
        &self,
        call: &RouteCall<'_>,
        sdk: &SdkFields,
    ) -> Result<SdkAnswer, ApiError> {
        let endpoint = call.endpoint;
        let dispatcher = &self.context.dispatcher;
        let mut request = dispatcher.slot_request_for(call);
        let ticket_id = request.info.ticket;
        let history = self.indexes.lock().begin_call(
            sdk.request_index,
            &call.key.name,
            &endpoint.name,
            sdk.retention,
            Instant::now(),
        );
        let index = history.index;

        if let Some(Answer::Ticket(worker, old_ticket)) = &history.last_answer {
            endpoint.release(worker, *old_ticket);
            if call.key.settings.limits.max_concurrent.is_some() {
                endpoint.lapse_early(*old_ticket);
            }
            if let Some(pyworker) = self.pyworker(endpoint, worker) {
                pyworker.withdraw_ticket(index);
            }
        }
        if !history.delay.is_zero() {
            sleep(history.delay).await;
        }
        request.tried = workers_to_avoid(endpoint, history.failed_workers);
        if let Some(Answer::Wait(old_ticket)) = history.last_answer {
            // The scaler has counted this caller as waiting since its last call. That ends now, or
            // the caller would count twice.
            endpoint.expect_retry(old_ticket, Duration::ZERO);
        }

        let refusal = match dispatcher
            .reserve(call, &mut request, OnRefusal::Refund)
            .await
        {
            Ok(placement) => {
                let answer = Answer::Ticket(placement.assignment.worker.id.clone(), ticket_id);
                self.indexes
                    .lock()
                    .record_answer(index, &call.key.name, answer);
                let ticket = self
                    .issue_ticket(call, &request.info, &placement, index)
                    .await?;
                return Ok(SdkAnswer {
                    response: Json(ticket).into_response(),
                    refusal: None,
                });
            }
            Err(refusal) => refusal,
        };
        match refusal.cause {
            Cause::Starting | Cause::NoWorkers | Cause::NoRoom => {
                let demand_id = endpoint.read_pool(|pool, _| pool.demand_id(&request));
                self.indexes
                    .lock()
                    .record_answer(index, &call.key.name, Answer::Wait(demand_id));
                endpoint.expect_retry(demand_id, MAX_POLL_INTERVAL);
            }
            Cause::OverLimit
                if refusal
                    .retry_after
                    .is_none_or(|wait| wait < PYWORKER_REPORT_DELAY) => {}
            _ => return Err(refusal),
        }
        // The SDK takes any answer with a `url` field for a ticket, even if the field is null.
        let wait =
            json!({"endpoint": endpoint.name, "request_idx": index, "status": refusal.message});
        Ok(SdkAnswer {
            response: Json(wait).into_response(),
            refusal: Some(refusal.cause),
        })
    }

    /// Makes the ticket for a reserved slot: a PyWorker's own kind if clients may call that worker
    /// directly, and otherwise usher's.
    async fn issue_ticket(
        &self,
        call: &RouteCall<'_>,
        request: &RequestInfo,
        placement: &PlacedSlot,
        index: u64,
    ) -> Result<Ticket, ApiError> {
        let ticket = Ticket {
            request_idx: index,
            ..self
                .context
                .dispatcher
                .issue_ticket(call, request, placement)
        };
        match self.pyworker(&placement.endpoint, &placement.assignment.worker.id) {
            Some(pyworker) if pyworker.takes_direct_tickets() => {
                pyworker.make_direct_ticket(ticket, request).await
            }
            _ => Ok(ticket),
        }
    }

    fn pyworker(&self, endpoint: &Endpoint, id: &WorkerId) -> Option<Arc<PyWorker>> {
        self.pyworkers.get(&endpoint.name)?.get(id)
    }
}

/// Chooses which of the workers that failed a request to keep it away from.
///
/// `failed` has the latest failure first. The oldest failures are forgiven until some worker with a
/// free slot is left.
fn workers_to_avoid(endpoint: &Endpoint, mut failed: Vec<WorkerId>) -> Vec<WorkerId> {
    while !failed.is_empty() && !endpoint.read_pool(|pool, _| pool.has_free_worker_except(&failed))
    {
        failed.pop();
    }
    failed
}
