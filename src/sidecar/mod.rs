//! The sidecar (`usher worker`): the process in front of one engine. It accepts requests that have
//! a ticket or the static token, runs them through an [`EngineDriver`], and reports to its
//! gateways.
//!
//! This file starts and stops it. `routes` serves the requests, `links` keeps what is known of each
//! gateway, and an `uplink` joins and reports to one gateway over a `channel`, which may be a tunnel.
//! `billing` sees to it that each request is billed once, and `supervisor` runs the engine if the
//! sidecar was given its command.
//!
//! # Lock order
//!
//! The outer lock is the one inside the watch channel `Sidecar::links`. While it is held, a task
//! may take one of the inner locks: the driver's, the ticket verifier's or the unbilled requests'.
//! No inner lock is held while `links` is taken, and no lock is held across an `await`.

mod benchmark;
mod billing;
mod channel;
mod gpus;
mod links;
mod round_trip;
mod routes;
mod settings;
mod supervisor;
mod tls_key;
mod tunnel_calls;
mod unbilled;
mod uplink;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::{sync::watch, time::timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tracing::field::display;

use self::{links::Links, tls_key::TlsKey, unbilled::Unbilled, uplink::Uplink};
pub use self::{
    settings::{BenchmarkTarget, CertificateSource, SidecarSettings},
    supervisor::{EngineCommand, TETHER, tether},
};
use crate::{
    engine::{DriverPhase, EngineClient, EngineDriver, TicketAuth},
    http::{
        body_memory::BodyMemory,
        client::{Client, client},
        cors,
        server::Listener,
        tls::Certificate,
    },
    protocol::{
        control::EndpointLimits, gpu::GpuInfo, ids::WorkerId, jwks::KeySet, secret::Secret,
    },
    ticket::{ForwardClock, TicketVerifier},
    transport::{Connector, tunnel::TunnelDialer},
};

/// The longest that a draining sidecar waits for tickets that a gateway has already issued.
const MAX_WAIT_FOR_TICKETS: Duration = Duration::from_secs(5);
/// The time that a stopping sidecar gives its last replies to be sent, and then its last reports.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(2);
/// The time that the last replies get if requests are still open. Those requests are being cut off,
/// so only their errors are worth waiting for.
const SHUTDOWN_GRACE_WITH_OPEN_REQUESTS: Duration = Duration::from_millis(300);

/// The state that a sidecar's routes, uplinks and other tasks share.
struct Sidecar {
    /// The worker's id: its name, and a random suffix that is new at each start.
    id: WorkerId,
    /// A secret that this process sends with every join. Worker ids are public, and the secret
    /// keeps anyone else from joining under this one.
    id_secret: Secret,
    /// The settings, with `listen` replaced by the address that was bound.
    settings: SidecarSettings,
    gpus: Vec<GpuInfo>,
    driver: Arc<EngineDriver>,
    auth: TicketAuth,
    body_memory: Arc<BodyMemory>,
    /// The clock by which tickets expire. It follows the gateways' clocks.
    clock: ForwardClock,
    /// What is known about each gateway. Tasks subscribe to wait for a change.
    links: watch::Sender<Links>,
    /// The key that the gateway certifies, if the certificate comes from there.
    tls_key: Option<TlsKey>,
    /// The finished requests that no gateway has acknowledged billing.
    unbilled: Mutex<Unbilled>,
    http: Client,
    dialer: TunnelDialer,
    /// One task for each open tunnel, which serves the requests on it.
    tunnels: TaskTracker,
    /// Cancelled when the sidecar stops, which makes each uplink send its last report.
    leaving: CancellationToken,
    /// Cancelled by the first request from a client, or when the sidecar is told to stop.
    stop_benchmark: CancellationToken,
    /// Cancelled when the supervised engine cannot be started, or has ended and will not be started
    /// again.
    engine_gone: CancellationToken,
}

/// Runs a sidecar until `stop` is cancelled. It then drains, leaves the pool, and stops the engine
/// if it started it. It ends early, with an error, if every gateway refuses it from the start, or
/// if its engine is gone for good.
pub async fn run(mut settings: SidecarSettings, stop: CancellationToken) -> anyhow::Result<()> {
    let tls_key = match settings.tls {
        Some(CertificateSource::Gateway) => Some(TlsKey::generate()?),
        Some(CertificateSource::Files(_)) | None => None,
    };
    let certificate = match &settings.tls {
        Some(CertificateSource::Files(files)) => Some(Certificate::from_watched_files(files)?),
        Some(CertificateSource::Gateway) | None => {
            tls_key.as_ref().map(|key| key.certificate.clone())
        }
    };
    let listener = if settings.tunnel {
        None
    } else {
        let listener = Listener::bind(settings.listen, "--listen")?;
        settings.listen = listener.address;
        Some(
            listener
                .with_limits(settings.connections)
                .with_tls(certificate),
        )
    };
    let benchmark_token = Secret::from_random("", rand::random());
    let sidecar = Arc::new(Sidecar::new(
        settings,
        listener.as_ref(),
        gpus::detect().await,
        tls_key,
        &benchmark_token,
        &stop,
    )?);
    let listen = listener.as_ref().map(|listener| display(listener.address));
    tracing::info!(listen, worker = %sidecar.id, "the sidecar is up");

    // The engine is stopped only after serving has ended, so that open requests can finish.
    let stop_engine = CancellationToken::new();
    let serving = async {
        let _stop_engine_on_return = stop_engine.drop_guard_ref();
        tokio::select! {
            result = sidecar.serve(listener, &stop) => result,
            never = sidecar.benchmark_then_idle(benchmark_token) => match never {},
        }
    };
    let (served, supervised) = tokio::join!(serving, sidecar.supervise_engine(&stop_engine));
    supervised.and(served)
}

impl Sidecar {
    fn new(
        settings: SidecarSettings,
        listener: Option<&Listener>,
        gpus: Vec<GpuInfo>,
        tls_key: Option<TlsKey>,
        benchmark_token: &Secret,
        stop: &CancellationToken,
    ) -> anyhow::Result<Self> {
        let id = settings.name.with_suffix(rand::random());
        let http = client()?;
        let engine = EngineClient::new(Connector::new(http.clone()), settings.engine.clone());
        // A sidecar that chooses a tunnel by itself has already reached its gateway without a proxy.
        let dialer = if settings.tunnel {
            TunnelDialer::with_proxy_variables(&http)
        } else {
            TunnelDialer::direct(&http)
        };
        // The endpoint's real limits and the gateways' keys come with the first join.
        let driver =
            EngineDriver::new(engine, settings.endpoint.clone(), EndpointLimits::default());
        let auth = TicketAuth {
            verifier: TicketVerifier::new(id.as_str(), &KeySet::default()),
            static_token: settings.static_token.as_ref().map(Secret::digest),
            benchmark_token: settings.benchmark.map(|_| benchmark_token.digest()),
        };
        Ok(Self {
            id,
            id_secret: Secret::from_random("", rand::random()),
            gpus,
            driver,
            auth,
            body_memory: listener.map_or_else(Arc::default, |listener| {
                listener.connection_stats().body_memory
            }),
            clock: ForwardClock::unset(Instant::now()),
            links: watch::Sender::new(Links::new(&settings.gateways, &settings.peers)),
            tls_key,
            unbilled: Mutex::default(),
            http,
            dialer,
            tunnels: TaskTracker::new(),
            leaving: CancellationToken::new(),
            stop_benchmark: stop.child_token(),
            engine_gone: CancellationToken::new(),
            settings,
        })
    }

    /// Runs the engine's command until `stop`. Returns at once if the sidecar has no such command.
    async fn supervise_engine(&self, stop: &CancellationToken) -> anyhow::Result<()> {
        let Some(command) = &self.settings.command else {
            return Ok(());
        };
        let result = command.supervise(&self.driver, stop).await;
        if result.is_err() {
            self.engine_gone.cancel();
        }
        result
    }

    /// Serves requests and reports until the sidecar has drained after `stop`, or its engine has
    /// gone, and then leaves the pool. Fails if every gateway refuses the sidecar.
    async fn serve(
        self: &Arc<Self>,
        listener: Option<Listener>,
        stop: &CancellationToken,
    ) -> anyhow::Result<()> {
        let close_listener = CancellationToken::new();
        let _close_on_any_return = close_listener.drop_guard_ref();
        let router = cors::allow(&self.settings.cors_origins, routes::router(self.clone()));
        let server =
            listener.map(|listener| tokio::spawn(listener.serve(router, close_listener.clone())));
        let mut uplinks = std::pin::pin!(self.run_uplinks());
        let drained = async {
            stop.cancelled().await;
            self.drain().await;
        };
        tokio::select! {
            result = &mut uplinks => return result,
            error = self.give_up_without_gateway() => return Err(error),
            () = self.driver.monitor() => {}
            () = self.engine_gone.cancelled() => {}
            () = drained => {}
        }

        self.driver.set_phase(DriverPhase::Closed);
        close_listener.cancel();
        let reply_grace = if self.driver.open_requests() > 0 {
            SHUTDOWN_GRACE_WITH_OPEN_REQUESTS
        } else {
            SHUTDOWN_GRACE
        };
        // A request may still complete during the grace, so the last reports come after it.
        let last_replies = async {
            if let Some(server) = server {
                let _ = server.await;
            }
            if !self.tunnels.is_empty() {
                self.driver.wait_until_idle().await;
            }
        };
        let finish = async {
            let _ = timeout(reply_grace, last_replies).await;
            self.wait_until_billed().await;
        };
        tokio::select! {
            result = &mut uplinks => return result,
            () = finish => {}
        }

        self.leaving.cancel();
        let _ = timeout(SHUTDOWN_GRACE, uplinks).await;
        // A gateway closes a tunnel once it has read the last reply on it.
        self.tunnels.close();
        let _ = timeout(reply_grace, self.tunnels.wait()).await;
        self.log_usage_left_behind();
        Ok(())
    }

    /// Returns an error once no gateway has answered for `exit_without_gateway`.
    async fn give_up_without_gateway(&self) -> anyhow::Error {
        let Some(limit) = self.settings.exit_without_gateway else {
            return std::future::pending().await;
        };
        let mut links = self.links.subscribe();
        while timeout(limit, links.wait_for(Links::is_any_answering))
            .await
            .is_ok()
        {
            let _ = links.wait_for(|links| !links.is_any_answering()).await;
        }
        anyhow::anyhow!("no gateway has answered for {limit:?}")
    }

    /// Runs an uplink for each link, including the links that are added as gateways list each
    /// other. It runs until all have ended, or until one fails.
    async fn run_uplinks(self: &Arc<Self>) -> anyhow::Result<()> {
        let mut links = self.links.subscribe();
        let run_uplink = |url| Uplink::new(self, url).run();
        let mut uplinks: FuturesUnordered<_> =
            links.borrow().urls().cloned().map(run_uplink).collect();
        loop {
            let gateway_listed = async {
                let _ = links.wait_for(Links::has_listed_to_add).await;
            };
            tokio::select! {
                ended = uplinks.next() => match ended {
                    Some(result) => result?,
                    None => return Ok(()),
                },
                () = gateway_listed => self.links.send_modify(|links| {
                    uplinks.extend(links.add_listed().into_iter().map(run_uplink));
                }),
            }
        }
    }

    /// Reports the worker as draining, and waits for [`Self::finish_requests`] for up to the drain
    /// timeout.
    ///
    /// If the gateway's scaler has retired this worker (chosen it to be stopped), the wait ends at
    /// once. The scaler has then drained it already, under a time limit of its own.
    async fn drain(&self) {
        tracing::info!(
            open = self.driver.open_requests(),
            "draining; a second signal stops at once"
        );
        self.driver.set_phase(DriverPhase::Draining);
        let mut links = self.links.subscribe();
        tokio::select! {
            result = timeout(self.settings.drain_timeout, self.finish_requests()) => {
                if result.is_ok() {
                    return;
                }
            }
            _ = links.wait_for(|links| links.view().retired) => {}
        }
        if self.driver.open_requests() > 0 {
            tracing::warn!(
                open = self.driver.open_requests(),
                "the time to drain is up; cutting the requests that are left"
            );
        }
    }

    /// Accepts tickets until no gateway may send any more, or for [`MAX_WAIT_FOR_TICKETS`] at most.
    /// Then refuses new requests, and waits until none is open.
    async fn finish_requests(&self) {
        let mut links = self.links.subscribe();
        let no_more_tickets = links.wait_for(|links| !links.view().may_send);
        let _ = timeout(MAX_WAIT_FOR_TICKETS, no_more_tickets).await;
        self.driver.set_phase(DriverPhase::Closed);
        self.driver.wait_until_idle().await;
    }
}
