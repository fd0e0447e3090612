//! Tests of the proxy's routes: which paths lead to an endpoint, which requests are refused, and
//! which web pages may call (CORS).

use futures_util::{StreamExt, stream};

use super::*;

/// A TGI body names no model. So the endpoint comes from the path, or from a key that may use only
/// one endpoint, as the key `one` does here.
#[tokio::test]
async fn tgi_clients_are_served_over_any_engine_and_under_any_of_their_paths() {
    let more_tables = "[[endpoints]]\n\
                       name = 'org/other'\n\
                       [[keys]]\n\
                       name = 'one'\n\
                       secret = 'one'\n\
                       endpoints = ['llm']";
    let gateway = Gateway::start(more_tables).await;
    let engine = Engine::start(&format!("{FAST_ENGINE} --api openai")).await;
    let _sidecar = Sidecar::start(&gateway.url, &engine.url, "");
    let generate = async |request: RequestBuilder| {
        request
            .json(&tgi_body(2))
            .send()
            .await
            .unwrap()
            .json::<Value>()
            .await
            .unwrap()
    };
    assert_eq!(
        generate(gateway.post_as("one", "/generate")).await["generated_text"],
        " the pool"
    );
    assert_eq!(
        generate(gateway.post_as(API_KEY, "/models/llm/generate")).await["generated_text"],
        " the pool"
    );
    assert_eq!(
        generate(gateway.post_as("one", "/")).await[0]["generated_text"],
        " the pool"
    );
    let streamed = json!({"inputs": "Hi", "parameters": {"max_new_tokens": 2}, "stream": true});
    for path in ["/models/llm", "/models/llm/generate_stream"] {
        assert_eq!(
            token_text(
                &read_stream(gateway.post(path, &streamed).send().await.unwrap())
                    .await
                    .events
            ),
            " the pool"
        );
    }
    assert_refused(gateway.post("/generate", &tgi_body(1)), 400, "/models/NAME").await;
    assert_refused(
        gateway
            .post_as("one", "/models/org/other/generate")
            .json(&tgi_body(1)),
        403,
        "org/other",
    )
    .await;

    let get_models = async |key, path| {
        HTTP.get(format!("{}/v1/models{path}", gateway.url))
            .bearer_auth(key)
            .send()
            .await
            .unwrap()
    };
    let ids = |list: Value| {
        list["data"]
            .as_array()
            .unwrap()
            .iter()
            .map(|model| model["id"].clone())
            .collect::<Vec<_>>()
    };
    assert_eq!(
        ids(get_models(API_KEY, "").await.json().await.unwrap()),
        ["llm", "org/other"]
    );
    assert_eq!(
        ids(get_models("one", "").await.json().await.unwrap()),
        ["llm"]
    );
    assert_eq!(
        [
            get_models(API_KEY, "/org/other").await.status(),
            get_models("wrong", "").await.status()
        ],
        [200, 401]
    );
}

#[tokio::test]
async fn bad_requests_are_refused_with_their_cause() {
    let gateway = Gateway::start_at(unique_address(), "[limits]\nbody = '1KiB'", "").await;
    assert_refused(
        gateway
            .post_as("wrong", CHAT_PATH)
            .body(vec![b' '; 4 << 20]),
        401,
        "API key",
    )
    .await;
    assert_refused(
        gateway.post_as(API_KEY, CHAT_PATH).body(vec![b' '; 2000]),
        413,
        "1.0 KiB",
    )
    .await;
    assert_refused(
        gateway.post_as(API_KEY, CHAT_PATH).body("{\"model\": "),
        400,
        "not valid JSON",
    )
    .await;
    assert_refused(
        gateway.post(CHAT_PATH, &json!({"model": 7})),
        400,
        "`model` must be a string",
    )
    .await;
    assert_refused(
        gateway.post(CHAT_PATH, &json!({"model": "lllm"})),
        404,
        "`llm`",
    )
    .await;
    assert_refused(
        gateway.post("/chat/completions", &chat_body(1, false)),
        404,
        "ends in /v1",
    )
    .await;
    assert_refused(
        gateway.stream_request(1).header("x-usher-priority", "high"),
        400,
        "-100 to 100",
    )
    .await;
    assert_refused(
        gateway.stream_request(1).header("x-usher-max-wait", "0"),
        503,
        "no ready worker",
    )
    .await;
}

#[tokio::test]
async fn only_the_listed_origins_may_call_from_a_browser() {
    let gateway =
        Gateway::start_at(unique_address(), "cors_origins = ['https://app.test/']", "").await;
    let engine = Engine::start(FAST_ENGINE).await;
    let without_cors = Gateway::start("").await;
    let sidecar = Sidecar::start(&gateway.url, &engine.url, "--cors-origin *");
    gateway.wait_for_ready(1).await;
    let allowed_origin = async |request: RequestBuilder, origin| {
        let request = request
            .header("origin", origin)
            .header("access-control-request-headers", "authorization");
        let reply = request
            .header("access-control-request-method", "POST")
            .send()
            .await
            .unwrap();
        reply
            .headers()
            .get("access-control-allow-origin")
            .map(|origin| origin.to_str().unwrap().to_owned())
    };
    let preflight = |url: &str| HTTP.request(http::Method::OPTIONS, format!("{url}{CHAT_PATH}"));
    for request in [
        preflight(&gateway.url),
        gateway.stream_request(1),
        gateway.post_as("wrong", CHAT_PATH),
        gateway.ticket_request(),
    ] {
        assert_eq!(
            allowed_origin(request, "https://app.test").await.as_deref(),
            Some("https://app.test")
        );
    }
    assert_eq!(
        allowed_origin(preflight(&gateway.url), "https://other.test").await,
        None
    );
    assert_eq!(
        allowed_origin(preflight(&without_cors.url), "https://app.test").await,
        None
    );
    assert_eq!(
        allowed_origin(preflight(&sidecar.url), "https://other.test")
            .await
            .as_deref(),
        Some("*")
    );
}

#[tokio::test]
async fn unknown_model_names_add_no_metric_series() {
    let gateway = Gateway::start("").await;
    let request_model = async |n: u32| {
        status_of(gateway.post(CHAT_PATH, &json!({"model": format!("invented-{n}")}))).await
    };
    assert_eq!(request_model(0).await, 404);
    let series = gateway.metrics().await.lines().count();
    stream::iter(1..=1000)
        .for_each_concurrent(8, async |n| assert_eq!(request_model(n).await, 404))
        .await;

    let page = gateway.metrics().await;
    assert!(page.lines().count() == series && !page.contains("invented"));
    assert!(page.contains(
        "usher_proxy_requests_total{endpoint=\"(unknown)\",outcome=\"endpoint_not_found\"} 1001\n"
    ));
}
