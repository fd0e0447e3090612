//! Integration tests, which run the built binary on real sockets.
//!
//! Tests wait for conditions and not for fixed times. Where they can, they check the simulated
//! engine's own counters, so that they do not have to trust usher's account of itself. The helpers
//! that start gateways, sidecars and engines are in `support`.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod admin;
mod body_memory;
mod commands;
mod connections;
mod faults;
mod handover;
mod keys;
mod layers;
mod load;
mod proxy;
mod reload;
mod reload_engines;
mod route;
mod scaling;
mod sidecar;
mod store;
mod support;
mod tickets;
mod tls;
mod vast;
mod workers;
