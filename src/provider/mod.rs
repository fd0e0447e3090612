//! The places where workers can be started, behind one trait.

mod docker;
mod hook;
mod kubernetes;
mod launch_spec;
mod process;

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use futures_util::future::BoxFuture;

pub use self::launch_spec::LaunchSpec;

pub use self::kubernetes::PodDiscovery;
pub use crate::scaling::{CallFailure, Presence};
use crate::{config::ProviderConfig, protocol::ids::LaunchId};

pub type Answer<'a, T> = BoxFuture<'a, Result<T, CallFailure>>;
pub type List = HashMap<LaunchId, Presence>;

/// The most of an engine's last output that is read.
const OUTPUT_BYTES: usize = 16 << 10;

/// The caller limits each call's time by dropping it, and makes one call at a time about any one launch.
pub trait Provider: Send + Sync {
    /// Returns once the worker is on its way, not once it is ready.
    fn start<'a>(&'a self, blueprint: &'a LaunchSpec) -> Answer<'a, ()>;

    /// Stops a worker, and keeps what makes it quick to [`Self::resume`].
    fn suspend<'a>(&'a self, id: &'a LaunchId) -> Answer<'a, ()>;

    fn resume<'a>(&'a self, id: &'a LaunchId) -> Answer<'a, ()>;

    /// Removes all that there is of a launch, which may be nothing. Returns what its engine last printed.
    fn stop<'a>(&'a self, id: &'a LaunchId) -> Answer<'a, String>;

    /// Every launch of which anything is left. It may include those of other gateways.
    fn list(&self) -> Answer<'_, List>;

    fn list_interval(&self) -> Duration;
}

/// `usher` is this program's file, and `logs` a folder for the output of local workers.
pub fn at(site: &ProviderConfig, usher: PathBuf, logs: &Path) -> anyhow::Result<Arc<dyn Provider>> {
    Ok(match site {
        ProviderConfig::Process => Arc::new(process::Processes {
            usher,
            logs: logs.into(),
        }),
        ProviderConfig::Docker { socket } => Arc::new(docker::Docker::new(socket, usher)?),
        ProviderConfig::Kubernetes(cluster) => Arc::new(kubernetes::Kubernetes::new(cluster)),
        ProviderConfig::Hook(hooks) => Arc::new(hooks.clone()),
    })
}

/// usher's own variables hold its secrets, which are not for what it starts.
pub fn without_usher_variables(program: impl AsRef<std::ffi::OsStr>) -> tokio::process::Command {
    let mut command = tokio::process::Command::new(program);
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"USHER_"))
    {
        command.env_remove(name);
    }
    command
}
