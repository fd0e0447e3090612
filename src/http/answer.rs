//! Answers one request: gives it an id, passes it to the router, and logs any error.

use std::{
    convert::Infallible,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use axum::{
    Router,
    body::HttpBody,
    extract::Request,
    response::{IntoResponse, Response},
};
use http::StatusCode;
use hyper::body::Incoming;
use tower::ServiceExt;

use super::{
    REQUEST_ID,
    activity::{Activity, BusyBody},
    body_memory::BodyClaim,
    error_response::MAX_PATH_LENGTH,
    linger::LingeringBody,
    principal::Principal,
    request::Caller,
    upgrade::OnUpgrade,
    yielding::yield_to_ready_tasks,
};
use crate::{
    protocol::{
        error::{ApiError, Cause},
        keys::KEYS_PATH,
    },
    text::excerpt,
};

/// A complete reply above this size counts against its key's share of the memory for bodies. A
/// smaller one soon leaves for the socket's buffer.
const LARGE_REPLY_BYTES: u64 = 256 << 10;
/// Path prefixes that a TLS listener also serves in plain HTTP to its own machine. Local sidecars
/// and health checks call 127.0.0.1, which no certificate names.
const LOCAL_PLAIN_PREFIXES: [&str; 3] = ["/workers/", "/healthz", "/readyz"];

/// Answers a request. Its connection counts as busy until the response's body has been dropped.
pub(super) fn answer(
    request: Request<Incoming>,
    peer: SocketAddr,
    activity: Arc<Activity>,
    router: Router,
    routes: ServedPaths,
) -> impl Future<Output = Result<Response<BusyBody>, Infallible>> {
    let busy = activity.busy();
    let request = LingeringBody::wrap(request, activity.busy());
    let caller = Caller::new(peer, activity.clone(), request.headers());
    async move {
        let (response, claim) = handle_request(request, caller, &activity, router, routes).await?;
        Ok(response.map(|body| BusyBody {
            body,
            claim,
            _busy: busy,
        }))
    }
}

/// Passes a request to the router, logs an error response, and adds the request's id to the reply.
/// Also returns the claim on memory that the reply has to keep.
async fn handle_request(
    mut request: Request<LingeringBody>,
    caller: Caller,
    activity: &Activity,
    router: Router,
    routes: ServedPaths,
) -> Result<(Response, Option<BodyClaim>), Infallible> {
    let uri = request.uri().clone();
    request.extensions_mut().insert(caller.clone());
    let mut response = if routes.include(uri.path()) {
        router.oneshot(request).await?
    } else {
        Cause::InvalidRequest
            .because("this address speaks TLS; use https://")
            .into_response()
    };
    let claim = claim_large_reply(&response, activity).unwrap_or_else(|refusal| {
        response = refusal.into_response();
        None
    });
    if let Some(error) = response.extensions_mut().remove::<ApiError>() {
        log_error(&error, response.status(), &caller, uri.path());
    }
    if let Some(on_upgrade) = response.extensions_mut().remove::<OnUpgrade>() {
        activity.set_upgrade(on_upgrade);
    }
    response
        .headers_mut()
        .insert(REQUEST_ID, caller.into_request_id());
    yield_to_ready_tasks().await;
    Ok((response, claim))
}

/// Claims the memory of a reply that is large and complete, since its client may never read it. A
/// reply that is streamed needs no claim: it is made only as fast as it is read.
fn claim_large_reply(
    response: &Response,
    activity: &Activity,
) -> Result<Option<BodyClaim>, ApiError> {
    let size = response.body().size_hint().exact();
    let Some(size) = size.filter(|size| *size > LARGE_REPLY_BYTES) else {
        return Ok(None);
    };
    let principal @ Principal::Key(_) = activity.principal() else {
        return Ok(None);
    };
    let claim = activity.body_memory().open_claim(principal);
    claim.cover(size as usize)?;
    Ok(Some(claim))
}

/// Logs an error response. `path` must have no query, since some clients put their API key there.
fn log_error(error: &ApiError, status: StatusCode, caller: &Caller, path: &str) {
    // The routes for keys end in a key's name, and people give its secret there by mistake.
    let path = if path.starts_with(KEYS_PATH) {
        KEYS_PATH
    } else {
        path
    };
    tracing::info!(
        request_id = caller.request_id(),
        peer = %caller.peer,
        path = excerpt(path, MAX_PATH_LENGTH),
        status = status.as_u16(),
        code = error.cause.code(),
        "{error}"
    );
}

/// The paths that are served on a connection. Any other is refused for lack of TLS.
#[derive(Clone, Copy)]
pub(super) enum ServedPaths {
    All,
    /// Only [`LOCAL_PLAIN_PREFIXES`].
    LocalPlain,
    None,
}

impl ServedPaths {
    /// Returns the paths for plain HTTP from `peer` to a TLS listener at the address `local`.
    pub fn without_tls(peer: IpAddr, local: IpAddr) -> Self {
        if peer.to_canonical().is_loopback() || peer == local {
            Self::LocalPlain
        } else {
            Self::None
        }
    }

    fn include(self, path: &str) -> bool {
        match self {
            Self::All => true,
            Self::LocalPlain => LOCAL_PLAIN_PREFIXES
                .iter()
                .any(|prefix| path.starts_with(prefix)),
            Self::None => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::ServedPaths;

    #[test]
    fn only_local_sidecars_and_health_checks_may_skip_tls() {
        let is_allowed = |peer: &str, path| {
            ServedPaths::without_tls(peer.parse().unwrap(), [10, 0, 0, 1].into()).include(path)
        };
        assert!(is_allowed("10.0.0.1", "/workers/join"));
        assert!(is_allowed("::ffff:127.0.0.1", "/readyz"));
        assert!(!is_allowed("10.0.0.5", "/workers/join"));
        assert!(!is_allowed("127.0.0.1", "/route/"));
    }
}
