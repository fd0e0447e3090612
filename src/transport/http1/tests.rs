//! Tests of the HTTP/1.1 client: its decoder on fixed bytes, and its connections on loopback.

use proptest::prelude::*;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use super::{
    codec::{Body, Malformed, take_head},
    *,
};
use crate::{
    http::client::{client, client_with_lookup},
    testing::seeded,
    transport::Connector,
};

/// The head of a reply with a chunked body.
const CHUNKED: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";
/// A whole reply with no content.
const EMPTY: &str = "HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n";
/// A read size, in bytes, that takes a short reply in one read.
const ALL_AT_ONCE: usize = 99;

/// Decodes `reply` in reads of `read_size` bytes. Returns the content, and the body's last state
/// (`None` if the head is incomplete) or the error.
fn decode(reply: &str, read_size: usize) -> (String, Result<Option<Body>, Malformed>) {
    let mut content = Vec::new();
    let state = decode_into(&mut content, reply, read_size);
    (String::from_utf8(content).unwrap(), state)
}

fn decode_into(
    content: &mut Vec<u8>,
    reply: &str,
    read_size: usize,
) -> Result<Option<Body>, Malformed> {
    let mut unread = Vec::new();
    let mut body = None;
    // An empty read comes last, since an error is reported one call after the content before it.
    for read in reply.as_bytes().chunks(read_size).chain([&[][..]]) {
        let already_seen = unread.len();
        unread.extend_from_slice(read);
        if body.is_none() {
            body = take_head(&mut unread, already_seen)?.map(|head| head.body);
        }
        if let Some(body) = &mut body {
            content.extend(body.take(&mut unread)?);
        }
    }
    Ok(body)
}

#[test]
fn a_body_is_read_in_every_framing_and_at_every_read_size() {
    for (reply, end) in [
        (
            format!("{CHUNKED}2;note=x\r\nab\r\nA\r\n0123456789\r\n0\r\nsum: 1\r\n\r\nnext"),
            Body::Over,
        ),
        (
            "HTTP/1.1 100 Continue\r\n\r\n\
             HTTP/1.1 200 OK\r\nContent-Length: 12\r\n\r\nab0123456789next"
                .into(),
            Body::Over,
        ),
        (
            "HTTP/1.0 200 OK\r\n\r\nab0123456789".into(),
            Body::UntilClose,
        ),
    ] {
        for size in 1..=reply.len() {
            assert_eq!(
                decode(&reply, size),
                ("ab0123456789".into(), Ok(Some(end))),
                "{reply} in reads of {size}"
            );
        }
    }
}

#[test]
fn a_broken_reply_is_an_error_and_not_an_end() {
    for rest in [
        "\r\n\r\n",
        "x\r\n",
        "-1\r\n",
        "11111111111111111\r\n",
        "0\n\n",
    ] {
        assert_eq!(
            decode(&format!("{CHUNKED}2\r\nab\r\n{rest}"), ALL_AT_ONCE),
            ("ab".into(), Err(Malformed::Chunk)),
            "{rest}"
        );
    }
    for lengths in ["1\r\ncontent-length: 2", "1, 2", "+1", ""] {
        let reply = format!("HTTP/1.1 200 OK\r\ncontent-length: {lengths}\r\n\r\nab");
        assert_eq!(
            decode(&reply, ALL_AT_ONCE).1,
            Err(Malformed::Length),
            "{lengths}"
        );
    }
    let endless = "1".repeat(70_000);
    assert_eq!(
        decode(&format!("HTTP/1.1 200 OK\r\nx: {endless}"), 8192).1,
        Err(Malformed::TooLarge)
    );
    assert_eq!(
        decode(&format!("{CHUNKED}{endless}"), 8192).1,
        Err(Malformed::Chunk)
    );
}

#[test]
fn a_head_that_trickles_in_is_parsed_only_where_a_line_ends() {
    // A NUL is not allowed in a head, so the error shows when the line was parsed.
    assert_eq!(decode("HTTP/1.1 200 OK\r\n\0", 1).1, Ok(None));
    assert_eq!(decode("HTTP/1.1 200 OK\r\n\0\n", 1).1, Err(Malformed::Head));
    assert_eq!(decode("\n", 1).1, Err(Malformed::Head));
}

#[test]
fn a_path_cannot_add_a_line_to_the_request() {
    let request = codec::encode_request(
        &http::Method::POST,
        &"gpu:1/root".parse().unwrap(),
        "/a b\r\nx: é",
        &HeaderMap::new(),
        vec!["{}".into()],
    );
    assert!(
        request[0].starts_with(b"POST /root/a%20bx:%20%C3%A9 HTTP/1.1\r\nhost: gpu:1\r\n"),
        "{:?}",
        request[0]
    );
}

proptest! {
    #![proptest_config(seeded(512))]

    #[test]
    fn the_size_of_the_reads_changes_nothing(
        body in "(1\r\na\r\n|0|2|a|;|\r\n|\r|\n){0,20}",
        size in 1..9usize,
    ) {
        let reply = format!("{CHUNKED}{body}");
        prop_assert_eq!(decode(&reply, size), decode(&reply, 1000));
    }
}

async fn listen() -> (TcpListener, BaseUrl) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = listener.local_addr().unwrap().into();
    (listener, url)
}

/// Reads one request of [`post_and_read`], and writes `reply`.
async fn answer(socket: &mut TcpStream, reply: &str) {
    let mut request = Vec::new();
    while !request.ends_with(b"{}") {
        assert_ne!(socket.read_buf(&mut request).await.unwrap(), 0);
    }
    socket.write_all(reply.as_bytes()).await.unwrap();
}

/// Posts `{}` in three pieces, and returns the first read of the reply's body.
async fn post_and_read(connector: &Connector, url: &BaseUrl) -> Result<Option<Bytes>, String> {
    let body = vec!["{".into(), Bytes::new(), "}".into()];
    // After an engine's end marker, such as `data: [DONE]`, a read would hide its errors.
    let past_end_marker = false;
    connector
        .post(url, "/", HeaderMap::new(), body)
        .await
        .unwrap()
        .read(past_end_marker)
        .await
}

#[tokio::test]
async fn a_connection_is_used_again_only_after_a_whole_reply_and_nothing_more() {
    let (listener, url) = listen().await;
    let connector = Connector::new(client().unwrap());
    for last_reply in [
        format!("{EMPTY}HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\nstray"),
        format!("{CHUNKED}2\r\nab\r\n"),
        "HTTP/1.1 200 OK\r\nConnection: Close\r\ncontent-length: 0\r\n\r\n".into(),
    ] {
        let serve = async {
            let (mut socket, _) = listener.accept().await.unwrap();
            answer(&mut socket, EMPTY).await;
            answer(&mut socket, &last_reply).await;
            socket.read(&mut [0]).await.unwrap()
        };
        let post_twice = async {
            [
                post_and_read(&connector, &url).await,
                post_and_read(&connector, &url).await,
            ]
        };
        let (more_bytes, replies) = tokio::join!(serve, post_twice);
        assert_eq!(more_bytes, 0, "the client must close after {last_reply}");
        assert!(replies.iter().all(Result::is_ok), "{last_reply}");
    }
}

#[tokio::test]
async fn a_body_that_is_cut_short_is_an_error() {
    let (listener, url) = listen().await;
    let connector = Connector::new(client().unwrap());
    for reply in [CHUNKED, "HTTP/1.1 200 OK\r\ncontent-length: 5\r\n\r\n"] {
        let serve = async { answer(&mut listener.accept().await.unwrap().0, reply).await };
        let ((), read) = tokio::join!(serve, post_and_read(&connector, &url));
        assert!(read.is_err(), "{reply}");
    }
}

#[tokio::test]
async fn a_refusal_is_read_while_the_request_is_still_being_sent() {
    let (listener, url) = listen().await;
    let connector = Connector::new(client().unwrap());
    let refuse_unread = async {
        let (mut socket, _) = listener.accept().await.unwrap();
        socket
            .write_all(b"HTTP/1.1 413 Too Large\r\ncontent-length: 0\r\n\r\n")
            .await
            .unwrap();
        socket
    };
    let post = connector.post(
        &url,
        "/",
        HeaderMap::new(),
        vec![vec![b' '; 32 << 20].into()],
    );
    let (_open_socket, reply) = tokio::join!(refuse_unread, post);
    assert_eq!(reply.unwrap().status, 413);
}

#[tokio::test]
async fn closed_idle_connections_are_never_reused_however_many_there_are() {
    let (listener, url) = listen().await;
    let idle = Arc::new(IdleConnections::default());
    // After 128 operations without a yield (its cooperative budget), tokio reports every socket as
    // not ready. With more sockets than that, a check that used the budget would take a closed one
    // for open.
    for _ in 0..200 {
        let socket = TcpStream::connect(listener.local_addr().unwrap())
            .await
            .unwrap();
        drop(listener.accept().await.unwrap());
        socket.readable().await.unwrap();
        idle.keep(url.clone(), Socket::Left(socket), Instant::now());
    }
    assert!(idle.take(&url, None).is_none());
}

/// Both addresses go on answering, as when the old machine is still up.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn requests_and_probes_follow_a_name_to_its_new_address() {
    let (old, url) = listen().await;
    let port = url.port().unwrap();
    let new = TcpListener::bind(("127.0.0.2", port)).await.unwrap();
    let [old_ip, new_ip] = [&old, &new].map(|listener| listener.local_addr().unwrap().ip());
    for (listener, name) in [(old, "old"), (new, "new")] {
        let routes = axum::Router::new().fallback(async move |_: Bytes| name);
        tokio::spawn(axum::serve(listener, routes).into_future());
    }
    let (set_address, address) = tokio::sync::watch::channel(old_ip);
    let client = client_with_lookup(Box::new(move |_| {
        Box::pin(std::future::ready(Ok(vec![*address.borrow()])))
    }));
    let connector = Connector::new(client.unwrap());
    let url: BaseUrl = format!("gpu.invalid:{port}").parse().unwrap();
    let request_and_probe = async || {
        let reply = post_and_read(&connector, &url).await.unwrap().unwrap();
        let probe = connector.client().get(url.join("/")).send().await.unwrap();
        [reply, probe.bytes().await.unwrap()]
    };

    for _ in 0..3 {
        assert_eq!(request_and_probe().await, ["old"; 2]);
    }
    set_address.send(new_ip).unwrap();
    let follow = async { while request_and_probe().await != ["new"; 2] {} };
    let followed = tokio::time::timeout(Duration::from_secs(30), follow).await;
    assert!(followed.is_ok(), "a connection stays at the old address");
}
