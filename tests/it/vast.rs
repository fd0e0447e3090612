//! Vast's protocol, message by message. Its real SDKs and workers are in `tests/real`.

use axum::{Json, response::IntoResponse};
use http::StatusCode;

use crate::support::*;

const TOKEN: &str = "the-master-token";

async fn json_of(request: reqwest::RequestBuilder) -> Value {
    request
        .send()
        .await
        .unwrap()
        .error_for_status()
        .unwrap()
        .json()
        .await
        .unwrap()
}

async fn sdk_route(gateway: &Gateway, key: &str, index: &Value) -> Value {
    json_of(gateway.route(
        json!({"endpoint": "llm", "api_key": key, "request_idx": index, "replay_timeout": 60.0}),
    ))
    .await
}

fn tell(gateway: &Gateway, route: &str, message: Value) -> reqwest::RequestBuilder {
    HTTP.post(format!("{}/vast/llm/{route}/", gateway.url))
        .json(&message)
}

fn status(id: u64, worker: &Mock, working: &[&Value]) -> Value {
    json!({"id": id, "mtoken": TOKEN, "version": "1.1.0", "url": worker.url, "max_perf": 9.5, "working_request_idxs": working})
}

async fn with_stock_workers(count: u64, settings: &str) -> (Gateway, Vec<Mock>) {
    let (gateway, mut workers) = (
        Gateway::start(&format!(
            "ticket_hold = '1h'\n[endpoints.vast]\nmaster_token = '{TOKEN}'\n{settings}"
        ))
        .await,
        Vec::new(),
    );
    for id in 0..count {
        workers.push(Mock::start(|_| Json(json!({"image": "…"})).into_response()).await);
        assert_eq!(
            status_of(tell(
                &gateway,
                "worker_status",
                status(id, &workers[id as usize], &[])
            ))
            .await,
            204
        );
    }
    gateway.until_ready(count as usize).await;
    (gateway, workers)
}

#[tokio::test]
async fn the_listed_key_only_routes_and_only_there() {
    let engine = Engine::start("").await;
    let mut gateway = Gateway::start(&format!(
        "[[endpoints.workers]]\nurl = '{}'\n[[endpoints]]\nname = 'other'",
        engine.url
    ))
    .await;
    let list = format!("{}/api/v0/endptjobs/", gateway.url);
    let row = get_json(format!("{list}?client_id=me&api_key={KEY}")).await["results"][0].take();
    let listed = row["api_key"].as_str().unwrap();
    assert!(
        row["endpoint_name"] == "llm"
            && !listed.contains(KEY)
            && !gateway.process.output().contains(KEY)
    );
    gateway.restart().await;
    gateway.until_ready(1).await;
    assert_eq!(
        json_of(HTTP.get(format!("{list}{}/", row["id"])).bearer_auth(KEY)).await["result"],
        row
    );
    assert!(sdk_route(&gateway, listed, &json!(0)).await["url"].is_string());

    let workers = |key: &str| {
        HTTP.post(format!("{}/get_endpoint_workers/", gateway.url))
            .json(&json!({"id": row["id"], "api_key": key}))
    };
    assert_eq!(json_of(workers(KEY)).await[0]["reqs_working"], 1);
    for request in [
        workers(listed),
        HTTP.get(&list).bearer_auth(listed),
        HTTP.post(format!("{}/v1/completions", gateway.url))
            .bearer_auth(listed)
            .json(&json!({"model": "llm"})),
        gateway.route(json!({"endpoint": "other", "api_key": listed})),
        gateway.route(json!({"endpoint": "llm", "api_key": format!("{listed}x")})),
    ] {
        assert_eq!(status_of(request).await, 401);
    }
}

#[tokio::test]
async fn a_poll_is_told_to_wait_and_is_charged_once() {
    let limited = "[[keys]]\nname = 'few'\nsecret = 'few'\nrequests_per_minute = 1";
    let gateway = Gateway::start_at(own_address(), limited, "max_queue_time = '0s'").await;
    let first = sdk_route(&gateway, "few", &json!(0)).await;
    assert!(
        first.get("url").is_none()
            && first["request_idx"].as_u64() > Some(0)
            && first["status"].is_string()
    );
    assert_eq!(
        sdk_route(&gateway, "few", &first["request_idx"]).await,
        first
    );
    assert_eq!(status_of(gateway.ask()).await, 503);

    let engine = Engine::start("").await;
    let _sidecar = Sidecar::start(&gateway.url, &engine.url, "");
    gateway.until_ready(1).await;
    let ticket = sdk_route(&gateway, "few", &first["request_idx"]).await;
    assert!(ticket["url"].is_string() && ticket["request_idx"] == first["request_idx"]);
    let again = json!({"endpoint": "llm", "api_key": "few", "request_idx": first["request_idx"], "replay_timeout": 60});
    assert_refused(gateway.route(again), 429, "requests_per_minute").await;
}

#[tokio::test]
async fn a_repeated_index_moves_its_one_reservation_and_is_not_another_keys_to_move() {
    let (gateway, _workers) = with_stock_workers(
        2,
        "prices = { 1 = 9.0 }\n[[keys]]\nname = 'b'\nsecret = 'b'",
    )
    .await;
    let first = sdk_route(&gateway, KEY, &json!(0)).await;
    assert_eq!(gateway.workers("in_flight").await, [1, 0]);
    let second = sdk_route(&gateway, KEY, &first["request_idx"]).await;
    assert!(second["url"] != first["url"] && second["request_idx"] == first["request_idx"]);
    assert_eq!(gateway.workers("in_flight").await, [0, 1]);
    assert_ne!(
        sdk_route(&gateway, "b", &first["request_idx"]).await["request_idx"],
        first["request_idx"]
    );
    assert_eq!(gateway.workers("in_flight").await, [1, 1]);
}

#[tokio::test]
async fn the_relay_wraps_a_flat_body_for_any_route_but_the_workers_own() {
    let (gateway, workers) = with_stock_workers(1, "").await;
    let mut flat = gateway.ticket().await;
    let url = flat["url"].as_str().unwrap().to_owned();
    flat["workflow"] = json!({"seed": 1});
    let send = || HTTP.post(format!("{url}/generate/sync")).json(&flat);
    assert_eq!(json_of(send()).await, json!({"image": "…"}));
    assert_eq!(status_of(send()).await, 401);

    let posted = workers[0]
        .received
        .lock()
        .iter()
        .rfind(|it| it.path == "/generate/sync")
        .cloned()
        .unwrap();
    let envelope: Value = serde_json::from_slice(&posted.body).unwrap();
    assert_eq!(
        (&envelope["payload"], &envelope["auth_data"]["url"]),
        (&json!({"workflow": {"seed": 1}}), &json!(workers[0].url))
    );
    assert_eq!(envelope["auth_data"].as_object().unwrap().len(), 6);
    assert_refused(
        spend(&gateway.ticket().await, "/session/create", &json!({})),
        404,
        "sessions are not offered",
    )
    .await;
    gateway.until("in_flight", &[0]).await;
}

#[tokio::test]
async fn a_worker_that_refuses_the_signature_is_passed_over() {
    let (gateway, _good) = with_stock_workers(1, "").await;
    let stale = Mock::start(|_| StatusCode::UNAUTHORIZED.into_response()).await;
    tell(&gateway, "worker_status", status(1, &stale, &[]))
        .send()
        .await
        .unwrap();
    gateway.until_ready(2).await;
    let has_been_tried = async || {
        assert_eq!(
            status_of(
                HTTP.post(format!("{}/generate", gateway.url))
                    .bearer_auth(KEY)
                    .json(&tgi(1))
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
async fn a_claimed_url_replaces_a_stock_worker_but_no_sidecar() {
    let ((gateway, workers), engine) = (with_stock_workers(1, "").await, Engine::start("").await);
    let sidecar = Sidecar::start(&gateway.url, &engine.url, "");
    gateway.until_ready(2).await;
    let mut impostor = status(1, &workers[0], &[]);
    impostor["url"] = json!(sidecar.url);
    for message in [impostor, status(2, &workers[0], &[])] {
        assert_eq!(
            status_of(tell(&gateway, "worker_status", message)).await,
            204
        );
    }
    gateway.process.says("has taken over its URL").await;
    assert_eq!(gateway.process.output().matches("removed").count(), 1);
    assert_eq!(gateway.workers("id").await.len(), 3);
}

#[tokio::test]
async fn reports_decide_the_state_and_need_the_token() {
    let (gateway, workers) = with_stock_workers(1, "").await;
    let with = |field: &str, value: Value| {
        let mut message = status(0, &workers[0], &[]);
        (message["error_msg"], message[field]) = (json!("CUDA <b>error</b>"), value);
        tell(&gateway, "worker_status", message)
    };
    for wrong in [json!("guess"), json!(JOIN_TOKEN), Value::Null] {
        assert_refused(with("mtoken", wrong), 401, "MASTER_TOKEN").await;
    }
    assert_refused(
        with("url", json!("http://127.0.0.1:1")),
        409,
        "CONTAINER_ID 0 too",
    )
    .await;
    assert_refused(
        with("id", json!("seven")),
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
    assert_eq!(gateway.workers("state").await, ["ready"]);
    with("id", json!(0)).send().await.unwrap();
    gateway.until("state", &["unhealthy"]).await;
    assert!(
        gateway.workers("reason").await[0]
            .as_str()
            .unwrap()
            .contains("CUDA <b>error</b>")
    );
}

#[tokio::test]
async fn deletions_free_only_their_own_workers_request_and_only_once() {
    let (gateway, workers) = with_stock_workers(2, "direct_tickets = true\nslots = 2").await;
    let mut indexes = [Vec::new(), Vec::new()];
    for _ in 0..4 {
        let mut ticket = sdk_route(&gateway, KEY, &json!(0)).await;
        indexes[workers
            .iter()
            .position(|worker| ticket["url"] == worker.url)
            .unwrap()]
        .push(ticket["request_idx"].take());
    }
    let [own, others] = &indexes;
    let newer = |index, status| json!({"request_idx": index, "status": status});
    for message in [
        json!({"worker_id": 1, "mtoken": "guess", "request_idxs": others, "success": true}),
        json!({"worker_id": 0, "mtoken": TOKEN, "request_idxs": [others[0], 0, -1, "x"], "success": true}),
        json!({"worker_id": 7, "mtoken": TOKEN, "request_idxs": others, "success": true}),
        json!({"worker_id": 0, "mtoken": TOKEN, "requests": [newer(&own[0], "Success"), newer(&own[0], "Error")]}),
        json!({"worker_id": 0, "mtoken": TOKEN, "request_idxs": [own[0]], "success": false}),
    ] {
        tell(&gateway, "delete_requests", message)
            .send()
            .await
            .unwrap();
    }
    // A status from before the deletion, with one request that nobody here ordered.
    tell(
        &gateway,
        "worker_status",
        status(0, &workers[0], &[&own[0], &own[1], &json!(5)]),
    )
    .send()
    .await
    .unwrap();
    gateway.until("foreign", &[1, 0]).await;
    assert_eq!(
        [
            gateway.workers("in_flight").await,
            gateway.workers("completed").await
        ],
        [[1, 2], [1, 0]]
    );
}

#[tokio::test]
async fn the_keys_outlast_a_restart_until_the_version_changes() {
    let (mut gateway, _) = with_stock_workers(0, "").await;
    let mut keys = Vec::new();
    for more in ["", "key_version = 2", ""] {
        keys.push(
            HTTP.get(format!("{}/vast/llm/pubkey/", gateway.url))
                .send()
                .await
                .unwrap()
                .text()
                .await
                .unwrap(),
        );
        let config = gateway.process.read("gateway.toml") + more;
        std::fs::write(gateway.process.folder.path().join("gateway.toml"), config).unwrap();
        gateway.restart().await;
    }
    assert!(
        keys[0].starts_with("-----BEGIN PUBLIC KEY-----\nMIIBIj")
            && keys[0] == keys[1]
            && keys[1] != keys[2]
    );
}

#[tokio::test]
async fn a_hook_can_launch_a_stock_worker_and_pollers_count_once() {
    let hooks = "provider = 'hook'\nstart = ['sh', '-c', 'cat > launch.json']\nstop = ['true']\nlist = ['echo', '[]']";
    let gateway = Gateway::start(&format!(
        "max_queue_time = '0s'\nvast = {{}}\n[[endpoints.groups]]\nname = 'g'\nprice = 3\nmax_workers = 1\n{hooks}"
    ))
    .await;
    let index = sdk_route(&gateway, KEY, &json!(0)).await["request_idx"].take();
    eventually("it is launched", async || {
        gateway.process.read("launch.json").ends_with('\n')
    })
    .await;
    for _ in 0..3 {
        sdk_route(&gateway, KEY, &index).await;
    }
    eventually("one is waiting", async || {
        gateway.endpoint().await["scaling"]["waiting"] == 1
    })
    .await;

    let (launch, worker): (Value, _) = (
        serde_json::from_str(&gateway.process.read("launch.json")).unwrap(),
        Mock::start(|_| ().into_response()).await,
    );
    let mut message = status(1, &worker, &[]);
    message["mtoken"] = launch["env"]["USHER_JOIN_TOKEN"].clone();
    tell(&gateway, "worker_status", message)
        .send()
        .await
        .unwrap();
    gateway
        .process
        .says(&format!(
            "{} is ready after",
            launch["id"].as_str().unwrap()
        ))
        .await;
    assert!(
        sdk_route(&gateway, KEY, &index).await["url"].is_string()
            && gateway.workers("price").await == [3.0]
    );
}
