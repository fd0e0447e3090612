//! The routes that PyWorkers call. A PyWorker is Vast's own sidecar, which error messages call a
//! "stock worker". Its `REPORT_ADDR` variable is the gateway's URL followed by `/vast/ENDPOINT`.

use std::sync::Arc;

use axum::{
    Extension,
    extract::{Request, State},
};
use http::{StatusCode, Uri};
use serde::de::DeserializeOwned;

use super::PyWorkers;
use crate::{
    gateway::{endpoints::Endpoint, vast::Vast},
    http::{
        request::{Caller, Principal},
        server::no_such_route,
    },
    json::Object,
    protocol::{
        error::{ApiError, Cause},
        ids::WorkerId,
    },
    text::excerpt,
};

/// The largest message in bytes. A PyWorker lists all the requests that ended while the gateway was
/// away in one message.
const MAX_MESSAGE: usize = 16 << 20;

/// What a path of the form `/vast/ENDPOINT/ROUTE/` names.
struct PyWorkerPath<'a> {
    endpoint: Arc<Endpoint>,
    workers: &'a Arc<PyWorkers>,
    route: &'a str,
}

/// Handles `GET /vast/ENDPOINT/pubkey/`, from which a PyWorker gets the key that verifies tickets.
pub async fn public_key(State(vast): State<Arc<Vast>>, uri: Uri) -> Result<String, ApiError> {
    let target = resolve(&vast, uri.path())?;
    if target.route != "pubkey" {
        let hint = "a stock worker gets /pubkey/ under its REPORT_ADDR";
        return Err(no_such_route(uri.path(), hint));
    }
    Ok(target.workers.signer.public_pem().to_owned())
}

/// Handles `POST /vast/ENDPOINT/worker_status/` and `POST /vast/ENDPOINT/delete_requests/`.
pub async fn report(
    State(vast): State<Arc<Vast>>,
    Extension(caller): Extension<Caller>,
    request: Request,
) -> Result<StatusCode, ApiError> {
    let (head, body) = request.into_parts();
    let PyWorkerPath {
        endpoint,
        workers,
        route,
    } = resolve(&vast, head.uri.path())?;
    let mut reader = caller.body_reader(Principal::Unknown);
    let body = Object::parse(reader.read(body, MAX_MESSAGE).await?)?;

    // A worker sends its `MASTER_TOKEN` variable as `mtoken`. That is the endpoint's
    // `master_token`, or a token of the worker's own (a launch token) if the scaler started it.
    let token = body.peek::<String>("mtoken");
    let launch = vast
        .context
        .launch_tokens
        .launch_of(token.as_deref(), &endpoint.name);
    let master_token = workers.settings.master_token;
    if launch.is_none() && !master_token.is_some_and(|digest| digest.matches(token.as_deref())) {
        let message = "the mtoken is wrong; set MASTER_TOKEN to the endpoint's master_token";
        return Err(Cause::InvalidJoinToken.because(message));
    }
    // Only the endpoint is known so far, so its PyWorkers count as one.
    caller.identify(&Principal::Worker(WorkerId::sanitized(&endpoint.name)));

    match route {
        "worker_status" => {
            workers.apply_status(&vast.context, &endpoint, &decode(body)?, launch)?
        }
        "delete_requests" => {
            workers.apply_deletions(&decode(body)?, launch.map(|launch| launch.id))
        }
        _ => {
            let hint = "a stock worker posts to /worker_status/ and /delete_requests/";
            return Err(no_such_route(head.uri.path(), hint));
        }
    }
    Ok(StatusCode::NO_CONTENT)
}

/// Answers a PyWorker whose `REPORT_ADDR` is only the gateway's URL.
pub async fn endpoint_missing() -> ApiError {
    Cause::RouteNotFound.because("a stock worker's REPORT_ADDR has to end in /vast/ENDPOINT")
}

fn resolve<'a>(vast: &'a Vast, path: &'a str) -> Result<PyWorkerPath<'a>, ApiError> {
    let find = || {
        // An endpoint's name may contain slashes, so the route is what follows the last one.
        let rest = path.strip_prefix("/vast/")?.trim_end_matches('/');
        let (name, route) = rest.rsplit_once('/')?;
        Some(PyWorkerPath {
            endpoint: vast.context.endpoints.get(name)?,
            workers: vast.pyworkers.get(name)?,
            route,
        })
    };
    let hint = "REPORT_ADDR has to end in /vast/ENDPOINT, for an endpoint with an [endpoints.vast] \
                table";
    find().ok_or_else(|| no_such_route(path, hint))
}

fn decode<T: DeserializeOwned>(body: Object) -> Result<T, ApiError> {
    serde_json::from_slice(&body.into_bytes()).map_err(|error| {
        let detail = excerpt(&error.to_string(), 200);
        Cause::InvalidRequest.because(format!("this is not a stock worker's message: {detail}"))
    })
}
