//! The Docker provider: runs each worker as two containers on one network, the engine and its
//! sidecar.
//!
//! A *launch* is one worker that the scaler has ordered, and its *group* is the kind of worker,
//! whose `template` in the config says how to run it.

mod containers;
mod daemon;

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    time::Duration,
};

use reqwest::Client;
use serde_json::Value;

use self::{
    containers::{
        ContainerNames, HOST_PORT_LABEL, LAUNCH_LABEL, engine_container, sidecar_container,
    },
    daemon::{Container, DockerDaemon, is_not_found, socket_client},
};
use super::{
    LaunchList, ListedState, Provider, ProviderError, ProviderFuture,
    engine_port::{PortClaim, PortError},
    launch_spec::{ANY_PORT, LaunchSpec},
};
use crate::{config::EngineSettings, http::client::CallError, protocol::ids::LaunchId};

const LIST_INTERVAL: Duration = Duration::from_secs(2);

/// Starts workers on one Docker daemon.
pub struct DockerProvider {
    http: Client,
    /// The daemon's socket, for error messages.
    socket: PathBuf,
    /// This program's executable, which is mounted into sidecar containers.
    usher_binary: PathBuf,
}

impl Provider for DockerProvider {
    fn start<'a>(&'a self, spec: &'a LaunchSpec) -> ProviderFuture<'a, ()> {
        Box::pin(async move {
            // Until the first container is asked for, nothing can have been created. Reporting a
            // failure as a refusal frees the launch's share of `max_price_per_hour` at once.
            let refusal = |error| ProviderError::Refused(self.describe(error));
            let daemon = DockerDaemon::connect(&self.http).await.map_err(refusal)?;
            // The claim covers the time until the container, with its label, is in Docker's list.
            let claim = if spec.group.template.network.is_none() {
                let others = daemon.containers(HOST_PORT_LABEL).await.map_err(refusal)?;
                let claim = claim_host_port(spec.engine_port(), &others);
                Some(claim.map_err(|error| ProviderError::Refused(error.to_string()))?)
            } else {
                None
            };
            let port = match (&claim, spec.engine_port()) {
                (Some(claim), _) => claim.port,
                (None, ANY_PORT) => EngineSettings::DEFAULT_PORT,
                (None, port) => port,
            };
            let names = ContainerNames::of(&spec.id);
            let engine = engine_container(spec, port);
            self.create(&daemon, &names.engine, engine).await?;
            let sidecar = sidecar_container(spec, port, &self.usher_binary);
            self.create(&daemon, &names.sidecar, sidecar).await?;
            self.resume(&spec.id).await
        })
    }

    /// Stops both containers. They keep their files, such as a downloaded model.
    fn suspend<'a>(&'a self, id: &'a LaunchId) -> ProviderFuture<'a, ()> {
        self.call(move |daemon| async move {
            for name in ContainerNames::of(id).in_stop_order() {
                daemon.stop(&name).await?;
            }
            Ok(())
        })
    }

    fn resume<'a>(&'a self, id: &'a LaunchId) -> ProviderFuture<'a, ()> {
        self.call(move |daemon| async move {
            for name in ContainerNames::of(id).in_start_order() {
                daemon.start(&name).await?;
            }
            Ok(())
        })
    }

    fn stop<'a>(&'a self, id: &'a LaunchId) -> ProviderFuture<'a, String> {
        self.call(move |daemon| async move {
            let mut output = String::new();
            for name in ContainerNames::of(id).in_stop_order() {
                daemon.stop(&name).await?;
                output += &daemon.log_tail(&name).await.unwrap_or_default();
                daemon.remove(&name).await?;
            }
            Ok(output)
        })
    }

    fn list(&self) -> ProviderFuture<'_, LaunchList> {
        self.call(|daemon| async move {
            let containers = daemon.containers(LAUNCH_LABEL).await?;
            let mut states_by_launch = HashMap::<LaunchId, Vec<&str>>::new();
            for Container { labels, state } in &containers {
                if let Some(id) = labels.get(LAUNCH_LABEL).and_then(|id| id.parse().ok()) {
                    states_by_launch.entry(id).or_default().push(state);
                }
            }
            Ok(states_by_launch
                .into_iter()
                .map(|(id, states)| (id, launch_state(&states)))
                .collect())
        })
    }

    fn list_interval(&self) -> Duration {
        LIST_INTERVAL
    }
}

impl DockerProvider {
    pub fn new(socket: &Path, usher_binary: PathBuf) -> anyhow::Result<Self> {
        Ok(Self {
            http: socket_client(socket)?,
            socket: socket.into(),
            usher_binary,
        })
    }

    /// Connects to the daemon, which may have been upgraded since the last call, and runs `calls`.
    fn call<'a, T, F>(
        &'a self,
        calls: impl FnOnce(DockerDaemon) -> F + Send + 'a,
    ) -> ProviderFuture<'a, T>
    where
        F: Future<Output = Result<T, CallError>> + Send + 'a,
    {
        Box::pin(async move {
            let result = async { calls(DockerDaemon::connect(&self.http).await?).await };
            result.await.map_err(|error| self.unknown_outcome(error))
        })
    }

    /// Creates a container, and first pulls its image if the daemon does not have it.
    async fn create(
        &self,
        daemon: &DockerDaemon,
        name: &str,
        container: Value,
    ) -> Result<(), ProviderError> {
        let mut created = daemon.create(name, &container).await;
        if created.as_ref().is_err_and(is_not_found) {
            let image = container["Image"].as_str().unwrap_or_default();
            daemon.pull(image).await.map_err(|error| {
                ProviderError::OutcomeUnknown(format!(
                    "the image {image} is not here, and pulling it failed: {error}"
                ))
            })?;
            created = daemon.create(name, &container).await;
        }
        created.map_err(|error| self.unknown_outcome(error))
    }

    /// The outcome of a failed call counts as unknown, since earlier calls for the same launch may
    /// have created something.
    fn unknown_outcome(&self, error: CallError) -> ProviderError {
        ProviderError::OutcomeUnknown(self.describe(error))
    }

    fn describe(&self, error: CallError) -> String {
        match error {
            CallError::Refused { message, .. } => format!("Docker says: {message}"),
            other => format!(
                "no Docker answers at {} ({other}); start it, or set `socket`",
                self.socket.display()
            ),
        }
    }
}

/// Claims `port`, or any free one for [`ANY_PORT`], for an engine on the host's network. The engines
/// of `others` have their ports even if they are still loading, or are suspended.
fn claim_host_port(port: u16, others: &[Container]) -> Result<PortClaim, PortError> {
    let port_of = |other: &Container| other.labels.get(HOST_PORT_LABEL)?.parse().ok();
    if port == ANY_PORT {
        let taken: Vec<_> = others.iter().filter_map(port_of).collect();
        return PortClaim::for_container(&taken);
    }
    // Two groups may take turns at a fixed port, so there a suspended engine does not count.
    let has_port = |other: &Container| other.state == "running" && port_of(other) == Some(port);
    if others.iter().any(has_port) {
        return Err(PortError::Taken(port));
    }
    PortClaim::fixed(port)
}

/// Returns a launch's state from those of its containers. Anything but a pair that both run or have
/// both exited counts as ended, since half a pair cannot serve or be resumed.
fn launch_state(container_states: &[&str]) -> ListedState {
    match container_states {
        ["running", "running"] => ListedState::Running,
        ["exited", "exited"] => ListedState::Suspended,
        _ => ListedState::Exited,
    }
}
