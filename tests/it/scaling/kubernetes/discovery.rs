//! Tests of discovery, in which the gateway finds engines by their labels in pods that it did not
//! start.

use super::*;

fn create_pod(name: &str, labels: Value, annotations: Value, container: Value) {
    let metadata = json!({"name": name, "labels": labels, "annotations": annotations});
    apply(&json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata,
        "spec": {"containers": [container]},
    }));
}

#[tokio::test]
#[ignore = "needs .ci/kubernetes"]
async fn labelled_pods_join_and_leave_the_pool() {
    let labels = || json!({"app": "found"});
    let engine = || simulated_engine(&[]);
    let no_annotations = || json!({});
    // Of these four pods only the first may join, and its price annotation is invalid. The others
    // have another label, are labelled as launched by usher, or cannot start.
    create_pod(
        "found-a",
        labels(),
        json!({"usher.price": "dear"}),
        engine(),
    );
    create_pod(
        "found-other",
        json!({"app": "other"}),
        no_annotations(),
        engine(),
    );
    create_pod(
        "found-launched",
        json!({"app": "found", "usher.launch": "g-1"}),
        no_annotations(),
        engine(),
    );
    create_pod(
        "found-pending",
        labels(),
        no_annotations(),
        json!({"name": "sim", "image": "absent"}),
    );
    let table = format!(
        "[[endpoints.discover]]\nselector = 'app=found'\nprice = 0.5\nslots = 7\n{}",
        kubeconfig_toml()
    );
    let gateway = Gateway::start(&table).await;
    gateway.wait_for_ready(1).await;
    let first = gateway.worker_fields("id").await.remove(0);
    assert!(first.as_str().unwrap().starts_with("found-a-"));

    create_pod(
        "found-b",
        labels(),
        json!({"usher.price": "2.5", "usher.slots": "3"}),
        engine(),
    );
    gateway.wait_for_ready(2).await;
    assert_eq!(gateway.worker_fields("id").await[0], first);
    assert_eq!(gateway.worker_fields("price").await, [0.5, 2.5]);
    wait_for_slots(&gateway, &[7, 3]).await;
    assert!(
        read_stream(
            post_with_ticket(&gateway.ticket().await, "/generate_stream", &tgi_body(3))
                .send()
                .await
                .unwrap()
        )
        .await
        .ended_cleanly
    );
    assert_eq!(
        gateway
            .process
            .output()
            .matches("usher.price of pod found-a is ignored")
            .count(),
        1
    );

    kubectl("label pod found-b app=moved --overwrite");
    gateway
        .wait_for_workers("id", std::slice::from_ref(&first))
        .await;

    // The pod is replaced by another of the same name, as in a StatefulSet. That is a new worker.
    kubectl("delete pod found-a");
    create_pod("found-a", labels(), no_annotations(), engine());
    eventually(
        "the new pod is found",
        async || matches!(&gateway.worker_fields("id").await[..], [id] if *id != first),
    )
    .await;
    gateway.wait_for_ready(1).await;
    kubectl("delete pod found-a found-b found-other found-launched found-pending --wait=false");
    gateway.wait_for_ready(0).await;
}
