//! Keeps looking in Kubernetes for the engines that one `[[endpoints.discover]]` table of the
//! config describes.

use std::time::Duration;

use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    config::{AllowList, BareWorker, DiscoveryConfig},
    gateway::ticks::every,
    provider::PodDiscovery,
};

/// The time between two listings of the cluster's pods.
const LIST_INTERVAL: Duration = Duration::from_secs(2);

/// The task that follows one table. Dropping this ends the task.
pub struct DiscoveryTask {
    pub settings: DiscoveryConfig,
    /// The engines of the last listing that succeeded, without those whose address is not allowed.
    /// An outage of the cluster's API therefore removes none.
    pub engines: watch::Receiver<Vec<BareWorker>>,
    _task: AbortOnDropHandle<()>,
}

impl DiscoveryTask {
    /// Starts the task. Until its first listing, it gives `initial` as the engines.
    pub fn start(
        settings: &DiscoveryConfig,
        allowed: &AllowList,
        initial: Vec<BareWorker>,
    ) -> Self {
        let (sender, engines) = watch::channel(initial);
        let task = keep_listing(settings.clone(), allowed.clone(), sender);
        Self {
            settings: settings.clone(),
            engines,
            _task: AbortOnDropHandle::new(tokio::spawn(task)),
        }
    }
}

async fn keep_listing(
    settings: DiscoveryConfig,
    allowed: AllowList,
    sender: watch::Sender<Vec<BareWorker>>,
) {
    let pods = PodDiscovery::new(&settings);
    let mut ticks = every(LIST_INTERVAL);
    let mut last_problem = None;
    loop {
        ticks.tick().await;
        let problem = list_once(&pods, &allowed, &sender).await.err();
        if let Some(reason) = &problem
            && problem != last_problem
        {
            tracing::warn!(
                endpoint = &*settings.endpoint,
                "cannot discover engines: {reason}"
            );
        }
        last_problem = problem;
    }
}

/// Lists the engines, and publishes those whose address is allowed.
///
/// The error says why the listing failed, or why an engine was left out of it.
async fn list_once(
    pods: &PodDiscovery,
    allowed: &AllowList,
    sender: &watch::Sender<Vec<BareWorker>>,
) -> Result<(), String> {
    let mut result = Ok(());
    let mut engines = Vec::new();
    for worker in pods.find().await? {
        match allowed.check_url(&worker.engine.url) {
            Ok(()) => engines.push(worker),
            Err(reason) => result = Err(reason),
        }
    }
    if *sender.borrow() != engines {
        sender.send_replace(engines);
    }
    result
}
