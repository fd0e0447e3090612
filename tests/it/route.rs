//! `/route/` and the gateway's other routes.

use usher::{KeySet, RouteClient, RouteError, TicketVerifier};

use crate::support::*;

#[tokio::test]
async fn the_library_gets_a_ticket_and_verifies_it_from_the_published_keys() {
    let engine = Engine::start("").await;
    let (gateway, sidecar) = behind_sidecar(&engine.url, "").await;
    let client = RouteClient::new(&gateway.url, KEY).unwrap();
    let ticket = client.route("llm", 77).await.unwrap();
    assert_eq!(
        (&ticket.url, ticket.cost, ticket.reqnum, ticket.request_idx),
        (&sidecar.url, 77, 1, 1)
    );

    let keys: KeySet =
        serde_json::from_value(get_json(format!("{}/.well-known/jwks.json", gateway.url)).await)
            .unwrap();
    let verifier = TicketVerifier::new(gateway.workers("id").await[0].as_str().unwrap(), &keys);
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

#[tokio::test]
async fn a_question_may_be_spelled_in_several_ways() {
    let engine = Engine::start("").await;
    let (gateway, _) = Way::Bare.to(&engine.url, "").await;
    let body = r#"{"endpoint": "llm", "cost": 7.5, "prefix": "chat-1", "unknown": [1]}"#;
    let request = HTTP
        .post(format!("{}/route?api_key=x", gateway.url))
        .bearer_auth(KEY)
        .body(body);
    let ticket: Value = request
        .header("host", "llm.example:81")
        .send()
        .await
        .unwrap()
        .json()
        .await
        .unwrap();
    assert_eq!(
        (&ticket["cost"], &ticket["url"]),
        (&json!(8), &json!("http://llm.example:81/w/llm-1"))
    );
}

#[tokio::test]
async fn each_refusal_has_its_status_and_names_its_cause() {
    let scoped = "[[endpoints]]\nname = 'other'\n[[keys]]\nname = 'narrow'\nsecret = 'n'\nendpoints = ['other']";
    let gateway = Gateway::start(&format!("max_queue_time = '0s'\n{scoped}")).await;
    let nested = (0..200).fold(json!(1), |inner, _| json!([inner]));
    let cases = [
        (json!([]), 400, "JSON object"),
        (json!({"api_key": KEY}), 400, "`endpoint` is missing"),
        (
            json!({"endpoint": "llm", "api_key": KEY, "cost": "many"}),
            400,
            "`cost` must be a number",
        ),
        (
            json!({"endpoint": "llm", "api_key": KEY, "cost": -1}),
            400,
            "between 0 and",
        ),
        (
            json!({"endpoint": "llm", "api_key": KEY, "cost": 1.1e9}),
            400,
            "1000000000",
        ),
        (
            json!({"endpoint": "llm", "api_key": KEY, "x": nested}),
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
            json!({"endpoint": "llmm", "api_key": KEY}),
            404,
            "did you mean `llm`?",
        ),
        (
            json!({"endpoint": "llmm", "api_key": "n"}),
            404,
            "use one of other",
        ),
        (
            json!({"endpoint": "llm", "api_key": KEY, "x": "x".repeat(5 << 20)}),
            413,
            "64.0 KiB",
        ),
        (
            json!({"endpoint": "llm", "api_key": KEY}),
            503,
            "no ready worker",
        ),
    ];
    for (body, status, words) in cases {
        assert_refused(gateway.route(body), status, words).await;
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
        HTTP.get(format!("{}/metrics?key={KEY}", gateway.url)),
        404,
        "admin address",
    )
    .await;

    gateway.process.says("admin address").await;
    let log = gateway.process.output();
    assert!(!log.contains(KEY) && !log.contains("wrong-secret"), "{log}");
}

#[tokio::test]
async fn one_request_id_is_in_the_reply_and_in_each_log() {
    let engine = Engine::start("").await;
    let (gateway, sidecar) = behind_sidecar(&engine.url, "--log-format json").await;
    let reply = gateway.ask().send().await.unwrap();
    let id = reply.headers()["x-request-id"].to_str().unwrap().to_owned();
    gateway
        .process
        .says(&format!("routed request_id=\"{id}\""))
        .await;

    let reply = spend(&reply.json().await.unwrap(), "/generate", &tgi(1))
        .header("x-request-id", &id)
        .send()
        .await;
    assert_eq!(reply.unwrap().headers()["x-request-id"], id);
    sidecar
        .process
        .says(&format!(r#""message":"completed","request_id":"{id}""#))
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
    let (gateway, _) = Way::Bare.to(&engine.url, "").await;
    engine.pause().await;
    let running = in_background(spend(&gateway.ticket().await, "/generate_stream", &tgi(1)));
    engine.until("open", 1).await;

    let ask = gateway.ask();
    let leaver =
        tokio::spawn(async move { while ask.try_clone().unwrap().send().await.is_ok() {} });
    gateway
        .until_metric("usher_queue_depth{endpoint=\"llm\"} 1")
        .await;
    leaver.abort();
    gateway
        .until_metric("usher_queue_depth{endpoint=\"llm\"} 0")
        .await;
    gateway.until("in_flight", &[1]).await;

    // No slot comes free, so after its wait this one is sent to queue at the worker.
    let held = in_background(spend(&gateway.ticket().await, "/generate_stream", &tgi(1)));
    gateway.until("reserved", &[0]).await;
    engine.resume().await;
    assert!(running.await.unwrap().1 && held.await.unwrap().1);
    assert_eq!(engine.stat("peak_open").await, 1);
}

#[tokio::test]
async fn work_that_could_not_start_in_time_is_told_when_to_come_back() {
    let engine = Engine::start("--slots 1").await;
    let (gateway, _) = Way::Bare
        .to(&engine.url, "max_queue_time = '100ms'\nticket_hold = '1m'")
        .await;
    gateway.ticket().await;
    let reply = gateway.ask().send().await.unwrap();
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
    let gateway = Gateway::start_at(own_address(), "admin_token = 'sesame'", "").await;
    for (path, status) in [("/healthz", 200), ("/readyz", 200), ("/readyz/llm", 503)] {
        assert_eq!(
            status_of(HTTP.get(format!("{}{path}", gateway.url))).await,
            status,
            "{path}"
        );
    }
    let metrics = || HTTP.get(format!("{}/metrics", gateway.admin));
    assert_refused(metrics().bearer_auth(KEY), 401, "admin_token").await;
    assert_eq!(status_of(metrics().bearer_auth("sesame")).await, 200);
}

#[tokio::test]
async fn light_load_goes_to_the_cheap_worker_and_heavy_load_to_both() {
    // So slow that a busy machine does not make one of them look faster.
    let [cheap, dear] = ["--step 60ms"; 2].map(Engine::start);
    let (gateway, cheap, dear) = tokio::join!(Gateway::start(""), cheap, dear);
    let _sidecars = [(&dear, 3), (&cheap, 1)]
        .map(|(e, price)| Sidecar::start(&gateway.url, &e.url, &format!("--price {price}")));
    gateway.until_ready(2).await;

    load(&format!(
        "{} --requests 20 --concurrency 2 --max-tokens 16 --input-tokens 8",
        gateway.as_target()
    ))
    .await;
    let light = (cheap.stat("completed").await, dear.stat("completed").await);
    assert!(light.0 >= 16 && light.0 + light.1 == 20, "{light:?}");

    load(&format!(
        "{} --requests 64 --concurrency 32 --max-tokens 16",
        gateway.as_target()
    ))
    .await;
    let heavy = (
        cheap.stat("completed").await - light.0,
        dear.stat("completed").await - light.1,
    );
    assert!(heavy.0 >= 16 && heavy.1 >= 16, "{heavy:?}");
}
