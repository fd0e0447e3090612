//! `POST /w/WORKER/…`: the relay, which takes a client's ticketed request to a worker that the
//! client cannot call itself. That is an engine without a sidecar, a sidecar that was started with
//! `--relay`, or a PyWorker (Vast's own sidecar) that takes no direct tickets.

use std::sync::Arc;

use axum::{
    Extension,
    extract::{Request, State},
};

use crate::{
    engine::Reply,
    gateway::Gateway,
    http::request::{Caller, bearer, read_body},
    protocol::error::{ApiError, Cause},
    ticket::{Claims, TicketError},
};

pub async fn relay(
    State(gateway): State<Arc<Gateway>>,
    Extension(caller): Extension<Caller>,
    request: Request,
) -> Result<Reply, ApiError> {
    let (head, body) = request.into_parts();
    let (worker_id, route) = split_path(head.uri.path());
    let wrong_worker = || Cause::InvalidTicket.because(TicketError::WrongWorker.to_string());
    let signing_keys = &gateway.signing_keys;
    let worker = gateway.registry.get(worker_id).ok_or_else(wrong_worker)?;
    let auth = worker
        .relay_auth(signing_keys.trusted())
        .ok_or_else(wrong_worker)?;

    let max_body = worker.endpoint.settings().limits.max_body;
    let body = read_body(body, max_body).await;
    let now = signing_keys.now_seconds();
    let (request, claims) = auth.authorize(route, bearer(&head.headers), body, now)?;
    // Only a caller with a fixed token has no claims, and the relay accepts no such token.
    let claims = claims.ok_or_else(wrong_worker)?;

    // The client's ticket was made out to this relay, and is now spent. A sidecar gets a ticket
    // with the same claims, made out to itself. So it checks a relayed request like any other, and
    // reports it under the ticket id that the pool has reserved.
    let sign_ticket = || {
        signing_keys.sign(&Claims {
            aud: worker.spec.id.as_str().into(),
            ..claims
        })
    };
    worker.send(request, &caller, sign_ticket).await
}

/// Splits `/w/WORKER/generate` into `WORKER` and `/generate`.
fn split_path(path: &str) -> (&str, &str) {
    let rest = path.strip_prefix("/w/").unwrap_or_default();
    rest.split_at(rest.find('/').unwrap_or(rest.len()))
}
