//! Builds a gateway's components from its config and its store (the database), each after those
//! that it needs.

use std::sync::Arc;

use anyhow::ensure;
use tokio::sync::broadcast;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    Gateway,
    autoscaler::{self, Autoscaler, GatewayAddress, ProviderFactory},
    cluster::{Cluster, Heartbeats, wait_for_right_to_launch},
    dispatch::{Dispatcher, TicketIssuer},
    endpoints::{Accounting, Endpoints},
    handover::HandoverState,
    keys::{ApiKeys, KeyLoader, MAX_MARKS, SigningKeys, SpendReader, UsageMeter},
    requests::RequestLog,
    store_errors::StoreErrors,
    vast::{self, Vast, VastKeys},
    workers::{
        Authority, JoinCommands, LaunchTokens, MAX_RELAYED_REPORTS, Registry, ReportThrottle,
        SidecarConfigs, Sidecars,
    },
};
use crate::{
    config::Config,
    http::{client::guarded_client, server::Listener},
    protocol::base_url::BaseUrl,
    store::Store,
    telemetry::metrics::Metrics,
    transport::Connector,
};

/// A gateway with the components that run as tasks of their own. None of them has been started.
pub struct Parts {
    pub gateway: Arc<Gateway>,
    pub heartbeats: Heartbeats,
    pub autoscaler: Autoscaler,
    /// The store's random id.
    pub store_id: Arc<str>,
}

/// Builds all components for a gateway that listens on `public`. This fails if the config has
/// groups (kinds of worker to start) and another gateway has locked the store's file. A successor
/// keeps its predecessor's id, which is `inherited_id`.
pub async fn build(
    config: Config,
    store: Store,
    public: &Listener,
    make_provider: ProviderFactory,
    inherited_id: Option<Arc<str>>,
) -> anyhow::Result<Parts> {
    let own_url = url_for_workers(&config, public);
    let store_id = store.store_id().await?;
    let id = inherited_id.unwrap_or_else(|| gateway_id(&config, public));
    let gateway = build_gateway(id, config, store.clone(), &store_id, public).await?;
    let launch_tokens = &gateway.sidecars.launch_tokens;

    let config = &gateway.endpoints.snapshot().config;
    claim_launches(config, &store).await?;
    // A gateway without groups can serve while another one looks after the launched workers.
    if config.has_groups()
        || (!launch_tokens.is_empty() && wait_for_right_to_launch(&store).await?)
    {
        gateway.cluster.lead_by_file_lock();
    }

    let heartbeats = Heartbeats {
        gateway_id: gateway.id.clone(),
        own_url,
        cluster: gateway.cluster.clone(),
        endpoints: gateway.endpoints.clone(),
        launch_tokens: launch_tokens.clone(),
        sidecar_configs: gateway.sidecars.configs.clone(),
        store: store.clone(),
        store_errors: gateway.store_errors.clone(),
    };
    let address = GatewayAddress {
        listen: public.address,
        local_url: public.local_url(),
        is_store_shared: store.is_shared(),
    };
    let context = autoscaler::ControllerContext {
        endpoints: gateway.endpoints.clone(),
        cluster: gateway.cluster.clone(),
        launch_tokens: launch_tokens.clone(),
        store,
        store_id: store_id.clone(),
        make_provider,
    };
    Ok(Parts {
        autoscaler: Autoscaler::new(context, address, gateway.store_errors.clone()).await?,
        gateway: Arc::new(gateway),
        heartbeats,
        store_id: store_id.into(),
    })
}

/// Takes the right to start and stop workers if the config has groups, or fails.
pub async fn claim_launches(config: &Config, store: &Store) -> anyhow::Result<()> {
    ensure!(
        !config.has_groups() || wait_for_right_to_launch(store).await?,
        "another usher is starting and stopping its workers; stop that one, or give this one a \
         state of its own"
    );
    Ok(())
}

async fn build_gateway(
    id: Arc<str>,
    config: Config,
    store: Store,
    store_id: &str,
    public: &Listener,
) -> anyhow::Result<Gateway> {
    let metrics = Arc::new(Metrics::new()?);
    let body_memory = public.connection_stats().body_memory;
    body_memory.set_limit(config.max_body_memory);

    let api_keys = Arc::new(ApiKeys::default());
    let usage = Arc::new(UsageMeter::new(id.clone(), api_keys.budgets.clone()));
    let billing_marks = store.billing_marks(&id, MAX_MARKS).await?;
    usage.marks().merge_saved(billing_marks);
    let signing_keys = Arc::new(SigningKeys::new(&store.signing_seeds().await?)?);
    let key_loader = KeyLoader::new(api_keys.clone(), signing_keys.clone());
    key_loader.load_if_changed(&store).await?;
    signing_keys.refresh_trusted(&config);

    let requests = Arc::new(RequestLog::default());
    let accounting = Accounting {
        gateway_id: id.clone(),
        api_keys: api_keys.clone(),
        usage: usage.clone(),
        requests: requests.clone(),
    };
    let endpoints = Arc::new(Endpoints::new(config, accounting, metrics.clone()));
    let config = &endpoints.snapshot().config;

    // A budget has to hold from the first request on. Without any, the start does not wait for this.
    let has_budgets = api_keys.budgets.book().has_budgets();
    if has_budgets {
        let is_saved = false;
        let mut reader = SpendReader::new(usage.process_id);
        reader.update(&api_keys.budgets, &store, is_saved).await?;
    }

    let registry = Arc::new(Registry::default());
    registry.sync_drain_marks(&store).await?;
    let authority = Authority::load(&store).await?;
    let client = guarded_client(&config.worker_networks, authority.pem.as_bytes())?;
    let url_among_peers = url_for_workers(config, public).filter(|_| store.is_shared());
    let sidecars = Sidecars {
        gateway_id: id.clone(),
        is_store_shared: store.is_shared(),
        registry: registry.clone(),
        launch_tokens: Arc::new(LaunchTokens::new(
            registry.clone(),
            &store.launches().await?,
        )),
        signing_keys: signing_keys.clone(),
        configs: Arc::new(SidecarConfigs::new(
            store_id,
            signing_keys.clone(),
            url_among_peers,
        )),
        throttle: Arc::new(ReportThrottle::default()),
        authority,
        connector: Connector::new(client),
        applied_reports: broadcast::Sender::new(MAX_RELAYED_REPORTS),
    };

    let dispatcher = Arc::new(Dispatcher::new(
        id.clone(),
        TicketIssuer::new(public.local_url(), signing_keys.clone(), registry.clone()),
        api_keys.clone(),
        endpoints.clone(),
        registry.clone(),
        sidecars.throttle.clone(),
        Some(store.clone()),
    ));
    let vast_context = vast::VastContext {
        api_keys: api_keys.clone(),
        endpoints: endpoints.clone(),
        registry: registry.clone(),
        launch_tokens: sidecars.launch_tokens.clone(),
        dispatcher: dispatcher.clone(),
        connector: sidecars.connector.clone(),
    };
    let vast = Vast::new(vast_context, VastKeys::load(&store, config).await?);

    Ok(Gateway {
        id,
        api_keys,
        signing_keys,
        key_loader,
        usage,
        requests,
        early_refusals: Default::default(),
        endpoints,
        registry,
        sidecars,
        join_commands: JoinCommands::new(public.address, config.tls.is_some()),
        cluster: Arc::new(Cluster::new(store.is_shared())),
        dispatcher,
        vast: Arc::new(vast),
        handover: HandoverState::default(),
        store,
        store_errors: Arc::new(StoreErrors::default()),
        unknown_endpoint_counters: metrics.unknown_endpoint_outcomes(),
        metrics,
        connections: public.connection_stats(),
    })
}

/// Derives the gateway's id from its host name and addresses. After a restart that keeps those, it
/// therefore still charges the requests whose tickets it issued before.
fn gateway_id(config: &Config, public: &Listener) -> Arc<str> {
    let hostname = nix::unistd::gethostname();
    let location = format!("{hostname:?} {} {:?}", public.address, config.advertise);
    format!("usher-{:012x}", xxh3_64(location.as_bytes()) >> 16).into()
}

/// Returns the URL at which workers reach this gateway, unless it listens on every address and
/// advertises none.
fn url_for_workers(config: &Config, public: &Listener) -> Option<BaseUrl> {
    if config.advertise.is_some() || public.address.ip().is_unspecified() {
        return config.advertise.clone();
    }
    Some(public.local_url().with_tls_if(config.tls.is_some()))
}
