//! Saves the last usage of a gateway that is about to exit, even if the store (the database) is
//! down for a while.

use std::time::Duration;

use anyhow::Context;
use tokio::time::{Instant, sleep};

/// How long a failing store is tried. That outlasts most locks, restarts and failovers.
const RETRY_PERIOD: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// Calls `save` until it succeeds, for [`RETRY_PERIOD`] and then for as long as `may_keep_trying` allows. A
/// call that is under way is not cut short, since the store has time limits of its own.
pub async fn save_last_usage<F>(
    save: impl Fn() -> F,
    may_keep_trying: impl Fn() -> bool,
) -> anyhow::Result<()>
where
    F: Future<Output = anyhow::Result<()>>,
{
    let deadline = Instant::now() + RETRY_PERIOD;
    let mut saved = save().await;
    if let Err(error) = &saved {
        let limit = if may_keep_trying() {
            "at least"
        } else {
            "about"
        };
        tracing::warn!(
            "this process waits for the state for {limit} {RETRY_PERIOD:?}, to save its last usage: \
             {error:#}"
        );
    }
    while saved.is_err() && (Instant::now() < deadline || may_keep_trying()) {
        sleep(RETRY_INTERVAL).await;
        saved = save().await;
    }
    saved.context("the usage since the last good save is lost")
}

#[cfg(test)]
mod tests {
    use anyhow::ensure;

    use super::*;

    /// Returns the result, and the seconds that it took, for a store that is down for `outage`
    /// seconds and a process that may stay for `stay` seconds.
    async fn save_during(outage: u64, stay: u64) -> (Result<(), String>, u64) {
        let start = Instant::now();
        let elapsed = || start.elapsed().as_secs();
        let save = || async {
            ensure!(elapsed() >= outage, "locked");
            Ok(())
        };
        let result = save_last_usage(save, || elapsed() < stay).await;
        (result.map_err(|error| format!("{error:#}")), elapsed())
    }

    #[tokio::test(start_paused = true)]
    async fn a_failing_store_is_tried_for_thirty_seconds_or_as_long_as_the_process_may_keep_trying()
    {
        let lost = Err("the usage since the last good save is lost: locked".to_owned());
        assert_eq!(save_during(0, 0).await, (Ok(()), 0));
        assert_eq!(save_during(29, 0).await, (Ok(()), 29));
        assert_eq!(save_during(31, 0).await, (lost.clone(), 30));
        assert_eq!(save_during(100, 120).await, (Ok(()), 100));
        assert_eq!(save_during(200, 120).await, (lost, 120));
    }
}
