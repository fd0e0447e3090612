//! Tests of `/route/`, where clients get tickets, and of the gateway's health and public key
//! routes.

use usher::{KeySet, RouteClient, RouteError, TicketVerifier};

use crate::support::*;

#[tokio::test]
async fn the_library_gets_a_ticket_and_verifies_it_from_the_published_keys() {
    let engine = Engine::start("").await;
    let (gateway, sidecar) = gateway_and_sidecar(&engine.url, "").await;
    let client = RouteClient::new(&gateway.url, API_KEY).unwrap();
    let ticket = client.route("llm", 77).await.unwrap();
    assert_eq!(
        (&ticket.url, ticket.cost, ticket.reqnum, ticket.request_idx),
        (&sidecar.url, 77, 1, 1)
    );

    let keys: KeySet =
        serde_json::from_value(get_json(format!("{}/.well-known/jwks.json", gateway.url)).await)
            .unwrap();
    let verifier = TicketVerifier::new(
        gateway.worker_fields("id").await[0].as_str().unwrap(),
        &keys,
    );
    let claims = verifier
        .redeem(&ticket.signature, ticket.expires_at - 1)
        .unwrap();
    assert_eq!(
        (
            &*claims.sub,
            &*claims.endpoint,
            claims.cost,
            claims.exp - claims.iat
        ),
        ("app", "llm", 77, 60)
    );
    assert!(matches!(
        client.route("other", 1).await,
        Err(RouteError::Refused { status: 404, .. })
    ));
}

/// This request has no trailing slash, no content type, the key in a header, a fractional cost and
/// an unknown field. The engine has no sidecar, so the ticket's URL leads through the gateway
/// (`/w/WORKER`), and is built from the `Host` header.
#[tokio::test]
async fn a_route_request_may_be_written_in_several_ways() {
    let engine = Engine::start("").await;
    let (gateway, _) = Topology::Bare.start(&engine.url, "").await;
    let body = r#"{"endpoint": "llm", "cost": 7.5, "prefix": "chat-1", "unknown": [1]}"#;
    let request = HTTP
        .post(format!("{}/route?api_key=x", gateway.url))
        .bearer_auth(API_KEY)
        .body(body);
    let ticket = json_of(request.header("host", "llm.example:81")).await;
    assert_eq!(
        (&ticket["cost"], &ticket["url"]),
        (&json!(8), &json!("http://llm.example:81/w/llm-1"))
    );
}

#[tokio::test]
async fn each_refusal_has_its_status_and_names_its_cause() {
    let scoped_key_toml = "[[endpoints]]\n\
                           name = 'other'\n\
                           [[keys]]\n\
                           name = 'narrow'\n\
                           secret = 'n'\n\
                           endpoints = ['other']";
    let gateway = Gateway::start(&format!("max_queue_time = '0s'\n{scoped_key_toml}")).await;
    // usher lets JSON nest 128 levels deep, and this has 200.
    let deeply_nested = (0..200).fold(json!(1), |inner, _| json!([inner]));
    let cases = [
        (json!([]), 400, "JSON object"),
        (json!({"api_key": API_KEY}), 400, "`endpoint` is missing"),
        (
            json!({"endpoint": "llm", "api_key": API_KEY, "cost": "many"}),
            400,
            "`cost` must be a number",
        ),
        (
            json!({"endpoint": "llm", "api_key": API_KEY, "cost": -1}),
            400,
            "between 0 and",
        ),
        (
            json!({"endpoint": "llm", "api_key": API_KEY, "cost": 1.1e9}),
            400,
            "1000000000",
        ),
        (
            json!({"endpoint": "llm", "api_key": API_KEY, "x": deeply_nested}),
            400,
            "128",
        ),
        (json!({"endpoint": "llm"}), 401, "no API key"),
        (
            json!({"endpoint": "unknown", "api_key": "wrong-secret"}),
            401,
            "not one of",
        ),
        (
            json!({"endpoint": "llm", "api_key": "n"}),
            403,
            "`narrow` may not use `llm`",
        ),
        (
            json!({"endpoint": "llmm", "api_key": API_KEY}),
            404,
            "did you mean `llm`?",
        ),
        (
            json!({"endpoint": "llmm", "api_key": "n"}),
            404,
            "use one of other",
        ),
        (
            json!({"endpoint": "llm", "api_key": API_KEY, "x": "x".repeat(5 << 20)}),
            413,
            "64.0 KiB",
        ),
        (
            json!({"endpoint": "llm", "api_key": API_KEY}),
            503,
            "no ready worker",
        ),
    ];
    for (body, status, message) in cases {
        assert_refused(gateway.route_request(body), status, message).await;
    }
    assert_refused(
        HTTP.post(format!("{}/route/", gateway.url))
            .body("{\"endpoint\":"),
        400,
        "not valid JSON",
    )
    .await;
    assert_refused(
        HTTP.get(format!("{}/route/", gateway.url)),
        405,
        "does not take GET",
    )
    .await;
    assert_refused(
        HTTP.get(format!("{}/metrics?key={API_KEY}", gateway.url)),
        404,
        "admin address",
    )
    .await;

    // The last refusal is in the log by now, and no secret from any request may be there.
    gateway.process.wait_for_output("admin address").await;
    let log = gateway.process.output();
    assert!(
        !log.contains(API_KEY) && !log.contains("wrong-secret"),
        "{log}"
    );
}

#[tokio::test]
async fn one_request_id_is_in_the_reply_and_in_each_log() {
    let engine = Engine::start("").await;
    let (gateway, sidecar) = gateway_and_sidecar(&engine.url, "--log-format json").await;
    let reply = gateway.ticket_request().send().await.unwrap();
    let id = reply.headers()["x-request-id"].to_str().unwrap().to_owned();
    gateway
        .process
        .wait_for_output(&format!("routed request_id=\"{id}\""))
        .await;

    let reply = post_with_ticket(&reply.json().await.unwrap(), "/generate", &tgi_body(1))
        .header("x-request-id", &id)
        .send()
        .await;
    assert_eq!(reply.unwrap().headers()["x-request-id"], id);
    sidecar
        .process
        .wait_for_output(&format!(r#""message":"completed","request_id":"{id}""#))
        .await;
}

#[tokio::test]
async fn the_signing_key_survives_a_restart() {
    let mut gateway = Gateway::start("").await;
    let pem = async |gateway: &Gateway| {
        HTTP.get(format!("{}/pubkey/", gateway.url))
            .send()
            .await?
            .text()
            .await
    };
    let before = pem(&gateway).await.unwrap();
    gateway.restart().await;
    assert!(before.starts_with("-----BEGIN PUBLIC KEY-----\n"));
    assert_eq!(pem(&gateway).await.unwrap(), before);
}

#[tokio::test]
async fn a_caller_waits_for_a_slot_and_one_that_leaves_holds_nothing() {
    let engine = Engine::start("--slots 1").await;
    let (gateway, _) = Topology::Bare.start(&engine.url, "").await;
    engine.pause().await;
    let running = spawn_stream(post_with_ticket(
        &gateway.ticket().await,
        "/generate_stream",
        &tgi_body(1),
    ));
    engine.wait_for_stat("open", 1).await;

    // `/route/` waits at most 2.5 s. This caller asks again after each reply, so that it is in the
    // queue when the test looks.
    let request = gateway.ticket_request();
    let leaving_caller =
        tokio::spawn(async move { while request.try_clone().unwrap().send().await.is_ok() {} });
    gateway
        .wait_for_metric("usher_queue_depth{endpoint=\"llm\"} 1")
        .await;
    leaving_caller.abort();
    gateway
        .wait_for_metric("usher_queue_depth{endpoint=\"llm\"} 0")
        .await;
    gateway.wait_for_workers("in_flight", &[1]).await;

    // No slot comes free, so after a wait this caller gets a ticket to queue at the worker.
    let queued = spawn_stream(post_with_ticket(
        &gateway.ticket().await,
        "/generate_stream",
        &tgi_body(1),
    ));
    gateway.wait_for_workers("reserved", &[0]).await;
    engine.resume().await;
    assert!(running.await.unwrap().ended_cleanly && queued.await.unwrap().ended_cleanly);
    assert_eq!(engine.stat("peak_open").await, 1);
}

#[tokio::test]
async fn work_that_could_not_start_in_time_gets_503_with_retry_after() {
    let engine = Engine::start("--slots 1").await;
    let (gateway, _) = Topology::Bare
        .start(&engine.url, "max_queue_time = '100ms'\nticket_hold = '1m'")
        .await;
    // This unused ticket reserves the only slot.
    gateway.ticket().await;
    // `Retry-After` is the gateway's forecast of the wait for that slot, less `max_queue_time`.
    let reply = gateway.ticket_request().send().await.unwrap();
    assert_eq!(
        (
            reply.status().as_u16(),
            reply.headers()["retry-after"].to_str().unwrap()
        ),
        (503, "7")
    );
}

#[tokio::test]
async fn readiness_is_the_gateways_own_unless_an_endpoint_is_named() {
    let gateway = Gateway::start_at(unique_address(), "admin_token = 'sesame'", "").await;
    for (path, status) in [("/healthz", 200), ("/readyz", 200), ("/readyz/llm", 503)] {
        assert_eq!(
            status_of(HTTP.get(format!("{}{path}", gateway.url))).await,
            status,
            "{path}"
        );
    }
    let metrics = || HTTP.get(format!("{}/metrics", gateway.admin_url));
    assert_refused(metrics().bearer_auth(API_KEY), 401, "admin_token").await;
    assert_eq!(status_of(metrics().bearer_auth("sesame")).await, 200);
}

#[tokio::test]
async fn light_load_goes_to_the_cheap_worker_and_heavy_load_to_both() {
    // The engines are so slow that a busy machine does not make either of them look faster.
    let [cheap, expensive] = ["--step 60ms"; 2].map(Engine::start);
    let (gateway, cheap, expensive) = tokio::join!(Gateway::start(""), cheap, expensive);
    let _sidecars = [(&expensive, 3), (&cheap, 1)].map(|(engine, price)| {
        Sidecar::start(&gateway.url, &engine.url, &format!("--price {price}"))
    });
    gateway.wait_for_ready(2).await;

    run_load(&format!(
        "{} --requests 20 --concurrency 2 --max-tokens 16 --input-tokens 8",
        gateway.load_flags()
    ))
    .await;
    let light_on_cheap = cheap.stat("completed").await;
    let light_on_expensive = expensive.stat("completed").await;
    assert!(
        light_on_cheap >= 16 && light_on_cheap + light_on_expensive == 20,
        "({light_on_cheap}, {light_on_expensive})"
    );

    run_load(&format!(
        "{} --requests 64 --concurrency 32 --max-tokens 16",
        gateway.load_flags()
    ))
    .await;
    let heavy_on_cheap = cheap.stat("completed").await - light_on_cheap;
    let heavy_on_expensive = expensive.stat("completed").await - light_on_expensive;
    assert!(
        heavy_on_cheap >= 16 && heavy_on_expensive >= 16,
        "({heavy_on_cheap}, {heavy_on_expensive})"
    );
}
