//! Waiting for a condition, which tests do in place of sleeping for a fixed time.

use std::time::Duration;

/// Longest wait for a condition or a reply. It is generous so that a busy machine passes, and only
/// a test that is about to fail waits this long.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(60);

/// Pause between two checks of a condition. A shorter pause takes CPU from the servers under test.
const POLL_INTERVAL: Duration = Duration::from_millis(15);

/// Polls `condition` until it is true. Panics with `description` after [`TEST_TIMEOUT`].
pub async fn eventually(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    let polling = async {
        while !condition().await {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    };
    tokio::time::timeout(TEST_TIMEOUT, polling)
        .await
        .unwrap_or_else(|_| panic!("timed out waiting until {description}"));
}
