//! What the `kubernetes` provider does beyond the conformance tests.

use base64::{Engine as _, engine::general_purpose::STANDARD};

use super::*;

fn keys(more: &str) -> String {
    format!("{}\nmax_workers = 2\n{more}", Provider::Kubernetes.keys(""))
}

async fn only_ready_launch(pool: &Scaled) -> String {
    pool.until_launches(&["ready"]).await;
    pool.launches("id").await.remove(0)
}

/// Has a request served by a dearer group, on a budget for one worker. Returns why the group with these keys failed.
async fn passed_over(group: &str, keys: &str) -> String {
    let broken = format!("provider = 'kubernetes'\ngateway_url = '{{gateway}}'\nprice = 1\n{keys}");
    let groups = format!(
        "{}\nprice = 2\n[[endpoints.groups]]\nname = '{group}'\n{broken}",
        Provider::Process.keys("")
    );
    let mut pool = Scaled::start("max_price_per_hour = 2", &groups).await;
    pool.uses_kubernetes = false;
    assert!(events(pool.chat(3).send().await.unwrap()).await.1);
    assert!(!pool.gateway.process.output().contains("hunter2"));
    pool.scaling().await["groups"][1]["last_failure"]
        .as_str()
        .unwrap()
        .into()
}

#[tokio::test]
#[ignore = "needs .ci/kubernetes"]
async fn a_group_whose_pods_cannot_run_is_passed_over_with_the_clusters_reason() {
    for (keys, words) in [
        // The shipped template, and the node has no GPU.
        (
            "template = 'vllm'\nschedule_timeout = '1s'",
            "1 Insufficient nvidia.com/gpu",
        ),
        (
            "image = 'usher'\nsidecar_image = 'usher'\ngpus_per_worker = 2\nschedule_timeout = '1s'",
            "Insufficient",
        ),
        (
            "image = 'absent'\nsidecar_image = 'usher'",
            "its container engine cannot start: ImagePullBackOff",
        ),
        ("template = 'absent'", "podtemplates \"absent\" not found"),
        (
            "template = 'vllm'\nnamespace = 'default'",
            "grant it the Role in config/kubernetes/rbac.yaml",
        ),
    ] {
        let why = passed_over("Stuck_1", &format!("{}\n{keys}", access())).await;
        assert!(why.contains(words), "{why}");
        assert_eq!(objects("pods", "stuck-1"), [""; 0]);
    }
}

#[tokio::test]
async fn a_cluster_that_cannot_be_reached_stops_neither_the_start_nor_routing() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(
        folder.path().join("ca.crt"),
        rcgen::generate_simple_self_signed([]).unwrap().cert.pem(),
    )
    .unwrap();
    let kubeconfig = |user: &str| {
        let cluster = format!(
            "server: 'https://{}', certificate-authority: ca.crt",
            own_address()
        );
        let cluster = format!("clusters: [{{name: c, cluster: {{{cluster}}}}}]");
        let context = "contexts: [{name: c, context: {cluster: c, user: u}}]\ncurrent-context: c";
        Some(format!(
            "{cluster}\n{context}\nusers: [{{name: u, user: {{{user}}}}}]"
        ))
    };
    let plugin = "exec: {command: sh, args: [-c, 'echo hunter2; exit 1'], interactiveMode: Never}";
    for (text, words) in [
        (None, "the kubeconfig cannot be used"),
        (
            kubeconfig("token: hunter2"),
            "no answer from Kubernetes at 127.",
        ),
        (kubeconfig("token: [hunter2"), "the kubeconfig is not valid"),
        (kubeconfig(plugin), "credential plugin has failed"),
    ] {
        let path = folder.path().join("kubeconfig");
        text.inspect(|text| std::fs::write(&path, text).unwrap());
        let keys = format!(
            "kubeconfig = '{}'\nimage = 'vllm'\nsidecar_image = 'usher'",
            path.display()
        );
        let why = passed_over("down", &keys).await;
        assert!(why.contains(words), "{why}");
    }
}

#[tokio::test]
#[ignore = "needs .ci/kubernetes"]
async fn secrets_stay_out_of_the_pod_and_go_with_it_even_if_the_gateway_is_dead() {
    let mut pool = Scaled::start(
        "min_workers = 1",
        &keys("engine_key = 'hunter2'\nenv = { HF = 'hunter3' }"),
    )
    .await;
    let id = only_ready_launch(&pool).await;
    let (pod, secret) = (
        get(&format!("pod usher-{id}")),
        get(&format!("secret usher-{id}")),
    );
    assert!(
        ["hunter2", "hunter3", "usher-launch-"]
            .iter()
            .all(|secret| !pod.to_string().contains(secret))
    );
    assert_eq!(pod["spec"]["automountServiceAccountToken"], false);
    let secrets_of = |container: usize| -> Vec<String> {
        let env = pod["spec"]["containers"][container]["env"]
            .as_array()
            .unwrap()
            .iter();
        let values = env.filter_map(|it| {
            secret["data"][it["valueFrom"]["secretKeyRef"]["key"].as_str()?].as_str()
        });
        values
            .map(|value| String::from_utf8(STANDARD.decode(value).unwrap()).unwrap())
            .collect()
    };
    assert_eq!(secrets_of(0), ["hunter3"]);
    assert!(secrets_of(1).contains(&"hunter2".into()));

    pool.gateway.process.kill();
    kubectl(&format!("delete pod usher-{id}"));
    eventually("its Secret is gone", async || {
        objects("secrets", &id).is_empty()
    })
    .await;
}

#[tokio::test]
#[ignore = "needs .ci/kubernetes"]
async fn a_pod_that_never_got_its_secret_is_cleaned_up() {
    let mut pool = Scaled::start("min_workers = 1", &keys("start_timeout = '1m'")).await;
    let id = only_ready_launch(&pool).await;
    // This is what a gateway leaves if it is killed between making the two.
    pool.gateway.process.kill();
    let mut pod = get(&format!("pod usher-{id}"));
    pod["metadata"] = json!({"name": pod["metadata"]["name"], "labels": pod["metadata"]["labels"]});
    kubectl(&format!("delete pod usher-{id}"));
    eventually("its Secret is gone", async || {
        objects("secrets", &id).is_empty()
    })
    .await;
    apply(&pod);

    pool.restart_with("start_timeout = '1m'", "start_timeout = '2s'")
        .await;
    pool.gateway.process.says(&format!("{id} is gone")).await;
    assert!(pool.is_gone(&id));
}

#[tokio::test]
#[ignore = "needs .ci/kubernetes"]
async fn a_pod_that_is_deleted_or_evicted_is_replaced_and_a_copy_of_it_is_left_alone() {
    let pool = Scaled::start("min_workers = 1", &keys("")).await;
    let deleted = only_ready_launch(&pool).await;
    let metadata = json!({"name": "copy", "labels": {"usher.launch": deleted}});
    apply(
        &json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [simulated_engine(&[])]}}),
    );
    kubectl(&format!("delete pod usher-{deleted}"));
    pool.gateway
        .process
        .says(&format!("{deleted} is gone"))
        .await;

    let evicted = only_ready_launch(&pool).await;
    let status =
        json!({"status": {"phase": "Failed", "reason": "Evicted", "message": "low-on-memory"}});
    kubectl(&format!(
        "patch pod usher-{evicted} --subresource status --type merge -p {status}"
    ));
    pool.until_failure("last_failure", "Evicted, low-on-memory")
        .await;
    pool.gateway
        .process
        .says(&format!("{evicted} is gone"))
        .await;
    assert!(pool.is_gone(&evicted));
    assert!(events(pool.chat(3).send().await.unwrap()).await.1);
    kubectl("delete pod copy");
}

#[tokio::test]
#[ignore = "needs .ci/kubernetes"]
async fn a_changed_template_is_rolled_out_under_load() {
    let apply_template = |model: &str| {
        let sidecar = json!({"name": "usher", "image": "usher", "args": ["--slots", "5"]});
        let spec = json!({"containers": [sidecar, simulated_engine(&["--model", model])]});
        let template = json!({"metadata": {"labels": {"team": "ml"}}, "spec": spec});
        apply(
            &json!({"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "rolled"}, "template": template}),
        );
    };
    apply_template("one");
    let group = "provider = 'kubernetes'\ntemplate = 'rolled'\ngateway_url = '{gateway}'\nmax_workers = 2\nslots = 9";
    let pool = Scaled::start("min_workers = 1", &format!("{group}\n{}", access())).await;
    let old = only_ready_launch(&pool).await;
    assert_eq!(
        get(&format!("pod usher-{old}"))["metadata"]["labels"]["team"],
        "ml"
    );
    until_slots(&pool.gateway, &[5]).await;

    apply_template("two");
    let is_done = async || {
        assert!(events(pool.chat(3).send().await.unwrap()).await.1);
        matches!(&pool.gateway.workers("engine").await[..], [only] if only["model"] == "two")
    };
    eventually("only the new one is left", is_done).await;
    assert_eq!(
        (
            pool.group_status("launched").await,
            pool.group_status("failed").await
        ),
        (json!(2), json!(0))
    );
}

/// A kubelet mounts these three files at a fixed place, so the gateway gets a /var/run of its own.
#[tokio::test]
#[ignore = "needs .ci/kubernetes"]
async fn a_gateway_in_a_pod_uses_its_service_account() {
    let (mut pool, server) = (
        Scaled::start("", &keys("")).await,
        kubectl("config view -o jsonpath={..server}"),
    );
    pool.gateway.process.kill();
    std::fs::write(
        pool.file("gateway.toml"),
        pool.gateway
            .process
            .read("gateway.toml")
            .replace(&access(), ""),
    )
    .unwrap();
    let script = format!(
        "mount -t tmpfs none /var/run && at=/var/run/secrets/kubernetes.io/serviceaccount && mkdir -p $at && \
         cp {} $at/token && cp {} $at/ca.crt && printf usher > $at/namespace && \
         exec {USHER} serve --config gateway.toml > output 2>&1",
        cluster_file("gateway.token"),
        cluster_file("ca.crt")
    );
    let mut gateway = tokio::process::Command::new("unshare");
    gateway
        .args(["--map-root-user", "--mount", "sh", "-c", &script])
        .current_dir(pool.file(""))
        .kill_on_drop(true);
    gateway.env("KUBERNETES_SERVICE_HOST", "127.0.0.1").env(
        "KUBERNETES_SERVICE_PORT",
        server.rsplit(':').next().unwrap(),
    );
    std::fs::remove_file(pool.file("output")).unwrap();
    let _running = gateway.spawn().unwrap();
    pool.gateway.process.says("the gateway is up").await;
    assert!(events(pool.chat(3).send().await.unwrap()).await.1);
}
