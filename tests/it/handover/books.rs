//! What a gateway knows only in memory survives a handover.

use std::sync::Arc;

use axum::{Json, response::IntoResponse};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::Semaphore,
};

use super::*;

#[tokio::test]
async fn a_ticket_from_before_works_exactly_once_afterwards() {
    for topology in Topology::ALL {
        let engine = Engine::start("").await;
        let is_bare = topology == Topology::Bare;
        let mut service = Service::start(&if is_bare {
            worker_toml(&engine)
        } else {
            String::new()
        })
        .await;
        let flags = topology.sidecar_flags();
        let _sidecar = (!is_bare).then(|| Sidecar::start(&service.url, &engine.url, flags));
        service.wait_for_ready(1).await;
        let spent = service.ticket().await;
        let unspent = service.ticket().await;
        let use_ticket = |ticket| post_with_ticket(ticket, "/generate", &tgi_body(2));
        assert_eq!(status_of(use_ticket(&spent)).await, 200);

        let old = service.hand_over().await;
        service.wait_for_exit(old).await;
        assert_refused(use_ticket(&spent), 401, "has been used").await;
        assert_eq!(status_of(use_ticket(&unspent)).await, 200);
        assert_refused(use_ticket(&unspent), 401, "has been used").await;
        service.wait_for_bill(2, 4).await;
    }
}

/// Writes `text`, and returns the response up to the end of its JSON body.
async fn exchange(connection: &mut TcpStream, text: &str) -> String {
    connection.write_all(text.as_bytes()).await.unwrap();
    let mut response = Vec::new();
    while !response.ends_with(b"}") {
        assert!(
            connection.read_buf(&mut response).await.unwrap() > 0,
            "the connection was closed"
        );
    }
    String::from_utf8(response).unwrap()
}

async fn connect(url: &str) -> TcpStream {
    TcpStream::connect(url.trim_start_matches("http://"))
        .await
        .unwrap()
}

#[tokio::test]
async fn kept_connections_outlive_the_process_that_accepted_them() {
    const REQUEST: &str = "GET /healthz HTTP/1.1\r\nhost: 127.0.0.1\r\n\r\n";
    let mut service = Service::start("").await;
    let mut idle = connect(&service.url).await;
    let mut admin = connect(&service.admin_url).await;
    let mut unused = connect(&service.url).await;
    let mut half_sent = connect(&service.url).await;
    let (start, rest) = REQUEST.split_at(20);
    exchange(&mut idle, REQUEST).await;
    exchange(&mut admin, REQUEST).await;
    exchange(&mut half_sent, &format!("{REQUEST}{start}")).await;

    let first = service.hand_over().await;
    assert!(
        exchange(&mut half_sent, rest)
            .await
            .starts_with("HTTP/1.1 200")
    );
    let second = service.hand_over().await;
    service.wait_for_exit(first).await;
    service.wait_for_exit(second).await;
    for connection in [&mut idle, &mut unused] {
        assert!(
            exchange(connection, REQUEST)
                .await
                .starts_with("HTTP/1.1 200")
        );
    }
    assert!(exchange(&mut admin, REQUEST).await.starts_with("HTTP/1.1"));
}

#[tokio::test]
async fn a_relay_ticket_that_reaches_both_processes_works_once() {
    let engine = Engine::start("").await;
    let mut service = Service::start(&worker_toml(&engine)).await;
    service.wait_for_ready(1).await;
    let body = tgi_body(2).to_string();
    let mut held = Vec::new();
    for _ in 0..2 {
        let ticket = service.ticket().await;
        let path = ticket["url"]
            .as_str()
            .unwrap()
            .strip_prefix(&service.url)
            .unwrap();
        let mut connection = connect(&service.url).await;
        let head = format!(
            "POST {path}/generate HTTP/1.1\r\nhost: h\r\nauthorization: Bearer {}\r\n\
             expect: 100-continue\r\ncontent-length: {}\r\n\r\n",
            ticket["signature"].as_str().unwrap(),
            body.len()
        );
        connection.write_all(head.as_bytes()).await.unwrap();
        // The old process has begun the request, and waits for its body.
        connection
            .read_exact(&mut [0; "HTTP/1.1 100 Continue\r\n\r\n".len()])
            .await
            .unwrap();
        held.push((
            post_with_ticket(&ticket, "/generate", &tgi_body(2)),
            connection,
        ));
    }
    service.hand_over().await;

    let (at_new, mut at_old) = held.remove(0);
    assert_eq!(status_of(at_new).await, 200);
    assert!(exchange(&mut at_old, &body).await.contains("has been used"));
    let (at_new, mut at_old) = held.remove(0);
    assert!(
        exchange(&mut at_old, &body)
            .await
            .starts_with("HTTP/1.1 200")
    );
    assert_refused(at_new, 401, "has been used").await;
}

#[tokio::test]
async fn a_key_gets_no_new_allowance_and_a_drained_worker_stays_drained() {
    let engine = Engine::start("").await;
    let drained = Engine::start("").await;
    let mut service = Service::start(&(worker_toml(&engine) + &worker_toml(&drained))).await;
    service.wait_for_ready(2).await;
    let id = service.worker_fields("id").await.remove(1);
    service
        .run_command(&format!("drain {}", id.as_str().unwrap()))
        .await;
    let by_requests = service.create_key("requests --requests-per-minute 1").await;
    let by_tokens = service.create_key("tokens --tokens-per-minute 20").await;
    let one_at_a_time = service.create_key("single --max-concurrent 1").await;
    for key in [&by_requests, &by_tokens] {
        assert_eq!(status_of(service.completion_request(key, 16)).await, 200);
    }
    engine.pause().await;
    let open = tokio::spawn(status_of(service.completion_request(&one_at_a_time, 2)));
    engine.wait_for_stat("open", 1).await;

    let old = service.hand_over().await;
    service.hand_over().await;
    for (key, limit) in [
        (&by_requests, "requests_per_minute"),
        (&by_tokens, "tokens_per_minute"),
        (&one_at_a_time, "max_concurrent"),
    ] {
        assert_refused(service.completion_request(key, 16), 429, limit).await;
    }
    assert_eq!(service.worker_fields("state").await, ["ready", "draining"]);
    engine.resume().await;
    assert_eq!(open.await.unwrap(), 200);
    service.wait_for_exit(old).await;
    assert_eq!(
        status_of(service.completion_request(&one_at_a_time, 2)).await,
        200
    );
}

#[tokio::test]
async fn stored_responses_are_found_even_if_they_end_after_the_handover() {
    // The engine answers as many calls as there are permits.
    let permits = Arc::new(Semaphore::new(1));
    let engine_permits = permits.clone();
    let engine = MockEngine::scripted(vllm_pages(), move |request| {
        let permits = engine_permits.clone();
        async move {
            permits.acquire().await.unwrap().forget();
            let input = (request.method == "POST").then(|| request.json()["input"].take());
            Json(json!({"id": input})).into_response()
        }
    })
    .await;
    let mut service =
        Service::start(&format!("[[endpoints.workers]]\nurl = '{}'", engine.url)).await;
    service.wait_for_ready(1).await;
    let url = format!("{}/v1/responses", service.url);
    let create = |id| {
        HTTP.post(&url)
            .bearer_auth(API_KEY)
            .json(&json!({"input": id}))
    };
    assert_eq!(status_of(create("resp_before")).await, 200);
    service.wait_for_workers("in_flight", &[0]).await;
    let late = tokio::spawn(status_of(create("resp_during")));
    service.wait_for_workers("in_flight", &[1]).await;

    let old = service.hand_over().await;
    permits.add_permits(10);
    assert_eq!(late.await.unwrap(), 200);
    service.wait_for_exit(old).await;
    for (id, status) in [
        ("resp_before", 200),
        ("resp_during", 200),
        ("resp_never", 404),
    ] {
        assert_eq!(
            status_of(HTTP.get(format!("{url}/{id}")).bearer_auth(API_KEY)).await,
            status,
            "{id}"
        );
    }
}

#[tokio::test]
async fn a_gateway_without_a_config_keeps_its_generated_key_and_its_chosen_ports() {
    let engine = Engine::start("").await;
    let arguments = format!(
        "serve --listen 127.0.0.1:0 --admin-listen 127.0.0.1:0 --endpoint llm --worker {}",
        engine.url
    );
    let mut service = Service::start_command(&arguments, "").await;
    service.process.wait_for_output("the gateway is up").await;
    let output = service.process.output();
    let word_after = |text| {
        output
            .split_once(text)
            .unwrap()
            .1
            .split_whitespace()
            .next()
            .unwrap()
    };
    service.gateway.url = word_after("\"llm\" at ").into();

    let old = service.hand_over().await;
    service.wait_for_exit(old).await;
    assert_eq!(
        status_of(service.completion_request(word_after("API key: "), 2)).await,
        200
    );
}

#[tokio::test]
async fn a_client_on_kept_tls_connections_gets_every_answer() {
    let folder = tempfile::tempdir().unwrap();
    let authority = crate::tls::write_certificates(&folder, "gateway.test");
    let tls = format!(
        "[tls]\ncert = '{0}/cert.pem'\nkey = '{0}/key.pem'",
        folder.path().display()
    );
    let engine = Engine::start("--step 1ms").await;
    let mut service = Service::start_with(&tls, &worker_toml(&engine)).await;
    service.wait_for_ready(1).await;
    let address: std::net::SocketAddr = service.url.trim_start_matches("http://").parse().unwrap();
    let client = reqwest::Client::builder()
        .no_proxy()
        .resolve("gateway.test", address)
        .tls_certs_only([reqwest::Certificate::from_pem(authority.as_bytes()).unwrap()])
        .build()
        .unwrap();
    let url = format!("https://gateway.test:{}/generate_stream", address.port());
    let keep_asking = async {
        loop {
            let request = client.post(&url).bearer_auth(API_KEY).json(&tgi_body(5));
            assert_whole(&read_stream(request.send().await.unwrap()).await, 5);
        }
    };
    let hand_over_three_times = async {
        for _ in 0..3 {
            let old = service.hand_over().await;
            service.wait_for_exit(old).await;
        }
    };
    tokio::select! {
        () = keep_asking => {}
        () = hand_over_three_times => {}
    }
    assert!(engine.stat("completed").await >= 3);
}

#[tokio::test]
async fn the_new_process_starts_a_worker_for_a_request_that_waits_in_the_old_one() {
    let mut service = Service::start("").await;
    let waiting = spawn_stream(service.stream_request(3));
    eventually("the request waits", async || {
        service.endpoint_status().await["queue_depth"] == 1
    })
    .await;
    let group = group_toml("127.0.0.1:{port}", "").replace("min_workers = 1", "min_workers = 0");
    let config = service.process.read_file("gateway.toml") + &group;
    std::fs::write(service.path_of("gateway.toml"), config).unwrap();

    service.hand_over().await;
    assert_whole(&waiting.await.unwrap(), 3);
}

#[tokio::test]
async fn no_request_waits_on_an_engine_that_the_old_process_fills() {
    let full = Engine::start("--slots 2").await;
    let other = Engine::start("--slots 1").await;
    let mut service = Service::start(&worker_toml(&full)).await;
    service.wait_for_ready(1).await;
    full.pause().await;
    let _old_streams = [0; 2].map(|_| spawn_stream(service.stream_request(3)));
    full.wait_for_stat("open", 2).await;
    let config = service.process.read_file("gateway.toml") + &worker_toml(&other);
    std::fs::write(service.path_of("gateway.toml"), config).unwrap();
    service.hand_over().await;
    service.wait_for_ready(2).await;

    other.pause().await;
    let streams = [0; 3].map(|_| spawn_stream(service.stream_request(3)));
    eventually("two requests wait in the pool's queue", async || {
        service.endpoint_status().await["queue_depth"] == 2
    })
    .await;
    other.resume().await;
    for stream in streams {
        assert_whole(&stream.await.unwrap(), 3);
    }
}
