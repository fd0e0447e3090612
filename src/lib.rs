//! usher is the front door of a pool of GPU inference workers.
//!
//! It is first of all a program: see the README. This library holds the two halves of the ticket flow, for those who
//! write a client ([`RouteClient`]) or a worker ([`TicketVerifier`]) of their own, and the program's entry ([`run`]).

mod cli;
mod config;
mod dialect;
mod gateway;
mod load;
mod net;
mod pool;
mod provider;
mod relay;
mod scaling;
mod sim;
mod store;
mod telemetry;
#[cfg(test)]
mod testing;
mod ticket;
mod wire;
mod worker;

pub use self::{
    cli::run,
    net::route_client::{RouteClient, RouteError},
    ticket::{Claims, KeySet, TicketError, TicketVerifier},
    wire::{ids::TicketId, route::Ticket},
};

/// For `benches/routing` and `benches/scaling` only. It is no part of the API, and may change at any time.
#[doc(hidden)]
pub mod bench {
    pub use crate::sim::fleet::*;
}
