//! The calls to an API server, each bounded in time and size. config/kubernetes/rbac.yaml allows just these.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::StatusCode;
use k8s_openapi::{
    api::core::v1::PodStatus,
    apimachinery::pkg::apis::meta::v1::{ListMeta, ObjectMeta},
};
use kube::{
    api::{DeleteParams, GetParams, ListParams, LogParams, PostParams, Preconditions},
    core::{Request, request},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::{sync::Mutex, time::timeout};

use super::connect::{Connection, cause, connect};
use crate::{config::Cluster, provider::OUTPUT_BYTES, text::excerpt};

/// Admission webhooks get 10 s by default.
const TIMEOUT: Duration = Duration::from_secs(15);
const PAGE: u32 = 250;
const MAX_PAGES: u32 = 80;
const MAX_REPLY: usize = 32 << 20;

/// A pod without its spec, which is most of its size.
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
        self.metadata
            .annotations
            .as_ref()?
            .get(key)
            .map(String::as_str)
    }
}

#[derive(Deserialize)]
struct Page {
    metadata: ListMeta,
    items: Vec<Pod>,
}

#[derive(Debug, thiserror::Error)]
#[error("{why}")]
pub struct Failure {
    /// `None` if there was no answer.
    pub status: Option<StatusCode>,
    why: String,
}

impl From<String> for Failure {
    fn from(why: String) -> Self {
        Self { status: None, why }
    }
}

pub struct Api {
    cluster: Cluster,
    /// Made at the first call, so that a cluster that is down or a missing kubeconfig cannot stop the gateway's start.
    connection: Arc<Mutex<Option<Connection>>>,
}

impl Api {
    pub fn new(cluster: &Cluster) -> Self {
        Self {
            cluster: cluster.clone(),
            connection: Arc::default(),
        }
    }

    /// Keeps only what `pick` makes of each pod, so that no more than a page of them is held at once.
    pub async fn pods<T>(
        &self,
        labels: &str,
        mut pick: impl FnMut(Pod) -> Option<T>,
    ) -> Result<Vec<T>, Failure> {
        let (mut params, mut picked) =
            (ListParams::default().labels(labels).limit(PAGE), Vec::new());
        for _ in 0..MAX_PAGES {
            let page: Page = read(&self.call("pods", |pods| pods.list(&params)).await?)?;
            picked.extend(page.items.into_iter().filter_map(&mut pick));
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(picked);
            }
        }
        Err(format!(
            "more than {} pods have the labels {labels}; narrow them",
            PAGE * MAX_PAGES
        )
        .into())
    }

    /// As plain JSON, which keeps the fields of Kubernetes releases that are newer than this build.
    pub async fn template(&self, name: &str) -> Result<Value, Failure> {
        let object: Value = read(
            &self
                .call("podtemplates", |all| all.get(name, &GetParams::default()))
                .await?,
        )?;
        Ok(object["template"].clone())
    }

    pub async fn create(&self, resource: &str, object: &Value) -> Result<ObjectMeta, Failure> {
        #[derive(Deserialize)]
        struct Created {
            metadata: ObjectMeta,
        }
        let reply = self
            .call(resource, |all| {
                all.create(&PostParams::default(), object.to_string().into())
            })
            .await?;
        read(&reply).map(|created: Created| created.metadata)
    }

    /// Deletes this very pod, and not a later one of its name.
    pub async fn delete(&self, pod: &Pod, grace_seconds: u32) -> Result<(), Failure> {
        let same_pod = Preconditions {
            uid: pod.metadata.uid.clone(),
            resource_version: None,
        };
        let params = DeleteParams::default()
            .grace_period(grace_seconds)
            .preconditions(same_pod);
        match self
            .call("pods", |pods| pods.delete(pod.name(), &params))
            .await
        {
            Ok(_)
            | Err(Failure {
                status: Some(StatusCode::NOT_FOUND),
                ..
            }) => Ok(()),
            Err(failure) => Err(failure),
        }
    }

    pub async fn last_lines(&self, pod: &Pod, container: &str) -> Result<String, Failure> {
        let params = LogParams {
            container: Some(container.into()),
            tail_lines: Some(20),
            limit_bytes: Some(OUTPUT_BYTES as i64),
            ..LogParams::default()
        };
        Ok(String::from_utf8_lossy(
            &self
                .call("pods", |pods| pods.logs(pod.name(), &params))
                .await?,
        )
        .into())
    }

    async fn call(
        &self,
        resource: &str,
        build: impl FnOnce(Request) -> Result<http::Request<Vec<u8>>, request::Error>,
    ) -> Result<Bytes, Failure> {
        let Connection {
            client,
            host,
            namespace,
        } = timeout(TIMEOUT, self.connection()).await.map_err(|_| {
            format!("the credentials for Kubernetes were not to be had within {TIMEOUT:?}")
        })??;
        let request = build(Request::new(format!(
            "/api/v1/namespaces/{namespace}/{resource}"
        )))
        .map_err(|error| format!("cannot make a request to Kubernetes: {error}"))?;
        let exchange = async {
            let (head, body) = client
                .send(request.map(Into::into))
                .await
                .map_err(|why| cause(&why))?
                .into_parts();
            let body = axum::body::to_bytes(axum::body::Body::new(body), MAX_REPLY).await;
            Ok((head.status, body.map_err(|why| cause(&why))?))
        };
        let failure = match timeout(TIMEOUT, exchange)
            .await
            .unwrap_or_else(|_| Err(format!("none in {TIMEOUT:?}")))
        {
            Ok((status, body)) if status.is_success() => return Ok(body),
            Ok((status, body)) => refusal(status, &body),
            Err(why) => format!("no answer from Kubernetes at {host}: {why}").into(),
        };
        // The address, the certificates or the token may have been renewed since they were read.
        if matches!(failure.status, None | Some(StatusCode::UNAUTHORIZED))
            && let Ok(mut connection) = self.connection.try_lock()
        {
            *connection = None;
        }
        Err(failure)
    }

    async fn connection(&self) -> Result<Connection, String> {
        let mut slot = self.connection.clone().lock_owned().await;
        if let Some(connection) = &*slot {
            return Ok(connection.clone());
        }
        // The thread keeps the lock, so that a plugin that hangs takes one thread and not one for each call.
        let cluster = self.cluster.clone();
        let connecting =
            tokio::task::spawn_blocking(move || Ok(slot.insert(connect(&cluster)?).clone()));
        connecting
            .await
            .unwrap_or_else(|error| Err(format!("cannot connect to Kubernetes: {error}")))
    }
}

fn refusal(status: StatusCode, body: &[u8]) -> Failure {
    let reply: Value = serde_json::from_slice(body).unwrap_or_default();
    let message = reply["message"]
        .as_str()
        .map_or_else(|| format!("HTTP {status}"), |text| excerpt(text, 320));
    let fix = match status {
        StatusCode::UNAUTHORIZED => "; renew the gateway's credentials",
        // A quota or an admission policy gives the same status.
        StatusCode::FORBIDDEN if message.contains(" cannot ") => {
            "; grant it the Role in config/kubernetes/rbac.yaml"
        }
        _ => "",
    };
    Failure {
        status: Some(status),
        why: format!("Kubernetes says: {message}{fix}"),
    }
}

/// serde's own message could quote a Secret.
fn read<T: DeserializeOwned>(reply: &[u8]) -> Result<T, Failure> {
    let unreadable =
        "the answer is not that of a Kubernetes API server; check `kubeconfig` and `context`";
    serde_json::from_slice(reply).map_err(|_| unreadable.to_owned().into())
}
