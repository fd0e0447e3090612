//! Runs the engine as a child process: starts it, restarts it when it exits, and stops it after the
//! sidecar has drained. The exception is a *launch*, a worker that a gateway's scaler ordered: when
//! its engine exits, the sidecar ends too.
//!
//! The sidecar does not start the engine directly. It starts `usher tether`, which starts the
//! engine, both in a new process group. On Linux, the tether stops that group if the sidecar is
//! killed.

use std::{
    ffi::OsString,
    os::unix::process::ExitStatusExt,
    path::Path,
    process::{ExitCode, ExitStatus, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, bail};
use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use tokio::{
    process::{Child, Command},
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    engine::EngineDriver,
    protocol::{control::LAUNCH_VARIABLE, ids::LaunchId},
    provider::command_without_usher_env,
};

/// The hidden subcommand that runs [`tether`].
pub const TETHER: &str = "tether";

/// The pause before the first restart. It doubles with each crash (exponential backoff).
const MIN_RESTART_PAUSE: Duration = Duration::from_secs(1);
const MAX_RESTART_PAUSE: Duration = Duration::from_secs(30);
/// An engine that ran this long was not in a crash loop, so the pause starts again from its
/// minimum.
const STABLE_AFTER: Duration = Duration::from_secs(60);
/// The time that an engine gets between SIGTERM and SIGKILL.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
/// How often a stopping process group is checked for processes that are left.
const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// Shells report a death by signal N as the exit code 128 + N.
const SIGNAL_EXIT_BASE: i32 = 128;

/// The command that starts an engine.
pub struct EngineCommand {
    /// The program and its arguments.
    words: Vec<OsString>,
    /// The id of the launch, if the scaler ordered this worker. Its engine is then not restarted,
    /// because the scaler decides whether to try again, and where.
    launch: Option<LaunchId>,
}

impl EngineCommand {
    /// Checks that the program can be run, and replaces `{port}` in each word with the engine's
    /// `port`. Other braces stay, because engines take JSON as arguments.
    pub fn new(words: &[String], port: u16, launch: Option<LaunchId>) -> anyhow::Result<Self> {
        let program = words
            .first()
            .context("there is no engine command after `--`")?;
        if which::which(program).is_err() {
            bail!(
                "cannot run `{program}`: it is not an executable file or on the PATH; \
                 correct the command after `--`"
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

    /// Keeps the engine running until `stop`, and then stops it. Fails if it cannot be started, or
    /// if the engine of a launch ends.
    pub(super) async fn supervise(
        &self,
        driver: &EngineDriver,
        stop: &CancellationToken,
    ) -> anyhow::Result<()> {
        let usher = std::env::current_exe().context("cannot find usher's own executable")?;
        let mut pause = MIN_RESTART_PAUSE;
        loop {
            let mut child = self.spawn_tethered(&usher)?;
            let group = ProcessGroup::led_by(&child);
            let started = Instant::now();
            tracing::info!(pid = child.id(), "started the engine");

            let Some(status) = stop.run_until_cancelled(child.wait()).await else {
                group.terminate(&mut child).await;
                return Ok(());
            };
            drop(group);
            let status = status?;
            if self.launch.is_some() {
                bail!("the engine ended ({status})");
            }
            if started.elapsed() >= STABLE_AFTER {
                pause = MIN_RESTART_PAUSE;
            }
            let reason = format!("the engine ended ({status}); starting it again in {pause:?}");
            tracing::warn!("{reason}");
            driver.mark_engine_exited(reason);
            if stop.run_until_cancelled(sleep(pause)).await.is_none() {
                return Ok(());
            }
            pause = (pause * 2).min(MAX_RESTART_PAUSE);
        }
    }

    /// Starts the engine under `usher tether`, in a new process group.
    fn spawn_tethered(&self, usher: &Path) -> anyhow::Result<Child> {
        let mut command = command_without_usher_env(usher);
        command
            .args([TETHER, &Pid::this().to_string(), "--"])
            .args(&self.words)
            .stdin(Stdio::null())
            .process_group(0);
        // The process provider (`provider/process.rs`) finds the engine's processes by this
        // variable, in order to suspend or stop them.
        if let Some(launch) = &self.launch {
            command.env(LAUNCH_VARIABLE, launch.as_str());
        }
        command.spawn().context("cannot start the engine")
    }
}

/// The engine's process group, by the id of its leader. Dropping it kills every process that is
/// left, because an engine's subprocesses would keep the GPU's memory.
struct ProcessGroup(Option<Pid>);

impl ProcessGroup {
    fn led_by(leader: &Child) -> Self {
        let pid = leader.id().and_then(|id| id.try_into().ok());
        Self(pid.map(Pid::from_raw))
    }

    /// Sends SIGTERM, and waits for the processes to end. Any that outlast the timeout are killed.
    async fn terminate(self, leader: &mut Child) {
        self.signal(Signal::SIGTERM);
        // The leader's exit is not enough. A wrapper script ends at once, while the engine that it
        // started may still be cleaning up.
        let all_ended = async { tokio::join!(leader.wait(), self.wait_until_empty()) };
        if timeout(STOP_TIMEOUT, all_ended).await.is_err() {
            tracing::warn!("the engine has not stopped {STOP_TIMEOUT:?} after SIGTERM; killing it");
        }
    }

    async fn wait_until_empty(&self) {
        // Sending no signal only checks that the group has a process.
        while self.0.is_some_and(|group| killpg(group, None).is_ok()) {
            sleep(EXIT_POLL_INTERVAL).await;
        }
    }

    fn signal(&self, signal: Signal) {
        if let Some(group) = self.0 {
            // This fails if the group is already empty, and then nothing is left to stop.
            let _ = killpg(group, signal);
        }
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        self.signal(Signal::SIGKILL);
    }
}

/// Runs the command in `words` and returns its exit code. If the parent process dies first, even by
/// `kill -9`, stops this whole process group.
///
/// A killed sidecar cannot stop its engine, so it starts the engine through this subcommand, to
/// which Linux sends SIGHUP when the parent dies. If `sidecar_pid` is given and is not the parent's
/// process id, the command is not run.
pub async fn tether(sidecar_pid: Option<i32>, words: &[OsString]) -> anyhow::Result<ExitCode> {
    let (program, arguments) = words.split_first().context("there is no command to run")?;
    let parent = Pid::parent();
    let mut hangups = signal(SignalKind::hangup())?;
    // A SIGTERM to the group is meant for the engine. This process outlives it, to pass the
    // engine's exit code on.
    let _ignore_sigterm = signal(SignalKind::terminate())?;
    #[cfg(target_os = "linux")]
    nix::sys::prctl::set_pdeathsig(Signal::SIGHUP)?;
    // If the sidecar died before the signal was asked for, none will come.
    anyhow::ensure!(
        sidecar_pid.is_none_or(|pid| pid == Pid::parent().as_raw()),
        "the sidecar has already ended"
    );
    let mut engine = Command::new(program)
        .args(arguments)
        .spawn()
        .with_context(|| format!("cannot run {program:?}"))?;
    // Anyone may send SIGHUP, so only a new parent shows that the sidecar has died. The kernel sends
    // the signal again each time that this process passes to another of the sidecar's threads.
    let parent_died = async { while hangups.recv().await.is_some() && Pid::parent() == parent {} };
    tokio::select! {
        status = engine.wait() => Ok(exit_code_of(status?)),
        () = parent_died => {
            // Dropping the group kills whatever is left of it, this process included.
            let group = ProcessGroup(Some(Pid::this()));
            group.signal(Signal::SIGTERM);
            let _ = timeout(STOP_TIMEOUT, engine.wait()).await;
            Ok(ExitCode::FAILURE)
        }
    }
}

/// Returns the exit code that a shell would give for a process that ended this way.
fn exit_code_of(status: ExitStatus) -> ExitCode {
    let signal_code = status.signal().map(|number| SIGNAL_EXIT_BASE + number);
    ExitCode::from(status.code().or(signal_code).unwrap_or(1) as u8)
}
