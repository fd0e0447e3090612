//! How the commands that run for a long time treat signals.
//!
//! The first SIGINT or SIGTERM asks the command to stop, and a second one ends it at once.
//!
//! SIGHUP and SIGUSR2 are meant for `usher serve`, and SIGUSR1 is often sent by log rotation. By
//! default each ends a process, and `pkill -HUP usher` sends it to every sidecar too. So a command
//! that has no use for one of them ignores it.

use std::{io::IsTerminal, time::Duration};

use anyhow::bail;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// What a command does when its terminal is closed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnTerminalClosed {
    Stop,
    /// The command goes on, and handles SIGHUP and SIGUSR2 itself.
    Continue,
}

/// Runs `command` with a token that the first signal to stop cancels. Returns the command's result,
/// or an error if a second such signal comes before it.
pub async fn run_with_shutdown<T, F>(
    on_terminal_closed: OnTerminalClosed,
    command: impl FnOnce(CancellationToken) -> F,
) -> anyhow::Result<T>
where
    F: Future<Output = anyhow::Result<T>>,
{
    run_with_last_grace(on_terminal_closed, Duration::ZERO, command).await
}

/// Does the same as [`run_with_shutdown`], but lets `command` run for `grace` after a second signal.
pub async fn run_with_last_grace<T, F>(
    on_terminal_closed: OnTerminalClosed,
    grace: Duration,
    command: impl FnOnce(CancellationToken) -> F,
) -> anyhow::Result<T>
where
    F: Future<Output = anyhow::Result<T>>,
{
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    let mut next_signal = async || {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    };
    let had_terminal = has_terminal();
    let terminal_closed = async {
        while hangup.recv().await.is_some() {
            if had_terminal && !has_terminal() {
                return;
            }
            tracing::info!("SIGHUP is ignored, since only `usher serve` has a config to reload");
        }
    };
    let stop = CancellationToken::new();
    let two_signals = async {
        tokio::select! {
            () = next_signal() => {}
            () = terminal_closed, if on_terminal_closed == OnTerminalClosed::Stop => {}
        }
        stop.cancel();
        next_signal().await;
        tokio::time::sleep(grace).await;
    };
    tokio::select! {
        result = command(stop.clone()) => result,
        () = two_signals => bail!("stopped at once by a second signal"),
    }
}

/// Keeps SIGUSR1 and SIGUSR2 from ending the process. tokio never removes a handler, so this lasts.
/// Unlike an ignored signal, a handled one is back at its default in a child process.
pub fn ignore_user_signals() -> std::io::Result<()> {
    drop(signal(SignalKind::user_defined1())?);
    drop(signal(SignalKind::user_defined2())?);
    Ok(())
}

/// Tells whether standard error is a terminal. One that has been closed no longer counts as one.
fn has_terminal() -> bool {
    std::io::stderr().is_terminal()
}
