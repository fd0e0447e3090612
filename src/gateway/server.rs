//! A gateway's start and its end.

use std::{
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use anyhow::{Context, bail};
use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout_at};
use tokio_util::sync::CancellationToken;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    Accounts, Authority, Cluster, Directory, Gateway, Signing, TICK, Vast, admin,
    bare::BareWorkers,
    fleet::{Fleets, Providers, Roll},
    public,
};
use crate::{
    config::{Config, ConnectionLimits},
    http::{client::guarded_client, cors, server::Listener, tls::Certificate},
    protocol::base_url::BaseUrl,
    store::Store,
    telemetry::metrics::{Metrics, NO_ENDPOINT},
    ticket::ForwardClock,
};

const ADMIN_CONNECTIONS: usize = 256;

/// A gateway that has its ports and its state, and is ready to run.
pub struct Server {
    gateway: Arc<Gateway>,
    public: Listener,
    admin: Listener,
    fleets: Fleets,
}

impl Server {
    pub async fn bind(config: Config, store: Store, providers: Providers) -> anyhow::Result<Self> {
        config.check_addresses().map_err(anyhow::Error::msg)?;
        let (certificate, limits) = (
            config
                .tls
                .as_ref()
                .map(Certificate::following)
                .transpose()?,
            config.connections,
        );
        let admin_certificate = certificate
            .clone()
            .filter(|_| !config.admin_listen.ip().is_loopback());
        let public = Listener::bind(config.listen, "--listen")?
            .within(limits)
            .with_tls(certificate);
        let admin =
            Listener::bind(config.admin_listen, "--admin-listen")?.with_tls(admin_certificate);
        let admin = admin.within(ConnectionLimits {
            max: ADMIN_CONNECTIONS,
            ..limits
        });

        let unusable = format!("cannot use {} as the --state", config.state);
        let loading = async {
            let gateway = Arc::new(Gateway::load(config, store, &public).await?);
            gateway.take_control().await?;
            anyhow::Ok((
                Fleets::new(&gateway, providers, public.address).await?,
                gateway,
            ))
        };
        let (fleets, gateway) = loading.await.context(unusable)?;
        Ok(Self {
            gateway,
            public,
            admin,
            fleets,
        })
    }

    pub fn url(&self) -> BaseUrl {
        self.public
            .local_url()
            .over_tls(self.public.certificate.is_some())
    }

    pub fn admin_url(&self) -> BaseUrl {
        self.admin
            .local_url()
            .over_tls(self.admin.certificate.is_some())
    }

    pub fn gateway(&self) -> Arc<Gateway> {
        self.gateway.clone()
    }

    /// Serves until `stop`, and then until relayed requests have finished or `drain_timeout` is up.
    pub async fn run(self, stop: CancellationToken) {
        let Self {
            gateway,
            public,
            admin,
            fleets,
        } = self;
        let bare_workers = BareWorkers::start(gateway.clone());
        tracing::info!(listen = %public.address, admin = %admin.address, id = &*gateway.id, "the gateway is up");
        let close = CancellationToken::new();
        let stopping = async {
            stop.cancelled().await;
            tracing::info!("stopping once proxied and relayed requests have finished");
            gateway.stopping.store(true, Ordering::Relaxed);
            tokio::time::Instant::now() + gateway.directory().config.drain_timeout
        };
        let overdue = async {
            // Launched workers report to the public address until they have drained.
            let (deadline, ()) =
                tokio::join!(stopping, gateway.in_cluster(fleets.run(stop.clone())));
            let last_tickets = async {
                gateway.relay_tickets_spent().await;
                close.cancel();
                std::future::pending::<()>().await;
            };
            let _ = timeout_at(
                deadline.max(tokio::time::Instant::now() + TICK),
                last_tickets,
            )
            .await;
        };
        // Metrics stay up while streams drain.
        let admin_stop = CancellationToken::new();
        let _stop_admin = admin_stop.drop_guard_ref();
        tokio::spawn(admin.serve(admin::router(gateway.clone()), admin_stop.clone()));
        let _stop_watchers = gateway.members.all_gone.drop_guard_ref();
        let chores = gateway.start_chores(bare_workers);
        let router = cors::allow(
            &gateway.directory().config.cors_origins,
            public::router(gateway.clone()),
        );
        tokio::select! {
            () = public.serve(router, close.clone()) => {}
            () = overdue => tracing::warn!("drain_timeout is up; cutting the requests that are left"),
        }
        // The last reports of bare engines are a few milliseconds behind their last tokens.
        sleep(TICK / 2).await;
        drop(chores);
        if let Err(error) = gateway.save_usage().await {
            tracing::warn!("the latest usage is lost: {error:#}");
        }
        gateway.store.close().await;
    }
}

impl Gateway {
    async fn load(config: Config, store: Store, public: &Listener) -> anyhow::Result<Self> {
        let place = format!(
            "{:?} {} {:?}",
            nix::unistd::gethostname(),
            public.address,
            config.advertise
        );
        let id: Arc<str> = format!("usher-{:012x}", xxh3_64(place.as_bytes()) >> 16).into();
        let (metrics, accounts, authority) = (
            Metrics::new()?,
            Arc::new(Accounts::default()),
            Authority::load(&store).await?,
        );
        accounts.set_configured(&config.keys);
        let own_url = (!public.address.ip().is_unspecified())
            .then(|| public.local_url().over_tls(config.tls.is_some()));
        let gateway = Self {
            http: crate::transport::Connector::new(guarded_client(
                &config.worker_networks,
                authority.pem.as_bytes(),
            )?),
            unrouted: metrics.doors(NO_ENDPOINT),
            boot: rand::random(),
            local_url: public.local_url(),
            cluster: Cluster::new(config.advertise.clone().or(own_url), store.owner().await?),
            signing: Signing::new(&store.signing_seeds().await?)?,
            clock: ForwardClock::unset(Instant::now()),
            roll: Mutex::new(Roll::of(&store.intents().await?)),
            vast: Vast::load(&store, &config).await?,
            directory: ArcSwap::from_pointee(Directory::new(
                config, None, &id, &accounts, &metrics,
            )),
            crowd: public.crowd(),
            reload_error: Default::default(),
            troubles: Default::default(),
            members: Default::default(),
            pace: Default::default(),
            briefing: Default::default(),
            tickets: Default::default(),
            stopping: Default::default(),
            id,
            store,
            authority,
            accounts,
            metrics,
        };
        gateway.read_keys().await?;
        gateway.turn_keys();
        Ok(gateway)
    }

    /// Of a state that is not shared, if there are workers to start or some are left over.
    async fn take_control(&self) -> anyhow::Result<()> {
        let has_groups = self.directory().config.has_groups();
        if self.store.is_shared() || !has_groups && self.roll.lock().is_empty() {
            return Ok(());
        }
        // A gateway that has just been killed may hold the lock for a moment more.
        for _ in 0..20 {
            if self.try_to_control()? {
                return Ok(());
            }
            sleep(Duration::from_millis(50)).await;
        }
        if has_groups {
            bail!(
                "another usher is starting and stopping its workers; stop that one, or give this one a state of its own"
            );
        }
        Ok(())
    }

    /// Returns once no ticket that points at this gateway reserves a slot any more.
    async fn relay_tickets_spent(&self) {
        while self
            .status()
            .endpoints
            .iter()
            .flat_map(|e| &e.workers)
            .any(|worker| worker.relayed && worker.reserved > 0)
        {
            sleep(TICK).await;
        }
    }
}
