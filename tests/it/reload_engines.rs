//! Reloads that change, remove, re-add or move a bare engine while it is full. None may put the
//! engine over its slots, fail a request, or forget what is known of the engine.

use futures_util::future::join_all;
use tokio::task::JoinHandle;

use crate::support::*;

const SLOTS: u64 = 2;
const QUEUED: u64 = 3;
const HOLD: &str = "ticket_hold = '500ms'";

/// A gateway whose one engine is paused, with its slots taken and more requests in the queue.
struct FullEngine {
    engine: Engine,
    gateway: Gateway,
    /// The line of the config that lists the engine under `llm`.
    listing: String,
    streams: Vec<JoinHandle<EndedStream>>,
    /// A ticket that no longer reserves a slot. Only the engine's driver can hold its request back.
    late_ticket: Value,
    reloads: usize,
}

impl FullEngine {
    /// Starts them. The engine itself would run any number of requests, and has completed one.
    async fn start() -> Self {
        let engine = Engine::start("--slots 256 --per-request 0ms --step 5ms").await;
        let listing = format!("workers = [{{ url = '{}', slots = {SLOTS} }}]", engine.url);
        let toml = format!("{HOLD}\n{listing}\n[[endpoints]]\nname = 'other'");
        let gateway = Gateway::start(&toml).await;
        gateway.wait_for_ready(1).await;
        assert_eq!(status_of(gateway.completion_request(API_KEY, 2)).await, 200);
        gateway.wait_for_workers("completed", &[1]).await;
        let late_ticket = gateway.ticket().await;
        gateway.wait_for_workers("reserved", &[0]).await;
        engine.pause().await;
        let mut full = Self {
            engine,
            gateway,
            listing,
            streams: Vec::new(),
            late_ticket,
            reloads: 0,
        };
        full.send("llm", SLOTS + QUEUED);
        full.engine.wait_for_stat("open", SLOTS).await;
        full.wait_for_queue("llm", QUEUED).await;
        full
    }

    fn send(&mut self, endpoint: &str, count: u64) {
        for _ in 0..count {
            let request = self.gateway.short_stream_request(endpoint, API_KEY);
            self.streams.push(spawn_stream(request));
        }
    }

    async fn wait_for_queue(&self, endpoint: &str, depth: u64) {
        let line = format!("usher_queue_depth{{endpoint=\"{endpoint}\"}} {depth}");
        self.gateway.wait_for_metric(&line).await;
    }

    async fn reload(&mut self, old: &str, new: &str) {
        self.gateway.reload_with(old, new);
        self.reloads += 1;
        eventually("the config is reloaded", async || {
            let output = self.gateway.process.output();
            output.matches("has been reloaded").count() == self.reloads
        })
        .await;
    }

    /// Waits until a second driver has identified the engine, and so could send it requests.
    async fn wait_for_new_driver(&self) {
        eventually("a new driver is ready", async || {
            self.gateway.process.output().matches("is ready").count() >= 2
        })
        .await;
    }

    /// Lets the engine run, and checks that every request ends whole, within `slots`, and is billed.
    async fn finish(&mut self, slots: u64) {
        self.engine.resume().await;
        let sent = self.streams.len() as u64;
        for stream in join_all(self.streams.drain(..)).await {
            assert!(stream.unwrap().ended_cleanly);
        }
        assert!(self.engine.stat("peak_open").await <= slots);
        eventually("every request is billed once", async || {
            let usage = self.gateway.usage().await;
            let rows = usage.as_array().unwrap().iter();
            let billed: u64 = rows.map(|row| row["requests"].as_u64().unwrap()).sum();
            billed == sent + 1
        })
        .await;
    }

    /// Returns the status of every worker of every endpoint.
    async fn workers(&self) -> Vec<Value> {
        let status = get_json(format!("{}/api/status", self.gateway.admin_url)).await;
        let endpoints = status["endpoints"].as_array().unwrap().iter();
        endpoints
            .flat_map(|endpoint| endpoint["workers"].as_array().unwrap().clone())
            .collect()
    }
}

#[tokio::test]
async fn an_engine_whose_settings_change_stays_the_same_worker() {
    let mut full = FullEngine::start().await;
    full.reload("slots =", "price = 2, slots =").await;
    full.gateway.wait_for_workers("price", &[2.0]).await;
    full.reload("slots =", "engine_key = 'new', slots =").await;
    full.wait_for_new_driver().await;
    let ticketed = post_with_ticket(&full.late_ticket, "/generate_stream", &tgi_body(5));
    full.streams.push(spawn_stream(ticketed));
    full.gateway
        .wait_for_workers("in_flight", &[SLOTS + 1])
        .await;
    assert_eq!(full.engine.stat("open").await, SLOTS);

    // Two requests run and the ticket's waits for their driver, which leaves one slot of four.
    full.reload("slots = 2", "slots = 4").await;
    full.engine.wait_for_stat("open", 3).await;
    full.finish(4).await;
    assert_eq!(full.gateway.worker_fields("id").await, ["llm-1"]);
    full.gateway.wait_for_workers("completed", &[7]).await;
}

#[tokio::test]
async fn an_engine_that_is_removed_and_put_back_stays_the_same_worker() {
    let mut full = FullEngine::start().await;
    let listing = full.listing.clone();
    full.reload(&listing, "# none").await;
    full.reload("# none", &listing).await;
    full.reload("name = 'llm'", "name = 'renamed'").await;
    full.reload("name = 'renamed'", "name = 'llm'").await;
    full.send("llm", 2);
    full.finish(SLOTS).await;
    eventually(
        "one ready worker is left",
        async || matches!(&full.workers().await[..], [worker] if worker["state"] == "ready"),
    )
    .await;
}

#[tokio::test]
async fn a_moved_engine_serves_its_old_queue_and_then_its_new_endpoint() {
    let mut full = FullEngine::start().await;
    let other = "[[endpoints]]\nname = 'other'";
    let listing = full.listing.clone();
    let moved = format!("{other}\n{listing}");
    full.reload(&format!("{listing}\n{other}"), &moved).await;
    full.wait_for_new_driver().await;
    full.send("other", 2);
    full.wait_for_queue("other", 2).await;
    full.finish(SLOTS).await;
    // The count goes on from the one request that was completed before the move.
    eventually(
        "the new worker has the old one's record",
        async || matches!(&full.workers().await[..], [worker] if worker["completed"] == 3),
    )
    .await;
}

#[tokio::test]
async fn a_removed_endpoint_still_serves_its_queue() {
    let mut full = FullEngine::start().await;
    let llm = format!(
        "name = 'llm'\njoin_token = '{JOIN_TOKEN}'\n{HOLD}\n{}",
        full.listing
    );
    full.reload(&llm, "name = 'empty'").await;
    full.finish(SLOTS).await;
}

#[tokio::test]
async fn a_removed_endpoint_with_no_worker_refuses_its_queue_at_once() {
    let gateway = Gateway::start("max_queue_time = '10m'").await;
    let waiting = assert_refused(gateway.completion_request(API_KEY, 1), 404, "has removed");
    let remove = async {
        let queued = "usher_queue_depth{endpoint=\"llm\"} 1";
        gateway.wait_for_metric(queued).await;
        gateway.reload_with("name = 'llm'", "name = 'other'");
    };
    tokio::join!(waiting, remove);
}

#[tokio::test]
async fn a_drain_outlasts_every_kind_of_reload() {
    let engine = Engine::start("").await;
    let listing = format!("workers = [{{ url = '{}' }}]", engine.url);
    let gateway = Gateway::start(&listing).await;
    gateway.wait_for_ready(1).await;
    gateway.run_command("drain llm-1").await;

    gateway.reload_with("url =", "slots = 3, price = 2, url =");
    gateway.wait_for_workers("price", &[2.0]).await;
    assert_eq!(gateway.worker_fields("drained").await, [true]);

    gateway.reload_with("workers =", "# workers =");
    gateway.wait_for_ready(0).await;
    gateway.reload_with("# workers =", "workers =");
    gateway.wait_for_workers("drained", &[true]).await;

    gateway.reload_with("name = 'llm'", "name = 'moved'");
    let draining = r#"usher_workers{endpoint="moved",state="draining"} 1"#;
    gateway.wait_for_metric(draining).await;
    gateway.run_command("drain --undo moved-1").await;
    gateway.reload_with("name = 'moved'", "name = 'llm'");
    let ready = r#"usher_workers{endpoint="llm",state="ready"} 1"#;
    gateway.wait_for_metric(ready).await;
}

#[tokio::test]
async fn a_drain_that_is_undone_at_another_endpoint_does_not_come_back() {
    let engine = Engine::start("").await;
    let mut gateway = Gateway::start(&format!("workers = [{{ url = '{}' }}]", engine.url)).await;
    gateway.run_command("drain llm-1").await;
    gateway.reload_with("name = 'llm'", "name = 'moved'");
    let draining = r#"usher_workers{endpoint="moved",state="draining"} 1"#;
    gateway.wait_for_metric(draining).await;
    gateway.run_command("drain --undo moved-1").await;

    let config = gateway.process.read_file("gateway.toml");
    let path = gateway.process.folder.path().join("gateway.toml");
    std::fs::write(path, config.replace("'moved'", "'llm'")).unwrap();
    gateway.restart().await;
    gateway.wait_for_ready(1).await;
    let mut undo = gateway.start_command("drain --undo llm-1");
    undo.wait_for_output("llm-1 was not drained").await;
    assert_eq!(undo.exit_code().await, Some(0));
}

#[tokio::test]
async fn a_drain_and_its_undoing_outlast_a_restart() {
    let engine = Engine::start("").await;
    for topology in [Topology::Bare, Topology::Sidecar] {
        let (mut gateway, _sidecar) = topology.start(&engine.url, "").await;
        let id = gateway.worker_fields("id").await[0].clone();
        let id = id.as_str().unwrap();
        gateway.run_command(&format!("drain {id}")).await;
        gateway.restart().await;
        gateway.wait_for_workers("drained", &[true]).await;

        gateway.run_command(&format!("drain --undo {id}")).await;
        gateway.restart().await;
        gateway.wait_for_ready(1).await;
    }
}
