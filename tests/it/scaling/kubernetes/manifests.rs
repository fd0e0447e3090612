//! Tests of the manifests in `config/kubernetes`. `.ci/kubernetes` has already applied them, with
//! strict validation and no warning allowed.

use super::*;

#[test]
#[ignore = "needs .ci/kubernetes"]
fn the_role_allows_what_the_gateway_does_and_no_more() {
    let rights = |account: &str, namespace: &str| -> Vec<String> {
        let table = kubectl(&format!(
            "auth can-i --list -n {namespace} --as system:serviceaccount:usher:{account}"
        ));
        table
            .lines()
            .map(|line| {
                line.split_whitespace()
                    .filter(|word| *word != "[]")
                    .collect::<Vec<_>>()
                    .join(" ")
            })
            .collect()
    };
    let rights_beyond_default = |namespace| {
        let mut usher_rights = rights("usher", namespace);
        let default_rights = rights("default", namespace);
        usher_rights.retain(|right| !default_rights.contains(right));
        usher_rights.sort();
        usher_rights
    };
    let needed = [
        "pods [create delete list]",
        "pods/log [get]",
        "podtemplates [get]",
        "secrets [create]",
    ];
    assert_eq!(rights_beyond_default("usher"), needed);
    assert_eq!(rights_beyond_default("kube-system"), [""; 0]);

    for call in [
        "get secrets",
        "get secret usher",
        "get pods -A",
        "get nodes",
        "delete podtemplate vllm --dry-run=server",
    ] {
        let refusal = try_kubectl(
            &format!("{call} --kubeconfig {}", cluster_file("gateway.kubeconfig")),
            "",
        );
        assert!(refusal.unwrap_err().contains("forbidden"), "{call}");
    }
}

#[test]
#[ignore = "needs .ci/kubernetes"]
fn the_config_is_valid_with_the_variables_that_the_deployment_sets() {
    let folder = tempfile::tempdir().unwrap();
    let pod = get_object("deployment usher")["spec"]["template"]["spec"].take();
    let file = folder.path().join("usher.toml");
    std::fs::write(
        &file,
        get_object("configmap usher")["data"]["usher.toml"]
            .as_str()
            .unwrap(),
    )
    .unwrap();
    let env = pod["containers"][0]["env"]
        .as_array()
        .unwrap()
        .iter()
        .map(|variable| (variable["name"].as_str().unwrap(), "a-value"));
    let checked = Command::new(USHER)
        .arg("check")
        .arg(file)
        .env_clear()
        .envs(env)
        .output()
        .unwrap();
    let output = String::from_utf8_lossy(&checked.stdout);
    assert!(
        checked.status.success() && output.contains("by kubernetes") && !output.contains("warning"),
        "{checked:?}"
    );
}

#[test]
#[ignore = "needs .ci/kubernetes"]
fn a_gateway_pod_meets_the_restricted_standard() {
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    apply(&json!({
        "apiVersion": "v1",
        "kind": "Namespace",
        "metadata": {"name": "strict", "labels": labels},
    }));
    apply(&json!({
        "apiVersion": "v1",
        "kind": "ServiceAccount",
        "metadata": {"name": "usher", "namespace": "strict"},
    }));
    let spec = get_object("deployment usher")["spec"]["template"]["spec"].take();
    let pod =
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "gateway"}, "spec": spec});
    try_kubectl("create -n strict --dry-run=server -f -", &pod.to_string()).unwrap();
}
