//! One try of a proxied request on one worker.
//!
//! An [`Attempt`] is a guard. It owns the request's charge, which counts the request as open for
//! its API key, its open record, and the slot that the pool has reserved on the worker. A streamed
//! reply owns the attempt. So all are given back exactly once, whether the reply ends, the worker fails or the
//! client hangs up.
//!
//! An attempt yields a typed [`Reply`] or error, and the handler turns those into HTTP.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::oneshot;

use super::{cap::FallbackCaps, placement::PlacedSlot, tickets::TicketIssuer, tracker::Tracker};
use crate::{
    dialect::responses::{ResponseIdFinder, may_be_stored},
    engine::{AuthorizedRequest, Chunks, Reply, ReplyBody},
    gateway::{endpoints::Endpoint, keys::QuotaGuard, workers::Registry},
    http::request::Caller,
    protocol::{
        error::{ApiError, Cause},
        error_class::ErrorClass,
        ids::{TicketId, WorkerId},
    },
    request::{RequestInfo, body::RequestBody},
    routing::SlotRequest,
};

/// A client's request to the proxy, which each attempt sends anew.
pub struct ProxyRequest {
    /// What is known of the request, and how long it may wait for a slot.
    pub slot: SlotRequest,
    pub body: RequestBody,
    pub caller: Caller,
    /// Signalled when the request first gets a worker.
    pub on_assigned: Option<oneshot::Sender<()>>,
}

impl ProxyRequest {
    /// Has the body name the endpoint that is to serve it, unless it asks for a model that the
    /// endpoint has. The name of the endpoint that was asked for would mean nothing there.
    pub(super) fn address_to(&mut self, placement: &PlacedSlot) {
        let endpoint = &placement.endpoint;
        let SlotRequest { info, needs, .. } = &mut self.slot;
        let name = match &needs.model {
            Some(model) if placement.fallback.is_none() || endpoint.has_model(model) => model,
            _ => &endpoint.name,
        };
        if info.model.as_deref().is_some_and(|named| named != &**name) {
            self.body.set_model(name);
            info.model = Some((**name).into());
        }
    }

    /// Sends the request to a worker, and returns the reply once it has begun.
    pub(super) async fn send_to(
        &self,
        worker: &WorkerId,
        registry: &Registry,
        tickets: &TicketIssuer,
    ) -> Result<Reply, ApiError> {
        let Some(worker) = registry.get(worker.as_str()) else {
            let error = Cause::WorkerFailed.because("the worker has just left the pool");
            return Err(error.before_sending(true));
        };
        let info = &self.slot.info;
        let authorized = AuthorizedRequest {
            info: info.clone(),
            body: Ok(self.body.clone()),
            has_body_facts: true,
        };
        let sign_ticket = || tickets.sign_for_sidecar(&worker.endpoint, info, &worker.spec);
        worker.send(authorized, &self.caller, sign_ticket).await
    }
}

/// What a request holds from its admission to its end, over all its attempts.
pub(super) struct Admitted {
    pub charge: QuotaGuard,
    pub tracker: Tracker,
}

/// What a request holds while it runs on a worker.
pub(super) struct Attempt {
    reservation: Reservation,
    admitted: Admitted,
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
    Answered(Reply),
    /// The worker blames the request. Only a worker of another kind or size may think otherwise.
    Rejected(Result<Reply, ApiError>),
    /// The worker refused or failed before its first output, so there may be another attempt.
    WorkerFailed {
        /// The failure, which the client gets if there is no further attempt.
        answer: Result<Reply, ApiError>,
        /// Whether the worker refused or failed.
        class: ErrorClass,
    },
}

impl Attempt {
    /// Takes over the slot that the pool has reserved for `ticket` on `worker`.
    pub fn new(worker: &WorkerId, ticket: TicketId, admitted: Admitted) -> Self {
        let reservation = Reservation {
            endpoint: admitted.tracker.endpoint().clone(),
            worker: worker.clone(),
            ticket,
        };
        Self {
            reservation,
            admitted,
        }
    }

    pub fn tracker(&self) -> &Tracker {
        &self.admitted.tracker
    }

    /// Has the proxy's metric count the request when this attempt, or a later one, has ended.
    pub fn count_at_end(&mut self) {
        self.admitted.tracker.count_at_end();
    }

    pub fn endpoint(&self) -> &Arc<Endpoint> {
        &self.reservation.endpoint
    }

    pub fn worker(&self) -> &WorkerId {
        &self.reservation.worker
    }

    pub fn ticket(&self) -> TicketId {
        self.reservation.ticket
    }

    /// Frees the slot early, because the worker has failed or is not used after all.
    pub fn release_slot(&self) {
        self.endpoint().release(self.worker(), self.ticket());
    }

    /// Frees the slot, and returns the rest for the next attempt, so that the request counts once.
    pub fn into_admitted(self) -> Admitted {
        self.admitted
    }

    /// Takes over the slot that the pool has reserved on `worker` for the request's new ticket.
    /// Call [`Self::commit_charge`] before the request is sent there.
    pub fn move_to(&mut self, worker: &WorkerId, request: &RequestInfo) {
        self.reservation = Reservation {
            endpoint: self.endpoint().clone(),
            worker: worker.clone(),
            ticket: request.ticket,
        };
        self.admitted.charge.renew(request);
    }

    /// Keeps the request's estimated tokens charged to its key, until a report corrects them.
    pub fn commit_charge(&mut self) {
        self.admitted.charge.commit();
    }

    /// Sends the request, and waits until the worker's reply has begun or the worker has failed.
    pub async fn run(
        &self,
        request: &ProxyRequest,
        registry: &Registry,
        tickets: &TicketIssuer,
        caps: &FallbackCaps,
    ) -> AttemptResult {
        tracing::info!(
            request_id = request.caller.request_id(),
            endpoint = &*self.reservation.endpoint.name,
            key = &*request.slot.info.key,
            worker = %self.reservation.worker,
            ticket = %self.reservation.ticket,
            "proxied"
        );
        let sent = async {
            caps.reserve(self.endpoint(), &request.slot.info, &request.body)
                .await?;
            request.send_to(self.worker(), registry, tickets).await
        };
        let mut answer = self.tracker().watch(sent.await);
        let class = Reply::error_class_of(&answer);
        // The class is for this gateway, so it is cleared before the reply can go to the client.
        if let Ok(reply) = &mut answer {
            reply.error_class = None;
        }
        match (class, answer) {
            (None, Ok(reply)) => AttemptResult::Answered(self.watch_for_stored_id(reply, request)),
            (None | Some(ErrorClass::Client), answer) => AttemptResult::Rejected(answer),
            (Some(class), answer) => AttemptResult::WorkerFailed { answer, class },
        }
    }

    /// Makes a streamed body own this attempt, which then lasts until the body is dropped.
    pub fn last_until_end_of(self, chunks: Chunks) -> Chunks {
        let keep_attempt = move |_: &_| {
            let _attempt = &self;
        };
        chunks.inspect(keep_attempt).boxed()
    }

    /// Has the id of a response that the engine may store recorded, before the client can see it.
    fn watch_for_stored_id(&self, mut reply: Reply, request: &ProxyRequest) -> Reply {
        let info = &request.slot.info;
        let body = request.body.json();
        if !body.is_some_and(|body| may_be_stored(&info.route, body)) {
            return reply;
        }
        let endpoint = self.endpoint().clone();
        let worker = self.worker().clone();
        let key = info.key.clone();
        let mut id_finder = ResponseIdFinder::default();
        let mut observe = move |bytes: &Bytes| {
            if let Some(id) = id_finder.push(bytes) {
                endpoint.responses.record(&key, &id, &worker);
            }
        };
        reply.body = match reply.body {
            ReplyBody::Complete(bytes) => {
                observe(&bytes);
                ReplyBody::Complete(bytes)
            }
            ReplyBody::Streamed(chunks) => ReplyBody::Streamed(chunks.inspect_ok(observe).boxed()),
        };
        reply
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.endpoint.release(&self.worker, self.ticket);
    }
}
