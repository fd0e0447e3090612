//! What config/kubernetes holds. `.ci/kubernetes` has applied it, with strict validation and no warning allowed.

use super::*;

#[test]
#[ignore = "needs .ci/kubernetes"]
fn the_role_allows_what_the_gateway_does_and_no_more() {
    let rights = |who: &str, namespace: &str| -> Vec<String> {
        let table = kubectl(&format!(
            "auth can-i --list -n {namespace} --as system:serviceaccount:usher:{who}"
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
    let beyond_anyones = |namespace| {
        let (mut own, anyones) = (rights("usher", namespace), rights("default", namespace));
        own.retain(|right| !anyones.contains(right));
        own.sort();
        own
    };
    let needed = [
        "pods [create delete list]",
        "pods/log [get]",
        "podtemplates [get]",
        "secrets [create]",
    ];
    assert_eq!(beyond_anyones("usher"), needed);
    assert_eq!(beyond_anyones("kube-system"), [""; 0]);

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
    let (folder, pod) = (
        tempfile::tempdir().unwrap(),
        get("deployment usher")["spec"]["template"]["spec"].take(),
    );
    let file = folder.path().join("usher.toml");
    std::fs::write(
        &file,
        get("configmap usher")["data"]["usher.toml"]
            .as_str()
            .unwrap(),
    )
    .unwrap();
    let env = pod["containers"][0]["env"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| (it["name"].as_str().unwrap(), "a-value"));
    let checked = Command::new(USHER)
        .arg("check")
        .arg(file)
        .env_clear()
        .envs(env)
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&checked.stdout);
    assert!(
        checked.status.success() && said.contains("by kubernetes") && !said.contains("warning"),
        "{checked:?}"
    );
}

#[test]
#[ignore = "needs .ci/kubernetes"]
fn a_gateway_pod_meets_the_restricted_standard() {
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    apply(
        &json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "strict", "labels": labels}}),
    );
    apply(
        &json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "usher", "namespace": "strict"}}),
    );
    let spec = get("deployment usher")["spec"]["template"]["spec"].take();
    let pod =
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "gateway"}, "spec": spec});
    try_kubectl("create -n strict --dry-run=server -f -", &pod.to_string()).unwrap();
}
