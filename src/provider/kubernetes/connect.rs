//! Finds a Kubernetes cluster's address and credentials, in the pod's service account or in a
//! kubeconfig. No error quotes a kubeconfig or its credential plugin's output, which hold secrets.

use std::error::Error;

use kube::{
    Client, Config,
    client::AuthError,
    config::{Kubeconfig, KubeconfigError},
};

use crate::{config::KubernetesTarget, provider::environment::withheld_variables};

/// What it takes to call one namespace of a cluster.
#[derive(Clone)]
pub struct ClusterConnection {
    pub client: Client,
    /// The API server's host and port, for error messages.
    pub host: String,
    pub namespace: String,
}

/// Builds a client for a cluster, without calling the cluster. This blocks, since it reads files
/// and may run a kubeconfig's credential plugin.
pub fn connect(cluster: &KubernetesTarget) -> Result<ClusterConnection, String> {
    let mut config = load_config(cluster)?;
    // Like the workers, the API server is called directly and never through a proxy.
    config.proxy_url = None;
    // The scaler does its own retrying, and shows the reason.
    config.default_retry = false;
    if let Some(plugin) = &mut config.auth_info.exec {
        let names = withheld_variables(&[]).into_iter();
        plugin.drop_env = Some(names.filter_map(|name| name.into_string().ok()).collect());
    }

    let mut host = config.cluster_url.host().unwrap_or_default().to_owned();
    if let Some(port) = config.cluster_url.port() {
        host = format!("{host}:{port}");
    }
    let namespace = match &cluster.namespace {
        Some(namespace) => namespace.clone(),
        None => config.default_namespace.clone(),
    };
    let client = Client::try_from(config)
        .map_err(|error| format!("cannot call Kubernetes: {}", root_cause(&error)))?;
    Ok(ClusterConnection {
        client,
        host,
        namespace,
    })
}

/// Loads the service account's config if the gateway runs in a pod and names no kubeconfig or
/// context, and otherwise a kubeconfig.
fn load_config(cluster: &KubernetesTarget) -> Result<Config, String> {
    let is_in_pod = std::env::var_os("KUBERNETES_SERVICE_HOST").is_some();
    if is_in_pod && cluster.kubeconfig.is_none() && cluster.context.is_none() {
        return Config::incluster().map_err(|error| {
            format!(
                "this pod's service account cannot be used ({error}); set \
                 automountServiceAccountToken to true"
            )
        });
    }
    load_kubeconfig(cluster).map_err(|error| match error {
        KubeconfigError::Parse(_) => {
            "the kubeconfig is not valid; `kubectl config view` says where".into()
        }
        error => {
            format!("the kubeconfig cannot be used ({error}); check `kubeconfig` and `context`")
        }
    })
}

fn load_kubeconfig(cluster: &KubernetesTarget) -> Result<Config, KubeconfigError> {
    let mut kubeconfig = match &cluster.kubeconfig {
        Some(path) => Kubeconfig::read_from(path)?,
        None => Kubeconfig::read()?,
    };
    if let Some(context) = &cluster.context {
        kubeconfig.current_context = Some(context.clone());
    }
    Config::try_from(kubeconfig)
}

/// Describes the innermost cause of an error, or the first authentication error on the way there.
pub fn root_cause(mut error: &(dyn Error + 'static)) -> String {
    loop {
        if let Some(auth_error) = error.downcast_ref() {
            return describe_auth_error(auth_error);
        }
        match error.source() {
            Some(source) => error = source,
            None => return error.to_string(),
        }
    }
}

/// Describes an authentication error without quoting what a credential plugin printed.
fn describe_auth_error(error: &AuthError) -> String {
    match error {
        AuthError::AuthExecRun { .. } | AuthError::AuthExecParse(_) | AuthError::AuthExec(_) => {
            "the kubeconfig's credential plugin has failed; `kubectl get pods` says why".into()
        }
        AuthError::AuthExecStart(why) => {
            format!("the kubeconfig's credential plugin cannot be run: {why}")
        }
        other => other.to_string(),
    }
}
