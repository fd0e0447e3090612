//! The demo's workers, and the provider through which the scaler starts more of them. Each worker
//! is a task in the demo's process, so none can outlive the demo.

use std::{collections::HashMap, net::Ipv4Addr, time::Duration};

use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::ENDPOINT_NAME;
use crate::{
    config::{ConnectionLimits, EngineSettings},
    http::server::Listener,
    protocol::{
        base_url::BaseUrl,
        ids::{LaunchId, WorkerId},
        secret::Secret,
    },
    provider::{LaunchList, LaunchSpec, ListedState, Provider, ProviderError, ProviderFuture},
    sidecar,
    sim::{self, Hardware},
};

/// How long an engine that the scaler has started pretends to load its model.
const LAUNCH_STARTUP: Duration = Duration::from_secs(1);

/// A simulated engine with a real sidecar.
pub struct SimulatedWorker {
    pub name: WorkerId,
    /// The engine's speed, as a multiple of [`Hardware::REFERENCE`]'s.
    pub speed: f64,
    /// Dollars per hour.
    pub price: f64,
    /// How long the engine pretends to load its model.
    pub startup: Duration,
    /// Whether the gateway passes clients' requests on to the worker, because they cannot reach it.
    pub relay: bool,
}

impl SimulatedWorker {
    /// Runs the engine and its sidecar until `stop` is cancelled or the future is dropped.
    pub async fn run(
        self,
        gateway: BaseUrl,
        join_token: Secret,
        stop: CancellationToken,
    ) -> anyhow::Result<()> {
        let engine_listener = Listener::bind((Ipv4Addr::LOCALHOST, 0).into(), "--listen")?;
        let sidecar_settings = sidecar::SidecarSettings {
            name: self.name,
            listen: (gateway.ip().unwrap_or(Ipv4Addr::LOCALHOST.into()), 0).into(),
            gateways: vec![gateway],
            peers: Vec::new(),
            endpoint: ENDPOINT_NAME.into(),
            join_token,
            advertise: None,
            tunnel: false,
            https_only: false,
            exit_without_gateway: None,
            relay: self.relay,
            price: self.price,
            tls: None,
            connections: ConnectionLimits::default(),
            static_token: None,
            cors_origins: Vec::new(),
            drain_timeout: Duration::ZERO,
            engine: EngineSettings::new(&engine_listener.local_url()),
            command: None,
            benchmark: None,
        };
        let hardware = Hardware {
            speed: self.speed,
            ..Hardware::REFERENCE
        };
        let engine_settings = sim::SimSettings {
            startup: self.startup,
            ..sim::SimSettings::new(hardware)
        };

        let engine_stop = CancellationToken::new();
        let _stop_engine_on_drop = engine_stop.drop_guard_ref();
        tokio::spawn(sim::run(
            engine_settings,
            engine_listener,
            engine_stop.clone(),
        ));
        sidecar::run(sidecar_settings, stop).await
    }
}

/// A provider that runs each launch (a worker that the scaler has ordered) as a [`SimulatedWorker`]
/// in a task.
#[derive(Default)]
pub struct TaskProvider {
    tasks: Mutex<HashMap<LaunchId, WorkerTask>>,
}

struct WorkerTask {
    stop: CancellationToken,
    handle: JoinHandle<anyhow::Result<()>>,
}

impl WorkerTask {
    fn listed_state(&self) -> ListedState {
        if self.handle.is_finished() {
            ListedState::Exited
        } else {
            ListedState::Running
        }
    }
}

impl Provider for TaskProvider {
    fn start<'a>(&'a self, spec: &'a LaunchSpec) -> ProviderFuture<'a, ()> {
        let worker = SimulatedWorker {
            name: spec.id.0.clone(),
            speed: spec.group.speed,
            price: spec.group.price,
            startup: LAUNCH_STARTUP,
            relay: spec.relay,
        };
        let stop = CancellationToken::new();
        let handle = tokio::spawn(worker.run(
            spec.gateway.clone(),
            spec.launch_token.clone(),
            stop.clone(),
        ));
        self.tasks
            .lock()
            .insert(spec.id.clone(), WorkerTask { stop, handle });
        Box::pin(async { Ok(()) })
    }

    fn suspend<'a>(&'a self, _: &'a LaunchId) -> ProviderFuture<'a, ()> {
        refuse_spares()
    }

    fn resume<'a>(&'a self, _: &'a LaunchId) -> ProviderFuture<'a, ()> {
        refuse_spares()
    }

    fn stop<'a>(&'a self, id: &'a LaunchId) -> ProviderFuture<'a, String> {
        let task = self.tasks.lock().remove(id);
        Box::pin(async {
            if let Some(task) = task {
                task.stop.cancel();
                let _ = task.handle.await;
            }
            // A simulated engine has no output to return.
            Ok(String::new())
        })
    }

    fn list(&self) -> ProviderFuture<'_, LaunchList> {
        let list = self
            .tasks
            .lock()
            .iter()
            .map(|(id, task)| (id.clone(), task.listed_state()))
            .collect();
        Box::pin(async { Ok(list) })
    }

    fn list_interval(&self) -> Duration {
        Duration::from_secs(1)
    }
}

/// Refuses to suspend or resume a worker. A suspended worker is called a spare.
fn refuse_spares<'a>() -> ProviderFuture<'a, ()> {
    Box::pin(async { Err(ProviderError::Refused("the demo keeps no spares".into())) })
}
