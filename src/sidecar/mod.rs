//! The sidecar: stands in front of one engine, lets tickets in, and keeps its gateways informed.

mod links;
mod orphaned_usage;
mod own_key;
mod routes;
mod supervisor;
mod uplink;

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::{StreamExt, future::BoxFuture, stream::FuturesUnordered};

use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

pub use self::supervisor::{EngineCommand, TETHER, tether};
use self::{links::Links, orphaned_usage::OrphanedUsage, own_key::OwnKey, uplink::Uplink};
use crate::{
    config::{CertificateFiles, ConnectionLimits, EngineSettings, Origin},
    engine::{Engine, EngineDriver, Phase, TicketAuth},
    http::{
        client::{Client, client},
        cors,
        server::Listener,
        tls::Certificate,
    },
    protocol::{
        base_url::BaseUrl, control::EndpointLimits, ids::WorkerId, jwks::KeySet, secret::Secret,
    },
    ticket::{ForwardClock, TicketVerifier},
    transport::Connector,
};

/// The longest that a stopping sidecar waits for tickets that a gateway has already handed out.
const LAST_TICKETS: Duration = Duration::from_secs(5);
/// How long the last replies get to leave, and the gateways to hear the farewell.
const FAREWELL: Duration = Duration::from_secs(2);
/// The same, if requests are being cut.
const LAST_ERRORS: Duration = Duration::from_millis(300);
/// Requests that were waiting for this worker have come by then, and measure it better than a benchmark.
const BENCHMARK_DELAY: Duration = Duration::from_millis(500);

pub struct Settings {
    pub name: WorkerId,
    pub gateways: Vec<BaseUrl>,
    /// Further ones, which are forgotten once they have gone.
    pub peers: Vec<BaseUrl>,
    pub endpoint: Arc<str>,
    pub join_token: Secret,
    pub listen: SocketAddr,
    pub advertise: Option<BaseUrl>,
    pub tls: Option<Tls>,
    pub connections: ConnectionLimits,
    pub relay: bool,
    pub price: f64,
    pub static_token: Option<Secret>,
    pub cors_origins: Vec<Origin>,
    pub drain_timeout: Duration,
    pub engine: EngineSettings,
    pub command: Option<EngineCommand>,
    pub benchmark: Option<Benchmark>,
}

/// Where the certificate comes from.
pub enum Tls {
    Gateway,
    Files(CertificateFiles),
}

type Benchmark = fn(Bench) -> BoxFuture<'static, anyhow::Result<()>>;

/// What a load test needs in order to measure this worker.
pub struct Bench {
    pub sidecar: BaseUrl,
    pub token: Secret,
    pub slots: Option<u32>,
    pub stop: CancellationToken,
}

struct Sidecar {
    id: WorkerId,
    /// With `listen` as it was bound.
    settings: Settings,
    claim: Secret,
    relay: Arc<EngineDriver>,
    door: TicketAuth,
    clock: ForwardClock,
    links: watch::Sender<Links>,
    /// Has the uplinks say farewell.
    leaving: CancellationToken,
    own_key: Option<OwnKey>,
    estate: OrphanedUsage,
    http: Client,
    /// Cancelled by the first real request, which ends the benchmark.
    wanted_for_work: CancellationToken,
    /// Its engine has ended, and is not to be started again.
    bereft: CancellationToken,
}

/// Serves until `stop`, then drains, leaves the pool and stops the engine if it started it.
pub async fn run(mut settings: Settings, stop: CancellationToken) -> anyhow::Result<()> {
    let own_key = matches!(settings.tls, Some(Tls::Gateway))
        .then(OwnKey::new)
        .transpose()?;
    let certificate = match &settings.tls {
        Some(Tls::Files(files)) => Some(Certificate::following(files)?),
        _ => own_key.as_ref().map(|key| key.certificate.clone()),
    };
    let listener = Listener::bind(settings.listen, "--listen")?
        .within(settings.connections)
        .with_tls(certificate);
    settings.listen = listener.address;
    let (id, http) = (settings.name.with_suffix(rand::random()), client()?);
    tracing::info!(listen = %listener.address, worker = %id, "the sidecar is up");
    let token = Secret::from_random("", rand::random());
    let sidecar = Arc::new(Sidecar {
        relay: EngineDriver::new(
            Engine::new(Connector::new(http.clone()), settings.engine.clone()),
            settings.endpoint.clone(),
            EndpointLimits::default(),
        ),
        door: TicketAuth {
            verifier: TicketVerifier::new(id.as_str(), &KeySet::default()),
            static_token: settings.static_token.as_ref().map(Secret::digest),
            benchmark_token: settings.benchmark.map(|_| token.digest()),
        },
        claim: Secret::from_random("", rand::random()),
        clock: ForwardClock::unset(Instant::now()),
        links: watch::Sender::new(Links::new(&settings.gateways, &settings.peers)),
        leaving: CancellationToken::new(),
        estate: OrphanedUsage::default(),
        own_key,
        wanted_for_work: stop.child_token(),
        bereft: CancellationToken::new(),
        id,
        settings,
        http,
    });

    let finished = CancellationToken::new();
    let serving = async {
        let _then_stop_the_engine = finished.drop_guard_ref();
        tokio::select! {
            served = sidecar.serve(listener, &stop) => served,
            never = sidecar.benchmark(token) => match never {},
        }
    };
    let supervising = async {
        let Some(command) = &sidecar.settings.command else {
            return Ok(());
        };
        command
            .supervise(&sidecar.relay, &finished)
            .await
            .inspect_err(|_| sidecar.bereft.cancel())
    };
    let (served, supervised) = tokio::join!(serving, supervising);
    supervised.and(served)
}

impl Sidecar {
    async fn serve(
        self: &Arc<Self>,
        listener: Listener,
        stop: &CancellationToken,
    ) -> anyhow::Result<()> {
        let close = CancellationToken::new();
        let _close_on_any_return = close.drop_guard_ref();
        let router = cors::allow(&self.settings.cors_origins, routes::router(self.clone()));
        let server = tokio::spawn(listener.serve(router, close.clone()));
        let mut uplinks = std::pin::pin!(self.keep_uplinks());
        tokio::select! {
            refused = &mut uplinks => return refused,
            () = self.relay.monitor() => {}
            () = self.bereft.cancelled() => {}
            () = async { stop.cancelled().await; self.drain().await } => {}
        }
        close.cancel();
        self.leaving.cancel();
        let last_replies = timeout(
            if self.relay.open_requests() > 0 {
                LAST_ERRORS
            } else {
                FAREWELL
            },
            server,
        );
        let _ = tokio::join!(timeout(FAREWELL, uplinks), last_replies);
        Ok(())
    }

    /// One for each gateway that was given, and for each that those tell of.
    async fn keep_uplinks(&self) -> anyhow::Result<()> {
        let (mut links, uplink) = (self.links.subscribe(), |url| Uplink::new(self, url).run());
        let mut uplinks: FuturesUnordered<_> = links.borrow().urls().cloned().map(uplink).collect();
        loop {
            tokio::select! {
                ended = uplinks.next() => match ended {
                    Some(ended) => ended?,
                    None => return Ok(()),
                },
                _ = async { links.wait_for(Links::has_news).await.map(drop) } => {
                    self.links.send_modify(|links| uplinks.extend(links.add_named().into_iter().map(uplink)));
                }
            }
        }
    }

    async fn benchmark(self: &Arc<Self>, token: Secret) -> std::convert::Infallible {
        if let Some(run) = self.settings.benchmark {
            let _ = self
                .links
                .subscribe()
                .wait_for(Links::any_sees_it_ready)
                .await
                .map(drop);
            sleep(BENCHMARK_DELAY).await;
            let measuring = async {
                // An address of its own, since the sidecar's may need a certificate that does not name loopback.
                let (listener, close) = (
                    Listener::bind(([127, 0, 0, 1], 0).into(), "--benchmark")?,
                    CancellationToken::new(),
                );
                let (sidecar, _close_after) = (listener.local_url(), close.drop_guard_ref());
                tokio::spawn(listener.serve(routes::router(self.clone()), close.clone()));
                run(Bench {
                    sidecar,
                    token,
                    slots: self.relay.slots(),
                    stop: self.wanted_for_work.clone(),
                })
                .await
            };
            if let Err(error) = measuring.await {
                tracing::warn!("the benchmark failed: {error:#}");
            }
        }
        std::future::pending().await
    }

    async fn drain(&self) {
        tracing::info!(
            open = self.relay.open_requests(),
            "draining; a second signal stops at once"
        );
        self.relay.enter(Phase::Draining);
        let finish = async {
            let mut links = self.links.subscribe();
            let _ = timeout(
                LAST_TICKETS,
                links.wait_for(|links| !links.stance(None).may_send),
            )
            .await;
            self.relay.enter(Phase::Closed);
            self.relay.idle().await;
        };
        let mut links = self.links.subscribe();
        tokio::select! {
            finished = timeout(self.settings.drain_timeout, finish) => if finished.is_ok() { return },
            _ = links.wait_for(|links| links.stance(None).retired) => {}
        }
        if self.relay.open_requests() > 0 {
            tracing::warn!(
                open = self.relay.open_requests(),
                "the time to drain is up; cutting the requests that are left"
            );
        }
    }
}
