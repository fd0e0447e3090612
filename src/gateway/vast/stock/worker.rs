//! One stock worker: how requests get to it, and what its messages mean.

use std::{
    collections::HashSet,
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
use tokio_util::sync::CancellationToken;

use super::{
    direct::{Book, Open, RELAYED},
    messages::{Deletions, Status},
    signing::{Fields, Notary, Scheme},
};
use crate::{
    engine::EngineDriver,
    gateway::vast::rising_start,
    http::client::{CallError, root_cause},
    protocol::{
        base_url::BaseUrl,
        control::{MAX_OPEN, Measure, Outcome},
        error::{ApiError, Cause},
        route::{DEFAULT_COST, Ticket},
    },
    routing::{SlotRequest, WorkerSpec},
    slots::{Ending, Entry},
    text::excerpt,
    ticket::envelope,
    transport::{Connector, Probe, Request, Transport, Upstream},
};

/// An idle worker reports only every 10 or 11 s.
const SILENT_AFTER: Duration = Duration::from_secs(30);
/// It logs every call, so it is called only this often while nothing is wrong.
const KNOCK_EVERY: Duration = Duration::from_secs(3);
/// In a burst, a request may fall behind the worker's window of `reqnum`s. It has not run, so it is sent again.
const MAX_SENDS: usize = 4;
const KNOCK_TIMEOUT: Duration = Duration::from_millis(1800);

/// Gets requests to it.
pub struct Post {
    http: Connector,
    endpoint: Arc<str>,
    url: BaseUrl,
    notary: Arc<Notary>,
    /// It has to rise for each worker, across the gateway's restarts too.
    reqnum: AtomicU64,
    url_signature: OnceCell<String>,
    /// It has turned down a direct ticket, and has taken no relayed one since. Only the relay sees why it does.
    is_in_doubt: AtomicBool,
    state: Mutex<State>,
}

struct State {
    scheme: Scheme,
    complaint: Option<String>,
    heard: Instant,
    answered: Option<Instant>,
}

impl State {
    fn after(status: &Status, answered: Option<Instant>) -> Self {
        let complaint = match status
            .error_msg
            .as_deref()
            .filter(|error| !error.is_empty())
        {
            Some(error) => Some(format!(
                "has failed, until its worker is restarted: {}",
                excerpt(error, 300)
            )),
            None => status
                .max_perf
                .is_none_or(|score| score <= 0.0)
                .then(|| "is loading, says its worker".into()),
        };
        Self {
            scheme: Scheme::of(status.version.as_deref()),
            complaint,
            heard: Instant::now(),
            answered,
        }
    }
}

impl Post {
    pub fn new(http: Connector, endpoint: Arc<str>, notary: Arc<Notary>, status: &Status) -> Self {
        let (reqnum, state) = (
            rising_start().into(),
            Mutex::new(State::after(status, None)),
        );
        Self {
            http,
            endpoint,
            url: status.url.clone(),
            notary,
            reqnum,
            url_signature: OnceCell::new(),
            is_in_doubt: false.into(),
            state,
        }
    }

    async fn ticket(&self, cost: u32, request_idx: u64) -> Option<(Fields, String)> {
        let (_turn, scheme) = (self.notary.turn().await, self.state.lock().scheme);
        let reqnum = self.reqnum.fetch_add(1, Ordering::Relaxed);
        let fields = Fields {
            cost,
            endpoint: self.endpoint.clone(),
            reqnum,
            request_idx,
            url: self.url.clone(),
        };
        let sign = async || self.notary.sign(scheme.message(&fields)).await.ok_or(());
        let signature = match scheme {
            Scheme::UrlOnly => self.url_signature.get_or_try_init(sign).await.cloned(),
            Scheme::AllFields => sign().await,
        };
        Some((fields, signature.ok()?))
    }
}

impl Post {
    fn check(&self) -> BoxFuture<'_, Result<(), String>> {
        Box::pin(async {
            match &*self.state.lock() {
                state if state.heard.elapsed() >= SILENT_AFTER => {
                    return Err("has a worker that has stopped reporting".into());
                }
                State {
                    complaint: Some(complaint),
                    ..
                } => return Err(complaint.clone()),
                state if state.answered.is_some_and(|at| at.elapsed() < KNOCK_EVERY) => {
                    return Ok(());
                }
                _ => {}
            }
            // It has no health route, but any answer shows that it can be reached.
            let answer = self
                .http
                .client()
                .request(Method::HEAD, self.url.join("/"))
                .timeout(KNOCK_TIMEOUT)
                .send()
                .await;
            self.state.lock().answered = answer.is_ok().then(Instant::now);
            let advice = "check its worker's PUBLIC_IPADDR and port";
            answer
                .map(drop)
                .map_err(|error| format!("does not answer ({}); {advice}", root_cause(&error)))
        })
    }
}

impl Transport for Post {
    fn probes_reach_routes(&self) -> bool {
        false
    }
    fn probe<'a>(&'a self, _: Probe<'a>) -> BoxFuture<'a, Result<Bytes, CallError>> {
        Box::pin(async {
            self.check()
                .await
                .map(|()| Bytes::new())
                .map_err(CallError::Unhealthy)
        })
    }
    fn send<'a>(
        &'a self,
        Request {
            path,
            headers,
            body,
            ..
        }: Request<'a>,
    ) -> BoxFuture<'a, Result<Upstream, CallError>> {
        Box::pin(async move {
            let refuse = |status, message: &str| CallError::Refused {
                status,
                code: None,
                message: message.into(),
            };
            if !may_relay(path) {
                return Err(refuse(
                    StatusCode::NOT_FOUND,
                    "usher does not relay this route; sessions are not offered",
                ));
            }
            let sends = if self.state.lock().scheme == Scheme::AllFields {
                MAX_SENDS
            } else {
                1
            };
            for _ in 0..sends {
                let (fields, signature) = self
                    .ticket(DEFAULT_COST, RELAYED)
                    .await
                    .ok_or(CallError::Unreachable("signing failed".into()))?;
                let mut ticket = json!(fields);
                ticket["signature"] = signature.into();
                let sent = self
                    .http
                    .post(
                        &self.url,
                        path,
                        headers.clone(),
                        envelope(&ticket, body.clone()),
                    )
                    .await;
                let reply = sent.inspect_err(|_| self.state.lock().answered = None)?;
                // The engine's own 401 has a body.
                if reply.status != StatusCode::UNAUTHORIZED || !reply.is_over() {
                    self.is_in_doubt
                        .fetch_and(!reply.status.is_success(), Ordering::Relaxed);
                    return Ok(reply);
                }
            }
            Err(CallError::Unreachable(
                "its worker refuses usher's signature; restart it to fetch the key".into(),
            ))
        })
    }
}

/// A worker's own routes for sessions and updates do not check the signature.
fn may_relay(path: &str) -> bool {
    let is_plain = |part: &str| {
        !part.starts_with('.')
            && part
                .bytes()
                .all(|b| b.is_ascii_alphanumeric() || b"-_.:".contains(&b))
    };
    let mut parts = path.split('/').filter(|part| !part.is_empty());
    parts.clone().all(is_plain)
        && parts
            .next()
            .is_none_or(|first| !["session", "pyworker"].contains(&first))
}

pub struct Stock {
    pub spec: WorkerSpec,
    pub relay: Arc<EngineDriver>,
    pub(super) is_direct: bool,
    pub gone: CancellationToken,
    pub(super) post: Arc<Post>,
    pub(super) ticket_hold: Duration,
    pub(super) book: Mutex<Book>,
}

impl Stock {
    pub fn hear(&self, status: &Status) {
        let has_changed = {
            let state = &mut *self.post.state.lock();
            let before = std::mem::replace(state, State::after(status, state.answered));
            before.complaint != state.complaint
        };
        if has_changed {
            self.relay.probe_soon();
        }
        let working = status
            .working_request_idxs
            .iter()
            .filter_map(serde_json::Value::as_u64);
        self.settle(Outcome::Cancelled, |book| {
            (
                book.hear(&working.take(MAX_OPEN as usize).collect(), Instant::now()),
                None,
            )
                .1
        });
    }

    pub fn delete(&self, deletions: &Deletions) {
        for (index, outcome) in deletions.outcomes().filter(|(index, _)| *index != RELAYED) {
            self.post
                .is_in_doubt
                .fetch_or(outcome == Outcome::Refused, Ordering::Relaxed);
            self.settle(outcome, |book| book.delete(index, outcome, Instant::now()));
        }
    }

    pub fn takes_direct_tickets(&self) -> bool {
        self.is_direct && !self.post.is_in_doubt.load(Ordering::Relaxed)
    }

    pub fn withdraw(&self, index: u64) {
        // Its client may have found it dead.
        self.post.state.lock().answered = None;
        self.settle(Outcome::Cancelled, |book| {
            book.withdraw(index, Instant::now())
        });
    }

    /// Returns how long it has been silent.
    pub fn tick(&self) -> Duration {
        let (silence, now) = (self.post.state.lock().heard.elapsed(), Instant::now());
        self.settle(Outcome::Cancelled, |book| {
            if silence >= SILENT_AFTER {
                book.hear(&HashSet::new(), now);
            }
            book.lapse(self.ticket_hold, now)
        });
        silence
    }

    /// Turns a ticket for the relay into one for the worker itself.
    pub async fn direct_ticket(
        &self,
        ticket: Ticket,
        demand: &SlotRequest,
        issuer: &Arc<str>,
    ) -> Result<Ticket, ApiError> {
        let signed = self.post.ticket(ticket.cost, ticket.request_idx).await;
        let (Fields { url, reqnum, .. }, signature) =
            signed.ok_or_else(|| Cause::WorkerFailed.because("signing failed"))?;
        let (key, issuer, output) = (demand.info.key.clone(), issuer.clone(), demand.info.cost);
        let entry = Entry {
            ticket: demand.info.ticket,
            key,
            issuer,
            prompt: 0,
            output,
            bounded: false,
            streamed: false,
            proxied: false,
        };
        self.settle(Outcome::Cancelled, |book| {
            self.relay.open_unseen(entry);
            book.issue(
                ticket.request_idx,
                demand.info.ticket,
                output,
                Instant::now(),
            )
        });
        Ok(Ticket {
            url: url.to_string(),
            reqnum,
            signature,
            ..ticket
        })
    }

    /// Changes the book, and closes what that takes out of it.
    fn settle<I: IntoIterator<Item = Open>>(
        &self,
        outcome: Outcome,
        change: impl FnOnce(&mut Book) -> I,
    ) {
        let mut book = self.book.lock();
        for Open {
            ticket,
            cost,
            was_seen,
            ..
        } in change(&mut book)
        {
            // A ticket that was never used is no work, and says nothing of the worker's speed.
            let outcome = if outcome == Outcome::Cancelled && !was_seen {
                Outcome::Refused
            } else {
                outcome
            };
            // The worker tells no counts, so the client's word has to do.
            let output_tokens = if outcome == Outcome::Completed {
                cost
            } else {
                0
            };
            let counts = Measure {
                output_tokens,
                output_estimated: true,
                ..Measure::default()
            };
            let error = (outcome == Outcome::Failed)
                .then(|| "its worker could not reach the engine".into());
            self.relay
                .close_unseen(ticket, Ending { outcome, error }, counts);
        }
        self.relay.set_foreign(book.unknown());
    }
}

#[cfg(test)]
mod tests {
    use super::may_relay;

    #[test]
    fn a_workers_own_routes_cannot_be_reached_by_any_spelling() {
        assert!(
            [
                "/generate/sync",
                "/v1/chat/completions",
                "/v1/models/m:predict",
                "/"
            ]
            .into_iter()
            .all(may_relay)
        );
        for path in [
            "/session/create",
            "//session/end",
            "/x/../session/get",
            "/./session/x",
            "/%73ession/x",
            "/pyworker/update",
            "/a\\b",
        ] {
            assert!(!may_relay(path), "{path}");
        }
    }
}
