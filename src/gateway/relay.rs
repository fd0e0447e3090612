//! `POST /w/WORKER/…`: the way to a worker that clients cannot reach themselves.

use std::{sync::Arc, time::Duration};

use axum::{
    Extension,
    extract::{Request, State},
    response::Response,
};
use http::header::CONTENT_TYPE;
use tokio::time::{sleep, timeout};

use super::{
    Gateway,
    members::{Link, Member},
};
use crate::{
    dialect::Backend,
    net::{
        REQUEST_ID,
        client::root_cause,
        request::{Caller, bearer, read_body},
        server::no_such_route,
    },
    relay::{Entrant, pass_unread},
    ticket::{Claims, TicketError},
    wire::{
        error::{ApiError, Cause},
        ids::WorkerId,
    },
};

/// A sidecar's farewell, or its own timeout, may be just ahead of the last bytes of its reply.
const LAST_BYTES: Duration = Duration::from_secs(2);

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
    let door = member.door.as_ref().ok_or_else(wrong_worker)?;

    let body = read_body(&head.headers, body, member.endpoint.terms.max_body).await;
    let (entrant, claims) = door.admit(bearer(&head.headers), body, gateway.now_ms() / 1000)?;
    match &member.link {
        Link::Bare(relay) => relay.forward(entrant, path, caller).await,
        Link::Sidecar { .. } => {
            let ticket = entrant.grant.ticket;
            let reply =
                gateway.hand_to_sidecar(&member, entrant, claims.ok_or_else(wrong_worker)?, path, &caller).await;
            reply.inspect_err(|_| member.endpoint.with_pool(|pool, _| pool.release(&member.spec.id, ticket)))
        }
    }
}

impl Gateway {
    pub(super) fn relay_audience(&self, worker: &WorkerId) -> String {
        format!("{worker}@{:016x}", self.boot)
    }

    /// The sidecar gets the same ticket made out to itself, so it needs no second way in and its report matches.
    async fn hand_to_sidecar(
        &self,
        member: &Member,
        entrant: Entrant,
        claims: Claims,
        path: &str,
        caller: &Caller,
    ) -> Result<Response, ApiError> {
        if !Backend::any_serves(path) {
            return Err(no_such_route(
                path,
                "workers serve /generate, /generate_stream and their engine's inference routes",
            ));
        }
        let ticket = self.signer.sign(&Claims { aud: member.spec.id.as_str().into(), ..claims });
        let body = entrant.body?;
        let (terms, streams) = (member.endpoint.terms, path.ends_with("_stream") || body.peek("stream") == Some(true));
        let request = self.http.post(member.spec.url.join(path)).header(CONTENT_TYPE, "application/json");
        let request = match body.has("signature") || body.has("auth_data") {
            // Outside an envelope, the sidecar would take those fields for the ticket.
            true => {
                let opening = format!(r#"{{"auth_data":{{"signature":"{ticket}"}},"payload":"#);
                request.body([opening.as_bytes(), &body.into_bytes(), b"}"].concat())
            }
            false => request.bearer_auth(ticket).body(body.into_bytes()),
        };

        // The sidecar keeps the endpoint's time limits itself. These are for one that has frozen.
        let (gone, patience) = (member.gone.clone(), terms.max_queue_time + terms.patience(streams));
        let give_up = move || {
            let gone = gone.clone();
            async move {
                let _ = timeout(patience, gone.cancelled()).await;
                sleep(LAST_BYTES).await;
                Cause::WorkerStalled.because("the worker has stopped answering")
            }
        };
        let sent = tokio::select! {
            sent = request.header(REQUEST_ID, caller.request_id()).send() => sent,
            error = give_up() => return Err(error),
        };
        let failed = |error| Cause::WorkerFailed.because(format!("the worker did not answer ({})", root_cause(&error)));
        Ok(pass_unread(sent.map_err(failed)?.into(), give_up))
    }
}
