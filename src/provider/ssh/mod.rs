//! The ssh provider: runs workers on one of the user's own machines (a *host*). A group with several
//! hosts has one of these providers for each, and the scaler chooses among them.
//!
//! Each call runs the system's `ssh` once (`shell`), to reach a copy of the gateway's executable on
//! the host (`copy`). That copy does what the process provider does on the gateway's own machine
//! (`on_host`). The call travels as JSON on standard input (`messages`), so no shell ever sees an
//! engine's command, its variables or a secret.

mod copy;
mod messages;
mod on_host;
mod shell;

use std::time::Duration;

pub use self::on_host::{HOST_CALL, answer_host_call};
use self::{
    copy::RemoteCopy,
    messages::{HostCall, HostReply, HostWorkerState},
    shell::RemoteShell,
};
use super::{LaunchList, LaunchSpec, ListedState, Provider, ProviderError, ProviderFuture};
use crate::{config::SshTarget, protocol::ids::LaunchId};

/// Each list is a login, which takes a little CPU on both sides and leaves lines in the host's log.
const LIST_INTERVAL: Duration = Duration::from_secs(5);

/// Starts workers on one host.
pub struct SshProvider {
    copy: RemoteCopy,
}

impl SshProvider {
    pub fn new(target: &SshTarget) -> anyhow::Result<Self> {
        let [host] = &target.hosts[..] else {
            anyhow::bail!("an ssh provider serves exactly one host");
        };
        Ok(Self {
            copy: RemoteCopy::new(RemoteShell::new(host, target)),
        })
    }

    /// Refuses a worker that would look for the gateway on its own machine, and never find it.
    fn check_way_back(&self, spec: &LaunchSpec) -> Result<(), ProviderError> {
        let host = self.copy.host();
        let is_default = spec.group.template.gateway_url.is_none();
        let is_loopback = spec.gateway.ip().is_some_and(|ip| ip.is_loopback());
        if is_default && is_loopback && !host.is_loopback() {
            return Err(ProviderError::Refused(format!(
                "a worker on {host} cannot reach the gateway at {}; set the group's gateway_url, \
                 or the gateway's public_url",
                spec.gateway
            )));
        }
        Ok(())
    }

    /// Makes a call about workers that may exist already.
    async fn call(&self, call: HostCall) -> Result<HostReply, ProviderError> {
        let reply = self.copy.call_any_version(&call).await;
        reply.map_err(|error| ProviderError::OutcomeUnknown(error.into_sentence()))
    }

    /// Makes such a call, and returns the text of its reply.
    async fn act(&self, call: HostCall) -> Result<String, ProviderError> {
        self.text_of(self.call(call).await?)
    }

    fn text_of(&self, reply: HostReply) -> Result<String, ProviderError> {
        match reply {
            HostReply::Done(text) => Ok(text),
            other => Err(self.error_of(other)),
        }
    }

    fn error_of(&self, reply: HostReply) -> ProviderError {
        let host = self.copy.host();
        match reply {
            HostReply::Refused(reason) => ProviderError::Refused(format!("on {host}, {reason}")),
            HostReply::Failed(reason) => {
                ProviderError::OutcomeUnknown(format!("on {host}, {reason}"))
            }
            HostReply::Done(_) | HostReply::Listed(_) => {
                ProviderError::OutcomeUnknown(format!("{host} answered another call"))
            }
        }
    }
}

impl Provider for SshProvider {
    fn start<'a>(&'a self, spec: &'a LaunchSpec) -> ProviderFuture<'a, ()> {
        Box::pin(async move {
            self.check_way_back(spec)?;
            // `ssh` does not say whether it failed before or after the command began. A harmless
            // call comes first, so that a host that is down is known to have created nothing.
            let probe = self.copy.call(&HostCall::List).await;
            probe.map_err(|error| ProviderError::Refused(error.into_sentence()))?;

            let start = HostCall::Start {
                id: spec.id.clone(),
                command: spec.group.template.command.clone(),
                arguments: spec.supervisor_arguments(),
                env: spec.supervisor_env(),
            };
            let reply = self.copy.call(&start).await;
            let reply = reply.map_err(|error| ProviderError::OutcomeUnknown(error.into_sentence()));
            self.text_of(reply?).map(drop)
        })
    }

    fn suspend<'a>(&'a self, id: &'a LaunchId) -> ProviderFuture<'a, ()> {
        let id = id.clone();
        Box::pin(async move { self.act(HostCall::Suspend { id }).await.map(drop) })
    }

    fn resume<'a>(&'a self, id: &'a LaunchId) -> ProviderFuture<'a, ()> {
        let id = id.clone();
        Box::pin(async move { self.act(HostCall::Resume { id }).await.map(drop) })
    }

    fn stop<'a>(&'a self, id: &'a LaunchId) -> ProviderFuture<'a, String> {
        Box::pin(self.act(HostCall::Stop { id: id.clone() }))
    }

    fn list(&self) -> ProviderFuture<'_, LaunchList> {
        Box::pin(async move {
            let workers = match self.call(HostCall::List).await? {
                HostReply::Listed(workers) => workers.into_iter(),
                other => return Err(self.error_of(other)),
            };
            let states = workers.map(|(id, state)| match state {
                HostWorkerState::Running => (id, ListedState::Running),
                HostWorkerState::Suspended => (id, ListedState::Suspended),
                HostWorkerState::Exited => (id, ListedState::Exited),
            });
            Ok(states.collect())
        })
    }

    fn list_interval(&self) -> Duration {
        LIST_INTERVAL
    }
}
