//! Providers: the ways to start and stop workers, behind one trait.
//!
//! They are processes here or over ssh, Docker containers, Kubernetes pods, containers rented at a
//! cloud, and the user's own commands (hooks).
//!
//! A provider only carries out calls about *launches*, the workers that the scaler has ordered. It
//! finds each one again by its launch id, so a restarted gateway can manage the workers of the one
//! before.

mod cloud;
mod docker;
mod engine_port;
mod environment;
mod executable;
mod failure_log;
mod hook;
mod inner_ports;
mod kubernetes;
mod launch_spec;
mod process;
mod ssh;
mod subprocess;

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use futures_util::future::BoxFuture;

pub use self::{
    cloud::{CloudOffer, CloudSessions, check_rental},
    engine_port::PortClaim,
    environment::{command_without_usher_env, withhold_variables},
    executable::OwnExecutable,
    kubernetes::PodDiscovery,
    launch_spec::LaunchSpec,
    ssh::{HOST_CALL, answer_host_call},
};
pub use crate::scaling::{ListedState, ProviderError};
use crate::{config::ProviderConfig, protocol::ids::LaunchId};

/// The pending result of a call to a provider.
pub type ProviderFuture<'a, T> = BoxFuture<'a, Result<T, ProviderError>>;
/// The launches that a provider knows of, each with its state.
pub type LaunchList = HashMap<LaunchId, ListedState>;

/// About how much is kept of each log of a stopped worker, and of a hook's standard error. The cause
/// of a crash may be followed by a stack trace for each request that was open.
const MAX_OUTPUT_BYTES: usize = 1 << 20;
/// How many of its last log lines a container is asked for. RunPod allows no more.
const LOG_TAIL_LINES: u16 = 5000;
/// How much is read of those lines. It is generous, since a limit cuts off the newest ones.
const MAX_LOG_REPLY_BYTES: usize = 24 << 20;
/// An engine on several GPUs needs more shared memory than a container's default of 64 MiB. This is
/// only a limit, and reserves nothing.
const SHARED_MEMORY_BYTES: u64 = 16 << 30;

/// Starts, suspends and stops workers in one place.
///
/// The caller makes one call at a time about any one launch. It enforces timeouts by dropping the
/// future, so any call may be cancelled halfway.
pub trait Provider: Send + Sync {
    /// Starts a worker. It waits until the worker is on its way, and not until it is ready.
    fn start<'a>(&'a self, spec: &'a LaunchSpec) -> ProviderFuture<'a, ()>;

    /// Pauses a worker, and keeps whatever makes it quick to [`Self::resume`]. Kubernetes refuses
    /// both calls.
    fn suspend<'a>(&'a self, id: &'a LaunchId) -> ProviderFuture<'a, ()>;

    /// Runs a suspended worker again.
    fn resume<'a>(&'a self, id: &'a LaunchId) -> ProviderFuture<'a, ()>;

    /// Removes whatever exists of a launch, and returns what its engine and sidecar last printed.
    /// It succeeds if nothing exists.
    fn stop<'a>(&'a self, id: &'a LaunchId) -> ProviderFuture<'a, String>;

    /// Stops a launch that has failed. A provider that chooses among hosts then avoids this one.
    fn stop_failed<'a>(&'a self, id: &'a LaunchId) -> ProviderFuture<'a, String> {
        self.stop(id)
    }

    /// Lists every launch of which anything is left. That may include other gateways' launches.
    fn list(&self) -> ProviderFuture<'_, LaunchList>;

    /// Returns how long the caller should wait between two calls to [`Self::list`].
    fn list_interval(&self) -> Duration;

    /// Returns what a launch costs in dollars per hour, if the provider sets that price and has
    /// learned it from a start or a list.
    fn true_price(&self, _id: &LaunchId) -> Option<f64> {
        None
    }

    /// Tells the provider that an earlier one may have been starting a launch until `ago`. A
    /// provider whose lists lag then allows for a machine that has yet to appear.
    fn expect_start(&self, _id: &LaunchId, _ago: Duration) {}
}

/// Creates the provider that a config describes. `usher_binary` is this program's executable, and
/// `log_dir` is the folder for the workers' output.
pub fn from_config(
    config: &ProviderConfig,
    usher_binary: PathBuf,
    log_dir: &Path,
    clouds: &CloudSessions,
) -> anyhow::Result<Arc<dyn Provider>> {
    let provider: Arc<dyn Provider> = match config {
        ProviderConfig::Process => Arc::new(process::ProcessProvider {
            usher_binary,
            log_dir: log_dir.into(),
        }),
        ProviderConfig::Docker { socket } => {
            Arc::new(docker::DockerProvider::new(socket, usher_binary)?)
        }
        ProviderConfig::Kubernetes(cluster) => {
            Arc::new(kubernetes::KubernetesProvider::new(cluster))
        }
        ProviderConfig::Hook(hooks) => Arc::new(hooks.clone()),
        ProviderConfig::Ssh(target) => Arc::new(ssh::SshProvider::new(target)?),
        ProviderConfig::Vast(_) | ProviderConfig::Runpod(_) => Arc::new(clouds.provider(config)?),
    };
    let log_dir = log_dir.into();
    Ok(Arc::new(failure_log::SavesFailureLog { provider, log_dir }))
}
