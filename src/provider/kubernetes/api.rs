//! A client for the few calls that usher makes to a Kubernetes API server, each bounded in time and
//! size. The Role in `config/kubernetes/rbac.yaml` allows exactly these calls.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::StatusCode;
use k8s_openapi::{
    api::core::v1::PodStatus,
    apimachinery::pkg::apis::meta::v1::{ListMeta, ObjectMeta},
};
use kube::{
    Client,
    api::{DeleteParams, GetParams, ListParams, LogParams, PostParams, Preconditions},
    core::{Request, request},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::{sync::Mutex, time::timeout};

use super::connect::{ClusterConnection, connect, root_cause};
use crate::{
    config::KubernetesTarget,
    provider::{LOG_TAIL_LINES, MAX_LOG_REPLY_BYTES, failure_log::end_of_log},
    text::excerpt,
};

/// The timeout of each call. It leaves time for an admission webhook, which gets 10 s by default.
const TIMEOUT: Duration = Duration::from_secs(15);
/// Pods are listed a page at a time, which bounds the size of each response.
const PODS_PER_PAGE: u32 = 250;
/// A list gives up after this many pages, which is 20,000 pods.
const MAX_PAGES: u32 = 80;
/// The largest response that is read. It allows about 130 kB for each pod of a page.
const MAX_RESPONSE_BYTES: usize = 32 << 20;
/// How many characters of the API server's own error message are quoted.
const MAX_MESSAGE_CHARS: usize = 320;

/// A pod without its spec, which is most of its size and which usher never reads.
#[derive(Debug, Deserialize)]
pub struct Pod {
    pub metadata: ObjectMeta,
    #[serde(default)]
    pub status: PodStatus,
}

impl Pod {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        let annotations = self.metadata.annotations.as_ref()?;
        annotations.get(key).map(String::as_str)
    }
}

/// One page of a list of pods.
#[derive(Deserialize)]
struct PodPage {
    metadata: ListMeta,
    items: Vec<Pod>,
}

/// The part that usher reads of an object that it has created.
#[derive(Deserialize)]
struct CreatedObject {
    metadata: ObjectMeta,
}

/// Why a call to the API server failed.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct KubernetesError {
    /// The status with which the server refused the call, or `None` for any other failure.
    pub status: Option<StatusCode>,
    message: String,
}

impl KubernetesError {
    fn without_status(message: impl Into<String>) -> Self {
        Self {
            status: None,
            message: message.into(),
        }
    }

    /// Describes an error response, with the likely fix where there is one.
    fn from_response(status: StatusCode, body: &[u8]) -> Self {
        let body: Value = serde_json::from_slice(body).unwrap_or_default();
        let message = match body["message"].as_str() {
            Some(text) => excerpt(text, MAX_MESSAGE_CHARS),
            None => format!("HTTP {status}"),
        };
        let fix = match status {
            StatusCode::UNAUTHORIZED => "; renew the gateway's credentials",
            // A quota or an admission policy also gives 403. Only RBAC says "User … cannot …".
            StatusCode::FORBIDDEN if message.contains(" cannot ") => {
                "; grant it the Role in config/kubernetes/rbac.yaml"
            }
            _ => "",
        };
        Self {
            status: Some(status),
            message: format!("Kubernetes says: {message}{fix}"),
        }
    }
}

/// Calls the API server about one namespace of one cluster.
pub struct ApiClient {
    cluster: KubernetesTarget,
    /// The connection is made at the first call, so that a cluster that is down or a missing
    /// kubeconfig cannot keep the gateway from starting.
    connection: Arc<Mutex<Option<ClusterConnection>>>,
}

impl ApiClient {
    pub fn new(cluster: &KubernetesTarget) -> Self {
        Self {
            cluster: cluster.clone(),
            connection: Arc::default(),
        }
    }

    /// Lists the pods that match a label selector, and returns what `extract` makes of each. No
    /// more than one page of whole pods is in memory at a time.
    pub async fn list_pods<T>(
        &self,
        selector: &str,
        mut extract: impl FnMut(Pod) -> Option<T>,
    ) -> Result<Vec<T>, KubernetesError> {
        let mut params = ListParams::default().labels(selector).limit(PODS_PER_PAGE);
        let mut extracted = Vec::new();
        for _ in 0..MAX_PAGES {
            let body = self.call("pods", |pods| pods.list(&params)).await?;
            let page: PodPage = parse_response(&body)?;
            extracted.extend(page.items.into_iter().filter_map(&mut extract));
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(extracted);
            }
        }
        let max_pods = PODS_PER_PAGE * MAX_PAGES;
        Err(KubernetesError::without_status(format!(
            "more than {max_pods} pods have the labels {selector}; narrow them"
        )))
    }

    /// Returns the `template` of a PodTemplate. It is plain JSON, which keeps the fields of
    /// Kubernetes releases that are newer than this build.
    pub async fn pod_template(&self, name: &str) -> Result<Value, KubernetesError> {
        Ok(self.pod_template_object(name).await?["template"].clone())
    }

    /// Returns the unique id of a PodTemplate, or `None` if it is missing or may not be read.
    pub async fn pod_template_uid(&self, name: &str) -> Result<Option<String>, KubernetesError> {
        match self.pod_template_object(name).await {
            Ok(object) => Ok(object["metadata"]["uid"].as_str().map(String::from)),
            Err(KubernetesError {
                status: Some(StatusCode::NOT_FOUND | StatusCode::FORBIDDEN),
                ..
            }) => Ok(None),
            Err(error) => Err(error),
        }
    }

    async fn pod_template_object(&self, name: &str) -> Result<Value, KubernetesError> {
        let params = GetParams::default();
        let body = self
            .call("podtemplates", |templates| templates.get(name, &params))
            .await?;
        parse_response(&body)
    }

    /// Creates an object of a resource such as `pods`, and returns the metadata that it was given.
    pub async fn create(
        &self,
        resource: &str,
        object: &Value,
    ) -> Result<ObjectMeta, KubernetesError> {
        let body = self
            .call(resource, |collection| {
                collection.create(&PostParams::default(), object.to_string().into())
            })
            .await?;
        let created: CreatedObject = parse_response(&body)?;
        Ok(created.metadata)
    }

    /// Deletes this very pod, and never a later one of the same name. It succeeds if no pod has
    /// that name.
    pub async fn delete_pod(&self, pod: &Pod, grace_seconds: u32) -> Result<(), KubernetesError> {
        let same_pod = Preconditions {
            uid: pod.metadata.uid.clone(),
            resource_version: None,
        };
        let params = DeleteParams::default()
            .grace_period(grace_seconds)
            .preconditions(same_pod);
        let result = self
            .call("pods", |pods| pods.delete(pod.name(), &params))
            .await;
        match result {
            Err(error) if error.status != Some(StatusCode::NOT_FOUND) => Err(error),
            _ => Ok(()),
        }
    }

    /// Returns the last lines that one of a pod's containers printed.
    pub async fn log_tail(&self, pod: &Pod, container: &str) -> Result<String, KubernetesError> {
        let params = LogParams {
            container: Some(container.into()),
            tail_lines: Some(LOG_TAIL_LINES.into()),
            limit_bytes: Some(MAX_LOG_REPLY_BYTES as i64),
            ..LogParams::default()
        };
        let body = self
            .call("pods", |pods| pods.logs(pod.name(), &params))
            .await?;
        Ok(end_of_log(&body))
    }

    /// Sends the request that `build` makes for a resource in the namespace, and returns the body
    /// of a successful response.
    async fn call(
        &self,
        resource: &str,
        build: impl FnOnce(Request) -> Result<http::Request<Vec<u8>>, request::Error>,
    ) -> Result<Bytes, KubernetesError> {
        let Ok(connection) = timeout(TIMEOUT, self.get_or_connect()).await else {
            return Err(KubernetesError::without_status(format!(
                "the credentials for Kubernetes were not to be had within {TIMEOUT:?}"
            )));
        };
        let ClusterConnection {
            client,
            host,
            namespace,
        } = connection.map_err(KubernetesError::without_status)?;
        let path = format!("/api/v1/namespaces/{namespace}/{resource}");
        let request = build(Request::new(path)).map_err(|error| {
            KubernetesError::without_status(format!("cannot make a request to Kubernetes: {error}"))
        })?;

        let response = timeout(TIMEOUT, send(&client, request))
            .await
            .unwrap_or_else(|_| Err(format!("none in {TIMEOUT:?}")));
        let error = match response {
            Ok((status, body)) if status.is_success() => return Ok(body),
            Ok((status, body)) => KubernetesError::from_response(status, &body),
            Err(why) => KubernetesError::without_status(format!(
                "no answer from Kubernetes at {host}: {why}"
            )),
        };
        // The address, the certificates or the token may have been renewed since they were read,
        // so the next call connects afresh.
        if matches!(error.status, None | Some(StatusCode::UNAUTHORIZED))
            && let Ok(mut cached) = self.connection.try_lock()
        {
            *cached = None;
        }
        Err(error)
    }

    async fn get_or_connect(&self) -> Result<ClusterConnection, String> {
        let mut cached = self.connection.clone().lock_owned().await;
        if let Some(connection) = &*cached {
            return Ok(connection.clone());
        }
        // The blocking thread keeps the lock, so a credential plugin that hangs ties up one thread
        // and not one for each call.
        let cluster = self.cluster.clone();
        let connecting = tokio::task::spawn_blocking(move || {
            let connection = connect(&cluster)?;
            *cached = Some(connection.clone());
            Ok(connection)
        });
        connecting
            .await
            .unwrap_or_else(|error| Err(format!("cannot connect to Kubernetes: {error}")))
    }
}

/// Sends a request, and returns the response's status and whole body.
async fn send(
    client: &Client,
    request: http::Request<Vec<u8>>,
) -> Result<(StatusCode, Bytes), String> {
    let response = client
        .send(request.map(Into::into))
        .await
        .map_err(|error| root_cause(&error))?;
    let (head, body) = response.into_parts();
    let body = axum::body::to_bytes(axum::body::Body::new(body), MAX_RESPONSE_BYTES)
        .await
        .map_err(|error| root_cause(&error))?;
    Ok((head.status, body))
}

/// Parses a response body. The error leaves out serde's own message, which could quote a Secret.
fn parse_response<T: DeserializeOwned>(body: &[u8]) -> Result<T, KubernetesError> {
    serde_json::from_slice(body).map_err(|_| {
        KubernetesError::without_status(
            "the answer is not that of a Kubernetes API server; check `kubeconfig` and `context`",
        )
    })
}
