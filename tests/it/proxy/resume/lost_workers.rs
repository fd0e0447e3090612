//! A worker is lost with far more requests than the retry budget would cover.

use nix::sys::signal::Signal;

use super::*;

/// The number of requests on each worker. The retry budget for twice as many is 26.
const REQUESTS_EACH: usize = 40;
const TOKENS: u32 = 36;
/// The simulated engine continues a chat as vLLM does.
const ENDPOINT: &str = "backend = 'vllm'\npolicy = 'round-robin'";
/// The 12 tokens that the simulated engine repeats.
const CYCLE: &str = " the pool of workers hums along café while 日本語 tokens flow 🙂";
const RESUMED: &str = "usher_resumed_streams_total{endpoint=\"llm\",outcome=\"ok\"}";

/// Sends requests, and waits until the two engines have them all.
async fn start_requests(pool: &Pool) -> Vec<tokio::task::JoinHandle<Response>> {
    let body = chat_body(TOKENS, false);
    let send = |_| {
        let request = pool.gateway.post(CHAT_PATH, &body);
        tokio::spawn(async { request.send().await.unwrap() })
    };
    let requests = (0..2 * REQUESTS_EACH).map(send).collect();
    wait_for_open_requests(&pool.engines, 2 * REQUESTS_EACH as u64).await;
    requests
}

#[tokio::test]
async fn every_plain_request_of_a_killed_engine_is_run_again() {
    for topology in TOPOLOGIES {
        let mut pool = Pool::start(topology, &[FAST_ENGINE; 2], ENDPOINT).await;
        join_all(pool.engines.iter().map(Engine::pause)).await;
        let requests = start_requests(&pool).await;
        pool.engines[0].process.kill();
        pool.engines[1].resume().await;
        for request in requests {
            assert_eq!(request.await.unwrap().status(), 200);
        }
    }
}

#[tokio::test]
async fn every_stream_goes_on_when_its_engine_or_sidecar_is_killed_or_runs_out_of_drain_time() {
    let run = async |signal: Option<Signal>| {
        let engines = join_all([MANY_SLOTS; 2].map(Engine::start)).await;
        let gateway = Gateway::start(ENDPOINT).await;
        let start_sidecar =
            |engine: &Engine| Sidecar::start(&gateway.url, &engine.url, "--drain-timeout 1ms");
        let sidecars = engines.iter().map(start_sidecar).collect();
        gateway.wait_for_ready(2).await;
        let mut pool = Pool {
            gateway,
            engines,
            sidecars,
        };
        let send = |_| pool.gateway.stream_request(3 * TOKENS).send();
        // A reply begins with its first token, so all the streams are under way after this.
        let replies = join_all((0..2 * REQUESTS_EACH).map(send)).await;
        pool.engines[0].pause().await;
        let broken = pool.engines[0].stat("open").await;
        assert!(broken > 0);
        match signal {
            Some(signal) => pool.sidecars[0].process.signal(signal),
            None => pool.engines[0].process.kill(),
        }

        for reply in replies {
            let stream = read_stream(reply.unwrap()).await;
            assert!(stream.ended_cleanly, "{:?}", stream.events.last());
            assert_eq!(
                join(&stream.events, "/choices/0/delta/content"),
                CYCLE.repeat(9)
            );
        }
        assert_eq!(pool.gateway.metric(RESUMED).await, broken as f64);
        eventually("each stream is billed once", async || {
            let row = &pool.gateway.usage().await[0];
            let streams = 2 * REQUESTS_EACH as u32;
            row["requests"] == streams && row["completion_tokens"] == streams * 3 * TOKENS
        })
        .await;
        let whole_output = format!(" output_tokens={} ", 3 * TOKENS);
        eventually("each closing line has the whole output", async || {
            let log = pool.gateway.process.output();
            log.matches(&whole_output).count() as u64 == 2 * REQUESTS_EACH as u64
        })
        .await;
    };
    join_all([None, Some(Signal::SIGKILL), Some(Signal::SIGTERM)].map(run)).await;
}

#[tokio::test]
async fn a_stream_goes_on_elsewhere_when_its_tunnel_falls_silent() {
    let engine = Engine::start(MANY_SLOTS).await;
    let gateway = Gateway::start(ENDPOINT).await;
    let link = TcpForwarder::start(&gateway.url).await;
    let _cut_off = Sidecar::start(&link.url, &engine.url, "--tunnel");
    gateway.wait_for_ready(1).await;
    let reply = gateway.stream_request(TOKENS).send().await.unwrap();
    link.pause();
    let _other = Sidecar::start(&gateway.url, &engine.url, "--tunnel");

    let stream = read_stream(reply).await;
    assert!(stream.ended_cleanly, "{:?}", stream.events.last());
    assert_eq!(
        join(&stream.events, "/choices/0/delta/content"),
        CYCLE.repeat(3)
    );
    assert_eq!(gateway.metric(RESUMED).await, 1.0);
}

#[tokio::test]
async fn workers_that_cannot_be_reached_use_up_no_retries() {
    let toml = format!("{ENDPOINT}\n{NO_EJECTION}retries = 1\nprobe_interval = '1h'");
    let mut pool = Pool::start(Topology::Bare, &[FAST_ENGINE; 5], &toml).await;
    for engine in &mut pool.engines[..4] {
        engine.process.kill();
    }
    pool.assert_serves(10, 2).await;
}
