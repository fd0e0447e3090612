//! usher is the front door of a pool of GPU inference workers.
//!
//! It is first of all a program: see the README. This library holds the two halves of the ticket
//! flow, for those who write a client ([`RouteClient`]) or a worker ([`TicketVerifier`]) of their
//! own, and the program's entry ([`run`]).

mod cli;
mod clock;
mod config;
mod dialect;
mod engine;
mod gateway;
mod http;
mod json;
mod limits;
mod load;
mod protocol;
mod provider;
mod report;
mod request;
mod routing;
mod scaling;
mod sidecar;
mod sim;
mod slots;
mod speed;
mod store;
mod telemetry;
#[cfg(test)]
mod testing;
mod text;
mod ticket;
mod transport;

pub use self::{
    cli::run,
    http::route_client::{RouteClient, RouteError},
    protocol::{ids::TicketId, jwks::KeySet, route::Ticket},
    ticket::{Claims, TicketError, TicketVerifier},
};

/// For `benches/routing` and `benches/scaling` only. It is no part of the API, and may change at
/// any time.
#[doc(hidden)]
pub mod bench {
    pub use crate::sim::fleet::*;
}
