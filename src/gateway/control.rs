//! Where sidecars join and report. A report with the state `stopped` is a farewell.

use std::{
    net::SocketAddr,
    sync::{Arc, atomic::Ordering},
};

use axum::{
    Extension, Json,
    body::Body,
    extract::{Request, State},
};
use http::HeaderMap;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    Gateway,
    endpoint::Endpoint,
    fleet::CREDENTIAL_PREFIX,
    members::{Link, Member},
};
use crate::{
    config::values::is_price,
    http::request::{Caller, bearer, read_body},
    json::Object,
    protocol::{
        base_url::BaseUrl,
        control::{
            JoinRequest, JoinResponse, MAX_REPORT, PROTOCOL, Report, ReportResponse, SidecarConfig,
            speaks,
        },
        error::{ApiError, Cause},
        jwks::KeySet,
        secret::Secret,
        status::WorkerState,
    },
    routing::{Standing, WorkerSpec},
    text::excerpt,
};

const MAX_JOIN: usize = 16 << 10;

pub async fn join(
    State(gateway): State<Arc<Gateway>>,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<JoinResponse>, ApiError> {
    let body = Object::parse(read_body(body, MAX_JOIN).await?)?;
    if let Some(protocol) = body.peek("protocol").filter(|&protocol| !speaks(protocol)) {
        let message = format!(
            "the sidecar speaks protocol {protocol} and the gateway {PROTOCOL}; upgrade the older one"
        );
        return Err(Cause::InvalidRequest.because(message));
    }
    let join: JoinRequest = decode(&body.into_bytes())?;

    let directory = gateway.directory();
    let launch_at = |endpoint: &Endpoint| {
        gateway
            .roll
            .lock()
            .launch_of(bearer(&headers), &endpoint.name)
    };
    let opens = |endpoint: &&Arc<Endpoint>| {
        endpoint
            .settings()
            .join_token
            .is_some_and(|t| t.matches(bearer(&headers)))
            || launch_at(endpoint).is_some()
    };
    let Some(endpoint) = directory
        .endpoints
        .get(join.endpoint.as_str())
        .filter(opens)
    else {
        if gateway.store.is_shared()
            && bearer(&headers).is_some_and(|token| token.starts_with(CREDENTIAL_PREFIX))
        {
            return Err(
                Cause::Starting.because("this gateway has no record of this launch, or not yet")
            );
        }
        let asked = excerpt(&join.endpoint, 60);
        // Only someone who holds a token is told a name.
        return Err(Cause::InvalidJoinToken.because(match directory.endpoints.values().find(opens) {
            Some(other) => {
                format!("this join token is for endpoint `{}`, not `{asked}`; correct --endpoint", other.name)
            }
            None => {
                format!("the join token is wrong; use the one that the gateway has for endpoint `{asked}`")
            }
        }));
    };
    if !is_price(join.price) {
        return Err(
            Cause::InvalidRequest.because("the price must be dollars per hour, from 0 to 1000000")
        );
    }
    let url = join
        .advertise
        .clone()
        .unwrap_or_else(|| seen_url(caller.peer, join.listen).over_tls(join.tls));
    directory
        .config
        .worker_networks
        .check_url(&url)
        .map_err(|why| Cause::AddressNotAllowed.because(why))?;

    let certificate = match &join.public_key {
        Some(key) => Some(
            gateway
                .authority
                .certify(key, &url, caller.peer.ip())
                .await?,
        ),
        None => None,
    };

    let secret = gateway
        .dismiss_if_misplaced(&join, &url)
        .unwrap_or_else(|| Secret::from_random("", rand::random()));
    let link = Link::Sidecar {
        claim: join.claim.digest(),
        secret,
    };
    let (launch, price) = launch_at(endpoint).unzip();
    let spec = WorkerSpec {
        id: join.worker,
        url,
        price: price.unwrap_or(join.price),
        has_sidecar: true,
        relayed: join.relay,
        launch,
    };
    let (member, is_new) = gateway.members.add(
        gateway.member(spec, endpoint, link),
        directory.config.max_workers,
    )?;
    let secret = match &member.link {
        Link::Sidecar { claim, secret } if *claim == join.claim.digest() => secret.clone(),
        _ => {
            return Err(Cause::WorkerIdTaken
                .because("another worker has this id; restart the sidecar for a new one"));
        }
    };
    if is_new {
        gateway.welcome(&member);
        gateway.watch_sidecar(member.clone(), join.listen);
    }
    Ok(Json(JoinResponse {
        gateway: gateway.id.clone(),
        secret,
        url: member.spec.url.clone(),
        now_ms: gateway.now_ms(),
        certificate,
        briefing: gateway.briefing_for(&member.endpoint),
    }))
}

pub async fn report(
    State(gateway): State<Arc<Gateway>>,
    request: Request,
) -> Result<Json<ReportResponse>, ApiError> {
    let (head, body) = request.into_parts();
    let unknown =
        || Cause::UnknownWorker.because("the gateway does not know this worker; join again");
    let is_caller = |member: &Arc<Member>| match &member.link {
        Link::Sidecar { secret, .. } => secret.digest().matches(bearer(&head.headers)),
        Link::Bare(_) => false,
    };
    let member = head
        .uri
        .path()
        .split('/')
        .nth(2)
        .and_then(|id| gateway.members.get(id));
    let member = member.filter(is_caller).ok_or_else(unknown)?;
    let report: Report = decode(&read_body(body, MAX_REPORT).await?)?;

    gateway.pace.count_report();
    let standing = member
        .endpoint
        .report(&member.spec, &report)
        .ok_or_else(unknown)?;
    if report.condition.state == WorkerState::Stopped {
        gateway.members.remove(&member.spec.id, "it has left");
    }
    let Standing {
        acknowledged,
        condition,
        reserved,
        wants_trial,
        retired,
        drained,
    } = standing;
    let is_behind = report.briefing != gateway.briefing.load(Ordering::Relaxed);
    let briefing = is_behind.then(|| gateway.briefing_for(&member.endpoint));
    Ok(Json(ReportResponse {
        acknowledged,
        now_ms: gateway.now_ms(),
        condition,
        reserved,
        wants_trial,
        retired,
        drained,
        pace_ms: gateway.pace.get().as_millis() as u64,
        briefing,
    }))
}

impl Gateway {
    /// A sidecar that first came through a load balancer was taken to be at that one's address. Returns its secret.
    fn dismiss_if_misplaced(&self, join: &JoinRequest, url: &BaseUrl) -> Option<Secret> {
        let member = self
            .members
            .get(join.worker.as_str())
            .filter(|member| join.is_direct && member.spec.url != *url)?;
        let Link::Sidecar { claim, secret } = &member.link else {
            return None;
        };
        let is_misplaced = *claim == join.claim.digest() && !self.members.has_proved(&member);
        is_misplaced
            .then(|| {
                self.members
                    .remove(&join.worker, "it has called from its own address")
            })
            .map(|()| secret.clone())
    }

    fn briefing_for(&self, endpoint: &Endpoint) -> SidecarConfig {
        // First, so that it never claims to be newer than the rest.
        let version = self.briefing.load(Ordering::Acquire);
        let own_url = self.cluster.url.clone().filter(|_| self.store.is_shared());
        SidecarConfig {
            version,
            state: xxh3_64(self.cluster.owner.as_bytes()) >> 16,
            keys: KeySet::clone(&self.signing.trusted()),
            terms: endpoint.settings().terms,
            gateways: own_url
                .into_iter()
                .chain(self.cluster.peer_urls())
                .collect(),
        }
    }
}

fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T, ApiError> {
    let refuse = |error: serde_json::Error| {
        format!(
            "this is not a sidecar's message: {}",
            excerpt(&error.to_string(), 200)
        )
    };
    serde_json::from_slice(body).map_err(|error| Cause::InvalidRequest.because(refuse(error)))
}

/// A sidecar's URL, from where its call came from.
fn seen_url(peer: SocketAddr, listen: SocketAddr) -> BaseUrl {
    // On one machine, calls come from 127.0.0.1 whichever address the sidecar listens on.
    let same_machine = peer.ip().to_canonical().is_loopback() && !listen.ip().is_unspecified();
    if same_machine {
        listen
    } else {
        SocketAddr::new(peer.ip(), listen.port())
    }
    .into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_url_is_the_callers_address_with_its_listening_port() {
        let seen = |peer: &str, listen: &str| {
            seen_url(peer.parse().unwrap(), listen.parse().unwrap()).to_string()
        };
        assert_eq!(
            seen("10.0.0.5:51000", "0.0.0.0:9001"),
            "http://10.0.0.5:9001"
        );
        assert_eq!(
            seen("[::ffff:10.0.0.5]:51000", "192.168.1.2:9001"),
            "http://10.0.0.5:9001"
        );
        assert_eq!(
            seen("[fd00::5]:51000", "[::]:9001"),
            "http://[fd00::5]:9001"
        );
        assert_eq!(
            seen("127.0.0.1:51000", "127.0.0.7:9001"),
            "http://127.0.0.7:9001"
        );
    }
}
