//! The Kubernetes provider: runs each worker as a pod of two containers, the engine and its
//! sidecar. This folder also has the discovery of engines that something else runs in a cluster.
//!
//! A *launch* is one worker that the scaler has ordered, and its *group* is the kind of worker. A
//! launch's environment variables, among them the token with which it joins the gateway, go in a
//! Secret. That is created after the pod and is owned by it, so the cluster removes both together
//! whatever becomes of the gateway. The gateway therefore needs no right to read or delete Secrets.

mod api;
mod connect;
mod discovery;
mod image_pull;
mod manifest;
mod pod_health;

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use futures_util::future::join_all;
use http::StatusCode;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::{sleep, timeout};

pub use self::discovery::PodDiscovery;
use self::{
    api::{ApiClient, KubernetesError, Pod},
    image_pull::PullRetries,
};
use super::{
    LaunchList, ListedState, Provider, ProviderError, ProviderFuture, launch_spec::LaunchSpec,
};
use crate::{clock::unix_ms, config::KubernetesTarget, protocol::ids::LaunchId};

/// The label that holds a pod's launch id.
const LAUNCH_LABEL: &str = "usher.launch";

// The annotations let a pod be judged without its group, which may have left the config.
/// The annotation that names the PodTemplate from which a pod was made.
const TEMPLATE_ANNOTATION: &str = "usher.template";
/// The annotation that holds a digest of that PodTemplate as it was when the pod was made.
const TEMPLATE_DIGEST_ANNOTATION: &str = "usher.template-digest";
/// The annotation that says how long a pod may wait for a node.
const SCHEDULE_TIMEOUT_ANNOTATION: &str = "usher.schedule-timeout";
/// The annotation that names the engine's container. It also tells kubectl whose log to show.
const ENGINE_CONTAINER_ANNOTATION: &str = "kubectl.kubernetes.io/default-container";

/// The PodTemplate that owns every worker's pod, if the namespace has it. `kubectl drain` refuses a
/// pod that has no owner. This kind of object does nothing by itself, and the gateway may read it.
const OWNER_TEMPLATE: &str = "usher-workers";

/// The name of the sidecar's container.
const SIDECAR_CONTAINER: &str = "usher";

/// The grace period when usher deletes a pod. It is short because any draining has come before.
/// The template's own grace period is for evictions.
const DELETE_GRACE_SECONDS: u32 = 10;
/// How long to wait for a container's log. Logs come from the pod's node, which may be dead.
const LOG_TIMEOUT: Duration = Duration::from_secs(5);
/// How often a stop checks whether the deleted pod is gone.
const DELETE_POLL_INTERVAL: Duration = Duration::from_millis(500);
const LIST_INTERVAL: Duration = Duration::from_secs(2);

/// Starts workers in one namespace of a cluster.
pub struct KubernetesProvider {
    api: ApiClient,
    pull_retries: Mutex<PullRetries>,
}

impl Provider for KubernetesProvider {
    fn start<'a>(&'a self, spec: &'a LaunchSpec) -> ProviderFuture<'a, ()> {
        Box::pin(async move {
            let refusal = |error: KubernetesError| ProviderError::Refused(error.to_string());
            let pod_template = self.fetch_template_or_ping(spec).await.map_err(refusal)?;
            let owner_uid = self
                .api
                .pod_template_uid(OWNER_TEMPLATE)
                .await
                .map_err(refusal)?;
            let pod = manifest::pod(spec, pod_template, owner_uid.as_deref())
                .map_err(ProviderError::Refused)?;
            let created_pod = self
                .api
                .create("pods", &pod)
                .await
                .map_err(classify_create_error)?;
            let secret = manifest::secret(spec, &created_pod);
            self.api.create("secrets", &secret).await?;
            Ok(())
        })
    }

    fn suspend<'a>(&'a self, _: &'a LaunchId) -> ProviderFuture<'a, ()> {
        refuse_spares()
    }

    fn resume<'a>(&'a self, _: &'a LaunchId) -> ProviderFuture<'a, ()> {
        refuse_spares()
    }

    fn stop<'a>(&'a self, id: &'a LaunchId) -> ProviderFuture<'a, String> {
        Box::pin(async move {
            let mut output = String::new();
            for pod in self.pods_of_launch(id).await? {
                // The logs are read first, since they are deleted with the pod.
                output += &self.last_output(&pod).await;
                self.api.delete_pod(&pod, DELETE_GRACE_SECONDS).await?;
            }
            // A pod holds its GPUs until it is gone.
            while !self.pods_of_launch(id).await?.is_empty() {
                sleep(DELETE_POLL_INTERVAL).await;
            }
            Ok(output)
        })
    }

    fn list(&self) -> ProviderFuture<'_, LaunchList> {
        Box::pin(async move {
            let unix_seconds = (unix_ms() / 1000).cast_signed();
            let mut pods = self
                .api
                .list_pods(LAUNCH_LABEL, |pod| PodSummary::of(&pod, unix_seconds))
                .await?;
            self.fail_hopeless_pulls(&mut pods, unix_seconds);
            // The templates are read after the pods, so that no pod can be newer than the template
            // that it is compared with.
            let current_digests = self.template_digests(&pods).await;
            Ok(pods
                .into_iter()
                .map(|pod| (pod.id.clone(), pod.into_state(&current_digests)))
                .collect())
        })
    }

    fn list_interval(&self) -> Duration {
        LIST_INTERVAL
    }
}

impl KubernetesProvider {
    pub fn new(cluster: &KubernetesTarget) -> Self {
        Self {
            api: ApiClient::new(cluster),
            pull_retries: Mutex::default(),
        }
    }

    /// Returns the group's PodTemplate, or null if it names none.
    ///
    /// It calls the cluster in either case. If the cluster is down, the start then fails before
    /// anything can have been created, which frees the launch's share of `max_price_per_hour` at
    /// once.
    async fn fetch_template_or_ping(&self, spec: &LaunchSpec) -> Result<Value, KubernetesError> {
        if let Some(pod_settings) = &spec.group.template.pod
            && let Some(name) = &pod_settings.template
        {
            return self.api.pod_template(name).await;
        }
        self.pods_of_launch(&spec.id).await?;
        Ok(Value::Null)
    }

    /// Marks the pods as failed whose image has failed to pull for too long.
    fn fail_hopeless_pulls(&self, pods: &mut [PodSummary], unix_seconds: i64) {
        let mut retries = self.pull_retries.lock();
        let failing = pods.iter().filter(|pod| pod.pull_error.is_some());
        retries.update(failing.map(|pod| &pod.id), unix_seconds);
        for pod in pods {
            if pod.failure.is_none() && retries.has_run_out(&pod.id, unix_seconds) {
                pod.failure = pod.pull_error.take();
            }
        }
    }

    /// Returns the launch's pod, if it exists.
    async fn pods_of_launch(&self, id: &LaunchId) -> Result<Vec<Pod>, KubernetesError> {
        let selector = format!("{LAUNCH_LABEL}={id}");
        self.api
            .list_pods(&selector, |pod| is_pod_of_launch(&pod, id).then_some(pod))
            .await
    }

    /// Returns the present digest of each template that these pods were made from, by its name. A
    /// pod with another digest is listed as outdated, and gets replaced. A template that is gone or
    /// cannot be read is left out, since no replacement could be made from it.
    async fn template_digests(&self, pods: &[PodSummary]) -> HashMap<String, String> {
        let names: BTreeSet<&String> = pods
            .iter()
            .filter_map(|pod| Some(&pod.template.as_ref()?.name))
            .collect();
        let mut digests = HashMap::new();
        for name in names {
            if let Ok(template) = self.api.pod_template(name).await {
                digests.insert(name.clone(), manifest::template_digest(&template));
            }
        }
        digests
    }

    /// Returns the last lines of those logs of a pod that can be read in time.
    async fn last_output(&self, pod: &Pod) -> String {
        let requests = pod_health::containers_to_show_logs_of(pod)
            .into_iter()
            .map(|container| timeout(LOG_TIMEOUT, self.api.log_tail(pod, container)));
        let mut output = String::new();
        for result in join_all(requests).await {
            if let Ok(Ok(log)) = result {
                output += &log;
                output.push('\n');
            }
        }
        output
    }
}

/// What a list needs to keep of a launch's pod.
struct PodSummary {
    id: LaunchId,
    /// Why the pod counts as failed, if it does.
    failure: Option<String>,
    /// Why the last pull of one of its images has failed, while the node goes on trying.
    pull_error: Option<String>,
    /// The PodTemplate that the pod was made from, if any.
    template: Option<TemplateVersion>,
}

/// A PodTemplate as it was at one time.
struct TemplateVersion {
    name: String,
    digest: String,
}

impl PodSummary {
    /// Summarizes a pod, or returns `None` if it is not the pod of a launch.
    fn of(pod: &Pod, unix_seconds: i64) -> Option<Self> {
        let label = pod.metadata.labels.as_ref()?.get(LAUNCH_LABEL)?;
        let id: LaunchId = label.parse().ok()?;
        if !is_pod_of_launch(pod, &id) {
            return None;
        }
        let name = pod.annotation(TEMPLATE_ANNOTATION);
        let digest = pod.annotation(TEMPLATE_DIGEST_ANNOTATION);
        Some(Self {
            id,
            failure: pod_health::failure(pod, unix_seconds),
            pull_error: pod_health::pull_error(pod),
            template: name.zip(digest).map(|(name, digest)| TemplateVersion {
                name: name.into(),
                digest: digest.into(),
            }),
        })
    }

    /// Returns the launch's state, given each template's present digest by its name.
    fn into_state(self, current_digests: &HashMap<String, String>) -> ListedState {
        if let Some(why) = self.failure {
            return ListedState::Failed(why);
        }
        if let Some(template) = &self.template
            && let Some(current_digest) = current_digests.get(&template.name)
            && *current_digest != template.digest
        {
            return ListedState::Outdated(current_digest.as_str().into());
        }
        ListedState::Running
    }
}

/// Returns whether a pod with a launch's label is that launch's own. A copy that someone has made
/// of the pod has its label, but not its name.
fn is_pod_of_launch(pod: &Pod, id: &LaunchId) -> bool {
    pod.name() == manifest::object_name(id)
}

/// Refuses to suspend or resume a pod. A spare is a worker that is kept suspended.
fn refuse_spares() -> ProviderFuture<'static, ()> {
    let refusal = ProviderError::Refused("a pod cannot be kept as a spare".into());
    Box::pin(async { Err(refusal) })
}

/// Tells whether a failed request for a pod may have left one. A 4xx status means that none was
/// created, except for 409, which means that a pod of that name exists.
fn classify_create_error(error: KubernetesError) -> ProviderError {
    match error.status {
        Some(status) if status.is_client_error() && status != StatusCode::CONFLICT => {
            ProviderError::Refused(error.to_string())
        }
        _ => error.into(),
    }
}

impl From<KubernetesError> for ProviderError {
    fn from(error: KubernetesError) -> Self {
        Self::OutcomeUnknown(error.to_string())
    }
}
