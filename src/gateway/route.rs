//! `POST /route/`.

use std::{
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use axum::{
    Extension, Json,
    extract::{Request, State},
};
use http::{HeaderMap, header::HOST};

use super::{Gateway, endpoint::Endpoint};
use crate::{
    config::Key,
    net::request::{Caller, bearer, read_body},
    pool::{Assignment, Demand, Refusal, WorkerKind},
    ticket::Claims,
    wire::{
        base_url::BaseUrl,
        choice::suggest,
        error::{ApiError, Cause},
        excerpt,
        ids::TicketId,
        object::Object,
        route::{RouteRequest, Ticket},
        secret::Digest,
    },
};

pub async fn route(
    State(gateway): State<Arc<Gateway>>,
    Extension(caller): Extension<Caller>,
    request: Request,
) -> Result<Json<Ticket>, ApiError> {
    let began = Instant::now();
    let (head, body) = request.into_parts();
    let body = read_body(&head.headers, body, gateway.config.max_route_body).await;
    let question = body.and_then(Object::parse).and_then(|body| RouteRequest::read(&body));
    let endpoint = question.as_ref().ok().and_then(|question| gateway.endpoints.get(question.endpoint.as_str()));

    let answer = match question {
        Ok(question) => gateway.answer(&question, endpoint, &head.headers, &caller).await,
        Err(error) => Err(error),
    };
    let counters = endpoint.map_or(&gateway.unrouted, |endpoint| &endpoint.routed);
    counters.record(answer.as_ref().err().map(|error| error.cause), began.elapsed());
    answer.map(Json)
}

impl Gateway {
    async fn answer(
        &self,
        question: &RouteRequest,
        endpoint: Option<&Arc<Endpoint>>,
        headers: &HeaderMap,
        caller: &Caller,
    ) -> Result<Ticket, ApiError> {
        // The key comes first, so that a stranger learns nothing of which endpoints exist.
        let key = self.authenticate(question.api_key.as_deref().filter(|key| !key.is_empty()).or(bearer(headers)))?;
        let endpoint = endpoint.ok_or_else(|| self.no_such_endpoint(&question.endpoint, key))?;
        if !key.may_use(&endpoint.name) {
            let message =
                format!("key `{}` may not use `{}`; add it to the key's `endpoints`", key.name, endpoint.name);
            return Err(Cause::KeyNotAllowed.because(message));
        }
        self.check_serving()?;
        let demand = Demand { ticket: TicketId(rand::random()), key: key.name.clone(), cost: question.cost };
        let assignment = endpoint.acquire(&demand).await.map_err(|refusal| explain(refusal, endpoint))?;
        let (request_id, worker, ticket) = (caller.request_id(), assignment.worker.id.as_str(), demand.ticket);
        tracing::info!(request_id, endpoint = &*endpoint.name, key = &*key.name, worker, %ticket, "routed");
        Ok(self.issue(endpoint, demand, &assignment, headers))
    }

    fn authenticate(&self, secret: Option<&str>) -> Result<&Key, ApiError> {
        let missing = || Cause::InvalidKey.because("there is no API key; send it as `api_key` or as a Bearer token");
        let key = self.keys.get(&Digest::of(secret.ok_or_else(missing)?));
        key.ok_or_else(|| Cause::InvalidKey.because("the API key is not one of this gateway's"))
    }

    fn no_such_endpoint(&self, name: &str, key: &Key) -> ApiError {
        let usable: Vec<&str> = self.endpoints.keys().map(|name| &**name).filter(|name| key.may_use(name)).collect();
        let hint = if usable.is_empty() { "this key may use none".into() } else { suggest(name, &usable) };
        Cause::EndpointNotFound.because(format!("there is no endpoint `{}`; {hint}", excerpt(name, 60)))
    }

    fn issue(&self, endpoint: &Endpoint, demand: Demand, assignment: &Assignment, headers: &HeaderMap) -> Ticket {
        let worker = &assignment.worker;
        let (url, aud) = match worker.kind {
            WorkerKind::Sidecar => (worker.url.to_string(), worker.id.as_str().into()),
            WorkerKind::RelayedSidecar | WorkerKind::Bare => {
                (format!("{}/w/{}", self.public_url(headers), worker.id), self.relay_audience(&worker.id).into())
            }
        };
        let iat = self.now_ms() / 1000;
        // Claims are in whole seconds, so `iat + 1` may be only a millisecond away.
        let exp = iat + endpoint.terms.ticket_ttl.as_secs().max(2);
        let Demand { ticket: jti, key: sub, cost } = demand;
        let price = Some(worker.price).filter(|&price| price > 0.0 && !endpoint.hide_prices);
        let claims =
            Claims { aud, iss: self.id.clone(), sub, jti, iat, exp, endpoint: endpoint.name.clone(), cost, price };
        Ticket {
            url,
            endpoint: endpoint.name.to_string(),
            cost,
            reqnum: assignment.reqnum,
            request_idx: self.tickets.fetch_add(1, Ordering::Relaxed) + 1,
            expires_at: exp,
            signature: self.signer.sign(&claims),
        }
    }

    fn public_url(&self, headers: &HeaderMap) -> BaseUrl {
        let from_host = || format!("http://{}", headers.get(HOST)?.to_str().ok()?).parse().ok();
        self.config.public_url.clone().or_else(from_host).unwrap_or_else(|| self.local_url.clone())
    }
}

fn explain(refusal: Refusal, endpoint: &Endpoint) -> ApiError {
    let (name, limit) = (&endpoint.name, endpoint.terms.max_queue_time);
    let (cause, message) = match refusal {
        Refusal::NoWorkerReady => (Cause::NoWorkers, format!("`{name}` has no ready worker; `usher status` says why")),
        Refusal::QueueFull => {
            (Cause::NoRoom, format!("the limit of {} requests are waiting for `{name}`", endpoint.max_waiting))
        }
        Refusal::WorkersFull => (Cause::NoRoom, format!("every worker of `{name}` has a full queue; try again later")),
        Refusal::TooLong(wait) => (
            Cause::NoRoom,
            format!("`{name}` is busy: the work would wait about {wait:.1?}, and max_queue_time is {limit:?}"),
        ),
        Refusal::OverFairShare(_) => {
            (Cause::NoRoom, format!("`{name}` is busy, and this key has its fair share of the queue; try again later"))
        }
    };
    let pause = match refusal {
        Refusal::TooLong(wait) => wait.saturating_sub(limit),
        Refusal::OverFairShare(wait) => wait / 4,
        _ => Duration::from_secs(1),
    };
    cause.because(message).retry_after(pause)
}
