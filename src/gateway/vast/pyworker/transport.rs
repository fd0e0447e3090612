//! Sends requests and health probes to a PyWorker, Vast's own sidecar.
//!
//! Each request is wrapped in the JSON envelope that a PyWorker expects, with a ticket signed by
//! RSA. A PyWorker has no health route. So probes are answered from the statuses that it posts, and
//! from a `HEAD /` now and then, which shows that it can be reached.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Method, StatusCode};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::OnceCell;

use super::{
    messages::{GATEWAY_REQUEST_INDEX, PyWorkerStatus},
    signing::{RsaSigner, SignedFields, TicketFields},
};
use crate::{
    gateway::vast::counter_start,
    http::client::{CallError, root_cause},
    protocol::{base_url::BaseUrl, route::DEFAULT_COST},
    ticket::wrap_in_envelope,
    transport::{Connector, InferenceRequest, Probe, Transport, Upstream},
};

/// A PyWorker that has posted no status for this long is unhealthy, and is taken to be running no
/// requests. An idle one posts only every 10 or 11 s.
pub const MAX_SILENCE: Duration = Duration::from_secs(30);
/// A PyWorker logs every call, so while all is well it gets a `HEAD /` no more often than this.
const CONTACT_INTERVAL: Duration = Duration::from_secs(3);
/// The time limit for a `HEAD /`, which is the same as for the probe of any engine.
const CONTACT_TIMEOUT: Duration = Duration::from_millis(1800);
/// The most times that one request is sent to a PyWorker up to version 1.0 that refuses its ticket.
/// In a burst, a ticket's serial number, `reqnum`, can fall too far behind the others. The request
/// has then not run, so it is safe to resend.
const MAX_SENDS: usize = 4;

/// The way to one PyWorker.
pub struct PyWorkerTransport {
    connector: Connector,
    endpoint: Arc<str>,
    url: BaseUrl,
    signer: Arc<RsaSigner>,
    /// The number of the next ticket. It has to keep rising, across restarts of the gateway too.
    next_reqnum: AtomicU64,
    /// The one signature that all tickets have, for a version that signs only the URL.
    url_signature: OnceCell<String>,
    /// Whether the worker has refused a request that a client sent it directly, and has served none
    /// from the gateway since. Clients are then sent through the gateway, which can see why the
    /// worker refuses.
    refuses_direct_tickets: AtomicBool,
    state: Mutex<State>,
}

struct State {
    signed_fields: SignedFields,
    /// Why the worker cannot serve, according to its last status.
    problem: Option<String>,
    last_status_at: Instant,
    /// When the worker last answered a `HEAD /`, or `None` if it has to be called again at the next
    /// probe.
    last_contact_at: Option<Instant>,
}

/// A ticket in the form that a PyWorker verifies.
pub struct SignedTicket {
    pub fields: TicketFields,
    pub signature: String,
}

impl PyWorkerTransport {
    /// Makes the transport to the worker that has posted `status`.
    pub fn new(
        connector: Connector,
        endpoint: Arc<str>,
        signer: Arc<RsaSigner>,
        status: &PyWorkerStatus,
    ) -> Self {
        Self {
            connector,
            endpoint,
            url: status.url.clone(),
            signer,
            next_reqnum: AtomicU64::new(counter_start()),
            url_signature: OnceCell::new(),
            refuses_direct_tickets: AtomicBool::new(false),
            state: Mutex::new(State {
                signed_fields: SignedFields::of_version(status.version.as_deref()),
                problem: status.problem(),
                last_status_at: Instant::now(),
                last_contact_at: None,
            }),
        }
    }

    /// Takes in a status, and returns whether it states another problem than the last one did.
    pub fn apply_status(&self, status: &PyWorkerStatus) -> bool {
        let problem = status.problem();
        let mut state = self.state.lock();
        let has_changed = problem != state.problem;
        state.signed_fields = SignedFields::of_version(status.version.as_deref());
        state.problem = problem;
        state.last_status_at = Instant::now();
        has_changed
    }

    /// Returns the time since the worker's last status.
    pub fn silence(&self) -> Duration {
        self.state.lock().last_status_at.elapsed()
    }

    /// Makes the next probe call the worker, however recently it answered.
    pub fn suspect_unreachable(&self) {
        self.state.lock().last_contact_at = None;
    }

    pub fn note_direct_ticket_refused(&self) {
        self.refuses_direct_tickets.store(true, Ordering::Relaxed);
    }

    pub fn refuses_direct_tickets(&self) -> bool {
        self.refuses_direct_tickets.load(Ordering::Relaxed)
    }

    /// Makes the next ticket for this worker. `cost` is the expected output in tokens, and
    /// `request_idx` the number by which the worker's messages will name the request. Returns
    /// `None` if signing fails.
    pub async fn sign_ticket(&self, cost: u32, request_idx: u64) -> Option<SignedTicket> {
        let _permit = self.signer.permit().await;
        let signed_fields = self.state.lock().signed_fields;
        let fields = TicketFields {
            cost,
            endpoint: self.endpoint.clone(),
            reqnum: self.next_reqnum.fetch_add(1, Ordering::Relaxed),
            request_idx,
            url: self.url.clone(),
        };
        let sign = async || {
            self.signer
                .sign(signed_fields.message(&fields))
                .await
                .ok_or(())
        };
        let signature = match signed_fields {
            SignedFields::UrlOnly => self.url_signature.get_or_try_init(sign).await.ok()?.clone(),
            SignedFields::All => sign().await.ok()?,
        };
        Some(SignedTicket { fields, signature })
    }

    /// Judges the worker's health. The error continues a sentence that starts "the engine at URL".
    async fn check_health(&self) -> Result<(), String> {
        {
            let state = self.state.lock();
            if state.last_status_at.elapsed() >= MAX_SILENCE {
                return Err("has a worker that has stopped reporting".into());
            }
            if let Some(problem) = &state.problem {
                return Err(problem.clone());
            }
            if state
                .last_contact_at
                .is_some_and(|at| at.elapsed() < CONTACT_INTERVAL)
            {
                return Ok(());
            }
        }
        // An answer of any status shows that the worker can be reached.
        let request = self
            .connector
            .client()
            .request(Method::HEAD, self.url.join("/"));
        let answer = request.timeout(CONTACT_TIMEOUT).send().await;
        self.state.lock().last_contact_at = answer.is_ok().then(Instant::now);
        match answer {
            Ok(_) => Ok(()),
            Err(error) => Err(format!(
                "does not answer ({}); check its worker's PUBLIC_IPADDR and port",
                root_cause(&error)
            )),
        }
    }

    async fn send_in_envelope(&self, request: InferenceRequest<'_>) -> Result<Upstream, CallError> {
        if !may_forward(request.path) {
            return Err(CallError::Refused {
                status: StatusCode::NOT_FOUND,
                code: None,
                message: "usher does not relay this route; sessions are not offered".into(),
            });
        }
        let max_sends = match self.state.lock().signed_fields {
            SignedFields::All => MAX_SENDS,
            SignedFields::UrlOnly => 1,
        };
        for _ in 0..max_sends {
            let reply = self.send_once(&request).await?;
            // A PyWorker refuses a ticket with an empty 401. The engine's own 401 has a body.
            let is_ticket_refused = reply.status == StatusCode::UNAUTHORIZED && reply.is_over();
            if !is_ticket_refused {
                if reply.status.is_success() {
                    self.refuses_direct_tickets.store(false, Ordering::Relaxed);
                }
                return Ok(reply);
            }
        }
        let message = "its worker refuses usher's signature; restart it to fetch the key";
        Err(CallError::Unreachable(message.into()))
    }

    async fn send_once(&self, request: &InferenceRequest<'_>) -> Result<Upstream, CallError> {
        let Some(ticket) = self.sign_ticket(DEFAULT_COST, GATEWAY_REQUEST_INDEX).await else {
            return Err(CallError::Unreachable("signing failed".into()));
        };
        let mut auth_data = json!(ticket.fields);
        auth_data["signature"] = ticket.signature.into();
        let body = wrap_in_envelope(&auth_data, request.body.clone());
        let sent = self
            .connector
            .post(&self.url, request.path, request.headers.clone(), body)
            .await;
        if sent.is_err() {
            self.suspect_unreachable();
        }
        sent
    }
}

impl Transport for PyWorkerTransport {
    fn send<'a>(
        &'a self,
        request: InferenceRequest<'a>,
    ) -> BoxFuture<'a, Result<Upstream, CallError>> {
        Box::pin(self.send_in_envelope(request))
    }

    fn probe<'a>(&'a self, _: Probe<'a>) -> BoxFuture<'a, Result<Bytes, CallError>> {
        Box::pin(async {
            self.check_health().await.map_err(CallError::Unhealthy)?;
            Ok(Bytes::new())
        })
    }

    fn probes_reach_routes(&self) -> bool {
        false
    }
}

/// Tells whether a client's request may be sent to this path.
///
/// A PyWorker's own routes for sessions and updates check no signature, so they are refused, and so
/// is any path that the worker might resolve to one of them: one with an escape or other unusual
/// character, or with a segment that starts with a dot.
fn may_forward(path: &str) -> bool {
    let is_plain_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte);
    let is_plain = |segment: &str| !segment.starts_with('.') && segment.bytes().all(is_plain_byte);
    let mut segments = path.split('/').filter(|segment| !segment.is_empty());
    segments.clone().all(is_plain) && !matches!(segments.next(), Some("session" | "pyworker"))
}

#[cfg(test)]
mod tests {
    use super::may_forward;

    #[test]
    fn a_workers_own_routes_cannot_be_reached_by_any_spelling() {
        for path in [
            "/generate/sync",
            "/v1/chat/completions",
            "/v1/models/m:predict",
            "/",
        ] {
            assert!(may_forward(path), "{path}");
        }
        for path in [
            "/session/create",
            "//session/end",
            "/x/../session/get",
            "/./session/x",
            "/%73ession/x",
            "/pyworker/update",
            "/a\\b",
        ] {
            assert!(!may_forward(path), "{path}");
        }
    }
}
