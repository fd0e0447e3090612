//! Finds a cluster's address and credentials. No error quotes a kubeconfig or what its plugin prints.

use kube::{
    Client, Config,
    client::AuthError,
    config::{Kubeconfig, KubeconfigError},
};

use crate::config::Cluster;

#[derive(Clone)]
pub struct Connection {
    pub client: Client,
    /// For messages.
    pub host: String,
    pub namespace: String,
}

/// It blocks, since it reads files and may run a kubeconfig's plugin. It does not call the cluster.
pub fn connect(cluster: &Cluster) -> Result<Connection, String> {
    let is_in_pod = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
    let mut config = match cluster {
        Cluster { kubeconfig: None, context: None, .. } if is_in_pod => Config::incluster().map_err(|error| {
            format!("this pod's service account cannot be used ({error}); set automountServiceAccountToken to true")
        })?,
        _ => from_kubeconfig(cluster).map_err(|error| match error {
            KubeconfigError::Parse(_) => "the kubeconfig is not valid; `kubectl config view` says where".into(),
            error => format!("the kubeconfig cannot be used ({error}); check `kubeconfig` and `context`"),
        })?,
    };
    // Like workers, the API server is called directly. The scaler does its own retrying, and shows the reason.
    (config.proxy_url, config.default_retry) = (None, false);
    let url = &config.cluster_url;
    let host = url.host().unwrap_or_default().to_owned()
        + &url
            .port()
            .map(|port| format!(":{port}"))
            .unwrap_or_default();
    let namespace = cluster
        .namespace
        .clone()
        .unwrap_or_else(|| config.default_namespace.clone());
    let client = Client::try_from(config)
        .map_err(|error| format!("cannot call Kubernetes: {}", cause(&error)))?;
    Ok(Connection {
        client,
        host,
        namespace,
    })
}

fn from_kubeconfig(cluster: &Cluster) -> Result<Config, KubeconfigError> {
    let mut file = cluster
        .kubeconfig
        .as_ref()
        .map_or_else(Kubeconfig::read, Kubeconfig::read_from)?;
    file.current_context = cluster.context.clone().or(file.current_context);
    Config::try_from(file)
}

/// What went wrong at the bottom of an error.
pub fn cause(mut error: &(dyn std::error::Error + 'static)) -> String {
    loop {
        match (error.downcast_ref(), error.source()) {
            (
                Some(
                    AuthError::AuthExecRun { .. }
                    | AuthError::AuthExecParse(_)
                    | AuthError::AuthExec(_),
                ),
                _,
            ) => {
                return "the kubeconfig's credential plugin has failed; `kubectl get pods` says why".into();
            }
            (Some(AuthError::AuthExecStart(why)), _) => {
                return format!("the kubeconfig's credential plugin cannot be run: {why}");
            }
            (Some(failure), _) => return failure.to_string(),
            (None, Some(deeper)) => error = deeper,
            (None, None) => return error.to_string(),
        }
    }
}
