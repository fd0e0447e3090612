//! Starts a gateway on its public and its admin address, and stops it after its open requests have
//! had time to finish.

use std::sync::Arc;

use anyhow::Context;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::sync::CancellationToken;

use super::{
    Gateway, admin, api,
    autoscaler::ProviderFactory,
    background,
    setup::{self, Parts},
};
use crate::{
    config::{Config, ConnectionLimits},
    http::{cors, server::Listener, tls::Certificate},
    protocol::base_url::BaseUrl,
    routing::TICK,
    store::Store,
};

/// The most connections to the admin address, which serves only operators and Prometheus.
const MAX_ADMIN_CONNECTIONS: usize = 256;

/// A gateway that has bound its ports and loaded its store (the database), and is ready to run.
pub struct Server {
    parts: Parts,
    public: Listener,
    admin: Listener,
}

impl Server {
    pub async fn bind(
        config: Config,
        store: Store,
        make_provider: ProviderFactory,
    ) -> anyhow::Result<Self> {
        config.check_addresses().map_err(anyhow::Error::msg)?;
        let certificate = config
            .tls
            .as_ref()
            .map(Certificate::from_watched_files)
            .transpose()?;
        let public = Listener::bind(config.listen, "--listen")?
            .with_limits(config.connections)
            .with_tls(certificate.clone());

        // An admin address on loopback needs no TLS, and the certificate would not name it.
        let admin_certificate = certificate.filter(|_| !config.admin_listen.ip().is_loopback());
        let admin = Listener::bind(config.admin_listen, "--admin-listen")?
            .with_limits(ConnectionLimits {
                max: MAX_ADMIN_CONNECTIONS,
                ..config.connections
            })
            .with_tls(admin_certificate);

        let failure = format!("cannot use {} as the --state", config.database);
        let parts = setup::build(config, store, &public, make_provider)
            .await
            .context(failure)?;
        Ok(Self {
            parts,
            public,
            admin,
        })
    }

    /// Returns the URL of the public address on this machine.
    pub fn url(&self) -> BaseUrl {
        self.public
            .local_url()
            .with_tls_if(self.public.certificate.is_some())
    }

    /// Returns the URL of the admin address on this machine.
    pub fn admin_url(&self) -> BaseUrl {
        self.admin
            .local_url()
            .with_tls_if(self.admin.certificate.is_some())
    }

    pub fn gateway(&self) -> Arc<Gateway> {
        self.parts.gateway.clone()
    }

    /// Serves until `stop` is cancelled, and then shuts down in these steps:
    ///
    /// 1. New calls to `/route/` and the proxy are refused, and the autoscaler hands the workers
    ///    that it launched to another gateway. If there is none, it stops them, unless
    ///    `stop_on_exit` is off.
    /// 2. Clients get the time to use the tickets that lead to this gateway's relay
    ///    (`/w/WORKER/…`).
    /// 3. The public address closes, and its open requests finish.
    /// 4. The last usage is saved.
    ///
    /// Steps 2 and 3 are cut short when `drain_timeout` has passed since `stop`.
    pub async fn run(self, stop: CancellationToken) {
        let Self {
            parts,
            public,
            admin,
        } = self;
        let Parts {
            gateway,
            heartbeats,
            autoscaler,
        } = parts;
        let _worker_tasks = gateway.registry.stop_tasks_on_drop();
        let background_tasks = background::start(&gateway);
        tracing::info!(
            listen = %public.address,
            admin = %admin.address,
            id = &*gateway.id,
            "the gateway is up"
        );

        // The admin address stays up until the end, so that metrics show the requests that drain.
        let close_admin = CancellationToken::new();
        let _admin_guard = close_admin.drop_guard_ref();
        tokio::spawn(admin.serve(admin::router(gateway.clone()), close_admin.clone()));

        let close_public = CancellationToken::new();
        let shutdown_overdue = async {
            // Launched workers report to the public address until they have drained, so it closes
            // only after the autoscaler has ended.
            let scaling = heartbeats.run_during(autoscaler.run(stop.clone()), &stop);
            let (deadline, ()) = tokio::join!(begin_shutdown(&gateway, &stop), scaling);
            let close_and_wait = async {
                wait_for_relay_tickets(&gateway).await;
                close_public.cancel();
                std::future::pending::<()>().await;
            };
            // Even if the deadline has passed, an idle listener gets a moment to close in good
            // order.
            let _ = timeout_at(deadline.max(Instant::now() + TICK), close_and_wait).await;
        };
        let router = api::router(gateway.clone());
        let router = cors::allow(&gateway.endpoints.snapshot().config.cors_origins, router);
        tokio::select! {
            () = public.serve(router, close_public.clone()) => {}
            () = shutdown_overdue => {
                tracing::warn!("drain_timeout is up; cutting the requests that are left");
            }
        }

        // The last reports of engines without a sidecar come a few milliseconds after their last
        // tokens.
        sleep(TICK / 2).await;
        drop(background_tasks);
        if let Err(error) = gateway.usage.save(&gateway.store).await {
            tracing::warn!("the latest usage is lost: {error:#}");
        }
        gateway.store.close().await;
    }
}

/// Waits for `stop`, refuses new requests from then on, and returns the deadline for the open ones.
async fn begin_shutdown(gateway: &Gateway, stop: &CancellationToken) -> Instant {
    stop.cancelled().await;
    tracing::info!("stopping once proxied and relayed requests have finished");
    gateway.dispatcher.stop();
    Instant::now() + gateway.endpoints.snapshot().config.drain_timeout
}

/// Waits until every ticket that leads to this gateway's relay has been used or has lapsed.
async fn wait_for_relay_tickets(gateway: &Gateway) {
    loop {
        let status = gateway.status();
        let mut workers = status
            .endpoints
            .iter()
            .flat_map(|endpoint| &endpoint.workers);
        if !workers.any(|worker| worker.relayed && worker.reserved > 0) {
            return;
        }
        sleep(TICK).await;
    }
}
