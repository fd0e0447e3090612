//! `POST /route/`.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Instant,
};

use axum::{
    Extension, Json,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use http::{HeaderMap, header::HOST};

use super::{Directory, Gateway, endpoint::Endpoint, vast::SdkCaller};
use crate::{
    config::Key,
    http::request::{Caller, bearer, read_body},
    json::Object,
    protocol::{
        base_url::BaseUrl,
        error::{ApiError, Cause},
        route::{RouteRequest, Ticket},
    },
    routing::{Assignment, SlotRequest, WorkerSpec},
    ticket::Claims,
};

/// A call to `/route/` from a known key, for an endpoint that it may use.
pub struct Question<'a> {
    pub endpoint: &'a Arc<Endpoint>,
    key: &'a Key,
    request: &'a RouteRequest,
    headers: &'a HeaderMap,
    caller: &'a Caller,
}

impl Question<'_> {
    pub fn demand(&self) -> SlotRequest {
        self.endpoint
            .demand(self.key, self.request.cost, self.request.urgency)
    }
}

pub async fn route(
    State(gateway): State<Arc<Gateway>>,
    Extension(caller): Extension<Caller>,
    request: Request,
) -> Result<Response, ApiError> {
    let began = Instant::now();
    let ((head, body), directory) = (request.into_parts(), gateway.directory());
    let body = read_body(body, directory.config.max_route_body).await;
    let request = body
        .and_then(|bytes| Ok(Object::parse(bytes)?))
        .and_then(|body| Ok((RouteRequest::read(&body)?, SdkCaller::read(&body)?)));
    let endpoint = request
        .as_ref()
        .ok()
        .and_then(|(request, _)| directory.by_model.get(request.endpoint.as_str()));

    let answer = match request {
        Ok((request, sdk)) => {
            gateway
                .answer(&directory, &request, sdk, &head.headers, &caller)
                .await
        }
        Err(error) => Err(error),
    };
    let counters = endpoint.map_or(&gateway.unrouted, |endpoint| &endpoint.counters.doors);
    counters.routed.record(
        answer
            .as_ref()
            .map_or_else(|error| Some(error.cause), |(_, refusal)| *refusal),
    );
    gateway.metrics.route_duration.record(began.elapsed());
    answer.map(|(response, _)| response)
}

impl Gateway {
    async fn answer(
        &self,
        directory: &Directory,
        request: &RouteRequest,
        sdk: Option<SdkCaller>,
        headers: &HeaderMap,
        caller: &Caller,
    ) -> Result<(Response, Option<Cause>), ApiError> {
        // The key comes first, so that a stranger learns nothing of which endpoints exist.
        let secret = request
            .api_key
            .as_deref()
            .filter(|key| !key.is_empty())
            .or(bearer(headers));
        let stands_for_one = |error| {
            secret
                .and_then(|secret| self.key_behind(secret, &request.endpoint))
                .ok_or(error)
        };
        let key = &*self.accounts.authenticate(secret).or_else(stands_for_one)?;
        let question = Question {
            endpoint: directory.endpoint_for(&request.endpoint, key)?,
            key,
            request,
            headers,
            caller,
        };
        if let Some(sdk) = sdk {
            // Boxed, so that other callers' futures stay small.
            return Box::pin(self.answer_sdk(&question, &sdk)).await;
        }
        let mut demand = question.demand();
        let assignment = self.assign(&question, &mut demand, false).await?;
        Ok((
            Json(self.issue(&question, &demand, &assignment)).into_response(),
            None,
        ))
    }

    /// A caller who `polls` is charged only for the call that gets a worker.
    pub(super) async fn assign(
        &self,
        question: &Question<'_>,
        demand: &mut SlotRequest,
        polls: bool,
    ) -> Result<Assignment, ApiError> {
        let (
            Question {
                endpoint,
                key,
                request,
                caller,
                ..
            },
            mut pass,
        ) = (question, self.admit(demand).await?);
        if let Some(name) = &request.prefix {
            endpoint.read_pool(|pool, _| pool.name_prefix(demand, name));
        }
        let assignment = endpoint
            .acquire(demand, caller.request_id())
            .await
            .inspect_err(|_| {
                if polls {
                    pass.refund()
                }
            })?;
        pass.spend();
        let (request_id, worker, ticket) = (
            caller.request_id(),
            assignment.worker.id.as_str(),
            demand.info.ticket,
        );
        tracing::info!(request_id, endpoint = &*endpoint.name, key = &*key.name, worker, %ticket, "routed");
        Ok(assignment)
    }

    /// For a ticket that goes straight to the worker.
    pub(super) fn claims(
        &self,
        endpoint: &Endpoint,
        demand: &SlotRequest,
        worker: &WorkerSpec,
    ) -> Claims {
        let (iat, settings) = (self.now_ms() / 1000, endpoint.settings());
        Claims {
            aud: worker.id.as_str().into(),
            iss: self.id.clone(),
            sub: demand.info.key.clone(),
            jti: demand.info.ticket,
            iat,
            // Claims are in whole seconds, so `iat + 1` may be only a millisecond away.
            exp: iat + settings.terms.ticket_ttl.as_secs().max(2),
            endpoint: endpoint.name.clone(),
            cost: demand.info.cost,
            price: Some(worker.price).filter(|&price| price > 0.0 && !settings.hide_prices),
            proxied: false,
        }
    }

    pub(super) fn issue(
        &self,
        Question {
            endpoint, headers, ..
        }: &Question,
        demand: &SlotRequest,
        assignment: &Assignment,
    ) -> Ticket {
        let worker = &assignment.worker;
        let mut claims = self.claims(endpoint, demand, worker);
        let url = match worker.relayed {
            false => worker.url.to_string(),
            true => {
                // If it has left this very moment, the ticket opens nothing.
                claims.aud = self
                    .members
                    .get(worker.id.as_str())
                    .map_or_else(|| "".into(), |member| member.audience.clone());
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
            signature: self.signing.sign(&claims),
        }
    }

    fn public_url(&self, headers: &HeaderMap) -> BaseUrl {
        let from_host = || {
            format!("http://{}", headers.get(HOST)?.to_str().ok()?)
                .parse::<BaseUrl>()
                .ok()
        };
        let config = &self.directory().config;
        // Only this gateway takes the ticket, so a name that several share will not do.
        let own_url = config
            .public_url
            .clone()
            .or_else(|| config.advertise.clone());
        own_url.unwrap_or_else(|| {
            from_host()
                .unwrap_or_else(|| self.local_url.clone())
                .over_tls(config.tls.is_some())
        })
    }
}
