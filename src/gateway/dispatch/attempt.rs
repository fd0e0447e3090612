//! One try of a proxied request on one worker.
//!
//! An [`Attempt`] is a guard. It owns the charge on the request's key and the slot that was
//! reserved in the ledger, and a streamed reply owns the attempt. So both are given back exactly
//! once, whether the reply ends, the worker fails or the client hangs up.

use std::sync::Arc;

use axum::{body::Body, response::Response};
use http::StatusCode;
use http_body_util::BodyExt;

use super::tickets::TicketIssuer;
use crate::{
    engine::AuthorizedRequest,
    gateway::{endpoints::Endpoint, keys::QuotaGuard, workers::Registry},
    http::{TRY_ELSEWHERE, request::Caller},
    json::Object,
    protocol::{
        error::{ApiError, Cause},
        ids::{TicketId, WorkerId},
    },
    routing::SlotRequest,
};

/// A client's request to the proxy, which each attempt sends anew.
pub struct ProxyRequest {
    /// What is known of the request, and how long it may wait for a slot.
    pub slot: SlotRequest,
    pub body: Object,
    pub caller: Caller,
}

/// What a request holds while it runs on a worker.
pub(super) struct Attempt {
    reservation: Reservation,
    charge: QuotaGuard,
}

/// A slot in a worker's ledger. Dropping this frees the slot, unless the worker's reports have
/// shown the request, in which case they also tell when it ends.
struct Reservation {
    endpoint: Arc<Endpoint>,
    worker: WorkerId,
    ticket: TicketId,
}

/// How an attempt began.
pub(super) enum AttemptResult {
    /// This is the client's answer: the reply, or an error that any other worker would give too.
    Final(Result<Response, ApiError>),
    /// The worker failed before its first output, so another worker may be tried.
    WorkerFailed(FailedAttempt),
}

/// What is left of an attempt whose worker failed.
pub(super) struct FailedAttempt {
    /// The failure, which the client gets if there is no further attempt.
    pub answer: Result<Response, ApiError>,
    /// The key's charge, which passes to the next attempt so that the request counts once.
    pub charge: QuotaGuard,
}

impl Attempt {
    /// Takes over the slot that the pool has reserved for `ticket` on `worker`.
    pub fn new(
        endpoint: &Arc<Endpoint>,
        worker: &WorkerId,
        ticket: TicketId,
        charge: QuotaGuard,
    ) -> Self {
        let reservation = Reservation {
            endpoint: endpoint.clone(),
            worker: worker.clone(),
            ticket,
        };
        Self {
            reservation,
            charge,
        }
    }

    /// Sends the request, and returns when the worker has made its first output or has failed.
    pub async fn run(
        self,
        request: &ProxyRequest,
        registry: &Registry,
        tickets: &TicketIssuer,
    ) -> AttemptResult {
        tracing::info!(
            request_id = request.caller.request_id(),
            endpoint = &*self.reservation.endpoint.name,
            key = &*request.slot.info.key,
            worker = %self.reservation.worker,
            ticket = %self.reservation.ticket,
            "proxied"
        );
        let mut answer = self.send(request, registry, tickets).await;
        let Some(failure) = worker_failure(&mut answer) else {
            return AttemptResult::Final(answer.map(|reply| self.hold_until_end_of(reply)));
        };
        let Reservation {
            endpoint, ticket, ..
        } = &self.reservation;
        endpoint.decisions.record_failure(*ticket, failure);
        AttemptResult::WorkerFailed(FailedAttempt {
            answer,
            charge: self.charge,
        })
    }

    async fn send(
        &self,
        request: &ProxyRequest,
        registry: &Registry,
        tickets: &TicketIssuer,
    ) -> Result<Response, ApiError> {
        let Some(worker) = registry.get(self.reservation.worker.as_str()) else {
            return Err(Cause::WorkerFailed.because("the worker has just left the pool"));
        };
        let info = &request.slot.info;
        let authorized = AuthorizedRequest {
            info: info.clone(),
            body: Ok(request.body.clone()),
        };
        let sign_ticket = || tickets.sign_for_sidecar(&worker.endpoint, info, &worker.spec);
        worker.send(authorized, &request.caller, sign_ticket).await
    }

    fn hold_until_end_of(self, reply: Response) -> Response {
        reply.map(|body| {
            Body::new(body.map_err(move |error| {
                let _held = &self;
                error
            }))
        })
    }
}

/// Describes what went wrong, if it is the worker's fault and another worker might do better.
fn worker_failure(answer: &mut Result<Response, ApiError>) -> Option<String> {
    match answer {
        Ok(reply) => {
            let is_marked = reply.headers_mut().remove(TRY_ELSEWHERE.0).is_some();
            let status = reply.status();
            if is_marked && status == StatusCode::OK {
                Some("the engine sent an error in place of its first output".into())
            } else if is_marked || is_worker_fault(status) {
                Some(format!("the worker answered {status}"))
            } else {
                None
            }
        }
        Err(error) => is_worker_fault(error.cause.status()).then(|| error.message.clone()),
    }
}

/// Tells whether a status says that the worker is full or broken. 501 does not: it means that the
/// client asked for something that the engine does not do.
fn is_worker_fault(status: StatusCode) -> bool {
    matches!(status.as_u16(), 429 | 500 | 502..)
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.endpoint.release(&self.worker, self.ticket);
    }
}
