//! One try of a proxied request on one worker.
//!
//! An [`Attempt`] is a guard. It owns the request's charge, which counts the request as open for
//! its API key, and the slot that the pool has reserved on the worker. A streamed reply owns the
//! attempt. So both are given back exactly once, whether the reply ends, the worker fails or the
//! client hangs up.
//!
//! An attempt yields a typed [`Reply`] or error, and the handler turns those into HTTP.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use http::StatusCode;

use super::tickets::TicketIssuer;
use crate::{
    engine::{AuthorizedRequest, Chunks, Reply, ReplyBody},
    gateway::{endpoints::Endpoint, keys::QuotaGuard, workers::Registry},
    http::request::Caller,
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

/// A slot that is held for the request in the pool's account of a worker's load. Dropping this
/// frees the slot, unless the worker's reports have shown the request, in which case a later report
/// frees it.
struct Reservation {
    endpoint: Arc<Endpoint>,
    worker: WorkerId,
    ticket: TicketId,
}

/// How an attempt began.
pub(super) enum AttemptResult {
    /// This is the client's answer: the reply, or an error that is not the worker's fault.
    Final(Result<Reply, ApiError>),
    /// The worker failed before its first output, so another worker may be tried.
    WorkerFailed(FailedAttempt),
}

/// What is left of an attempt whose worker failed.
pub(super) struct FailedAttempt {
    /// The failure, which the client gets if there is no further attempt.
    pub answer: Result<Reply, ApiError>,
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

    /// Sends the request, and waits until the worker's reply has begun or the worker has failed.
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
    ) -> Result<Reply, ApiError> {
        let Some(worker) = registry.get(self.reservation.worker.as_str()) else {
            return Err(Cause::WorkerFailed.because("the worker has just left the pool"));
        };
        let info = &request.slot.info;
        let authorized = AuthorizedRequest {
            info: info.clone(),
            body: Ok(request.body.clone()),
            has_body_facts: true,
        };
        let sign_ticket = || tickets.sign_for_sidecar(&worker.endpoint, info, &worker.spec);
        worker.send(authorized, &request.caller, sign_ticket).await
    }

    /// Makes a streamed reply own this attempt. For a complete reply the attempt ends here.
    fn hold_until_end_of(self, reply: Reply) -> Reply {
        let ReplyBody::Streamed(chunks) = reply.body else {
            return reply;
        };
        let stream = AttemptStream {
            chunks,
            _attempt: self,
        };
        Reply {
            body: ReplyBody::Streamed(stream.boxed()),
            ..reply
        }
    }
}

/// The rest of a reply, with the attempt that lasts until it is dropped.
struct AttemptStream {
    chunks: Chunks,
    _attempt: Attempt,
}

impl Stream for AttemptStream {
    type Item = Result<Bytes, ApiError>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.chunks.poll_next_unpin(context)
    }
}

/// Describes what went wrong, if it is the worker's fault and another worker might do better. This
/// also clears the reply's `try_elsewhere` flag, by which a worker says that another worker may
/// serve the request.
fn worker_failure(answer: &mut Result<Reply, ApiError>) -> Option<String> {
    match answer {
        Ok(reply) => {
            // The flag is for this gateway, so it is cleared before the reply can go to the client.
            let try_elsewhere = std::mem::take(&mut reply.try_elsewhere);
            let status = reply.status;
            if try_elsewhere && status == StatusCode::OK {
                Some("the engine sent an error in place of its first output".into())
            } else if try_elsewhere || is_worker_fault(status) {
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
