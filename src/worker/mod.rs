//! The sidecar: stands in front of one engine, lets tickets in, and keeps its gateways informed.

mod routes;
mod supervisor;
mod uplink;

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::{BoxFuture, try_join_all};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

pub use self::supervisor::{EngineCommand, TETHER, tether};
use self::uplink::{Link, Uplink};
use crate::{
    config::{EngineSettings, Origin},
    net::{client::client, cors, server::Listener},
    relay::{Door, Phase, Relay},
    ticket::{ForwardClock, KeySet, TicketVerifier},
    wire::{base_url::BaseUrl, control::Terms, ids::WorkerId, secret::Secret},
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
    pub endpoint: Arc<str>,
    pub join_token: Secret,
    pub listen: SocketAddr,
    pub advertise: Option<BaseUrl>,
    pub relay: bool,
    pub price: f64,
    pub static_token: Option<Secret>,
    pub cors_origins: Vec<Origin>,
    pub drain_timeout: Duration,
    pub engine: EngineSettings,
    pub command: Option<EngineCommand>,
    pub benchmark: Option<Benchmark>,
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
    relay: Arc<Relay>,
    door: Door,
    clock: Mutex<ForwardClock>,
    /// One for each gateway, in the order of the settings.
    links: watch::Sender<Vec<Link>>,
    http: reqwest::Client,
    /// Cancelled by the first real request, which ends the benchmark.
    wanted_for_work: CancellationToken,
    /// Its engine has ended, and is not to be started again.
    bereft: CancellationToken,
}

/// Serves until `stop`, then drains, leaves the pool and stops the engine if it started it.
pub async fn run(mut settings: Settings, stop: CancellationToken) -> anyhow::Result<()> {
    let listener = Listener::bind(settings.listen, "--listen")?;
    settings.listen = listener.address;
    let (id, http) = (settings.name.with_suffix(rand::random()), client()?);
    tracing::info!(listen = %listener.address, worker = %id, "the sidecar is up");
    let (own_url, token) = (listener.local_url(), Secret::from_random("", rand::random()));
    let sidecar = Arc::new(Sidecar {
        relay: Relay::new(http.clone(), settings.engine.clone(), settings.endpoint.clone(), Terms::default()),
        door: Door {
            verifier: TicketVerifier::new(id.as_str(), &KeySet::default()),
            static_token: settings.static_token.as_ref().map(Secret::digest),
            benchmark_token: settings.benchmark.map(|_| token.digest()),
        },
        claim: Secret::from_random("", rand::random()),
        clock: Mutex::new(ForwardClock::unset(Instant::now())),
        links: watch::Sender::new(vec![Link::default(); settings.gateways.len()]),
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
        never = sidecar.benchmark(own_url, token) => match never {},
        }
    };
    let supervising = async {
        let Some(command) = &sidecar.settings.command else { return Ok(()) };
        command.supervise(&sidecar.relay, &finished).await.inspect_err(|_| sidecar.bereft.cancel())
    };
    let (served, supervised) = tokio::join!(serving, supervising);
    supervised.and(served)
}

impl Sidecar {
    async fn serve(self: &Arc<Self>, listener: Listener, stop: &CancellationToken) -> anyhow::Result<()> {
        let close = CancellationToken::new();
        let _close_on_any_return = close.drop_guard_ref();
        let router = cors::allow(&self.settings.cors_origins, routes::router(self.clone()));
        let server = tokio::spawn(listener.serve(router, close.clone()));
        let mut uplinks: Vec<_> = (0..self.settings.gateways.len()).map(|index| Uplink::new(self, index)).collect();
        tokio::select! {
                    refused = try_join_all(uplinks.iter_mut().map(Uplink::keep_up)) => drop(refused?),
                    () = self.relay.monitor() => {}
        () = self.bereft.cancelled() => {}
                    () = async { stop.cancelled().await; self.drain().await } => {}
                }
        close.cancel();
        let farewells = futures_util::future::join_all(uplinks.iter_mut().map(Uplink::leave));
        let last_replies = timeout(if self.relay.open_requests() > 0 { LAST_ERRORS } else { FAREWELL }, server);
        let _ = tokio::join!(timeout(FAREWELL, farewells), last_replies);
        Ok(())
    }

    async fn benchmark(&self, sidecar: BaseUrl, token: Secret) -> std::convert::Infallible {
        if let Some(run) = self.settings.benchmark {
            let _ = self.links.subscribe().wait_for(|links| links.iter().any(Link::sees_it_ready)).await.map(drop);
            sleep(BENCHMARK_DELAY).await;
            let bench = Bench { sidecar, token, slots: self.relay.slots(), stop: self.wanted_for_work.clone() };
            if let Err(error) = run(bench).await {
                tracing::warn!("the benchmark failed: {error:#}");
            }
        }
        std::future::pending().await
    }

    async fn drain(&self) {
        tracing::info!(open = self.relay.open_requests(), "draining; a second signal stops at once");
        self.relay.enter(Phase::Draining);
        let finish = async {
            let mut links = self.links.subscribe();
            let _ = timeout(LAST_TICKETS, links.wait_for(|links| !links.iter().any(Link::may_send_tickets))).await;
            self.relay.enter(Phase::Closed);
            self.relay.idle().await;
        };
        let mut links = self.links.subscribe();
        tokio::select! {
        finished = timeout(self.settings.drain_timeout, finish) => if finished.is_ok() { return },
        _ = links.wait_for(|links| links.iter().any(|link| link.has_retired_it)) => {}
        }
        if self.relay.open_requests() > 0 {
            tracing::warn!(
                open = self.relay.open_requests(),
                "the time to drain is up; cutting the requests that are left"
            );
        }
    }
}
