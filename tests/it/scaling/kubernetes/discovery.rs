//! Engines that something else runs.

use super::*;

fn run_engine(name: &str, labels: Value, annotations: Value, container: Value) {
    let metadata = json!({"name": name, "labels": labels, "annotations": annotations});
    apply(
        &json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [container]}}),
    );
}

#[tokio::test]
#[ignore = "needs .ci/kubernetes"]
async fn labelled_pods_join_and_leave_the_pool() {
    let (labels, engine, none) = (
        || json!({"app": "found"}),
        || simulated_engine(&[]),
        || json!({}),
    );
    run_engine(
        "found-a",
        labels(),
        json!({"usher.price": "dear"}),
        engine(),
    );
    run_engine("found-other", json!({"app": "other"}), none(), engine());
    run_engine(
        "found-launched",
        json!({"app": "found", "usher.launch": "g-1"}),
        none(),
        engine(),
    );
    run_engine(
        "found-pending",
        labels(),
        none(),
        json!({"name": "sim", "image": "absent"}),
    );
    let table = format!(
        "[[endpoints.discover]]\nselector = 'app=found'\nprice = 0.5\nslots = 7\n{}",
        access()
    );
    let gateway = Gateway::start(&table).await;
    gateway.until_ready(1).await;
    let first = gateway.workers("id").await.remove(0);
    assert!(first.as_str().unwrap().starts_with("found-a-"));

    run_engine(
        "found-b",
        labels(),
        json!({"usher.price": "2.5", "usher.slots": "3"}),
        engine(),
    );
    gateway.until_ready(2).await;
    assert_eq!(gateway.workers("id").await[0], first);
    assert_eq!(gateway.workers("price").await, [0.5, 2.5]);
    until_slots(&gateway, &[7, 3]).await;
    assert!(
        events(
            spend(&gateway.ticket().await, "/generate_stream", &tgi(3))
                .send()
                .await
                .unwrap()
        )
        .await
        .1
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
    gateway.until("id", std::slice::from_ref(&first)).await;

    // As a StatefulSet would.
    kubectl("delete pod found-a");
    run_engine("found-a", labels(), none(), engine());
    eventually(
        "its successor is found",
        async || matches!(&gateway.workers("id").await[..], [id] if *id != first),
    )
    .await;
    gateway.until_ready(1).await;
    kubectl("delete pod found-a found-b found-other found-launched found-pending --wait=false");
    gateway.until_ready(0).await;
}
