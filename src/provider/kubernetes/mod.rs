//! Workers as pods of two containers: the engine and its sidecar.
//!
//! A launch's Secret is made after its pod and belongs to it, so the cluster removes it with the pod whatever becomes
//! of the gateway, which needs no right to read or delete Secrets.

mod api;
mod connect;

mod discovery;
mod manifest;
mod standing;

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use futures_util::future::join_all;
use http::StatusCode;
use serde_json::Value;
use tokio::time::{sleep, timeout};

use self::api::{Api, Failure, Pod};
pub use self::discovery::PodDiscovery;
use super::{Answer, CallFailure, LaunchSpec, List, Presence, Provider};
use crate::{config::Cluster, http::unix_ms, protocol::ids::LaunchId};

const LAUNCH_LABEL: &str = "usher.launch";
/// Annotations, through which a pod can be judged without its group, which may have left the config.
const TEMPLATE: &str = "usher.template";
const TEMPLATE_DIGEST: &str = "usher.template-digest";
const SCHEDULE_TIMEOUT: &str = "usher.schedule-timeout";
/// Tells kubectl too whose log to show.
const ENGINE_NAME: &str = "kubectl.kubernetes.io/default-container";
const SIDECAR: &str = "usher";

/// A worker has drained before it is stopped. The template's own grace period is for evictions.
const GRACE_SECONDS: u32 = 10;
/// Logs come from the pod's node, which may be dead.
const LOG_TIMEOUT: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(500);

pub struct Kubernetes {
    api: Api,
}

impl Provider for Kubernetes {
    fn start<'a>(&'a self, blueprint: &'a LaunchSpec) -> Answer<'a, ()> {
        Box::pin(async move {
            let template = match blueprint
                .group
                .recipe
                .pod
                .as_ref()
                .and_then(|pod| pod.template.as_ref())
            {
                Some(name) => self.api.template(name).await,
                // Either call shows that the cluster answers. If not, the group's place in the budget is free at once.
                None => self.pods_of(&blueprint.id).await.map(|_| Value::Null),
            };
            let template = template.map_err(|failure| CallFailure::Refused(failure.to_string()))?;
            let pod = manifest::pod(blueprint, template).map_err(CallFailure::Refused)?;
            let pod =
                self.api
                    .create("pods", &pod)
                    .await
                    .map_err(|failure| match failure.status {
                        Some(status)
                            if status.is_client_error() && status != StatusCode::CONFLICT =>
                        {
                            CallFailure::Refused(failure.to_string())
                        }
                        _ => failure.into(),
                    })?;
            self.api
                .create("secrets", &manifest::secret(blueprint, &pod))
                .await?;
            Ok(())
        })
    }

    fn suspend<'a>(&'a self, _: &'a LaunchId) -> Answer<'a, ()> {
        Box::pin(async {
            Err(CallFailure::Refused(
                "a pod cannot be kept as a spare".into(),
            ))
        })
    }

    fn resume<'a>(&'a self, id: &'a LaunchId) -> Answer<'a, ()> {
        self.suspend(id)
    }

    fn stop<'a>(&'a self, id: &'a LaunchId) -> Answer<'a, String> {
        Box::pin(async move {
            let mut output = String::new();
            for pod in self.pods_of(id).await? {
                // Its logs go with it.
                output += &self.last_output(&pod).await;
                self.api.delete(&pod, GRACE_SECONDS).await?;
            }
            // Until then it holds its GPUs.
            while !self.pods_of(id).await?.is_empty() {
                sleep(POLL).await;
            }
            Ok(output)
        })
    }

    fn list(&self) -> Answer<'_, List> {
        Box::pin(async move {
            let now = (unix_ms() / 1000).cast_signed();
            let judge = |pod: Pod| {
                let id: LaunchId = pod
                    .metadata
                    .labels
                    .as_ref()?
                    .get(LAUNCH_LABEL)?
                    .parse()
                    .ok()?;
                let made_from = pod
                    .annotation(TEMPLATE)
                    .zip(pod.annotation(TEMPLATE_DIGEST));
                let made_from =
                    made_from.map(|(name, digest)| (name.to_owned(), digest.to_owned()));
                is_of(&pod, &id).then(|| (id, standing::failure(&pod, now), made_from))
            };
            let pods = self.api.pods(LAUNCH_LABEL, judge).await?;
            // After the pods, so that none of them can be newer than the template that it is held against.
            let templates = pods
                .iter()
                .filter_map(|(_, _, made_from)| Some(made_from.as_ref()?.0.clone()))
                .collect();
            let digests = self.digests(templates).await;
            let presence = |failure, made_from: Option<(String, String)>| match (failure, made_from)
            {
                (Some(why), _) => Presence::Failed(why),
                (_, Some((name, old))) if digests.get(&name).is_some_and(|new| *new != old) => {
                    Presence::Outdated
                }
                _ => Presence::Running,
            };
            Ok(pods
                .into_iter()
                .map(|(id, failure, made_from)| (id, presence(failure, made_from)))
                .collect())
        })
    }

    fn list_interval(&self) -> Duration {
        Duration::from_secs(2)
    }
}

impl Kubernetes {
    pub fn new(cluster: &Cluster) -> Self {
        Self {
            api: Api::new(cluster),
        }
    }

    async fn pods_of(&self, id: &LaunchId) -> Result<Vec<Pod>, Failure> {
        self.api
            .pods(&format!("{LAUNCH_LABEL}={id}"), |pod| {
                is_of(&pod, id).then_some(pod)
            })
            .await
    }

    /// A template that is gone or cannot be read is left out: nothing could replace its pods.
    async fn digests(&self, templates: BTreeSet<String>) -> HashMap<String, String> {
        let mut digests = HashMap::new();
        for name in templates {
            if let Ok(template) = self.api.template(&name).await {
                digests.insert(name, manifest::digest(&template));
            }
        }
        digests
    }

    async fn last_output(&self, pod: &Pod) -> String {
        let containers = standing::worth_hearing(pod);
        let logs = join_all(
            containers
                .iter()
                .map(|name| timeout(LOG_TIMEOUT, self.api.last_lines(pod, name))),
        )
        .await;
        logs.into_iter()
            .filter_map(|log| log.ok()?.ok())
            .map(|log| log + "\n")
            .collect()
    }
}

/// A copy that someone has made of a worker's pod has its label, but not its name.
fn is_of(pod: &Pod, id: &LaunchId) -> bool {
    pod.name() == manifest::name(id)
}

impl From<Failure> for CallFailure {
    fn from(failure: Failure) -> Self {
        Self::InDoubt(failure.to_string())
    }
}
