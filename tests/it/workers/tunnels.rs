//! Tests of sidecars that take their requests through a tunnel.

use nix::sys::signal::Signal;

use crate::support::*;

fn stream_request(gateway: &Gateway, tokens: u32) -> reqwest::RequestBuilder {
    let request = HTTP.post(format!("{}/generate_stream", gateway.url));
    request.bearer_auth(API_KEY).json(&tgi_body(tokens))
}

async fn assert_serves(gateway: &Gateway) {
    assert_eq!(status_of(stream_request(gateway, 2)).await, 200);
}

#[tokio::test]
async fn a_sidecar_with_a_tunnel_listens_on_no_port_and_its_tickets_lead_to_the_relay() {
    let engine = Engine::start("").await;
    // The gateway calls no address of such a worker, so none has to be allowed.
    let networks = "worker_networks = ['192.0.2.0/24']";
    let gateway = Gateway::start_at(unique_address(), networks, "").await;
    let sidecar = Sidecar::start(&gateway.url, &engine.url, "--tunnel");
    gateway.wait_for_ready(1).await;

    assert!(
        HTTP.get(&sidecar.url)
            .send()
            .await
            .unwrap_err()
            .is_connect()
    );
    assert_eq!(gateway.worker_fields("tunnel").await, [true]);
    assert!(gateway.run_command("status").await.contains("tunnel"));
    let ticket = gateway.ticket().await;
    assert!(ticket["url"].as_str().unwrap().starts_with(&gateway.url));
    let request = post_with_ticket(&ticket, "/generate", &tgi_body(2));
    assert_eq!(status_of(request).await, 200);
}

#[tokio::test]
async fn a_dead_link_ends_its_requests_on_both_sides_and_is_dialled_again() {
    let engine = Engine::start(MANY_SLOTS).await;
    // With these limits, only the tunnel's own check can end the stream.
    let gateway = Gateway::start("report_timeout = '1h'\nresume = false").await;
    let link = TcpForwarder::start(&gateway.url).await;
    let _sidecar = Sidecar::start(&link.url, &engine.url, "--tunnel");
    gateway.wait_for_ready(1).await;
    let ids = gateway.worker_fields("id").await;
    let reply = stream_request(&gateway, ENDLESS_TOKENS)
        .send()
        .await
        .unwrap();

    link.pause();
    let stream = read_stream(reply).await;
    let last_event = stream.events.last().unwrap().to_string();
    assert!(last_event.contains("through the tunnel"), "{last_event}");
    gateway.wait_for_workers("state", &["unhealthy"]).await;
    engine.wait_for_stat("open", 0).await;

    link.resume();
    gateway.wait_for_ready(1).await;
    assert_eq!(gateway.worker_fields("id").await, ids);
    assert_serves(&gateway).await;
}

#[tokio::test]
async fn a_tunnel_returns_after_a_restart_and_finishes_its_streams_when_it_leaves() {
    let engine = Engine::start(MANY_SLOTS).await;
    let (mut gateway, mut sidecar) = gateway_and_sidecar(&engine.url, "--tunnel").await;
    gateway.restart().await;
    gateway.wait_for_ready(1).await;

    let reply = stream_request(&gateway, 20).send().await.unwrap();
    sidecar.process.signal(Signal::SIGTERM);
    assert_eq!(read_stream(reply).await.events.len(), 20);
    assert_eq!(sidecar.process.exit_code().await, Some(0));
    assert!(sidecar.process.output().contains("left the pool"));
    assert_eq!(gateway.worker_fields("id").await, [""; 0]);
    assert_eq!(gateway.usage().await[0]["completion_tokens"], 20);
}

#[tokio::test]
async fn a_sidecar_that_has_never_been_reached_opens_a_tunnel_by_itself() {
    let engine = Engine::start("").await;
    let gateway = Gateway::start("").await;
    // The gateway cannot call this sidecar, since it does not trust its certificate.
    let certified = rcgen::generate_simple_self_signed(["elsewhere".into()]).unwrap();
    let files = [
        ("cert.pem", certified.cert.pem()),
        ("key.pem", certified.signing_key.serialize_pem()),
    ];
    let command = format!(
        "worker --gateway {} --endpoint llm --join-token {JOIN_TOKEN} --listen {} --engine {} \
         --tls-cert cert.pem --tls-key key.pem",
        gateway.url,
        unique_address(),
        engine.url
    );
    let files = files.each_ref().map(|(name, text)| (*name, text.as_str()));
    let _sidecar = Process::start_with_files(command.split_whitespace(), &files);
    gateway.wait_for_workers("tunnel", &[true]).await;
    gateway.wait_for_ready(1).await;
    assert_serves(&gateway).await;
}

#[tokio::test]
async fn a_sidecar_in_the_pool_can_dial_again_after_the_join_token_has_changed() {
    let engine = Engine::start("").await;
    let gateway = Gateway::start("").await;
    let link = TcpForwarder::start(&gateway.url).await;
    let _sidecar = Sidecar::start(&link.url, &engine.url, "--tunnel");
    gateway.wait_for_ready(1).await;
    gateway.reload_with(JOIN_TOKEN, "another-join-token");

    link.pause();
    gateway.wait_for_workers("state", &["unhealthy"]).await;
    let mut newcomer = Sidecar::start(&gateway.url, &engine.url, "--tunnel");
    newcomer.process.assert_fails_with("token is wrong").await;
    link.resume();
    gateway.wait_for_ready(1).await;
    assert_serves(&gateway).await;
}

#[tokio::test]
async fn a_refused_tunnel_says_why() {
    let engine = Engine::start("").await;
    let gateway = Gateway::start("").await;
    let cases = [
        (
            "--endpoint llm --join-token wrong".into(),
            "the join token is wrong",
        ),
        (
            format!("--endpoint other --join-token {JOIN_TOKEN}"),
            "correct --endpoint",
        ),
    ];
    for (flags, message) in cases {
        let command = format!(
            "worker --tunnel --gateway {} --engine {}",
            gateway.url, engine.url
        );
        Process::start(&format!("{command} {flags}"))
            .assert_fails_with(message)
            .await;
    }

    // This is what arrives through a proxy that drops the header `Upgrade`.
    let request = HTTP.get(format!("{}/workers/tunnel", gateway.url));
    assert_refused(request.bearer_auth(JOIN_TOKEN), 400, "pass the Upgrade").await;
}

#[tokio::test]
async fn a_sidecar_can_be_told_to_exit_once_it_has_lost_its_gateway() {
    let engine = Engine::start("").await;
    let flags = "--tunnel --exit-without-gateway 5s";
    let (mut gateway, mut sidecar) = gateway_and_sidecar(&engine.url, flags).await;
    gateway.process.kill();
    sidecar
        .process
        .assert_fails_with("no gateway has answered for 5s")
        .await;
}
