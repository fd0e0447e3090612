//! Starts a gateway: gets its ports, from a predecessor if there is one, and brings its store (the
//! database) up to date.
//!
//! A migration may lock older releases out of the store. So it comes only after every check that needs
//! no change has passed, and any gateway that has these ports has agreed to give way.

use std::sync::Arc;

use anyhow::Context;
use tokio_util::sync::CancellationToken;

use super::{
    autoscaler::ProviderFactory,
    background,
    handover::{HandoverSocket, InvitationCode, Predecessor, Sockets, tell_inviter_of_error},
    server::Server,
    setup,
};
use crate::{
    config::{Config, ConnectionLimits},
    http::{server::Listener, tls::Certificate},
    store::Store,
};

/// The most connections to the admin address, which serves only operators and Prometheus.
const MAX_ADMIN_CONNECTIONS: usize = 256;

impl Server {
    /// Starts a gateway on `store`, whose tables may be out of date. `invitation` is given if a
    /// running gateway has started this process to hand over to it. If `stop` is cancelled before a
    /// handover is complete, the handover is called off.
    pub async fn start(
        mut config: Config,
        store: Store,
        make_provider: ProviderFactory,
        invitation: Option<InvitationCode>,
        stop: &CancellationToken,
    ) -> anyhow::Result<Self> {
        let certificate = check_listener_settings(&config);
        let certificate = tell_inviter_of_error(invitation.as_ref(), certificate).await?;
        let database = config.database.clone();
        let unusable = || format!("cannot use {database} as the --state");
        let must_migrate = !store.is_up_to_date().await;
        let store_id = store.existing_id().await.with_context(unusable);
        let store_id = tell_inviter_of_error(invitation.as_ref(), store_id).await?;

        let (mut predecessor, mut sockets) =
            Predecessor::call(&config, invitation, store_id.as_deref(), must_migrate).await?;
        let (public, admin) = listeners(&config, certificate, &mut sockets)?;
        let handover_socket = match sockets.handover {
            Some(socket) => Ok(socket),
            None => HandoverSocket::bind(public.address),
        };
        if let Err(error) = &handover_socket
            && error.kind() != std::io::ErrorKind::Unsupported
        {
            tracing::warn!(
                "this gateway cannot hand over until it is restarted, since it cannot bind the \
                 Unix socket @usher/{}: {error}; `ss -xlp` shows which process has it",
                public.address
            );
        }

        let make_provider = Arc::new(make_provider);
        let provider_factory = || -> ProviderFactory {
            let make_provider = make_provider.clone();
            Box::new(move |config| make_provider(config))
        };
        if must_migrate && predecessor.exists() {
            store.rehearse_migration().await.with_context(unusable)?;
            // Building a gateway on an empty store finds the mistakes that lie in the config.
            let empty_store = Store::in_memory().await?;
            setup::build(
                config.clone(),
                empty_store,
                &public,
                provider_factory(),
                None,
            )
            .await?;
        }
        predecessor.wait_for_store().await?;
        if must_migrate {
            setup::claim_launches(&config, &store)
                .await
                .with_context(unusable)?;
            store.migrate().await.with_context(unusable)?;
        }

        predecessor.keep_engine_ids(&mut config);
        let parts = setup::build(
            config,
            store,
            &public,
            provider_factory(),
            predecessor.gateway_id(),
        )
        .await
        .with_context(unusable)?;
        let gateway = &parts.gateway;
        let background_tasks = background::start(gateway);
        predecessor.take_over(gateway, stop).await?;

        gateway.handover.set_address(match &handover_socket {
            Ok(_) => Ok(public.address),
            Err(error) => Err(format!("the gateway has no socket for handovers: {error}")),
        });
        Ok(Self {
            parts,
            background_tasks,
            public,
            admin,
            handover_socket: handover_socket.ok(),
        })
    }
}

/// Checks the config's addresses, and loads its certificate if it has one.
fn check_listener_settings(config: &Config) -> anyhow::Result<Option<Certificate>> {
    config.check_addresses().map_err(anyhow::Error::msg)?;
    let files = config.tls.as_ref();
    files.map(Certificate::from_watched_files).transpose()
}

/// Makes the public and the admin listener, from the predecessor's sockets where there are any.
fn listeners(
    config: &Config,
    certificate: Option<Certificate>,
    sockets: &mut Sockets,
) -> anyhow::Result<(Listener, Listener)> {
    let public = match sockets.public.take() {
        Some(socket) => Listener::adopt(socket)?,
        None => Listener::bind(config.listen, "--listen")?,
    };
    let admin = match sockets.admin.take() {
        Some(socket) => Listener::adopt(socket)?,
        None => Listener::bind(config.admin_listen, "--admin-listen")?,
    };
    let admin_limits = ConnectionLimits {
        max: MAX_ADMIN_CONNECTIONS,
        ..config.connections
    };
    // An admin address on loopback needs no TLS, and the certificate would not name it.
    let admin_certificate = certificate
        .clone()
        .filter(|_| !config.admin_listen.ip().is_loopback());
    Ok((
        public.with_limits(config.connections).with_tls(certificate),
        admin.with_limits(admin_limits).with_tls(admin_certificate),
    ))
}
