//! `backend = "http"`: the listed routes of any service pass, and nothing else does.

use axum::response::IntoResponse;
use http::{Method, StatusCode};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

const SERVICE: &str = "backend = 'http'\nhealth_path = '/ping'\nretry_routes = ['PUT /fail']\n\
    routes = ['POST /render', 'GET /files/*', 'PATCH /jobs/*', 'POST /fail', 'PUT /fail', 'GET /fail', \
    'POST /tokenize']\n";

/// Starts a service that echoes each body, and fails at `/fail`.
async fn service() -> MockEngine {
    MockEngine::scripted(vec![("/ping", Value::Null)], async |request| {
        let status = match request.path.as_str() {
            "/fail" => StatusCode::INTERNAL_SERVER_ERROR,
            "/files/missing" => StatusCode::NOT_FOUND,
            "/files/moved" => StatusCode::NOT_MODIFIED,
            _ => StatusCode::CREATED,
        };
        (
            status,
            [("set-cookie", "a=b"), ("x-job", "7")],
            request.body,
        )
            .into_response()
    })
    .await
}

fn call(gateway: &Gateway, method: Method, route: &str) -> RequestBuilder {
    let url = format!("{}/models/llm{route}", gateway.url);
    HTTP.request(method, url).bearer_auth(API_KEY)
}

/// Sends a GET whose path no client library has normalized, and returns the status.
async fn raw_get(url: &str, path: &str, bearer: &str) -> u16 {
    let url = reqwest::Url::parse(url).unwrap();
    let mut socket = tokio::net::TcpStream::connect(url.authority())
        .await
        .unwrap();
    let base = url.path().trim_end_matches('/');
    let head =
        format!("GET {base}{path} HTTP/1.1\r\nhost: a\r\nauthorization: Bearer {bearer}\r\n\r\n");
    socket.write_all(head.as_bytes()).await.unwrap();
    let mut start = [0; 12];
    socket.read_exact(&mut start).await.unwrap();
    str::from_utf8(&start[9..]).unwrap().parse().unwrap()
}

#[tokio::test]
async fn a_listed_route_passes_with_its_method_query_and_body() {
    let body = b"\xff\x00{\"signature\": not json";
    for topology in Topology::ALL {
        let service = service().await;
        let (gateway, _sidecar) = topology.start(&service.url, SERVICE).await;
        for (method, target) in [
            (Method::POST, "/render?size=2&name=a%20b+c"),
            (Method::PATCH, "/jobs/7"),
            (Method::POST, "/tokenize"),
            (Method::GET, "/files/out/a%20b.png?x"),
        ] {
            let ticket = gateway.ticket().await;
            let ticketed = HTTP
                .request(
                    method.clone(),
                    format!("{}{target}", ticket["url"].as_str().unwrap()),
                )
                .bearer_auth(ticket["signature"].as_str().unwrap());
            for request in [call(&gateway, method.clone(), target), ticketed] {
                let request = request
                    .header("content-type", "image/png")
                    .header("cookie", "session=1")
                    .header("x-api-key", API_KEY)
                    .header("x-http-method-override", "DELETE");
                let reply = request.body(&body[..]).send().await.unwrap();
                assert_eq!(
                    (reply.status().as_u16(), &reply.headers()["x-job"]),
                    (201, &"7".parse().unwrap())
                );
                assert!(!reply.headers().contains_key("set-cookie"));
                assert_eq!(reply.bytes().await.unwrap(), body[..]);

                let received = service.last_request();
                assert_eq!(
                    (&received.method, received.path.as_str()),
                    (&method, target)
                );
                assert_eq!(received.headers["content-type"], "image/png");
                for name in [
                    "authorization",
                    "cookie",
                    "x-api-key",
                    "x-http-method-override",
                ] {
                    assert!(!received.headers.contains_key(name), "{name}");
                }
            }
        }
        let costly = call(&gateway, Method::POST, "/render").header("x-usher-cost", "20");
        assert_eq!(status_of(costly).await, 201);
        gateway.wait_for_usage("units", json!(8 + 20)).await;
        assert_eq!(
            status_of(call(&gateway, Method::GET, "/files/missing")).await,
            404
        );
        assert_eq!(
            status_of(call(&gateway, Method::GET, "/files/moved")).await,
            304
        );
        assert_eq!(gateway.worker_fields("failed").await, [0]);
    }
}

#[tokio::test]
async fn a_body_without_a_type_gets_none() {
    for topology in Topology::ALL {
        let service = service().await;
        let (gateway, _sidecar) = topology.start(&service.url, SERVICE).await;
        let request = call(&gateway, Method::POST, "/render").body("text");
        assert_eq!(status_of(request).await, 201);
        assert!(!service.last_request().headers.contains_key("content-type"));
    }
}

#[tokio::test]
async fn a_services_key_is_masked_in_its_answers() {
    let service = MockEngine::scripted(vec![("/ping", Value::Null)], async |request| {
        let key = request.headers["authorization"]
            .to_str()
            .unwrap()
            .to_owned();
        let text = format!("{key}, {}", key.replace('/', r"\/"));
        ([("x-seen", key)], text).into_response()
    })
    .await;
    let worker = format!("[[endpoints.workers]]\nurl = '{}'", service.url);
    let gateway =
        Gateway::start(&format!("{SERVICE}{worker}\nengine_key = 'key/0123456789'")).await;
    gateway.wait_for_ready(1).await;
    let reply = call(&gateway, Method::GET, "/files/a")
        .send()
        .await
        .unwrap();
    assert!(!reply.headers().contains_key("x-seen"));
    assert_eq!(
        reply.text().await.unwrap(),
        "Bearer [secret], Bearer [secret]"
    );
}

#[tokio::test]
async fn a_ticket_for_a_fallback_opens_only_the_routes_of_the_endpoint_that_was_asked_for() {
    let service = service().await;
    let gateway = Gateway::start(&format!(
        "{SERVICE}[[endpoints.fallbacks]]\nendpoint = 'wide'\nafter = '10ms'\n\
         [[endpoints]]\nname = 'wide'\nbackend = 'http'\nhealth_path = '/ping'\n\
         routes = ['POST /render', 'POST /admin']\n{}",
        workers_toml([&service.url])
    ))
    .await;
    assert_eq!(
        status_of(call(&gateway, Method::POST, "/render")).await,
        201
    );
    for (route, status) in [("/admin", 404), ("/render", 201)] {
        let ticket = gateway.ticket().await;
        assert_eq!(
            status_of(post_with_ticket(&ticket, route, &json!({}))).await,
            status
        );
    }
    assert_eq!(service.request_count(), 2);
}

#[tokio::test]
async fn nothing_else_reaches_the_service() {
    for topology in Topology::ALL {
        let service = service().await;
        let (gateway, _sidecar) = topology.start(&service.url, SERVICE).await;
        // Until it has joined, a sidecar asks its engine what it is.
        service.received.lock().clear();
        let ticket = gateway.ticket().await;
        let by_ticket = (
            ticket["url"].as_str().unwrap(),
            ticket["signature"].as_str().unwrap(),
        );
        let proxy_url = format!("{}/models/llm", gateway.url);
        for path in [
            "/admin",
            "/ping",
            "/files/../admin",
            "/files/%2e%2e/admin",
            "/files/a%2f..%2f..",
            "//admin",
        ] {
            for (url, bearer) in [(proxy_url.as_str(), API_KEY), by_ticket] {
                assert_eq!(raw_get(url, path, bearer).await, 404, "{url}{path}");
            }
        }
        assert_refused(
            call(&gateway, Method::DELETE, "/render"),
            405,
            "POST /render",
        )
        .await;
        assert_refused(gateway.stream_request(1), 404, "is an HTTP service").await;
        assert_eq!(raw_get(by_ticket.0, "/files/a", API_KEY).await, 401);
        assert_eq!(service.request_count(), 0);
    }
}

#[tokio::test]
async fn a_request_is_repeated_only_if_it_had_no_effect_or_its_route_allows() {
    let services = [service().await, service().await];
    let gateway = Gateway::start(&format!(
        "{SERVICE}eject = false\n{}",
        workers_toml([&services[0].url])
    ))
    .await;
    let _sidecar = Sidecar::start(&gateway.url, &services[1].url, "--backend http");
    gateway.wait_for_ready(2).await;
    let received = || {
        services
            .iter()
            .map(MockEngine::request_count)
            .sum::<usize>()
    };
    for (method, tries) in [
        (Method::POST, 1),
        (Method::POST, 1),
        (Method::PUT, 2),
        (Method::GET, 2),
    ] {
        let before = received();
        assert_eq!(
            status_of(call(&gateway, method.clone(), "/fail")).await,
            500
        );
        assert_eq!(received() - before, tries, "{method}");
    }
}

#[tokio::test]
async fn follow_up_calls_stay_on_the_worker_that_is_named() {
    let services = [service().await, service().await];
    let workers = workers_toml(services.iter().map(|service| &service.url));
    let gateway = Gateway::start(&format!("{SERVICE}policy = 'round-robin'\n{workers}")).await;
    gateway.wait_for_ready(2).await;
    let first = call(&gateway, Method::POST, "/render")
        .send()
        .await
        .unwrap();
    let worker = first.headers()["x-usher-worker"].to_str().unwrap();
    let follow_up = || call(&gateway, Method::GET, "/files/a").header("x-usher-worker", worker);
    for _ in 0..4 {
        assert_eq!(status_of(follow_up()).await, 201);
        let ticket = gateway.ticket_with(json!({"worker": worker})).await;
        assert_eq!(
            status_of(post_with_ticket(&ticket, "/render", &json!({}))).await,
            201
        );
    }
    assert!(services.iter().any(|service| service.request_count() == 9));

    gateway.run_command(&format!("drain {worker}")).await;
    assert_refused(follow_up(), 404, "start again").await;
}
