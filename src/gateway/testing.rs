//! Builds the gateway's components for their unit tests, with no listener, socket or store.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;

use super::{
    dispatch::{Dispatcher, TicketIssuer},
    endpoints::{Accounting, Endpoint, Endpoints},
    keys::{ApiKeys, SigningKeys, UsageMeter},
    workers::{Insertion, NewWorker, Registry, SidecarSession, WorkerHandle},
};
use crate::{
    config::{self, Config, KeyConfig, ProviderConfig},
    http::client::CallError,
    protocol::{
        control::Report,
        ids::WorkerId,
        secret::{Digest, Secret},
    },
    store::LaunchRecord,
    telemetry::metrics::Metrics,
    ticket::SigningSeed,
    transport::{InferenceRequest, Probe, Transport, Upstream},
};

/// Makes a config with these endpoints and one API key, named `app`.
pub fn config_with(endpoint_names: &[&str]) -> Config {
    Config {
        keys: vec![KeyConfig::unlimited("app".into(), Digest::of("secret"))],
        endpoints: endpoint_names
            .iter()
            .map(|&name| config::EndpointConfig::new(name.into()))
            .collect(),
        ..Config::default()
    }
}

/// Makes the record of a launch (a worker that the scaler has ordered) for the endpoint `chat`. Its
/// worker joins with `token`.
pub fn launch_record(token: &str) -> LaunchRecord {
    LaunchRecord {
        id: "launch-1".parse().unwrap(),
        endpoint: "chat".into(),
        provider: ProviderConfig::Process,
        revision: String::new(),
        token_digest: Digest::of(token),
        price: 1.0,
        gpus: Vec::new(),
    }
}

/// The components that the others are built on. The methods work on the endpoint `chat`.
pub struct Components {
    pub api_keys: Arc<ApiKeys>,
    pub signing_keys: Arc<SigningKeys>,
    pub endpoints: Arc<Endpoints>,
    pub registry: Arc<Registry>,
}

impl Components {
    pub fn new(config: Config) -> Self {
        let seed = SigningSeed {
            seed: [1; 32],
            signs_from: 0,
        };
        let signing_keys = SigningKeys::new(&[seed]).unwrap();
        signing_keys.refresh_trusted(&config);
        let api_keys = Arc::new(ApiKeys::default());
        let accounting = Accounting {
            gateway_id: "gateway".into(),
            usage: Arc::new(UsageMeter::new("gateway".into(), api_keys.budgets.clone())),
            api_keys,
            requests: Arc::default(),
        };
        let metrics = Arc::new(Metrics::new().unwrap());
        Self {
            api_keys: accounting.api_keys.clone(),
            signing_keys: Arc::new(signing_keys),
            endpoints: Arc::new(Endpoints::new(config, accounting, metrics)),
            registry: Arc::default(),
        }
    }

    pub fn dispatcher(&self) -> Dispatcher {
        let tickets = TicketIssuer::new(
            "http://gateway.invalid".parse().unwrap(),
            self.signing_keys.clone(),
            self.registry.clone(),
        );
        Dispatcher::new(
            "gateway".into(),
            tickets,
            self.api_keys.clone(),
            self.endpoints.clone(),
            self.registry.clone(),
            Arc::default(),
            None,
        )
    }

    pub fn endpoint(&self) -> Arc<Endpoint> {
        self.endpoints.get("chat").unwrap()
    }

    pub fn key(&self) -> Arc<KeyConfig> {
        self.api_keys.active_key("app").unwrap()
    }

    /// Lists the ids of the workers in the pool, in order.
    pub fn worker_ids(&self) -> Vec<String> {
        let workers = self.endpoint().status().workers;
        workers.iter().map(|worker| worker.id.to_string()).collect()
    }

    /// Makes the handle of a sidecar on which every call fails. All such sidecars have one URL.
    pub fn sidecar_handle(&self, id: &str) -> WorkerHandle {
        let worker = NewWorker {
            id: WorkerId::sanitized(id),
            url: "http://192.0.2.1:9001".parse().unwrap(),
            price: 0.0,
            launch: None,
            endpoint: self.endpoint(),
            removed: self.registry.removal_token(),
        };
        let report_secret = Secret::from_random("", Default::default());
        let listen = "0.0.0.0:9001".parse().unwrap();
        let session = SidecarSession::new(&worker.id, Digest::of(id), report_secret, listen, &[]);
        let relayed = false;
        WorkerHandle::sidecar(worker, Arc::new(UnreachableTransport), session, relayed)
    }

    pub fn add(&self, worker: WorkerHandle) -> Arc<WorkerHandle> {
        match self.registry.add(worker, usize::MAX).unwrap() {
            Insertion::Added(worker) => worker,
            Insertion::IdTaken(worker) => panic!("{} was added twice", worker.spec.id),
        }
    }

    /// Adds a sidecar that the pool takes to be ready and idle.
    pub fn add_ready_sidecar(&self, id: &str) -> Arc<WorkerHandle> {
        let worker = self.add(self.sidecar_handle(id));
        let report_number = 1;
        let engine_info = None;
        let max_waiting = 0;
        let no_requests = Default::default();
        let report = Report::new(report_number, engine_info, max_waiting, no_requests);
        worker.endpoint.record_reachability(&worker.spec.id, Ok(()));
        worker.endpoint.apply_report(&worker.spec, &report).unwrap();
        worker
    }
}

/// A transport on which every call fails at once, without touching the network.
struct UnreachableTransport;

impl Transport for UnreachableTransport {
    fn send<'a>(&'a self, _: InferenceRequest<'a>) -> BoxFuture<'a, Result<Upstream, CallError>> {
        Box::pin(async { Err(CallError::Unreachable("connection refused".into())) })
    }

    fn probe<'a>(&'a self, _: Probe<'a>) -> BoxFuture<'a, Result<Bytes, CallError>> {
        Box::pin(async { Err(CallError::Unreachable("connection refused".into())) })
    }
}
