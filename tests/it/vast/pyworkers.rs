//! Tests of how the gateway works with PyWorkers, which are Vast's stock workers.
//!
//! A mock engine stands in for each PyWorker, and the test posts its messages to the gateway. By
//! default the gateway relays: it passes a client's ticketed request on to the PyWorker.

use axum::response::IntoResponse;
use http::StatusCode;

use super::{
    MASTER_TOKEN, gateway_with_pyworkers, json_of, sdk_route, status_message, worker_message,
};
use crate::support::*;

/// A flat body has the ticket's fields and the request's side by side. A PyWorker takes only the
/// envelope of `auth_data` and `payload`, so the relay builds one. The PyWorker's own routes, such
/// as those for sessions, are not relayed.
#[tokio::test]
async fn the_relay_wraps_a_flat_body_for_any_route_but_the_workers_own() {
    let (gateway, workers) = gateway_with_pyworkers(1, "").await;
    let mut flat = gateway.ticket().await;
    let url = flat["url"].as_str().unwrap().to_owned();
    flat["workflow"] = json!({"seed": 1});
    let send = || HTTP.post(format!("{url}/generate/sync")).json(&flat);
    assert_eq!(json_of(send()).await, json!({"image": "…"}));
    // A ticket is valid only once.
    assert_eq!(status_of(send()).await, 401);

    let posted = workers[0]
        .received
        .lock()
        .iter()
        .rfind(|request| request.path == "/generate/sync")
        .cloned()
        .unwrap();
    let envelope: Value = serde_json::from_slice(&posted.body).unwrap();
    assert_eq!(
        (&envelope["payload"], &envelope["auth_data"]["url"]),
        (&json!({"workflow": {"seed": 1}}), &json!(workers[0].url))
    );
    assert_eq!(envelope["auth_data"].as_object().unwrap().len(), 6);
    assert_refused(
        post_with_ticket(&gateway.ticket().await, "/session/create", &json!({})),
        404,
        "sessions are not offered",
    )
    .await;
    gateway.wait_for_workers("in_flight", &[0]).await;
}

#[tokio::test]
async fn a_request_moves_on_from_a_pyworker_that_refuses_the_signature() {
    let (gateway, _working) = gateway_with_pyworkers(1, "").await;
    // An empty 401 is how a PyWorker that holds an old public key refuses a ticket.
    let stale = MockEngine::start(|_| StatusCode::UNAUTHORIZED.into_response()).await;
    worker_message(&gateway, "worker_status", status_message(1, &stale, &[]))
        .send()
        .await
        .unwrap();
    gateway.wait_for_ready(2).await;
    let has_been_tried = async || {
        assert_eq!(
            status_of(
                HTTP.post(format!("{}/generate", gateway.url))
                    .bearer_auth(API_KEY)
                    .json(&tgi_body(1))
            )
            .await,
            200
        );
        gateway
            .process
            .output()
            .contains("refuses usher's signature")
    };
    eventually("the stale worker has been tried", has_been_tried).await;
}

#[tokio::test]
async fn a_pyworker_that_claims_a_url_replaces_a_pyworker_but_not_a_sidecar() {
    let (gateway, workers) = gateway_with_pyworkers(1, "").await;
    let engine = Engine::start("").await;
    let sidecar = Sidecar::start(&gateway.url, &engine.url, "");
    gateway.wait_for_ready(2).await;
    let mut impostor = status_message(1, &workers[0], &[]);
    impostor["url"] = json!(sidecar.url);
    for message in [impostor, status_message(2, &workers[0], &[])] {
        assert_eq!(
            status_of(worker_message(&gateway, "worker_status", message)).await,
            204
        );
    }
    gateway
        .process
        .wait_for_output("has taken over its URL")
        .await;
    // PyWorker 2 has replaced PyWorker 0. The sidecar and its impostor, PyWorker 1, both remain.
    assert_eq!(gateway.process.output().matches("removed").count(), 1);
    assert_eq!(gateway.worker_fields("id").await.len(), 3);
}

#[tokio::test]
async fn status_messages_set_the_state_and_need_the_master_token() {
    let (gateway, workers) = gateway_with_pyworkers(1, "").await;
    // Each message reports an error, so the worker turns unhealthy as soon as one is accepted.
    let error_status_with = |field: &str, value: Value| {
        let mut message = status_message(0, &workers[0], &[]);
        message["error_msg"] = json!("CUDA <b>error</b>");
        message[field] = value;
        worker_message(&gateway, "worker_status", message)
    };
    for wrong in [json!("guess"), json!(JOIN_TOKEN), Value::Null] {
        assert_refused(error_status_with("mtoken", wrong), 401, "MASTER_TOKEN").await;
    }
    assert_refused(
        error_status_with("url", json!("http://127.0.0.1:1")),
        409,
        "CONTAINER_ID 0 too",
    )
    .await;
    assert_refused(
        error_status_with("id", json!("seven")),
        400,
        "not a stock worker's message",
    )
    .await;
    assert_refused(
        HTTP.post(format!("{}/worker_status/", gateway.url)),
        404,
        "/vast/ENDPOINT",
    )
    .await;
    assert_eq!(gateway.worker_fields("state").await, ["ready"]);
    error_status_with("id", json!(0)).send().await.unwrap();
    gateway.wait_for_workers("state", &["unhealthy"]).await;
    assert!(
        gateway.worker_fields("reason").await[0]
            .as_str()
            .unwrap()
            .contains("CUDA <b>error</b>")
    );
}

/// Each of two PyWorkers has two requests. Of all the `delete_requests` messages, only one entry
/// may take effect: worker 0's first deletion of its own request.
#[tokio::test]
async fn deletions_free_only_their_own_workers_request_and_only_once() {
    let (gateway, workers) = gateway_with_pyworkers(2, "direct_tickets = true\nslots = 2").await;
    let mut indexes = [Vec::new(), Vec::new()];
    for _ in 0..4 {
        let mut ticket = sdk_route(&gateway, API_KEY, &json!(0)).await;
        let owner = workers
            .iter()
            .position(|worker| ticket["url"] == worker.url)
            .unwrap();
        indexes[owner].push(ticket["request_idx"].take());
    }
    let [own, others] = &indexes;
    // Newer PyWorkers send `requests`, with a status for each, in place of `request_idxs`.
    let deletion = |index, status| json!({"request_idx": index, "status": status});
    for message in [
        json!({"worker_id": 1, "mtoken": "guess", "request_idxs": others, "success": true}),
        json!({
            "worker_id": 0,
            "mtoken": MASTER_TOKEN,
            "request_idxs": [others[0], 0, -1, "x"],
            "success": true,
        }),
        json!({"worker_id": 7, "mtoken": MASTER_TOKEN, "request_idxs": others, "success": true}),
        json!({
            "worker_id": 0,
            "mtoken": MASTER_TOKEN,
            "requests": [deletion(&own[0], "Success"), deletion(&own[0], "Error")],
        }),
        json!({"worker_id": 0, "mtoken": MASTER_TOKEN, "request_idxs": [own[0]], "success": false}),
    ] {
        worker_message(&gateway, "delete_requests", message)
            .send()
            .await
            .unwrap();
    }
    // This status is from before the deletion, so it still lists the deleted request. Only index 5,
    // which this gateway never issued, counts as `foreign`: a request with no open ticket.
    worker_message(
        &gateway,
        "worker_status",
        status_message(0, &workers[0], &[&own[0], &own[1], &json!(5)]),
    )
    .send()
    .await
    .unwrap();
    gateway.wait_for_workers("foreign", &[1, 0]).await;
    assert_eq!(
        [
            gateway.worker_fields("in_flight").await,
            gateway.worker_fields("completed").await
        ],
        [[1, 2], [1, 0]]
    );
}

#[tokio::test]
async fn the_rsa_key_survives_restarts_until_key_version_changes() {
    let (mut gateway, _) = gateway_with_pyworkers(0, "").await;
    let mut keys = Vec::new();
    // Each round reads the public key first, and then changes the config for the next round.
    for added_toml in ["", "key_version = 2", ""] {
        keys.push(
            HTTP.get(format!("{}/vast/llm/pubkey/", gateway.url))
                .send()
                .await
                .unwrap()
                .text()
                .await
                .unwrap(),
        );
        let config = gateway.process.read_file("gateway.toml") + added_toml;
        std::fs::write(gateway.process.folder.path().join("gateway.toml"), config).unwrap();
        gateway.restart().await;
    }
    // `MIIBIj` is the usual start of a 2048-bit RSA public key in PEM.
    assert!(
        keys[0].starts_with("-----BEGIN PUBLIC KEY-----\nMIIBIj")
            && keys[0] == keys[1]
            && keys[1] != keys[2]
    );
}

#[tokio::test]
async fn a_hook_can_launch_a_pyworker_and_repeated_polls_count_as_one_waiting_request() {
    let hooks = "provider = 'hook'\n\
                 start = ['sh', '-c', 'cat > launch.json']\n\
                 stop = ['true']\n\
                 list = ['echo', '[]']";
    let gateway = Gateway::start(&format!(
        "max_queue_time = '0s'\n\
         vast = {{}}\n\
         [[endpoints.groups]]\n\
         name = 'g'\n\
         price = 3\n\
         max_workers = 1\n\
         {hooks}"
    ))
    .await;
    let index = sdk_route(&gateway, API_KEY, &json!(0)).await["request_idx"].take();
    eventually("the start hook has run", async || {
        gateway.process.read_file("launch.json").ends_with('\n')
    })
    .await;
    for _ in 0..3 {
        sdk_route(&gateway, API_KEY, &index).await;
    }
    eventually("one request is waiting", async || {
        gateway.endpoint_status().await["scaling"]["waiting"] == 1
    })
    .await;

    // The test plays the launched PyWorker, whose master token is the join token that the start
    // hook was given.
    let launch: Value = serde_json::from_str(&gateway.process.read_file("launch.json")).unwrap();
    let worker = MockEngine::start(|_| ().into_response()).await;
    let mut message = status_message(1, &worker, &[]);
    message["mtoken"] = launch["env"]["USHER_JOIN_TOKEN"].clone();
    worker_message(&gateway, "worker_status", message)
        .send()
        .await
        .unwrap();
    gateway
        .process
        .wait_for_output(&format!(
            "{} is ready after",
            launch["id"].as_str().unwrap()
        ))
        .await;
    assert!(
        sdk_route(&gateway, API_KEY, &index).await["url"].is_string()
            && gateway.worker_fields("price").await == [3.0]
    );
}

#[tokio::test]
async fn a_drained_pyworker_is_still_drained_after_a_restart() {
    let (mut gateway, workers) = gateway_with_pyworkers(1, "").await;
    gateway.run_command("drain vast-0").await;
    gateway.restart().await;
    let status = status_message(0, &workers[0], &[]);
    assert_eq!(
        status_of(worker_message(&gateway, "worker_status", status)).await,
        204
    );
    assert_eq!(gateway.worker_fields("drained").await, [true]);
}
