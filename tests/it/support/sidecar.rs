//! Starts a sidecar (`usher worker`) in front of an engine.

use super::{
    gateway::JOIN_TOKEN,
    process::{Process, unique_address},
};

/// A running sidecar of the endpoint `llm`.
pub struct Sidecar {
    pub process: Process,
    pub url: String,
}

impl Sidecar {
    /// Starts a sidecar and returns at once, without waiting for it to join. `gateway_urls` is one
    /// URL, or several with spaces between them.
    pub fn start(gateway_urls: &str, engine_url: &str, flags: &str) -> Self {
        let listen = unique_address();
        let process = Process::start(&format!(
            "worker --gateway {gateway_urls} --endpoint llm --join-token {JOIN_TOKEN} \
             --listen {listen} --engine {engine_url} {flags}"
        ));
        Self {
            process,
            url: format!("http://{listen}"),
        }
    }
}
