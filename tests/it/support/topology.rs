//! Starts a gateway with one ready worker, in each of the ways that an engine can be connected.

use super::{gateway::Gateway, sidecar::Sidecar};

/// What stands between a client that has a ticket and the engine.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Topology {
    /// The client calls a sidecar directly.
    Sidecar,
    /// The client calls the gateway, which relays the request to a sidecar.
    RelayedSidecar,
    /// The same, through a tunnel that the sidecar has opened.
    Tunnel,
    /// The engine has no sidecar. The client calls the gateway, which calls the engine.
    Bare,
}

impl Topology {
    pub const ALL: [Self; 4] = [
        Self::Sidecar,
        Self::RelayedSidecar,
        Self::Bare,
        Self::Tunnel,
    ];

    /// Returns the flags that give a sidecar this topology.
    pub fn sidecar_flags(self) -> &'static str {
        match self {
            Self::Sidecar | Self::Bare => "",
            Self::RelayedSidecar => "--relay",
            Self::Tunnel => "--tunnel",
        }
    }

    /// Starts a gateway whose only worker is this engine, and waits until the worker is ready.
    /// `endpoint_toml` continues the endpoint's table in the config. The caller must hold on to the
    /// sidecar, if there is one, because dropping it kills the process.
    pub async fn start(self, engine_url: &str, endpoint_toml: &str) -> (Gateway, Option<Sidecar>) {
        let worker_table = if self == Self::Bare {
            format!("[[endpoints.workers]]\nurl = '{engine_url}'")
        } else {
            String::new()
        };
        let gateway = Gateway::start(&format!("{endpoint_toml}\n{worker_table}")).await;
        let sidecar = (self != Self::Bare)
            .then(|| Sidecar::start(&gateway.url, engine_url, self.sidecar_flags()));
        gateway.wait_for_ready(1).await;
        (gateway, sidecar)
    }
}

/// Starts a gateway, and a sidecar with these flags in front of the engine. Dropping either kills
/// its process. Waits until the worker is ready.
pub async fn gateway_and_sidecar(engine_url: &str, sidecar_flags: &str) -> (Gateway, Sidecar) {
    let gateway = Gateway::start("").await;
    let sidecar = Sidecar::start(&gateway.url, engine_url, sidecar_flags);
    gateway.wait_for_ready(1).await;
    (gateway, sidecar)
}
