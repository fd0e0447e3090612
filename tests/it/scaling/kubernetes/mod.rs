//! Against the real control plane that `.ci/kubernetes` starts. Gateways have only the rights of the shipped Role.

mod discovery;
mod manifests;
mod pods;

use std::{io::Write, process::Stdio};

use super::*;

/// A file of the cluster's. No test may fall back on the kubeconfig of whoever runs it.
fn cluster_file(name: &str) -> String {
    format!(
        "{}/{name}",
        std::env::var("USHER_TEST_CLUSTER").expect(".ci/kubernetes runs these tests")
    )
}

/// The key with which a gateway reaches the cluster.
pub fn access() -> String {
    format!("kubeconfig = '{}'", cluster_file("gateway.kubeconfig"))
}

/// As the cluster's administrator. Words are split at spaces.
fn try_kubectl(arguments: &str, input: &str) -> Result<String, String> {
    let mut command = Command::new("kubectl");
    command
        .args(["--kubeconfig", &cluster_file("admin.kubeconfig")])
        .args(arguments.split_whitespace());
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child
        .stdin
        .take()
        .unwrap()
        .write_all(input.as_bytes())
        .unwrap();
    let output = child.wait_with_output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() {
        Ok(text(output.stdout))
    } else {
        Err(text(output.stderr))
    }
}

fn kubectl(arguments: &str) -> String {
    try_kubectl(arguments, "").unwrap()
}

fn get(object: &str) -> Value {
    serde_json::from_str(&kubectl(&format!("get {object} -o json"))).unwrap()
}

fn apply(object: &Value) {
    try_kubectl("apply -f -", &object.to_string()).unwrap();
}

/// The pods or Secrets of the launches whose ids start like this, as `KIND/NAME`.
pub fn objects(kind: &str, launch: &str) -> Vec<String> {
    let names = kubectl(&format!("get {kind} -o name"));
    names
        .lines()
        .filter(|name| name.contains(&format!("/usher-{launch}")))
        .map(String::from)
        .collect()
}

pub fn force_delete(launch: &str) {
    for pod in objects("pods", launch) {
        kubectl(&format!(
            "delete {pod} --force --wait=false --ignore-not-found"
        ));
    }
}

fn simulated_engine(flags: &[&str]) -> Value {
    json!({"name": "sim", "image": "usher", "args": ([&["engine", "--listen", "127.0.0.1:8000"], flags].concat())})
}

async fn until_slots(gateway: &Gateway, slots: &[u32]) {
    let has_them = async || {
        gateway
            .workers("engine")
            .await
            .iter()
            .map(|engine| &engine["slots"])
            .eq(slots)
    };
    eventually(&format!("the workers have {slots:?} slots"), has_them).await;
}
