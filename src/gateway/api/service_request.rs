//! Reads a request to an HTTP service, which comes as `/models/NAME/ROUTE`. Its body is not looked at.

use axum::body::Body;
use http::request::Parts;

use super::{
    named_conversation,
    proxy_path::BY_NAME_PREFIX,
    proxy_request::{Accepted, parse_header, queue_options},
    unknown_route::missing_route,
};
use crate::{
    config::{KeyConfig, values},
    gateway::{Gateway, dispatch::slot_request},
    http::{
        WORKER,
        request::{Caller, Principal},
    },
    protocol::{error::ApiError, route::MAX_COST, service::DEFAULT_SERVICE_COST},
    request::{Flow, RequestInfo, body::BodyType},
};

/// The header by which a client states the size of its request, in any unit that suits the service.
const COST_HEADER: &str = "x-usher-cost";

/// What the path of a request to a service says.
pub struct ServicePath<'a> {
    name: &'a str,
    route: &'a str,
}

impl<'a> ServicePath<'a> {
    /// Splits a path, if it leads to a service.
    pub fn of(gateway: &Gateway, path: &'a str) -> Option<Self> {
        let rest = path.strip_prefix(BY_NAME_PREFIX)?;
        let (name, route) = gateway.endpoints.snapshot().service_in(rest)?;
        Some(Self { name, route })
    }
}

/// Checks the route of a request with a valid `key`, reads its body and describes it.
pub async fn accept(
    gateway: &Gateway,
    key: &KeyConfig,
    head: &Parts,
    ServicePath { name, route }: ServicePath<'_>,
    body: Body,
    caller: &Caller,
) -> Result<Accepted, ApiError> {
    let snapshot = gateway.endpoints.snapshot();
    let asked = snapshot.resolve(name, key)?.endpoint;
    let (endpoint, required_worker) = match head.headers.get(WORKER) {
        Some(id) => {
            let id = id.to_str().unwrap_or_default();
            let (endpoint, worker) = gateway.dispatcher.locate_worker(asked, key, id)?;
            (endpoint, Some(worker))
        }
        None => {
            let conversation = || named_conversation(&head.headers);
            (snapshot.side_of(asked, None, conversation).clone(), None)
        }
    };
    // A split or a fallback must not open a route that the endpoint which was asked for does not list.
    for endpoint in [asked, &endpoint] {
        match &endpoint.settings().limits.service {
            Some(service) => service.check(&head.method, route)?,
            None => return Err(missing_route(route, Some(endpoint))),
        }
    }
    let cost = parse_header(&head.headers, COST_HEADER, parse_cost)?;
    let options = queue_options(&head.headers)?;

    let mut reader = caller.body_reader(Principal::Key(key.name.clone()));
    let bytes = reader.read(body, snapshot.max_body).await?;
    let cost = cost.unwrap_or(DEFAULT_SERVICE_COST);
    let info = RequestInfo {
        method: head.method.clone(),
        route: route.to_owned().into(),
        body_bytes: bytes.len(),
        ..gateway.dispatcher.new_request(key, Flow::Proxy, cost)
    };
    let body = BodyType::for_service(head).parse(bytes)?;
    reader.keep_for(&key.name, body.field_names(), 1)?;
    let mut slot = slot_request(info, &endpoint, key, options);
    slot.required_worker = required_worker;
    Ok(Accepted::new(endpoint, slot, body, caller))
}

/// Reads a cost, and rounds it up as `/route/` does.
fn parse_cost(text: &str) -> Result<u32, String> {
    Ok(values::number_in(text, 0.0..=MAX_COST)?.ceil() as u32)
}
