//! Tests of what the `kubernetes` provider does beyond the conformance tests.
//!
//! A launch is one worker that the gateway has ordered from a provider, and a group is the config's
//! description of one kind of such workers.

use base64::{Engine as _, engine::general_purpose::STANDARD};

use super::*;

/// Returns the TOML of a group of up to two pods. `more_toml` continues the table.
fn pod_group(more_toml: &str) -> String {
    format!(
        "{}\nmax_workers = 2\n{more_toml}",
        Provider::Kubernetes.group_toml("")
    )
}

/// Waits until there is exactly one launch and it is ready, and returns its id.
async fn only_ready_launch(pool: &ScaledPool) -> String {
    pool.wait_for_launches(&["ready"]).await;
    pool.launch_fields("id").await.remove(0)
}

/// Ends a launch's pod, as a node that is short of memory would.
fn evict(id: &str) {
    let status =
        json!({"status": {"phase": "Failed", "reason": "Evicted", "message": "low-on-memory"}});
    kubectl(&format!(
        "patch pod usher-{id} --subresource status --type merge -p {status}"
    ));
}

/// Starts a gateway with a broken Kubernetes group and a more expensive process group, on a budget
/// for one worker. Checks that a request is served and that no secret is logged, and returns why
/// the Kubernetes group failed.
async fn failure_of_skipped_group(group: &str, group_toml: &str) -> String {
    let broken =
        format!("provider = 'kubernetes'\ngateway_url = '{{gateway}}'\nprice = 1\n{group_toml}");
    let groups = format!(
        "{}\nprice = 2\n[[endpoints.groups]]\nname = '{group}'\n{broken}",
        Provider::Process.group_toml("")
    );
    let mut pool = ScaledPool::start("max_price_per_hour = 2", &groups).await;
    // The clean-up covers the process group, and must work without a cluster.
    pool.uses_kubernetes = false;
    assert!(
        read_stream(pool.stream_request(3).send().await.unwrap())
            .await
            .ended_cleanly
    );
    assert!(!pool.gateway.process.output().contains("hunter2"));
    pool.scaling_status().await["groups"][1]["last_failure"]
        .as_str()
        .unwrap()
        .into()
}

#[tokio::test]
#[ignore = "needs .ci/kubernetes"]
async fn a_group_whose_pods_cannot_run_is_skipped_with_the_clusters_reason() {
    for (group_toml, message) in [
        // The template that usher ships asks for a GPU, and the test node has none.
        (
            "template = 'vllm'\nschedule_timeout = '1s'",
            "1 Insufficient nvidia.com/gpu",
        ),
        (
            "image = 'usher'\n\
             sidecar_image = 'usher'\n\
             gpus_per_worker = 2\n\
             schedule_timeout = '1s'",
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
        let reason =
            failure_of_skipped_group("Stuck_1", &format!("{}\n{group_toml}", kubeconfig_toml()))
                .await;
        assert!(reason.contains(message), "{reason}");
        assert_eq!(launch_objects("pods", "stuck-1"), [""; 0]);
    }
}

/// This test needs no cluster. The kubeconfig is missing, names an address where nothing listens,
/// is malformed, or has a credential plugin that fails.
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
            unique_address()
        );
        let cluster = format!("clusters: [{{name: c, cluster: {{{cluster}}}}}]");
        let context = "contexts: [{name: c, context: {cluster: c, user: u}}]\ncurrent-context: c";
        Some(format!(
            "{cluster}\n{context}\nusers: [{{name: u, user: {{{user}}}}}]"
        ))
    };
    let plugin = "exec: {command: sh, args: [-c, 'echo hunter2; exit 1'], interactiveMode: Never}";
    for (text, message) in [
        (None, "the kubeconfig cannot be used"),
        (
            kubeconfig("token: hunter2"),
            "no answer from Kubernetes at 127.",
        ),
        (kubeconfig("token: [hunter2"), "the kubeconfig is not valid"),
        (kubeconfig(plugin), "credential plugin has failed"),
    ] {
        let path = folder.path().join("kubeconfig");
        if let Some(text) = text {
            std::fs::write(&path, text).unwrap();
        }
        let group_toml = format!(
            "kubeconfig = '{}'\nimage = 'vllm'\nsidecar_image = 'usher'",
            path.display()
        );
        let reason = failure_of_skipped_group("down", &group_toml).await;
        assert!(reason.contains(message), "{reason}");
    }
}

#[tokio::test]
#[ignore = "needs .ci/kubernetes"]
async fn secrets_stay_out_of_the_pod_and_go_with_it_even_if_the_gateway_is_dead() {
    let mut pool = ScaledPool::start(
        "min_workers = 1",
        &pod_group("engine_key = 'hunter2'\nenv = { HF = 'hunter3' }"),
    )
    .await;
    let id = only_ready_launch(&pool).await;
    let pod = get_object(&format!("pod usher-{id}"));
    let secret = get_object(&format!("secret usher-{id}"));
    // Every launch's join token starts with `usher-launch-`.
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
        let values = env.filter_map(|variable| {
            let key = variable["valueFrom"]["secretKeyRef"]["key"].as_str()?;
            secret["data"][key].as_str()
        });
        values
            .map(|value| String::from_utf8(STANDARD.decode(value).unwrap()).unwrap())
            .collect()
    };
    // Container 0 is the engine, and container 1 is the sidecar.
    assert_eq!(secrets_of(0), ["hunter3"]);
    assert!(secrets_of(1).contains(&"hunter2".into()));

    pool.gateway.process.kill();
    kubectl(&format!("delete pod usher-{id}"));
    eventually("the pod's Secret is gone", async || {
        launch_objects("secrets", &id).is_empty()
    })
    .await;
}

#[tokio::test]
#[ignore = "needs .ci/kubernetes"]
async fn a_pod_that_never_got_its_secret_is_cleaned_up() {
    let mut pool = ScaledPool::start("min_workers = 1", &pod_group("start_timeout = '1m'")).await;
    let id = only_ready_launch(&pool).await;
    // The test recreates the pod without its Secret, which is what a gateway leaves if it is killed
    // between creating the two.
    pool.gateway.process.kill();
    let mut pod = get_object(&format!("pod usher-{id}"));
    pod["metadata"] = json!({"name": pod["metadata"]["name"], "labels": pod["metadata"]["labels"]});
    kubectl(&format!("delete pod usher-{id}"));
    eventually("the pod's Secret is gone", async || {
        launch_objects("secrets", &id).is_empty()
    })
    .await;
    apply(&pod);

    pool.restart_with("start_timeout = '1m'", "start_timeout = '2s'")
        .await;
    pool.gateway
        .process
        .wait_for_output(&format!("{id} is gone"))
        .await;
    assert!(pool.is_gone(&id));
}

#[tokio::test]
#[ignore = "needs .ci/kubernetes"]
async fn a_pod_that_is_deleted_or_evicted_is_replaced_and_a_copy_of_it_is_left_alone() {
    let pool = ScaledPool::start("min_workers = 1", &pod_group("")).await;
    let deleted = only_ready_launch(&pool).await;
    let metadata = json!({"name": "copy", "labels": {"usher.launch": deleted}});
    apply(&json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata,
        "spec": {"containers": [simulated_engine(&[])]},
    }));
    kubectl(&format!("delete pod usher-{deleted}"));
    pool.gateway
        .process
        .wait_for_output(&format!("{deleted} is gone"))
        .await;

    let evicted = only_ready_launch(&pool).await;
    evict(&evicted);
    pool.wait_for_failure("last_failure", "Evicted, low-on-memory")
        .await;
    pool.gateway
        .process
        .wait_for_output(&format!("{evicted} is gone"))
        .await;
    assert!(pool.is_gone(&evicted));
    assert!(
        read_stream(pool.stream_request(3).send().await.unwrap())
            .await
            .ended_cleanly
    );
    kubectl("delete pod copy");
}

#[tokio::test]
#[ignore = "needs .ci/kubernetes"]
async fn a_changed_template_is_rolled_out_under_load() {
    let apply_template = |model: &str| {
        let sidecar = json!({"name": "usher", "image": "usher", "args": ["--slots", "5"]});
        let spec = json!({"containers": [sidecar, simulated_engine(&["--model", model])]});
        let template = json!({"metadata": {"labels": {"team": "ml"}}, "spec": spec});
        apply(&json!({
            "apiVersion": "v1",
            "kind": "PodTemplate",
            "metadata": {"name": "rolled"},
            "template": template,
        }));
    };
    apply_template("one");
    let group = "provider = 'kubernetes'\n\
                 template = 'rolled'\n\
                 gateway_url = '{gateway}'\n\
                 max_workers = 2\n\
                 slots = 9";
    let pool = ScaledPool::start(
        "min_workers = 1",
        &format!("{group}\n{}", kubeconfig_toml()),
    )
    .await;
    let old = only_ready_launch(&pool).await;
    assert_eq!(
        get_object(&format!("pod usher-{old}"))["metadata"]["labels"]["team"],
        "ml"
    );
    wait_for_slots(&pool.gateway, &[5]).await;

    apply_template("two");
    let is_done = async || {
        assert!(
            read_stream(pool.stream_request(3).send().await.unwrap())
                .await
                .ended_cleanly
        );
        matches!(&pool.gateway.worker_fields("engine").await[..], [only] if only["model"] == "two")
    };
    eventually("only the new worker is left", is_done).await;
    assert_eq!(
        (
            pool.group_status("launched").await,
            pool.group_status("failed").await
        ),
        (json!(2), json!(0))
    );
}

/// A kubelet mounts the service account's three files at a fixed path. To put them there, the test
/// runs the gateway in a mount namespace with a `/var/run` of its own.
#[tokio::test]
#[ignore = "needs .ci/kubernetes"]
async fn a_gateway_in_a_pod_uses_its_service_account() {
    let mut pool = ScaledPool::start("", &pod_group("")).await;
    let server = kubectl("config view -o jsonpath={..server}");
    pool.gateway.process.kill();
    let config = pool.gateway.process.read_file("gateway.toml");
    std::fs::write(
        pool.path_of("gateway.toml"),
        config.replace(&kubeconfig_toml(), ""),
    )
    .unwrap();
    let script = format!(
        "mount -t tmpfs none /var/run && at=/var/run/secrets/kubernetes.io/serviceaccount && \
         mkdir -p $at && cp {} $at/token && cp {} $at/ca.crt && printf usher > $at/namespace && \
         exec {USHER} serve --config gateway.toml > output 2>&1",
        cluster_file("gateway.token"),
        cluster_file("ca.crt")
    );
    let mut gateway = tokio::process::Command::new("unshare");
    gateway
        .args(["--map-root-user", "--mount", "sh", "-c", &script])
        .current_dir(pool.path_of(""))
        .kill_on_drop(true);
    gateway.env("KUBERNETES_SERVICE_HOST", "127.0.0.1").env(
        "KUBERNETES_SERVICE_PORT",
        server.rsplit(':').next().unwrap(),
    );
    std::fs::remove_file(pool.path_of("output")).unwrap();
    let _running = gateway.spawn().unwrap();
    pool.gateway
        .process
        .wait_for_output("the gateway is up")
        .await;
    assert!(
        read_stream(pool.stream_request(3).send().await.unwrap())
            .await
            .ended_cleanly
    );
}

#[tokio::test]
#[ignore = "needs .ci/kubernetes"]
async fn a_pod_without_a_template_has_shared_memory_and_can_be_drained_without_force() {
    let pool = ScaledPool::start("min_workers = 1", &pod_group("")).await;
    let id = only_ready_launch(&pool).await;
    let spec = get_object(&format!("pod usher-{id}"))["spec"].take();
    let mount = &spec["containers"][0]["volumeMounts"][0];
    assert_eq!(mount["mountPath"], "/dev/shm");
    assert_eq!(mount["name"], spec["volumes"][0]["name"]);
    assert_eq!(spec["volumes"][0]["emptyDir"]["medium"], "Memory");

    // A real drain would close the only node to the other tests.
    let drained = kubectl(&format!(
        "drain test --dry-run=server --delete-emptydir-data --pod-selector usher.launch={id}"
    ));
    assert!(drained.contains(&format!("usher-{id}")), "{drained}");
}

#[tokio::test]
#[ignore = "needs .ci/kubernetes"]
async fn a_pod_is_kept_while_its_image_is_pulled_again() {
    let registry_down = cluster_file("registry-down");
    std::fs::write(&registry_down, "").unwrap();
    let flaky = pod_group("").replacen("image = 'usher'", "image = 'usher:flaky'", 1);
    let pool = ScaledPool::start("min_workers = 1", &flaky).await;
    eventually("the pull has failed", async || {
        let pods = launch_objects("pods", &format!("{}-", pool.group));
        pods.iter()
            .any(|pod| get_object(pod).to_string().contains("ErrImagePull"))
    })
    .await;
    // The gateway finds this second pod's end in a list that also has the first one's error.
    pool.gateway
        .reload_with("min_workers = 1", "min_workers = 2");
    let first = pool.launch_fields("id").await.remove(0);
    eventually("a second pod exists", async || {
        launch_objects("pods", &format!("{}-", pool.group)).len() == 2
    })
    .await;
    let mut others = pool.launch_fields("id").await;
    others.retain(|id| *id != first);
    evict(&others[0]);
    pool.wait_for_failure("last_failure", "Evicted").await;

    std::fs::remove_file(registry_down).unwrap();
    eventually("the first pod is ready", async || {
        let launches = pool.scaling_status().await["launches"].take();
        let mut launches = launches.as_array().unwrap().iter();
        launches.any(|launch| launch["id"] == first && launch["state"] == "ready")
    })
    .await;
}

#[tokio::test]
#[ignore = "needs .ci/kubernetes"]
async fn a_pod_with_an_ipv6_address_is_reached() {
    let free = std::net::TcpListener::bind("[::1]:0").unwrap().local_addr();
    let address = free.unwrap();
    // Without this flag, the sidecar would listen on every interface of the test's machine.
    let sidecar =
        json!({"name": "usher", "image": "usher", "args": [format!("--listen={address}")]});
    let spec = json!({"containers": [sidecar, simulated_engine(&[])]});
    apply(&json!({
        "apiVersion": "v1",
        "kind": "PodTemplate",
        "metadata": {"name": "ipv6"},
        "template": {"metadata": {"labels": {"ipv6": "yes"}}, "spec": spec},
    }));
    let group = pod_group(&format!(
        "template = 'ipv6'\nsidecar_port = {}",
        address.port()
    ));
    let pool = ScaledPool::start("min_workers = 1", &group).await;
    only_ready_launch(&pool).await;
    assert_eq!(
        pool.gateway.worker_fields("url").await,
        [format!("http://{address}")]
    );
    let reply = pool.stream_request(3).send().await.unwrap();
    assert!(read_stream(reply).await.ended_cleanly);
}
