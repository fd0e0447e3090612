//! Starts the executable again on SIGUSR2, so that the gateway can hand over to it.
//!
//! This file only starts and watches the new process. The handover is in `gateway::handover`.

use std::{
    ffi::OsString,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, anyhow, bail, ensure};
use nix::unistd::Pid;
use tokio::{process::Command, signal::unix::Signal, time::sleep};
use tokio_util::sync::CancellationToken;

use super::systemd;
use crate::{
    gateway::{Gateway, InvitationCode},
    protocol::secret::Secret,
};

/// The environment variable that tells the new process whom to take over from.
const INVITATION_VARIABLE: &str = "USHER_HANDOVER";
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

/// How to start this gateway again.
pub struct Upgrader {
    executable: PathBuf,
    /// The environment variables that give the new process the secrets that this one generated.
    secrets: Vec<(&'static str, Secret)>,
}

impl Upgrader {
    /// Call this at the start, while the executable's path still leads to the running file.
    pub fn new(secrets: Vec<(&'static str, Secret)>) -> std::io::Result<Self> {
        // The path by which the process was started may be a link that an upgrade points elsewhere.
        let running = std::env::current_exe()?;
        let as_started = std::env::args_os()
            .next()
            .and_then(|name| which::which(name).ok());
        let as_started = as_started
            .filter(|path| path.canonicalize().is_ok_and(|file| file == running))
            .and_then(|path| std::path::absolute(path).ok());
        Ok(Self {
            executable: as_started.unwrap_or(running),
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
        check_supervisor()?;
        let mut invitation = gateway.handover.invite()?;
        let executable = self.executable.display();
        tracing::info!(%executable, "starting a new process to hand over to");
        let mut child = Command::new(&self.executable)
            .args(std::env::args_os().skip(1))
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
                {
                    let _ = child.start_kill();
                }
                Err(error)
            }
        }
    }
}

/// Fails if the end of this process would be taken for the end of the service.
fn check_supervisor() -> anyhow::Result<()> {
    let advice = "replace the container, with a second gateway to serve meanwhile";
    if Pid::this().as_raw() == 1 {
        bail!("this process is PID 1, and all others would end with it; {advice}");
    }
    let arguments: Vec<_> = std::env::args_os().collect();
    if Pid::parent().as_raw() == 1 && is_wrapper_of(Path::new("/proc/1/cmdline"), &arguments) {
        bail!("PID 1 runs only this process, and would end with it; {advice}");
    }
    ensure!(
        !systemd::is_bound_to_this_process(),
        "systemd would take the end of this process for the end of the service; give the unit \
         Type=notify and NotifyAccess=all, and restart once"
    );
    Ok(())
}

/// Tells whether the command line in a file ends with `arguments`, as in `tini -- usher serve`.
fn is_wrapper_of(command_line: &Path, arguments: &[OsString]) -> bool {
    let words: Vec<_> = arguments
        .iter()
        .map(|word| word.to_string_lossy())
        .collect();
    // A shell has the whole command in one argument.
    let command_line = std::fs::read_to_string(command_line)
        .unwrap_or_default()
        .replace('\0', " ");
    command_line.trim_end().ends_with(&words.join(" "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_init_that_runs_only_the_gateway_is_told_from_one_that_runs_a_machine() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let arguments = ["usher".into(), "serve".into()];
        for (command_line, is_wrapper) in [
            ("/sbin/docker-init\0--\0usher\0serve\0", true),
            ("/bin/sh\0-c\0./prepare && usher serve\0", true),
            ("/sbin/init\0splash\0", false),
            ("tini\0--\0sleep\0infinity\0", false),
        ] {
            std::fs::write(&file, command_line).unwrap();
            assert_eq!(
                is_wrapper_of(file.path(), &arguments),
                is_wrapper,
                "{command_line}"
            );
        }
    }
}
