//! The gateway's handle to one worker, through which it sends proxied and relayed requests.
//!
//! Each engine has a driver in front of it, which runs no more requests at once than the engine has
//! slots, and counts their tokens. A sidecar runs its own driver, and needs a signed ticket with
//! each request. For a bare engine, which has no sidecar, the gateway runs the driver.
//! [`WorkerHandle::send`] hides that difference from its callers.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{local_driver::LocalDriver, session::SidecarSession};
use crate::{
    engine::{AuthorizedRequest, EngineDriver, Reply, TicketAuth, check_route, pass_unmetered},
    gateway::endpoints::{Delivery, Endpoint},
    http::request::{Caller, authorization},
    protocol::{
        base_url::BaseUrl,
        error::{ApiError, Cause},
        ids::{LaunchId, TicketId, WorkerId},
        jwks::KeySet,
    },
    request::{RequestInfo, body::RequestBody},
    routing::WorkerSpec,
    slots::DEFAULT_STALL_TIMEOUT,
    store::DrainMark,
    ticket::{TicketError, TicketVerifier, wrap_in_envelope},
    transport::{InferenceRequest, Transport},
};

/// How often a request that waits for a sidecar checks that the sidecar still reports.
const SILENCE_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How much longer a request waits for a sidecar that has left or fallen silent. The last bytes of
/// its reply, or its own timeout error, may still be on their way.
const LAST_BYTES_GRACE: Duration = Duration::from_secs(2);

/// What a worker is known by when it is added, however it is reached.
pub struct NewWorker {
    pub id: WorkerId,
    /// The worker's address, as the status shows it. Clients are sent there unless it is relayed.
    pub url: BaseUrl,
    /// The worker's price in dollars per hour.
    pub price: f64,
    /// The scaler's order for this worker, if the scaler started it.
    pub launch: Option<LaunchId>,
    pub endpoint: Arc<Endpoint>,
    /// The token that becomes [`WorkerHandle::removed`].
    pub removed: CancellationToken,
}

/// One worker in the registry.
pub struct WorkerHandle {
    /// What the worker was added to its pool with. Only the pool has a price from a later reload.
    pub spec: WorkerSpec,
    pub endpoint: Arc<Endpoint>,
    /// Cancelled when the worker is removed, which ends the tasks that watch it.
    pub removed: CancellationToken,
    /// The name under which the store records that an operator has drained the worker.
    pub(super) drain_mark: DrainMark,
    /// Whether the worker is here because the config or a discovery lists it, and did not join.
    pub(super) is_listed: bool,
    /// Set while the worker is leaving because of a reload. Cancelling it keeps the worker.
    pub(super) departure: Mutex<Option<CancellationToken>>,
    /// The way to the sidecar, or to the bare engine.
    pub(super) transport: Arc<dyn Transport>,
    driver: Driver,
    /// Checks clients' tickets, if clients reach the worker through this gateway's relay
    /// (`/w/WORKER/…`).
    relay_auth: Option<RelayAuth>,
    /// The check of this gateway's predecessor, which takes the place of `relay_auth`.
    inherited_relay_auth: OnceLock<RelayAuth>,
}

/// Where a worker's engine driver runs.
enum Driver {
    InSidecar(SidecarSession),
    InGateway(LocalDriver),
}

/// What another process needs in order to accept a relay's tickets, and none of them twice.
#[derive(Serialize, Deserialize)]
pub struct RelayRecord {
    audience: Arc<str>,
    /// The expiry and the id of each spent ticket.
    spent: Vec<(u64, TicketId)>,
}

struct RelayAuth {
    /// Verifies tickets, and remembers in memory which have been spent.
    auth: TicketAuth,
    /// The `aud` claim that tickets need. It has a random part, so that a ticket that was spent
    /// before a restart does not fit a new handle, which has no memory of it.
    audience: Arc<str>,
    /// The keys that `auth` was last told to trust.
    trusted_keys: Mutex<Arc<KeySet>>,
}

impl WorkerHandle {
    /// Makes the handle of a sidecar. With `relayed`, clients reach it only through the gateway.
    pub fn sidecar(
        worker: NewWorker,
        transport: Arc<dyn Transport>,
        session: SidecarSession,
        relayed: bool,
    ) -> Self {
        let gpus = session.gpus.clone();
        let mut handle = Self::new(worker, transport, Driver::InSidecar(session), relayed);
        handle.spec.gpus = gpus;
        handle
    }

    /// Makes the handle of an engine that the gateway drives. It cannot check usher's tickets, so
    /// those send clients through the gateway.
    pub fn bare(worker: NewWorker, driver: Arc<EngineDriver>) -> Self {
        let transport = driver.transport().clone();
        let relayed = true;
        let driver = Driver::InGateway(LocalDriver::new(driver));
        Self::new(worker, transport, driver, relayed)
    }

    fn new(
        worker: NewWorker,
        transport: Arc<dyn Transport>,
        driver: Driver,
        relayed: bool,
    ) -> Self {
        Self {
            relay_auth: relayed.then(|| {
                RelayAuth::new(format!("{}@{:016x}", worker.id, rand::random::<u64>()).into())
            }),
            inherited_relay_auth: OnceLock::new(),
            drain_mark: DrainMark {
                worker: worker.id.to_string(),
                endpoint: worker.endpoint.name.to_string(),
            },
            is_listed: false,
            departure: Mutex::default(),
            spec: WorkerSpec {
                id: worker.id,
                url: worker.url,
                price: worker.price,
                has_sidecar: matches!(driver, Driver::InSidecar(_)),
                relayed,
                launch: worker.launch,
                gpus: Arc::default(),
            },
            endpoint: worker.endpoint,
            removed: worker.removed,
            transport,
            driver,
        }
    }

    /// Sends a request to the worker, and returns the reply once it has begun.
    ///
    /// `sign_ticket` makes a ticket for the worker. It is called only for a sidecar, since a driver
    /// in this process needs no signature. If a sidecar gives no reply, this also frees the slot
    /// that the pool has reserved for the request.
    pub async fn send(
        &self,
        request: AuthorizedRequest,
        caller: &Caller,
        sign_ticket: impl FnOnce() -> String,
    ) -> Result<Reply, ApiError> {
        if let Driver::InGateway(driver) = &self.driver {
            return driver.current().forward(request, caller.clone()).await;
        }
        let ticket = request.info.ticket;
        let delivery = Delivery::begin(&self.endpoint, &self.spec.id, ticket);
        let reply = delivery.follow(self.send_to_sidecar(request, caller, sign_ticket).await);
        if reply.is_err() {
            // The sidecar may never have seen the ticket, and then no report would free its slot.
            self.endpoint.release(&self.spec.id, ticket);
        }
        reply
    }

    /// Returns the secrets of the worker's sidecar, or `None` for a bare engine.
    pub(super) fn session(&self) -> Option<&SidecarSession> {
        match &self.driver {
            Driver::InSidecar(session) => Some(session),
            Driver::InGateway(_) => None,
        }
    }

    /// Returns the driver of a bare engine, or `None` for a sidecar.
    pub(super) fn local_driver(&self) -> Option<&LocalDriver> {
        match &self.driver {
            Driver::InSidecar(_) => None,
            Driver::InGateway(driver) => Some(driver),
        }
    }

    /// Returns the driver that gets a bare engine's new requests, or `None` for a sidecar.
    pub fn engine_driver(&self) -> Option<Arc<EngineDriver>> {
        Some(self.local_driver()?.current())
    }

    /// Tells whether the worker's pool would give it a request.
    pub fn is_ready(&self) -> bool {
        let status = self
            .endpoint
            .read_pool(|pool, _| pool.status(&self.spec.id));
        status.is_some_and(|status| status.condition.is_ready())
    }

    fn relay(&self) -> Option<&RelayAuth> {
        self.inherited_relay_auth.get().or(self.relay_auth.as_ref())
    }

    pub fn export_relay(&self) -> Option<RelayRecord> {
        let relay = self.relay()?;
        Some(RelayRecord {
            audience: relay.audience.clone(),
            spent: relay.auth.verifier.spent_tickets(),
        })
    }

    /// Accepts a predecessor's tickets from now on. Call this before any ticket has been issued.
    pub fn inherit_relay(&self, record: RelayRecord, now: u64) {
        let relay = RelayAuth::new(record.audience);
        for ticket in record.spent {
            // This fails for a ticket that has expired meanwhile.
            let _ = relay.auth.verifier.spend(ticket, now);
        }
        let _ = self.inherited_relay_auth.set(relay);
    }

    /// Marks a ticket that a predecessor has checked as spent, by its expiry and its id.
    pub fn spend_relay_ticket(&self, ticket: (u64, TicketId), now: u64) -> Result<(), TicketError> {
        self.relay()
            .ok_or(TicketError::WrongWorker)?
            .auth
            .verifier
            .spend(ticket, now)
    }

    /// Returns the `aud` claim of tickets for the relay, or `None` if the worker is not relayed.
    pub fn relay_audience(&self) -> Option<&Arc<str>> {
        Some(&self.relay()?.audience)
    }

    /// Returns the relay's ticket check, set to trust `keys`, or `None` if the worker is not
    /// relayed.
    pub fn relay_auth(&self, keys: Arc<KeySet>) -> Option<&TicketAuth> {
        let relay = self.relay()?;
        let mut trusted_keys = relay.trusted_keys.lock();
        if !Arc::ptr_eq(&trusted_keys, &keys) {
            relay.auth.verifier.trust(&keys);
            *trusted_keys = keys;
        }
        Some(&relay.auth)
    }

    /// Tells whether the worker has sent no report for its endpoint's `report_timeout`.
    pub(super) fn is_silent(&self) -> bool {
        let timeout = self.endpoint.settings().scheduling.report_timeout;
        let silence = self.endpoint.silence_of(&self.spec.id);
        silence.is_some_and(|silence| silence >= timeout)
    }

    /// Starts a task that does a sidecar's work for a bare engine, from `delay` on until the worker
    /// is removed: it probes the engine, and hands the driver's reports to the pool.
    pub fn start_local_driver(self: &Arc<Self>, delay: Duration) {
        let worker = self.clone();
        let task = async move {
            sleep(delay).await;
            if let Some(driver) = worker.local_driver() {
                driver.run(&worker.endpoint, worker.spec.clone()).await;
            }
        };
        tokio::spawn(self.removed.clone().run_until_cancelled_owned(task));
    }

    async fn send_to_sidecar(
        &self,
        request: AuthorizedRequest,
        caller: &Caller,
        sign_ticket: impl FnOnce() -> String,
    ) -> Result<Reply, ApiError> {
        let body = request.body?;
        let RequestInfo { method, route, .. } = &request.info;
        if !matches!(body, RequestBody::Raw(_)) {
            check_route(method, route)?;
        }
        let with_query = body.with_query(route);

        let signed_ticket = sign_ticket();
        let mut headers = caller.headers();
        // A sidecar would read top-level fields of these names as the ticket. A body that has such
        // a field is therefore nested in an envelope, an outer JSON object that has the real
        // ticket.
        let needs_envelope = body
            .json()
            .is_some_and(|object| object.has("signature") || object.has("auth_data"));
        let mut body = body.into_pieces(method, &mut headers);
        if needs_envelope {
            body = wrap_in_envelope(&json!({"signature": signed_ticket}), body);
        } else {
            headers.extend(authorization(&signed_ticket));
        }
        let request = InferenceRequest {
            method: method.clone(),
            path: with_query.as_deref().unwrap_or(route),
            headers,
            body,
            over_websocket: false,
        };

        let sent = tokio::select! {
            biased;
            sent = self.transport.send(request) => sent,
            error = async { sidecar_lost(self.endpoint.clone(), self.spec.id.clone()).await } => {
                return Err(error);
            }
        };
        match sent {
            Ok(upstream) => {
                let endpoint = self.endpoint.clone();
                let id = self.spec.id.clone();
                Ok(pass_unmetered(upstream, move || {
                    sidecar_lost(endpoint.clone(), id.clone())
                }))
            }
            Err(error) => {
                let message = format!("the worker did not answer ({error})");
                self.endpoint
                    .record_send_failure(&self.spec.id, message.clone());
                Err(Cause::WorkerFailed
                    .because(message)
                    .before_sending(error.is_unsent()))
            }
        }
    }
}

impl RelayAuth {
    fn new(audience: Arc<str>) -> Self {
        Self {
            auth: TicketAuth {
                verifier: TicketVerifier::new(&*audience, &KeySet::default()),
                static_token: None,
                benchmark_token: None,
            },
            audience,
            trusted_keys: Mutex::default(),
        }
    }
}

/// Waits until a sidecar has left the pool, or has sent no report for the longer of `stall_timeout`
/// and `report_timeout`. Returns the error for a request that was waiting for it.
///
/// This is the gateway's only time limit on a sidecar's reply. A sidecar that still reports
/// enforces the endpoint's time limits itself.
async fn sidecar_lost(endpoint: Arc<Endpoint>, worker: WorkerId) -> ApiError {
    let max_silence = {
        let settings = endpoint.settings();
        let stall_timeout = settings
            .limits
            .stall_timeout
            .unwrap_or(DEFAULT_STALL_TIMEOUT);
        stall_timeout.max(settings.scheduling.report_timeout)
    };
    loop {
        sleep(SILENCE_CHECK_INTERVAL).await;
        let silence = endpoint.silence_of(&worker);
        if silence.is_none_or(|silence| silence >= max_silence) {
            sleep(LAST_BYTES_GRACE).await;
            return Cause::WorkerStalled.because("the worker has stopped answering");
        }
    }
}
