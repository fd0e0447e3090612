//! `POST /route/`.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Instant,
};

use axum::{
    Extension, Json,
    extract::{Request, State},
};
use http::{HeaderMap, header::HOST};

use super::{Gateway, endpoint::Endpoint};
use crate::{
    net::request::{Caller, bearer, read_body},
    pool::{Assignment, Demand, WorkerKind, WorkerSpec},
    ticket::Claims,
    wire::{
        base_url::BaseUrl,
        error::ApiError,
        object::Object,
        route::{RouteRequest, Ticket},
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
    let endpoint = question.as_ref().ok().and_then(|question| gateway.by_model.get(question.endpoint.as_str()));

    let answer = match question {
        Ok(question) => gateway.answer(&question, &head.headers, &caller).await,
        Err(error) => Err(error),
    };
    let counters = endpoint.map_or(&gateway.unrouted, |endpoint| &endpoint.counters.doors);
    counters.routed.record(answer.as_ref().err().map(|error| error.cause));
    gateway.metrics.route_duration.record(began.elapsed());
    answer.map(Json)
}

impl Gateway {
    async fn answer(&self, question: &RouteRequest, headers: &HeaderMap, caller: &Caller) -> Result<Ticket, ApiError> {
        // The key comes first, so that a stranger learns nothing of which endpoints exist.
        let key = self
            .accounts
            .authenticate(question.api_key.as_deref().filter(|key| !key.is_empty()).or(bearer(headers)))?;
        let endpoint = self.endpoint_for(&question.endpoint, key)?;
        let mut demand = endpoint.demand(key, question.cost, question.urgency);
        let mut pass = self.admit(&demand).await?;
        if let Some(name) = &question.prefix {
            endpoint.read_pool(|pool, _| pool.name_prefix(&mut demand, name));
        }
        let assignment = endpoint.acquire(&demand, caller.request_id()).await?;
        pass.spend();
        let (request_id, worker, ticket) = (caller.request_id(), assignment.worker.id.as_str(), demand.ticket);
        tracing::info!(request_id, endpoint = &*endpoint.name, key = &*key.name, worker, %ticket, "routed");
        Ok(self.issue(endpoint, &demand, &assignment, headers))
    }

    /// For a ticket that goes straight to the worker.
    pub(super) fn claims(&self, endpoint: &Endpoint, demand: &Demand, worker: &WorkerSpec) -> Claims {
        let iat = self.now_ms() / 1000;
        Claims {
            aud: worker.id.as_str().into(),
            iss: self.id.clone(),
            sub: demand.key.clone(),
            jti: demand.ticket,
            iat,
            // Claims are in whole seconds, so `iat + 1` may be only a millisecond away.
            exp: iat + endpoint.terms.ticket_ttl.as_secs().max(2),
            endpoint: endpoint.name.clone(),
            cost: demand.cost,
            price: Some(worker.price).filter(|&price| price > 0.0 && !endpoint.hide_prices),
            proxied: false,
        }
    }

    fn issue(&self, endpoint: &Endpoint, demand: &Demand, assignment: &Assignment, headers: &HeaderMap) -> Ticket {
        let worker = &assignment.worker;
        let mut claims = self.claims(endpoint, demand, worker);
        let url = match worker.kind {
            WorkerKind::Sidecar => worker.url.to_string(),
            WorkerKind::RelayedSidecar | WorkerKind::Bare => {
                claims.aud = self.relay_audience(&worker.id).into();
                format!("{}/w/{}", self.public_url(headers), worker.id)
            }
        };
        Ticket {
            url,
            endpoint: endpoint.name.to_string(),
            cost: claims.cost,
            reqnum: assignment.reqnum,
            request_idx: self.tickets.fetch_add(1, Ordering::Relaxed) + 1,
            expires_at: claims.exp,
            signature: self.signer.sign(&claims),
        }
    }

    fn public_url(&self, headers: &HeaderMap) -> BaseUrl {
        let from_host = || format!("http://{}", headers.get(HOST)?.to_str().ok()?).parse().ok();
        self.config.public_url.clone().or_else(from_host).unwrap_or_else(|| self.local_url.clone())
    }
}
