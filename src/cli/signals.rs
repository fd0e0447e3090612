//! Graceful shutdown, for the commands that opt in. The first SIGINT or SIGTERM asks the command to
//! stop, and a second one ends it at once.

use anyhow::bail;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// Runs `command` with a token that the first signal cancels. Returns the command's result, or an
/// error if a second signal comes before it.
pub async fn run_with_shutdown<T, F>(
    command: impl FnOnce(CancellationToken) -> F,
) -> anyhow::Result<T>
where
    F: Future<Output = anyhow::Result<T>>,
{
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut next_signal = async || {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    };
    let stop = CancellationToken::new();
    let two_signals = async {
        next_signal().await;
        stop.cancel();
        next_signal().await;
    };
    tokio::select! {
        result = command(stop.clone()) => result,
        () = two_signals => bail!("stopped at once by a second signal"),
    }
}
