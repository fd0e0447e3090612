//! Starts the executable again on SIGUSR2, so that the gateway can hand over to it.
//!
//! This file only starts and watches the new process. The handover is in `gateway::handover`.

use std::{ffi::OsString, time::Duration};

use anyhow::{Context, anyhow, ensure};
use serde::{Deserialize, Serialize};
use tokio::{process::Command, signal::unix::Signal, time::sleep};
use tokio_util::sync::CancellationToken;

use super::{process_tree, supervisor::Supervisor, systemd};
use crate::{
    gateway::{Gateway, InvitationCode},
    protocol::secret::Secret,
};

/// The environment variable that tells the new process whom to take over from.
const INVITATION_VARIABLE: &str = "USHER_HANDOVER";
/// The environment variable that gives the new process its [`StartCommand`], as JSON.
const COMMAND_VARIABLE: &str = "USHER_HANDOVER_COMMAND";
/// How long the new process gets to read its config, reach the store and call the gateway.
const START_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a new process that has failed may take to exit before it is killed.
const EXIT_GRACE: Duration = Duration::from_millis(30);

/// Returns the invitation with which a gateway has started this process, if one has.
pub fn invitation() -> anyhow::Result<Option<InvitationCode>> {
    let code = std::env::var(INVITATION_VARIABLE).ok();
    let parsed = code.map(|code| code.parse()).transpose();
    parsed.with_context(|| format!("only usher itself may set {INVITATION_VARIABLE}"))
}

/// The command that starts each new process. It is passed from one to the next, because a process
/// that a script at this path has started sees only what the script ran.
#[derive(Serialize, Deserialize)]
struct StartCommand {
    executable: OsString,
    arguments: Vec<OsString>,
}

/// How to start this gateway again.
pub struct Upgrader {
    command: StartCommand,
    supervisor: Supervisor,
    /// The environment variables that give the new process the secrets that this one generated.
    secrets: Vec<(&'static str, Secret)>,
}

impl Upgrader {
    /// Call this at the start, while the executable's path still leads to the running file.
    pub fn new(
        supervisor: Supervisor,
        secrets: Vec<(&'static str, Secret)>,
        is_successor: bool,
    ) -> anyhow::Result<Self> {
        let command = match std::env::var(COMMAND_VARIABLE) {
            Ok(json) if is_successor => serde_json::from_str(&json)
                .map_err(|_| anyhow!("only usher itself may set {COMMAND_VARIABLE}"))?,
            _ => own_command()?,
        };
        Ok(Self {
            command,
            supervisor,
            secrets,
        })
    }

    /// Tries a handover after each signal. Signals that come during a try count as one more.
    pub async fn upgrade_on(
        &self,
        mut signals: Signal,
        gateway: &Gateway,
        stop: &CancellationToken,
    ) {
        while signals.recv().await.is_some() {
            match self.upgrade(gateway, stop).await {
                Ok(successor) => systemd::notify_ready(successor),
                Err(error) => {
                    gateway.handover.record_error(&error);
                    tracing::error!("no handover, and this process goes on as before: {error:#}");
                }
            }
        }
    }

    /// Starts the new process, and returns its id once it has taken over.
    async fn upgrade(&self, gateway: &Gateway, stop: &CancellationToken) -> anyhow::Result<i64> {
        ensure!(
            !stop.is_cancelled(),
            "the gateway is stopping; start its successor instead"
        );
        self.supervisor.check_allows_handover()?;
        let mut invitation = gateway.handover.invite()?;
        let executable = self.command.executable.display();
        tracing::info!(%executable, "starting a new process to hand over to");
        let mut child = Command::new(&self.command.executable)
            .args(&self.command.arguments)
            .env(COMMAND_VARIABLE, serde_json::to_string(&self.command)?)
            .env(INVITATION_VARIABLE, invitation.code.to_string())
            .envs(
                self.secrets
                    .iter()
                    .map(|(name, secret)| (name, secret.expose())),
            )
            .spawn()
            .with_context(|| format!("cannot run {executable}"))?;
        let child_pid = child.id().unwrap_or_default();

        let never_called = async {
            let error = tokio::select! {
                status = child.wait() => match status {
                    Ok(status) => anyhow!("{executable} has ended ({status}); any error of its own is in the log"),
                    Err(error) => error.into(),
                },
                () = sleep(START_TIMEOUT) => anyhow!("{executable} has not asked to take over within {START_TIMEOUT:?}"),
                () = stop.cancelled() => anyhow!("the gateway has been told to stop"),
            };
            // Once the process has called, the handover has time limits of its own.
            if !gateway.handover.withdraw_invitation() {
                std::future::pending::<()>().await;
            }
            error
        };
        let outcome = tokio::select! {
            biased;
            error = never_called => Err(error),
            outcome = &mut invitation.outcome => {
                outcome.unwrap_or_else(|_| Err(anyhow!("the gateway is busy with another successor")))
            }
        };
        match outcome {
            // A script at the executable's path may have started the gateway as a child of its own.
            Ok(pid) => Ok(pid.map_or(child_pid.into(), i64::from)),
            Err(error) => {
                // A process that has been refused first gets a moment to log the reason.
                if tokio::time::timeout(EXIT_GRACE, child.wait())
                    .await
                    .is_err()
                    && let Some(pid) = child.id()
                {
                    process_tree::kill(pid);
                }
                Err(error)
            }
        }
    }
}

/// Returns the executable's path and the arguments with which this process was started.
fn own_command() -> std::io::Result<StartCommand> {
    // The path by which the process was started may be a link that an upgrade points elsewhere.
    let running = std::env::current_exe()?;
    let as_started = std::env::args_os()
        .next()
        .and_then(|name| which::which(name).ok());
    let as_started = as_started
        .filter(|path| path.canonicalize().is_ok_and(|file| file == running))
        .and_then(|path| std::path::absolute(path).ok());
    Ok(StartCommand {
        executable: as_started.unwrap_or(running).into(),
        arguments: std::env::args_os().skip(1).collect(),
    })
}
