//! The demo's workers. They are tasks, so nothing of them can outlive it.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use super::DEMO;
use crate::{
    config::{ConnectionLimits, EngineSettings},
    http::server::Listener,
    protocol::{
        base_url::BaseUrl,
        ids::{LaunchId, WorkerId},
        secret::Secret,
    },
    provider::{Answer, CallFailure, LaunchSpec, List, Presence, Provider},
    sidecar,
    sim::{self, Hardware},
};

/// How long a launched engine pretends to load its model.
const STARTUP: Duration = Duration::from_secs(1);

pub struct Simulated {
    pub name: WorkerId,
    pub speed: f64,
    pub price: f64,
    pub startup: Duration,
    pub relay: bool,
}

impl Simulated {
    /// An engine and its sidecar.
    pub async fn run(
        self,
        gateway: BaseUrl,
        join_token: Secret,
        stop: CancellationToken,
    ) -> anyhow::Result<()> {
        let Self {
            name,
            speed,
            price,
            startup,
            relay,
        } = self;
        let listener = Listener::bind(([127, 0, 0, 1], 0).into(), "--listen")?;
        let sidecar = sidecar::Settings {
            listen: (gateway.ip().unwrap_or([127, 0, 0, 1].into()), 0).into(),
            gateways: vec![gateway],
            peers: Vec::new(),
            endpoint: DEMO.into(),
            advertise: None,
            tls: None,
            connections: ConnectionLimits::default(),
            static_token: None,
            cors_origins: Vec::new(),
            drain_timeout: Duration::ZERO,
            engine: EngineSettings::at(&listener.local_url()),
            command: None,
            benchmark: None,
            name,
            join_token,
            relay,
            price,
        };
        let engine = sim::Settings {
            startup,
            ..sim::Settings::of(Hardware {
                speed,
                ..Hardware::REFERENCE
            })
        };
        let engine_stop = CancellationToken::new();
        let _stop_engine = engine_stop.drop_guard_ref();
        tokio::spawn(sim::run(engine, listener, engine_stop.clone()));
        sidecar::run(sidecar, stop).await
    }
}

type Task = (CancellationToken, JoinHandle<anyhow::Result<()>>);

#[derive(Default)]
pub struct Tasks(Mutex<HashMap<LaunchId, Task>>);

impl Provider for Tasks {
    fn start<'a>(
        &'a self,
        LaunchSpec {
            id,
            group,
            gateway,
            credential,
            relay,
            ..
        }: &'a LaunchSpec,
    ) -> Answer<'a, ()> {
        let worker = Simulated {
            name: id.0.clone(),
            speed: group.speed,
            price: group.price,
            startup: STARTUP,
            relay: *relay,
        };
        let stop = CancellationToken::new();
        let task = tokio::spawn(worker.run(gateway.clone(), credential.clone(), stop.clone()));
        self.0.lock().insert(id.clone(), (stop, task));
        Box::pin(async { Ok(()) })
    }

    fn suspend<'a>(&'a self, _: &'a LaunchId) -> Answer<'a, ()> {
        Box::pin(async { Err(CallFailure::Refused("the demo keeps no spares".into())) })
    }

    fn resume<'a>(&'a self, id: &'a LaunchId) -> Answer<'a, ()> {
        self.suspend(id)
    }

    fn stop<'a>(&'a self, id: &'a LaunchId) -> Answer<'a, String> {
        let task = self.0.lock().remove(id);
        Box::pin(async {
            if let Some((stop, task)) = task {
                stop.cancel();
                let _ = task.await;
            }
            Ok(String::new())
        })
    }

    fn list(&self) -> Answer<'_, List> {
        let presence = |(_, task): &Task| {
            if task.is_finished() {
                Presence::Exited
            } else {
                Presence::Running
            }
        };
        let list = self
            .0
            .lock()
            .iter()
            .map(|(id, task)| (id.clone(), presence(task)))
            .collect();
        Box::pin(async { Ok(list) })
    }

    fn list_interval(&self) -> Duration {
        Duration::from_secs(1)
    }
}
