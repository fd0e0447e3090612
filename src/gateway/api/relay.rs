//! `/w/WORKER/…`: the relay, which takes a client's ticketed request to a worker that the
//! client cannot call itself. That is an engine without a sidecar, a sidecar that was started with
//! `--relay`, a hosted fallback, or a PyWorker (Vast's own sidecar) that takes no direct tickets.

use std::{sync::Arc, time::Instant};

use axum::{
    Extension,
    body::Body,
    extract::{Request, State},
    response::Response,
};
use http::{Method, request::Parts};

use super::early_refusal;
use crate::{
    dialect::auxiliary::is_auxiliary,
    engine::{AuthorizedRequest, Responder, check_route, read_worker_body, ticketed_body_type},
    gateway::{Gateway, workers::WorkerHandle},
    http::{
        FALLBACK,
        request::{Caller, bearer},
        set_name,
    },
    protocol::error::{ApiError, Cause},
    ticket::{Claims, TicketError},
};

pub async fn relay(
    State(gateway): State<Arc<Gateway>>,
    Extension(caller): Extension<Caller>,
    request: Request,
) -> Response {
    let arrived = Instant::now();
    let (head, body) = request.into_parts();
    let (_, route) = split_path(head.uri.path());
    let responder = Responder::new(route);
    let (worker, mut request, claims) = match authorize(&gateway, &head, body, &caller).await {
        Ok(authorized) => authorized,
        Err(error) => {
            early_refusal::record(&gateway, &caller, None, arrived, &error);
            return responder.respond(Err(error));
        }
    };
    let lapsed_tickets = &gateway.api_keys.lapsed_tickets;
    if lapsed_tickets
        .lock()
        .is_revoked(&worker.spec.id, claims.jti)
    {
        let error = Cause::InvalidTicket.because(TicketError::Expired.to_string());
        early_refusal::record(&gateway, &caller, Some(&claims.sub), arrived, &error);
        return responder.respond(Err(error));
    }
    if let Some(open) = worker.endpoint.requests.lock().get_mut(claims.jti) {
        open.record.relay_request_id = Some(caller.request_id().into());
    }
    let keep_alive = worker.endpoint.settings().limits.keep_alive;
    let keep_alive = keep_alive.filter(|_| request.expects_event_stream());

    let fallback = claims.fallback.clone();
    let answer = Box::pin(async move {
        if worker.endpoint.settings().hosted.is_some() {
            request.read_body_facts();
        }
        if let Ok(body) = &request.body
            && !is_auxiliary(&request.info.route)
            && let Err(refusal) = gateway
                .dispatcher
                .caps
                .reserve(&worker.endpoint, &request.info, body)
                .await
        {
            // The driver reports the refusal, which frees the ticket's slot and closes its record.
            request.body = Err(refusal);
        }
        // The client's ticket was made out to this relay, and is now spent. A sidecar gets a ticket
        // with the same claims, made out to itself. So it checks a relayed request like any other,
        // and reports it under the ticket id that the pool has reserved.
        let sign_ticket = || {
            gateway.signing_keys.sign(&Claims {
                aud: worker.spec.id.as_str().into(),
                ..claims
            })
        };
        worker.send(request, &caller, sign_ticket).await
    });
    let responder = responder.with_keep_alive(keep_alive);
    let mut response = responder.respond_when_due(answer, async {}).await;
    if let Some(name) = fallback {
        set_name(response.headers_mut(), FALLBACK, &name);
    }
    response
}

/// Finds the worker that a request's path names, and spends the request's ticket for it.
async fn authorize(
    gateway: &Gateway,
    head: &Parts,
    body: Body,
    caller: &Caller,
) -> Result<(Arc<WorkerHandle>, AuthorizedRequest, Claims), ApiError> {
    let (worker_id, route) = split_path(head.uri.path());
    let worker = gateway.registry.get(worker_id);
    let service = worker
        .as_ref()
        .and_then(|worker| worker.endpoint.settings().limits.service.clone());
    match &service {
        Some(service) => service.check(&head.method, route)?,
        // A PyWorker may have POST routes that usher does not know, so those are checked later.
        None if head.method == Method::POST && !is_auxiliary(route) => {}
        None => check_route(&head.method, route)?,
    }
    let body_type = ticketed_body_type(service.as_deref(), head, route)?;
    let wrong_worker = || Cause::InvalidTicket.because(TicketError::WrongWorker.to_string());
    let signing_keys = &gateway.signing_keys;
    let worker = worker.ok_or_else(wrong_worker)?;
    let auth = worker
        .relay_auth(signing_keys.trusted())
        .ok_or_else(wrong_worker)?;

    let max_body = worker.endpoint.settings().limits.max_body;
    let in_header = auth.check_header(bearer(&head.headers), signing_keys.now_seconds());
    let mut reader = caller.body_reader(in_header.principal());
    let body = read_worker_body(&mut reader, route, &body_type, body, max_body).await;
    let now = signing_keys.now_seconds();
    let spend = || {
        let (request, claims) = auth.authorize(route, in_header, body_type, body, now)?;
        // Only a caller with a fixed token has no claims, and the relay accepts no such token.
        Ok((request, claims.ok_or_else(wrong_worker)?))
    };
    let (mut request, claims) = gateway.handover.spend_relay_ticket(&worker, spend).await?;
    request.keep_body(reader);
    request.info.method = head.method.clone();
    request.apply_claims(&claims);
    Ok((worker, request, claims))
}

/// Splits `/w/WORKER/generate` into `WORKER` and `/generate`.
fn split_path(path: &str) -> (&str, &str) {
    let rest = path.strip_prefix("/w/").unwrap_or_default();
    rest.split_at(rest.find('/').unwrap_or(rest.len()))
}
