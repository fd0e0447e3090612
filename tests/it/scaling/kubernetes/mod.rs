//! Tests against the real Kubernetes control plane that `.ci/kubernetes` starts, and their helpers.
//! Gateways have only the rights of the Role that usher ships in `config/kubernetes`.
//!
//! A launch is one worker that a gateway has ordered. Here it is a pod and a Secret, both named
//! `usher-ID`.

mod discovery;
mod manifests;
mod pods;

use std::{io::Write, process::Stdio};

use super::*;

/// Returns the path of a file that `.ci/kubernetes` made for the test cluster. Panics if there is
/// no such cluster, so that no test can fall back on the kubeconfig of whoever runs it.
fn cluster_file(name: &str) -> String {
    format!(
        "{}/{name}",
        std::env::var("USHER_TEST_CLUSTER").expect(".ci/kubernetes runs these tests")
    )
}

/// Returns the line of TOML with which a gateway reaches the test cluster.
pub fn kubeconfig_toml() -> String {
    format!("kubeconfig = '{}'", cluster_file("gateway.kubeconfig"))
}

/// Runs `kubectl` as the cluster's administrator, with `input` as its standard input. Returns its
/// standard output, or its standard error if it fails. Arguments are split at whitespace.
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

/// Runs a `kubectl` command that must succeed, and returns its output.
fn kubectl(arguments: &str) -> String {
    try_kubectl(arguments, "").unwrap()
}

/// Returns the JSON of an object, which is given as `KIND NAME`.
fn get_object(object: &str) -> Value {
    serde_json::from_str(&kubectl(&format!("get {object} -o json"))).unwrap()
}

fn apply(object: &Value) {
    try_kubectl("apply -f -", &object.to_string()).unwrap();
}

/// Returns the objects of one kind (`pods` or `secrets`) of the launches whose ids start with
/// `id_prefix`, each as `KIND/NAME`.
pub fn launch_objects(kind: &str, id_prefix: &str) -> Vec<String> {
    let names = kubectl(&format!("get {kind} -o name"));
    names
        .lines()
        .filter(|name| name.contains(&format!("/usher-{id_prefix}")))
        .map(String::from)
        .collect()
}

/// Deletes the pods of the launches whose ids start with `id_prefix`, with no grace period.
pub fn force_delete(id_prefix: &str) {
    for pod in launch_objects("pods", id_prefix) {
        kubectl(&format!(
            "delete {pod} --force --wait=false --ignore-not-found"
        ));
    }
}

/// Returns the spec of a container that runs the simulated engine with these flags.
fn simulated_engine(flags: &[&str]) -> Value {
    let arguments = [&["engine", "--listen", "127.0.0.1:8000"], flags].concat();
    json!({"name": "sim", "image": "usher", "args": arguments})
}

async fn wait_for_slots(gateway: &Gateway, slots: &[u32]) {
    let have_these_slots = async || {
        gateway
            .worker_fields("engine")
            .await
            .iter()
            .map(|engine| &engine["slots"])
            .eq(slots)
    };
    eventually(
        &format!("the workers have {slots:?} slots"),
        have_these_slots,
    )
    .await;
}
