//! `POST /w/WORKER/…`: the way to a worker that clients cannot reach themselves.

use std::{sync::Arc, time::Duration};

use axum::{
    Extension,
    extract::{Request, State},
    response::Response,
};
use serde_json::json;
use tokio::time::sleep;

use super::{
    Gateway,
    members::{Link, Member},
};
use crate::{
    config,
    engine::{check_route, pass_unread},
    http::request::{Caller, authorization, bearer, read_body},
    json::Object,
    protocol::error::{ApiError, Cause},
    slots::DEFAULT_PATIENCE,
    ticket::{Claims, TicketError, envelope},
};

/// A sidecar's farewell, or its own timeout, may be just ahead of the last bytes of its reply.
const LAST_BYTES: Duration = Duration::from_secs(2);
const FROZEN_CHECK: Duration = Duration::from_secs(1);

pub async fn relay(
    State(gateway): State<Arc<Gateway>>,
    Extension(caller): Extension<Caller>,
    request: Request,
) -> Result<Response, ApiError> {
    let (head, body) = request.into_parts();
    let rest = head.uri.path().strip_prefix("/w/").unwrap_or_default();
    let (worker, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    let wrong_worker = || Cause::InvalidTicket.because(TicketError::WrongWorker.to_string());
    let member = gateway.members.get(worker).ok_or_else(wrong_worker)?;
    let door = member
        .door_trusting(gateway.signing.trusted())
        .ok_or_else(wrong_worker)?;

    let limit = member.endpoint.settings().terms.max_body;
    let body = read_body(body, limit).await;
    let (entrant, claims) =
        door.admit(path, bearer(&head.headers), body, gateway.now_ms() / 1000)?;
    match &member.link {
        Link::Bare(relay) => relay.forward(entrant, caller).await,
        Link::Sidecar { .. } => {
            let ticket = entrant.info.ticket;
            let claims = Claims {
                aud: member.spec.id.as_str().into(),
                ..claims.ok_or_else(wrong_worker)?
            };
            let reply = async {
                gateway
                    .hand_to_sidecar(&member, claims, entrant.body?, path, &caller)
                    .await
            }
            .await;
            reply.inspect_err(|_| {
                member
                    .endpoint
                    .with_pool(|pool, _| pool.release(&member.spec.id, ticket))
            })
        }
    }
}

impl Gateway {
    /// The sidecar gets a ticket made out to itself, so it needs no second way in and its report matches.
    pub(super) async fn hand_to_sidecar(
        &self,
        member: &Arc<Member>,
        claims: Claims,
        body: Object,
        path: &str,
        caller: &Caller,
    ) -> Result<Response, ApiError> {
        check_route(path)?;
        let (signature, mut headers) = (self.signing.sign(&claims), caller.headers());
        // Outside an envelope, the sidecar would take those fields for the ticket.
        let body = if body.has("signature") || body.has("auth_data") {
            envelope(&json!({"signature": signature}), body.into_pieces())
        } else {
            headers.extend(authorization(&signature));
            body.into_pieces()
        };
        let sent = tokio::select! {
            biased;
            sent = self.http.post(&member.spec.url, path, headers, body) => sent,
            error = frozen(member.clone()) => return Err(error),
        };
        let reply = sent.map_err(|error| {
            let message = format!("the worker did not answer ({error})");
            member.endpoint.blame(&member.spec.id, message.clone());
            Cause::WorkerFailed.because(message)
        })?;
        let member = member.clone();
        Ok(pass_unread(reply, move || frozen(member.clone())))
    }
}

/// Returns once a sidecar has frozen or left. While it reports, it keeps the endpoint's time limits itself.
async fn frozen(member: Arc<Member>) -> ApiError {
    let Member { endpoint, spec, .. } = &*member;
    let config::Endpoint {
        terms, scheduling, ..
    } = **endpoint.settings();
    let patience = terms
        .stall_timeout
        .unwrap_or(DEFAULT_PATIENCE)
        .max(scheduling.report_timeout);
    loop {
        sleep(FROZEN_CHECK).await;
        if endpoint
            .read_pool(|pool, now| pool.silence(&spec.id, now))
            .is_none_or(|silence| silence >= patience)
        {
            sleep(LAST_BYTES).await;
            return Cause::WorkerStalled.because("the worker has stopped answering");
        }
    }
}
