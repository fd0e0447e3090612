//! Keeps the log of each group's last failed worker in a file on the gateway's machine. A group is a
//! kind of worker to start.
//!
//! Stopping a container, a pod or a machine deletes its log, and the status shows only a few lines.

use std::{
    fs::{self, DirBuilder},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use super::{LaunchList, LaunchSpec, MAX_OUTPUT_BYTES, Provider, ProviderFuture};
use crate::protocol::ids::LaunchId;

/// The mode with which a missing log folder is created. An engine may print secrets.
const LOG_DIR_MODE: u32 = 0o700;

/// A provider whose failed workers' output is also written to a file.
pub struct SavesFailureLog {
    pub provider: Arc<dyn Provider>,
    pub log_dir: PathBuf,
}

// A method that the trait gains has to be passed on too, even if it has a default.
#[warn(clippy::missing_trait_methods)]
impl Provider for SavesFailureLog {
    fn start<'a>(&'a self, spec: &'a LaunchSpec) -> ProviderFuture<'a, ()> {
        self.provider.start(spec)
    }

    fn suspend<'a>(&'a self, id: &'a LaunchId) -> ProviderFuture<'a, ()> {
        self.provider.suspend(id)
    }

    fn resume<'a>(&'a self, id: &'a LaunchId) -> ProviderFuture<'a, ()> {
        self.provider.resume(id)
    }

    fn stop<'a>(&'a self, id: &'a LaunchId) -> ProviderFuture<'a, String> {
        self.provider.stop(id)
    }

    fn stop_failed<'a>(&'a self, id: &'a LaunchId) -> ProviderFuture<'a, String> {
        Box::pin(async move {
            let output = self.provider.stop_failed(id).await?;
            // A stop that is repeated finds nothing, and must not empty the file.
            if !output.trim().is_empty() {
                let path = self.log_dir.join(format!("{}.failed", id.group()));
                let saved = create_log_dir(&self.log_dir)
                    .and_then(|()| fs::write(&path, end_of_log(output.as_bytes())));
                // A gateway in a container often has no folder to write to.
                if let Err(error) = saved {
                    tracing::debug!("cannot save the log of {id} as {}: {error}", path.display());
                }
            }
            Ok(output)
        })
    }

    fn list(&self) -> ProviderFuture<'_, LaunchList> {
        self.provider.list()
    }

    fn list_interval(&self) -> Duration {
        self.provider.list_interval()
    }

    fn true_price(&self, id: &LaunchId) -> Option<f64> {
        self.provider.true_price(id)
    }

    fn expect_start(&self, id: &LaunchId, ago: Duration) {
        self.provider.expect_start(id, ago);
    }
}

pub fn create_log_dir(log_dir: &Path) -> io::Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(LOG_DIR_MODE)
        .create(log_dir)
}

/// Returns the last [`MAX_OUTPUT_BYTES`] of a log as text.
pub fn end_of_log(log: &[u8]) -> String {
    String::from_utf8_lossy(&log[log.len().saturating_sub(MAX_OUTPUT_BYTES)..]).into()
}
