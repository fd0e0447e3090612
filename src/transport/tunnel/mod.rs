//! Tunnels: connections that a sidecar opens to a gateway, so that it needs no inbound port.
//! [`crate::protocol::control::tunnel`] describes what is said on one.
//!
//! | file | job |
//! | --- | --- |
//! | `handshake` | dials a gateway, and accepts such a call |
//! | `socket` | carries bytes in a WebSocket, and notices when the link is dead |
//! | `client` | the gateway's end, which sends requests over HTTP/2 |
//! | `transport` | all the tunnels of one worker, as its `Transport` |
//!
//! The sidecar's end is an ordinary server: see [`crate::http::multiplexed`].

mod client;
mod handshake;
mod socket;
#[cfg(test)]
mod tests;
mod transport;

pub use self::{
    client::Tunnel,
    handshake::{TunnelCredentials, TunnelDialer, accept_handshake},
    socket::TunnelSocket,
    transport::{TunnelGuard, TunnelTransport},
};
