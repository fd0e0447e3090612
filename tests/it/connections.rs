//! Tests of the gateway's limits on connections and request headers.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::support::*;

#[tokio::test]
async fn past_the_limit_a_connection_is_refused_until_another_has_closed() {
    let gateway = Gateway::start_at(
        unique_address(),
        "[limits]\nconnections = 2\nheader_timeout = '10m'",
        "",
    )
    .await;
    let connect = || TcpStream::connect(&gateway.url["http://".len()..]);
    let open_connections = (connect().await.unwrap(), connect().await.unwrap());
    gateway.wait_for_metric("usher_connections 2").await;
    assert_refused(
        HTTP.get(format!("{}/healthz", gateway.url)),
        503,
        "its limit of 2 connections",
    )
    .await;
    gateway
        .wait_for_metric("usher_connections_refused_total 1")
        .await;
    drop(open_connections);
    gateway.wait_for_metric("usher_connections 0").await;
    assert_eq!(
        status_of(HTTP.get(format!("{}/healthz", gateway.url))).await,
        200
    );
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
