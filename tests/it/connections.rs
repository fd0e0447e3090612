//! Tests of the gateway's limits on connections and request headers.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::support::*;

const OTHER_KEY: &str = "the-other-key";

/// Starts a gateway that allows this many connections, and has a second key.
async fn gateway_with_limit(connections: usize, endpoint_toml: &str) -> Gateway {
    let settings = format!(
        "[limits]\nconnections = {connections}\nheader_timeout = '10m'\n\
         [[keys]]\nname = 'other'\nsecret = '{OTHER_KEY}'"
    );
    Gateway::start_at(unique_address(), &settings, endpoint_toml).await
}

/// Opens a connection that has shown this key, and is now idle.
async fn idle_with_key(gateway: &Gateway, key: &str) -> Socket {
    let mut socket = Socket::connect(&gateway.url).await;
    assert_eq!(socket.get("/v1/models", key).await, 200);
    socket
}

/// Opens a connection that has made a request with no valid key, and is now idle.
async fn idle_without_key(url: &str) -> Socket {
    let mut socket = Socket::connect(url).await;
    assert_eq!(socket.get("/healthz", "guess").await, 200);
    socket
}

#[tokio::test]
async fn past_the_limit_a_connection_is_refused_while_all_others_are_being_served() {
    let engine = Engine::start(MANY_SLOTS).await;
    let worker = format!("[[endpoints.workers]]\nurl = '{}'", engine.url);
    let gateway = gateway_with_limit(2, &worker).await;
    gateway.wait_for_ready(1).await;
    let start = || tokio::spawn(gateway.completion_request(API_KEY, ENDLESS_TOKENS).send());
    let running = [start(), start()];
    engine.wait_for_stat("open", 2).await;
    let health = || HTTP.get(format!("{}/healthz", gateway.url));
    assert_refused(health(), 503, "its limit of 2 connections").await;
    gateway
        .wait_for_metric("usher_connections_refused_total 1")
        .await;
    running.iter().for_each(|request| request.abort());
    gateway.wait_for_metric("usher_connections 0").await;
    assert_eq!(status_of(health()).await, 200);
}

#[tokio::test]
async fn at_the_limit_connections_with_no_key_go_first_and_then_the_largest_keys() {
    let gateway = gateway_with_limit(6, "").await;
    let mut quiet = idle_with_key(&gateway, OTHER_KEY).await;
    let mut oldest_of_busy = idle_with_key(&gateway, API_KEY).await;
    let mut kept = vec![idle_with_key(&gateway, API_KEY).await];
    let mut strangers = Vec::new();
    for _ in 0..3 {
        strangers.push(idle_without_key(&gateway.url).await);
    }

    for victim in strangers.iter_mut().chain([&mut oldest_of_busy]) {
        kept.push(idle_with_key(&gateway, API_KEY).await);
        victim.wait_until_closed().await;
    }
    for socket in kept.iter_mut().chain([&mut quiet]) {
        assert_eq!(socket.get("/healthz", "").await, 200);
    }
    gateway
        .wait_for_metric("usher_connections_displaced_total 4")
        .await;
}

#[tokio::test]
async fn stalled_uploads_make_room_whether_or_not_they_have_a_key() {
    for (target, key) in [("POST /route/", "guess"), ("POST /v1/completions", API_KEY)] {
        let gateway = gateway_with_limit(4, "").await;
        let mut uploads = Vec::new();
        for _ in 0..4 {
            let mut upload = Socket::connect(&gateway.url).await;
            upload.send_head(target, key, 1000).await;
            upload.send(b"{").await;
            uploads.push(upload);
        }
        eventually("the other key gets in", async || {
            let models = HTTP.get(format!("{}/v1/models", gateway.url));
            status_of(models.bearer_auth(OTHER_KEY)).await == 200
        })
        .await;
        gateway
            .wait_for_metric("usher_connections_displaced_total 1")
            .await;
    }
}

#[tokio::test]
async fn silent_connections_keep_no_sidecar_from_joining_and_no_ticket_from_it() {
    let engine = Engine::start(MANY_SLOTS).await;
    let gateway = gateway_with_limit(8, "").await;
    let mut silent = Vec::new();
    for _ in 0..20 {
        silent.push(Socket::connect(&gateway.url).await);
    }
    let sidecar = Sidecar::start(&gateway.url, &engine.url, "--max-connections 8");
    gateway.wait_for_ready(1).await;
    silent[0].wait_until_closed().await;

    for _ in 0..20 {
        silent.push(Socket::connect(&sidecar.url).await);
    }
    silent[20].wait_until_closed().await;
    let ticket = gateway.ticket().await;
    let request = post_with_ticket(&ticket, "/generate", &tgi_body(1));
    assert_eq!(status_of(request).await, 200);
    assert_eq!(status_of(gateway.completion_request(API_KEY, 1)).await, 200);
}

#[tokio::test]
async fn headers_above_the_limit_are_refused() {
    const HEADER_LIMIT_BYTES: usize = 32 * 1024;
    let gateway = Gateway::start("").await;
    for (size, status) in [
        (HEADER_LIMIT_BYTES - 1, "HTTP/1.1 200"),
        (HEADER_LIMIT_BYTES + 1, "HTTP/1.1 431"),
    ] {
        // The last header is padded with `x` until the whole request head is `size` bytes long.
        let start = "GET /healthz HTTP/1.1\r\nhost: usher\r\npadding: ";
        let end = "\r\n\r\n";
        let padding = "x".repeat(size - start.len() - end.len());
        let head = format!("{start}{padding}{end}");
        let mut client = TcpStream::connect(&gateway.url["http://".len()..])
            .await
            .unwrap();
        let mut reply = vec![0; status.len()];
        client.write_all(head.as_bytes()).await.unwrap();
        client.read_exact(&mut reply).await.unwrap();
        assert_eq!(String::from_utf8_lossy(&reply), status);
    }
}

/// A client sends half of a request line and then nothing (a slowloris). The gateway closes the
/// connection when `header_timeout` passes, or as soon as it shuts down.
#[tokio::test]
async fn headers_that_never_end_hold_neither_a_connection_nor_a_shutdown() {
    for (timeout, shuts_down) in [("200ms", false), ("10m", true)] {
        let top_level_toml =
            format!("drain_timeout = '10m'\n[limits]\nheader_timeout = '{timeout}'");
        let mut gateway = Gateway::start_at(unique_address(), &top_level_toml, "").await;
        let mut slow_client = TcpStream::connect(&gateway.url["http://".len()..])
            .await
            .unwrap();
        slow_client.write_all(b"POST /route/ HT").await.unwrap();
        if shuts_down {
            gateway.wait_for_metric("usher_connections 1").await;
            gateway.process.signal(nix::sys::signal::Signal::SIGTERM);
            assert_eq!(gateway.process.exit_code().await, Some(0));
        }
        assert_eq!(
            tokio::time::timeout(TEST_TIMEOUT, slow_client.read(&mut [0]))
                .await
                .unwrap()
                .unwrap_or(0),
            0
        );
    }
}
