//! Starts the simulated engine (`usher engine`), reads its counters and injects faults into it.
//!
//! The engine counts what really reached it, so tests trust its counters over usher's.

use std::net::SocketAddr;

use futures_util::future::join_all;
use serde_json::{Value, json};

use super::{
    client::{HTTP, get_json},
    process::{Process, unique_address},
    wait::eventually,
};

/// Flags for an engine with more slots (256) than a test fills, which takes 50 ms for each output
/// token however many requests it runs.
pub const MANY_SLOTS: &str = "--slots 256 --per-request 0ms --step 50ms";

/// A running simulated engine.
pub struct Engine {
    pub process: Process,
    pub url: String,
}

impl Engine {
    /// Starts `usher engine` with these flags, and waits until it listens.
    pub async fn start(flags: &str) -> Self {
        Self::start_at(unique_address(), flags).await
    }

    pub async fn start_at(listen: SocketAddr, flags: &str) -> Self {
        let process = Process::start(&format!("engine --listen {listen} {flags}"));
        process.wait_for_output("the simulated engine is up").await;
        Self {
            process,
            url: format!("http://{listen}"),
        }
    }

    /// Returns one counter of `/sim/stats`, such as the requests that are `open` (running or
    /// waiting), `completed`, `aborted` (dropped before their last token, by the client or by an
    /// injected fault), or `received` (refused ones included).
    pub async fn stat(&self, name: &str) -> u64 {
        let stats = get_json(format!("{}/sim/stats", self.url)).await;
        stats[name].as_u64().unwrap()
    }

    pub async fn wait_for_stat(&self, name: &str, value: u64) {
        eventually(&format!("the engine's {name} is {value}"), async || {
            self.stat(name).await == value
        })
        .await;
    }

    /// Replaces all injected faults with `faults`, for example `{"fail_every": 1}`.
    pub async fn set_faults(&self, faults: Value) {
        HTTP.post(format!("{}/sim/faults", self.url))
            .json(&faults)
            .send()
            .await
            .unwrap()
            .error_for_status()
            .unwrap();
    }

    /// Makes the engine hang until [`Self::resume`]. It accepts requests and answers `/health`,
    /// but produces no tokens. The hang replaces every other injected fault.
    pub async fn pause(&self) {
        self.set_faults(json!({"hang": true})).await;
    }

    /// Clears every injected fault, and not only the hang from [`Self::pause`].
    pub async fn resume(&self) {
        self.set_faults(json!({})).await;
    }
}

/// Waits until the engines have `total` open requests between them, and returns each one's count.
pub async fn wait_for_open_requests(engines: &[Engine], total: u64) -> Vec<u64> {
    eventually(&format!("{total} requests are open"), async || {
        open_requests(engines).await.iter().sum::<u64>() == total
    })
    .await;
    open_requests(engines).await
}

async fn open_requests(engines: &[Engine]) -> Vec<u64> {
    join_all(engines.iter().map(|engine| engine.stat("open"))).await
}
