//! Starts the engine, starts it again when it exits, and stops it last of all.

use std::{
    ffi::OsString,
    os::unix::process::ExitStatusExt,
    process::{ExitCode, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, bail};
use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use tokio::{
    process::Command,
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    engine::EngineDriver,
    protocol::{control::LAUNCH_VARIABLE, ids::LaunchId},
    provider::without_usher_variables,
};

/// The hidden subcommand that runs [`tether`].
pub const TETHER: &str = "tether";

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// An engine that ran this long was not in a crash loop.
const STABLE_AFTER: Duration = Duration::from_secs(60);
const STOP_TIMEOUT: Duration = Duration::from_secs(10);

pub struct EngineCommand {
    words: Vec<OsString>,
    /// Then it is the scaler that decides whether to try again, and where.
    launch: Option<LaunchId>,
}

impl EngineCommand {
    /// Replaces `{port}`. Other braces stay, since engines take JSON as arguments.
    pub fn new(words: &[String], port: u16, launch: Option<LaunchId>) -> anyhow::Result<Self> {
        let program = words
            .first()
            .context("there is no engine command after `--`")?;
        if which::which(program).is_err() {
            bail!(
                "cannot run `{program}`: it is not an executable file or on the PATH; correct the command after `--`"
            );
        }
        Ok(Self {
            words: words
                .iter()
                .map(|word| word.replace("{port}", &port.to_string()).into())
                .collect(),
            launch,
        })
    }

    pub(super) async fn supervise(
        &self,
        relay: &EngineDriver,
        stop: &CancellationToken,
    ) -> anyhow::Result<()> {
        let usher = std::env::current_exe().context("cannot find usher's own executable")?;
        let mut pause = FIRST_PAUSE;
        loop {
            let mut command = without_usher_variables(&usher);
            command.args([TETHER, &Pid::this().to_string(), "--"]);
            command
                .args(&self.words)
                .stdin(Stdio::null())
                .process_group(0);
            command.envs(
                self.launch
                    .iter()
                    .map(|launch| (LAUNCH_VARIABLE, launch.as_str())),
            );
            let mut child = command.spawn().context("cannot start the engine")?;
            let (group, started) = (
                Group(
                    child
                        .id()
                        .and_then(|id| id.try_into().ok())
                        .map(Pid::from_raw),
                ),
                Instant::now(),
            );
            tracing::info!(pid = child.id(), "started the engine");

            let Some(status) = stop.run_until_cancelled(child.wait()).await else {
                group.signal(Signal::SIGTERM);
                if timeout(STOP_TIMEOUT, async {
                    tokio::join!(child.wait(), group.emptied())
                })
                .await
                .is_err()
                {
                    tracing::warn!(
                        "the engine has not stopped {STOP_TIMEOUT:?} after SIGTERM; killing it"
                    );
                }
                return Ok(());
            };
            drop(group);
            if self.launch.is_some() {
                bail!("the engine ended ({})", status?);
            }
            if started.elapsed() >= STABLE_AFTER {
                pause = FIRST_PAUSE;
            }
            let reason = format!(
                "the engine ended ({}); starting it again in {pause:?}",
                status?
            );
            tracing::warn!("{reason}");
            relay.engine_exited(reason);
            if stop.run_until_cancelled(sleep(pause)).await.is_none() {
                return Ok(());
            }
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }
}

/// The engine's process group. Dropping it kills what is left, since an engine's helpers would keep the GPU's memory.
struct Group(Option<Pid>);

impl Group {
    /// A wrapper script goes at once, and the engine that it started may still be cleaning up.
    async fn emptied(&self) {
        while self.0.is_some_and(|group| killpg(group, None).is_ok()) {
            sleep(Duration::from_millis(20)).await;
        }
    }

    fn signal(&self, signal: Signal) {
        // It fails when the group is empty, which is the aim.
        let _ = self.0.map(|group| killpg(group, signal));
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.signal(Signal::SIGKILL);
    }
}

/// Runs the engine, and stops its whole process group if the sidecar dies, even by `kill -9`.
///
/// A killed sidecar can do nothing, so it starts its engine through this subcommand, which Linux tells with a SIGHUP.
pub async fn tether(sidecar: Option<i32>, words: &[OsString]) -> anyhow::Result<ExitCode> {
    let (program, arguments) = words.split_first().context("there is no command to run")?;
    // SIGTERM is for the engine, and this process stays to pass its exit status on.
    let (mut orphaned, _term) = (
        signal(SignalKind::hangup())?,
        signal(SignalKind::terminate())?,
    );
    #[cfg(target_os = "linux")]
    nix::sys::prctl::set_pdeathsig(Signal::SIGHUP)?;
    // If it died before that, no signal will come.
    anyhow::ensure!(
        sidecar.is_none_or(|pid| pid == Pid::parent().as_raw()),
        "the sidecar has already ended"
    );
    let mut engine = Command::new(program)
        .args(arguments)
        .spawn()
        .with_context(|| format!("cannot run {program:?}"))?;
    tokio::select! {
        status = engine.wait() => {
            let status = status?;
            Ok(ExitCode::from(status.code().or(status.signal().map(|number| 128 + number)).unwrap_or(1) as u8))
        }
        _ = orphaned.recv() => {
            let group = Group(Some(Pid::this()));
            group.signal(Signal::SIGTERM);
            let _ = timeout(STOP_TIMEOUT, engine.wait()).await;
            Ok(ExitCode::FAILURE)
        }
    }
}
